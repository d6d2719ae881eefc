//! What the code that has models is built from: the real thing, or under `cfg(loom)` one that loom schedules.

#[cfg(loom)]
pub(crate) use {
    crate::model::crossbeam::{self as channel, ArrayQueue},
    crate::model::descriptor::{recv, send, socketpair},
    crate::model::sync::{Mutex, MutexGuard, one_shot},
    crate::model::{atomic, thread},
    loom::hint::spin_loop,
    loom::thread::{JoinHandle, yield_now},
};
#[cfg(not(loom))]
pub(crate) use {
    crate::sync::{Mutex, MutexGuard, one_shot},
    crate::thread,
    crossbeam_channel as channel,
    crossbeam_queue::ArrayQueue,
    rustix::net::{recv, send, socketpair},
    std::hint::spin_loop,
    std::sync::atomic,
    std::thread::{JoinHandle, yield_now},
};
