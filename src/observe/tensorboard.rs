//! Mirrors a run's logs as TensorBoard events.
//!
//! The logs are the record, and the events only a copy. Each trainer writes the whole history into
//! a file of its own and retires the previous file. So whatever a crash left behind, a reader finds
//! each step once, and no step that a resumed run has undone.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};
use prost::Message;

use super::tail::{EvalLine, StepLine, Tail};
use super::unix_seconds;
use crate::console::say;
use crate::run::RunFolder;

const FLUSH_INTERVAL: Duration = Duration::from_secs(1);

/// An event file's name has a time between this prefix and the suffix. TensorBoard reads the files
/// in the order of their names.
const NAME_PREFIX: &str = "events.out.tfevents.";
const NAME_SUFFIX: &str = ".troupe";

/// A thread that follows the logs until this is dropped. If it fails, it warns once and ends.
pub struct TensorBoard {
    /// Takes requests to catch up. Each is a sender, which the thread drops once it has caught up.
    requests: Sender<Sender<()>>,
}

impl TensorBoard {
    /// Starts the thread. The caller must hold the run's lock, and have cut the logs back.
    pub fn start(run: &RunFolder) -> Self {
        let run = run.clone();
        let (requests, requested) = bounded(1);
        thread::spawn(move || {
            let folder = run.path().join("tensorboard");
            if let Err(error) = follow(&run, &folder, &requested) {
                let folder = folder.display();
                say(format_args!("warning: cannot write {folder}: {error}; the run goes on"));
            }
            // A request left in the channel would keep its sender waiting.
            requested.iter().for_each(drop);
        });
        Self { requests }
    }

    /// Waits until the events hold all that has been logged.
    pub fn catch_up(&self) {
        let (request, done) = bounded(0);
        _ = self.requests.send(request);
        _ = done.recv();
    }
}

impl Drop for TensorBoard {
    fn drop(&mut self) {
        self.catch_up();
    }
}

fn follow(run: &RunFolder, folder: &Path, requests: &Receiver<Sender<()>>) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let earlier = event_files(folder)?;
    let next = earlier.iter().map(|(time, _)| time.saturating_add(1)).max().unwrap_or(0);
    let name = format!("{NAME_PREFIX}{:010}{NAME_SUFFIX}", next.max(unix_seconds() as u64));
    let mut mirror = Mirror::new(run, File::create_new(folder.join(name))?)?;
    mirror.catch_up()?;
    earlier.iter().try_for_each(|(_, path)| retire(path))?;
    loop {
        let _request = match requests.recv_timeout(FLUSH_INTERVAL) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            request => request,
        };
        mirror.catch_up()?;
    }
}

/// The event files that trainers wrote in `folder`, each with the time in its name.
fn event_files(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let time = |name: &str| name.strip_prefix(NAME_PREFIX)?.strip_suffix(NAME_SUFFIX)?.parse().ok();
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries.iter().filter_map(|x| Some((time(x.file_name().to_str()?)?, x.path()))).collect())
}

/// Retires an event file. TensorBoard's Python reader never gets past a file that vanishes while it
/// is being watched, so one trainer empties the file and the next removes it.
fn retire(path: &Path) -> io::Result<()> {
    if path.metadata()?.len() == 0 { fs::remove_file(path) } else { File::create(path).map(drop) }
}

struct Mirror {
    steps: Tail,
    evaluations: Tail,
    file: EventFile,
}

impl Mirror {
    fn new(run: &RunFolder, file: File) -> io::Result<Self> {
        // The logs hold only durations, so the history is laid out to end at this moment.
        let mut clock = unix_seconds();
        Tail::new(run.metrics()).read(|line: StepLine| {
            clock -= line.step_seconds;
            Ok(())
        })?;
        let mut file = EventFile { writer: BufWriter::new(file), clock };
        file.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        // Tells a reader that was watching the last trainer to forget every step.
        file.write(Event { session_log: Some(SessionLog { status: START }), ..Event::default() })?;
        Ok(Self {
            steps: Tail::new(run.metrics()),
            evaluations: Tail::new(run.evaluations()),
            file,
        })
    }

    fn catch_up(&mut self) -> io::Result<()> {
        if self.steps.is_cut() {
            return Err(io::Error::other("something else has changed metrics.jsonl"));
        }
        // Evaluations are read first, so that none is ahead of the steps.
        let mut due = VecDeque::new();
        self.evaluations.read(|line: EvalLine| {
            due.push_back(line);
            Ok(())
        })?;
        self.steps.read(|line: StepLine| {
            while let Some(evaluation) = due.pop_front_if(|x| x.step < line.step) {
                self.file.evaluation(evaluation)?;
            }
            self.file.step(line)
        })?;
        due.into_iter().try_for_each(|line| self.file.evaluation(line))?;
        self.file.writer.flush()
    }
}

struct EventFile {
    writer: BufWriter<File>,
    /// When the last step ended, in Unix seconds.
    clock: f64,
}

impl EventFile {
    fn step(&mut self, line: StepLine) -> io::Result<()> {
        self.clock += line.step_seconds;
        let (throughput, unit) = line.throughput();
        let figures = [
            ("train/loss", line.loss.or(Some(f64::NAN))),
            ("train/grad_norm", line.grad_norm.or(Some(f64::NAN))),
            ("train/learning_rate", line.lr),
            (&format!("train/{unit}_per_second"), Some(throughput)),
        ];
        self.scalars(line.step, &figures)
    }

    fn evaluation(&mut self, line: EvalLine) -> io::Result<()> {
        let figures = [
            ("eval/loss", line.loss.or(Some(f64::NAN))),
            ("eval/accuracy", line.accuracy),
            ("eval/perplexity", line.perplexity),
        ];
        self.scalars(line.step, &figures)
    }

    fn scalars(&mut self, step: u64, figures: &[(&str, Option<f64>)]) -> io::Result<()> {
        let scalar = |&(tag, value): &(&str, Option<f64>)| {
            Some(Scalar { tag: tag.into(), simple_value: Some(value? as f32) })
        };
        let summary = Some(Summary { value: figures.iter().filter_map(scalar).collect() });
        self.write(Event { step, summary, ..Event::default() })
    }

    /// Writes the event as a TFRecord: its length and then its bytes, each followed by a masked
    /// checksum.
    fn write(&mut self, event: Event) -> io::Result<()> {
        let message = Event { wall_time: self.clock, ..event }.encode_to_vec();
        for part in [&(message.len() as u64).to_le_bytes()[..], &message] {
            let checksum = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
            self.writer.write_all(part)?;
            self.writer.write_all(&checksum.to_le_bytes())?;
        }
        Ok(())
    }
}

/// TensorBoard's `Event`. This and the messages below have only those fields of event.proto and
/// summary.proto that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// The value of `SessionLog.SessionStatus.START`.
const START: i32 = 1;
