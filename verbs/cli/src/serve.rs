//! `xroce serve`: owns an interface, so that a group of users can use it with no privileges.

use std::process::ExitCode;

use xroce::settings::{CPUS, GROUP, WORKERS};
use xroce::{Config, Server};
use xroce_console::{allowed_cpus, raise_file_limit};
use xroce_share::privileges::{self, CapabilitySet};

use crate::tool::{self, InterfaceName};

const USUAL_GROUP: &str = "rdma";
/// The status of a server that has run, and should be started again at once.
const EX_TEMPFAIL: u8 = 75;

/// Own an interface, so that a group's users can run RDMA programs without privileges
#[derive(clap::Args)]
#[command(after_help = "Example: sudo xroce serve eth0 --group rdma --cpus 2,3\n\n\
                        The other XROCE_* variables, such as XROCE_QUEUES, apply as they do to any device.")]
#[command(mut_arg("alone", |it| it.required_unless_present("flagged")))]
pub struct Arguments {
    #[command(flatten)]
    interface: InterfaceName,

    #[arg(long = GROUP.flag, value_name = GROUP.value_name, env = GROUP.variable, help = GROUP.help())]
    #[arg(default_value = USUAL_GROUP)]
    group: String,

    #[arg(long = CPUS.flag, value_name = CPUS.value_name, value_parser = CPUS.checker())]
    #[arg(help = format!("{} [default: {}, or the last core]", CPUS.help(), CPUS.variable))]
    cpus: Option<String>,
}

/// Returns only on failure. Any signal may end it, since the kernel undoes all that it does.
pub fn execute(arguments: &Arguments) -> tool::Result<ExitCode> {
    let flags = arguments
        .cpus
        .iter()
        .flat_map(|list| [(CPUS.variable, list.clone()), (WORKERS.variable, String::new())]);
    let mut config = Config::from_env_with(&flags.collect::<Vec<_>>())?;
    if config.cores.is_empty() {
        // The first cores tend to be the ones that take interrupts.
        config.cores = vec![allowed_cpus().unwrap_or_default().pop().unwrap_or(0)];
    }
    let group = Some(arguments.group.trim()).filter(|group| !group.is_empty()).unwrap_or(USUAL_GROUP);
    // Each member takes three descriptors or more.
    raise_file_limit();

    xroce::diagnostics::enable(true);
    let server = Server::start(arguments.interface.get().expect("clap requires one"), group, &config)?;
    // The server's own threads have done so already.
    privileges::keep_only(CapabilitySet::empty()).map_err(|error| {
        tool::Error::Other(format!("cannot drop privileges: {error}; allow capset and prctl in the sandbox"))
    })?;
    tool::remark(format_args!("serving group {} on {}", group.escape_debug(), server.path_report()));
    Ok(tool::fail(&server.wait(), EX_TEMPFAIL))
}
