//! The checks of this host: pure functions of the [`Facts`].

use xroce::{Backend, GidEntry, Mtu};
use xroce_datapath::netdev::Stripping;

use super::facts::Facts;
use super::finding::Finding;
use crate::kernel;

const OLDEST_KERNEL: [u32; 2] = [6, 1];
/// The largest MTU that mlx5 fits in one buffer, whichever kind of XDP program it runs.
const SINGLE_BUFFER_MTU: u32 = 3498;
const STANDARD_UDP_PORT: u16 = 4791;
const ANOTHER_PORT: &str = "set another XROCE_UDP_PORT on both ends";

pub fn all(facts: &Facts) -> Vec<(&'static str, Finding)> {
    let (first, last) = (
        [("interface", facts.interface()), ("kernel", facts.kernel()), ("backend", facts.backend())],
        [("gids", facts.gids()), ("mtu", facts.mtu()), ("numa", facts.numa())],
    );
    let own = match facts.backend {
        Backend::Udp => vec![("udp_port", facts.socket_port()), ("receive_buffer", facts.receive_buffer())],
        _ => vec![
            ("capabilities", facts.capabilities()),
            ("locked_memory", facts.locked_memory()),
            ("xdp", facts.xdp()),
            ("udp_port", facts.udp_port()),
            ("vlan", facts.vlan()),
            ("queues", facts.queues()),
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
fn list(numbers: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

impl Facts {
    fn name(&self) -> String {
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
        let needed_kib = needs.locked_bytes.div_ceil(1024) as u64;
        match self.lockable_bytes.map(|bytes| bytes / 1024) {
            Some(limit_kib) if limit_kib < needed_kib && self.users.is_empty() => Finding::failure(
                format!("frames need {needed_kib} KiB, and the limit is {limit_kib} KiB"),
                format!("run `sudo prlimit --pid $$ --memlock={}`, or grant CAP_IPC_LOCK", needed_kib * 1024),
            ),
            _ => Finding::ok(format!("the process that holds the interface locks {needed_kib} KiB")),
        }
    }

    fn xdp(&self) -> Finding {
        let name = self.name();
        match (self.xdp_program_id, self.xdp) {
            _ if !self.users.is_empty() => {
                Finding::ok(format!("in use by {}", self.users.join(", ").escape_debug()))
            }
            (Some(id), _) => Finding::failure(
                format!("XDP program {id} is attached, and xroce never replaces one"),
                format!(
                    "stop its owner (`bpftool prog show id {id}`), or run `ip link set dev {name} xdp off`"
                ),
            ),
            (None, Some(xdp)) if !xdp.native && !self.link.loopback => Finding::warning(
                "the driver declares no native XDP, and generic XDP is slower",
                "use an interface for which `xroce status` says native",
            ),
            (None, _) => Finding::ok("no program is attached"),
        }
    }

    pub(super) fn hardware_takes_port(&self) -> Option<Finding> {
        let port = self.config.udp_port;
        let device = self.hardware_rdma_devices.first().filter(|_| port == STANDARD_UDP_PORT)?;
        let pci = self.nic.pci_address.as_deref().unwrap_or_default();
        let taken = |verb| {
            format!("hardware RoCE ({}) {verb} UDP port {port} before the kernel sees it", word(device))
        };
        Some(match self.nic.driver.as_deref() {
            Some("mlx5_core") => Finding::failure(
                taken("takes"),
                format!(
                    "run `devlink dev param set pci/{pci} name enable_roce value false cmode driverinit` \
                     and `devlink dev reload pci/{pci}`, or {ANOTHER_PORT}"
                ),
            ),
            Some("bnxt_en") => {
                Finding::warning(taken("may take"), format!("run `modprobe -r bnxt_re`, or {ANOTHER_PORT}"))
            }
            _ => Finding::warning(
                taken("may take"),
                format!("unload its driver with `modprobe -r`, or {ANOTHER_PORT}"),
            ),
        })
    }

    fn udp_port(&self) -> Finding {
        let port = self.config.udp_port;
        match (self.hardware_takes_port(), self.rxe_devices.first()) {
            (Some(finding), _) => finding,
            (_, Some(device)) if port == STANDARD_UDP_PORT => Finding::warning(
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

    fn vlan(&self) -> Finding {
        let mut vlans: Vec<u32> =
            self.link.addresses.iter().filter_map(|it| it.vlan).map(u32::from).collect();
        vlans.sort_unstable();
        vlans.dedup();
        let is_told = self.xdp.is_some_and(|xdp| xdp.gives_vlan_tags);
        match (self.nic.vlan_stripping, is_told, &vlans[..]) {
            (Stripping::Off, ..) => Finding::ok("XDP sees tags in their frames"),
            (_, true, _) => Finding::ok("the driver tells XDP the tags that it strips"),
            (Stripping::On, ..) => {
                Finding::ok("xroce turns the stripping of tags off when it opens the interface")
            }
            (Stripping::Always, _, []) => Finding::warning(
                "tags are stripped and XDP is not told them, so any VLAN that reaches the interface passes for none",
                "let only untagged frames reach it",
            ),
            (Stripping::Always, _, vlans) => Finding::failure(
                format!(
                    "tags are stripped and XDP is not told them, so no RoCE arrives on VLAN {}",
                    list(vlans)
                ),
                match self.nic.driver.as_deref() {
                    Some("veth") => {
                        "run `ethtool -K PEER txvlan off` on the veth's other end, or use Linux 6.8"
                    }
                    _ => "use an interface that carries the one VLAN untagged",
                },
            ),
        }
    }

    fn gids(&self) -> Finding {
        match GidEntry::complaint_about(&self.link, &GidEntry::table_of(&self.link, Some(self.backend))) {
            Some((detail, remedy)) => Finding::warning(detail, remedy),
            None => Finding::ok("every address has its entries"),
        }
    }

    fn queues(&self) -> Finding {
        let bound = match &self.needs {
            Ok(needs) => &needs.queues,
            Err(error) => return Finding::from_error(error),
        };
        let (name, nic, port) = (self.name(), &self.nic, self.config.udp_port);
        let reachable = if nic.rss_queues.is_empty() {
            (0..nic.receive_queues).collect()
        } else {
            nic.rss_queues.clone()
        };
        let unbound: Vec<_> = reachable.into_iter().filter(|queue| !bound.contains(queue)).collect();
        if !unbound.is_empty() {
            let detail = format!(
                "RoCE that arrives on queues {} is lost, since only {} are bound",
                list(&unbound),
                list(bound)
            );
            let rule = format!("ethtool -N {name} flow-type udp4 dst-port {port} action {}", bound[0]);
            match nic.steering_rules {
                0 => Finding::failure(
                    detail,
                    format!("run `ethtool -K {name} ntuple on; {rule}`, or unset XROCE_QUEUES"),
                ),
                _ => Finding::warning(
                    detail,
                    format!("see that `ethtool -n {name}` lists a rule like `{rule}`"),
                ),
            }
        } else if bound.len() > 1 && nic.hashes_udp_ports == Some(false) {
            Finding::warning(
                "RSS ignores UDP ports, so all queue pairs of one peer share a queue",
                format!("run `ethtool -N {name} rx-flow-hash udp4 sdfn`"),
            )
        } else {
            Finding::ok(format!("every queue that RoCE can reach is bound ({})", list(bound)))
        }
    }

    fn mtu(&self) -> Finding {
        let (name, link_mtu) = (self.name(), self.link.mtu);
        let Some(mtu) = Mtu::largest_for_link(link_mtu) else {
            return Finding::failure(
                format!("MTU {link_mtu} is too small for RoCE"),
                format!("run `ip link set {name} mtu 1500`"),
            );
        };
        let (xdp, lower) = (
            self.xdp.unwrap_or_default(),
            format!("run `ip link set {name} mtu {SINGLE_BUFFER_MTU}`, for RoCE MTU 2048"),
        );
        match self.backend == Backend::Xdp && link_mtu > SINGLE_BUFFER_MTU {
            true if xdp.native && !xdp.multi_buffer => Finding::warning(
                format!("MTU {link_mtu} costs native XDP, which this driver has for one buffer only"),
                lower,
            ),
            true if xdp.zero_copy && !xdp.zero_copy_multi_buffer && !self.config.copy_mode => {
                Finding::warning(
                    format!("MTU {link_mtu} costs zero-copy, which this driver has for one buffer only"),
                    lower,
                )
            }
            _ => Finding::ok(format!("MTU {link_mtu} has room for RoCE MTU {mtu}")),
        }
    }

    fn numa(&self) -> Finding {
        let (Some(node), Some(near)) = (self.nic.numa_node, &self.near_cores) else {
            return Finding::ok("the interface belongs to no NUMA node");
        };
        let far: Vec<_> = self.cores.iter().copied().filter(|core| !near.contains(core)).collect();
        let detail =
            format!("the NIC is on node {node}, and workers may run on cores {} of another", list(&far));
        match (far.is_empty(), self.config.cores.is_empty()) {
            (true, _) => Finding::ok(format!("workers run on node {node}, with the NIC")),
            (false, true) => {
                Finding::warning(detail, format!("start the program with `taskset -c {}`", list(near)))
            }
            (false, false) => Finding::warning(detail, format!("choose XROCE_CPUS among {}", list(near))),
        }
    }
}
