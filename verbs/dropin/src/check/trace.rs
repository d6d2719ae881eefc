//! The place in the program from which a call came. It is quick to take, and is named only if it is shown.

use std::ffi::c_void;
use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

use crate::loader::Object;

/// This library's own are among them.
const MAX_FRAMES: usize = 32;

/// Return addresses, from the innermost.
#[derive(Clone)]
pub(super) struct Trace(Arc<[usize]>);

impl Trace {
    pub fn here() -> Self {
        let mut addresses = Vec::with_capacity(MAX_FRAMES);
        backtrace::trace(|frame| {
            addresses.push(frame.ip().addr());
            addresses.len() < MAX_FRAMES
        });
        Self(addresses.into())
    }
}

/// A line for each of the program's frames, up to `main`.
impl Display for Trace {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let own = Object::this_library();
        for &address in self.0.iter().filter(|&&address| address != 0 && Object::at(address) != own) {
            let in_object = || match Object::at(address) {
                Some(object) => format!("{}+{:#x}", object.path.display(), address - object.start),
                None => format!("{address:#x}"),
            };
            // Several, if functions were inlined.
            let mut frames = Vec::new();
            backtrace::resolve(std::ptr::without_provenance_mut::<c_void>(address), |symbol| {
                let line = symbol.filename().zip(symbol.lineno());
                let place = line.map_or_else(in_object, |(file, line)| format!("{}:{line}", file.display()));
                frames.extend(symbol.name().map(|name| (format!("{name:#}"), place)));
            });
            if frames.is_empty() {
                frames.push(("?".into(), in_object()));
            }
            for (name, place) in frames {
                writeln!(f, "    in {name} at {place}")?;
                if name == "main" {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
