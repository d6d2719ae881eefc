use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::*;
use crate::memory::grant::{read_in_parts, write_in_parts};

const ORDERS: [Order; 2] = [Order::Ascending, Order::EndLast];

#[test]
fn copies_move_exactly_their_bytes_at_every_alignment_length_and_seam() {
    Level::at_each(copy_everything);
}

fn copy_everything() {
    let mut random = fastrand::Rng::with_seed(1);
    let pattern: Vec<u8> = std::iter::repeat_with(|| random.u8(1..)).take(9000).collect();
    for (start, bytes) in (0..32).flat_map(|start| {
        (0..600)
            .chain(2040..2180)
            .chain((624..1100).step_by(16))
            .chain([4096, 8191, 8192, 8335])
            .map(move |bytes| (start, bytes))
    }) {
        let (source, seam) = (&pattern[start..][..bytes], random.usize(..=bytes));
        let mut expected = vec![0; bytes + 48];
        expected[start..][..bytes].copy_from_slice(source);
        for order in ORDERS {
            let (mut user, (head, tail)) = (vec![0; expected.len()], source.split_at(seam));
            // SAFETY: the vector has room.
            unsafe { write_in_parts(head, tail, user[start..].as_mut_ptr(), order) }.unwrap();
            assert_eq!(user, expected, "{bytes} bytes to offset {start}");
        }

        let mut frame = vec![0; expected.len()];
        // SAFETY: the source is as long.
        unsafe { load_to_send(source.as_ptr(), &mut frame[start..][..bytes]) }.unwrap();
        assert_eq!(frame, expected, "{bytes} bytes to send from offset {start}");
        for (seam, is_summed) in [(seam, false), (seam, true), (bytes, true)] {
            let (mut frame, mut icrc) = (vec![0; expected.len()], Icrc(!0));
            let (head, tail) = frame[start..][..bytes].split_at_mut(seam);
            // SAFETY: the source is as long as both parts.
            unsafe { read_in_parts(source.as_ptr(), head, tail, is_summed.then_some(&mut icrc)) }.unwrap();
            assert_eq!(frame, expected, "{bytes} bytes from offset {start}");
            let sum = crc32fast::hash(if is_summed { source } else { &[] });
            assert_eq!(icrc.to_bytes(), sum.to_le_bytes(), "{bytes} bytes from offset {start}");
        }
    }
}

#[test]
fn atomics_return_what_they_found() {
    let mut word = 5;
    // SAFETY: the word is aligned and writable.
    let found = unsafe {
        [
            fetch_add(&raw mut word, u64::MAX),
            compare_swap(&raw mut word, 5, 8),
            compare_swap(&raw mut word, 4, 9),
        ]
    };
    assert_eq!((found, word), ([Ok(5), Ok(4), Ok(4)], 9));
}

const WORDS: usize = 320;
const ROUNDS: usize = 40_000;

/// Has another thread run `other` again and again while this one runs `rounds` on the same words.
fn race(other: impl Fn(&[AtomicU64]) + Sync, rounds: impl FnOnce(*mut u8)) {
    let (words, is_over) = ([const { AtomicU64::new(0) }; WORDS], AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                other(&words);
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            rounds(words.as_ptr().cast_mut().cast())
        }));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_load_tears_no_word_that_is_changing_and_sums_what_it_copied() {
    let flip = |words: &[AtomicU64]| {
        words.iter().for_each(|word| word.store(!word.load(Ordering::Relaxed), Ordering::Relaxed))
    };
    let load = |user: *mut u8| {
        let (mut random, mut frame) = (fastrand::Rng::with_seed(2), [0; 8 * WORDS]);
        for round in 0..ROUNDS {
            let (start, mut icrc, is_summed) = (random.usize(..64), Icrc(!0), round % 2 == 0);
            let (head, tail) = frame[start..].split_at_mut(random.usize(..1024));
            // SAFETY: the words are as long as the frame.
            unsafe { read_in_parts(user.add(start), head, tail, is_summed.then_some(&mut icrc)) }.unwrap();
            assert!(frame[64..].chunks(8).all(|word| word == [0; 8] || word == [0xff; 8]), "round {round}");
            assert!(!is_summed || icrc.to_bytes() == crc32fast::hash(&frame[start..]).to_le_bytes());
        }
    };
    Level::at_each(|| race(flip, load));
}

#[test]
fn stores_become_visible_whole_and_in_ascending_order() {
    /// Both halves hold the round, so a torn word shows.
    fn word_of(round: usize) -> u64 {
        round as u64 * 0x1_0000_0001
    }
    let watch = |words: &[AtomicU64]| {
        let mut later = 0;
        for word in words[8..].iter().rev().map(|word| word.load(Ordering::Acquire)) {
            assert_eq!(word, word_of(word as u32 as usize), "a word is torn");
            assert!(word >= later, "a word was overtaken");
            later = word;
        }
    };
    race(watch, |user| {
        let mut random = fastrand::Rng::with_seed(3);
        for round in 1..ROUNDS {
            let (frame, start) = ([word_of(round).to_ne_bytes(); WORDS], random.usize(..64));
            let (head, tail) = frame.as_flattened()[start..].split_at(random.usize(..1024));
            // SAFETY: the words are as long as the frame.
            unsafe { write_in_parts(head, tail, user.add(start), Order::Ascending) }.unwrap();
        }
    });
}

#[test]
fn every_routine_survives_a_fault() {
    extern "C" fn handle(signal: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
        // SAFETY: the kernel passes the context. Any other fault happens again, and ends the process.
        unsafe {
            if !recover(&mut *context) {
                libc::signal(signal, libc::SIG_DFL);
            }
        }
    }
    let page = rustix::param::page_size();
    // SAFETY: the routines reach only into a new mapping, whose second page is closed.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = ((handle as *const ()).addr(), libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut()), 0);
        let (usual, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let closed = libc::mmap(std::ptr::null_mut(), 2 * page, usual, private, -1, 0).cast::<u8>().add(page);
        assert_eq!(libc::mprotect(closed.cast(), page, libc::PROT_NONE), 0);

        for (open, bytes) in [(0, 1), (0, 8), (3, 8), (512, 513), (512, 1024), (2001, 3000), (4096, 8192)] {
            let (user, frame) = (closed.sub(open), &mut vec![0; 8192][..bytes]);
            assert_eq!([load(user, frame), load_to_send(user, frame)], [Err(Fault); 2]);
            Level::at_each(|| assert_eq!(load_summing(user, frame, &mut Icrc(0)), Err(Fault)));
            assert_eq!(ORDERS.map(|order| store(frame, user, order)), [Err(Fault); 2]);
        }
        assert_eq!([fetch_add(closed.cast(), 1), compare_swap(closed.cast(), 0, 1)], [Err(Fault); 2]);
    }
}
