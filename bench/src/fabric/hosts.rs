//! Lists of hosts, as people write them and as MPI and batch systems do.

use std::path::Path;

use crate::error::{Error, Result, ensure};
use crate::text;

const MAX_HOSTS: usize = 256;
/// DNS has none longer.
const MAX_NAME_BYTES: usize = 255;

/// `LIST`, or `@FILE`. A host that is named again, as once for each of its slots, counts once.
pub fn read(argument: &str) -> Result<Vec<String>> {
    let hosts = match argument.trim().strip_prefix('@') {
        Some(path) => {
            parse(&text::read(Path::new(path))?).map_err(|error| Error::new(format!("in {path:?}, {error}")))
        }
        None => parse(argument),
    }?;
    let hint = match &hosts[..] {
        [only] if Path::new(only).is_file() => format!("for the file, write --hosts @{only}"),
        _ => format!("name 2 to {MAX_HOSTS}, separated by commas or on lines of their own"),
    };
    ensure!((2..=MAX_HOSTS).contains(&hosts.len()), "a fabric cannot have {} hosts; {hint}", hosts.len());
    Ok(hosts)
}

pub fn name(text: &str) -> std::result::Result<String, String> {
    match text.len() {
        ..=MAX_NAME_BYTES => xroce::parse::host(text).map_err(|error| error.to_string()),
        bytes => Err(format!("a word of {bytes} bytes is no host's name; give names or addresses")),
    }
}

fn parse(text: &str) -> Result<Vec<String>> {
    let mut hosts: Vec<String> = Vec::new();
    for line in text.split(['\n', '\r']) {
        let tight = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split('=')
            .map(str::trim)
            .collect::<Vec<_>>()
            .join("=");
        let words = tight
            .split(|c: char| c.is_whitespace() || ",;\u{feff}".contains(c))
            .map(|it| it.trim_matches(['"', '\'']));
        for word in words.filter(|word| !word.is_empty() && !word.contains('=')) {
            let host = name(word).map_err(Error::new)?;
            ensure!(
                !host.contains(['\0', '\u{fffd}']),
                "{host:?} is not readable text; save the file as UTF-8"
            );
            // One too many is enough to be refused.
            if hosts.len() <= MAX_HOSTS && !hosts.iter().any(|known| known.eq_ignore_ascii_case(&host)) {
                hosts.push(host);
            }
        }
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_may_be_written_in_any_usual_way() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let wide: Vec<u8> =
            "\u{feff}a\r\nb.lab\r\nfe80::1".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            &b"a\nb.lab\nfe80::1\n"[..],
            b"\xef\xbb\xbf# rack 1, \xe9t\xe9\r\n\r\na  # first\r\n\tb.lab \r\n[fe80::1]",
            b"a, b.lab,fe80::1,\n",
            b"\"a\";\"b.lab\"\rfe80::1",
            b"a slots=4 max_slots=8\nb.lab slots = 2\nfe80::1\tslots=1\n",
            b"a\na\nA\nb.lab\nb.lab\nfe80::1\n",
            &wide,
        ] {
            std::fs::write(&file, bytes).unwrap();
            let hosts = read(&format!("@{}", file.path().display()));
            assert_eq!(hosts.unwrap(), ["a", "b.lab", "fe80::1"], "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn what_cannot_be_a_fabric_is_refused_with_the_cause() {
        let many = (0..300).map(|number| format!("h{number},")).collect::<String>();
        for (argument, cause) in [
            ("a,a", "1 hosts"),
            ("a:4,b:4", "has a port"),
            ("a\0b,c", "UTF-8"),
            ("@/no/such/file", "cannot read"),
            ("/proc/version", "@/proc/version"),
            (&format!("a,{}", "b".repeat(70_000)), "no host's name"),
            (&many, "2 to 256"),
        ] {
            assert!(read(argument).unwrap_err().to_string().contains(cause), "{argument}");
        }
    }
}
