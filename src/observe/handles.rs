//! The handles through which a run's threads record their figures, for Prometheus and the watcher.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crossbeam::channel::{Receiver, Sender};
use metrics::{Counter, Gauge, Histogram};

use super::span::{Seconds, Span, add_up};
use crate::plan::Memory;
use crate::run::{EvalRecord, Occupation, Status, StepRecord};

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
    /// Loss, accuracy and perplexity.
    pub(super) evaluation: [Gauge; 3],
    pub(super) delay_seconds: [Gauge; Delay::ALL.len()],
    pub(super) checkpoint_seconds: Histogram,
    pub(super) checkpoint_step: Gauge,
    pub(super) checkpoint_time: Gauge,
    pub(super) wire: Arc<Wire>,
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
        self.wire.tell(News::Step(*record));
    }

    pub fn evaluation(&self, &EvalRecord { loss, accuracy, perplexity, .. }: &EvalRecord) {
        for (gauge, figure) in self.evaluation.iter().zip([Some(loss), accuracy, perplexity]) {
            gauge.set(figure.unwrap_or(f64::NAN));
        }
    }

    pub fn delay(&self, delay: Delay, duration: Duration) {
        self.delay_seconds[delay as usize].increment(duration);
        self.wire.tell(News::Delay(delay, duration.as_secs_f64()));
    }

    /// One that has just been saved.
    pub fn checkpoint(&self, step: u64, duration: Duration) {
        self.checkpoint_seconds.record(duration);
        self.newest_checkpoint(step, SystemTime::now());
    }

    pub fn newest_checkpoint(&self, step: u64, saved: SystemTime) {
        self.checkpoint_step.set(step as f64);
        self.checkpoint_time.set(saved.duration_since(UNIX_EPOCH).unwrap_or_default());
    }
}

/// The figures that the watcher works out.
pub(super) struct PaceMetrics {
    pub flops: Gauge,
    pub utilisation: Gauge,
    pub idle: Gauge,
    pub remaining: Gauge,
}

impl PaceMetrics {
    pub fn set(&self, status: &Status) {
        self.flops.set(status.flops_per_second);
        self.utilisation.set(status.utilisation.unwrap_or(f64::NAN));
        self.idle.set(status.idle_share);
        self.remaining.set(status.seconds_left);
    }
}

#[derive(Clone, Debug)]
pub struct StageMetrics {
    pub(super) index: usize,
    pub(super) seconds: [Gauge; Occupation::ALL.len()],
    pub(super) memory_bytes: [Gauge; 5],
    pub(super) wire: Arc<Wire>,
}

impl StageMetrics {
    pub fn record(&self, spans: Vec<Span>) {
        for (gauge, seconds) in self.seconds.iter().zip(add_up(&spans, Seconds::default())) {
            gauge.increment(seconds);
        }
        self.wire.tell(News::Spans { stage: self.index, spans });
    }

    /// Once, since a stage allocates nothing after it has loaded.
    pub fn set_memory(&self, memory: Memory) {
        let Memory { weights, gradients, optimizer, activations, workspace } = memory;
        let bytes = [weights, gradients, optimizer, activations, workspace];
        self.memory_bytes.iter().zip(bytes).for_each(|(gauge, bytes)| gauge.set(bytes as f64));
        _ = self.wire.memory[self.index].set(memory);
    }
}

#[derive(Clone, Debug)]
pub struct LinkMetrics {
    pub(super) bytes: Counter,
    pub(super) queued: Gauge,
}

impl LinkMetrics {
    /// Before the transfer buffer is on its way, so that the queue never seems to hold less than none.
    pub fn sending(&self, bytes: usize) {
        self.bytes.increment(bytes as u64);
        self.queued.increment(1);
    }

    pub fn received(&self) {
        self.queued.decrement(1);
    }
}

/// The stages' spans, for a process that passes them on to the run's watcher.
pub struct SpanFeed(pub(super) Receiver<News>);

impl SpanFeed {
    /// Those since the last call, after their stages' numbers.
    pub fn take(&self) -> impl Iterator<Item = (usize, Vec<Span>)> {
        self.0.try_iter().filter_map(|news| match news {
            News::Spans { stage, spans } => Some((stage, spans)),
            News::Step(_) | News::Delay(..) => None,
        })
    }
}

/// The way from the handles to the watcher. The `metrics` crate's series cannot be read back.
#[derive(Debug)]
pub(super) struct Wire {
    pub watcher: OnceLock<Sender<News>>,
    /// By stage. It is known before there is a watcher.
    pub memory: Vec<OnceLock<Memory>>,
}

pub(super) enum News {
    Step(StepRecord),
    Delay(Delay, f64),
    Spans { stage: usize, spans: Vec<Span> },
}

/// What keeps all the stages from training.
#[derive(Clone, Copy, Debug)]
pub enum Delay {
    Data,
    Checkpoint,
    Evaluation,
}

impl Delay {
    /// In the order of `delay as usize`.
    pub const ALL: [Self; 3] = [Self::Data, Self::Checkpoint, Self::Evaluation];
}

impl Wire {
    fn tell(&self, news: News) {
        _ = self.watcher.get().map(|watcher| watcher.send(news));
    }
}
