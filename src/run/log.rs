//! metrics.jsonl and eval.jsonl: a line a step, in rising order, each step once.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::crash::crash_point;
use super::error::{Result, cannot};

/// What one step did. It is a line of metrics.jsonl, where a number that is not finite is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct StepRecord {
    /// The step's number, from 1.
    pub step: u64,
    /// The batch's loss, before the update.
    pub loss: f64,
    /// The gradient's norm, before clipping.
    pub grad_norm: f64,
    /// The learning rate of the weights that are in no optimizer group.
    pub lr: f64,
    /// Wall time since the last step ended.
    pub step_seconds: f64,
    /// Whether the step made no update, because a number was not finite or the batch had no target.
    pub skipped: bool,
    /// The factor by which the loss was multiplied, when training in f16.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<u32>,
    /// The rows in the step's batch.
    pub rows: u64,
    /// The tokens in the batch, not counting padding. `None` unless the rows are sequences of
    /// tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
}

/// The figures of one evaluation. It is a line of eval.jsonl.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct EvalRecord {
    /// The number of steps taken before the evaluation.
    pub step: u64,
    /// The mean loss over all the targets.
    pub loss: f64,
    /// The accuracy, from 0 to 1, if the loss is `cross_entropy` or `bce_with_logits`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// The perplexity, if the loss is `causal_lm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
}

/// A JSON Lines file that grows by whole lines, each with a later step than the last.
pub(super) struct Log {
    path: PathBuf,
    /// Outside the mutex, so that a slow sync in the background holds up no step.
    file: File,
    end: Mutex<LogEnd>,
}

/// Where the last whole line ends, and its step.
#[derive(Clone, Copy, Default)]
struct LogEnd {
    bytes: u64,
    step: Option<u64>,
}

impl Log {
    /// Opens or creates the log, and cuts off all that follows `step`, or everything for `None`.
    pub fn resume(path: PathBuf, step: Option<u64>) -> Result<Self> {
        let open = || {
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            let end = end_at(&file, step)?;
            if file.metadata()?.len() != end.bytes {
                file.set_len(end.bytes)?;
            }
            Ok((file, end))
        };
        let (file, end) = open().map_err(cannot("write", &path))?;
        crash_point();
        Ok(Self { path, file, end: end.into() })
    }

    /// Adds the line for `step`, unless the log has already reached that step.
    pub fn append(&self, step: u64, record: &impl Serialize) -> Result<()> {
        let mut end = self.end();
        if Some(step) <= end.step {
            return Ok(());
        }
        let line = serde_json::to_string(record).expect("a record has a JSON form") + "\n";
        if let Err(cause) = (&self.file).write_all(line.as_bytes()) {
            // A full disk may leave half a line. If cutting that off fails too, resuming does it.
            _ = self.file.set_len(end.bytes);
            return Err(cannot("write", &self.path)(cause));
        }
        *end = LogEnd { bytes: end.bytes + line.len() as u64, step: Some(step) };
        crash_point();
        Ok(())
    }

    pub fn last_step(&self) -> Option<u64> {
        self.end().step
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(cannot("write", &self.path))
    }

    fn end(&self) -> MutexGuard<'_, LogEnd> {
        self.end.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The end of the last whole line that is not past `limit`.
fn end_at(file: &File, limit: Option<u64>) -> io::Result<LogEnd> {
    #[derive(Deserialize)]
    struct Line {
        step: u64,
    }

    let mut reader = BufReader::new(file);
    let mut end = LogEnd::default();
    let mut bytes = 0;
    let mut line = Vec::new();
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        bytes += line.len() as u64;
        if let Ok(Line { step }) = serde_json::from_slice(&line)
            && Some(step) <= limit
        {
            end = LogEnd { bytes, step: Some(step) };
        }
        line.clear();
    }
    Ok(end)
}
