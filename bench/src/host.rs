//! What a result must record of a machine, to be judged later.

use std::time::SystemTime;

use procfs::{CpuTime, CurrentSI, KernelStats};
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

/// How long all of the machine's cores together have worked, and how long they have had nothing to do.
#[derive(Clone, Copy)]
pub struct ProcessorTime {
    busy_ticks: u64,
    idle_ticks: u64,
}

impl ProcessorTime {
    pub fn now() -> Option<Self> {
        let CpuTime { user, nice, system, idle, iowait, irq, softirq, steal, .. } =
            KernelStats::current().ok()?.total;
        let others: u64 = [irq, softirq, steal].into_iter().flatten().sum();
        Some(Self { busy_ticks: user + nice + system + others, idle_ticks: idle + iowait.unwrap_or(0) })
    }

    pub fn percent_since(self, earlier: Self) -> f64 {
        let busy = self.busy_ticks.saturating_sub(earlier.busy_ticks);
        let idle = self.idle_ticks.saturating_sub(earlier.idle_ticks);
        100.0 * busy as f64 / (busy + idle).max(1) as f64
    }
}
