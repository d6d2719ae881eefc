//! Has MPICH's launcher, Hydra, start its proxy on each other host through `xroce run`.
//!
//! Hydra gives every rank this host's `LD_PRELOAD` and `LD_LIBRARY_PATH`, which may name a directory that
//! another host has yet to make. `xroce run` makes it there, or refuses another user's.
//! Hydra has no setting for such a prefix, so it goes into the arguments of ssh, or whatever else is to start the proxy.

use std::ffi::{CStr, CString, c_char, c_int};

use xroce::settings::HYDRA_AGENT;

use crate::abi::list;

next! {
    fn execvp(file: *const c_char, arguments: *const *const c_char) -> c_int;
}

/// For any other command it allocates nothing, since the caller may be the child of a `vfork`.
#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: *const c_char, arguments: *const *const c_char) -> c_int {
    // SAFETY: the arguments are C strings in a list that ends in null, as is the list that replaces it.
    unsafe {
        let words = list::items(arguments.cast::<*mut c_char>());
        let word = |at: usize| CStr::from_ptr(words[at]).to_bytes();
        // It is the first word on this host, and follows `--` once it has the prefix.
        let proxy = (1..words.len().saturating_sub(1))
            .find(|&at| is_proxy(word(at)) && word(at + 1) == b"--control-port" && word(at - 1) != b"--");
        let Some((at, agent)) = proxy.and_then(|at| Some((at, std::env::var(HYDRA_AGENT).ok()?))) else {
            return next::execvp(file, arguments);
        };
        let prefix: Vec<_> = agent.split_whitespace().flat_map(CString::new).collect();
        let mut prefixed = std::slice::from_raw_parts(arguments, words.len() + 1).to_vec();
        prefixed.splice(at..at, prefix.iter().map(|word| word.as_ptr()));
        next::execvp(file, prefixed.as_ptr())
    }
}

/// For a remote shell it is in quotes.
fn is_proxy(word: &[u8]) -> bool {
    word.strip_suffix(b"\"").unwrap_or(word).ends_with(b"/hydra_pmi_proxy")
}
