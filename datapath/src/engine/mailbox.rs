//! Everything of a worker that other threads may touch.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering, fence};

use crossbeam_channel::{Receiver, Sender};
use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;

use super::Worker;
use super::numbering::{SLOTS, Slot, slot_of};
use super::presence::Presence;
use super::scheduler::Scheduled;
use crate::limits::MAX_WORKERS;
use crate::pages::{LockError, PageLock};
use crate::port::{Frame, Loan, MAX_FRAME_BYTES};
use crate::thread::Waker;
use crate::wire::Qpn;

/// Frames that may wait for one worker.
const INBOX_FRAMES: usize = 2048;
/// Room beyond those, so that the steps of a move always fit.
const INBOX_RESERVE: usize = 4 * MAX_WORKERS;
/// Buffers for frames that stay on the device, or whose port cannot lend them.
const SPARE_BUFFERS: usize = 512;

pub(super) type Command = Box<dyn FnOnce(&mut Worker) + Send>;
pub(super) type Buffer = Box<[u8]>;

/// A frame on its way between workers.
pub(super) enum HeldPacket {
    /// Still in the UMEM.
    Lent(Loan),
    Copied(Buffer, usize),
}

impl HeldPacket {
    pub fn frame(&self) -> Frame<'_> {
        match self {
            Self::Lent(loan) => loan.frame(),
            Self::Copied(buffer, bytes) => buffer[..*bytes].into(),
        }
    }
}

/// What workers send each other. Mail from one worker to another stays in order.
pub(super) enum Mail {
    /// A frame for this queue pair, with the worker at whose port it arrived, if any did.
    Frame {
        to: Qpn,
        packet: HeldPacket,
        arrived_at: Option<u8>,
    },
    /// The steps of a move; see [`super::migration`].
    Offer {
        number: Qpn,
        from: u8,
    },
    Ready {
        number: Qpn,
        from: u8,
    },
    Arrival(Option<Box<Scheduled>>),
}

/// A queue pair's flag that work was posted. Only the post that raises it tells the worker.
#[derive(Debug, Default)]
pub struct Doorbell {
    rung: AtomicBool,
}

impl Doorbell {
    /// Returns whether this post is the one that must tell the worker.
    #[inline]
    pub(super) fn raise(&self) -> bool {
        !self.rung.swap(true, Ordering::AcqRel)
    }

    /// A swap, so that the worker sees everything that was posted by those who found it raised.
    #[inline]
    pub(super) fn lower(&self) {
        self.rung.swap(false, Ordering::AcqRel);
    }
}

pub(super) struct Mailbox {
    pub inbox: ArrayQueue<Mail>,
    pub doorbells: ArrayQueue<Slot>,
    pub commands: (Sender<Command>, Receiver<Command>),
    pub waker: Waker,
    /// Threads in the middle of adding to one of the three queues.
    depositors: AtomicU32,
    pub presence: CachePadded<Presence>,
}

impl Mailbox {
    /// Runs `push`, which adds to one of the queues. The caller alerts the worker afterwards.
    #[inline]
    pub fn deposit<R>(&self, push: impl FnOnce() -> R) -> R {
        self.depositors.fetch_add(1, Ordering::SeqCst);
        let result = push();
        self.depositors.fetch_sub(1, Ordering::SeqCst);
        result
    }

    /// Whether an entry may be half written. Taking one spins until it is whole, which a thread at
    /// real-time priority must not do: it may have preempted the writer.
    #[inline]
    pub fn is_being_written(&self) -> bool {
        self.depositors.load(Ordering::SeqCst) != 0
    }

    pub fn is_empty(&self) -> bool {
        self.inbox.is_empty() && self.doorbells.is_empty() && self.commands.1.is_empty()
    }

    /// Wakes the background thread if the worker's progress depends on it.
    #[inline]
    pub fn alert(&self) {
        // Pairs with the fence before that thread's last look at the mailbox.
        fence(Ordering::SeqCst);
        if self.presence.claim_wake() {
            self.waker.wake();
        }
    }
}

/// What a device's workers share.
pub(super) struct Switchboard {
    pub mailboxes: Box<[Mailbox]>,
    pub block: u8,
    pub link_up: AtomicBool,
    /// Each slot's worker.
    homes: Box<[AtomicU8]>,
    spares: ArrayQueue<Buffer>,
}

impl Switchboard {
    pub fn new(workers: usize, block: u8) -> io::Result<Self> {
        let mailbox = |_| {
            Ok(Mailbox {
                inbox: ArrayQueue::new(INBOX_FRAMES + INBOX_RESERVE),
                doorbells: ArrayQueue::new(SLOTS),
                commands: crossbeam_channel::unbounded(),
                waker: Waker::new()?,
                depositors: AtomicU32::new(0),
                presence: CachePadded::default(),
            })
        };
        let board = Self {
            mailboxes: (0..workers).map(mailbox).collect::<io::Result<_>>()?,
            block,
            link_up: AtomicBool::new(true),
            homes: (0..SLOTS).map(|_| AtomicU8::new(0)).collect(),
            spares: ArrayQueue::new(SPARE_BUFFERS),
        };
        (0..SPARE_BUFFERS)
            .for_each(|_| board.recycle(HeldPacket::Copied(vec![0; MAX_FRAME_BYTES].into(), 0)));
        Ok(board)
    }

    /// The queues do not tell where they lie, but were written when they were made.
    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add(&self.mailboxes)?;
        lock.add(&self.homes)?;
        (0..self.spares.len()).map_while(|_| self.spare()).try_for_each(|buffer| {
            let locked = lock.add(&buffer);
            self.recycle(HeldPacket::Copied(buffer, 0));
            locked
        })
    }

    #[inline]
    pub fn home(&self, slot: Slot) -> usize {
        self.homes[usize::from(slot)].load(Ordering::Acquire).into()
    }

    pub fn set_home(&self, number: Qpn, worker: usize) {
        self.homes[usize::from(slot_of(number))].store(worker as u8, Ordering::Release);
    }

    pub fn spare(&self) -> Option<Buffer> {
        self.spares.pop()
    }

    pub fn copy(&self, frame: Frame<'_>) -> Option<HeldPacket> {
        let mut buffer = self.spare()?;
        frame.copy_to(&mut buffer[..frame.len()]);
        Some(HeldPacket::Copied(buffer, frame.len()))
    }

    pub fn recycle(&self, packet: HeldPacket) {
        if let HeldPacket::Copied(buffer, _) = packet {
            // The queue has a place for every buffer that exists.
            let _ = self.spares.push(buffer);
        }
    }

    /// Hands a frame to a worker. Returns whether it had room.
    pub fn forward(&self, worker: usize, to: Qpn, packet: HeldPacket, arrived_at: Option<u8>) -> bool {
        let fits = self.mailboxes[worker].inbox.len() < INBOX_FRAMES;
        if fits {
            self.send(worker, Mail::Frame { to, packet, arrived_at });
        } else {
            self.recycle(packet);
        }
        fits
    }

    pub fn send(&self, worker: usize, mut mail: Mail) {
        while let Err(refused) = self.mailboxes[worker].deposit(|| self.mailboxes[worker].inbox.push(mail)) {
            mail = refused;
            std::thread::yield_now();
        }
        self.mailboxes[worker].alert();
    }

    /// Tells a slot's worker to look at it, and returns that worker's mailbox.
    #[inline]
    pub fn ring(&self, slot: Slot) -> &Mailbox {
        let mailbox = &self.mailboxes[self.home(slot)];
        while mailbox.deposit(|| mailbox.doorbells.push(slot)).is_err() {
            mailbox.alert();
            std::thread::yield_now();
        }
        mailbox
    }
}
