//! A device's first words with a server, which come before its engine, since they give it its block.

use std::io;
use std::time::{Duration, Instant};

use xroce_datapath::port::xsk;
use xroce_datapath::thread::Waker;

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::local::Settings;
use crate::member::Member;
use crate::message::{Application, IpcMessage};
use crate::peers::Peers;
use crate::run_directory::RunDirectory;
use crate::socket::Watched;
use crate::timeouts::{OWNER_TIMEOUT, TAKEOVER_TIMEOUT};

const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// Applies to the interface's server, and returns with the block that it gives. `None` if there is no
/// server for this user.
pub(crate) fn enrol(
    interface: &str,
    directory: &RunDirectory,
    settings: &Settings,
    peers: &mut Peers,
    waker: &Waker,
) -> Result<Option<(Member, u8)>> {
    let (workers, udp_port) = (settings.workers, settings.port.udp_port);
    let application = Application { block: None, workers, udp_port, privileged: true, serving: false };
    let start = Instant::now();
    let left = || OWNER_TIMEOUT.checked_sub(start.elapsed()).ok_or_else(|| silence(interface));
    // One that has ended may be restarting, which a process that needs it waits for.
    let may_return = || {
        settings.backend != Backend::Udp
            && start.elapsed() < TAKEOVER_TIMEOUT
            && directory.was_served()
            && xsk::check_capabilities().is_err()
    };
    loop {
        match directory.dial_server() {
            Ok(Some(server)) => {
                let mut member = Member::apply(interface, server, application)?;
                loop {
                    match member.connection.receive() {
                        Ok(None) => {
                            let mut watched = Watched::default();
                            watched.connection(&member.connection);
                            watched.sleep(waker, Some(left()?));
                        }
                        Ok(Some((IpcMessage::Block { block, key }, descriptors))) => {
                            peers.take_block(key, descriptors)?;
                            return Ok(Some((member, block)));
                        }
                        Ok(Some((IpcMessage::Refusal(objection), _))) => return Err(objection.into()),
                        Ok(Some(_)) => break,
                        Err(end) => match end.mismatch(format!("the server of {interface}")) {
                            Some(mismatch) => return Err(mismatch),
                            None => break,
                        },
                    }
                }
            }
            Ok(None) if directory.is_served() || may_return() => {}
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error.into()),
            Ok(None) | Err(_) => return Ok(None),
        }
        std::thread::sleep(RETRY_INTERVAL.min(left()?));
    }
}

fn silence(interface: &str) -> Error {
    let message = format!("`xroce serve {interface}` does not answer; if it is stopped, continue or end it");
    Error::TimedOut(message)
}
