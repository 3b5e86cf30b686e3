//! What the coordinator and the other processes say to each other while a job runs.

use std::fmt;
use std::time::{Duration, Instant};

use actix::Message;
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::error::TrainError;
use super::stage::Inspector;
use super::state::Snapshot;
use crate::compile::Pass;
use crate::graph::Mode;
use crate::objective::TOTALS;
use crate::observe::{Span, SpanLabel};
use crate::optimizer::Coefficients;
use crate::plan::{Action, Memory, Payload, StageName};
use crate::problem::BatchSpec;
use crate::run::{Occupation, Share};

/// From the coordinator, to all.
#[derive(Archive, Serialize, Deserialize)]
pub enum Order {
    Command(Command),
    UpdateDecision(UpdateDecision),
    /// The step or the evaluation that is under way is being dropped.
    SkipPasses,
    /// This batch will probably be the next to train on.
    Expect(BatchSpec),
    Feed(BatchSpec),
    /// The rest are about the last snapshot. This one is answered by [`Examined`],
    Examine,
    /// this one by [`Written`], for the draft that has this name,
    Write {
        draft: String,
        step: u64,
    },
    /// and this one frees it.
    Release,
}

/// From a process's stages, each after the stage's number.
#[derive(Archive, Serialize, Deserialize)]
pub struct Reports(pub Vec<(usize, Report)>);

#[derive(Archive, Serialize, Deserialize)]
pub enum Report {
    Status(Status),
    Reply(Reply),
    Spans(Vec<Offsets>),
}

/// A tensor that is not finite, if the process has one.
#[derive(Archive, Serialize, Deserialize)]
pub struct Examined(pub Option<String>);

#[derive(Archive, Serialize, Deserialize)]
pub struct Written(pub Vec<Share>);

/// A span whose times count from an epoch, since machines share no clock.
#[derive(Archive, Serialize, Deserialize)]
pub struct Offsets {
    label: SpanLabel,
    start: Duration,
    end: Duration,
}

impl Offsets {
    pub fn from(epoch: Instant, Span { label, start, end }: Span) -> Self {
        Self { label, start: start - epoch, end: end - epoch }
    }

    pub fn after(&self, epoch: Instant) -> Span {
        Span { label: self.label, start: epoch + self.start, end: epoch + self.end }
    }
}

/// What the coordinator puts in a stage's mailbox. Each is answered by one [`Reply`].
#[derive(Clone, Copy, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Command {
    Load,
    Train {
        step: u64,
        /// Whether the next step starts before this one ends, as it may under `async`.
        followed: bool,
    },
    /// With the weights as they are after this step.
    Evaluate {
        step: u64,
    },
    /// Asks for what it saw in the step that has just been inspected.
    Findings,
    /// Starts its clock, and gets ready for snapshots in the background.
    BeginRun,
    Snapshot {
        step: u64,
    },
}

impl Message for Command {
    type Result = ();
}

/// What a stage tells the coordinator.
pub enum Event {
    Status(Status),
    Reply(Reply),
    Failed(TrainError),
}

#[derive(Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Reply {
    pub totals: Totals,
    /// The sum of squares of each gradient, as far as it lies in the stage's shard.
    pub squares: Vec<(String, f64)>,
    /// Those of the plan's probes.
    pub readings: Vec<(String, f32)>,
    /// It stays in the stage's process.
    #[rkyv(with = Skip)]
    pub snapshot: Option<Snapshot>,
    pub findings: Inspector,
    /// What it holds, once it has loaded.
    pub memory: Memory,
    /// When it was sent, or when it came from another process.
    #[rkyv(with = Skip)]
    pub time: Option<Instant>,
}

/// The coordinator's decision on a step, the same for every stage.
#[derive(Clone, Copy, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct UpdateDecision {
    /// `None` skips the update.
    pub update: Option<Coefficients>,
    /// If the loss is scaled: the scale of the next step that uses this one's version.
    pub loss_scale: Option<u32>,
}

#[derive(Clone, Copy, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Status {
    pub activity: Activity,
    pub waiting_for: Option<Party>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub enum Activity {
    #[default]
    Loading,
    Pass(Turn),
    Reducing {
        step: u64,
    },
    Updating {
        step: u64,
    },
    Copying,
}

#[derive(Clone, Copy, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Party {
    Stage(StageName),
    Coordinator,
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Loading => write!(f, "start-up"),
            Self::Pass(Turn { mode: Mode::Evaluation, action, .. }) => {
                write!(f, "the evaluation of micro-batch {}", action.micro_batch)
            }
            Self::Pass(Turn { step, action: Action { pass, micro_batch, .. }, .. }) => {
                let pass = ["forward", "backward", "weight gradient"][pass as usize];
                write!(f, "the {pass} pass of micro-batch {micro_batch} in step {step}")
            }
            Self::Reducing { step } => write!(f, "the sum of the gradients of step {step}"),
            Self::Updating { step } => write!(f, "the update of step {step}"),
            Self::Copying => write!(f, "the copy of its state"),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.waiting_for {
            None => write!(f, "has not come back from {}", self.activity),
            Some(Party::Stage(stage)) => write!(f, "waits for {stage} in {}", self.activity),
            Some(Party::Coordinator) => {
                write!(f, "waits for the coordinator after {}", self.activity)
            }
        }
    }
}

/// The sums of the loss's [`TOTALS`]. All are zero except on the last stage.
pub type Totals = [f64; TOTALS.len()];

/// An action of some step. In evaluation, that is the step whose update came last.
#[derive(Clone, Copy, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Turn {
    pub mode: Mode,
    pub step: u64,
    /// The number of the length that the step's rows have.
    pub length: usize,
    pub action: Action,
}

impl Turn {
    /// For what belongs to a whole step, and so touches no slot.
    pub fn ending(step: u64) -> Self {
        Self {
            mode: Mode::Training,
            step,
            length: 0,
            action: Action { pass: Pass::Backward, chunk: 0, micro_batch: 0 },
        }
    }

    pub(crate) fn label(self, kind: Occupation) -> SpanLabel {
        let step = (self.mode == Mode::Training).then_some(self.step);
        SpanLabel { kind, step, action: Some(self.action) }
    }

    pub(crate) fn transfer(self, payload: Payload) -> SpanLabel {
        let action = payload.variant().map(|_| self.action);
        SpanLabel { action, ..self.label(Occupation::Transfer) }
    }
}
