//! The mechanics of being a C library: layouts, symbol versions, pointers, error conventions, and the way to the
//! system's own libraries.

#[macro_use]
pub(crate) mod system;
#[macro_use]
mod export;
mod argument;
mod guard;
mod later;
pub(crate) mod list;
mod outcome;
mod wait;

pub(crate) use argument::{Argument, Pointee, copy_prefix, copy_text, slice};
pub(crate) use guard::{Cancellation, catch, guard};
pub(crate) use outcome::{
    Code, Convention, Errno, MinusOne, OrMinusErrno, OrMinusOne, OrZero, Result, WideMinusOne, claim_memory,
    enable_diagnostics, made, outcome_of, succeeded,
};
pub(crate) use wait::{Attempt, GONE, Waitable, block_on};

/// The types and constants of rdma-core's installed headers.
#[allow(dead_code, missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
pub(crate) mod sys {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
    pub(crate) use super::later::*;
}
