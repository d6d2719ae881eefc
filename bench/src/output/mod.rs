//! What the user sees of a run: its results, and its progress.

mod csv;
mod json;
mod printer;
mod progress;
mod record;
mod recorder;
mod style;
mod table;

pub use printer::{Printer, print};
pub use progress::Progress;
pub use record::{Interval, Path, Record, Row, Setup};
pub use recorder::Recorder;
pub use style::{Figure, Format, Style};
