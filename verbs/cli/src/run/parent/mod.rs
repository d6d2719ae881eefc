//! `xroce run` as the program's parent, for what only one who outlives the whole run can say of it.

mod calls;
mod child;
mod summary;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use xroce::settings::{CHECK, Overrides, PARENTS};

use self::calls::{Calls, Run};
use self::child::Signals;
use super::environment::prepend;
use super::error::{Error, FAILED_ITSELF};
use crate::capture::{self, Recorder};

/// How long devices in the background get to close once the program has ended, as a server does after its client.
const LINGER: Duration = Duration::from_secs(3);
/// The same after a signal, which has reached them too or never will.
const BRIEF_LINGER: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(next_help_heading = "About the whole run")]
pub struct Options {
    /// At the end, print what each device carried and what went wrong
    #[arg(long)]
    summary: bool,

    /// End with status 1 if no data moved over xroce
    #[arg(long)]
    require_traffic: bool,

    /// Write every frame of the program and its children to this pcapng file
    #[arg(long, value_name = "FILE", value_parser = file_name)]
    capture: Option<PathBuf>,

    /// At the end, write their counters to this file, as `xroce stats --json` has them
    #[arg(long, value_name = "FILE", value_parser = file_name)]
    stats: Option<PathBuf>,
}

fn file_name(text: &str) -> Result<PathBuf, &'static str> {
    if text == "-" { Err("standard output is the program's; name a file") } else { Ok(text.into()) }
}

impl Options {
    /// Whether `xroce run` must stay, given the variables that its flags set.
    pub fn need_parent(&self, variables: &Overrides) -> bool {
        self.need_readings() || CHECK.is_on(variables)
    }

    fn need_readings(&self) -> bool {
        self.summary || self.require_traffic || self.capture.is_some() || self.stats.is_some()
    }

    fn create_files(&self) -> Result<(Option<File>, Option<File>), Error> {
        let create = |path: &Option<PathBuf>, open: fn(&Path) -> io::Result<File>| {
            path.as_ref()
                .map(|path| open(path).map_err(|error| Error::Create(path.clone(), error)))
                .transpose()
        };
        let files =
            (create(&self.capture, capture::create)?, create(&self.stats, |path| File::create(path))?);
        let identity = |file: &Option<File>| {
            file.as_ref()?.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()))
        };
        if identity(&files.0).is_some_and(|one| Some(one) == identity(&files.1)) {
            return Err(Error::SameFile);
        }
        Ok(files)
    }
}

/// Runs `command` to its end. If a signal ended it, the same ends this process.
pub fn supervise(mut command: Command, options: &Options) -> Result<ExitCode, Error> {
    let (capture_file, stats_file) = options.create_files()?;
    // Before any thread, since each inherits the mask.
    let signals = Signals::take_over();
    let recorder = capture_file.map(Recorder::start).transpose().map_err(Error::Parent)?;
    let calls = Calls::listen(options.need_readings(), recorder.as_ref().map(Recorder::rings))?;
    command.envs([prepend(PARENTS, calls.socket())]);
    let program = command.get_program().to_owned();
    let child = signals.spawn(command).map_err(|error| Error::Program(program, error))?;

    let status = signals.relay_until_end(child);
    signals.linger(if status.signal().is_some() { BRIEF_LINGER } else { LINGER }, || calls.have_ended());
    let run = calls.finish();

    let captured = recorder.map(Recorder::finish).transpose();
    let saved = stats_file.map(|file| write_stats(file, &run)).transpose();
    let mut lines = if options.summary { summary::render(&run) } else { String::new() };
    if let Ok(Some(tally)) = &captured
        && (options.summary || tally.missed_frames != 0)
    {
        lines += &format!("xroce: {tally}\n");
    }
    let unwritten = [(&options.capture, captured.err()), (&options.stats, saved.err())];
    let unwritten: Vec<_> = unwritten
        .into_iter()
        .filter_map(|(path, error)| Some(format!("cannot write {:?}: {}", path.as_ref()?, error?)))
        .collect();
    let idleness = options.require_traffic.then(|| summary::idleness(&run)).flatten();
    let failures: Vec<_> = summary::failure(&run).into_iter().chain(idleness).collect();
    lines.extend(unwritten.iter().chain(&failures).map(|line| format!("xroce: {line}\n")));
    // The status matters more than a reader that has left.
    let _ = io::stderr().write_all(lines.as_bytes());

    Ok(match status.code() {
        Some(0) if !failures.is_empty() => ExitCode::FAILURE,
        Some(0) if !unwritten.is_empty() => FAILED_ITSELF.into(),
        Some(code) => (code as u8).into(),
        None => signals.end_by(status.signal().expect("a process that has ended has one or the other")),
    })
}

fn write_stats(file: File, run: &Run) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    serde_json::to_writer(&mut out, run)?;
    writeln!(out).and_then(|()| out.flush())
}
