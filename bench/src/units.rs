//! Counts and times as people type them. Sizes and lists are `xroce::parse`'s.

use std::time::Duration;

/// Splits `1.5 min` into the number and its unit in lower case.
fn split(text: &str) -> (&str, String) {
    let text = text.trim();
    let at = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_').unwrap_or(text.len());
    (&text[..at], text[at..].trim().to_ascii_lowercase())
}

/// `number` times `scale`, if that is a whole number that fits.
fn scaled(number: &str, scale: u64) -> Option<u64> {
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    let product = digits.checked_mul(scale.into())?;
    product.is_multiple_of(divisor).then(|| (product / divisor).try_into().ok())?
}

/// A number of things. `k`, `M` and `G` are powers of 1000.
pub fn count(text: &str) -> Result<u64, String> {
    let (number, unit) = split(text);
    ["", "k", "m", "g"]
        .iter()
        .position(|known| *known == unit)
        .and_then(|power| scaled(number, 1000_u64.pow(power as u32)))
        .ok_or_else(|| "write a whole number, such as 5000, 5k or 2M".into())
}

/// A time, in seconds unless it says otherwise.
pub fn duration(text: &str) -> Result<Duration, String> {
    let (number, unit) = split(text);
    let microseconds = match unit.as_str() {
        "ms" => Some(1_000),
        "" | "s" | "sec" => Some(1_000_000),
        "m" | "min" => Some(60_000_000),
        "h" => Some(3_600_000_000),
        _ => None,
    };
    microseconds
        .and_then(|scale| scaled(number, scale))
        .map(Duration::from_micros)
        .ok_or_else(|| "write a time such as 10, 10s, 500ms or 2min".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_decimal() {
        assert_eq!(["7", "5k", "2.5M"].map(count), [Ok(7), Ok(5000), Ok(2_500_000)]);
        for text in ["", "k", "-1", "1.5", "1..5k", "64Q", "1e3", "99999999999999999999", "６"] {
            assert!(count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_default_to_seconds() {
        assert_eq!(
            ["3", "0.25", "500ms", "2min"].map(|text| duration(text).unwrap().as_millis()),
            [3000, 250, 500, 120_000]
        );
    }
}
