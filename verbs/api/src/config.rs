//! How a device is opened.

use std::ffi::OsString;

use xroce_datapath::engine::Mode;
use xroce_datapath::limits::{MAX_FRAME_POOL_BYTES, MAX_WORKERS};
use xroce_datapath::port::FramePool;
use xroce_datapath::port::xsk::{BusyPoll, XskConfig, ZeroCopy};

use crate::{Dcqcn, Error, Result, parse};

/// The most frames that one busy poll takes from the driver.
const BUSY_POLL_BUDGET: u16 = 64;

/// The settings of a device. Each names the variable that [`from_env`](Self::from_env) reads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// `XROCE_CPUS`: a worker spins on each of these cores. With none, the default, workers are inline.
    pub cores: Vec<u32>,
    /// `XROCE_WORKERS`: the number of inline workers, 1 by default. There must be a queue for each.
    pub workers: u32,
    /// `XROCE_QUEUES`: the receive queues to take. By default all of them.
    pub queues: Option<Vec<u32>>,
    /// `XROCE_UDP_PORT`: the UDP port of RoCEv2, 4791 by default. Both ends must agree.
    pub udp_port: u16,
    /// `XROCE_MEMORY_BUDGET`: the most memory to lock for frames, 64 MiB by default.
    pub memory_budget_bytes: u64,
    /// `XROCE_FRAME_POOL`: further memory, to be lent as [`FrameBuffer`](crate::FrameBuffer)s. None by
    /// default. A packet takes 4 KiB of it, or 8 KiB at path MTU 4096.
    pub frame_pool_bytes: u64,
    /// `XROCE_BUSY_POLL`: run the NIC's driver from the polling thread, for this many microseconds
    /// at a time. Zero, the default, leaves it to interrupts.
    pub busy_poll_micros: u32,
    /// `XROCE_HUGE_PAGES`: put frames on huge pages if enough are free. On by default.
    pub huge_pages: bool,
    /// `XROCE_LOCK_MEMORY`: fault in and lock regions, work queues and the workers' own memory, so
    /// that no worker waits for a page. It needs CAP_IPC_LOCK or a `ulimit -l` that covers them.
    pub lock_memory: bool,
    /// `XROCE_COPY_MODE`: use AF_XDP's copy mode even where the driver has zero-copy.
    pub copy_mode: bool,
    /// `XROCE_DCQCN`: congestion control, on by default. See [`parse::dcqcn`] for the spelling.
    pub dcqcn: Option<Dcqcn>,
}

impl Default for Config {
    fn default() -> Self {
        let port = XskConfig::default();
        Self {
            cores: Vec::new(),
            workers: 1,
            queues: None,
            udp_port: port.udp_port,
            memory_budget_bytes: port.memory_budget_bytes as u64,
            frame_pool_bytes: 0,
            busy_poll_micros: 0,
            huge_pages: true,
            lock_memory: false,
            copy_mode: false,
            dcqcn: Some(Dcqcn::default()),
        }
    }
}

impl Config {
    /// The defaults, changed by whichever `XROCE_*` variables are set and not empty.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&[])
    }

    /// The same as if these variables had these values, for a command whose flags override them.
    #[doc(hidden)]
    pub fn from_env_with(overrides: &[(&str, String)]) -> Result<Self> {
        let (env, defaults) = (Environment(overrides), Self::default());
        let config = Self {
            cores: env.read("XROCE_CPUS", parse::list)?.unwrap_or(defaults.cores),
            workers: env.read("XROCE_WORKERS", up_to(MAX_WORKERS as u32))?.unwrap_or(defaults.workers),
            queues: env.read("XROCE_QUEUES", parse::queues)?.flatten(),
            udp_port: env.read("XROCE_UDP_PORT", up_to(u16::MAX))?.unwrap_or(defaults.udp_port),
            memory_budget_bytes: env
                .read("XROCE_MEMORY_BUDGET", parse::size)?
                .unwrap_or(defaults.memory_budget_bytes),
            frame_pool_bytes: env.read("XROCE_FRAME_POOL", parse::size)?.unwrap_or(defaults.frame_pool_bytes),
            busy_poll_micros: env
                .read("XROCE_BUSY_POLL", parse::busy_poll)?
                .unwrap_or(defaults.busy_poll_micros),
            huge_pages: env.read("XROCE_HUGE_PAGES", parse::switch)?.unwrap_or(defaults.huge_pages),
            lock_memory: env.read("XROCE_LOCK_MEMORY", parse::switch)?.unwrap_or(defaults.lock_memory),
            copy_mode: env.read("XROCE_COPY_MODE", parse::switch)?.unwrap_or(defaults.copy_mode),
            dcqcn: env.read("XROCE_DCQCN", parse::dcqcn)?.unwrap_or(defaults.dcqcn),
        };
        // It is no setting of a device's, but a wrong value would be reported nowhere else.
        env.is_quiet()?;
        config.mode().map(|_| config)
    }

    /// Who runs the workers, and how many they are.
    pub(crate) fn mode(&self) -> Result<(Mode, usize)> {
        let (mode, workers) = match self.cores.len() {
            0 => (Mode::Inline, self.workers as usize),
            cores => (Mode::Pinned(self.cores.iter().map(|&core| core as usize).collect()), cores),
        };
        if !(1..=MAX_WORKERS).contains(&workers) {
            return Err(Error::invalid(format!(
                "a device cannot have {workers} workers; use 1 to {MAX_WORKERS}"
            )));
        }
        if self.workers != 1 && self.workers as usize != workers {
            return Err(Error::invalid(format!(
                "{} workers were asked for beside a list of cores, each of which gets one; leave out --workers (XROCE_WORKERS)",
                self.workers
            )));
        }
        if self.udp_port == 0 {
            return Err(Error::invalid("UDP port 0 cannot carry RoCE; use 1 to 65535"));
        }
        if self.frame_pool_bytes > MAX_FRAME_POOL_BYTES {
            let (bytes, limit_gib) = (self.frame_pool_bytes, MAX_FRAME_POOL_BYTES >> 30);
            return Err(Error::invalid(format!(
                "a frame pool of {bytes} bytes is too large; use {limit_gib}G or less"
            )));
        }
        Ok((mode, workers))
    }

    pub(crate) fn pool_chunks(&self) -> u32 {
        self.frame_pool_bytes.div_ceil(FramePool::CHUNK_BYTES as u64) as u32
    }

    /// What these settings ask of the AF_XDP port, for `xroce doctor`.
    #[doc(hidden)]
    pub fn port(&self) -> XskConfig {
        XskConfig {
            queues: self.queues.clone(),
            udp_port: self.udp_port,
            memory_budget_bytes: self.memory_budget_bytes.try_into().unwrap_or(usize::MAX),
            pool_chunks: self.pool_chunks(),
            busy_poll: (self.busy_poll_micros != 0)
                .then_some(BusyPoll { microseconds: self.busy_poll_micros, budget: BUSY_POLL_BUDGET }),
            huge_pages: self.huge_pages,
            zero_copy: if self.copy_mode { ZeroCopy::Never } else { ZeroCopy::Prefer },
        }
    }
}

/// The process's variables, but for those that are overridden. An empty one counts as not set.
pub(crate) struct Environment<'a>(pub &'a [(&'a str, String)]);

impl Environment<'_> {
    pub fn is_quiet(&self) -> Result<bool> {
        Ok(self.read("XROCE_QUIET", parse::switch)? == Some(true))
    }

    fn read<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let given = self.0.iter().find(|(overridden, _)| *overridden == name);
        let value = given.map(|(_, value)| OsString::from(value)).or_else(|| std::env::var_os(name));
        let value = value.unwrap_or_default().to_string_lossy().into_owned();
        let parsed = (!value.trim().is_empty()).then(|| parse(&value)).transpose();
        parsed.map_err(|error| Error::invalid(format!("{name}: {error}")))
    }
}

fn up_to<T: TryFrom<u64> + Into<u64>>(most: T) -> impl Fn(&str) -> Result<T> {
    let most = most.into();
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (1..=most).contains(number));
        number
            .and_then(|number| T::try_from(number).ok())
            .ok_or_else(|| Error::invalid(format!("{text:?} is not a number from 1 to {most}")))
    }
}
