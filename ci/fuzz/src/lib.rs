//! What the fuzz targets share: reading an input as choices, seeding, and counting how deep runs get.

pub mod reference;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::sync::Mutex;

static REACHED: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// The fuzzer's bytes. Past their end come zeros, so every input means something.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Up to `count` bytes.
    pub fn bytes(&mut self, count: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(count.min(self.0.len()));
        taken
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let (taken, mut array) = (self.bytes(N), [0; N]);
        array[..taken.len()].copy_from_slice(taken);
        array
    }

    pub fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_le_bytes(self.array())
    }

    pub fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.array())
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 != 0
    }

    /// True for one byte in eight. It is for what cuts a run short, so that random steps mostly get far.
    pub fn rarely(&mut self) -> bool {
        self.byte() % 8 == 7
    }

    /// A small distance, which is mostly none or one.
    pub fn nudge(&mut self) -> i32 {
        match self.byte() {
            byte @ ..224 => [0, 1, -1, 0, 0, 0, 0, 0][usize::from(byte % 8)],
            byte => i32::from(byte) - 240,
        }
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// Counts from the end, so that zero means the latest whatever came before.
    pub fn recent<'c, T>(&mut self, history: &'c [T]) -> Option<&'c T> {
        history.iter().rev().nth(usize::from(self.byte()).checked_rem(history.len())?)
    }

    /// Cuts the input into steps of one size, so that changing one leaves the meaning of the others.
    pub fn steps(self, step_bytes: usize, most: usize) -> impl Iterator<Item = Input<'a>> {
        self.0.chunks(step_bytes).take(most).map(Input)
    }
}

/// The input that [`Input::steps`] cuts into these.
pub fn script(step_bytes: usize, steps: &[&[u8]]) -> Vec<u8> {
    steps.iter().flat_map(|step| [step, &vec![0; step_bytes - step.len()][..]].concat()).collect()
}

/// Declares what a step can be, with `ALL` in the order of the discriminants for [`Input::pick`].
#[macro_export]
macro_rules! steps {
    ($($(#[$doc:meta])* $name:ident),+ $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        enum Step { $($(#[$doc])* $name),+ }

        impl Step {
            const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

/// Makes a program the fuzzer of `run`, which takes an [`Input`], with a corpus that starts from `seeds()`.
#[macro_export]
macro_rules! target {
    ($run:ident, $seeds:ident) => {
        #[cfg(feature = "link")]
        libfuzzer_sys::fuzz_target!(init: $crate::start($seeds()), |bytes: &[u8]| $run($crate::Input(bytes)));
        #[cfg(not(feature = "link"))]
        const _: (fn($crate::Input), fn() -> Vec<Vec<u8>>) = ($run, $seeds);
    };
}

/// Counts a milestone. Edges say how much code ran; these say whether it was the code that matters.
pub fn reached(milestone: impl Display) {
    *REACHED.lock().unwrap().entry(milestone.to_string()).or_default() += 1;
}

/// Adds `seeds` to the corpus, and has the milestones printed when the run ends.
#[allow(unsafe_code)]
pub fn start(seeds: impl IntoIterator<Item = Vec<u8>>) {
    extern "C" fn report() {
        for (milestone, count) in REACHED.try_lock().iter().flat_map(|reached| reached.iter()) {
            eprintln!("reached {count:>12}  {milestone}");
        }
    }
    // SAFETY: the function lives as long as the process.
    unsafe { libc::atexit(report) };
    let Some(corpus) = std::env::var_os("FUZZ_CORPUS") else { return };
    for (index, seed) in seeds.into_iter().enumerate() {
        std::fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).expect("a writable corpus");
    }
}
