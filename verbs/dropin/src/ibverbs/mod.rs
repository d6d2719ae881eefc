//! libibverbs, with a module for each kind of object.

pub(crate) mod address;
pub(crate) mod attributes;
mod buffer;
mod builder;
pub(crate) mod completion;
pub(crate) mod context;
pub(crate) mod device;
mod draft;
mod events;
pub(crate) mod memory;
mod names;
mod newer;
pub(crate) mod object;
mod open;
mod post;
pub(crate) mod qp;
pub(crate) mod query;
pub(crate) mod queue_pair;
mod rates;
mod registry;
pub(crate) mod shared_receive;
mod sizes;
mod unsupported;
