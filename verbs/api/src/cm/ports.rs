//! Which of a device's ports are taken. Nothing else knows how far that knowledge reaches: today,
//! to the one process that has the device.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use xroce_datapath::sync::Mutex;

use super::PortSpace;
use super::protocol::{Binding, Scope};

/// The ports that a bind to port 0 chooses from, as in Linux.
pub(super) const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Holder {
    scope: Scope,
    /// Whether others that also say so may have the same port.
    shared: bool,
}

type Table = HashMap<(PortSpace, u16), Vec<Holder>>;

#[derive(Clone, Debug, Default)]
pub(super) struct Ports(Arc<Mutex<Table>>);

/// A port, held until drop.
#[derive(Debug)]
pub(super) struct Reservation {
    ports: Ports,
    binding: Binding,
    shared: bool,
}

impl Ports {
    pub fn reserve(&self, binding: Binding, shared: bool) -> Option<Reservation> {
        let mut table = self.0.lock();
        let holders = table.entry((binding.space, binding.port)).or_default();
        if holders.iter().any(|other| other.scope.overlaps(binding.scope) && !(shared && other.shared)) {
            return None;
        }
        holders.push(Holder { scope: binding.scope, shared });
        Some(Reservation { ports: self.clone(), binding, shared })
    }
}

impl Reservation {
    /// Stops sharing, as a listener must. Returns false if somebody else has the port too.
    pub fn make_exclusive(&mut self) -> bool {
        let Binding { space, scope, port } = self.binding;
        let mut table = self.ports.0.lock();
        let mut rivals =
            table.entry((space, port)).or_default().iter_mut().filter(|it| it.scope.overlaps(scope));
        let (Some(own), None) = (rivals.next(), rivals.next()) else { return false };
        (own.shared, self.shared) = (false, false);
        true
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Binding { space, scope, port } = self.binding;
        let mut table = self.ports.0.lock();
        let holders = table.entry((space, port)).or_default();
        if let Some(own) = holders.iter().position(|&it| it == Holder { scope, shared: self.shared }) {
            holders.swap_remove(own);
        }
        if holders.is_empty() {
            table.remove(&(space, port));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binding(scope: Scope) -> Binding {
        Binding { space: PortSpace::Tcp, scope, port: 7 }
    }

    #[test]
    fn port_is_taken_only_where_scopes_overlap_and_only_until_drop() {
        let [one, other] = [1, 2].map(|host| Scope::Address([198, 18, 0, host].into()));
        let ports = Ports::default();
        let held = ports.reserve(binding(one), false).unwrap();
        for (scope, free) in [
            (one, false),
            (Scope::AnyIpv4, false),
            (Scope::Any, false),
            (other, true),
            (Scope::AnyIpv6, true),
        ] {
            assert_eq!(ports.reserve(binding(scope), true).is_some(), free, "{scope:?}");
        }
        assert!(ports.reserve(Binding { space: PortSpace::Udp, ..binding(one) }, false).is_some());
        drop(held);
        assert!(ports.0.lock().is_empty());
    }

    #[test]
    fn shared_port_cannot_be_listened_on_until_the_others_leave() {
        let ports = Ports::default();
        let [mut first, second] = [(); 2].map(|()| ports.reserve(binding(Scope::Any), true).unwrap());
        assert!(!first.make_exclusive());
        drop(second);
        assert!(first.make_exclusive());
        assert!(ports.reserve(binding(Scope::Any), true).is_none());
    }
}
