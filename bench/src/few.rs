//! A short list that is plain data, so that the terms of a round stay `Copy`.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

const ROOM: usize = 16;

/// One number or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<u64>", into = "Vec<u64>")]
pub struct Few {
    count: usize,
    values: [u64; ROOM],
}

impl Few {
    pub const fn one(value: u64) -> Self {
        let mut values = [0; ROOM];
        values[0] = value;
        Self { count: 1, values }
    }

    /// Reads values that are separated by commas.
    pub fn parse<E: ToString>(text: &str, each: impl Fn(&str) -> Result<u64, E>) -> Result<Self, String> {
        let parts = text.trim().trim_end_matches(',').split(',');
        parts.map(each).collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?.try_into()
    }
}

impl Deref for Few {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.values[..self.count]
    }
}

impl TryFrom<Vec<u64>> for Few {
    type Error = String;

    fn try_from(list: Vec<u64>) -> Result<Self, String> {
        let mut values = [0; ROOM];
        let used = values.get_mut(..list.len()).filter(|used| !used.is_empty());
        used.ok_or(format!("give 1 to {ROOM} values"))?.copy_from_slice(&list);
        Ok(Self { count: list.len(), values })
    }
}

impl From<Few> for Vec<u64> {
    fn from(few: Few) -> Self {
        few.to_vec()
    }
}
