//! The process's settings as flags. Each only sets the variable that the library reads, once it is checked.

use clap::{ArgMatches, Command};
use xroce::settings::{CPUS, OF_PROCESS, Overrides, QUIET, WORKERS};

/// A variable for each flag that was given.
pub struct Settings(Vec<(&'static str, String)>);

impl Settings {
    pub fn variables(&self) -> &Overrides {
        &self.0
    }

    pub fn is_quiet(&self) -> bool {
        self.0.iter().any(|(name, _)| *name == QUIET.variable)
    }
}

impl clap::Args for Settings {
    fn augment_args(command: Command) -> Command {
        command.args(OF_PROCESS.iter().filter(|setting| setting.flag.is_some()).map(|setting| {
            let flag =
                xroce_console::flag(setting).help(format!("{} [env: {}]", setting.help(), setting.variable));
            match setting.variable {
                name if name == CPUS.variable => flag.visible_alias("cores"),
                name if name == WORKERS.variable => flag.conflicts_with(CPUS.variable),
                name if name == QUIET.variable => flag.short('q'),
                _ => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |variable| matches.get_one::<String>(variable).cloned();
        let flags = OF_PROCESS.iter().filter(|setting| setting.flag.is_some());
        let values = flags.filter_map(|setting| Some((setting.variable, given(setting.variable)?)));
        // Either way to count the workers empties the other.
        let rivals = [(CPUS.variable, WORKERS.variable), (WORKERS.variable, CPUS.variable)];
        let emptied =
            rivals.into_iter().filter_map(|(one, other)| given(one).map(|_| (other, String::new())));
        Ok(Self(values.chain(emptied).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|settings| *self = settings)
    }
}
