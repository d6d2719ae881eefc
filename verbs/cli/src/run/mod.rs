//! `xroce run`: puts the drop-in library in front of the system's, and becomes the program.
//!
//! Everything that the library needs travels in the environment, so the program's children have it too.

mod library;
mod settings;

use std::collections::HashMap;
use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use xroce::settings::{DEVICES, LIBRARY};
use xroce::{Config, Device, diagnostics};

use crate::tool;

/// Run a libibverbs or librdmacm program on xroce
#[derive(clap::Args)]
#[command(after_help = "Example: xroce run -d eth0 -- ib_write_bw")]
pub struct Arguments {
    #[arg(long = DEVICES.flag, value_name = DEVICES.value_name, env = DEVICES.variable, help = DEVICES.help())]
    #[arg(short = 'd', required = true, value_delimiter = ',')]
    interfaces: Vec<String>,

    #[command(flatten)]
    settings: settings::Settings,

    #[arg(long = LIBRARY.flag, value_name = LIBRARY.value_name, env = LIBRARY.variable, help = LIBRARY.help())]
    library: Option<OsString>,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no interface was named; give one with -d IFACE")]
    NoInterface,
    #[error("{0:?} and {1:?} are the same port; give it once")]
    Repeated(String, String),
    #[error(transparent)]
    Device(#[from] xroce::Error),
    #[error(transparent)]
    Library(#[from] library::Error),
    #[error("cannot run {0:?}: {1}")]
    Program(OsString, io::Error),
}

impl Error {
    /// As `env` and `timeout` have it, so that a script can tell these failures from the program's.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Program(_, error) if error.kind() == ErrorKind::NotFound => 127,
            Self::Program(..) => 126,
            _ => 125,
        }
    }
}

impl Arguments {
    pub fn is_quiet(&self) -> bool {
        self.settings.is_quiet()
    }
}

/// Returns only if the program could not be started.
pub fn execute(arguments: &Arguments) -> Result<Infallible, Error> {
    let quiet = arguments.is_quiet() || diagnostics::is_silenced();
    let (interfaces, variables) = (split_names(&arguments.interfaces)?, arguments.settings.variables());
    check_interfaces(&interfaces, quiet)?;
    Config::from_env_with(variables)?;
    let library = arguments.library.as_deref().filter(|path| !path.is_empty()).map(Path::new);
    let links = library::link_directory(&library::find(library)?)?;
    if !quiet {
        mention_hidden_devices();
    }

    let (program, rest) = arguments.command.split_first().expect("clap requires a program");
    let error = Command::new(program)
        .args(rest)
        .env(DEVICES.variable, interfaces.join(","))
        .envs(variables.iter().cloned())
        .envs([prepend("LD_LIBRARY_PATH", &links)])
        // A program's own RPATH would win over the search path, and the library must also come before libc.
        .envs([prepend("LD_PRELOAD", links.join(library::SONAME))])
        // AddressSanitizer would refuse to come second. The library passes each call on to it.
        .envs([prepend("ASAN_OPTIONS", "verify_asan_link_order=0")])
        .exec();
    Err(Error::Program(program.clone(), error))
}

/// No interface has white space in its name, so that separates them as a comma does.
fn split_names(lists: &[String]) -> Result<Vec<String>, Error> {
    let names: Vec<_> = lists.iter().flat_map(|list| list.split_whitespace()).map(str::to_owned).collect();
    if names.is_empty() { Err(Error::NoInterface) } else { Ok(names) }
}

/// A link that is down may yet come up, so that is left for the library to report. An interface that
/// cannot be used keeps its place in the list, so that the others keep their names.
fn check_interfaces(interfaces: &[String], quiet: bool) -> Result<(), Error> {
    let inspected = interfaces.iter().map(|name| Ok((Device::inspect(name)?.interface_index, name)));
    let usable = tool::keep_working(inspected, |error| {
        if !quiet {
            eprintln!("xroce: {error}");
        }
    })?;
    let mut named = HashMap::new();
    for (index, interface) in usable {
        if let Some(earlier) = named.insert(index, interface) {
            return Err(Error::Repeated(earlier.clone(), interface.clone()));
        }
    }
    Ok(())
}

fn mention_hidden_devices() {
    let entries = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().escape_debug().to_string()).collect();
    names.sort();
    if !names.is_empty() {
        eprintln!("xroce: the program sees only xroce devices, and not this host's {}", names.join(", "));
    }
}

/// The list in `variable`, with `first` at its head. An empty item would mean the working directory.
fn prepend(variable: &'static str, first: impl AsRef<OsStr>) -> (&'static str, OsString) {
    let rest = std::env::var_os(variable).filter(|rest| !rest.is_empty());
    let items: Vec<&OsStr> = [first.as_ref()].into_iter().chain(rest.as_deref()).collect();
    (variable, items.join(OsStr::new(":")))
}
