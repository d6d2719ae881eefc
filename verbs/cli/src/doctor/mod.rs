//! `xroce doctor`: why RDMA would fail or be slow on an interface, and the command that mends it.
//!
//! [`facts`] reads the machine once, and [`checks`] judges that reading, so a NIC that is not here can
//! still be tested. Only [`peer`] and [`probe`] send anything: neighbour solicitations, pings and a datagram.

mod admission;
mod checks;
mod cores;
mod driver;
mod facts;
mod finding;
mod loss;
mod peer;
mod probe;
#[cfg(test)]
mod tests;
mod udp;

use std::process::ExitCode;

use serde::Serialize;
use xroce::{Backend, Config};
use xroce_netdev::Interface;

use self::facts::Facts;
use self::finding::{Finding, Verdict};
use crate::tool::{self, Error, Result};

/// Check that an interface is fit for RoCE, and say how to mend it
#[derive(clap::Args)]
#[command(after_help = "It judges the XROCE_* settings and the privileges that it is run with.")]
pub struct Arguments {
    /// The interface to check
    #[arg(value_name = "IFACE", required_unless_present = "flagged")]
    first: Option<String>,

    /// The same, as a flag
    #[arg(short = 'd', short_alias = 'i', long = "device", value_name = "IFACE", conflicts_with = "peer")]
    flagged: Option<String>,

    /// Check the way to this host too
    #[arg(value_parser = xroce::parse::host)]
    peer: Option<String>,

    /// Wait up to a minute for a peer's doctor, and tell it whether a firewall or NAT is in the way
    #[arg(long, conflicts_with = "peer")]
    answer: bool,

    /// Print the commands that pin queues, interrupts and workers on this machine, and check nothing
    #[arg(long, conflicts_with_all = ["peer", "answer", "json"])]
    pin: bool,

    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    healthy: bool,
    findings: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

impl Arguments {
    /// The interface and the peer. After `-d`, the peer is the first argument.
    fn places(&self) -> Result<(&str, Option<String>)> {
        match (&self.flagged, &self.first) {
            (Some(_), Some(_)) if self.answer || self.pin => {
                Err(Error::Other("--answer and --pin take no peer; leave it out".into()))
            }
            (Some(interface), peer) => Ok((interface, peer.as_deref().map(xroce::parse::host).transpose()?)),
            (None, interface) => Ok((interface.as_deref().expect("clap requires one"), self.peer.clone())),
        }
    }
}

pub fn execute(arguments: &Arguments) -> Result<ExitCode> {
    let (name, peer) = arguments.places()?;
    let config = Config::from_env()?;
    if arguments.pin {
        for facts in Facts::of_each_port(Interface::open(name)?.state(), &config)? {
            tool::print(&facts.pinning()?)?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let findings = match Interface::open(name) {
        Ok(interface) => {
            let ports = Facts::of_each_port(interface.state(), &config)?;
            let (facts, mut findings, port) = (&ports[0], checks::of_ports(&ports), config.udp_port);
            findings.push(("loss", loss::check(facts.link.ifindex)));
            let probed_port = (facts.backend == Backend::Udp).then_some(port);
            findings.extend(peer.iter().flat_map(|name| peer::check(&interface, name, probed_port)));
            if arguments.answer {
                findings.push(("udp_path", probe::answer(&facts.link, port)?));
            }
            findings
        }
        Err(error) => vec![("interface", Finding::from_error(error))],
    };
    let healthy = findings.iter().all(|(_, finding)| finding.verdict != Verdict::Failure);
    let findings = findings.into_iter().map(|(check, finding)| Row { check, finding }).collect();
    let report = Report { healthy, findings };
    match arguments.json {
        true => tool::print_json(&report)?,
        false => tool::print(&report.findings.iter().map(Row::lines).collect::<String>())?,
    }
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Row {
    fn lines(&self) -> String {
        let Self { check, finding: Finding { verdict, detail, remedy } } = self;
        let verdict = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "WARN",
            Verdict::Failure => "FAIL",
        };
        let remedy = remedy.as_ref().map_or(String::new(), |remedy| format!("{:21}fix: {remedy}\n", ""));
        format!("{verdict:6}{check:15}{detail}\n{remedy}")
    }
}
