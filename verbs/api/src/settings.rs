//! Every setting, declared once. The commands make their flags and their help from these, and
//! [`Config::from_env`] reads their variables.
#![allow(missing_docs, reason = "each setting states its purpose")]

use xroce_datapath::limits::MAX_WORKERS;

pub use crate::named_device::NamedDevice;
use crate::{Backend, Config, Error, Faults, Result, parse};

pub struct Setting {
    pub variable: &'static str,
    /// The long flag, unless only the variable sets it.
    pub flag: Option<&'static str>,
    /// What help calls its value. A switch has none, and its flag means "1".
    pub value_name: Option<&'static str>,
    default: Option<&'static str>,
    purpose: &'static str,
    /// Checks a value, and stores it if it is a device's.
    pub apply: fn(&mut Config, &str) -> Result<()>,
}

pub const BACKEND: Setting = Setting {
    variable: "XROCE_BACKEND",
    flag: Some("backend"),
    value_name: Some("auto|xdp|udp"),
    default: Some("auto"),
    purpose: "AF_XDP, or UDP sockets, which need no privileges; auto takes the first that opens",
    apply: |config, text| backend(text).map(|value| config.backend = value),
};
pub const CPUS: Setting = Setting {
    variable: "XROCE_CPUS",
    flag: Some("cpus"),
    value_name: Some("LIST"),
    default: None,
    purpose: "Pin a spinning worker to each of these cores, such as 2-5,8",
    apply: |config, text| parse::list(text).map(|value| config.cores = value),
};
pub const WORKERS: Setting = Setting {
    variable: "XROCE_WORKERS",
    flag: Some("workers"),
    value_name: Some("N"),
    default: Some("1"),
    purpose: "The number of workers when none is pinned",
    apply: |config, text| up_to(MAX_WORKERS as u32, text).map(|value| config.workers = value),
};
pub const QUEUES: Setting = Setting {
    variable: "XROCE_QUEUES",
    flag: Some("queues"),
    value_name: Some("LIST"),
    default: Some("all"),
    purpose: "The receive queues to take",
    apply: |config, text| parse::queues(text).map(|value| config.queues = value),
};
pub const UDP_PORT: Setting = Setting {
    variable: "XROCE_UDP_PORT",
    flag: Some("udp-port"),
    value_name: Some("PORT"),
    default: Some("4791"),
    purpose: "The UDP port of RoCEv2, the same on both ends",
    apply: |config, text| up_to(u16::MAX, text).map(|value| config.udp_port = value),
};
pub const UDP_TRAINS: Setting = Setting {
    variable: "XROCE_UDP_TRAINS",
    flag: Some("udp-trains"),
    value_name: Some("on|off"),
    default: Some("on"),
    purpose: "Have the kernel or the NIC cut long buffers into packets, on the UDP backend",
    apply: |config, text| parse::switch(text).map(|value| config.udp_trains = value),
};
pub const BUSY_POLL: Setting = Setting {
    variable: "XROCE_BUSY_POLL",
    flag: Some("busy-poll"),
    value_name: Some("MICROSECONDS"),
    default: None,
    purpose: "Run the NIC's driver from the polling thread, for this long at a time",
    apply: |config, text| parse::busy_poll(text).map(|value| config.busy_poll_micros = value),
};
pub const MEMORY_BUDGET: Setting = Setting {
    variable: "XROCE_MEMORY_BUDGET",
    flag: Some("memory-budget"),
    value_name: Some("SIZE"),
    default: Some("auto"),
    purpose: "The most memory to lock for frames",
    apply: |config, text| budget(text).map(|value| config.memory_budget_bytes = value),
};
pub const FRAME_POOL: Setting = Setting {
    variable: "XROCE_FRAME_POOL",
    flag: None,
    value_name: Some("SIZE"),
    default: Some("0"),
    purpose: "Further memory, to be lent as frames",
    apply: |config, text| parse::size(text).map(|value| config.frame_pool_bytes = value),
};
pub const HUGE_PAGES: Setting = Setting {
    variable: "XROCE_HUGE_PAGES",
    flag: None,
    value_name: None,
    default: Some("on"),
    purpose: "Put frames on huge pages if enough are free",
    apply: |config, text| parse::switch(text).map(|value| config.huge_pages = value),
};
pub const LOCK_MEMORY: Setting = Setting {
    variable: "XROCE_LOCK_MEMORY",
    flag: Some("lock-memory"),
    value_name: None,
    default: None,
    purpose: "Fault in and lock registered memory and the workers' own",
    apply: |config, text| parse::switch(text).map(|value| config.lock_memory = value),
};
pub const COPY_MODE: Setting = Setting {
    variable: "XROCE_COPY_MODE",
    flag: Some("copy-mode"),
    value_name: None,
    default: None,
    purpose: "Use AF_XDP's copy mode even where the driver has zero-copy",
    apply: |config, text| parse::switch(text).map(|value| config.copy_mode = value),
};
pub const GENERIC_XDP: Setting = Setting {
    variable: "XROCE_GENERIC_XDP",
    flag: Some("generic-xdp"),
    value_name: None,
    default: None,
    purpose: "Run the XDP program in the kernel's stack even where the driver would take it",
    apply: |config, text| parse::switch(text).map(|value| config.generic_xdp = value),
};
pub const TRAFFIC_CLASS: Setting = Setting {
    variable: "XROCE_TRAFFIC_CLASS",
    flag: Some("traffic-class"),
    value_name: Some("CLASS"),
    default: Some("0"),
    purpose: "The traffic class of whatever names none, such as 106 for DSCP 26, or eth0=106,eth1=162",
    apply: traffic_classes,
};
pub const PULL: Setting = Setting {
    variable: "XROCE_PULL",
    flag: None,
    value_name: None,
    default: Some("on"),
    purpose: "Read long messages straight from the memory of peers on this host",
    apply: |config, text| parse::switch(text).map(|value| config.pull = value),
};
pub const DCQCN: Setting = Setting {
    variable: "XROCE_DCQCN",
    flag: Some("dcqcn"),
    value_name: Some("SETTINGS"),
    default: Some("on"),
    purpose: "Congestion control: on, off, or parameters such as min_mbps=100",
    apply: |config, text| parse::dcqcn(text).map(|value| config.dcqcn = value),
};
pub const INJECT: Setting = Setting {
    variable: "XROCE_INJECT",
    flag: Some("inject"),
    value_name: Some("SPEC"),
    default: Some("off"),
    purpose: "Faults to inject, such as loss=2%,delay=5ms or reg_mr=3rd or 'flap after 2s for 500ms'",
    apply: |config, text| faults(text).map(|value| config.inject = value),
};
pub const CHECK: Setting = Setting {
    variable: "XROCE_CHECK",
    flag: Some("check"),
    value_name: None,
    default: None,
    purpose: "Report uses of the C verbs that are bugs or would fail on an adapter, and fail the run for an error",
    apply: |_, text| parse::switch(text).map(drop),
};
pub const QUIET: Setting = Setting {
    variable: "XROCE_QUIET",
    flag: Some("quiet"),
    value_name: None,
    default: None,
    purpose: "Write no lines that explain failures",
    apply: |_, text| parse::switch(text).map(drop),
};
pub const DEVICES: Setting = Setting {
    variable: "XROCE_DEVICES",
    flag: Some("device"),
    value_name: Some("[NAME=]IFACE"),
    default: None,
    purpose: "The interface of device xroce0, or of device NAME; repeat for xroce1 and so on",
    apply: |_, _| Ok(()),
};
pub const LIBRARY: Setting = Setting {
    variable: "XROCE_LIBRARY",
    flag: Some("library"),
    value_name: Some("FILE"),
    default: None,
    purpose: "The drop-in library [default: libxroce_dropin.so inside or beside this command, or in ../lib/xroce]",
    apply: |_, _| Ok(()),
};
pub const GROUP: Setting = Setting {
    variable: "XROCE_GROUP",
    flag: Some("group"),
    value_name: Some("GROUP"),
    default: None,
    purpose: "The group whose users are admitted, by name or number",
    apply: |_, _| Ok(()),
};

/// Those that a process reads when it opens a device. A wrong [`QUIET`] would be reported nowhere else.
pub const OF_PROCESS: &[Setting] = &[
    BACKEND,
    CPUS,
    WORKERS,
    QUEUES,
    UDP_PORT,
    UDP_TRAINS,
    BUSY_POLL,
    MEMORY_BUDGET,
    FRAME_POOL,
    HUGE_PAGES,
    LOCK_MEMORY,
    COPY_MODE,
    GENERIC_XDP,
    TRAFFIC_CLASS,
    PULL,
    DCQCN,
    INJECT,
    CHECK,
    QUIET,
];
/// Those that say what to open, and for whom.
pub const OF_COMMANDS: &[Setting] = &[DEVICES, LIBRARY, GROUP];

/// Not a user's setting: in this, `xroce run` tells the drop-in how MPICH is to start it on other hosts.
#[doc(hidden)]
pub const HYDRA_AGENT: &str = "HYDRA_XROCE_AGENT";

/// Nor is this: the sockets of each `xroce run` that has stayed as a parent of the process, separated by colons.
#[doc(hidden)]
pub const PARENTS: &str = "_XROCE_PARENTS";

/// UCX rates TCP on the same interface as highly as xroce, and would put long messages that way. The capital letter
/// tells this value from a user's.
#[doc(hidden)]
pub const UCX_WITHOUT_TCP_PUTS: (&str, &str) = ("UCX_TCP_PUT_ENABLE", "No");

/// Variables with the values that a command's flags give them.
pub type Overrides = [(&'static str, String)];

impl Setting {
    /// Its line of help, which leaves the variable for the commands that read it to name.
    pub fn help(&self) -> String {
        self.default
            .map_or(self.purpose.to_owned(), |default| format!("{} [default: {default}]", self.purpose))
    }

    /// Whether the variable of a switch says so.
    pub fn is_on(&self, overrides: &Overrides) -> bool {
        self.read(overrides).is_some_and(|text| parse::switch(&text) == Ok(true))
    }

    /// A flag's parser, which checks the text and keeps it.
    pub fn checker(&self) -> impl Fn(&str) -> Result<String> + Clone + use<> {
        let apply = self.apply;
        move |text| apply(&mut Config::default(), text).map(|()| text.to_owned())
    }

    /// Its variable's value. An empty one counts as not set.
    pub fn read(&self, overrides: &Overrides) -> Option<String> {
        let given = overrides.iter().find(|(name, _)| *name == self.variable).map(|(_, value)| value.clone());
        let value = given.or_else(|| Some(std::env::var_os(self.variable)?.to_string_lossy().into_owned()));
        value.filter(|value| !value.trim().is_empty())
    }
}

/// A line for each `XROCE_*` variable that is set and is none of ours, with the nearest that is.
pub fn unknown_variables() -> impl Iterator<Item = String> {
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    names.filter(|name| name.to_ascii_uppercase().starts_with("XROCE_")).filter_map(|name| {
        let likeness = |known| strsim::normalized_damerau_levenshtein(known, &name.to_ascii_uppercase());
        let known = OF_PROCESS.iter().chain(OF_COMMANDS).map(|setting| setting.variable);
        let nearest = known.max_by(|one, other| likeness(one).total_cmp(&likeness(other)))?;
        (nearest != name).then(|| format!("{} has no effect; did you mean {nearest}?", name.escape_debug()))
    })
}

impl Config {
    /// The defaults, changed by whichever `XROCE_*` variables are set and not empty.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&[])
    }

    /// The same for a command whose flags override some.
    #[doc(hidden)]
    pub fn from_env_with(overrides: &Overrides) -> Result<Self> {
        let mut config = Self::default();
        for setting in OF_PROCESS {
            let applied = setting.read(overrides).map_or(Ok(()), |text| (setting.apply)(&mut config, &text));
            applied.map_err(|error| Error::invalid(format!("{}: {error}", setting.variable)))?;
        }
        config.mode().map(|_| config)
    }
}

fn backend(text: &str) -> Result<Backend> {
    match text.trim().to_lowercase().as_str() {
        "auto" => Ok(Backend::Auto),
        "xdp" | "af_xdp" | "af-xdp" | "afxdp" => Ok(Backend::Xdp),
        "udp" => Ok(Backend::Udp),
        _ => Err(Error::invalid(format!("{text:?} is no backend; use auto, xdp or udp"))),
    }
}

fn budget(text: &str) -> Result<u64> {
    if text.trim().eq_ignore_ascii_case("auto") { Ok(0) } else { parse::size(text) }
}

fn faults(text: &str) -> Result<Option<Faults>> {
    let is_off =
        matches!(text.trim().to_ascii_lowercase().as_str(), "" | "none") || parse::switch(text) == Ok(false);
    (!is_off).then(|| text.parse()).transpose()
}

fn traffic_classes(config: &mut Config, text: &str) -> Result<()> {
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (interface, class) =
            item.rsplit_once('=').map_or((None, item), |(name, class)| (Some(name.trim()), class));
        let class = class.trim().to_ascii_lowercase();
        let class =
            class.strip_prefix("0x").map_or_else(|| class.parse(), |digits| u8::from_str_radix(digits, 16));
        let class = class.map_err(|_| {
            Error::invalid(format!(
                "{item:?} is no traffic class; use 0 to 255, which is four times the DSCP, or IFACE=CLASS"
            ))
        })?;
        match interface {
            Some(interface) => config.interface_classes.push((interface.to_owned(), class)),
            None => config.traffic_class = class,
        }
    }
    Ok(())
}

fn up_to<T: TryFrom<u64> + Into<u64>>(most: T, text: &str) -> Result<T> {
    let most = most.into();
    let number = text.trim().parse().ok().filter(|number| (1..=most).contains(number));
    number
        .and_then(|number| T::try_from(number).ok())
        .ok_or_else(|| Error::invalid(format!("{text:?} is not a number from 1 to {most}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traffic_class_is_for_all_interfaces_or_for_one() {
        let with = |text: &str| Config::from_env_with(&[(TRAFFIC_CLASS.variable, text.to_owned())]);
        let config = with(" 106, eth1 = 0xA2,\r").unwrap();
        assert_eq!(["eth0", "eth1"].map(|name| config.for_interface(name).traffic_class), [106, 162]);
        for text in ["256", "eth0", "eth0=", "-1"] {
            assert!(with(text).unwrap_err().to_string().contains("four times the DSCP"), "{text}");
        }
    }

    #[test]
    fn the_defaults_that_help_states_are_the_real_ones() {
        let mut config = Config::default();
        for Setting { variable, default, apply, .. } in OF_PROCESS {
            default.inspect(|text| apply(&mut config, text).unwrap());
            assert_eq!(config, Config::default(), "{variable}");
        }
    }
}
