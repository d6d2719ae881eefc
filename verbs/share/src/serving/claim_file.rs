//! One member's claims, in memory and in a file that outlives the server.
//!
//! The file is lines of JSON, all of one length: who the member is, and then a claim on each. A change
//! writes one line, so a server that is killed leaves at worst a claim too many, which its member withdraws.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::message::Claim;

/// It divides a page, so a line is written whole or not at all.
const LINE_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Holder {
    pub user: u32,
    /// The secret part of the names of this user's sockets.
    pub key: u64,
    /// Tells this process from the others that have had its block.
    pub tenant: u64,
}

pub(crate) struct ClaimFile {
    file: File,
    lines: Vec<Claim>,
    /// Each one's line, and the [tenant](Holder::tenant) of the block that it names, when it was granted.
    places: HashMap<Claim, (usize, Option<u64>)>,
}

impl ClaimFile {
    /// Replaces any that there is.
    pub fn create(path: &Path, holder: Holder) -> io::Result<Self> {
        let file = File::options().create(true).write(true).truncate(true).mode(0o600).open(path)?;
        write_line(&file, 0, &holder)?;
        Ok(Self { file, lines: Vec::new(), places: HashMap::new() })
    }

    /// `None` if there is none, or its first line makes no sense.
    pub fn open(path: &Path) -> io::Result<Option<(Holder, Self)>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let mut lines = bytes.chunks_exact(LINE_BYTES);
        let Some(holder) = lines.next().and_then(|line| serde_json::from_slice(line).ok()) else {
            return Ok(None);
        };
        let file = File::options().write(true).open(path)?;
        let mut claims = Self { file, lines: Vec::new(), places: HashMap::new() };
        // This closes up the places of any duplicates.
        for (claim, tenant) in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
            claims.insert(claim, tenant)?;
        }
        claims.trim().map(|()| Some((holder, claims)))
    }

    pub fn all(&self) -> &[Claim] {
        &self.lines
    }

    pub fn contains(&self, claim: &Claim) -> bool {
        self.places.contains_key(claim)
    }

    pub fn tenant_of(&self, claim: &Claim) -> Option<u64> {
        self.places.get(claim)?.1
    }

    pub fn insert(&mut self, claim: Claim, tenant: Option<u64>) -> io::Result<()> {
        if !self.contains(&claim) {
            write_line(&self.file, 1 + self.lines.len(), &(claim, tenant))?;
            self.places.insert(claim, (self.lines.len(), tenant));
            self.lines.push(claim);
        }
        Ok(())
    }

    /// The last line takes its place, so the file is no longer than its claims need. It goes from memory
    /// even if that fails.
    pub fn remove(&mut self, claim: &Claim) -> io::Result<()> {
        let Some((place, _)) = self.places.remove(claim) else { return Ok(()) };
        self.lines.swap_remove(place);
        if let Some(&moved) = self.lines.get(place) {
            let tenant = self.tenant_of(&moved);
            self.places.insert(moved, (place, tenant));
            write_line(&self.file, 1 + place, &(moved, tenant))?;
        }
        self.trim()
    }

    fn trim(&self) -> io::Result<()> {
        self.file.set_len(((1 + self.lines.len()) * LINE_BYTES) as u64)
    }
}

fn write_line(file: &File, number: usize, value: &impl Serialize) -> io::Result<()> {
    let mut line = [b' '; LINE_BYTES];
    line[LINE_BYTES - 1] = b'\n';
    serde_json::to_writer(&mut line[..LINE_BYTES - 1], value)?;
    file.write_all_at(&line, (number * LINE_BYTES) as u64)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_next_server_reads_what_the_last_one_had() {
        let path = std::env::temp_dir().join(format!("xroce-claims-{:x}", fastrand::u64(..)));
        let holder = Holder { user: u32::MAX, key: u64::MAX, tenant: u64::MAX };
        let (mut claims, mut expected) = (ClaimFile::create(&path, holder).unwrap(), HashSet::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..2000 {
            // The longest that a line can be.
            let claim = Claim::Target { host: [0xff; 16].into(), number: u32::MAX - random.u32(..40) };
            if expected.insert(claim) {
                claims.insert(claim, Some(u64::MAX)).unwrap();
            } else {
                expected.remove(&claim);
                claims.remove(&claim).unwrap();
            }
            if step % 100 == 0 {
                let found;
                (found, claims) = ClaimFile::open(&path).unwrap().unwrap();
                assert_eq!(
                    (found, HashSet::from_iter(claims.all().iter().copied())),
                    (holder, expected.clone())
                );
                assert!(expected.iter().all(|it| claims.tenant_of(it) == Some(u64::MAX)));
                assert_eq!(fs::metadata(&path).unwrap().len() as usize, (1 + expected.len()) * LINE_BYTES);
            }
        }
        fs::remove_file(path).unwrap();
    }
}
