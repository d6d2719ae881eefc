//! What is known of a program in a build that has none.

use std::fmt;

/// How many descriptors a program holds.
pub const DESCRIPTORS: usize = 5;

/// Where the program runs.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub enum Mode {
    /// In the driver.
    Native,
    /// In the network stack, once a socket buffer has been built. Slower, and never zero-copy.
    Generic {
        /// Why not in the driver.
        reason: String,
    },
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Native => formatter.write_str("native"),
            Self::Generic { reason } => write!(formatter, "generic ({reason})"),
        }
    }
}
