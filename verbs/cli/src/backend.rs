//! The backend that a device on an interface has, or would get if this user opened one now.

use xroce::Backend;
use xroce_datapath::port::xsk;
use xroce_netdev::LinkState;

/// Returns it, and why `auto` is not AF_XDP.
pub fn foresee(
    asked: Backend,
    link: &LinkState,
    is_in_use: bool,
    xdp_program_id: Option<u32>,
) -> (Backend, Option<String>) {
    let obstacle = match (is_in_use, xdp_program_id) {
        _ if asked != Backend::Auto => return (asked, None),
        (true, Some(_)) => None,
        (true, None) => Some("the process that holds the interface uses them".to_owned()),
        (false, Some(id)) => Some(format!("XDP program {id} is attached")),
        (false, None) => {
            link.xdp_obstacle.clone().or_else(|| Some(xsk::check_capabilities().err()?.to_string()))
        }
    };
    let cause = obstacle.and_then(|obstacle| obstacle.split("; ").next().map(str::to_owned));
    (if cause.is_some() { Backend::Udp } else { Backend::Xdp }, cause)
}
