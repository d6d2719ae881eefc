//! What a result must record of a machine, to be judged later.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use xroce::Device;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub interface: Option<String>,
    /// Its PCI vendor and device, such as `15b3:1017`.
    pub nic: Option<String>,
    pub driver: Option<String>,
    pub speed_mbps: Option<u32>,
}

impl Host {
    /// This machine, with one of its interfaces if the test uses one.
    pub fn this(interface: Option<&str>) -> Self {
        let system = rustix::system::uname();
        let (driver, address) = interface.map(Device::driver_of).unwrap_or_default();
        let identifier = |file: &str| {
            let text =
                std::fs::read_to_string(format!("/sys/bus/pci/devices/{}/{file}", address.as_ref()?)).ok()?;
            Some(text.trim().trim_start_matches("0x").to_owned())
        };
        Self {
            name: system.nodename().to_string_lossy().into(),
            kernel: system.release().to_string_lossy().into(),
            interface: interface.map(Into::into),
            nic: identifier("vendor")
                .zip(identifier("device"))
                .map(|(vendor, device)| format!("{vendor}:{device}")),
            driver,
            speed_mbps: interface.and_then(|name| Device::inspect(name).ok()?.speed_mbps),
        }
    }
}

/// The time now, in UTC, as RFC 3339 writes it.
pub fn date() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// How long all of the machine's cores have worked, and how long they have been there, in ticks.
#[derive(Clone, Copy)]
pub struct ProcessorTime([u64; 2]);

impl ProcessorTime {
    pub fn now() -> Option<Self> {
        let text = std::fs::read_to_string("/proc/stat").ok()?;
        let ticks: Vec<u64> = text.lines().next()?.split_whitespace().flat_map(str::parse).take(8).collect();
        let (all, waiting) = (ticks.iter().sum::<u64>(), ticks.get(3..5)?.iter().sum::<u64>());
        Some(Self([all - waiting, all]))
    }

    pub fn percent_since(self, earlier: Self) -> f64 {
        let [busy, all] = [0, 1].map(|place| self.0[place].saturating_sub(earlier.0[place]));
        100.0 * busy as f64 / all.max(1) as f64
    }
}
