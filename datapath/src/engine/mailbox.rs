//! Everything of a worker that other threads may touch.

use std::io;
use std::ops::Deref;

use super::held::{HeldPacket, Spares};
use super::numbering::{SLOTS, Slot, slot_of};
use super::presence::Presence;
use super::scheduler::Scheduled;
use crate::limits::MAX_WORKERS;
use crate::pages::{LockError, PageLock};
use crate::primitives::atomic::{AtomicU8, AtomicU64, Ordering, fence};
use crate::primitives::thread::Waker;
use crate::primitives::{ArrayQueue, yield_now};
use crate::wire::Qpn;

/// Packets that may wait for one worker.
const INBOX_PACKETS: usize = 2048;
/// Room beyond those, so that the steps of a move always fit.
const INBOX_RESERVE: usize = 4 * MAX_WORKERS;
/// What a finished deposit adds to a mailbox's count. The bits below count those under way.
const DEPOSIT: u64 = 1 << 24;

/// What workers send each other. Mail from one worker to another stays in order.
pub(super) enum Mail {
    /// A packet for this queue pair, with the worker at whose port it arrived, if any did.
    Packet {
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

pub(super) struct Mailbox {
    pub inbox: ArrayQueue<Mail>,
    pub doorbells: ArrayQueue<Slot>,
    pub waker: Waker,
    deposits: AtomicU64,
    pub presence: Presence,
}

impl Mailbox {
    /// Runs `push`, which adds to one of these queues or to the worker's commands. The caller alerts the worker afterwards.
    #[inline]
    pub fn deposit<R>(&self, push: impl FnOnce() -> R) -> R {
        self.deposits.fetch_add(1, Ordering::SeqCst);
        let result = push();
        self.deposits.fetch_add(DEPOSIT - 1, Ordering::SeqCst);
        result
    }

    /// A number that changes with each finished deposit, so that one load tells a worker that nothing came.
    #[inline]
    pub fn deposits(&self) -> u64 {
        self.deposits.load(Ordering::Acquire) / DEPOSIT
    }

    /// Whether an entry may be half written. Taking one spins until it is whole, which a thread at
    /// real-time priority must not do: it may have preempted the writer.
    #[inline]
    pub fn is_being_written(&self) -> bool {
        !self.deposits.load(Ordering::SeqCst).is_multiple_of(DEPOSIT)
    }

    pub fn is_empty(&self) -> bool {
        self.inbox.is_empty() && self.doorbells.is_empty()
    }

    /// Wakes the background thread if the worker's progress depends on it.
    #[inline]
    pub fn alert(&self) {
        // Pairs with the fence before that thread's last look at the mailbox.
        fence(Ordering::SeqCst);
        if self.presence.claim_wake() {
            self.waker.wake();
        }
        self.presence.shorten_naps(&self.waker);
    }
}

/// What a device's workers share.
pub(super) struct Mailboxes {
    each: Box<[Mailbox]>,
    /// Each slot's worker.
    homes: Box<[AtomicU8]>,
    pub spares: Spares,
}

impl Deref for Mailboxes {
    type Target = [Mailbox];

    #[inline]
    fn deref(&self) -> &[Mailbox] {
        &self.each
    }
}

impl Mailboxes {
    pub fn new(workers: usize) -> io::Result<Self> {
        let mailbox = |_| {
            Ok(Mailbox {
                inbox: ArrayQueue::new(INBOX_PACKETS + INBOX_RESERVE),
                doorbells: ArrayQueue::new(SLOTS),
                waker: Waker::new()?,
                deposits: AtomicU64::new(0),
                presence: Presence::default(),
            })
        };
        Ok(Self {
            each: (0..workers).map(mailbox).collect::<io::Result<_>>()?,
            homes: (0..SLOTS).map(|_| AtomicU8::new(0)).collect(),
            spares: Spares::new(workers),
        })
    }

    /// The queues do not tell where they lie, but were written when they were made.
    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add(&self.each)?;
        lock.add(&self.homes)?;
        self.spares.lock_pages(lock)
    }

    #[inline]
    pub fn home(&self, slot: Slot) -> usize {
        self.homes[usize::from(slot)].load(Ordering::Acquire).into()
    }

    pub fn set_home(&self, number: Qpn, worker: usize) {
        self.homes[usize::from(slot_of(number))].store(worker as u8, Ordering::Release);
    }

    /// Hands a packet to its queue pair's worker, or gives it back if that has no room.
    pub fn forward(&self, to: Qpn, packet: HeldPacket, arrived_at: Option<u8>) -> Result<(), HeldPacket> {
        let worker = self.home(slot_of(to));
        if self[worker].inbox.len() >= INBOX_PACKETS {
            return Err(packet);
        }
        self.send(worker, Mail::Packet { to, packet, arrived_at });
        Ok(())
    }

    pub fn send(&self, worker: usize, mut mail: Mail) {
        while let Err(refused) = self[worker].deposit(|| self[worker].inbox.push(mail)) {
            mail = refused;
            yield_now();
        }
        self[worker].alert();
    }

    /// Tells a slot's worker to look at it, and returns that worker's mailbox.
    #[inline]
    pub fn ring(&self, slot: Slot) -> &Mailbox {
        let mailbox = &self[self.home(slot)];
        while mailbox.deposit(|| mailbox.doorbells.push(slot)).is_err() {
            mailbox.alert();
            yield_now();
        }
        mailbox
    }
}
