//! The checks of the NIC, whose remedies differ from driver to driver.

use xroce::{Backend, Mtu};
use xroce_datapath::netdev::drivers::{ChannelRule, HardwareRoce, Version};
use xroce_datapath::netdev::{AttachedProgram, Stripping};
use xroce_datapath::wire::ROCE_UDP_PORT;

use super::checks::{ANOTHER_PORT, list, word};
use super::facts::Facts;
use super::finding::Finding;
use crate::kernel;

impl Facts {
    /// The interface that `ethtool` takes, which for a bond is its active port.
    pub(super) fn netdev(&self) -> String {
        word(&self.link.netdev().name)
    }

    pub(super) fn kernel_has(&self, version: Version) -> bool {
        kernel::version(&self.kernel_release) >= version
    }

    pub(super) fn xdp(&self) -> Finding {
        let (netdev, driver) = (self.netdev(), self.nic.facts());
        let obstacles: Vec<_> = self.channel_obstacle().into_iter().chain(self.feature_obstacle()).collect();
        let is_undeclared = self.xdp.is_some_and(|xdp| !xdp.native) && !self.link.loopback;
        match (self.xdp_program, driver.needs_generic) {
            _ if !self.users.is_empty() => {
                Finding::ok(format!("in use by {}", self.users.join(", ").escape_debug()))
            }
            (Some(AttachedProgram { id, mode }), _) => Finding::failure(
                format!("XDP program {id} is attached, and xroce never replaces one"),
                format!(
                    "stop its owner (`bpftool prog show id {id}`), or run `ip link set dev {netdev} {mode} off`"
                ),
            ),
            (None, Some(reason)) => Finding::ok(format!("xroce uses generic XDP, since {reason}")),
            _ if self.config.generic_xdp => Finding::ok("xroce uses generic XDP, as it is told"),
            _ if !obstacles.is_empty() => {
                let (needs, commands): (Vec<_>, Vec<_>) = obstacles.into_iter().unzip();
                Finding::warning(
                    format!("native XDP needs {}, and generic XDP is slower", needs.join(" and ")),
                    format!("run `{}`", commands.join("; ")),
                )
            }
            // Some drivers declare none until the MTU fits, which has its own finding.
            _ if is_undeclared && self.native_mtu().is_none_or(|most| self.link.mtu <= most) => {
                Finding::warning(
                    "the driver declares no native XDP, and generic XDP is slower",
                    "use an interface for which `xroce status` says native, or `--backend udp`",
                )
            }
            _ => Finding::ok("no program is attached"),
        }
    }

    /// What native XDP lacks, and the command that gives it.
    fn channel_obstacle(&self) -> Option<(String, String)> {
        let (netdev, now, most) = (self.netdev(), self.nic.channels, self.nic.most_channels);
        let half = (most.combined.max(most.receive.min(most.transmit)) / 2).max(1);
        let (need, counts) = match self.nic.facts().channels {
            ChannelRule::Combined if now.combined == 0 && now.receive != 0 => {
                ("combined channels", format!("rx 0 tx 0 combined {}", now.receive.min(most.combined)))
            }
            ChannelRule::Half if now.combined > half => {
                ("half the channels free", format!("combined {half}"))
            }
            ChannelRule::Half if now.receive > half || now.receive != now.transmit => {
                let count = half.min(now.receive);
                ("equal queue counts, with half of them free", format!("rx {count} tx {count}"))
            }
            _ => return None,
        };
        Some((need.into(), format!("ethtool -L {netdev} {counts}")))
    }

    fn feature_obstacle(&self) -> Option<(String, String)> {
        let is_on = |feature: &&str| self.nic.features.iter().any(|on| on == feature);
        let features: Vec<_> = self.nic.facts().features_off.iter().copied().filter(is_on).collect();
        (!features.is_empty()).then(|| {
            (
                format!("{} off", features.join(" and ")),
                format!("ethtool -K {} {} off", self.netdev(), features.join(" off ")),
            )
        })
    }

    /// The largest MTU for native XDP, if there is one.
    fn native_mtu(&self) -> Option<u32> {
        let driver = self.nic.facts();
        let known = driver.native_mtu.filter(|&(_, lifted)| !self.kernel_has(lifted)).map(|(most, _)| most);
        known.or_else(|| self.xdp.filter(|xdp| xdp.native && !xdp.multi_buffer).map(|_| driver.zero_copy_mtu))
    }

    pub(super) fn mtu(&self) -> Finding {
        let (name, link_mtu, driver) = (self.name(), self.link.mtu, self.nic.facts());
        let Some(mtu) = Mtu::largest_for_link(link_mtu) else {
            return Finding::failure(
                format!("MTU {link_mtu} is too small for RoCE"),
                format!("run `ip link set {name} mtu 1500`"),
            );
        };
        let costs = |what: &str, most: u32, otherwise: Option<String>| {
            let roce_mtu = Mtu::largest_for_link(most).unwrap_or(mtu);
            Finding::warning(
                format!("MTU {link_mtu} costs {what}, which this driver has for one buffer only"),
                format!(
                    "run `ip link set {name} mtu {most}`, for RoCE MTU {roce_mtu}{}",
                    otherwise.unwrap_or_default()
                ),
            )
        };
        let is_native =
            self.backend == Backend::Xdp && !self.config.generic_xdp && driver.needs_generic.is_none();
        let wants_zero_copy = self.xdp.is_some_and(|xdp| xdp.zero_copy && !xdp.zero_copy_multi_buffer)
            && !self.config.copy_mode;
        match self.native_mtu() {
            Some(most) if is_native && link_mtu > most => {
                let unset = |flag| format!(", or `ethtool --set-priv-flags {} {flag} off`", self.netdev());
                costs("native XDP", most, driver.native_mtu_flag.map(unset))
            }
            _ if is_native && wants_zero_copy && link_mtu > driver.zero_copy_mtu => {
                costs("zero-copy", driver.zero_copy_mtu, None)
            }
            _ => Finding::ok(format!("MTU {link_mtu} has room for RoCE MTU {mtu}")),
        }
    }

    pub(super) fn hardware_takes_port(&self) -> Option<Finding> {
        let port = self.config.udp_port;
        let device = self.hardware_rdma_devices.first().filter(|_| port == ROCE_UDP_PORT)?;
        let pci = self.nic.pci_address.as_deref().unwrap_or_default();
        let taken = |verb| {
            format!("hardware RoCE ({}) {verb} UDP port {port} before the kernel sees it", word(device))
        };
        let disable =
            |mode| format!("`devlink dev param set pci/{pci} name enable_roce value false cmode {mode}`");
        let remedy = match self.nic.facts().hardware_roce {
            HardwareRoce::Reload => {
                let remedy = format!(
                    "run {} and `devlink dev reload pci/{pci}`, or {ANOTHER_PORT}",
                    disable("driverinit")
                );
                return Some(Finding::failure(taken("takes"), remedy));
            }
            HardwareRoce::Module(module, since) if self.kernel_has(since) => {
                format!("run `modprobe -r {module}`, and for later boots {}", disable("permanent"))
            }
            HardwareRoce::Module(module, _) => format!("run `modprobe -r {module}`"),
            HardwareRoce::Unknown => "unload its driver with `modprobe -r`".into(),
        };
        Some(Finding::warning(taken("may take"), format!("{remedy}, or {ANOTHER_PORT}")))
    }

    pub(super) fn vlan(&self) -> Finding {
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

    /// The kinds of flow, as `ethtool` calls them, in which RoCE comes to this host's routable addresses.
    pub(super) fn flow_types(&self) -> Vec<(bool, &'static str)> {
        let has =
            |is_ipv6| self.link.addresses.iter().any(|it| it.ip.is_ipv6() == is_ipv6 && !it.is_link_scoped);
        let kinds = [(false, "udp4"), (true, "udp6")].into_iter();
        kinds.filter(|&(is_ipv6, _)| has(is_ipv6) || !is_ipv6 && !has(true)).collect()
    }

    /// The queues on which RoCE arrives.
    fn reachable_queues(&self, is_ipv6: bool) -> Vec<u32> {
        let rule =
            self.port_rules.iter().find(|rule| (rule.is_ipv6, rule.port) == (is_ipv6, self.config.udp_port));
        match rule {
            Some(rule) => rule.queues.clone(),
            None if self.nic.rss_queues.is_empty() => (0..self.nic.receive_queues).collect(),
            None => self.nic.rss_queues.clone(),
        }
    }

    pub(super) fn queues(&self) -> Finding {
        let bound = match &self.needs {
            Ok(needs) => &needs.queues,
            Err(error) => return Finding::from_error(error),
        };
        let (netdev, port) = (self.netdev(), self.config.udp_port);
        for (is_ipv6, flow) in self.flow_types() {
            let unbound: Vec<_> =
                self.reachable_queues(is_ipv6).into_iter().filter(|it| !bound.contains(it)).collect();
            if unbound.is_empty() {
                continue;
            }
            let rule = format!("ethtool -N {netdev} flow-type {flow} dst-port {port} action {}", bound[0]);
            return Finding::failure(
                format!(
                    "RoCE that arrives on queues {} is lost, since only {} are bound",
                    list(&unbound),
                    list(bound)
                ),
                match self.kernel_has(self.nic.facts().port_rules) {
                    true => format!("run `ethtool -K {netdev} ntuple on; {rule}`, or unset XROCE_QUEUES"),
                    false => "unset XROCE_QUEUES, since this driver cannot steer by port".into(),
                },
            );
        }
        if bound.len() > 1 && self.nic.hashes_udp_ports == Some(false) {
            return Finding::warning(
                "RSS ignores UDP ports, so all queue pairs of one peer share a queue",
                format!("run `ethtool -N {netdev} rx-flow-hash udp4 sdfn`"),
            );
        }
        Finding::ok(format!("every queue that RoCE can reach is bound ({})", list(bound)))
    }

    /// The command that has each frame interrupt at once, unless it does already.
    pub(super) fn unmoderate(&self) -> Option<String> {
        let (_, adapts) = self.nic.moderation.filter(|&moderation| moderation != (0, false))?;
        Some(format!(
            "ethtool -C {}{} rx-usecs 0",
            self.netdev(),
            if adapts { " adaptive-rx off" } else { "" }
        ))
    }

    pub(super) fn interrupts(&self) -> Finding {
        let is_polling = self.config.busy_poll_micros != 0;
        match self.nic.moderation.zip(self.unmoderate()) {
            _ if is_polling && !self.kernel_has(self.nic.facts().napi_id) => Finding::warning(
                "the driver gives no NAPI id, so busy polling does nothing and frames come by interrupt",
                "unset XROCE_BUSY_POLL",
            ),
            _ if is_polling => Finding::ok("the workers poll the driver"),
            Some(((microseconds, _), command)) if !self.config.cores.is_empty() => Finding::warning(
                format!("workers spin, while a frame may wait {microseconds} µs for its interrupt"),
                format!("run `{command}`"),
            ),
            Some(((microseconds, _), command)) => Finding::ok(format!(
                "a frame may wait {microseconds} µs for its interrupt, unless you run `{command}`"
            )),
            None => Finding::ok("none is held back"),
        }
    }
}
