//! `xroce run IFACE -- PROGRAM`. To clap the first word that is no flag begins the program, so it is given a `-d`.

use std::ffi::OsString;

use clap::Command;
use clap::parser::ValueSource;
use xroce::Device;
use xroce::settings::NamedDevice;

/// The `words` of a command line of `xroce`, with `-d` before an interface of `run` that stands alone.
pub fn flag_interface(xroce: Command, mut words: Vec<OsString>) -> Vec<OsString> {
    if let Some(position) = find_interface(xroce, &words) {
        words.insert(position, "-d".into());
    }
    words
}

fn find_interface(xroce: Command, words: &[OsString]) -> Option<usize> {
    words.get(1).filter(|&word| word == "run")?;
    let lenient = xroce.mut_subcommand("run", |run| run.mut_arg("devices", |it| it.required(false)));
    let (_, run) = lenient.try_get_matches_from(words).ok()?.remove_subcommand()?;
    let position = words.len() - run.get_raw("command")?.len();
    let [before, first, rest @ ..] = &words[position - 1..] else { return None };
    let (has_dashes, exists) = (rest.iter().any(|word| word == "--"), || {
        let devices = NamedDevice::parse_list(&first.to_string_lossy(), &[]).unwrap_or_default();
        devices.iter().any(|device| Device::inspect(&device.interface).is_ok())
    });
    let is_interface = match run.value_source("devices") {
        _ if before == "--" => false,
        None => has_dashes || exists(),
        // The word may well be a program, with a `--` of its own.
        Some(ValueSource::EnvVariable) => has_dashes && exists(),
        Some(_) => false,
    };
    is_interface.then_some(position)
}
