//! Settings as people type them, shared by the `XROCE_*` variables and the commands' options.

use crate::{Error, Result};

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
    fn lists_keep_their_order_and_refuse_nonsense() {
        assert_eq!(list("8, 2-5"), Ok(vec![8, 2, 3, 4, 5]));
        for (text, why) in
            [("", "not a list"), ("5-2", "backwards"), ("1-3,2", "2 twice"), ("0-99999999", "0 to 4095")]
        {
            assert!(list(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }
}
