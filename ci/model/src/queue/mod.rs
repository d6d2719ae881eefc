//! The real queues, with entries that say only which they are.

#[rustfmt::skip]
mod carried;
#[rustfmt::skip]
pub mod completion_queue;
#[rustfmt::skip]
pub mod polled;
#[rustfmt::skip]
pub mod ring;

pub mod completion {
    pub struct Completion {
        pub id: u32,
        pub queue_pair: crate::wire::Qpn,
        pub status: Status,
        pub frees: (u32, u32),
    }

    impl Completion {
        pub fn stamp(&mut self) {}
    }

    #[derive(PartialEq, Eq)]
    pub enum Status {
        Success,
    }
}

/// Reaching for a slot counts as a write to it.
mod cqe_ring {
    use std::cell::UnsafeCell;
    use std::mem::MaybeUninit;

    use super::completion::Completion;
    use crate::models::Memory;

    pub struct CqeRing {
        slots: Vec<(Memory, UnsafeCell<MaybeUninit<Completion>>)>,
        pub capacity: u32,
    }

    impl CqeRing {
        pub fn new(capacity: u32) -> Self {
            let slot = |_| (Memory::default(), MaybeUninit::uninit().into());
            Self { slots: (0..capacity).map(slot).collect(), capacity }
        }

        pub fn slot(&self, index: u32) -> *mut Completion {
            let (memory, slot) = &self.slots[(index % self.capacity) as usize];
            memory.write(0);
            slot.get().cast()
        }
    }
}

pub mod notice {
    pub type Observer = std::sync::Arc<dyn Fn(Notice) + Send + Sync>;

    pub enum Notice {
        Completion,
        Held,
        Event(Event),
    }

    pub enum Event {
        CompletionOverrun,
    }
}
