//! Room for one packet in a frame, and the ICRC that seals it.

use std::convert::Infallible;

use super::header::Header;
use super::icrc::Icrc;
use super::outer::ICRC_BYTES;
use crate::port::{Frame, FrameMut};

/// A frame whose outer headers are written, or a bare packet that has none. The rest holds stale bytes.
pub struct Room<'a> {
    pub(super) frame: FrameMut<'a>,
    pub(super) transport_at: usize,
    /// Over the outer headers.
    pub(super) icrc: Icrc,
}

impl<'a> Room<'a> {
    /// For a packet with nothing before its BTH, and no room for an ICRC.
    #[inline]
    pub(crate) fn bare(packet: &'a mut [u8]) -> Self {
        Self { frame: packet.into(), transport_at: 0, icrc: Icrc(0) }
    }

    /// The whole frame.
    #[inline]
    pub fn frame(&self) -> Frame<'_> {
        self.frame.as_frame()
    }

    /// Flips a bit of a sealed frame's ICRC. A UDP socket's check has only 16 bits, so damage to any other part
    /// could, however rarely, reach a program's memory.
    pub(crate) fn spoil(&mut self) {
        let last = self.frame.tail.last_mut().or(self.frame.head.last_mut());
        *last.expect("it has an ICRC") ^= 1;
    }

    /// From the BTH on, as far as any transport headers reach.
    #[inline]
    pub(crate) fn headers(&mut self) -> &mut [u8] {
        &mut self.frame.head[self.transport_at..]
    }

    /// Ends a packet whose headers are written. `fill` provides any payload, and has the ICRC take it in
    /// if it is given one.
    #[inline(always)]
    pub(crate) fn seal<E>(
        &mut self,
        header_bytes: usize,
        payload_bytes: usize,
        fill: impl FnOnce(FrameMut<'_>, Option<&mut Icrc>) -> Result<(), E>,
    ) -> Result<(), E> {
        if !self.frame.tail.is_empty() {
            return self.seal_segments(header_bytes, payload_bytes, fill);
        }
        if self.transport_at == 0 {
            let (payload, padding) = self.frame.head[header_bytes..].split_at_mut(payload_bytes);
            padding.iter_mut().take(3).for_each(|byte| *byte = 0);
            return if payload_bytes == 0 { Ok(()) } else { fill(payload.into(), None) };
        }
        let (packet, end) =
            self.frame.head[self.transport_at..].split_last_chunk_mut().expect("it has an ICRC");
        let (headers, rest) = packet.split_at_mut(header_bytes);
        let ((payload, padding), mut icrc) = (rest.split_at_mut(payload_bytes), self.icrc);
        if !payload_bytes.is_multiple_of(4) {
            padding.fill(0);
        }
        if Icrc::fuses(payload_bytes) {
            icrc = icrc.add_transport((&*headers).into());
            fill(payload.into(), Some(&mut icrc))?;
            icrc.update([0; 3][..payload_bytes.wrapping_neg() % 4].into());
        } else {
            if payload_bytes != 0 {
                fill(payload.into(), None)?;
            }
            icrc = icrc.add_transport((&*packet).into());
        }
        *end = icrc.to_bytes();
        Ok(())
    }

    #[inline(always)]
    fn seal_segments<E>(
        &mut self,
        header_bytes: usize,
        payload_bytes: usize,
        fill: impl FnOnce(FrameMut<'_>, Option<&mut Icrc>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (frame, payload_at) = (&mut self.frame, self.transport_at + header_bytes);
        let (padding_at, icrc_at) = (payload_at + payload_bytes, frame.len() - ICRC_BYTES);
        let mut icrc = self.icrc.add_transport(frame.head[self.transport_at..payload_at].into());
        fill(frame.slice(payload_at..padding_at), Some(&mut icrc))?;
        frame.write(padding_at, &[0; 3]);
        icrc.update(frame.as_frame().slice(padding_at..icrc_at));
        frame.write(icrc_at, &icrc.to_bytes());
        Ok(())
    }

    /// Writes the headers, and then [seals](Self::seal).
    #[inline]
    pub(crate) fn write<E>(
        &mut self,
        header: &Header,
        payload_bytes: usize,
        fill: impl FnOnce(FrameMut<'_>, Option<&mut Icrc>) -> Result<(), E>,
    ) -> Result<(), E> {
        header.write(self.headers(), payload_bytes);
        self.seal(header.opcode.header_bytes(), payload_bytes, fill)
    }

    /// The same for a payload that is not the user's memory.
    #[inline]
    pub(crate) fn write_copy(&mut self, header: &Header, payload: Frame<'_>) {
        header.write(self.headers(), payload.len());
        self.seal_copy(header.opcode.header_bytes(), payload);
    }

    /// [Seals](Self::seal) with such a payload.
    #[inline]
    pub(crate) fn seal_copy(&mut self, header_bytes: usize, payload: Frame<'_>) {
        let Ok(()) = self.seal::<Infallible>(header_bytes, payload.len(), |target, icrc| {
            copy_summing(payload, target, icrc);
            Ok(())
        });
    }
}

/// Fills a payload from memory that is not the user's.
#[inline]
pub(crate) fn copy_summing(source: Frame<'_>, mut target: FrameMut<'_>, icrc: Option<&mut Icrc>) {
    target.copy_from(source);
    icrc.into_iter().for_each(|icrc| icrc.update(source));
}
