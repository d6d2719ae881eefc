//! Line plots, inside a page or as files of their own.
//!
//! Places are shares of the plot's area while text and strokes are in pixels, so that a plot takes any
//! width and its labels keep their size.

use maud::{Markup, html};
use xroce_console::plain;

use super::axis::{Axis, Scale};
use crate::readable::quantity;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
/// A level may raise the top of the plot by this factor. A higher one is only named.
const HEADROOM: f64 = 1.5;
/// Paths are drawn in whole numbers, on a square of this side.
const GRID: f64 = 1000.0;
/// More dots than this would hide their line.
const MOST_DOTS: usize = 23;

/// Points that are joined by a line.
pub type Stroke = Vec<(f64, f64)>;

pub struct Curve {
    pub name: String,
    pub look: Look,
    pub strokes: Vec<Stroke>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Look {
    /// In the next of the colours.
    Solid,
    Baseline,
    /// Many thin lines under one name, in this colour.
    Crowd(&'static str),
}

pub struct Plot {
    title: &'static str,
    /// What was measured, and between which hosts.
    subject: String,
    across: (&'static str, Scale),
    unit: &'static str,
    up: Scale,
    pub curves: Vec<Curve>,
    /// Baselines that are a single figure.
    pub levels: Vec<(String, f64)>,
}

/// A curve or level, ready to draw. A level that is off the scale has no path.
struct Line {
    name: String,
    colour: &'static str,
    look: Look,
    path: String,
    dots: String,
}

impl Plot {
    pub fn timeline(subject: String) -> Self {
        Self::rates("Bandwidth over time", subject, "Seconds", Scale::Linear)
    }

    pub fn sizes(subject: String) -> Self {
        Self::rates("Bandwidth by message size", subject, "Message size in bytes", Scale::Bytes)
    }

    pub fn latency(subject: String) -> Self {
        let plot = Self::rates("Latency distribution", subject, "Percentile", Scale::Tail);
        Self { unit: "µs", up: Scale::Log, ..plot }
    }

    pub fn rates(title: &'static str, subject: String, across: &'static str, scale: Scale) -> Self {
        let (curves, levels) = (Vec::new(), Vec::new());
        Self { title, subject, across: (across, scale), unit: "Gb/s", up: Scale::Linear, curves, levels }
    }

    /// The plot as part of a page, unless it has nothing to show.
    pub fn figure(&self) -> Option<Markup> {
        let (area, lines) = self.draw()?;
        Some(html! {
            figure {
                figcaption { h2 { (self.title) } p { (self.subject) } }
                div.plot { svg role="img" aria-label=(self.title) { (area) } }
                ul.legend {
                    @for line in &lines { li { svg width="24" height="12" { (line.key()) } span { (line.name) } } }
                }
            }
        })
    }

    /// The plot as an SVG file, unless it has nothing to show.
    pub fn file(&self) -> Option<String> {
        let (area, lines) = self.draw()?;
        let height = 470 + 20 * lines.len();
        let image = html! {
            svg xmlns="http://www.w3.org/2000/svg" width="860" height=(height) viewBox={ "0 0 860 " (height) }
                font-family="sans-serif" font-size="13" {
                rect width="100%" height="100%" fill="#fff" {}
                text x="20" y="30" font-size="19" { (self.title) }
                text x="20" y="52" fill="#555" { (self.subject) }
                svg x="70" y="95" width="750" height="310" overflow="visible" { (area) }
                @for (index, line) in lines.iter().enumerate() {
                    g transform={ "translate(70 " (460 + 20 * index) ")" } {
                        (line.key()) text x="32" y="11" { (line.name) }
                    }
                }
            }
        };
        Some(plain(&image.into_string()) + "\n")
    }

    fn has_place(&self, &(x, y): &(f64, f64)) -> bool {
        self.across.1.stretch(x).is_finite() && self.up.stretch(y).is_finite()
    }

    fn draw(&self) -> Option<(Markup, Vec<Line>)> {
        let points = || {
            let strokes = self.curves.iter().flat_map(|curve| &curve.strokes);
            strokes.flatten().filter(|point| self.has_place(point))
        };
        let top = points().map(|&(_, y)| y).reduce(f64::max)?;
        let near_levels =
            self.levels.iter().map(|&(_, level)| level).filter(|&level| level <= HEADROOM * top);
        let across = Axis::fit(self.across.1, points().map(|&(x, _)| x));
        let up = Axis::fit(self.up, points().map(|&(_, y)| y).chain(near_levels));
        let lines = self.lines(&across, &up);

        let percent = |share: f64| format!("{:.2}%", 100.0 * share);
        let area = html! {
            @for (value, label) in &across.ticks {
                @let x = percent(across.place(*value));
                line x1=(x) x2=(x) y2="100%" stroke="#e4e4e4" {}
                text x=(x) y="100%" dy="18" text-anchor="middle" { (label) }
            }
            @for (value, label) in &up.ticks {
                @let y = percent(1.0 - up.place(*value));
                line y1=(y) y2=(y) x2="100%" stroke="#e4e4e4" {}
                text x="-8" y=(y) dy="4" text-anchor="end" { (label) }
            }
            text x="50%" y="100%" dy="38" text-anchor="middle" font-weight="bold" { (self.across.0) }
            text x="-8" y="-16" text-anchor="end" font-weight="bold" { (self.unit) }
            svg viewBox={ "0 0 " (GRID) " " (GRID) } preserveAspectRatio="none" overflow="visible" {
                // The legend's first line lies on top.
                @for line in lines.iter().rev() { (line.stroke(&line.path)) (line.dots()) }
            }
        };
        Some((area, lines))
    }

    fn lines(&self, across: &Axis, up: &Axis) -> Vec<Line> {
        let height = |y| (GRID * (1.0 - up.place(y))).round();
        let spot = |&(x, y): &(f64, f64)| format!("{} {}", (GRID * across.place(x)).round(), height(y));
        let mut colours = COLOURS.into_iter().cycle();
        let mut colour = |look| match look {
            Look::Crowd(colour) => colour,
            Look::Solid | Look::Baseline => colours.next().expect("a cycle has no end"),
        };
        let mut lines = Vec::new();
        for Curve { name, look, strokes } in &self.curves {
            let spots = |stroke: &Stroke| stroke.iter().filter(|it| self.has_place(it)).map(spot).collect();
            let strokes: Vec<Vec<_>> =
                strokes.iter().map(spots).filter(|it: &Vec<_>| !it.is_empty()).collect();
            // A line of no length shows as a dot, so a stroke of one point is seen too.
            let path: String = strokes.iter().map(|spots| format!("M{}h0", spots.join(" "))).collect();
            let is_dotted = !matches!(look, Look::Crowd(_)) && strokes.iter().flatten().count() <= MOST_DOTS;
            let dots =
                strokes.iter().flatten().filter(|_| is_dotted).map(|spot| format!("M{spot}h0")).collect();
            if !path.is_empty() {
                lines.push(Line { name: name.clone(), colour: colour(*look), look: *look, path, dots });
            }
        }
        for (name, level) in &self.levels {
            let name = format!("{name}: {}", quantity(*level, self.unit));
            let (name, path) = match up.place(*level) <= 1.0 {
                true => (name, format!("M0 {}H{GRID}", height(*level))),
                false => (name + ", above the scale", String::new()),
            };
            lines.push(Line {
                name,
                colour: colour(Look::Baseline),
                look: Look::Baseline,
                path,
                dots: String::new(),
            });
        }
        lines
    }
}

impl Line {
    fn stroke(&self, path: &str) -> Markup {
        let width = if matches!(self.look, Look::Crowd(_)) { 1.25 } else { 2.0 };
        html! {
            path d=(path) fill="none" stroke=(self.colour) stroke-width=(width) stroke-linecap="round"
                stroke-linejoin="round" stroke-dasharray=[(self.look == Look::Baseline).then_some("5 5")]
                vector-effect="non-scaling-stroke" { title { (self.name) } }
        }
    }

    fn dots(&self) -> Markup {
        html! {
            path d=(self.dots) stroke=(self.colour) stroke-width="6" stroke-linecap="round"
                vector-effect="non-scaling-stroke" {}
        }
    }

    fn key(&self) -> Markup {
        if self.path.is_empty() {
            html! { text x="8" y="11" { "↑" } }
        } else {
            self.stroke("M1 6H23")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plot(subject: &str, level: f64) -> String {
        let mut plot = Plot::sizes(subject.into());
        let strokes = vec![vec![(2.0, 0.0), (0.0, 7.0), (4.0, f64::NAN), (8.0, 5.0)]];
        plot.curves.push(Curve { name: "writes".into(), look: Look::Solid, strokes });
        plot.levels.push(("TCP".into(), level));
        plot.file().unwrap()
    }

    #[test]
    fn a_baseline_far_above_the_curves_is_named_and_leaves_them_the_whole_height() {
        let far = plot("", 90.0);
        assert!(far.contains("M0 1000 1000 0h0") && far.contains("TCP: 90.0 Gb/s, above the scale"), "{far}");
        let near = plot("", 6.0);
        assert!(near.contains("M0 1000 1000 167h0") && near.contains("M0 0H1000"), "{near}");
    }

    #[test]
    fn a_name_stays_text_that_xml_allows() {
        assert!(plot("<b>&\u{1b}x", 1.0).contains(">&lt;b&gt;&amp;\\u{1b}x<"));
    }

    #[test]
    fn a_baseline_alone_makes_no_plot() {
        let mut plot = Plot::sizes(String::new());
        plot.levels.push(("TCP".into(), 1.0));
        assert!(plot.file().is_none() && plot.figure().is_none());
    }
}
