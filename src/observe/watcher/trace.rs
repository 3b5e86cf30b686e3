//! trace.json: every span, in Chrome's trace event format, which Perfetto opens.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::Instant;

use serde_json::{Value, json};

use crate::console::say;
use crate::observe::{Span, SpanLabel};
use crate::plan::Plan;
use crate::run::Occupation;

/// The largest size of a trace. Events that do not fit are dropped.
const MOST_BYTES: usize = 64 << 20;

/// The id of the thread that shows the first stage's NCCL stream. It is above any stage's own.
const NCCL_THREADS: usize = 1_000_000;

const HEAD: &str = r#"{"traceEvents":[
{"ph":"M","pid":1,"name":"process_name","args":{"name":"troupe"}}"#;

/// The JSON's closing text. It is written after each batch of events and overwritten by the next,
/// so that the file is valid while the run goes on.
const TAIL: &str = "\n]}\n";

pub(super) struct TraceFile {
    path: PathBuf,
    /// `None` until the first write creates the file.
    file: Option<File>,
    began: Instant,
    unwritten: Vec<u8>,
    room_bytes: usize,
    last_step: u64,
    is_cut_short: bool,
    has_failed: bool,
}

impl TraceFile {
    pub fn new(path: PathBuf, plan: &Plan) -> Self {
        let mut trace = Self::within(path, MOST_BYTES);
        for (index, stage) in plan.stages.iter().enumerate() {
            let own = (thread_of(index), format!("{} ({})", stage.name, stage.processor.device));
            let nccl = (NCCL_THREADS + index, format!("{} (NCCL)", stage.name));
            for (thread, name) in [own].into_iter().chain(stage.uses_nccl().then_some(nccl)) {
                let args = json!({ "name": name });
                trace.push(json!({
                    "ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": args
                }));
            }
        }
        trace
    }

    fn within(path: PathBuf, bytes: usize) -> Self {
        Self {
            path,
            file: None,
            began: Instant::now(),
            unwritten: HEAD.into(),
            room_bytes: bytes - HEAD.len() - TAIL.len(),
            last_step: 0,
            is_cut_short: false,
            has_failed: false,
        }
    }

    pub fn add(&mut self, stage: usize, spans: &[Span]) {
        for &Span { label: SpanLabel { kind, step, action, nccl }, start, end } in spans {
            if self.is_cut_short || self.has_failed {
                return;
            }
            // Whole microseconds, since Perfetto drops an event that rounding makes overlap the next.
            let [start, end] = [start, end].map(|time| (time - self.began).as_micros() as u64);
            if kind == Occupation::Wait && start == end {
                continue;
            }
            let args = json!({
                "step": step,
                "micro_batch": action.map(|action| action.micro_batch),
                "chunk": action.map(|action| action.chunk),
            });
            self.last_step = self.last_step.max(step.unwrap_or(0));
            let (thread, name) = match nccl {
                Some(operation) => (NCCL_THREADS + stage, operation.name()),
                None => (thread_of(stage), kind.name()),
            };
            self.push(json!({
                "ph": "X", "pid": 1, "tid": thread, "name": name,
                "ts": start, "dur": end - start, "args": args
            }));
        }
    }

    fn push(&mut self, event: Value) {
        let text = format!(",\n{event}");
        match self.room_bytes.checked_sub(text.len()) {
            Some(left) => {
                self.room_bytes = left;
                self.unwritten.extend(text.as_bytes());
            }
            None => self.is_cut_short = true,
        }
    }

    /// Writes the events added since the last call. After a failure, this warns once and writes no
    /// more.
    pub fn flush(&mut self) {
        if !self.unwritten.is_empty()
            && let Err(error) = self.write()
        {
            say(format_args!("warning: cannot write {}: {error}", self.path.display()));
            self.has_failed = true;
        }
    }

    fn write(&mut self) -> io::Result<()> {
        let mut bytes = std::mem::take(&mut self.unwritten);
        bytes.extend(TAIL.as_bytes());
        let file = self.file.take().map_or_else(|| File::create(&self.path), Ok)?;
        let file = self.file.insert(file);
        file.write_all(&bytes)?;
        file.seek(SeekFrom::Current(-(TAIL.len() as i64))).map(drop)
    }

    /// The line about the trace in the run's closing summary, unless writing has failed.
    pub fn describe(&self) -> Option<String> {
        let end = self.is_cut_short.then(|| format!(", and is full at step {}", self.last_step));
        let line = format!("the trace is {}{}", self.path.display(), end.unwrap_or_default());
        (!self.has_failed).then_some(line)
    }
}

/// The id of a stage's thread in the trace. Perfetto takes thread 0 for the kernel's idle task, and
/// thread 1 for the process itself.
fn thread_of(stage: usize) -> usize {
    stage + 2
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_trace_is_whole_after_each_write_and_stops_at_its_limit() {
        let folder = tempfile::tempdir().unwrap();
        let mut trace = TraceFile::within(folder.path().join("trace.json"), 1000);
        let mut counts = Vec::new();
        for step in 1..12 {
            let start = trace.began + Duration::from_millis(step);
            let label =
                SpanLabel { kind: Occupation::Update, step: Some(step), action: None, nccl: None };
            trace.add(0, &[Span { label, start, end: start + Duration::from_millis(1) }]);
            trace.flush();
            let text = std::fs::read(&trace.path).unwrap();
            assert!(text.len() <= 1000);
            let events = &serde_json::from_slice::<Value>(&text).unwrap()["traceEvents"];
            counts.push(events.as_array().unwrap().len() - 1);
        }
        assert_eq!(counts, [1, 2, 3, 4, 5, 6, 7, 7, 7, 7, 7]);
        assert!(trace.describe().unwrap().ends_with("is full at step 8"));
    }
}
