//! Giving an id its addresses, which decide whether it is on one of xroce's devices or [on the kernel's](super::handover).
//! Where both could serve, xroce does.

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use xroce::ErrorKind;

use super::id::CmId;
use super::stage::Stage;
use super::{bridge, returning};
use crate::abi::sys::sockaddr;
use crate::abi::{Argument, Errno, MinusOne, OrZero, Result};

/// How many of the ports that the kernel chooses may turn out to be taken on xroce's devices.
const MAX_PORT_CLASHES: usize = 64;

impl CmId {
    /// # Safety
    ///
    /// The address must be null, or as long as its family says.
    unsafe fn bind(&self, raw: *const sockaddr) -> Result<()> {
        let is_undecided = self.stage() == Stage::Idle && bridge::is_possible();
        let bind_twin = || self.make_twin().and_then(|twin| twin.bind(raw).map(|()| self.hand_over(twin)));
        // SAFETY: as the caller promises.
        let address = match unsafe { SocketAddr::from_c(raw) } {
            // Such as `AF_IB`.
            Err(_) if is_undecided && !raw.is_null() => return bind_twin(),
            address => address?,
        };
        if is_undecided && address.ip().to_canonical().is_unspecified() {
            return self.bind_both(address);
        }
        self.bind_own(address).or_else(|error| {
            if is_undecided && error.kind() == ErrorKind::AddressNotAvailable {
                match bind_twin() {
                    // The kernel has no device there either.
                    Err(Errno(code)) if code == error.errno() => {}
                    outcome => return outcome,
                }
            }
            Err(match (error.errno(), address.port()) {
                // libfabric tries each of the host's addresses so.
                (code @ libc::ENODEV, 0) => Errno(code),
                _ => error.into(),
            })
        })
    }

    fn bind_own(&self, address: SocketAddr) -> xroce::Result<()> {
        if address.is_ipv6() && !self.hidden().has_chosen_families {
            let setting = std::fs::read("/proc/sys/net/ipv6/bindv6only");
            self.id.configure(|it| it.ipv6_only = setting.is_ok_and(|text| text.starts_with(b"1")));
        }
        self.id.bind(address)?;
        self.enter(Stage::Bound);
        self.refresh();
        Ok(())
    }

    /// Takes one port on every device. The kernel goes first, since only its binding can be taken back.
    fn bind_both(&self, wildcard: SocketAddr) -> Result<()> {
        let mut clashes = 0..if wildcard.port() == 0 { MAX_PORT_CLASHES } else { 0 };
        loop {
            let twin = self.make_twin()?;
            let port = match twin.bind_to(wildcard) {
                // The kernel keeps low ports from ordinary users.
                Err(Errno(libc::EACCES)) => return Ok(self.bind_own(wildcard)?),
                port => port?,
            };
            match self.bind_own(SocketAddr::new(wildcard.ip(), port)) {
                Ok(()) => self.hidden().twin = Some(twin),
                Err(error) if error.kind() == ErrorKind::AddressInUse && clashes.next().is_some() => continue,
                // No device of xroce's opens.
                Err(error) if error.kind() == ErrorKind::AddressNotAvailable => self.hand_over(twin),
                Err(error) => return Err(error.into()),
            }
            return Ok(());
        }
    }

    fn listen(&self, backlog: c_int) -> Result<()> {
        self.stage().require(&[Stage::Idle, Stage::Bound], "listen")?;
        if self.stage() == Stage::Idle && bridge::is_possible() {
            self.bind_both((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        self.hidden().twin.iter().try_for_each(|twin| twin.listen(backlog))?;
        if self.is_kernels() {
            return Ok(());
        }
        self.id.outlive_devices(returning::follow_devices);
        self.id.listen(backlog.try_into().unwrap_or(0))?;
        self.enter(Stage::Listening);
        if self.id.device().is_none() {
            returning::note_listener(self.id.key());
        }
        self.refresh();
        Ok(())
    }

    /// # Safety
    ///
    /// Each address must be null, or as long as its family says.
    unsafe fn resolve_address(
        &self,
        source: *const sockaddr,
        peer: *const sockaddr,
        timeout_ms: c_int,
    ) -> Result<()> {
        self.stage().require(&[Stage::Idle, Stage::Bound], "resolve an address")?;
        // SAFETY: as the caller promises.
        let addresses =
            unsafe { Option::from_c(source).and_then(|source| Ok((source, SocketAddr::from_c(peer)?))) };
        let is_own = || addresses.is_ok_and(|(source, peer)| self.id.has_way(source, peer));
        if bridge::is_possible() && !peer.is_null() && !is_own() {
            return self.resolve_by_twin(source, peer, timeout_ms);
        }
        let (source, peer) = addresses?;
        let timeout = Duration::from_millis(timeout_ms.try_into().unwrap_or(u64::MAX));
        // The event may be taken before the call returns.
        let before = std::mem::replace(&mut self.hidden().stage, Stage::Addressed);
        Ok(self.id.resolve_address(source, peer, timeout).inspect_err(|_| self.enter(before))?)
    }
}

export! {
    "RDMACM_1.0":

    fn rdma_bind_addr(id: &CmId, address: *const sockaddr) -> MinusOne {
        // SAFETY: the address is the program's.
        unsafe { id.bind(address) }
    }

    fn rdma_listen(id: &CmId, backlog: c_int) -> MinusOne {
        id.listen(backlog)
    }

    fn rdma_resolve_addr(id: &CmId, source: *const sockaddr, peer: *const sockaddr, timeout_ms: c_int) -> MinusOne {
        let _stays = id.stay();
        // SAFETY: the addresses are the program's.
        unsafe { id.resolve_address(source, peer, timeout_ms) }?;
        id.complete()
    } after_system {
        id.complete()
    }

    fn rdma_resolve_route(id: &CmId, _timeout_ms: c_int) -> MinusOne {
        let _stays = id.stay();
        id.stage().require(&[Stage::Addressed], "resolve a route")?;
        id.id.resolve_route()?;
        id.complete()
    } after_system {
        id.complete()
    }

    fn rdma_get_src_port(id: &CmId) -> OrZero<u16> {
        Ok(id.id.local_address().map_or(0, |address| address.port().to_be()))
    }

    fn rdma_get_dst_port(id: &CmId) -> OrZero<u16> {
        Ok(id.id.peer_address().map_or(0, |address| address.port().to_be()))
    }
}
