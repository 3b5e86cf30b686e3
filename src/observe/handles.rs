//! The handles through which a run's threads record their figures, for Prometheus and the watcher.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crossbeam::channel::{Receiver, Sender};
use metrics::{Counter, Gauge, Histogram};

use super::span::{OccupationSeconds, Span, add_up};
use crate::plan::Memory;
use crate::run::{EvalRecord, Occupation, Status, StepRecord};

/// The series of the whole run, which the coordinator records.
#[derive(Clone, Debug)]
pub struct RunMetrics {
    pub(super) step: Gauge,
    pub(super) loss: Gauge,
    pub(super) grad_norm: Gauge,
    pub(super) learning_rate: Gauge,
    pub(super) samples: Counter,
    pub(super) tokens: Counter,
    pub(super) skipped_steps: Counter,
    pub(super) step_seconds: Histogram,
    pub(super) eval_loss: Gauge,
    pub(super) eval_accuracy: Gauge,
    pub(super) eval_perplexity: Gauge,
    pub(super) delay_seconds: [Gauge; Delay::ALL.len()],
    pub(super) checkpoint_seconds: Histogram,
    pub(super) checkpoint_step: Gauge,
    pub(super) checkpoint_time: Gauge,
    pub(super) mirror_step: Gauge,
    pub(super) channel: Arc<WatcherChannel>,
}

impl RunMetrics {
    /// Shows the step of the checkpoint that the run resumes from, until the next one ends.
    pub fn resumed(&self, step: u64) {
        self.step.set(step as f64);
    }

    pub fn step(&self, record: &StepRecord) {
        self.step.set(record.step as f64);
        self.loss.set(record.loss);
        self.grad_norm.set(record.grad_norm);
        self.learning_rate.set(record.lr);
        self.samples.increment(record.rows);
        self.tokens.increment(record.tokens.unwrap_or(0));
        self.skipped_steps.increment(record.skipped.into());
        self.step_seconds.record(record.step_seconds);
        self.channel.send(Observation::Step(*record));
    }

    pub fn evaluation(&self, &EvalRecord { loss, accuracy, perplexity, .. }: &EvalRecord) {
        self.eval_loss.set(loss);
        self.eval_accuracy.set(accuracy.unwrap_or(f64::NAN));
        self.eval_perplexity.set(perplexity.unwrap_or(f64::NAN));
    }

    pub fn delay(&self, delay: Delay, duration: Duration) {
        self.delay_seconds[delay as usize].increment(duration);
        self.channel.send(Observation::Delay(delay, duration.as_secs_f64()));
    }

    /// Records a checkpoint that has just been saved, and how long saving it took.
    pub fn checkpoint(&self, step: u64, duration: Duration) {
        self.checkpoint_seconds.record(duration);
        self.newest_checkpoint(step, SystemTime::now());
    }

    pub fn newest_checkpoint(&self, step: u64, saved: SystemTime) {
        self.checkpoint_step.set(step as f64);
        self.checkpoint_time.set(saved.duration_since(UNIX_EPOCH).unwrap_or_default());
    }

    /// The gauge for the step of the mirror's newest checkpoint.
    pub fn mirror_step(&self) -> Gauge {
        self.mirror_step.clone()
    }
}

/// The figures that the watcher works out.
pub(super) struct RateMetrics {
    pub flops: Gauge,
    pub utilisation: Gauge,
    pub idle: Gauge,
    pub remaining: Gauge,
}

impl RateMetrics {
    pub fn set(&self, status: &Status) {
        self.flops.set(status.flops_per_second);
        self.utilisation.set(status.utilisation.unwrap_or(f64::NAN));
        self.idle.set(status.idle_share);
        self.remaining.set(status.seconds_left);
    }
}

/// The series of one stage.
#[derive(Clone, Debug)]
pub struct StageMetrics {
    pub(super) index: usize,
    pub(super) seconds: [Gauge; Occupation::ALL.len()],
    pub(super) memory_bytes: MemoryGauges,
    pub(super) channel: Arc<WatcherChannel>,
}

/// One gauge for each field of [`Memory`].
#[derive(Clone, Debug)]
pub(super) struct MemoryGauges {
    pub weights: Gauge,
    pub gradients: Gauge,
    pub optimizer: Gauge,
    pub activations: Gauge,
    pub workspace: Gauge,
}

impl StageMetrics {
    pub fn record(&self, spans: Vec<Span>) {
        for (gauge, seconds) in
            self.seconds.iter().zip(add_up(&spans, OccupationSeconds::default()))
        {
            gauge.increment(seconds);
        }
        self.channel.send(Observation::Spans { stage: self.index, spans });
    }

    /// Records the stage's memory. One call is enough, since a stage allocates nothing after it has
    /// loaded.
    pub fn set_memory(&self, memory: Memory) {
        let Memory { weights, gradients, optimizer, activations, workspace } = memory;
        self.memory_bytes.weights.set(weights as f64);
        self.memory_bytes.gradients.set(gradients as f64);
        self.memory_bytes.optimizer.set(optimizer as f64);
        self.memory_bytes.activations.set(activations as f64);
        self.memory_bytes.workspace.set(workspace as f64);
        _ = self.channel.memory[self.index].set(memory);
    }
}

/// The series of the link from one stage to another.
#[derive(Clone, Debug)]
pub struct LinkMetrics {
    pub(super) bytes: Counter,
    pub(super) queued: Gauge,
}

impl LinkMetrics {
    /// Counts a transfer buffer. Call this before sending it, so that the queue's length is never
    /// negative.
    pub fn sending(&self, bytes: usize) {
        self.bytes.increment(bytes as u64);
        self.queued.increment(1);
    }

    /// Counts bytes that wait in no queue, as those of NCCL's collectives.
    pub fn sent(&self, bytes: usize) {
        self.bytes.increment(bytes as u64);
    }

    pub fn received(&self) {
        self.queued.decrement(1);
    }
}

/// The stages' spans, for a process that passes them on to the run's watcher.
pub struct SpanFeed(pub(super) Receiver<Observation>);

impl SpanFeed {
    /// The spans recorded since the last call, each list with its stage's index.
    pub fn take(&self) -> impl Iterator<Item = (usize, Vec<Span>)> {
        self.0.try_iter().filter_map(|observation| match observation {
            Observation::Spans { stage, spans } => Some((stage, spans)),
            Observation::Step(_) | Observation::Delay(..) => None,
        })
    }
}

/// Carries what the handles record to the watcher, since the `metrics` crate's series cannot be
/// read back.
#[derive(Debug)]
pub(super) struct WatcherChannel {
    pub watcher: OnceLock<Sender<Observation>>,
    /// Each stage's memory, which is recorded before there is a watcher to send it to.
    pub memory: Vec<OnceLock<Memory>>,
}

/// What a handle tells the watcher.
pub(super) enum Observation {
    Step(StepRecord),
    /// A delay, and its length in seconds.
    Delay(Delay, f64),
    Spans {
        stage: usize,
        spans: Vec<Span>,
    },
}

/// What keeps all the stages from training.
#[derive(Clone, Copy, Debug)]
pub enum Delay {
    Data,
    Checkpoint,
    Evaluation,
}

impl Delay {
    /// Every delay, in the order of `delay as usize`.
    pub const ALL: [Self; 3] = [Self::Data, Self::Checkpoint, Self::Evaluation];
}

impl WatcherChannel {
    fn send(&self, observation: Observation) {
        _ = self.watcher.get().map(|watcher| watcher.send(observation));
    }
}
