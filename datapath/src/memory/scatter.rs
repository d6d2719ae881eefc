//! Scatter and gather: a message as a list of SGEs of registered memory.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Access, AccessError, Domain, Grant, Keys, Offer, Source, Stamp};
use crate::port::FrameMut;
use crate::wire::{Icrc, Remote};

/// An SGE of a local region, laid out like `ibv_sge`. It is only a name: every use is checked
/// against the key, so a slice that outlives its region fails its work request and harms nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Slice {
    /// Where it starts, as its region counts addresses.
    pub address: u64,
    /// Its size in bytes.
    pub length: u32,
    /// The region's local key.
    pub key: u32,
}

/// The key and address of `bytes` at `offset`, in the usual case that the first SGE holds them all.
#[inline]
fn within_first(sges: &[Slice], offset: u32, bytes: usize) -> Option<(u32, u64)> {
    let first =
        sges.first().filter(|first| bytes != 0 && u64::from(offset) + bytes as u64 <= first.length.into())?;
    Some((first.key, first.address.saturating_add(offset.into())))
}

impl Keys {
    /// Copies the message's bytes from `offset` on into `target`, and has `icrc` take them in.
    #[inline]
    pub fn gather(
        &self,
        domain: Domain,
        sges: &[Slice],
        offset: u32,
        target: FrameMut<'_>,
        mut icrc: Option<&mut Icrc>,
    ) -> Result<(), AccessError> {
        if let Some((key, address)) = within_first(sges, offset, target.len()) {
            let source = self.local(domain, key, address, target.len() as u64, Access::empty())?;
            return source.read(target, icrc);
        }
        // Taken apart, so that the usual way above need not keep it in memory.
        let mut target = FrameMut { head: target.head, tail: target.tail };
        self.walk(domain, sges, offset, target.len(), Access::empty(), move |grant, part| {
            grant.read(target.slice(part), icrc.as_deref_mut())
        })
    }

    /// Copies `source` into the message from `offset` on.
    #[inline]
    pub fn scatter(
        &self,
        domain: Domain,
        sges: &[Slice],
        offset: u32,
        source: impl Source,
    ) -> Result<(), AccessError> {
        if let Some((key, address)) = within_first(sges, offset, source.bytes()) {
            let target = self.local(domain, key, address, source.bytes() as u64, Access::LOCAL_WRITE)?;
            return source.fill(self, target, offset);
        }
        self.walk(domain, sges, offset, source.bytes(), Access::LOCAL_WRITE, move |grant, part| {
            source.part(part.clone()).fill(self, grant, offset + part.start as u32)
        })
    }

    /// [Offers](Self::offer) up to `bytes` of the message from `offset` on, as far as they lie in one SGE.
    pub fn offer_part(
        &self,
        domain: Domain,
        sges: &[Slice],
        (mut offset, bytes): (u32, u32),
        stamp: &Stamp,
    ) -> Option<Offer> {
        let sge =
            sges.iter().find(|sge| offset.checked_sub(sge.length).map(|rest| offset = rest).is_none())?;
        let at = Remote { address: sge.address.checked_add(offset.into())?, key: sge.key };
        self.offer(domain, at, bytes.min(sge.length - offset), Access::empty(), Some(stamp))
    }

    /// Checks that the whole message may be written.
    pub fn check_writable(&self, domain: Domain, sges: &[Slice]) -> Result<(), AccessError> {
        self.walk(domain, sges, 0, usize::MAX, Access::LOCAL_WRITE, |_, _| Ok(()))
    }

    /// Visits the SGEs that hold `bytes` from `offset` on, each with its range within those bytes.
    #[inline(never)]
    fn walk(
        &self,
        domain: Domain,
        sges: &[Slice],
        mut offset: u32,
        bytes: usize,
        needed: Access,
        mut visit: impl FnMut(Grant<'_>, Range<usize>) -> Result<(), AccessError>,
    ) -> Result<(), AccessError> {
        let mut done = 0;
        for sge in sges {
            if done == bytes {
                break;
            }
            if offset >= sge.length {
                offset -= sge.length;
                continue;
            }
            let length = ((sge.length - offset) as usize).min(bytes - done);
            let address = sge.address.saturating_add(offset.into());
            visit(self.local(domain, sge.key, address, length as u64, needed)?, done..done + length)?;
            (done, offset) = (done + length, 0);
        }
        Ok(())
    }
}
