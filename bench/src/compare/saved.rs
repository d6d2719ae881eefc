//! A saved result, of whichever kind and version, as named figures and facts.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::documents;
use super::figure::Figure;
use crate::error::{Error, Result, ensure};

/// Room for a long run with `--interval`, and an end to a device that has none.
const MOST_BYTES: u64 = 1 << 30;
const REMEDY: &str = "give what a test or `fabric` printed with --json, or a report.json";

pub struct Saved {
    pub origin: Origin,
    /// Results are comparable only if this is the same.
    pub test: String,
    /// Names and values of what may explain a change.
    pub setup: Vec<(String, String)>,
    pub figures: Vec<Figure>,
}

#[derive(Serialize)]
pub struct Origin {
    pub file: String,
    pub date: Option<String>,
    pub complete: bool,
}

impl Saved {
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { &path.join("report.json") } else { path };
        let file = path.display().to_string();
        let unreadable = |error: Error| Error::new(format!("cannot read {file}: {error}; {REMEDY}"));
        let document = document(path).map_err(unreadable)?;
        let (test, figures) = documents::figures(&document).map_err(unreadable)?;
        let (date, complete) = (document["date"].as_str().map(Into::into), document["complete"] != false);
        Ok(Self { origin: Origin { file, date, complete }, test, setup: setup(&document), figures })
    }
}

/// The file's one document. The lines that `--interval` prints before it are passed over.
fn document(path: &Path) -> Result<Value> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MOST_BYTES).read_to_end(&mut bytes)?;
    ensure!((bytes.len() as u64) < MOST_BYTES, "it is larger than 1 GiB");
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut found = None;
    for value in serde_json::Deserializer::from_str(&text).into_iter() {
        let value = value.map_err(|error| Error::new(format!("it is not JSON ({error})")))?;
        if documents::is_result(&value) {
            ensure!(found.replace(value).is_none(), "it holds more than one result");
        }
    }
    found.ok_or_else(|| Error::new("it holds no result"))
}

const RUN_FACTS: [(&str, &str); 19] = [
    ("version", "version"),
    ("debug_build", "debug build"),
    ("processor", "processor"),
    ("cores", "cores"),
    ("kernel", "kernel"),
    ("interface", "interface"),
    ("link", "link"),
    ("backend", "backend"),
    ("xdp_mode", "XDP mode"),
    ("zero_copy", "zero-copy"),
    ("mtu", "MTU"),
    ("queues", "queues"),
    ("cpus", "CPUs"),
    ("workers", "workers"),
    ("worker_cpus", "worker CPUs"),
    ("threads", "threads"),
    ("rdma_cm", "rdma_cm"),
    ("rounds", "rounds"),
    ("seconds", "seconds"),
];

const HOST_FACTS: [(&str, &str); 6] = [
    ("name", "name"),
    ("interface", "interface"),
    ("nic", "NIC"),
    ("driver", "driver"),
    ("speed_mbps", "speed in Mb/s"),
    ("kernel", "kernel"),
];

fn setup(document: &Value) -> Vec<(String, String)> {
    let ends = ["host", "peer"].map(|end| (end, &document[end]));
    let fabric = document["hosts"].as_array().into_iter().flatten();
    let hosts = fabric.filter_map(|host| Some((host["name"].as_str()?, &host["facts"]))).chain(ends);
    let mut setup: Vec<_> = facts(document, &RUN_FACTS).map(|(name, value)| (name.into(), value)).collect();
    for (owner, host) in hosts {
        setup.extend(facts(host, &HOST_FACTS).map(|(name, value)| (format!("{owner}: {name}"), value)));
    }
    setup
}

/// `fields` pairs each key with its name for a reader.
fn facts<'a>(object: &'a Value, fields: &'a [(&str, &str)]) -> impl Iterator<Item = (&'a str, String)> {
    fields.iter().filter_map(|&(key, name)| {
        let value = match object.get(key)? {
            Value::Null => "none".into(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        Some((name, value))
    })
}
