//! `xroce-bench fabric`: has hosts that run `serve` test each other, and names what stands out.
//!
//! It opens no device, so it runs anywhere that reaches their TCP ports. `surveyor` decides what runs when, `servers` talks to
//! the hosts, `verdict` judges, and the `Survey` is what all outputs show.

mod hosts;
mod matrix;
mod options;
mod page;
mod servers;
mod survey;
mod surveyor;
mod verdict;

pub use self::options::Options;
use self::options::Terms;
use crate::conductor::catch_interrupts;
use crate::error::{Error, Result};
use crate::html;
use crate::output::{self, Format};

pub fn run(terms: &Terms) -> Result<()> {
    // Each pair that runs takes a connection.
    xroce_console::raise_file_limit();
    catch_interrupts()?;
    // A folder that cannot be made is said before the survey, not after it.
    html::save(&terms.folder, &[])?;
    let survey = surveyor::survey(terms)?;
    let json = serde_json::to_string_pretty(&survey)?;
    output::print(match terms.format {
        Format::Json => json.clone(),
        Format::Csv => matrix::csv(&survey),
        _ => matrix::table(&survey),
    })?;
    html::save(&terms.folder, &[("report.html", page::render(&survey)), ("report.json", json + "\n")])?;
    match &survey.suspects[..] {
        _ if !survey.complete => Err(Error::interrupted()),
        [] => Ok(()),
        [only] => Err(Error::new(format!("{} {}", only.place(), only.reason))),
        several => Err(Error::new(format!("{} parts of the fabric stand out", several.len()))),
    }
}
