//! The shared memory itself: its layout, its mapping, and the only pointers into it.
//!
//! Any cursor names a place inside a ring, and the longest record fits behind any such place, so no
//! value that the other end writes can lead outside the mapping. Seals keep the memory from shrinking.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::SealFlags;

use crate::fork::{self, NotInherited};
use crate::port::MAX_FRAME_BYTES;
use crate::port::shm::SharedMemory;

/// The bytes that one direction holds, counting each record's header and padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Depth {
    /// For senders that wait when it is full. It stays in the processors' caches, and takes spans.
    Shallow = 512 << 10,
    /// For frames from the network, which cannot wait: about a worker's packets in flight.
    Deep = 2 << 20,
}

impl Depth {
    const fn longest_frame(self) -> u32 {
        match self {
            Self::Shallow => MAX_SPAN_BYTES + 256,
            Self::Deep => MAX_FRAME_BYTES as u32,
        }
    }

    /// A record that starts near the end runs on into this, so every frame is contiguous. The cursor still
    /// advances by the record's size, which leaves as much unused at the ring's start.
    const fn overhang_bytes(self) -> usize {
        (record_bytes(self.longest_frame()) as usize).next_multiple_of(size_of::<Header>())
    }

    const fn area_bytes(self) -> usize {
        self as usize + self.overhang_bytes()
    }

    pub(super) const fn mapping_bytes(self) -> usize {
        size_of::<Header>() + 2 * self.area_bytes()
    }
}

/// The most payload that one record carries.
pub const MAX_SPAN_BYTES: u32 = 32 << 10;

/// Records start on cache lines, so that the two ends never write and read the same one at once.
pub(super) const LINE_BYTES: u32 = 64;

/// A record is a four-byte length, padding, and the frame. The padding puts byte 54 of the frame on a
/// cache line, and that is where the payload of bulk traffic over IPv4 starts.
const HEADER_BYTES: u32 = 10;

/// Cursors count bytes and wrap. They start just short of doing so, so that every run crosses the wrap.
pub(super) const FIRST_CURSOR: u32 = 0u32.wrapping_sub(Depth::Shallow as u32 / 8);

/// Changes whenever the layout does.
const MAGIC: u64 = u64::from_le_bytes(*b"xroceSM2");

const _: () = assert!((Depth::Shallow as u32).is_power_of_two() && (Depth::Deep as u32).is_power_of_two());

/// Where in its record a byte of a frame lies.
#[inline]
pub const fn record_offset(frame_offset: usize) -> usize {
    HEADER_BYTES as usize + frame_offset
}

/// How far a frame of `frame_bytes` advances a cursor.
#[inline]
pub(super) const fn record_bytes(frame_bytes: u32) -> u32 {
    (HEADER_BYTES + frame_bytes + LINE_BYTES - 1) & !(LINE_BYTES - 1)
}

/// Alone on a pair of cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Padded(pub AtomicU32);

/// The shared words of one direction.
#[repr(C)]
pub(super) struct Control {
    pub produced: Padded,
    pub consumed: Padded,
    /// Not zero while the consumer wants its doorbell rung.
    pub watched: Padded,
    /// The consumer's, for whatever uses the port. It seldom changes.
    pub word: Padded,
}

#[repr(C, align(4096))]
struct Header {
    magic: AtomicU64,
    controls: [Control; 2],
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Creator,
    Adopter,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Creator => Self::Adopter,
            Self::Adopter => Self::Creator,
        }
    }
}

/// A mapping of a [`Header`] and two areas of records.
pub(super) struct Mapping {
    memory: SharedMemory,
    depth: Depth,
}

impl Mapping {
    /// Its pages come as they are first used, unless it is `populated`.
    pub fn create(depth: Depth, populated: bool) -> io::Result<(Arc<Self>, NotInherited<OwnedFd>)> {
        let _forks = fork::postpone();
        let memory = SharedMemory::create("xroce-link", depth.mapping_bytes(), SealFlags::GROW)?;
        let mapping = Self::map(&memory, depth, populated)?;
        mapping.header().magic.store(MAGIC, Relaxed);
        for control in &mapping.header().controls {
            control.produced.0.store(FIRST_CURSOR, Relaxed);
            control.consumed.0.store(FIRST_CURSOR, Relaxed);
        }
        Ok((mapping, NotInherited::new(memory)))
    }

    pub fn adopt(memory: &OwnedFd, depth: Depth) -> io::Result<Arc<Self>> {
        if SharedMemory::sealed_bytes(memory) == Some(depth.mapping_bytes()) {
            let mapping = Self::map(memory, depth, depth == Depth::Deep)?;
            if mapping.header().magic.load(Relaxed) == MAGIC {
                return Ok(mapping);
            }
        }
        let message =
            "the other process sent no shared-memory link of this version; run one xroce version in both";
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }

    fn map(memory: &OwnedFd, depth: Depth, populated: bool) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { memory: SharedMemory::map(memory, depth.mapping_bytes(), populated)?, depth }))
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned and starts with a header, which is all atomics.
        unsafe { self.memory.base().cast().as_ref() }
    }

    /// The direction in which `sender` sends.
    pub fn ring_from(self: &Arc<Self>, sender: Side) -> Ring {
        let control = NonNull::from(&self.header().controls[sender as usize]);
        // SAFETY: both areas lie within the mapping.
        let area = unsafe {
            self.memory.base().add(size_of::<Header>() + sender as usize * self.depth.area_bytes())
        };
        let (bytes, longest_frame) = (self.depth as u32, self.depth.longest_frame());
        Ring { control, area, bytes, longest_frame, _mapping: Arc::clone(self) }
    }
}

/// One end's view of one direction. The cursors decide who may touch a record; see `ring`.
pub(super) struct Ring {
    control: NonNull<Control>,
    area: NonNull<u8>,
    bytes: u32,
    longest_frame: u32,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointers lead into the mapping, which is `Send` and is kept alive.
unsafe impl Send for Ring {}

impl Ring {
    #[inline]
    pub fn bytes(&self) -> u32 {
        self.bytes
    }

    #[inline]
    pub fn longest_frame(&self) -> u32 {
        self.longest_frame
    }

    #[inline]
    pub fn control(&self) -> &Control {
        // SAFETY: it points into the header, which is all atomics.
        unsafe { self.control.as_ref() }
    }

    /// The start of a record: aligned to a line, with at least the overhang behind it.
    #[inline]
    fn record(&self, cursor: u32) -> NonNull<u8> {
        // SAFETY: the offset is below the ring's size.
        unsafe { self.area.add((cursor & (self.bytes - LINE_BYTES)) as usize) }
    }

    /// The length of the frame at `cursor`. It is atomic so that what was checked is what is used.
    #[inline]
    pub fn length(&self, cursor: u32) -> &AtomicU32 {
        // SAFETY: a record is aligned and inside the mapping.
        unsafe { self.record(cursor).cast().as_ref() }
    }

    #[inline]
    fn frame_pointer(&self, cursor: u32, bytes: u32) -> NonNull<[u8]> {
        // SAFETY: the header is shorter than the overhang.
        let start = unsafe { self.record(cursor).add(HEADER_BYTES as usize) };
        NonNull::slice_from_raw_parts(start, self.longest_frame.min(bytes) as usize)
    }

    /// The frame at `cursor`, for the consumer between taking and releasing it.
    #[inline]
    pub fn frame(&self, cursor: u32, bytes: u32) -> &[u8] {
        // SAFETY: the longest frame fits behind any record. A producer in this process keeps off
        // unreleased records; one elsewhere that does not can change only the values of the bytes.
        unsafe { self.frame_pointer(cursor, bytes).as_ref() }
    }

    /// The frame at `cursor`, for the producer before publishing it.
    #[inline]
    pub fn frame_mut(&mut self, cursor: u32, bytes: u32) -> &mut [u8] {
        // SAFETY: as in `frame`; a consumer in this process keeps off unpublished records.
        unsafe { self.frame_pointer(cursor, bytes).as_mut() }
    }

    /// Where the line at `cursor` is, to prefetch it.
    #[inline]
    pub fn line(&self, cursor: u32) -> *const u8 {
        self.record(cursor).as_ptr()
    }
}
