//! `--token-file`: a secret that a client proves it knows, and never sends.

use std::path::Path;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::error::{Error, Result, ensure};
use crate::text;

/// New for each connection, so that a proof is of no use again.
pub type Challenge = [u8; 16];
pub type Proof = [u8; 32];

/// What a proof is for. One that was given for a test orders nothing.
#[derive(Clone, Copy)]
pub enum Purpose {
    Test,
    Order,
}

#[derive(Clone)]
pub struct Secret(Hmac<Sha256>);

pub fn challenge() -> Result<Challenge> {
    let mut bytes = Challenge::default();
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

impl Secret {
    /// White space around it does not count, so the file may come from any editor.
    pub fn read(path: &Path) -> Result<Self> {
        const REMEDY: &str =
            "make one with `head -c 24 /dev/urandom | base64 >FILE`, and copy it to every host";
        let text = text::read(path).map_err(|error| Error::new(format!("{error}; {REMEDY}")))?;
        ensure!(!text.trim().is_empty(), "the token file {path:?} is empty; {REMEDY}");
        Ok(Self(Hmac::new_from_slice(text.trim().as_bytes())?))
    }

    pub fn prove(&self, purpose: Purpose, challenge: &Challenge) -> Proof {
        self.over(purpose, challenge).finalize().into_bytes().into()
    }

    pub fn accepts(&self, purpose: Purpose, challenge: &Challenge, proof: &Proof) -> bool {
        self.over(purpose, challenge).verify_slice(proof).is_ok()
    }

    fn over(&self, purpose: Purpose, challenge: &Challenge) -> Hmac<Sha256> {
        self.0.clone().chain_update([purpose as u8]).chain_update(challenge)
    }
}
