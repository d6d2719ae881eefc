//! Making and reading back the bytes that tests send, on the simulated network and on real ones.

use super::MemoryRegion;

/// Bytes that differ from place to place and from seed to seed.
pub fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    let mut pattern = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut pattern);
    pattern
}

pub fn contents(region: &MemoryRegion) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes);
    bytes
}

/// Makes the ICRC of an untagged IPv4 frame right again, without the code under test.
#[cfg(not(fuzzing))]
pub fn mend(frame: &mut [u8]) {
    let (covered, icrc) = frame[14..].split_last_chunk_mut().unwrap();
    let mut masked = [&[0xff; 8][..], covered].concat();
    [1, 8, 10, 11, 26, 27, 32].into_iter().for_each(|at| masked[8 + at] = 0xff);
    *icrc = crc32fast::hash(&masked).to_le_bytes();
}
