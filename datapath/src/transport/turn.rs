//! What comes of giving a queue pair a turn to transmit.

/// Why a queue pair stopped transmitting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    /// It has nothing to send until a request, a packet, its deadline or what it [waits for](Wait) comes.
    None,
    /// It should be asked again in the next step: its link is full.
    Soon,
    /// It used up its turn.
    More,
}

/// What a queue pair's next request waits for, of the things that it shares with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// It waits for neither its link nor the window.
    Nothing,
    /// Room on its link.
    Link,
    /// Its turn at the path's window.
    Window,
    /// The same, for a resend that should go ahead of the others.
    WindowUrgently,
}

/// What came of asking a role for its next packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Turn {
    pub sent: u32,
    /// Why it should not be asked again.
    pub then: Option<Backlog>,
}

/// How far a run got on its link.
#[derive(Clone, Copy)]
pub(super) struct RunOutcome {
    pub sent: u32,
    /// Whether the next packet's memory was refused. If not, a run that ends early has filled the link.
    pub was_refused: bool,
}

impl Turn {
    pub const fn sent(sent: u32) -> Self {
        Self { sent, then: None }
    }

    /// For a run of `packets`. `None` if the very first was refused, which leaves it to the general path to tell why.
    #[inline]
    pub fn of_run(packets: u32, RunOutcome { sent, was_refused }: RunOutcome) -> Option<Self> {
        let then = (sent < packets && !was_refused).then_some(Backlog::Soon);
        (sent != 0 || !was_refused).then_some(Self { sent, then })
    }

    pub const fn waiting(backlog: Backlog) -> Self {
        Self { sent: 0, then: Some(backlog) }
    }
}
