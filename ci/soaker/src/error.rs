//! Every error ends the run, so all that is kept of one is its text.

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
