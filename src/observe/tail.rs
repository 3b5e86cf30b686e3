//! Reads a run's logs while they grow, each line once.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The longest line that is read, far longer than a trainer writes. It bounds the memory that a
/// damaged log can take.
const LINE_LIMIT_BYTES: u64 = 64 << 10;

/// A reader's position in a log, which need not exist yet.
pub(super) struct Tail {
    path: PathBuf,
    /// The last line read.
    last: Vec<u8>,
    /// The offset in the file at which that line starts.
    last_at: u64,
    /// How many whole lines were not records.
    pub unreadable: u64,
}

impl Tail {
    pub fn new(path: PathBuf) -> Self {
        Self { path, last: Vec::new(), last_at: 0, unreadable: 0 }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the last line read is gone from the log, as happens when a run resumes from an
    /// earlier step.
    pub fn is_cut(&self) -> bool {
        let mut found = vec![0; self.last.len()];
        let read = self.open_at(self.last_at).and_then(|mut log| log.read_exact(&mut found));
        !self.last.is_empty() && (read.is_err() || found != self.last)
    }

    /// Passes on the records added since the last call. A line that has no end yet is left for later.
    pub fn read<T: DeserializeOwned>(
        &mut self,
        mut take: impl FnMut(T) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut log = match self.open_at(self.last_at + self.last.len() as u64) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            log => BufReader::new(log?),
        };
        let mut line = Vec::new();
        loop {
            line.clear();
            let length = (&mut log).take(LINE_LIMIT_BYTES).read_until(b'\n', &mut line)?;
            if !line.ends_with(b"\n") && (length as u64) < LINE_LIMIT_BYTES {
                return Ok(());
            }
            match serde_json::from_slice(&line) {
                Ok(record) => take(record)?,
                Err(_) => self.unreadable += u64::from(line.ends_with(b"\n")),
            }
            self.last_at += self.last.len() as u64;
            std::mem::swap(&mut self.last, &mut line);
        }
    }

    fn open_at(&self, offset: u64) -> io::Result<File> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(file)
    }
}

/// A line of metrics.jsonl, in which `None` stands for a number that was not finite.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct StepLine {
    pub step: u64,
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: Option<f64>,
    pub step_seconds: f64,
    pub skipped: bool,
    rows: Option<u64>,
    tokens: Option<u64>,
}

impl StepLine {
    /// The step's rate per second in the finest unit that the line counts, and that unit's name.
    pub fn throughput(&self) -> (f64, &'static str) {
        let (count, unit) = match (self.tokens, self.rows) {
            (Some(tokens), _) => (tokens, "tokens"),
            (None, Some(rows)) => (rows, "rows"),
            (None, None) => (1, "steps"),
        };
        (count as f64 / self.step_seconds, unit)
    }
}

/// A line of eval.jsonl.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct EvalLine {
    pub step: u64,
    pub loss: Option<f64>,
    pub accuracy: Option<f64>,
    pub perplexity: Option<f64>,
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// What the tail reads once the log holds `text`.
    fn after(tail: &mut Tail, text: &str) -> Vec<u64> {
        fs::write(tail.path(), text).unwrap();
        let mut numbers = Vec::new();
        tail.read(|number| {
            numbers.push(number);
            Ok(())
        })
        .unwrap();
        numbers
    }

    #[test]
    fn each_whole_line_is_read_once() {
        let folder = tempfile::tempdir().unwrap();
        let mut tail = Tail::new(folder.path().join("log"));
        tail.read(|_: u64| unreachable!()).unwrap();
        assert_eq!(after(&mut tail, "1\n2\n3"), [1, 2]);
        let long = "x".repeat(3 * LINE_LIMIT_BYTES as usize + 1);
        assert_eq!(after(&mut tail, &format!("1\n2\n34\n{long}\n5\n")), [34, 5]);
        assert_eq!((tail.unreadable, tail.is_cut()), (1, false));
    }

    #[test]
    fn a_cut_shows_even_if_the_log_has_grown_again() {
        let folder = tempfile::tempdir().unwrap();
        let mut tail = Tail::new(folder.path().join("log"));
        after(&mut tail, "1\n2\n");
        for text in ["1\n", "1\n7\n8\n"] {
            fs::write(tail.path(), text).unwrap();
            assert!(tail.is_cut());
        }
    }
}
