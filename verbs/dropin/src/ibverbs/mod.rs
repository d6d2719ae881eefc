//! libibverbs, with a module for each kind of object.

mod names;
mod rates;
mod unsupported;
