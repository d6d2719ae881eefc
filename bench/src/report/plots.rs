//! The plots, as SVG. Each draws the medians of whichever of its runs were made.

use plotters::prelude::*;

use super::probe::{Probe, TcpPath};
use super::results::Runs;
use super::rows::{latency_test, raw_latency, raw_stream, sweep_test};
use crate::error::Result;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];
const FONT: &str = "sans-serif";

/// Lines over evenly spaced, labelled steps.
struct Plot {
    title: &'static str,
    axes: [&'static str; 2],
    steps: Vec<String>,
    logarithmic: bool,
    /// A name, and a value for each step that has one.
    lines: Vec<(String, Vec<Option<f64>>)>,
}

/// The name and text of each plot that has something to show.
pub fn render(runs: &Runs) -> Result<Vec<(&'static str, String)>> {
    let mut files = Vec::new();
    for (name, mut plot) in
        [("bandwidth.svg", bandwidth(runs)), ("latency.svg", latency(runs)), ("loss.svg", loss(runs))]
    {
        plot.lines.retain(|(_, values)| values.iter().any(Option::is_some));
        if !plot.lines.is_empty() {
            files.push((name, plot.draw()?));
        }
    }
    Ok(files)
}

/// A figure of a test that ran over veth or between two hosts.
fn either_link(runs: &Runs, test: String, figure: &str) -> Option<f64> {
    runs.median(&Probe::Veth(test.clone()), figure).or_else(|| runs.median(&Probe::Remote(test), figure))
}

fn bandwidth(runs: &Runs) -> Plot {
    let sizes: Vec<u64> = (1..=23).map(|power| 1 << power).collect();
    let sweep = |verb: &str| {
        let rates = sizes.iter().map(|bytes| either_link(runs, sweep_test(verb), &format!("gbps@{bytes}")));
        (format!("xroce {verb}"), rates.collect())
    };
    let level = |probe: Probe| (probe.to_string(), vec![runs.median(&probe, "gbps"); sizes.len()]);
    let levels =
        [raw_stream(4096), Probe::Tcp(TcpPath::Offload), Probe::Tcp(TcpPath::NoOffload), Probe::RemoteTcp];
    let label = |&bytes: &u64| match bytes.ilog2() {
        0..10 => bytes.to_string(),
        10..20 => format!("{}K", bytes >> 10),
        _ => format!("{}M", bytes >> 20),
    };
    Plot {
        title: "Bandwidth by message size",
        axes: ["Message size in bytes", "Gb/s"],
        steps: sizes.iter().map(label).collect(),
        logarithmic: false,
        lines: ["write", "read"].map(sweep).into_iter().chain(levels.map(level)).collect(),
    }
}

fn latency(runs: &Runs) -> Plot {
    let figures = ["min_us", "p50_us", "p99_us", "p999_us", "max_us"];
    let line = |(verb, span): (&str, &str)| {
        let times = figures.map(|figure| either_link(runs, latency_test(verb), figure));
        (format!("xroce {verb}, {span} round trip"), times.into())
    };
    let mut lines = Vec::from([("send", "half a"), ("write", "half a"), ("read", "a whole")].map(line));
    lines.push((raw_latency().to_string(), figures.map(|figure| runs.median(&raw_latency(), figure)).into()));
    Plot {
        title: "Latency distribution of 8-byte messages",
        axes: ["Percentile", "Microseconds"],
        steps: ["least", "50", "99", "99.9", "most"].map(String::from).into(),
        logarithmic: true,
        lines,
    }
}

fn loss(runs: &Runs) -> Plot {
    let rates = [0, 1000, 10_000].map(|per_million| runs.median(&Probe::Loss { per_million }, "gbps"));
    Plot {
        title: "Goodput by loss",
        axes: ["Frames lost at random, in each direction", "Gb/s"],
        steps: ["none", "0.1%", "1%"].map(String::from).into(),
        logarithmic: false,
        lines: vec![("xroce, 64 KiB writes through a bridge".into(), rates.into())],
    }
}

impl Plot {
    fn height(&self, value: f64) -> f64 {
        if self.logarithmic { value.max(1e-3).log10() } else { value }
    }

    /// The range of heights, with room above the lines for the legend.
    fn heights(&self) -> std::ops::Range<f64> {
        let all =
            || self.lines.iter().flat_map(|(_, values)| values).flatten().map(|&value| self.height(value));
        let bottom = all().fold(0.0, f64::min).floor();
        let span = (all().fold(bottom, f64::max) - bottom).max(1e-3);
        bottom..bottom + span * (1.15 + 0.07 * self.lines.len() as f64)
    }

    fn draw(&self) -> Result<String> {
        let mut svg = String::new();
        self.draw_on(&SVGBackend::with_string(&mut svg, (860, 480)).into_drawing_area())?;
        Ok(svg)
    }

    fn draw_on(&self, area: &DrawingArea<SVGBackend, plotters::coord::Shift>) -> Result<()> {
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, (FONT, 22))
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(65)
            .build_cartesian_2d(0..self.steps.len() - 1, self.heights())?;
        let value = |&height: &f64| match self.logarithmic {
            true => 10_f64.powf(height),
            false => height,
        };
        chart
            .configure_mesh()
            .max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.1))
            .label_style((FONT, 14))
            .x_desc(self.axes[0])
            .y_desc(self.axes[1])
            .x_labels(self.steps.len())
            .x_label_formatter(&|&step| self.steps.get(step).cloned().unwrap_or_default())
            .y_label_formatter(&|height| ((value(height) * 100.0).round() / 100.0).to_string())
            .draw()?;
        for ((name, values), colour) in self.lines.iter().zip(COLOURS.into_iter().cycle()) {
            let points =
                values.iter().enumerate().filter_map(|(step, value)| Some((step, self.height((*value)?))));
            // A baseline is one figure drawn across the plot, not a measurement at each step.
            let is_level = values.iter().all(|value| *value == values[0]);
            let line = LineSeries::new(points, colour.filled().stroke_width(2)).point_size(if is_level {
                0
            } else {
                3
            });
            let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2));
            chart.draw_series(line)?.label(name).legend(key);
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font((FONT, 14))
            .background_style(WHITE.mix(0.8));
        Ok(legend.draw()?)
    }
}
