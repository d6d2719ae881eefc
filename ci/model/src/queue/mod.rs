//! The real queues, with entries that say only which they are.

#[rustfmt::skip]
mod carried;
#[rustfmt::skip]
pub mod completion_queue;
#[rustfmt::skip]
pub mod ring;

pub type Observer = std::sync::Arc<dyn Fn(Notice) + Send + Sync>;

pub struct Completion {
    pub id: u32,
    pub queue_pair: crate::wire::Qpn,
    pub status: Status,
}

#[derive(PartialEq, Eq)]
pub enum Status {
    Success,
}

pub enum Notice {
    Completion,
    Event(Event),
}

pub enum Event {
    CompletionOverrun,
}
