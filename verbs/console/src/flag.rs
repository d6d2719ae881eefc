//! Settings as flags.

use clap::{Arg, ArgAction};
use xroce::settings::Setting;

/// The flag of a setting. Its id is the setting's variable, and its value the checked text that the variable would hold.
pub fn flag(setting: &Setting) -> Arg {
    let flag = Arg::new(setting.variable).long(setting.flag).help(setting.help());
    match setting.value_name {
        Some(name) => flag.value_name(name).value_parser(setting.checker()),
        None => flag.action(ArgAction::Set).num_args(0).default_missing_value("1"),
    }
}
