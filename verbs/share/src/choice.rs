//! Which backend a process that has become the owner opens.

use xroce_datapath::netdev::attached_program_id;
use xroce_datapath::port::xsk::{self, XskError};

use crate::error::{Error, Result, shortage};
use crate::local::Local;
use crate::member::Inheritance;
use crate::run_directory::RunDirectory;
use crate::uplink::{Backend, Sockets, Uplink};

/// Whether another xroce process may hold what is in the way, and be about to give it up or to take over.
pub(crate) fn is_contested(local: &Local) -> bool {
    has_server(local) || !local.others().is_empty()
}

fn has_server(local: &Local) -> bool {
    local.serving.is_some() || local.run_directory.as_ref().is_some_and(RunDirectory::is_served)
}

/// Whether UDP sockets may be opened. Those who were left by an owner keep to its backend, and a user who has been
/// given a server waits for that, whose XDP program would take the packets when it returns.
/// A program that is attached may be xroce's too, until every takeover `is_over`.
pub(crate) fn may_use_udp(local: &Local, inheritance: Option<&Inheritance>, is_over: bool) -> bool {
    let needs_server = || {
        xsk::check_capabilities().is_err()
            && local.run_directory.as_ref().is_some_and(RunDirectory::was_served)
    };
    let was_udp = inheritance.is_some_and(|it| it.sockets.backend() == Backend::Udp);
    let may_be_ours = || has_server(local) || !is_over && !was_udp && !local.others().is_empty();
    let is_steered = || may_be_ours() && matches!(attached_program_id(local.link.ifindex), Ok(Some(_)));
    let is_allowed = match (local.backend, inheritance) {
        (Backend::Auto, Some(_)) => was_udp,
        (Backend::Auto, None) => !needs_server(),
        (backend, _) => backend == Backend::Udp,
    };
    is_allowed && !is_steered()
}

pub(crate) fn open(
    local: &Local,
    mut inheritance: Option<&mut Inheritance>,
    may_use_udp: bool,
) -> Result<Uplink> {
    match inheritance.as_deref().map(|it| &it.sockets) {
        _ if local.backend == Backend::Udp && may_use_udp => return Uplink::udp(local, None),
        _ if local.backend == Backend::Udp => {
            let program_id = attached_program_id(local.link.ifindex)?.unwrap_or(0);
            return Err(XskError::InterfaceHeld { interface: local.name().to_string(), program_id }.into());
        }
        Some(Sockets::Udp(earlier)) if may_use_udp && local.serving.is_none() => {
            return Uplink::udp(local, earlier.reason.clone());
        }
        _ => {}
    }
    let obstacle = match (&local.link.xdp_obstacle, &mut inheritance) {
        (Some(obstacle), _) => Error::Invalid(obstacle.clone()),
        (None, inheritance) => match open_xdp(local, inheritance.as_deref_mut()) {
            Err(Error::Queues(error)) if is_the_hosts_doing(&error) => error.into(),
            outcome => return outcome,
        },
    };
    if !may_use_udp {
        return Err(obstacle);
    }
    Uplink::udp(local, obstacle.to_string().split("; ").next().map(str::to_owned))
}

fn open_xdp(local: &Local, inheritance: Option<&mut Inheritance>) -> Result<Uplink> {
    let (link, mut config) = (&local.link, local.config.clone());
    xsk::check_capabilities()?;
    let Some(Inheritance { sockets, program }) = inheritance else {
        return Uplink::xdp(local, xsk::open(&link.name, link.ifindex, link.mtu, &config)?);
    };
    // The NIC may have been set up to steer RoCE to just these.
    config.queues = config.queues.or_else(|| Some(sockets.xdp()?.queues.clone()));
    // A device that began as a member has its pool on the heap.
    config.pool_chunks = 0;
    let opened = match program.take().as_ref().zip(sockets.xdp()) {
        Some(earlier) => xsk::take_over(&link.name, link.mtu, &config, earlier),
        None => xsk::open(&link.name, link.ifindex, link.mtu, &config),
    };
    Uplink::xdp(local, opened?)
}

/// A wrong setting or a shortage is for the user to mend, and no reason to go another way.
fn is_the_hosts_doing(error: &XskError) -> bool {
    match error {
        XskError::System { cause, .. } => shortage(cause).is_none(),
        XskError::NoSuchInterface { .. }
        | XskError::NoSuchQueue { .. }
        | XskError::NoQueues
        | XskError::RepeatedQueue { .. }
        | XskError::BudgetTooSmall { .. }
        | XskError::ZeroCopyUnavailable { .. } => false,
        _ => true,
    }
}
