//! Ends as state machines that never block, so that two can share a thread.
//!
//! An end is an `async fn`, which lets the compiler write the machine while the code reads in order.
//! There is no runtime and nothing ever wakes a task: its driver just calls [`Task::step`] again.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

pub struct Task<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + 'a>>,
    outcome: Option<T>,
}

impl<'a, T> Task<'a, T> {
    pub fn new(future: impl Future<Output = T> + 'a) -> Self {
        Self { future: Box::pin(future), outcome: None }
    }

    /// Runs up to the next [`pause`], and says whether the task has ended.
    pub fn step(&mut self) -> bool {
        if self.outcome.is_none()
            && let Poll::Ready(outcome) = self.future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            self.outcome = Some(outcome);
        }
        self.outcome.is_some()
    }

    pub fn finish(mut self) -> T {
        loop {
            if let Some(outcome) = self.outcome {
                return outcome;
            }
            self.step();
        }
    }
}

/// Ends the current step.
pub async fn pause() {
    let mut paused = false;
    poll_fn(|_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}
