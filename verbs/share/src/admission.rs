//! Whom an owner turns away at the door.

use xroce_datapath::limits::MAX_WORKERS;

use crate::blocks::BLOCKS;
use crate::local::Local;
use crate::message::{Application, Objection};
use crate::socket::{Connection, Name};

/// Returns the caller's user. An application sees all of its members' frames, so it admits no user but its
/// own. Only root and a server's group can open a server's socket.
pub(crate) fn check_user(local: &Local, caller: &Connection) -> Result<u32, Objection> {
    let name = local.name();
    match caller.peer.user {
        Some(user) if user == local.user || local.serving.is_some() => Ok(user),
        _ if local.serving.is_some() => Err(Objection::Forbidden(format!(
            "the server of {name} cannot tell who this user is; run it outside any user namespace"
        ))),
        _ => Err(Objection::Forbidden(format!(
            "{name} belongs to process {} of user {}, which admits no other user; share it with `sudo xroce serve {name}`",
            std::process::id(),
            local.user
        ))),
    }
}

pub(crate) fn check_application(local: &Local, application: Application) -> Result<(), Objection> {
    let (name, udp_port) = (local.name(), local.config.udp_port);
    Err(Objection::Busy(if application.serving {
        let holds = if local.serving.is_some() { "serves" } else { "lends frames of" };
        format!("process {} {holds} {name} already; stop it first", std::process::id())
    } else if application.udp_port != udp_port {
        format!(
            "{name} is open for RoCE on UDP port {udp_port}, not {}; give all its processes the same XROCE_UDP_PORT",
            application.udp_port
        )
    } else if application.workers > MAX_WORKERS {
        format!("{} workers are more than the limit of {MAX_WORKERS}; ask for fewer", application.workers)
    } else {
        return Ok(());
    }))
}

/// Without a server, whoever listens on a block's name has the block.
pub(crate) fn check_block(local: &Local, applicant: &Connection, named: Option<u8>) -> Result<u8, Objection> {
    let block = named.unwrap_or_default();
    let holder = Connection::dial((local.link.ifindex, Name::Block(block)))?;
    match holder {
        Some(holder) if BLOCKS.contains(&block) && holder.peer == applicant.peer => Ok(block),
        _ => Err(foreign_block(local, block)),
    }
}

pub(crate) fn foreign_block(local: &Local, block: u8) -> Objection {
    Objection::Forbidden(format!(
        "block {block} of {} is not this process's; open the device again",
        local.name()
    ))
}
