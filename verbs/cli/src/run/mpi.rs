//! What MPI needs, so that one `xroce run` does for a job, whether it stands before `mpirun` or before the ranks.
//!
//! Each other host runs `xroce run` for itself, since the library's links are this host's alone. All of it is arranged
//! in the environment, and for any program, since a script may be what calls `mpirun`.

use std::convert::Infallible;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use xroce::settings::{DEVICES, HYDRA_AGENT, LIBRARY, OF_COMMANDS, OF_PROCESS, UCX_WITHOUT_TCP_PUTS};

use super::error::Error;

/// These let UCX compete, and do not demand it: a build that lacks it still runs, and is told that it used TCP.
const PREFER_UCX: [(&str, &str); 4] = [
    // Debian's own file of parameters rules UCX out of these two.
    ("OMPI_MCA_pml", "^cm"),
    ("OMPI_MCA_osc", "^pt2pt"),
    // It would give way unless a device's driver is mlx4 or mlx5.
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    UCX_WITHOUT_TCP_PUTS,
];

/// The command through which Open MPI 4, and 5, start each rank. A list of variables to forward would forbid the
/// user's `-x`, and replace each host's own `LD_LIBRARY_PATH`.
const AGENTS: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];

/// Open MPI forwards the variables that begin with this, so each setting has a copy that does.
const FORWARDED: &str = "OMPI_";

/// Start a rank of Open MPI with the settings of the `xroce run` that started mpirun
#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Becomes `xroce run`. A variable that the rank has already, as from `mpirun -x`, stays.
pub fn execute(arguments: &Arguments) -> Result<Infallible, Error> {
    let missing = settings().filter(|name| env::var_os(name).is_none());
    let forwarded = missing.filter_map(|name| Some((name, env::var_os(format!("{FORWARDED}{name}"))?)));
    let xroce = env::current_exe().unwrap_or_else(|_| "xroce".into());
    let (program, rest) = arguments.command.split_first().expect("clap requires a program");
    // Open MPI also finds a bare name in the working directory, and hands it on bare.
    let program = Path::new(if xroce_console::is_in_path(program) { "" } else { "." }).join(program);
    let error = Command::new(&xroce).args(["run", "--"]).arg(program).args(rest).envs(forwarded).exec();
    Err(Error::Program(xroce.into(), error))
}

/// Adds to a `command` that has its settings. `library` is the one that the user chose, if any.
pub(super) fn prepare(command: &mut Command, library: Option<&Path>) {
    let value = |name: &str| match library.filter(|_| name == LIBRARY.variable) {
        Some(path) => path.canonicalize().ok().map(OsString::from),
        None => {
            let flag = command.get_envs().find(|(given, _)| *given == name).and_then(|(_, value)| value);
            flag.map(OsStr::to_owned).or_else(|| env::var_os(name))
        }
    };
    let copies: Vec<_> =
        settings().filter_map(|name| Some((format!("{FORWARDED}{name}"), value(name)?))).collect();
    // Hydra forwards the whole environment to the ranks. Its proxy needs only what leads to the same links.
    let assign = |name| Some(format!("{name}={} ", shell_word(&value(name)?)?));
    let assignments: String =
        ["HOME", "TMPDIR", DEVICES.variable, LIBRARY.variable].into_iter().filter_map(assign).collect();
    let xroce = env::current_exe().unwrap_or_default();
    let xroce = shell_word(xroce.as_os_str()).unwrap_or("xroce");
    command.envs(copies).env(HYDRA_AGENT, format!("env {assignments}{xroce} run --"));

    let (agent, file) = (format!("{xroce} rank --"), users_parameters());
    let defaults = PREFER_UCX.into_iter().chain(AGENTS.map(|name| (name, agent.as_str())));
    command.envs(defaults.filter(|(name, _)| env::var_os(name).is_none() && !sets(&file, name)));
}

fn settings() -> impl Iterator<Item = &'static str> {
    OF_PROCESS.iter().chain(OF_COMMANDS).map(|setting| setting.variable)
}

/// The text, if it stays one word through a remote shell. An odd path of xroce's is left for `PATH` to find.
fn shell_word(text: &OsStr) -> Option<&str> {
    let is_plain = |it: char| it.is_alphanumeric() || "/._-+@,:=".contains(it);
    text.to_str().filter(|text| !text.is_empty() && text.chars().all(is_plain))
}

/// The user's own files of parameters, which a variable would override.
fn users_parameters() -> String {
    let read = |directory| std::fs::read(env::home_dir()?.join(directory).join("mca-params.conf")).ok();
    let files = [".openmpi", ".prte"].into_iter().filter_map(read);
    files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned() + "\n").collect()
}

/// Whether a file of lines such as `pml = ob1` has the parameter of this variable.
fn sets(file: &str, variable: &str) -> bool {
    let parameter = variable.split_once("_MCA_").map(|(_, parameter)| parameter);
    file.lines().filter_map(|line| line.split_once('=')).any(|(name, _)| Some(name.trim()) == parameter)
}
