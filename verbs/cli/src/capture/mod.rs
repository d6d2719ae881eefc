//! `xroce capture`: both directions of running devices, as pcapng.
//!
//! A thread reads each device, and the main one writes. When the file is slow the wait reaches back
//! to the device's ring, which counts the frames that it misses.

mod file;
mod recorder;

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM};
use xroce::inspect::{Capture, CaptureStop, CapturedFrame};

use self::file::CaptureFile;
pub use self::recorder::{Recorder, Rings};
use crate::tool::{self, Error, Holder, Result, Selection};

const QUEUED_FRAMES: usize = 1024;
/// A pause this long flushes the file, and is when a signal is noticed.
const PAUSE: Duration = Duration::from_millis(50);
/// How long devices get to hand over their last frames.
const FINISHING_TIME: Duration = Duration::from_secs(5);

/// Capture the frames of running devices, which tcpdump cannot see
#[derive(clap::Args)]
#[command(after_help = "Example: xroce capture -d eth0 -s 128 -w - | tshark -r -")]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,

    /// The pcapng file to write, or - for standard output
    #[arg(short = 'w', long = "write", value_name = "FILE")]
    file: PathBuf,

    /// Stop after this many frames
    #[arg(short, long, value_parser = tool::positive_count)]
    count: Option<u64>,

    /// Keep only this many bytes of each frame; 128 holds every header
    #[arg(short = 's', long = "snap-length", value_name = "BYTES", default_value_t = u16::MAX)]
    #[arg(value_parser = snap_length, hide_default_value = true)]
    kept_bytes: u16,

    /// Print the summary as one JSON document
    #[arg(long)]
    json: bool,
}

/// As with tcpdump, 0 and anything longer than a frame keep it all.
fn snap_length(text: &str) -> Result<u16> {
    match xroce::parse::size(text)? {
        0 => Ok(u16::MAX),
        1..14 => Err(tool::Error::Other("that is less than an Ethernet header; use 14 or more".into())),
        bytes => Ok(bytes.try_into().unwrap_or(u16::MAX)),
    }
}

#[derive(Default, Serialize)]
pub struct Summary {
    captured_frames: u64,
    pub missed_frames: u64,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} frames captured, {} missed", self.captured_frames, self.missed_frames)
    }
}

/// From the reader of the device with this index.
enum News {
    Frame(u32, CapturedFrame),
    End { device: u32, missed_frames: u64 },
}

pub fn execute(arguments: &Arguments) -> Result<ExitCode> {
    let holders = arguments.selection.holders()?;
    if holders.is_empty() {
        return Err(Error::Other(arguments.selection.absence()));
    }
    let to_stdout = arguments.file == Path::new("-");
    if to_stdout && (arguments.json || io::stdout().is_terminal()) {
        let message =
            "pcapng cannot share standard output with a terminal or --json; name a file, or use a pipe";
        return Err(Error::Other(message.into()));
    }
    let start =
        |holder: Holder| holder.running.capture(arguments.kept_bytes).map(|capture| (holder, capture));
    let started = tool::keep_working(holders.into_iter().map(start), tool::remark)?;
    let (holders, captures): (Vec<_>, Vec<_>) = started.into_iter().unzip();
    let path = &arguments.file;
    let refusal = |error| Error::Other(format!("cannot create {path:?}: {error}; name another file"));
    let out: Box<dyn Write> =
        if to_stdout { Box::new(io::stdout()) } else { Box::new(create(path).map_err(refusal)?) };
    let mut file = CaptureFile::new(out)?;
    for holder in &holders {
        file.add_device(&holder.interface, &holder.process(), arguments.kept_bytes)?;
    }
    let interrupted = catch_signals()?;
    for Holder { interface, pid, .. } in &holders {
        tool::remark(format_args!("capturing process {pid} on {}", interface.escape_debug()));
    }

    let (sender, news) = mpsc::sync_channel(QUEUED_FRAMES);
    let stops: Vec<_> = captures.iter().map(Capture::stopper).collect();
    for (device, (capture, sender)) in
        (0..).zip(captures.into_iter().zip(std::iter::repeat_n(sender, stops.len())))
    {
        std::thread::spawn(move || read(device, capture, &sender));
    }
    let summary = write(&news, &mut file, &stops, arguments.count.unwrap_or(u64::MAX), &interrupted)?;
    if arguments.json {
        tool::print_json(&summary)?;
    } else {
        let advice = if summary.missed_frames == 0 { "" } else { "; `-s 128` makes room for more" };
        tool::remark(format_args!("{summary}{advice}"));
    }
    Ok(ExitCode::SUCCESS)
}

/// A capture holds an application's data and keys, so a new file is for its owner alone.
pub fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// The first signal ends the capture in good order, and a second ends the process.
fn catch_signals() -> io::Result<Arc<AtomicBool>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&interrupted))?;
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }
    Ok(interrupted)
}

fn read(device: u32, mut capture: Capture, sender: &SyncSender<News>) {
    if capture.try_for_each(|frame| sender.send(News::Frame(device, frame))).is_ok() {
        let _ = sender.send(News::End { device, missed_frames: capture.missed_frames() });
    }
}

/// Writes until every reader has ended.
fn write(
    news: &Receiver<News>,
    file: &mut CaptureFile,
    stops: &[CaptureStop],
    max_frames: u64,
    interrupted: &AtomicBool,
) -> io::Result<Summary> {
    let (mut summary, mut finishing_since) = (Summary::default(), None::<Instant>);
    loop {
        if finishing_since.is_none()
            && (interrupted.load(Ordering::Relaxed) || summary.captured_frames == max_frames)
        {
            stops.iter().for_each(CaptureStop::finish);
            finishing_since = Some(Instant::now());
        }
        match news.recv_timeout(PAUSE) {
            Ok(News::Frame(..)) if summary.captured_frames == max_frames => {}
            Ok(News::Frame(device, frame)) => {
                file.add_frame(device, &frame)?;
                summary.captured_frames += 1;
            }
            Ok(News::End { device, missed_frames }) => {
                file.add_tally(device, missed_frames)?;
                summary.missed_frames = summary.missed_frames.saturating_add(missed_frames);
            }
            Err(RecvTimeoutError::Timeout)
                if finishing_since.is_some_and(|since| since.elapsed() > FINISHING_TIME) =>
            {
                stops.iter().for_each(CaptureStop::abandon);
            }
            Err(RecvTimeoutError::Timeout) => file.flush()?,
            Err(RecvTimeoutError::Disconnected) => return file.flush().map(|()| summary),
        }
    }
}
