//! A server's log of who joins, leaves and is refused.
//!
//! A thread of its own writes it, so a reader of standard error that falls behind holds up no member. That thread also
//! hears those whom the kernel keeps from the server's socket, who knock on another.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};

use xroce_datapath::thread::{self, Waker};

use crate::credentials::{Credentials, user_name};
use crate::diagnostics::Limiter;
use crate::local::Local;
use crate::socket::{Listener, Watched};

/// Enough for as many members as there can be to come and go at once. Beyond that a line a second gets through.
const MEMBER_LINES: u64 = 512;
/// Anyone can be refused, so those lines have an allowance of their own.
const REFUSAL_LINES: u64 = 20;
const QUEUED_ENTRIES: usize = 1024;

pub(crate) struct Log {
    entries: SyncSender<(Visitor, Event)>,
    /// After `entries`, so that the thread wakes to find that closed.
    bell: Bell,
}

/// A process, with the name that it had when it came.
#[derive(Clone)]
pub(crate) struct Visitor {
    credentials: Credentials,
    command: Option<String>,
}

pub(crate) enum Event {
    Joined,
    Left { said_goodbye: bool },
    Refused(String),
}

struct Bell(Arc<Waker>);

struct Writer {
    interface: String,
    group: String,
    members: Limiter,
    refusals: Limiter,
}

impl Log {
    pub fn start(local: &Local, knocks: Listener) -> io::Result<Self> {
        let writer = Writer {
            interface: local.name().to_string(),
            group: local.serving.iter().map(ToString::to_string).collect(),
            members: Limiter::new(MEMBER_LINES),
            refusals: Limiter::new(REFUSAL_LINES),
        };
        let ((entries, queue), waker) = (sync_channel(QUEUED_ENTRIES), Arc::new(Waker::new()?));
        let bell = Bell(Arc::clone(&waker));
        thread::spawn("xroce-log".into(), move || writer.run(&queue, &knocks, &waker))?;
        Ok(Self { entries, bell })
    }

    /// Never waits: an entry that finds the queue full is lost.
    pub fn note(&self, visitor: Visitor, event: Event) {
        let _ = self.entries.try_send((visitor, event));
        self.bell.0.wake();
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        self.0.wake();
    }
}

impl Visitor {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, command: credentials.command() }
    }

    /// Such as `rping[4242] of user 1000 (ada)`.
    fn describe(&self) -> String {
        let Self { credentials, command } = self;
        let who = command.as_ref().map_or(credentials.to_string(), |command| {
            format!("{}[{}] of {}", command.escape_debug(), credentials.process, credentials.owner())
        });
        match credentials.user.and_then(user_name) {
            Some(name) => format!("{who} ({})", name.escape_debug()),
            None => who,
        }
    }
}

impl Writer {
    fn run(&self, queue: &Receiver<(Visitor, Event)>, knocks: &Listener, waker: &Waker) {
        loop {
            match queue.try_recv() {
                Ok((visitor, event)) => self.write(|| visitor, &event),
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) => {
                    let mut watched = Watched::default();
                    watched.listener(knocks);
                    // Nothing is read from them: the kernel says who they are.
                    for outsider in knocks.accept(&watched.sleep(waker, None)) {
                        let event = Event::Refused(format!("the user is not in group {}", self.group));
                        self.write(|| Visitor::new(outsider.peer), &event);
                    }
                }
            }
        }
    }

    /// Names are looked up only for a line that gets through.
    fn write(&self, visitor: impl FnOnce() -> Visitor, event: &Event) {
        let interface = &self.interface;
        let (limiter, what) = match event {
            Event::Joined => (&self.members, format!("joined {interface}")),
            Event::Left { said_goodbye: true } => (&self.members, format!("left {interface}")),
            Event::Left { said_goodbye: false } => {
                (&self.members, format!("left {interface} without closing its device"))
            }
            Event::Refused(reason) => (&self.refusals, format!("was refused on {interface}: {reason}")),
        };
        limiter.say(|| format!("{} {what}", visitor().describe()));
    }
}
