//! The gate: how a thread waits until no worker is still copying on the strength of an old check.
//!
//! A worker holds a [`Pass`] from before it checks an access until it has finished. So whoever first
//! makes the check fail, and then [waits out](wait_out_copies) the passes, knows that the memory is
//! left alone. A pass costs two plain stores: the waiter pays for the fence, on every core at once.
//!
//! Waiting neither allocates nor takes a lock, since it may happen inside an allocator, or in a thread
//! that is running a worker.

use std::arch::asm;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, compiler_fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::fork;

/// A copy takes about a microsecond, so after this many looks its thread is not running.
const SPINS: u32 = 1000;
const NAP: Duration = Duration::from_micros(50);

/// Slots are reused and never freed, so that the list can be walked at any time.
static FIRST: OnceLock<Box<Slot>> = OnceLock::new();

#[derive(Debug)]
#[repr(align(128))]
struct Slot {
    /// The thread that holds the pass, or zero.
    holder: AtomicUsize,
    is_taken: AtomicBool,
    /// A forked child has its parent's slots, and none of the threads that would clear them.
    generation: u64,
    next: OnceLock<Box<Slot>>,
}

/// A number other than zero that no other running thread has.
#[inline]
#[allow(unsafe_code)]
fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: aarch64 has it in a register. By the x86-64 ABI, a thread's control block starts with its own address.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    pointer
}

fn slots() -> impl Iterator<Item = &'static Slot> {
    let (all, generation) = (std::iter::successors(FIRST.get(), |slot| slot.next.get()), fork::generation());
    all.map(Box::as_ref).filter(move |slot| slot.generation == generation)
}

/// One worker's way through the gate. It is not `Sync`, since it has one pass to give.
#[derive(Debug)]
pub(super) struct Gate(&'static Slot, PhantomData<std::cell::Cell<()>>);

impl Default for Gate {
    fn default() -> Self {
        let (_forks, generation) = (fork::postpone(), fork::generation());
        let fresh =
            || Box::new(Slot { holder: 0.into(), is_taken: false.into(), generation, next: OnceLock::new() });
        let mut slot = FIRST.get_or_init(fresh);
        while slot.generation != generation || slot.is_taken.swap(true, Ordering::Acquire) {
            slot = slot.next.get_or_init(fresh);
        }
        Self(slot, PhantomData)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.is_taken.store(false, Ordering::Release);
    }
}

impl Gate {
    /// The last pass must have been dropped.
    #[inline]
    pub fn enter(&self) -> Pass<'_> {
        let holder = &self.0.holder;
        debug_assert_eq!(holder.load(Ordering::Relaxed), 0);
        holder.store(thread_pointer(), Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        Pass(holder)
    }
}

/// Held from a check to the end of the access that it allowed.
#[derive(Debug)]
pub struct Pass<'a>(&'a AtomicUsize);

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

/// Returns once every access has ended whose check may have missed what the caller has stored.
pub fn wait_out_copies() {
    // Every kernel that xroce runs on has both. The first is slow only once.
    let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited)
        .and_then(|()| membarrier(MembarrierCommand::PrivateExpedited));
    wait_out_passes();
}

/// The same after a change under a lock that the check takes too, which needs no fence.
pub(super) fn wait_out_passes() {
    // The caller itself holds one only in a signal handler, which the copy cannot outrun.
    let nobody = [0, thread_pointer()];
    for slot in slots() {
        let mut looks = 0;
        while !nobody.contains(&slot.holder.load(Ordering::Acquire)) {
            if looks < SPINS {
                looks += 1;
                std::hint::spin_loop();
            } else {
                let _ = rustix::thread::nanosleep(&NAP.try_into().expect("it is short"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn waiting_ends_with_another_threads_pass_and_ignores_ones_own() {
        let (entered, has_entered) = channel();
        let has_left = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let gate = Gate::default();
                let _pass = gate.enter();
                entered.send(()).unwrap();
                std::thread::sleep(Duration::from_millis(20));
                has_left.store(true, Ordering::Relaxed);
            });
            has_entered.recv().unwrap();
            let gate = Gate::default();
            let _pass = gate.enter();
            wait_out_copies();
            assert!(has_left.load(Ordering::Relaxed));
        });
    }
}
