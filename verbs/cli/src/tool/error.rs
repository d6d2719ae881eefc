//! How a command fails.

use std::io;
use std::process::ExitCode;

use xroce_netdev::NetdevError;

use super::output::remark;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Verbs(#[from] xroce::Error),
    #[error(transparent)]
    Network(#[from] NetdevError),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("{0}")]
    Other(String),
}

/// Reports an error, unless it is only that the reader of the output has had enough.
pub fn finish(outcome: Result<ExitCode>) -> ExitCode {
    match outcome {
        Ok(status) => status,
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => fail(&error, 1),
    }
}

pub fn fail(error: &dyn std::error::Error, status: u8) -> ExitCode {
    remark(error);
    ExitCode::from(status)
}
