//! Which ports are taken: by this device, in a table, and by the interface's other processes.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use xroce_datapath::sync::Mutex;
use xroce_share::{BindMode, Cover, Hold, ServicePort, ShareHandle};

use super::PortSpace;
use super::protocol::{Binding, Scope};
use crate::error::Explain;
use crate::{Error, ErrorKind, Result};

/// The ports that a bind to port 0 chooses from, as in Linux.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
const MAX_FORMER_PORTS: usize = 16;
/// While a device has so many ports, it keeps its claims to up to twice as many chosen ones that come free, and uses
/// them again. Gaps would split the directory's one lock into thousands, which the kernel searches one by one.
const MANY_PORTS: usize = 256;

/// Why a port was not had.
#[derive(Debug, PartialEq)]
pub(super) enum Unavailable {
    /// Another id has it, in this process or another.
    Taken,
    /// No other port could be had either.
    Failed(Error),
}

impl Unavailable {
    /// The error for a bind to `address`.
    pub fn explain(self, address: SocketAddr) -> Error {
        match (self, address.port()) {
            (Self::Failed(error), _) => error,
            (Self::Taken, 0) => Error::new(
                ErrorKind::AddressNotAvailable,
                format!(
                    "all ports in {EPHEMERAL:?} are taken; end some connections, or bind to a port outside that range"
                ),
            ),
            (Self::Taken, _) => Error::new(
                ErrorKind::AddressInUse,
                format!("{address} is already bound; use another port, or 0 for a free one"),
            ),
        }
    }
}

/// Finds a port for a bind to port 0: the [spare](Ports::spare) one, if it can be taken.
pub(super) fn choose<T>(
    spare: Option<u16>,
    mut take: impl FnMut(u16) -> Result<T, Unavailable>,
) -> Result<T, Unavailable> {
    static LAST: AtomicU16 = AtomicU16::new(0);
    // Neighbouring ports cost the directory one lock between them.
    let next = Some(LAST.load(Relaxed) + 1).filter(|port| EPHEMERAL.contains(port));
    // Guesses find a port in constant time until nearly all are taken; a sweep finds the last ones.
    let guesses = std::iter::repeat_with(|| xroce_datapath::random().u16(EPHEMERAL)).take(64);
    for port in spare.into_iter().chain(next).chain(guesses).chain(EPHEMERAL) {
        match take(port) {
            Err(Unavailable::Taken) => {}
            outcome if Some(port) == spare => return outcome,
            outcome => return outcome.inspect(|_| LAST.store(port, Relaxed)),
        }
    }
    Err(Unavailable::Taken)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Holder {
    scope: Scope,
    /// Whether others that also say so may have the same port.
    shared: bool,
}

type Table = HashMap<(PortSpace, u16), Vec<Holder>>;

#[derive(Clone, Default)]
pub(super) struct Ports {
    table: Arc<Mutex<Table>>,
    /// A link in memory has none.
    share: Option<Arc<ShareHandle>>,
    /// Claims that keep requests coming for the last few ports that are about to have a listener, or just had one.
    former: Arc<Mutex<VecDeque<Vec<Hold>>>>,
    spare: Arc<Mutex<Spare>>,
}

/// The claims to chosen ports that no id has.
type Spare = BTreeMap<(PortSpace, u16), Vec<Hold>>;

/// A port, held until drop.
pub(super) struct Reservation {
    ports: Ports,
    pub binding: Binding,
    shared: bool,
    claims: Vec<Hold>,
    mode: BindMode,
}

impl Ports {
    pub fn new(share: Option<Arc<ShareHandle>>) -> Self {
        Self { share, ..Self::default() }
    }

    pub fn reserve(&self, binding: Binding, mode: BindMode) -> Result<Reservation, Unavailable> {
        let shared = mode == BindMode::Shared;
        let (mut table, key) = (self.table.lock(), (binding.space, binding.port));
        let mut holders = table.get(&key).into_iter().flatten();
        if holders.any(|other| other.scope.overlaps(binding.scope) && !(shared && other.shared)) {
            return Err(Unavailable::Taken);
        }
        table.entry(key).or_default().push(Holder { scope: binding.scope, shared });
        // The claim may wait for a server, and other ports must be free to go meanwhile.
        drop(table);
        let mut reservation = Reservation { ports: self.clone(), binding, shared, claims: Vec::new(), mode };
        reservation.claims = self.claim(binding, mode)?;
        let _spare = self.spare.lock().remove(&key);
        Ok(reservation)
    }

    /// A port that is free, and claimed already.
    pub fn spare(&self, space: PortSpace) -> Option<u16> {
        self.spare.lock().range((space, 0)..=(space, u16::MAX)).next().map(|(&(_, port), _)| port)
    }

    /// Holds the port against the interface's other processes.
    fn claim(
        &self,
        Binding { space, scope, port }: Binding,
        mode: BindMode,
    ) -> Result<Vec<Hold>, Unavailable> {
        let cover = match scope {
            Scope::Address(ip) => Cover::address(ip),
            Scope::AnyIpv4 => Cover::ANY_IPV4,
            Scope::AnyIpv6 => Cover::ANY_IPV6,
            Scope::Any => Cover::ANY,
        };
        let port = ServicePort { datagram: space == PortSpace::Udp, number: port, cover };
        let claims = self.share.iter().map(|share| share.claim_port(port, mode));
        claims.collect::<Result<_, _>>().map_err(|error| match error {
            xroce_share::Error::PortInUse => Unavailable::Taken,
            error => Unavailable::Failed(error.explain()),
        })
    }
}

impl Reservation {
    /// Stops sharing, as a listener must, and has requests sent here. Nobody else may have the port.
    pub fn make_exclusive(&mut self) -> Result<(), Unavailable> {
        let Binding { space, scope, port } = self.binding;
        let mut table = self.ports.table.lock();
        let mut rivals =
            table.entry((space, port)).or_default().iter_mut().filter(|it| it.scope.overlaps(scope));
        let (Some(own), None) = (rivals.next(), rivals.next()) else { return Err(Unavailable::Taken) };
        // Nobody here can join it while the claim waits for a server.
        (own.shared, self.shared) = (false, false);
        drop(table);
        (self.claims, self.mode) =
            (self.ports.claim(self.binding, BindMode::Listening)?, BindMode::Listening);
        Ok(())
    }

    /// Has requests for the port come to this device while nobody listens there.
    pub fn keep_requests_coming(&self) {
        let mut former = self.ports.former.lock();
        former.truncate(MAX_FORMER_PORTS - 1);
        former.push_front(self.ports.claim(self.binding, BindMode::Former).unwrap_or_default());
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.mode == BindMode::Listening {
            self.keep_requests_coming();
        }
        let Binding { space, scope, port } = self.binding;
        let mut table = self.ports.table.lock();
        let holders = table.entry((space, port)).or_default();
        if let Some(own) = holders.iter().position(|&it| it == Holder { scope, shared: self.shared }) {
            holders.swap_remove(own);
        }
        if holders.is_empty() {
            table.remove(&(space, port));
        }
        let most = if table.len() < MANY_PORTS { 0 } else { 2 * table.len() };
        drop(table);
        // A server keeps its claims in no such list, and counts each against its user.
        let is_kept = most != 0
            && self.mode == BindMode::Chosen
            && self.ports.share.as_ref().is_some_and(|it| !it.is_served());
        let mut spare = self.ports.spare.lock();
        if is_kept && !self.claims.is_empty() {
            spare.entry((space, port)).or_insert_with(|| std::mem::take(&mut self.claims));
        }
        let _given_up: Vec<_> = (most..spare.len()).filter_map(|_| spare.pop_last()).collect();
        drop(spare);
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
        let held = ports.reserve(binding(one), BindMode::Exclusive).unwrap();
        for (scope, free) in [
            (one, false),
            (Scope::AnyIpv4, false),
            (Scope::Any, false),
            (other, true),
            (Scope::AnyIpv6, true),
        ] {
            assert_eq!(ports.reserve(binding(scope), BindMode::Shared).is_ok(), free, "{scope:?}");
        }
        assert!(
            ports.reserve(Binding { space: PortSpace::Udp, ..binding(one) }, BindMode::Exclusive).is_ok()
        );
        drop(held);
        assert!(ports.table.lock().is_empty());
    }

    #[test]
    fn shared_port_cannot_be_listened_on_until_the_others_leave() {
        let ports = Ports::default();
        let [mut first, second] =
            [(); 2].map(|()| ports.reserve(binding(Scope::Any), BindMode::Shared).unwrap());
        assert_eq!(first.make_exclusive(), Err(Unavailable::Taken));
        drop(second);
        assert_eq!(first.make_exclusive(), Ok(()));
        assert_eq!(ports.reserve(binding(Scope::Any), BindMode::Shared).err(), Some(Unavailable::Taken));
    }
}
