//! What a check concludes.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// It works, but not as well as it could, or it could not be checked.
    Warning,
    Failure,
}

/// The outcome of one check. Names in its text are already escaped.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(detail: impl Into<String>) -> Self {
        Self { verdict: Verdict::Ok, detail: detail.into(), remedy: None }
    }

    pub fn warning(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    pub fn failure(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failure, ..Self::warning(detail, remedy) }
    }

    /// xroce's errors give a cause, a semicolon and a remedy.
    pub fn from_error(error: impl ToString) -> Self {
        let line = error.to_string();
        let (cause, remedy) = line.split_once("; ").unwrap_or((&line, "see `dmesg`"));
        Self::failure(cause, remedy)
    }
}
