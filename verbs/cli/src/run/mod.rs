//! `xroce run`: puts the drop-in library in front of the system's, and becomes the program or its [parent].
//!
//! Everything that the library needs travels in the environment, so the program's children have it too.

mod environment;
mod error;
mod library;
pub mod line;
pub mod mpi;
mod parent;
mod settings;
mod system;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use xroce::settings::{DEVICES, INJECT, LIBRARY, NamedDevice};
use xroce::{Config, Device, diagnostics};

use self::environment::{prepend, valgrind_options};
use self::error::Error;
pub use self::library::is_unpacked;
use crate::tool;

/// Run a libibverbs or librdmacm program on xroce
#[derive(clap::Args)]
#[command(after_help = "Example: xroce run -d eth0 -- ib_write_bw\n\n\
                        The interface may also stand alone, as in `xroce run eth0 -- ib_write_bw`.")]
pub struct Arguments {
    #[arg(long = DEVICES.flag, value_name = DEVICES.value_name, env = DEVICES.variable, help = DEVICES.help())]
    #[arg(short = 'd', required = true, value_delimiter = ',')]
    devices: Vec<String>,

    /// The name of the first device, in place of xroce0; repeat for the others
    #[arg(long = "name", value_name = "NAME", value_delimiter = ',')]
    names: Vec<String>,

    #[command(flatten)]
    settings: settings::Settings,

    #[arg(long = LIBRARY.flag, value_name = LIBRARY.value_name, env = LIBRARY.variable, help = LIBRARY.help())]
    library: Option<OsString>,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    parent: parent::Options,
}

impl Arguments {
    pub fn is_quiet(&self) -> bool {
        self.settings.is_quiet()
    }
}

/// Unless it stays as a parent, it returns only if the program could not be started.
pub fn execute(arguments: &Arguments) -> Result<ExitCode, Error> {
    let quiet = arguments.is_quiet() || diagnostics::is_silenced();
    let devices = NamedDevice::parse_list(&arguments.devices.join(","), &arguments.names)?;
    let variables = arguments.settings.variables();
    check_names(&devices)?;
    check_interfaces(&devices, quiet)?;
    let faults = Config::from_env_with(variables)?.inject.map(|faults| faults.to_string());
    let library = arguments.library.as_deref().filter(|path| !path.is_empty()).map(Path::new);
    let links = library::link_directory(&library::find(library)?)?;
    let system = system::library().filter(|path| path.is_absolute() && library::is_spellable(path));
    let preloaded: Vec<OsString> =
        [links.join(library::SONAME)].into_iter().chain(system).map(Into::into).collect();

    let (program, rest) = arguments.command.split_first().expect("clap requires a program");
    let mut command = Command::new(program);
    command
        .args(rest)
        .env(DEVICES.variable, NamedDevice::format_list(&devices))
        .envs(variables.iter().cloned())
        // With their seed, so that every process of the run has the same.
        .envs(faults.iter().map(|faults| (INJECT.variable, faults)))
        .envs([prepend("LD_LIBRARY_PATH", &links)])
        // A program's own RPATH would win over the search path, and the library must also come before libc.
        .envs([prepend("LD_PRELOAD", preloaded.join(OsStr::new(":")))])
        // AddressSanitizer would refuse to come second. The library passes each call on to it.
        .envs([prepend("ASAN_OPTIONS", "verify_asan_link_order=0")])
        // With xroce's threads no process forks alone, and a child may open the device again.
        .envs([prepend("TSAN_OPTIONS", "die_after_fork=0")])
        // Otherwise a thread that spins on its memory keeps xroce's from ever running.
        .env("VALGRIND_OPTS", valgrind_options());
    mpi::prepare(&mut command, library);
    faults.iter().filter(|_| !quiet).for_each(|faults| tool::remark(format_args!("injecting {faults}")));
    if arguments.parent.need_parent(variables) {
        return parent::supervise(command, &arguments.parent);
    }
    Err(Error::Program(program.clone(), command.exec()))
}

/// rustix asks the kernel itself, and so does not see the devices of an `xroce run` around this one.
fn check_names(devices: &[NamedDevice]) -> Result<(), Error> {
    let is_taken = |device: &&NamedDevice| {
        let places = ["/sys/class/infiniband", "/sys/class/infiniband_verbs", "/dev/infiniband"];
        places.iter().any(|place| rustix::fs::lstat(format!("{place}/{}", device.name)).is_ok())
    };
    devices.iter().find(is_taken).map_or(Ok(()), |device| Err(Error::NameTaken(device.name.clone())))
}

/// A link that is down may yet come up, so that is left for the library to report. An interface that
/// cannot be used keeps its place in the list, so that the others keep their names.
fn check_interfaces(devices: &[NamedDevice], quiet: bool) -> Result<(), Error> {
    if devices.is_empty() {
        return Err(Error::NoInterface);
    }
    let interfaces = devices.iter().map(|device| &device.interface);
    let inspected = interfaces.map(|name| Ok((Device::inspect(name)?.interface_index, name)));
    let usable = tool::keep_working(inspected, |error| {
        if !quiet {
            tool::remark(error);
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
