//! The list in `XROCE_DEVICES`, whose items are `IFACE` or `NAME=IFACE`.

use crate::{Device, Error, Result};

/// What `ibv_device` has room for.
const MAX_NAME_BYTES: usize = 63;

/// A device as verbs programs are to see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedDevice {
    /// Such as `xroce0`.
    pub name: String,
    /// The interface, which need not exist.
    pub interface: String,
}

fn default_name(index: usize) -> String {
    format!("xroce{index}")
}

impl NamedDevice {
    /// The devices of a list. The first ones are given `names`, whatever the list calls them.
    pub fn parse_list(list: &str, names: &[String]) -> Result<Vec<Self>> {
        Self::parse_among(list, names, |interface| Device::inspect(interface).is_ok())
    }

    /// An interface's name may hold `=`, so an item is that name if such an interface `exists`. It cannot hold
    /// white space, so that separates items as a comma does.
    fn parse_among(list: &str, names: &[String], exists: impl Fn(&str) -> bool) -> Result<Vec<Self>> {
        let list = list.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let items = list.split(|it: char| it == ',' || it.is_whitespace()).filter(|item| !item.is_empty());
        let mut devices: Vec<Self> = Vec::new();
        for (index, item) in items.enumerate() {
            let split = item.split_once('=').filter(|_| !exists(item));
            let name = names.get(index).map(|name| name.trim()).or(split.map(|(name, _)| name));
            let name = name.map_or_else(|| default_name(index), str::to_owned);
            let interface = split.map_or(item, |(_, interface)| interface).to_owned();
            check_name(&name)?;
            if interface.is_empty() {
                return Err(Error::invalid(format!("{item:?} has no interface; write {name}=IFACE")));
            }
            if let Some(Self { interface: other, .. }) = devices.iter().find(|device| device.name == name) {
                return Err(Error::invalid(format!(
                    "the devices on {other:?} and {interface:?} would both be {name}; give each its own name"
                )));
            }
            devices.push(Self { name, interface });
        }
        match names.get(devices.len()) {
            Some(name) => {
                Err(Error::invalid(format!("the name {name:?} has no device; give a -d IFACE for each")))
            }
            None => Ok(devices),
        }
    }

    /// The list that gives these devices.
    pub fn format_list(devices: &[Self]) -> String {
        let item = |(index, Self { name, interface }): (usize, &Self)| {
            let is_plain = *name == default_name(index) && !interface.contains('=');
            if is_plain { interface.clone() } else { format!("{name}={interface}") }
        };
        devices.iter().enumerate().map(item).collect::<Vec<_>>().join(",")
    }
}

/// A name is a file's too, and programs put `:`, `,` and `=` around it in their own lists.
fn check_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.starts_with(['-', '.']) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name:?} cannot be a device's name; use 1 to {MAX_NAME_BYTES} ASCII letters, digits and `_`, with `-` or \
         `.` after the first"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tidied(list: &str, names: &[&str]) -> Result<String> {
        let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
        let devices = NamedDevice::parse_among(list, &names, |interface| interface == "a=b")?;
        let tidied = NamedDevice::format_list(&devices);
        assert_eq!(NamedDevice::parse_among(&tidied, &[], |_| false)?, devices);
        Ok(tidied)
    }

    #[test]
    fn names_come_from_the_flag_the_list_or_the_place() {
        assert_eq!(tidied(" lo,\r", &[]).unwrap(), "lo");
        assert_eq!(tidied("rxe0 = lo eth0,, xroce2=eth1", &[]).unwrap(), "rxe0=lo,eth0,eth1");
        assert_eq!(tidied("old=lo,eth0,eth1", &[" rxe0\r", "mlx5_0"]).unwrap(), "rxe0=lo,mlx5_0=eth0,eth1");
    }

    #[test]
    fn an_interface_may_have_an_equals_sign_in_its_name() {
        assert_eq!(tidied("a=b,rxe0=a=b,a=c", &[]).unwrap(), "xroce0=a=b,rxe0=a=b,a=c");
    }

    #[test]
    fn a_wrong_name_is_explained() {
        let longest = "n".repeat(MAX_NAME_BYTES);
        assert!(tidied("lo", &[&longest]).is_ok());
        for name in ["", "..", "a/b", "a:1", "a b", "-d", "é", &format!("{longest}n")] {
            assert!(tidied("lo", &[name]).unwrap_err().to_string().contains("1 to 63"), "{name}");
        }
        for (list, names, words) in [
            ("=lo", &[][..], "1 to 63"),
            ("rxe0=", &[], "has no interface"),
            ("rxe0=lo,rxe0=eth0", &[], "both be rxe0"),
            ("xroce1=lo,eth0", &[], "both be xroce1"),
            ("lo", &["one", "two"], "\"two\" has no device"),
        ] {
            assert!(tidied(list, names).unwrap_err().to_string().contains(words), "{list}");
        }
    }
}
