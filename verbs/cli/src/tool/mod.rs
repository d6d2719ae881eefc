//! What the subcommands have in common: errors, output, and finding devices.

mod error;
mod holder;
mod interface;
mod output;

use xroce::inspect::Counts;

pub use self::error::{Error, Result, fail, finish};
pub use self::holder::{Holder, Selection, process_name};
pub use self::interface::InterfaceName;
pub use self::output::{cells, or_dash, print, print_json, remark, table};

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

/// A counter that is not there has counted nothing.
pub fn count(counts: &Counts, name: &str) -> u64 {
    counts.get(name).copied().unwrap_or(0)
}

/// A count to stop after.
pub fn positive_count(text: &str) -> Result<u64> {
    Some(xroce::parse::count(text)?).filter(|&count| count != 0).ok_or(Error::Other("use 1 or more".into()))
}
