//! The lab's own tests: other tests prove nothing if its loss loses nothing.

mod guest;
mod networks;
mod processes;
