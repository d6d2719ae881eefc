//! Why a run ended early, as the one line that the user reads.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// A cause and its remedy. It always prints as a single line, whatever text a user or peer put in it.
#[derive(Debug)]
pub struct Error {
    message: String,
    pub cause: Cause,
}

/// In the order of how much each says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Here,
    Interrupt,
    /// The other end went first, and knows better.
    Peer,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), cause: Cause::Here }
    }

    pub fn secondhand(message: impl Into<String>) -> Self {
        Self { message: message.into(), cause: Cause::Peer }
    }

    pub fn interrupted() -> Self {
        Self { message: "interrupted, so the figures are of what had run".into(), cause: Cause::Interrupt }
    }

    pub fn is_interrupt(&self) -> bool {
        self.cause == Cause::Interrupt
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(error.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&xroce_console::plain(&self.message))
    }
}

/// Returns a formatted [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::new(format!($($message)+)));
        }
    }};
}
pub(crate) use ensure;

pub fn remark(text: impl fmt::Display) {
    xroce_console::remark("xroce-bench", text);
}
