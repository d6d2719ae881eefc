//! The checks of where workers run, and the commands that give them cores and queues of their own.

use super::checks::list;
use super::facts::Facts;
use super::finding::Finding;
use crate::tool::{Error, Result};

fn without(all: &[u32], some: &[u32]) -> Vec<u32> {
    all.iter().copied().filter(|it| !some.contains(it)).collect()
}

impl Facts {
    pub(super) fn numa(&self) -> Finding {
        let (Some(node), Some(near)) = (self.nic.numa_node, &self.near_cores) else {
            return Finding::ok("the interface belongs to no NUMA node");
        };
        let is_pinned = !self.config.cores.is_empty();
        let far = without(if is_pinned { &self.config.cores } else { &self.allowed_cores }, near);
        let detail =
            format!("the NIC is on node {node}, and workers may run on cores {} of another", list(&far));
        match (far.is_empty(), is_pinned) {
            (true, _) => Finding::ok(format!("workers run on node {node}, with the NIC")),
            (false, false) => {
                Finding::warning(detail, format!("start the program with `taskset -c {}`", list(near)))
            }
            (false, true) => Finding::warning(detail, format!("choose XROCE_CPUS among {}", list(near))),
        }
    }

    pub(super) fn cores(&self) -> Finding {
        let (pinned, allowed) = (&self.config.cores, &self.allowed_cores);
        let see_pin = format!("see `xroce doctor {} --pin`", self.name());
        let is_interrupted = |core: &u32| self.interrupts.iter().any(|(_, cores)| cores.contains(core));
        let interrupted: Vec<_> = pinned.iter().copied().filter(is_interrupted).collect();
        if !self.refused_cores.is_empty() {
            Finding::failure(
                format!("no thread can run on cores {}", list(&self.refused_cores)),
                format!("choose XROCE_CPUS among {}", list(allowed)),
            )
        } else if !self.taken_cores.is_empty() && self.users.is_empty() {
            Finding::warning(
                format!(
                    "another device's workers spin on cores {}, and each would wait milliseconds for its turn",
                    list(&self.taken_cores)
                ),
                "give every device cores of its own in XROCE_CPUS",
            )
        } else if without(allowed, pinned).is_empty()
            || pinned.is_empty() && self.config.workers as usize >= allowed.len()
        {
            Finding::warning(
                format!("workers spin on all of cores {}, which leaves the program none", list(allowed)),
                "use fewer workers, or give the program more cores with `taskset`",
            )
        } else if !interrupted.is_empty() && self.config.busy_poll_micros == 0 {
            Finding::warning(
                format!("the NIC interrupts the workers on cores {}", list(&interrupted)),
                see_pin,
            )
        } else if pinned.is_empty() {
            Finding::ok(format!("no worker is pinned; for that, {see_pin}"))
        } else {
            Finding::ok(format!("workers have cores {} to themselves", list(pinned)))
        }
    }

    /// A script that pins queues, interrupts and workers: those of `XROCE_CPUS`, or else on the NIC's last cores.
    pub(super) fn pinning(&self) -> Result<String> {
        let near = self.near_cores.as_ref().map(|near| without(near, &without(near, &self.allowed_cores)));
        let near = near.filter(|near| near.len() > 1).unwrap_or_else(|| self.allowed_cores.clone());
        let workers = match &self.config.cores[..] {
            [] => &near[near.len().saturating_sub(self.config.workers.max(1) as usize)..],
            chosen => chosen,
        };
        let others = [&near, &self.allowed_cores].map(|cores| without(cores, workers));
        let Some(others) = others.iter().find(|cores| !cores.is_empty()) else {
            let cores = list(workers);
            return Err(Error::Other(format!(
                "workers on cores {cores} leave the program none; use fewer, or none"
            )));
        };
        let (mut lines, queues) = self.steering(workers.len() as u32);
        if !self.interrupts.is_empty() {
            lines.push("# Interrupts keep off the workers' cores. irqbalance would move them back.".into());
            lines.push("systemctl stop irqbalance".into());
            let places = self.interrupts.iter().zip(others.iter().cycle());
            lines.extend(
                places.map(|((irq, _), core)| format!("echo {core} > /proc/irq/{irq}/smp_affinity_list")),
            );
        }
        lines.extend(self.unmoderate());
        lines.push(format!(
            "# Then run: XROCE_CPUS={}{queues} taskset -c {} xroce run -d {} -- PROGRAM",
            list(workers),
            list(others),
            self.name()
        ));
        Ok(lines.join("\n") + "\n")
    }

    /// The commands that keep the last queues for RoCE, and the variable that binds just those.
    fn steering(&self, workers: u32) -> (Vec<String>, String) {
        let (netdev, driver, port) = (self.netdev(), self.nic.facts(), self.config.udp_port);
        let first = self.nic.receive_queues.saturating_sub(workers);
        let is_spread = workers > 1;
        if first == 0 || !self.kernel_has(driver.port_rules) || is_spread && !driver.has_rss_contexts {
            return (
                vec!["# RoCE cannot be steered to a queue for each worker, so the workers share all.".into()],
                String::new(),
            );
        }
        let queues = list(&(first..first + workers).collect::<Vec<_>>());
        let mut lines = vec![
            format!("# RoCE goes to queues {queues}, and all else to the others."),
            format!("ethtool -X {netdev} equal {first}"),
            format!("ethtool -K {netdev} ntuple on"),
        ];
        if is_spread {
            lines.push(format!(
                "context=$(ethtool -X {netdev} start {first} equal {workers} context new | tr -dc 0-9)"
            ));
        }
        let target = if is_spread { "context \"$context\"".into() } else { format!("action {first}") };
        for (_, flow) in self.flow_types() {
            lines.extend(is_spread.then(|| format!("ethtool -N {netdev} rx-flow-hash {flow} sdfn")));
            lines.push(format!("ethtool -N {netdev} flow-type {flow} dst-port {port} {target}"));
        }
        (lines, format!(" XROCE_QUEUES={queues}"))
    }
}
