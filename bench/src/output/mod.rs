//! What the user sees of a run: its results, and its progress.

mod json;
mod printer;
mod progress;
mod record;
mod table;

pub use json::document;
pub use printer::{Printer, print};
pub use progress::Progress;
pub use record::{Path, Row, Setup};
