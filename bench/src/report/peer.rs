//! The other host's report. The two go through the same runs in step, and trade one line of JSON at a
//! time, so that both write the same figures.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::child::{self, CommandLine};
use super::probe::{Miss, Outcome, Sample};
use crate::conductor::is_interrupted;
use crate::error::{Error, Result, ensure};
use crate::exchange::{JsonLines, Lobby, tcp};
use crate::host::Host;

const MOST_LINE_BYTES: usize = 1 << 16;

pub struct Peer {
    pub interface: String,
    pub port: u16,
    /// `None` on the server.
    server: Option<String>,
    line: JsonLines,
}

impl Peer {
    /// `terms` are the options that both hosts must share, which a client opens with as a JSON string.
    pub fn meet(interface: &str, server: Option<&str>, port: u16, terms: &str) -> Result<Self> {
        let stream = match server {
            Some(server) => tcp::Server::find(server, port, Some(interface))?.connect(tcp::HEAD_START)?,
            None => {
                let lobby = Lobby::new(tcp::listen(port)?, |greeting| greeting.starts_with(b"\"--"))?;
                crate::error::remark(format_args!("waiting for the client's report on TCP port {port}"));
                lobby.await_client()?
            }
        };
        let (interface, server) = (interface.into(), server.map(Into::into));
        let mut peer = Self { interface, port, server, line: JsonLines::new(stream, MOST_LINE_BYTES)? };
        peer.send(&terms)?;
        let theirs: String = peer.receive(0.0)?;
        ensure!(theirs == terms, "the other host runs with {theirs}; give both the same options and version");
        Ok(peer)
    }

    /// Tells the other host of this one, and returns what it says of itself.
    pub fn introduce(&mut self, host: &Host) -> Result<Host> {
        self.send(host)?;
        self.receive(0.0)
    }

    /// Runs the `server` line on one host, and on the other the `client` line with the server's name added.
    pub fn converse(
        &mut self,
        [client, server]: [CommandLine; 2],
        obstacle: Option<String>,
        seconds: f64,
        parse: fn(&str) -> Result<Sample>,
    ) -> Outcome {
        let able = obstacle.map_or(Ok(()), |reason| Err(Miss::Skipped(reason)));
        if let Some(name) = self.server.clone() {
            let ready: std::result::Result<(), Miss> = self.receive(0.0)?;
            let run = || parse(&client.word(name).spawn()?.finish(seconds)?);
            let outcome = ready.and(able).and_then(|()| Ok(run()?));
            self.send(&outcome)?;
            let ended: std::result::Result<(), Miss> = self.receive(0.0)?;
            return ended.and(outcome);
        }
        let started = able.and_then(|()| {
            let mut child = server.spawn()?;
            child.wait_for_listener(self.port)?;
            Ok(child)
        });
        self.send(&started.as_ref().map(drop))?;
        let outcome = self.receive::<Outcome>(seconds)?;
        // Both hosts must take a run for failed, or they would skip different ones in the next round.
        let ended =
            if outcome.is_ok() { started.and_then(|child| Ok(child.finish(0.0).map(drop)?)) } else { Ok(()) };
        self.send(&ended)?;
        ended.and(outcome)
    }

    fn send(&self, message: &impl Serialize) -> Result<()> {
        self.line.send(message).map_err(|_| gone())
    }

    /// Waits for longer than the other host waits for a run of `seconds`.
    fn receive<T: DeserializeOwned>(&mut self, seconds: f64) -> Result<T> {
        let deadline = Instant::now() + 3 * child::GRACE + Duration::from_secs_f64(2.0 * seconds);
        let received = self.line.receive_by(deadline, is_interrupted);
        child::check_interrupt()?;
        received.ok().flatten().ok_or_else(gone)
    }
}

fn gone() -> Error {
    Error::new(
        "the other host does not answer as a report of this version; see what `xroce-bench report` printed there",
    )
}
