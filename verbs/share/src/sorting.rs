//! Which process a connection manager's message is for. Every process has a queue pair 1, so the message says,
//! and finding that out takes a look-up. No worker does it.
//!
//! A sender looks for itself. An owner's workers set aside what comes from the network or from a member, and its
//! thread judges that. A server has the answers in its ledger, and without one they are in the directory.

use xroce_datapath::wire::{Gid, Packet};

use crate::blocks::{BLOCKS, SERVER_BLOCK};
use crate::credentials::ROOT;
use crate::local::Local;
use crate::mad::{Addressee, MadPrefix};
use crate::serving::Serving;
use crate::switch::{Deferred, Origin, Verdict};

/// The block that this device sends a message for `host` to, unless its own connection manager is to refuse it.
pub(crate) fn find_manager(local: &Local, message: &MadPrefix, host: Gid) -> Option<u8> {
    match (local.claims.directory(), message.addressee(host)) {
        (Some(directory), Addressee::Port(port)) => {
            directory.listener(port).filter(|&it| directory.is_alive(it))
        }
        (Some(directory), Addressee::Block(block)) => directory.is_alive(block).then_some(block),
        (None, _) if local.serving.is_some() => None,
        // The server sends back what is for nobody.
        (None, Addressee::Port(_)) => Some(SERVER_BLOCK),
        (None, Addressee::Block(block)) => BLOCKS.contains(&block).then_some(block),
    }
}

/// What an owner does with a frame that a worker has set aside.
pub(crate) fn judge(local: &Local, serving: Option<&mut Serving>, deferred: &Deferred) -> Verdict {
    let Ok(packet) = Packet::parse(deferred.frame()) else { return Verdict::Forbidden };
    let (message, source, host) =
        (MadPrefix::of(&packet), packet.network.source(), packet.network.destination());
    if let Origin::Member { block, user } = deferred.origin {
        let is_own = |named: Option<u8>| named.is_none_or(|named| named == block);
        let is_allowed = match (&message, &serving) {
            // The receiver of an offer ends, as stale, any connection that it has to that queue pair.
            (Some(message), Some(serving)) => {
                is_own(message.sender())
                    && is_own(message.offered())
                    && serving.known_ids.allows(message, host, block, user == ROOT)
            }
            (Some(message), None) => is_own(message.sender()),
            (None, _) => serving.is_none(),
        };
        if !is_allowed {
            return Verdict::Forbidden;
        }
        if !local.link.addresses.iter().any(|own| Gid::from(own.ip) == host) {
            return Verdict::Network;
        }
    }
    let recipient = message.and_then(|message| match serving {
        Some(serving) => serving.direct(&message, source, host),
        None => find_manager(local, &message, host),
    });
    // What is for nobody is answered by the first connection manager on this host that it has passed.
    match (recipient.filter(|&block| block != local.engine.block()), deferred.origin) {
        (Some(block), _) | (None, Origin::Member { block, .. }) => Verdict::Member(block),
        (None, Origin::Network) => Verdict::Ours,
    }
}
