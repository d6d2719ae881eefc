//! The side channel on which two ends meet: perftest's TCP exchange, and what two xroce ends add to it.
//!
//! Nothing here knows the device. The channel is any byte stream: TCP between hosts, a socket pair
//! under `--local`.

mod channel;
mod items;
mod json_lines;
mod lobby;
mod note;
mod script;
pub mod tcp;

pub use channel::{Channel, Stream};
pub use items::{
    DONE, KeyRecord, Peer, Report, decode_mtu, decode_page_size, encode_mtu, threads_of, version,
};
pub use json_lines::JsonLines;
pub use lobby::{Client, Greeting, Lobby};
pub use note::{Hello, Note, Tally};
pub use script::{Act, script};
