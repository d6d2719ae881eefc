//! The side channel on which two ends meet: perftest's TCP exchange, and what two xroce ends add to it.
//!
//! Nothing here knows the device. The channel is any byte stream: TCP between hosts, a socket pair
//! under `--local`.

mod channel;
mod items;
mod lobby;
mod note;
mod script;
pub mod tcp;

pub use channel::Channel;
pub use items::{KeyRecord, Peer, Report, VERSION, decode_mtu, decode_page_size, encode_mtu};
pub use lobby::Lobby;
pub use note::Note;
pub use script::{Act, script};
