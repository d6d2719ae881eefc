//! Settings as people type them, shared by the `XROCE_*` variables and the commands' options.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::{Dcqcn, Error, Result};

/// More entries than any machine has cores or queues.
const MAX_LIST_VALUE: u32 = 4095;
/// What busy polling lasts if it is only turned on.
const USUAL_BUSY_POLL_MICROS: u32 = 20;

/// A decimal number and a unit, which `scale` is given in lower case. The product must be whole.
fn quantity(text: &str, scale: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.trim().replace('_', "");
    let (number, unit) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.')).unwrap_or(text.len()));
    let scale = scale(&unit.trim_start().to_lowercase())?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let product = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(scale.into())?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    // With nothing to scale it, 65.000 is somebody's way to write thousands.
    let exact = product.is_multiple_of(divisor) && (scale != 1 || fraction.is_empty());
    exact.then(|| (product / divisor).try_into().ok())?
}

/// A size such as `65536`, `64K`, `64KiB` or `1.5 MB`. Every unit is a power of 1024.
pub fn size(text: &str) -> Result<u64> {
    let scale = |unit: &str| match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(1 << 10),
        "m" | "mb" | "mi" | "mib" => Some(1 << 20),
        "g" | "gb" | "gi" | "gib" => Some(1 << 30),
        "t" | "tb" | "ti" | "tib" => Some(1 << 40),
        _ => None,
    };
    quantity(text, scale).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a whole number of bytes; write it like 65536, 64K or 8MiB"))
    })
}

/// A number of things, such as `5000`, `5k` or `2M`. These units are powers of 1000, and `Ki` and `Mi` of 1024.
pub fn count(text: &str) -> Result<u64> {
    let scale = |unit: &str| match unit {
        "" => Some(1),
        "k" => Some(1_000),
        "m" => Some(1_000_000),
        "g" => Some(1_000_000_000),
        "ki" => Some(1 << 10),
        "mi" => Some(1 << 20),
        _ => None,
    };
    quantity(text, scale).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a whole number; write it like 5000, 5k or 2M"))
    })
}

/// A time such as `500ms` or `2min`, in seconds unless it says otherwise.
pub fn duration(text: &str) -> Result<Duration> {
    microseconds(text, 1_000_000).map(Duration::from_micros).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a time; write it like 10, 10s, 500ms or 2min"))
    })
}

fn microseconds(text: &str, bare_scale: u64) -> Option<u64> {
    quantity(text, |unit| match unit {
        "" => Some(bare_scale),
        "us" | "\u{b5}s" | "\u{3bc}s" | "usec" => Some(1),
        "ms" | "msec" => Some(1_000),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1_000_000),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60_000_000),
        "h" | "hour" | "hours" => Some(3_600_000_000),
        "d" | "day" | "days" => Some(86_400_000_000),
        _ => None,
    })
}

/// How long to busy-poll at a time, in microseconds: `50`, `50us`, `on` or `off`.
pub fn busy_poll(text: &str) -> Result<u32> {
    let timed = microseconds(text, 1).and_then(|micros| micros.try_into().ok());
    timed.or_else(|| switch(text).ok().map(|on| if on { USUAL_BUSY_POLL_MICROS } else { 0 })).ok_or_else(
        || Error::invalid(format!("{text:?} is not a time to busy-poll for; write it like 50, 50us or off")),
    )
}

/// A list of cores or queues such as `2-5,8`, in the order given. Spaces may stand for the commas.
pub fn list(text: &str) -> Result<Vec<u32>> {
    let wrong = |why: String| Error::invalid(format!("{text:?} {why}; write it like 2-5,8"));
    let no_list = || wrong(format!("is not a list of numbers from 0 to {MAX_LIST_VALUE}"));
    let number = |part: &str| part.parse().ok().filter(|&value| value <= MAX_LIST_VALUE).ok_or_else(no_list);
    let tight = text.split('-').map(str::trim).collect::<Vec<_>>().join("-");
    let mut values = Vec::new();
    for part in tight.split(',').flat_map(str::split_whitespace) {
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
    if values.is_empty() { Err(no_list()) } else { Ok(values) }
}

/// Receive queues: a [`list`], or `all`, which is `None`.
pub fn queues(text: &str) -> Result<Option<Vec<u32>>> {
    (!text.trim().eq_ignore_ascii_case("all")).then(|| list(text)).transpose()
}

/// A host's name or address, as the resolver takes it. An IPv6 address may be in brackets.
pub fn host(text: &str) -> Result<String> {
    let trimmed = text.trim();
    let host = trimmed.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(trimmed);
    let why = match host.split_once('/') {
        Some((address, _)) if address.parse::<IpAddr>().is_ok() => "has a prefix length",
        _ if host.parse::<SocketAddr>().is_ok() || host.matches(':').count() == 1 => "has a port",
        _ if host.is_empty() => "is empty",
        _ => return Ok(host.to_owned()),
    };
    Err(Error::invalid(format!("{text:?} {why}; give the host's name or address alone")))
}

pub(crate) fn switch(text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "on" | "y" | "yes" | "true" => Ok(true),
        "0" | "off" | "n" | "no" | "false" => Ok(false),
        _ => Err(Error::invalid(format!("{text:?} is neither on nor off; use 1 or 0"))),
    }
}

/// Congestion control: `off`, `on`, or changes to the defaults such as `min_mbps=100,gain_divisor=16`.
/// The names are the fields of [`Dcqcn`], and times are in microseconds unless they say otherwise.
pub fn dcqcn(text: &str) -> Result<Option<Dcqcn>> {
    if let Ok(on) = switch(text) {
        return Ok(on.then(Dcqcn::default));
    }
    let mut dcqcn = Dcqcn::default();
    for setting in text.to_ascii_lowercase().split(',') {
        let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
        set_dcqcn(&mut dcqcn, name.trim(), value)?;
    }
    Ok(Some(dcqcn))
}

fn set_dcqcn(dcqcn: &mut Dcqcn, name: &str, value: &str) -> Result<()> {
    const MANY: u64 = 1_000_000;
    let within = |number: Option<u64>, least, most, unit| {
        let wrong = || Error::invalid(format!("{name} cannot be {value:?}; use {least} to {most}{unit}"));
        number.filter(|number| (least..=most).contains(number)).ok_or_else(wrong)
    };
    let number = |least, most| within(count(value).ok(), least, most, "").map(|number| number as u32);
    // A rate of 1G is not a million megabits, so rates take no unit.
    let rate = || within(value.trim().parse().ok(), 1, MANY, " Mb/s").map(|number| number as u32);
    let time = |least| within(microseconds(value, 1), least, MANY, " µs").map(Duration::from_micros);
    match name {
        "notify_interval" => dcqcn.notify_interval = time(0)?,
        "cut_interval" => dcqcn.cut_interval = time(0)?,
        "notify_priority" => dcqcn.notify_priority = number(0, 7)? as u8,
        "notify_dscp" => dcqcn.notify_dscp = number(0, 63)? as u8,
        "decay_period" => dcqcn.decay_period = time(1)?,
        "gain_divisor" => dcqcn.gain_divisor = number(1, MANY)?,
        "increase_period" => dcqcn.increase_period = time(1)?,
        "recovery_steps" => dcqcn.recovery_steps = number(0, MANY)?,
        "additive_mbps" => dcqcn.additive_mbps = rate()?,
        "hyper_mbps" => dcqcn.hyper_mbps = rate()?,
        "min_mbps" => dcqcn.min_mbps = rate()?,
        _ => {
            return Err(Error::invalid(format!(
                "{name:?} is no DCQCN parameter; use off, or NAME=NUMBER with one of notify_interval, notify_dscp, \
                 notify_priority, cut_interval, decay_period, gain_divisor, increase_period, recovery_steps, additive_mbps, hyper_mbps, min_mbps"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for text in ["65536", "64K", "64k", "64KiB", " 64 kB ", "65_536", "0.0625M", "64K\r"] {
            assert_eq!(size(text), Ok(65536), "{text}");
        }
        for text in ["", "K", "-1", "64X", "1.5", "65.000", "1e3", "0.1K", "99999999999G", "1,024"] {
            assert!(size(text).unwrap_err().to_string().starts_with(&format!("{text:?} is")), "{text}");
        }
    }

    #[test]
    fn counts_are_decimal_unless_they_say_so() {
        assert_eq!(["7", "5k", "2.5M", "32Ki"].map(count), [7, 5000, 2_500_000, 32768].map(Ok));
        for text in
            ["", "k", "-1", "1.5", "1.000", "1,000", "1..5k", "64Q", "1e3", "99999999999999999999", "６"]
        {
            assert!(count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_default_to_seconds_but_for_busy_polling() {
        assert_eq!(
            ["3", "0.25", "500ms", "2min", "1 Second", "1d"].map(|text| duration(text).unwrap().as_millis()),
            [3000, 250, 500, 120_000, 1000, 86_400_000]
        );
        assert_eq!(
            ["1", "50", "50us", "50 µs", "1ms", "on", "off"].map(busy_poll),
            [1, 50, 50, 50, 1000, 20, 0].map(Ok)
        );
        assert!(duration("1m30s").is_err() && busy_poll("1d").is_err());
    }

    #[test]
    fn dcqcn_parameters_are_set_by_name() {
        let set = dcqcn("min_mbps=100, Increase_Period = 55, decay_period=1ms").unwrap().unwrap();
        assert_eq!(
            (set.min_mbps, set.increase_period.as_micros(), set.decay_period.as_micros(), set.notify_dscp),
            (100, 55, 1000, 48)
        );
        assert_eq!(["off", "False"].map(dcqcn), [Ok(None), Ok(None)]);
        for (text, why) in
            [("speed=1", "one of notify_interval"), ("notify_dscp=64", "0 to 63"), ("min_mbps=1M", "Mb/s")]
        {
            assert!(dcqcn(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }

    #[test]
    fn lists_keep_their_order_and_refuse_nonsense() {
        for text in ["8,2-5", "8, 2-5,", "8 2 - 5"] {
            assert_eq!(list(text), Ok(vec![8, 2, 3, 4, 5]), "{text}");
        }
        assert_eq!(["All", "1"].map(queues), [Ok(None), Ok(Some(vec![1]))]);
        for (text, why) in
            [("", "not a list"), ("5-2", "backwards"), ("1-3,2", "2 twice"), ("0-99999999", "0 to 4095")]
        {
            assert!(list(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }

    #[test]
    fn a_host_is_a_name_or_an_address_and_nothing_more() {
        for (text, bare) in
            [(" node1 ", "node1"), ("[2001:db8::1]", "2001:db8::1"), ("fe80::1%eth0", "fe80::1%eth0")]
        {
            assert_eq!(host(text).unwrap(), bare);
        }
        for (text, why) in
            [("node1:80", "port"), ("[::1]:80", "port"), ("198.18.0.1/24", "prefix"), ("", "empty")]
        {
            assert!(host(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }
}
