//! The requests of one work queue that are owed a completion: exactly one each, in order.

use std::collections::VecDeque;

use xroce::{Completion, CompletionKind, Status};

use crate::error::Result;

/// What a request's completion must say if it succeeds.
#[derive(Debug)]
pub struct Expected {
    pub kind: CompletionKind,
    /// The verbs define it only for what is received or fetched.
    pub bytes: Option<usize>,
    pub immediate: Option<u32>,
    pub signaled: bool,
}

impl Expected {
    fn is_met_by(&self, completion: &Completion) -> bool {
        self.signaled
            && (completion.kind, completion.immediate()) == (self.kind, self.immediate)
            && self.bytes.is_none_or(|bytes| bytes == completion.bytes as usize)
    }
}

pub struct Ledger {
    /// The id of the first of `pending`. The rest count up from it.
    oldest: u64,
    pending: VecDeque<Option<Expected>>,
    failed: bool,
}

impl Ledger {
    pub fn new(first_id: u64) -> Self {
        Self { oldest: first_id, pending: VecDeque::new(), failed: false }
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Returns the id to post it with. Nothing is `expected` of a UC or UD receive, which any message may take.
    pub fn enter(&mut self, expected: Option<Expected>) -> u64 {
        self.pending.push_back(expected);
        self.oldest + self.pending.len() as u64 - 1
    }

    pub fn settle(&mut self, completion: &Completion) -> Result {
        // A completion vouches for the unsignalled requests before it, but after a failure all complete.
        while self.oldest < completion.id
            && !self.failed
            && self.pending.front().is_some_and(|it| matches!(it, Some(Expected { signaled: false, .. })))
        {
            self.pending.pop_front();
            self.oldest += 1;
        }
        let Some(expected) = self.pending.pop_front().filter(|_| completion.id == self.oldest) else {
            let fault = if completion.id > self.oldest { "lost" } else { "doubled" };
            return Err(
                format!("a completion was {fault}: {} was next, not {completion:?}", self.oldest).into()
            );
        };
        self.oldest += 1;
        let right = match completion.status {
            Status::Flushed => true,
            _ if self.failed => false,
            Status::Success => expected.as_ref().is_none_or(|it| it.is_met_by(completion)),
            status => status == Status::RetryExceeded,
        };
        self.failed |= completion.status != Status::Success;
        if right {
            Ok(())
        } else {
            Err(format!("a wrong completion: {completion:?} for {expected:?}").into())
        }
    }
}
