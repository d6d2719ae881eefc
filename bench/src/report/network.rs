//! Two hosts in namespaces of their own, back to back or through a bridge. Nothing outside them changes.

use std::process::Stdio;

use serde_json::Value;

use super::child::{self, CommandLine};
use crate::error::{Error, Result, ensure};

pub const INTERFACE: &str = "eth0";
pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
pub const ADDRESSES: [&str; 2] = ["198.18.0.1", "198.18.0.2"];
/// Room for RoCE MTU 4096 and its headers.
const MTU: &str = "mtu 4200";

/// Deleted on drop.
pub struct Namespace(String);

impl Namespace {
    fn new(role: &str) -> Result<Self> {
        let namespace = Self(format!("xroce-report-{}-{role}", std::process::id()));
        CommandLine::default().words("ip netns add").word(&namespace.0).run()?;
        Ok(namespace)
    }

    /// The start of a command line that runs inside.
    pub fn line(&self) -> CommandLine {
        CommandLine::default().words("ip netns exec").word(&self.0)
    }

    fn ip(&self, arguments: &str) -> Result<String> {
        CommandLine::default().words("ip -n").word(&self.0).words(arguments).run()
    }

    /// The kernel lets a link carry frames some time after it is set up.
    fn wait_for(&self, interface: &str, state: &str) -> Result<()> {
        let show = format!("-details link show dev {interface}");
        let reached = child::poll(child::GRACE, || Ok(self.ip(&show)?.contains(state)))?;
        ensure!(reached, "{interface} in {} never reached {state}", self.0);
        Ok(())
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Not `CommandLine::run`, which gives up after an interrupt.
        let _ = CommandLine::default()
            .words("ip netns delete")
            .word(&self.0)
            .command()
            .stderr(Stdio::null())
            .status();
    }
}

/// The client's host and the server's.
pub type Hosts = [Namespace; 2];

pub fn back_to_back() -> Result<Hosts> {
    let hosts = [Namespace::new("client")?, Namespace::new("server")?];
    plug(&hosts[CLIENT], &hosts[SERVER], INTERFACE)?;
    raise(&hosts)?;
    Ok(hosts)
}

fn plug(host: &Namespace, far: &Namespace, port: &str) -> Result<String> {
    host.ip(&format!("link add {INTERFACE} {MTU} type veth peer name {port} {MTU} netns {}", far.0))
}

fn raise(hosts: &Hosts) -> Result<()> {
    for (host, address) in hosts.iter().zip(ADDRESSES) {
        host.ip(&format!("address add {address}/24 dev {INTERFACE}"))?;
        host.ip(&format!("link set {INTERFACE} up"))?;
        host.ip("link set lo up")?;
    }
    hosts.iter().try_for_each(|host| host.wait_for(INTERFACE, "state UP"))
}

/// A bridge that can lose, delay and mark what passes between its hosts.
pub struct Bridge {
    pub hosts: Hosts,
    namespace: Namespace,
}

impl Bridge {
    const PORTS: [&str; 2] = ["port0", "port1"];

    pub fn new() -> Result<Self> {
        let hosts = [Namespace::new("client")?, Namespace::new("server")?];
        let namespace = Namespace::new("bridge")?;
        namespace.ip("link add br0 up type bridge")?;
        for (host, port) in hosts.iter().zip(Self::PORTS) {
            plug(host, &namespace, port)?;
            namespace.ip(&format!("link set {port} master br0 up"))?;
        }
        raise(&hosts)?;
        Self::PORTS.iter().try_for_each(|port| namespace.wait_for(port, "state forwarding"))?;
        Ok(Self { hosts, namespace })
    }

    /// Drops RoCE frames at random, in both directions. At zero the rule stays, so that its cost does too.
    pub fn lose(&self, per_million: u32) -> Result<()> {
        self.filter(&format!(
            "udp dport 4791 numgen random mod 1000000 > {} counter drop",
            999_999 - per_million
        ))
    }

    /// Makes each direction a link of 1 Gb/s with a queue of 256 KiB.
    pub fn throttle(&self) -> Result<()> {
        Self::PORTS.iter().try_for_each(|port| {
            let queue = format!("tc qdisc add dev {port} root tbf rate 1gbit burst 32k limit 256k");
            self.namespace.line().words(queue).run().map(drop)
        })
    }

    /// Marks every ECN-capable frame as congested, and counts CNPs by the opcode after the UDP header.
    pub fn start_marking(&self) -> Result<()> {
        self.filter(
            "udp dport 4791 @th,64,8 0x81 counter accept\n udp dport 4791 ip ecn != not-ect ip ecn set ce",
        )
    }

    /// Stops losing or marking, and returns the number of frames lost or CNPs seen meanwhile.
    pub fn stop_filtering(&self) -> Result<f64> {
        let rules = self.namespace.line().words("nft list table bridge report").run()?;
        self.namespace.line().words("nft delete table bridge report").run()?;
        Ok(rules
            .split_whitespace()
            .skip_while(|&word| word != "packets")
            .nth(1)
            .unwrap_or_default()
            .parse()?)
    }

    /// What the client has sent so far, headers included.
    pub fn client_bytes(&self) -> Result<f64> {
        let link = self.namespace.ip(&format!("-json -stats link show dev {}", Self::PORTS[CLIENT]))?;
        let bytes = serde_json::from_str::<Value>(&link)?[0]["stats64"]["rx"]["bytes"].as_f64();
        bytes.ok_or_else(|| Error::new("ip printed no byte count; install a newer iproute2"))
    }

    fn filter(&self, rules: &str) -> Result<()> {
        let table = format!(
            "table bridge report {{ chain pass {{ type filter hook forward priority 0; {rules}\n }}\n }}"
        );
        self.namespace.line().word("nft").word(table).run().map(drop)
    }
}
