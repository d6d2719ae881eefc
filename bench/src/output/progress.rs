//! A progress bar for rounds that last, drawn only on a terminal.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

use crate::workload::{Length, Workload};

/// A round that is over sooner never pays for drawing.
const FIRST_DRAWING: Duration = Duration::from_secs(1);
const REDRAWING: Duration = Duration::from_millis(250);

pub struct Progress {
    length: Length,
    queue_pairs: u64,
    start: Instant,
    /// `None` if there is nobody to draw for.
    next_drawing: Option<Instant>,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub fn new(workload: &Workload, wanted: bool) -> Self {
        let start = Instant::now();
        let next_drawing = (wanted && std::io::stderr().is_terminal()).then(|| start + FIRST_DRAWING);
        Self {
            length: workload.length,
            queue_pairs: workload.queue_pairs as u64,
            start,
            next_drawing,
            bar: None,
        }
    }

    pub fn update(&mut self, now: Instant, messages: Option<u64>) {
        let (Some(messages), true) = (messages, self.next_drawing.is_some_and(|next| now >= next)) else {
            return;
        };
        self.next_drawing = Some(now + REDRAWING);
        let (done, total) = match self.length {
            Length::Iterations(each) => (messages, each * self.queue_pairs),
            Length::Timed(time) => ((now - self.start).as_millis() as u64, time.as_millis() as u64),
            Length::Endless => return,
        };
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(" {wide_bar} {percent:>3}%  {msg}")
                .expect("the template is valid");
            ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
        });
        bar.set_position(done);
        bar.set_message(format!("{} messages", HumanCount(messages)));
    }
}
