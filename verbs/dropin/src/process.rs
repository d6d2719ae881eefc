//! What belongs to the process as a whole: its settings, and the devices that it has opened.
//!
//! A device opens with its first context and stays open until the process ends or its interface does. Programs open and close
//! contexts many times as they start, and attaching XDP anew restarts some NICs.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};

use xroce::settings::{DEVICES, NamedDevice};
use xroce::{Config, Device};
use xroce_datapath::reserve::start_thread;
use xroce_datapath::sync::Mutex;

use crate::abi::{Errno, Result, enable_diagnostics};
use crate::debuggers::{lsan, tsan};
use crate::per_process::PerProcess;
use crate::{affinity, last_thread};

/// How long an exiting process waits for a lock, which the exiting thread itself may hold.
const LOCK_SECONDS: u64 = 1;
/// How much longer it waits for each device to send what was posted, which gives up sooner by itself.
const FLUSH_SECONDS: u64 = 2;
/// And for peers that keep confirming its disconnections.
const HANG_UP_SECONDS: u64 = 30;

/// Each open device, with its place in [`interfaces`].
static OPEN: PerProcess<Mutex<Vec<(usize, Device)>>> = PerProcess::new();

/// The devices' names, and their interfaces. A wrong list is reported, and counts as empty.
fn devices() -> &'static (Vec<String>, Vec<String>) {
    static LIST: OnceLock<(Vec<String>, Vec<String>)> = OnceLock::new();
    LIST.get_or_init(|| {
        let list = NamedDevice::parse_list(&DEVICES.read(&[]).unwrap_or_default(), &[]);
        let list =
            list.map_err(|error| Errno::INVALID.because(format_args!("{}: {error}", DEVICES.variable)));
        list.into_iter().flatten().map(|device| (device.name, device.interface)).unzip()
    })
}

/// The interface of each device.
pub(crate) fn interfaces() -> &'static [String] {
    &devices().1
}

/// The error of a process that has none.
pub(crate) fn no_interfaces() -> Errno {
    Errno(libc::ENODEV)
        .because("XROCE_DEVICES names no interface; start the program with `xroce run -d IFACE`")
}

/// The name by which programs know a device.
pub(crate) fn device_name(index: usize) -> String {
    devices().0[index].clone()
}

/// The device, which is opened if this process has not yet done so.
pub(crate) fn open(index: usize) -> Result<Device> {
    static AT_EXIT: Once = Once::new();
    enable_diagnostics();
    let mut open = OPEN.get().lock();
    open.retain(|(_, device)| !device.is_removed());
    if let Some(device) = find(&open, index) {
        return Ok(device);
    }
    let config = Config::from_env()?;
    let report = |device: &Device| crate::run::report(device, &device_name(index));
    let open_device = || lsan::lasting(|| Device::open(&interfaces()[index], &config).inspect(report));
    let device = affinity::unpinned(&config.cores, open_device)?;
    open.push((index, device.clone()));
    last_thread::note_threads();
    // SAFETY: the library is never unloaded, so the handler stays valid.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(flush) });
    Ok(device)
}

/// The device, only if it is open already.
pub(crate) fn opened(index: usize) -> Option<Device> {
    find(&OPEN.get().lock(), index).filter(|device| !device.is_removed())
}

fn find(open: &[(usize, Device)], wanted: usize) -> Option<Device> {
    open.iter().find(|(index, _)| *index == wanted).map(|(_, device)| device.clone())
}

/// Acknowledges what has arrived, as an adapter would have done before the program saw it, and disconnects,
/// as the kernel would. Another thread does it, since `exit` may come from a signal handler that
/// interrupted this one inside a worker.
extern "C" fn flush() {
    static SECONDS: AtomicU64 = AtomicU64::new(LOCK_SECONDS);
    let _unseen = tsan::Unseen::enter();
    let devices = OPEN.get().try_lock().map(|open| open.clone()).unwrap_or_default();
    if devices.is_empty() {
        return;
    }
    let leave = move || {
        for (_, device) in &devices {
            // Once its workers have answered, they are free to send.
            crate::fallback::note_counters(|| device.counters());
            SECONDS.fetch_add(FLUSH_SECONDS, Ordering::Relaxed);
            device.flush();
            xroce::cm::counters(device);
        }
        // Those calls took every lock that hanging up needs, and that ends by itself once no peer answers.
        SECONDS.fetch_add(HANG_UP_SECONDS, Ordering::Relaxed);
        devices.iter().for_each(|(_, device)| xroce::cm::hang_up(device));
    };
    let (Ok(thread), start) = (start_thread(|thread| thread.spawn(leave)), Instant::now()) else { return };
    while !thread.is_finished() && start.elapsed().as_secs() < SECONDS.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_micros(100));
    }
}
