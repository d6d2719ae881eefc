//! The checks of this host: pure functions of the [`Facts`].

use xroce::{Backend, GidEntry, Mtu};
use xroce_datapath::wire::ROCE_UDP_PORT;
use xroce_share::Ownership;

use super::facts::Facts;
use super::finding::{Finding, Verdict};
use crate::kernel;

const OLDEST_KERNEL: [u32; 2] = [6, 1];
pub const ANOTHER_PORT: &str = "set another XROCE_UDP_PORT on both ends";

/// All about the active port, and what else is wrong with a bond's others.
pub fn of_ports(ports: &[Facts]) -> Vec<(&'static str, Finding)> {
    let mut findings = all(&ports[0]);
    for of_standby in ports[1..].iter().flat_map(all) {
        if of_standby.1.verdict != Verdict::Ok && !findings.contains(&of_standby) {
            findings.push(of_standby);
        }
    }
    findings
}

pub fn all(facts: &Facts) -> Vec<(&'static str, Finding)> {
    let (first, last) = (
        [
            ("interface", facts.interface()),
            ("kernel", facts.kernel()),
            ("backend", facts.backend()),
            ("admission", facts.admission()),
        ],
        [("gids", facts.gids()), ("mtu", facts.mtu()), ("numa", facts.numa()), ("cores", facts.cores())],
    );
    let own = match facts.backend {
        _ if facts.link.loopback => Vec::new(),
        Backend::Udp => vec![("udp_port", facts.socket_port()), ("receive_buffer", facts.receive_buffer())],
        _ => vec![
            ("capabilities", facts.capabilities()),
            ("locked_memory", facts.locked_memory()),
            ("xdp", facts.xdp()),
            ("udp_port", facts.udp_port()),
            ("vlan", facts.vlan()),
            ("queues", facts.queues()),
            ("interrupts", facts.interrupts()),
        ],
    };
    first.into_iter().chain(own).chain(last).collect()
}

/// A name as one word of a command that may be pasted into a shell.
pub fn word(name: &str) -> String {
    match name.chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c)) {
        true => name.to_owned(),
        false => format!("$'{}'", name.as_bytes().escape_ascii()),
    }
}

/// Such as `0-3,8`.
pub fn list(numbers: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

impl Facts {
    pub(super) fn name(&self) -> String {
        word(&self.link.name)
    }

    fn interface(&self) -> Finding {
        let driver = self.nic.driver.as_ref().map_or(String::new(), |driver| format!(" ({})", word(driver)));
        self.link.check_usable().map_or_else(Finding::from_error, |()| {
            Finding::ok(format!("{}{driver} is up, and GID 0 is {}", self.name(), self.link.addresses[0].ip))
        })
    }

    fn kernel(&self) -> Finding {
        let release = self.kernel_release.escape_debug();
        let version = kernel::version(&self.kernel_release);
        let upgrade =
            "install Linux 6.6 or later, such as with `apt install -t bookworm-backports linux-image-amd64`";
        if self.is_sandboxed {
            Finding::ok("the kernel is a sandbox's")
        } else if version < OLDEST_KERNEL {
            Finding::failure(format!("Linux {release} is older than 6.1"), upgrade)
        } else if self.backend == Backend::Xdp
            && version < kernel::MULTI_BUFFER
            && self.link.mtu >= Mtu::Bytes4096.link_mtu_bytes()
        {
            Finding::warning(
                format!("Linux {release} has no multi-buffer AF_XDP, so the RoCE MTU is 2048"),
                upgrade,
            )
        } else {
            Finding::ok(format!("Linux {release}"))
        }
    }

    fn capabilities(&self) -> Finding {
        match &self.missing_capabilities {
            None => Finding::ok("CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF are held"),
            Some(_) if matches!(self.ownership, Some(Ownership::Server { .. })) => {
                Finding::ok("none are needed, since `xroce serve` holds the interface")
            }
            Some(missing) if self.users.is_empty() => Finding::from_error(missing),
            Some(_) => Finding::warning(
                "without privileges, a program works only if the process that holds the interface admits it",
                format!("have `sudo xroce serve {}` hold it", self.name()),
            ),
        }
    }

    fn locked_memory(&self) -> Finding {
        let Ok(needs) = &self.needs else {
            return Finding::ok("nothing is locked until the queues are in order");
        };
        let [needed_kib, least_kib] =
            [needs.locked_bytes, needs.least_bytes].map(|bytes| bytes.div_ceil(1024));
        let raise =
            format!("run `sudo prlimit --pid $$ --memlock={}`, or grant CAP_IPC_LOCK", needed_kib * 1024);
        match self.lockable_bytes.map(|bytes| bytes / 1024).filter(|_| self.users.is_empty()) {
            Some(limit_kib) if limit_kib < least_kib => Finding::failure(
                format!("frames need {least_kib} KiB, and the limit is {limit_kib} KiB"),
                raise,
            ),
            Some(limit_kib) if limit_kib < needed_kib => Finding::warning(
                format!(
                    "frames make do with the limit of {limit_kib} KiB, and are faster with {needed_kib} KiB"
                ),
                raise,
            ),
            _ => Finding::ok(format!("the process that holds the interface locks {needed_kib} KiB")),
        }
    }

    fn udp_port(&self) -> Finding {
        let port = self.config.udp_port;
        match (self.hardware_takes_port(), self.rxe_devices.first()) {
            (Some(finding), _) => finding,
            (_, Some(device)) if port == ROCE_UDP_PORT => Finding::warning(
                format!(
                    "rxe ({}) uses UDP port {port} here, and gets nothing while xroce runs",
                    word(device)
                ),
                format!("run `rdma link delete {}`, or {ANOTHER_PORT}", word(device)),
            ),
            _ if self.is_udp_port_bound => Finding::warning(
                format!(
                    "a socket is bound to UDP port {port}, and gets nothing from {} while xroce runs",
                    self.name()
                ),
                format!("find it with `ss -uanp sport = :{port}` or `rdma link`, or {ANOTHER_PORT}"),
            ),
            _ => Finding::ok(format!("nothing else uses UDP port {port}")),
        }
    }

    fn gids(&self) -> Finding {
        match GidEntry::complaint_about(&self.link, &GidEntry::table_of(&self.link, Some(self.backend))) {
            Some((detail, remedy)) => Finding::warning(detail, remedy),
            None => Finding::ok("every address has its entries"),
        }
    }
}
