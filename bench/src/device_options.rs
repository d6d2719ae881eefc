//! The flags that set up the device. The benchmark reads no variable, so that a command line says it all.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};
use xroce::Config;
use xroce::settings::{
    BACKEND, BUSY_POLL, COPY_MODE, CPUS, FRAME_POOL, GENERIC_XDP, LOCK_MEMORY, MEMORY_BUDGET, QUEUES,
    Setting, TRAFFIC_CLASS, UDP_PORT, UDP_TRAINS, WORKERS,
};

pub struct DeviceOptions {
    pub config: Config,
    /// The size of the pool, if `--zero-copy` was given.
    pub zero_copy: Option<u64>,
}

/// A setting, and how its flag differs here.
type Flag = (Setting, fn(Arg) -> Arg);

const FLAGS: [Flag; 13] = [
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
    (TRAFFIC_CLASS, |flag| flag),
];

/// It must follow `=`, or the server's name would be taken for it.
fn with_optional_value(flag: Arg, usual: &'static str) -> Arg {
    flag.num_args(0..=1).require_equals(true).default_missing_value(usual)
}

impl clap::Args for DeviceOptions {
    fn augment_args(command: Command) -> Command {
        command.next_help_heading("Device").args(FLAGS.map(|(setting, adjust)| {
            let flag = Arg::new(setting.variable).long(setting.flag).help(setting.help());
            adjust(match setting.value_name {
                Some(name) => flag.value_name(name).value_parser(setting.checker()),
                None => flag.action(ArgAction::Set).num_args(0).default_missing_value("1"),
            })
        }))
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
        let zero_copy = matches.contains_id(FRAME_POOL.variable).then_some(config.frame_pool_bytes);
        Ok(Self { config, zero_copy })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
