//! Which backend a process that has become the owner opens, or would.

use xroce_datapath::link::udp::UdpReport;
use xroce_datapath::netdev::{AttachedProgram, attached_program};
use xroce_datapath::port::xsk::{self, XskConfig, XskError};
use xroce_netdev::LinkState;

use crate::backend::{Backend, Reach, Sockets};
use crate::diagnostics;
use crate::error::{Error, Result, shortage};
use crate::local::Local;
use crate::member::Inheritance;
use crate::run_directory::RunDirectory;
use crate::uplink::Uplink;
use crate::xdp::XdpUplink;

/// Whether another xroce process may hold what is in the way, and be about to give it up or to take over.
pub(crate) fn is_contested(local: &Local) -> bool {
    has_server(local) || !local.others().is_empty()
}

fn has_server(local: &Local) -> bool {
    local.serving.is_some() || local.run_directory.as_ref().is_some_and(RunDirectory::is_served)
}

/// The XDP program that a device's frames meet.
pub fn program_on(link: &LinkState) -> Option<AttachedProgram> {
    attached_program(link.netdev().ifindex).ok().flatten()
}

fn needs_server(directory: &RunDirectory) -> bool {
    xsk::check_capabilities().is_err() && directory.was_served()
}

/// What `auto` would take on an interface that no device has, and why if that is UDP. It touches nothing.
pub fn foresee(link: &LinkState, config: &XskConfig) -> (Backend, Option<String>) {
    if RunDirectory::of(link.ifindex).is_ok_and(|directory| needs_server(&directory)) {
        return (Backend::Xdp, None);
    }
    let config = &XskConfig { interfaces: link.netdevs.len(), ..config.clone() };
    match try_xdp(link, || Ok(link.netdevs.iter().try_for_each(|netdev| xsk::check(netdev, config))?)) {
        Err(NoXdp::Unavailable(error)) => (Backend::Udp, Some(cause_of(&error))),
        _ => (Backend::Xdp, None),
    }
}

/// Whether UDP sockets may be opened. A successor keeps to the last owner's backend, and a user who has been given a
/// server waits for that, whose XDP program would take the packets when it returns. So would a program that is attached
/// now, if it is xroce's. It may be while there is a server, or other devices, until any takeover `is_over`.
pub(crate) fn may_use_udp(local: &Local, inheritance: Option<&Inheritance>, is_over: bool) -> bool {
    let was_udp = inheritance.is_some_and(|it| it.sockets.backend() == Backend::Udp);
    let may_be_ours = || has_server(local) || !is_over && !was_udp && !local.others().is_empty();
    let is_steered = || may_be_ours() && program_on(&local.link).is_some();
    let is_allowed = match (local.backend, inheritance) {
        (Backend::Auto, Some(_)) => was_udp,
        (Backend::Auto, None) => !local.run_directory.as_ref().is_some_and(needs_server),
        (backend, _) => backend == Backend::Udp,
    };
    is_allowed && !is_steered()
}

pub(crate) fn open(
    local: &Local,
    inheritance: Option<&mut Inheritance>,
    may_use_udp: bool,
) -> Result<Uplink> {
    match inheritance.as_deref().map(|it| &it.sockets) {
        _ if local.backend == Backend::Udp && may_use_udp => return Uplink::udp(local, None),
        _ if local.backend == Backend::Udp => {
            let program = program_on(&local.link).unwrap_or(AttachedProgram { id: 0, mode: "xdp" });
            return Err(XskError::InterfaceHeld { interface: local.name().to_string(), program }.into());
        }
        Some(Sockets::Udp(earlier)) if may_use_udp && local.serving.is_none() => {
            return Uplink::udp(local, earlier.reason.clone());
        }
        _ => {}
    }
    match try_xdp(&local.link, || open_xdp(local, inheritance)) {
        Ok(uplink) => Ok(uplink),
        Err(NoXdp::Unavailable(error)) if may_use_udp => Uplink::udp(local, Some(cause_of(&error))),
        Err(NoXdp::Unavailable(error) | NoXdp::Failed(error)) => Err(error),
    }
}

/// Says why `auto` came to UDP, or refuses an owner's backend that is not the one asked for.
pub(crate) fn announce(local: &Local, Reach { sockets, owner }: Reach) -> Result<()> {
    let name = local.name();
    if let Sockets::Udp(UdpReport { has_ipv4_icrc: false, .. }) = sockets {
        diagnostics::say(
            "this kernel hides the IPv4 identification, so over IPv4 only xroce's UDP backend accepts the ICRC; \
             give any other peer an IPv6 GID",
        );
    }
    match (local.backend, sockets.fallback_reason()) {
        (Backend::Auto, Some(reason)) => diagnostics::say(format_args!(
            "using UDP sockets on {name}, since {reason}; `--backend udp` chooses them without this line"
        )),
        (asked @ (Backend::Xdp | Backend::Udp), _) if asked != sockets.backend() => {
            let (owner, theirs) = (owner.unwrap_or(0), sockets.backend().name());
            return Err(Error::Busy(format!(
                "{name} belongs to process {owner}, whose backend is {theirs}; end it, or use `--backend auto`"
            )));
        }
        _ => {}
    }
    Ok(())
}

/// Why AF_XDP does not open.
enum NoXdp {
    /// The host or the interface does not allow it, which is a reason to use UDP.
    Unavailable(Error),
    /// A wrong setting or a shortage, which is for the user to mend.
    Failed(Error),
}

fn try_xdp<T>(link: &LinkState, open: impl FnOnce() -> Result<T>) -> Result<T, NoXdp> {
    if let Some(obstacle) = &link.xdp_obstacle {
        return Err(NoXdp::Unavailable(Error::Invalid(obstacle.clone())));
    }
    open().map_err(|error| match &error {
        Error::Queues(cause) if is_the_hosts_doing(cause) => NoXdp::Unavailable(error),
        _ => NoXdp::Failed(error),
    })
}

/// An error without its remedy.
fn cause_of(error: &Error) -> String {
    error.to_string().split("; ").take(1).collect()
}

fn open_xdp(local: &Local, inheritance: Option<&mut Inheritance>) -> Result<Uplink> {
    let mut config = local.config.clone();
    xsk::check_capabilities()?;
    let Some(Inheritance { sockets, program, .. }) = inheritance else {
        return XdpUplink::open(local, config, None).map(Uplink::Xdp);
    };
    // The NIC may have been set up to steer RoCE to just these.
    config.queues =
        config.queues.or_else(|| Some(sockets.xdp().filter(|it| !it.takes_all_queues)?.queues.clone()));
    // A device that began as a member has its pool on the heap.
    config.pool_chunks = 0;
    XdpUplink::open(local, config, program.take().as_ref().zip(sockets.xdp())).map(Uplink::Xdp)
}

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
