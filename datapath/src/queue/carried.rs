//! Completions that a purge took out of a queue's ring, oldest first.
//!
//! A purge only notes how many of its queue pair's entries are void. They are skipped when they come up,
//! or swept out once they are the majority, so resetting many queue pairs costs no more than their entries.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use super::completion::Completion;
use crate::wire::Qpn;

#[derive(Default)]
pub(super) struct Carried {
    entries: VecDeque<Completion>,
    counts: HashMap<Qpn, Count>,
    void: usize,
}

/// One queue pair's entries, of which the void ones are the oldest.
#[derive(Default)]
struct Count {
    all: usize,
    void: usize,
}

impl Carried {
    pub fn len(&self) -> usize {
        self.entries.len() - self.void
    }

    pub fn extend(&mut self, completions: impl Iterator<Item = Completion>) {
        for completion in completions {
            self.counts.entry(completion.queue_pair).or_default().all += 1;
            self.entries.push_back(completion);
        }
    }

    pub fn pop_front(&mut self) -> Option<Completion> {
        loop {
            let completion = self.entries.pop_front()?;
            let Entry::Occupied(mut entry) = self.counts.entry(completion.queue_pair) else {
                unreachable!("every entry is counted")
            };
            let count = entry.get_mut();
            let void = usize::from(count.void != 0);
            (count.all, count.void, self.void) = (count.all - 1, count.void - void, self.void - void);
            if count.all == 0 {
                entry.remove();
            }
            if void == 0 {
                return Some(completion);
            }
        }
    }

    pub fn purge(&mut self, queue_pair: Qpn) {
        let Some(count) = self.counts.get_mut(&queue_pair) else { return };
        self.void += count.all - std::mem::replace(&mut count.void, count.all);
        if self.void > self.len() {
            let mut unswept = std::mem::take(self);
            self.extend(std::iter::from_fn(|| unswept.pop_front()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::CompletionKind;

    #[test]
    fn matches_a_list_that_is_purged_at_once() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut carried, mut model) = (Carried::default(), VecDeque::new());
        for id in 0..5000 {
            let queue_pair = Qpn::new(random.u32(..6));
            match random.u8(..8) {
                0 => {
                    carried.purge(queue_pair);
                    model.retain(|&(_, owner)| owner != queue_pair);
                }
                1 | 2 => assert_eq!(carried.pop_front().map(|it| (it.id, it.queue_pair)), model.pop_front()),
                _ => {
                    carried
                        .extend([Completion::success(id, CompletionKind::Send, queue_pair, 0)].into_iter());
                    model.push_back((id, queue_pair));
                }
            }
            assert_eq!(carried.len(), model.len());
            assert!(carried.entries.len() < 100, "void entries pile up");
        }
    }
}
