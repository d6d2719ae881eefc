//! Where a value lies along an axis, and the few labelled ticks that fit a phone.

use crate::readable;

#[derive(Clone, Copy)]
pub enum Scale {
    /// From zero.
    Linear,
    Log,
    /// Message sizes, by powers of two.
    Bytes,
    /// Percentiles, with equal room for each further nine.
    Tail,
    /// The values 0, 1, 2 and so on, under these names.
    Steps(&'static [&'static str]),
}

const MOST_TICKS: f64 = 7.0;

impl Scale {
    /// Distances along the axis are proportional to this. It is not finite for a value that has no place.
    pub fn stretch(self, value: f64) -> f64 {
        match self {
            Self::Linear | Self::Steps(_) => value,
            Self::Log => value.log10(),
            Self::Bytes => value.log2(),
            Self::Tail => 2.0 - (100.0 - value).log10(),
        }
    }
}

pub struct Axis {
    scale: Scale,
    /// The two ends, stretched.
    ends: (f64, f64),
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// An axis that holds `values`, of which there is at least one, and all have a place.
    pub fn fit(scale: Scale, values: impl Iterator<Item = f64>) -> Self {
        let (least, most) =
            values.fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)));
        let ticks: Vec<_> = match scale {
            Scale::Linear => linear_ticks(most).map(labelled).collect(),
            Scale::Log => log_ticks(least, most).into_iter().map(labelled).collect(),
            Scale::Bytes => {
                size_ticks(least, most).map(|bytes| (bytes as f64, readable::size(bytes))).collect()
            }
            Scale::Tail => tail_ticks(most).map(labelled).collect(),
            Scale::Steps(names) => {
                (0..).zip(names).map(|(step, &name)| (f64::from(step), name.into())).collect()
            }
        };
        let (start, end) = (least.min(ticks[0].0), most.max(ticks[ticks.len() - 1].0));
        Self { scale, ends: (scale.stretch(start), scale.stretch(end)), ticks }
    }

    /// From 0 at the axis's start to 1 at its end. An axis of one value has it in the middle.
    pub fn place(&self, value: f64) -> f64 {
        let (start, end) = self.ends;
        if start == end { 0.5 } else { (self.scale.stretch(value) - start) / (end - start) }
    }
}

/// Without the noise that binary fractions leave in the last digits.
fn labelled(value: f64) -> (f64, String) {
    (value, format!("{value:.9}").trim_end_matches('0').trim_end_matches('.').into())
}

fn linear_ticks(most: f64) -> impl Iterator<Item = f64> {
    let most = if most > 0.0 { most } else { 1.0 };
    let rough = most / (MOST_TICKS - 1.0);
    let decade = 10_f64.powf(rough.log10().floor());
    let step = decade * [1.0, 2.0, 5.0].into_iter().find(|digit| digit * decade >= rough).unwrap_or(10.0);
    (0..=(most / step).ceil() as u32).map(move |count| f64::from(count) * step)
}

fn log_ticks(least: f64, most: f64) -> Vec<f64> {
    let digits: &[f64] = if most / least > 100.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let decades = least.log10().floor() as i32..=most.log10().ceil() as i32;
    let marks: Vec<_> =
        decades.flat_map(|power| digits.iter().map(move |digit| digit * 10_f64.powi(power))).collect();
    let first = marks.iter().rposition(|&mark| mark <= least).unwrap_or(0);
    let last = marks.iter().position(|&mark| mark >= most).unwrap_or(marks.len() - 1);
    marks[first..=last].into()
}

fn size_ticks(least: f64, most: f64) -> impl Iterator<Item = u64> {
    let (first, last) = (least.log2().floor(), most.log2().ceil());
    let step = ((last - first + 1.0) / (MOST_TICKS + 1.0)).ceil();
    (first as u32..=last as u32).step_by(step as usize).map(|power| 2_u64.saturating_pow(power))
}

fn tail_ticks(most: f64) -> impl Iterator<Item = f64> {
    // Rounding must not add a nine to a value that lies on one.
    let nines = (Scale::Tail.stretch(most) - 1e-6).ceil().max(1.0) as i32;
    (0..=nines).map(|nines| 100.0 - 10_f64.powi(2 - nines))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(scale: Scale, values: &[f64]) -> String {
        let axis = Axis::fit(scale, values.iter().copied());
        assert!(values.iter().all(|&value| (0.0..=1.0).contains(&axis.place(value))), "{values:?}");
        axis.ticks.into_iter().map(|(_, label)| label).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ticks_are_round_and_every_value_has_a_place() {
        assert_eq!(labels(Scale::Linear, &[0.1, 0.29]), "0 0.05 0.1 0.15 0.2 0.25 0.3");
        assert_eq!(labels(Scale::Linear, &[0.0]), "0 0.2 0.4 0.6 0.8 1");
        assert_eq!(labels(Scale::Log, &[3.0, 40.0]), "2 5 10 20 50");
        assert_eq!(labels(Scale::Log, &[3.0, 4000.0]), "1 10 100 1000 10000");
        assert_eq!(labels(Scale::Bytes, &[2.0, 8_388_608.0]), "2 16 128 1K 8K 64K 512K 4M");
        assert_eq!(labels(Scale::Bytes, &[65536.0]), "64K");
        assert_eq!(labels(Scale::Tail, &[50.0, 99.9999]), "0 90 99 99.9 99.99 99.999 99.9999");
    }

    #[test]
    fn each_nine_of_the_tail_has_equal_room() {
        let axis = Axis::fit(Scale::Tail, [99.99].into_iter());
        assert_eq!(
            [90.0, 99.0, 99.9].map(|percentile| (100.0 * axis.place(percentile)).round()),
            [25.0, 50.0, 75.0]
        );
    }
}
