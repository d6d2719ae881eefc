//! Variables that the user may have set already, and that a run adds to.

use std::ffi::{OsStr, OsString};

/// The list in `variable`, with `first` at its head. An empty item would mean the working directory.
pub fn prepend(variable: &'static str, first: impl AsRef<OsStr>) -> (&'static str, OsString) {
    let rest = std::env::var_os(variable).filter(|rest| !rest.is_empty());
    let items: Vec<&OsStr> = [first.as_ref()].into_iter().chain(rest.as_deref()).collect();
    (variable, items.join(OsStr::new(":")))
}

/// The user's own come later, and so win.
pub fn valgrind_options() -> OsString {
    ["--fair-sched=try".into(), std::env::var_os("VALGRIND_OPTS").unwrap_or_default()].join(OsStr::new(" "))
}
