//! A buffered byte stream that never blocks, and whose input is bounded.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::Note;
use crate::error::{Error, Result, ensure};

/// Reading pauses while this much input waits.
const INBOX_BYTES: usize = 1 << 16;
/// A peer that leaves this much unread is not keeping to the exchange.
const MAX_OUTBOX_BYTES: usize = 1 << 20;
const MAX_NOTE_BYTES: usize = 4096;
/// Opens a failing end's last line. It may interrupt the exchange anywhere.
const FAREWELL: &[u8] = b"\xff\xfexroce-bench failed: ";

pub trait Stream: Read + Write + AsFd + Send {}
impl<T: Read + Write + AsFd + Send> Stream for T {}

pub struct Channel {
    stream: Box<dyn Stream>,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    taken_items: u64,
    closed_at: Option<Instant>,
}

impl Channel {
    pub fn new(stream: impl Stream + 'static) -> Result<Self> {
        rustix::io::ioctl_fionbio(&stream, true)?;
        Ok(Self {
            stream: Box::new(stream),
            inbox: Vec::new(),
            outbox: Vec::new(),
            taken_items: 0,
            closed_at: None,
        })
    }

    /// Sends `item` in one piece where the stream has room, since perftest reads each with one call.
    pub fn send(&mut self, item: &[u8]) {
        self.outbox.extend_from_slice(item);
        self.flush();
    }

    pub fn send_note(&mut self, note: &Note) {
        let mut line = serde_json::to_vec(note).expect("a note has a JSON form");
        line.push(b'\n');
        self.send(&line);
    }

    /// Tells an xroce peer why this end is leaving.
    pub fn say_farewell(&mut self, error: &Error) {
        self.send(&[FAREWELL, error.to_string().as_bytes(), b"\n"].concat());
    }

    fn flush(&mut self) {
        // A broken stream shows when it is next read.
        while !self.outbox.is_empty()
            && let Ok(written @ 1..) = self.stream.write(&self.outbox)
        {
            self.outbox.drain(..written);
        }
    }

    /// Moves what it can in both directions. Fails if the peer has said that it failed.
    pub fn pump(&mut self) -> Result<()> {
        self.flush();
        ensure!(
            self.outbox.len() <= MAX_OUTBOX_BYTES,
            "the peer does not read what it is sent; check that it still runs"
        );
        let mut buffer = [0; 1024];
        let had_bytes = self.inbox.len();
        while self.closed_at.is_none() && self.inbox.len() < INBOX_BYTES {
            match self.stream.read(&mut buffer) {
                Ok(length @ 1..) => self.inbox.extend_from_slice(&buffer[..length]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
                Ok(0) | Err(_) => self.closed_at = Some(Instant::now()),
            }
        }
        if self.inbox.len() != had_bytes
            && let Some(at) = self.inbox.windows(FAREWELL.len()).position(|window| window == FAREWELL)
        {
            let rest = &self.inbox[at + FAREWELL.len()..];
            let reason = String::from_utf8_lossy(&rest[..rest.len().min(MAX_NOTE_BYTES)]);
            return Err(Error::secondhand(format!("the peer failed: {}", reason.trim_end())));
        }
        Ok(())
    }

    /// The next `N` bytes, once all have arrived.
    pub fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let item = *self.inbox.first_chunk()?;
        self.inbox.drain(..N);
        self.taken_items += 1;
        Some(item)
    }

    pub fn take_note(&mut self) -> Result<Option<Note>> {
        let Some(end) = self.inbox.iter().position(|&byte| byte == b'\n') else {
            ensure!(self.inbox.len() <= MAX_NOTE_BYTES, "{}", Note::UNEXPECTED);
            return Ok(None);
        };
        let note = serde_json::from_slice(&self.inbox[..end]).map_err(|_| Error::new(Note::UNEXPECTED))?;
        self.inbox.drain(..=end);
        self.taken_items += 1;
        Ok(Some(note))
    }

    pub fn has_input(&self) -> bool {
        !self.inbox.is_empty()
    }

    pub fn taken_items(&self) -> u64 {
        self.taken_items
    }

    /// How long ago the peer closed its side, if it has.
    pub fn closed_for(&self) -> Option<Duration> {
        self.closed_at.map(|at| at.elapsed())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn pair() -> (Channel, Channel) {
        let (near, far) = UnixStream::pair().unwrap();
        (Channel::new(near).unwrap(), Channel::new(far).unwrap())
    }

    #[test]
    fn an_item_may_arrive_in_pieces() {
        let (mut near, mut far) = pair();
        for (piece, expected) in [(&b"ab"[..], None), (b"cde", Some(*b"abcd"))] {
            far.send(piece);
            near.pump().unwrap();
            assert_eq!(near.take(), expected);
        }
    }

    #[test]
    fn a_peers_last_words_stay_one_line_of_text() {
        let (mut near, mut far) = pair();
        far.send(&[b"abc", FAREWELL, b"one\n\x1b[2Jtwo\n"].concat());
        assert_eq!(near.pump().unwrap_err().to_string(), r"the peer failed: one\n\u{1b}[2Jtwo");
    }

    #[test]
    fn a_peer_that_reads_nothing_is_given_up() {
        let (mut near, _far) = pair();
        near.send(&vec![0; 4 * MAX_OUTBOX_BYTES]);
        assert!(near.pump().is_err());
    }

    #[test]
    fn an_endless_note_is_refused() {
        let (mut near, mut far) = pair();
        far.send(&[b' '; MAX_NOTE_BYTES + 1]);
        near.pump().unwrap();
        assert!(near.take_note().is_err());
    }
}
