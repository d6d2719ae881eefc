//! What `status`, `doctor`, `stats` and `capture` have in common: errors, output, and finding devices.

mod holder;
mod output;

use std::io;
use std::process::ExitCode;

use xroce_netdev::NetdevError;

pub use self::holder::{Holder, Selection};
pub use self::output::{cells, or_dash, print, print_json, table};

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
        Err(error) => crate::fail(&error, 1),
    }
}

/// The outcomes that are good, with each error reported. If none is good, the last error is returned instead.
pub fn keep_working<T>(
    outcomes: impl Iterator<Item = xroce::Result<T>>,
    report: impl FnMut(xroce::Error),
) -> xroce::Result<Vec<T>> {
    let (mut working, mut errors) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        match outcome {
            Ok(item) => working.push(item),
            Err(error) => errors.push(error),
        }
    }
    let fatal = errors.pop_if(|_| working.is_empty());
    errors.into_iter().for_each(report);
    fatal.map_or(Ok(working), Err)
}

/// A count to stop after.
pub fn positive_count(text: &str) -> Result<u64> {
    Some(xroce::parse::count(text)?).filter(|&count| count != 0).ok_or(Error::Other("use 1 or more".into()))
}
