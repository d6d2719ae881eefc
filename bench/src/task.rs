//! Ends as state machines that never block, so that two can share a thread.
//!
//! An end is an `async fn`, which lets the compiler write the machine while the code reads in order.
//! There is no runtime and nothing ever wakes a task: its driver just calls [`Task::step`] again. Each step
//! passes through every `async fn` that is under way, so few should lie above a timed loop.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

pub struct Task<'a, T>(Pin<Box<dyn Future<Output = T> + 'a>>);

impl<'a, T> Task<'a, T> {
    pub fn new(future: impl Future<Output = T> + 'a) -> Self {
        Self(Box::pin(future))
    }

    /// Runs up to the next [`pause`], or to the outcome. After that it must not be called again.
    pub fn step(&mut self) -> Option<T> {
        match self.0.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        }
    }
}

/// Steps the tasks in turn until all have ended, and gives `note` each outcome as it comes.
pub fn run_all<T>(mut tasks: Vec<Task<'_, T>>, mut note: impl FnMut(T)) {
    while !tasks.is_empty() {
        if let Some((index, outcome)) =
            tasks.iter_mut().enumerate().find_map(|(index, task)| Some((index, task.step()?)))
        {
            tasks.remove(index);
            note(outcome);
        }
    }
}

/// Steps a lone task to its end.
pub fn run<T>(future: impl Future<Output = T>) -> T {
    let mut task = Task::new(future);
    loop {
        if let Some(outcome) = task.step() {
            return outcome;
        }
    }
}

/// Ends the current step.
pub async fn pause() {
    let mut paused = false;
    poll_fn(|_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}
