//! What the `xroce` and `xroce-bench` commands share: manuals, flags, text for a terminal, and a process's limits.
//!
//! This crate is part of the inside of those commands, and promises nothing to other users.

mod flag;
mod manual;
mod process;
mod text;

pub use flag::flag;
pub use manual::Manual;
pub use process::{allowed_cpus, is_in_path, raise_file_limit};
pub use text::{columns, plain, remark};
