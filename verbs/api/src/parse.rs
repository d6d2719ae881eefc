//! Settings as people type them, shared by the `XROCE_*` variables and the commands' options.

use std::time::Duration;

use crate::{Dcqcn, Error, Result};

/// More entries than any machine has cores or queues.
const MAX_LIST_VALUE: u32 = 4095;

/// A size such as `65536`, `64K`, `64KiB` or `1.5 MB`. Every unit is a power of 1024.
pub fn size(text: &str) -> Result<u64> {
    let wrong = |why: &str| Error::invalid(format!("{text:?} {why}; write it like 65536, 64K or 8MiB"));
    let trimmed = text.trim();
    let (number, unit) = trimmed
        .split_at(trimmed.find(|c: char| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(trimmed.len()));
    let shift = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        _ => return Err(wrong("is not a size")),
    };
    let bytes =
        number.replace('_', "").parse::<f64>().map_err(|_| wrong("is not a size"))? * (1u64 << shift) as f64;
    match bytes {
        _ if bytes >= (1u64 << f64::MANTISSA_DIGITS) as f64 => Err(wrong("is too large")),
        // Without a unit, 65.536 may be somebody's way to write thousands.
        _ if bytes.fract() != 0.0 || shift == 0 && number.contains('.') => {
            Err(wrong("is not a whole number of bytes"))
        }
        _ => Ok(bytes as u64),
    }
}

/// A list of cores or queues such as `2-5,8`, in the order given.
pub fn list(text: &str) -> Result<Vec<u32>> {
    let wrong = |why: String| Error::invalid(format!("{text:?} {why}; write it like 2-5,8"));
    let number = |part: &str| {
        let value = part.trim().parse().ok().filter(|&value| value <= MAX_LIST_VALUE);
        value.ok_or_else(|| wrong(format!("is not a list of numbers from 0 to {MAX_LIST_VALUE}")))
    };
    let mut values = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (u32, u32) = (number(first)?, number(last)?);
        if first > last {
            return Err(wrong(format!("has a range that runs backwards from {first} to {last}")));
        }
        if let Some(repeated) = values.iter().find(|value| (first..=last).contains(value)) {
            return Err(wrong(format!("names {repeated} twice")));
        }
        values.extend(first..=last);
    }
    Ok(values)
}

/// Congestion control: `off`, `on`, or changes to the defaults such as `min_mbps=100,gain_divisor=16`.
/// The names are the fields of [`Dcqcn`], and times are in microseconds.
pub fn dcqcn(text: &str) -> Result<Option<Dcqcn>> {
    type Set = fn(&mut Dcqcn, u32);
    const MANY: u32 = 1_000_000;
    const PARAMETERS: [(&str, u32, u32, Set); 9] = [
        ("notify_interval", 0, MANY, |it, value| it.notify_interval = Duration::from_micros(value.into())),
        ("notify_dscp", 0, 63, |it, value| it.notify_dscp = value as u8),
        ("decay_period", 1, MANY, |it, value| it.decay_period = Duration::from_micros(value.into())),
        ("gain_divisor", 1, MANY, |it, value| it.gain_divisor = value),
        ("increase_period", 1, MANY, |it, value| it.increase_period = Duration::from_micros(value.into())),
        ("recovery_steps", 0, MANY, |it, value| it.recovery_steps = value),
        ("additive_mbps", 1, MANY, |it, value| it.additive_mbps = value),
        ("hyper_mbps", 1, MANY, |it, value| it.hyper_mbps = value),
        ("min_mbps", 1, MANY, |it, value| it.min_mbps = value),
    ];
    let mut dcqcn = Dcqcn::default();
    match text.trim().to_ascii_lowercase().as_str() {
        "off" | "0" => return Ok(None),
        "on" | "1" => {}
        settings => {
            for setting in settings.split(',') {
                let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
                let Some(&(name, least, most, set)) =
                    PARAMETERS.iter().find(|(known, ..)| *known == name.trim())
                else {
                    let known = PARAMETERS.map(|(known, ..)| known).join(", ");
                    return Err(Error::invalid(format!(
                        "{name:?} is no DCQCN parameter; use off, or NAME=NUMBER with one of {known}"
                    )));
                };
                let number = value.trim().parse().ok().filter(|number| (least..=most).contains(number));
                set(
                    &mut dcqcn,
                    number.ok_or_else(|| {
                        Error::invalid(format!("{name} cannot be {value:?}; use {least} to {most}"))
                    })?,
                );
            }
        }
    }
    Ok(Some(dcqcn))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for text in ["65536", "64K", "64k", "64KiB", " 64 kB ", "65_536", "0.0625M"] {
            assert_eq!(size(text), Ok(65536), "{text}");
        }
        for text in ["", "K", "-1", "64X", "1.5", "65.000", "1e3", "0.1K", "99999999999G", "1,024"] {
            assert!(size(text).unwrap_err().to_string().starts_with(&format!("{text:?} is")), "{text}");
        }
    }

    #[test]
    fn dcqcn_parameters_are_set_by_name() {
        let set = dcqcn("min_mbps=100, Increase_Period = 55").unwrap().unwrap();
        assert_eq!(
            (set.min_mbps, set.increase_period, set.notify_dscp),
            (100, Duration::from_micros(55), 48)
        );
        assert_eq!(dcqcn("off"), Ok(None));
        assert!(dcqcn("speed=1").unwrap_err().to_string().contains("one of notify_interval"));
        assert!(dcqcn("notify_dscp=64").unwrap_err().to_string().contains("0 to 63"));
    }

    #[test]
    fn lists_keep_their_order_and_refuse_nonsense() {
        assert_eq!(list("8, 2-5"), Ok(vec![8, 2, 3, 4, 5]));
        for (text, why) in
            [("", "not a list"), ("5-2", "backwards"), ("1-3,2", "2 twice"), ("0-99999999", "0 to 4095")]
        {
            assert!(list(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }
}
