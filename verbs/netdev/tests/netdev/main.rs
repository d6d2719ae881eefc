//! `netdev` against a real kernel, in namespaces of its own.

mod links;
mod neighbours;
mod private_pair;
mod routes;
mod vlans;

use std::net::IpAddr;

use xroce_lab::Namespace;
use xroce_netdev::Interface;

/// Opens inside `namespace`. The tests then use the interface from outside, as applications may.
fn open(namespace: &Namespace, name: &str) -> Interface {
    namespace.run(|| Interface::open(name)).unwrap()
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, impl ToString>, expected: &str) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains(expected) && !message.contains('\n'), "{message}");
}

/// Runs `body` on a thread inside `namespace` that has no capabilities, nor have its children.
fn unprivileged<T: Send>(namespace: &Namespace, body: impl FnOnce() -> T + Send) -> T {
    use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
    namespace.run(|| {
        let none = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
            .unwrap();
        body()
    })
}
