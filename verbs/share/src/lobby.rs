//! Connections that have been accepted, and have yet to say who they are.

use std::collections::{HashMap, VecDeque};

use crate::diagnostics;
use crate::message::{IpcMessage, Objection};
use crate::socket::{Connection, Descriptor, Watched};

#[derive(Default)]
pub(crate) struct Lobby(VecDeque<Connection>);

/// A connection, with its first words and what came with them.
pub(crate) type Introduction = (Connection, IpcMessage, Vec<Descriptor>);

impl Lobby {
    /// Beyond this many, the user who has the most loses the one that has been silent longest.
    const ROOM: usize = 256;

    pub fn enter(&mut self, connection: Connection) {
        self.0.push_back(connection);
        if self.0.len() > Self::ROOM {
            let mut counts = HashMap::<_, usize>::new();
            self.0.iter().for_each(|connection| *counts.entry(connection.peer.user).or_default() += 1);
            let most = counts.values().max();
            let longest = self.0.iter().position(|connection| counts.get(&connection.peer.user) == most);
            self.0.remove(longest.unwrap_or(0));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn watch(&self, watched: &mut Watched) {
        self.0.iter().for_each(|connection| watched.connection(connection));
    }

    /// Takes out those that have spoken, with their first words. `has_turn` says whether one may be read, given those
    /// that have been taken. One of another version is told so, and dropped.
    pub fn take_introduced(
        &mut self,
        has_turn: impl Fn(&[Introduction], &Connection) -> bool,
    ) -> Vec<Introduction> {
        let mut introduced = Vec::new();
        for mut connection in std::mem::take(&mut self.0) {
            let words = if has_turn(&introduced, &connection) { connection.receive() } else { Ok(None) };
            match words {
                Ok(Some((message, descriptors))) => introduced.push((connection, message, descriptors)),
                Ok(None) => self.0.push_back(connection),
                Err(end) => {
                    if let Some(mismatch) = end.mismatch(connection.peer) {
                        connection.send(&IpcMessage::Refusal(Objection::Busy(mismatch.to_string())));
                        diagnostics::say(mismatch);
                    }
                }
            }
        }
        introduced
    }
}
