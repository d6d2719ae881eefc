//! One line on standard error for each failure, for programs that can show only an error code.
//!
//! It is off until [`enable`]d, since in Rust the errors carry the same text. While it is on,
//! workers report failed work requests and refused peers here too.

pub use xroce_share::diagnostics::enable;
#[doc(hidden)]
pub use xroce_share::diagnostics::say;

/// Whether the user has asked for no lines, with `XROCE_QUIET=1`.
#[doc(hidden)]
pub fn is_silenced() -> bool {
    crate::settings::QUIET.is_on(&[])
}
