//! The flags that set up the device. The benchmark reads no variable, so that a command line says it all.

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Command};
use xroce::Config;
use xroce::settings::{
    BACKEND, BUSY_POLL, COPY_MODE, CPUS, DCQCN, FRAME_POOL, GENERIC_XDP, INJECT, LOCK_MEMORY, MEMORY_BUDGET,
    QUEUES, Setting, TRAFFIC_CLASS, UDP_PORT, UDP_TRAINS, WORKERS,
};

use crate::error::remark;

pub struct DeviceOptions {
    pub config: Config,
    /// The size of the pool, if `--zero-copy` was given.
    pub zero_copy: Option<u64>,
    has_chosen_workers: bool,
}

impl DeviceOptions {
    /// Unless the user chose, each thread gets a worker, as far as the interface has queues for them.
    pub fn give_workers_to(&mut self, threads: usize, interface: Option<&str>) {
        let queues_of = |name| xroce::Device::inspect(name).map_or(0, |port| port.receive_queues as usize);
        let queues = interface.map_or(threads, queues_of);
        if !self.has_chosen_workers {
            self.config.workers =
                self.config.queues.as_ref().map_or(queues, Vec::len).clamp(1, threads) as u32;
        }
    }
}

/// A setting, and how its flag differs here.
type Flag = (Setting, fn(Arg) -> Arg);

const FLAGS: [Flag; 15] = [
    (BACKEND, |flag| flag),
    (QUEUES, |flag| flag),
    (UDP_PORT, |flag| flag),
    (UDP_TRAINS, |flag| flag),
    (BUSY_POLL, |flag| with_optional_value(flag, "on")),
    (WORKERS, |flag| flag),
    (CPUS, |flag| {
        let help = format!("{}; with --local, the client's and then the server's", CPUS.help());
        flag.long("worker-cpus").help(help).conflicts_with(WORKERS.variable)
    }),
    (MEMORY_BUDGET, |flag| flag),
    (FRAME_POOL, |flag| {
        let help = "Send and write from lent frames, out of a pool of this size, with no copy of the payload";
        with_optional_value(flag.long("zero-copy").help(help), "64M")
    }),
    (LOCK_MEMORY, |flag| flag),
    (COPY_MODE, |flag| flag),
    (GENERIC_XDP, |flag| flag),
    (TRAFFIC_CLASS, |flag| flag.short('T').visible_aliases(["tclass", "tos"])),
    (DCQCN, |flag| flag),
    (INJECT, |flag| flag),
];

/// It must follow `=`, or the server's name would be taken for it.
fn with_optional_value(flag: Arg, usual: &'static str) -> Arg {
    flag.num_args(0..=1).require_equals(true).default_missing_value(usual)
}

impl clap::Args for DeviceOptions {
    fn augment_args(command: Command) -> Command {
        command
            .next_help_heading("Device")
            .args(FLAGS.map(|(setting, adjust)| adjust(xroce_console::flag(&setting))))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for DeviceOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut config = Config::default();
        for (setting, _) in FLAGS {
            if let Some(text) = matches.get_one::<String>(setting.variable) {
                (setting.apply)(&mut config, text)
                    .map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, error))?;
            }
        }
        config.inject.iter().for_each(|faults| remark(format_args!("injecting {faults}")));
        let zero_copy = matches.contains_id(FRAME_POOL.variable).then_some(config.frame_pool_bytes);
        let has_chosen_workers = [WORKERS, CPUS].iter().any(|setting| matches.contains_id(setting.variable));
        Ok(Self { config, zero_copy, has_chosen_workers })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
