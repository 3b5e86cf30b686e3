//! Every message of a running job, with its reply.
//!
//! | from | to | messages | by |
//! | --- | --- | --- | --- |
//! | the engine | the coordinator | [`Steps`] to [`Train`] | its actix mailbox |
//! | the coordinator | each stage | a [`Request`] | its actix mailbox, as a [`Command`] |
//! | the coordinator | a stage in mid-step | [`Batch`], [`UpdateDecision`] | bounded channels |
//! | a stage | the coordinator | [`Event`] | one channel for each process |
//! | the coordinator | the other processes | [`ProcessCommand`] | the control plane |
//! | those | the coordinator | [`Reports`], [`Examined`], [`Written`] | the control plane |
//!
//! Tensors pass from stage to stage on links, which the plan lists.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use actix::Message;
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::error::TrainError;
use super::state::Snapshot;
use super::stop::Stop;
use crate::compile::Pass;
use crate::data::Dataset;
use crate::graph::{Mode, ReadingId};
use crate::objective::Figures;
use crate::observe::{Span, SpanLabel};
use crate::optimizer::Coefficients;
use crate::plan::{Action, EntryId, Memory, StageName};
use crate::problem::{BatchCounts, MicroBatch};
use crate::run::{EvalRecord, Share, StepRecord};
use crate::tensor::file::Tensors;

// To the coordinator.

/// Declares each message to the coordinator with its reply, which may also be an error.
macro_rules! messages {
    ($($(#[$doc:meta])* $message:ident $(<$parameter:ident>)? ($($fields:tt)*) -> $reply:ty;)*) => {$(
        $(#[$doc])*
        pub struct $message $(<$parameter>)? ($($fields)*);

        impl $(<$parameter>)? Message for $message $(<$parameter>)? {
            type Result = Result<$reply, TrainError>;
        }
    )*};
}

messages! {
    /// Takes so many steps on the job's rows.
    Steps(pub u64) -> Vec<StepRecord>;

    /// Takes one step on this batch, and leaves the job's own rows where they are.
    StepOn(pub Dataset) -> StepRecord;

    Evaluate(pub Dataset) -> EvalRecord;

    /// Gives the state as it stands to a writer of checkpoints.
    Save<Writer>(pub Writer) -> ();

    /// Asks for the weights that have been trained. They must be dropped before the next step.
    Weights() -> Tensors;

    /// Trains to the end of the job or until it is stopped, and gives a recorder what is to be kept.
    Train<Recorder>(pub Recorder, pub Stop) -> Outcome;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Finished,
    /// At the step asked for, with a checkpoint.
    Stopped,
    /// By this signal, with a checkpoint.
    Signalled(i32),
}

// To the stages.

/// What the coordinator asks of every stage. Each stage answers each request once, in order.
pub trait Request: Into<Command> {
    type Reply;

    fn wrap(reply: Self::Reply) -> Reply;
    fn unwrap(reply: Reply) -> Self::Reply;
}

/// Declares each request with its reply, and the two enums in which they travel.
macro_rules! requests {
    ($($(#[$doc:meta])* $request:ident { $($fields:tt)* } -> $reply:ty;)*) => {
        /// Any [`Request`].
        #[derive(Clone, Copy, Archive, Serialize, Deserialize)]
        pub enum Command { $($request($request)),* }

        /// The reply to any [`Request`].
        #[derive(Archive, Serialize, Deserialize)]
        pub enum Reply { $($request($reply)),* }

        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Archive, Serialize, Deserialize)]
            pub struct $request { $($fields)* }

            impl From<$request> for Command {
                fn from(request: $request) -> Self {
                    Self::$request(request)
                }
            }

            impl Request for $request {
                type Reply = $reply;

                fn wrap(reply: $reply) -> Reply {
                    Reply::$request(reply)
                }

                fn unwrap(reply: Reply) -> $reply {
                    let Reply::$request(reply) = reply else { unreachable!("stages reply in order") };
                    reply
                }
            }
        )*
    };
}

requests! {
    /// Opens the device, and loads the programs and the state. The reply is what it then holds.
    Load {} -> Memory;

    /// Starts the stage's clock, and prepares for snapshots in the background.
    BeginRun {} -> ();

    /// Runs a step's passes on the next [`Batch`], and sums the gradients. After its reply, the stage
    /// waits for an [`UpdateDecision`].
    RunStep {
        pub step: u64,
        /// Whether the next step starts before this one ends, as it may under `async`.
        pub is_followed: bool,
    } -> StepReport;

    /// Runs forward passes on the next [`Batch`], with the weights as they are after `step`.
    RunForward { pub step: u64 } -> PassOutputs;

    /// Asks what the last update that [measured the weights](UpdateDecision::measures_weights) found.
    ReportWeights {} -> BTreeMap<String, WeightSquares>;

    /// Copies the state after `step` to the host.
    TakeSnapshot { pub step: u64 } -> LocalSnapshot;
}

impl Message for Command {
    type Result = ();
}

/// The inputs of a step, or of one round of forward passes.
pub struct Batch {
    /// The programs that take each micro-batch.
    pub entries: Vec<EntryId>,
    /// Every stage takes the inputs that it reads.
    pub micro_batches: Vec<MicroBatch>,
}

/// The coordinator's decision on a step, the same for every stage.
#[derive(Clone, Copy, Default, Archive, Serialize, Deserialize)]
pub struct UpdateDecision {
    /// `None` skips the update.
    pub update: Option<Coefficients>,
    /// If the loss is scaled: the scale of the next step that uses this one's version.
    pub loss_scale: Option<u32>,
    /// Whether to take each weight's [`WeightSquares`].
    pub measures_weights: bool,
}

// From the stages.

pub enum Event {
    Status(Status),
    Reply { reply: Reply, sent: Instant },
    Failed(TrainError),
}

/// What a stage's passes over one batch gave.
#[derive(Default, Archive, Serialize, Deserialize)]
pub struct PassOutputs {
    pub figures: Figures,
    /// In the order of the passes.
    pub readings: Vec<Reading>,
}

/// An output of one pass, copied to the host.
#[derive(Archive, Serialize, Deserialize)]
pub struct Reading {
    pub id: ReadingId,
    pub integers: Vec<i64>,
    pub floats: Vec<f32>,
}

#[derive(Archive, Serialize, Deserialize)]
pub struct StepReport {
    pub outputs: PassOutputs,
    /// The sum of squares of each weight's gradient, as far as it lies in the stage's shard.
    pub gradient_squares: Vec<(String, f64)>,
}

/// Sums of squares over the part of a weight that lies in a stage's shard.
#[derive(Clone, Copy, Default, Archive, Serialize, Deserialize)]
pub struct WeightSquares {
    /// Before the update.
    pub weight: f64,
    pub gradient: f64,
    pub update: f64,
}

/// A snapshot stays in its stage's process, so from another process this is `None`.
#[derive(Archive, Serialize, Deserialize)]
pub struct LocalSnapshot(#[rkyv(with = Skip)] pub Option<Snapshot>);

#[derive(Clone, Copy, Default, Archive, Serialize, Deserialize)]
pub struct Status {
    pub activity: Activity,
    pub waiting_for: Option<Party>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
pub enum Activity {
    #[default]
    Loading,
    Training(PassId),
    Evaluating(PassId),
    Reducing {
        step: u64,
    },
    Updating {
        step: u64,
    },
    Copying,
}

/// One pass of one micro-batch through one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub struct PassId {
    pub entry: EntryId,
    /// For an entry that does not train, this is the step whose update came last.
    pub step: u64,
    pub action: Action,
}

#[derive(Clone, Copy, Archive, Serialize, Deserialize)]
pub enum Party {
    Stage(StageName),
    Coordinator,
}

// Between processes.

/// From the coordinator, to every other process.
#[derive(Archive, Serialize, Deserialize)]
pub enum ProcessCommand {
    Command(Command),
    UpdateDecision(UpdateDecision),
    /// The step or the evaluation that is under way is being dropped.
    SkipPasses,
    /// This batch will probably be the next to train on.
    PrepareBatch(BatchSpec),
    FeedBatch(BatchSpec),
    /// Looks for numbers that are not finite in the last snapshot. The reply is [`Examined`].
    ExamineSnapshot,
    /// Writes the last snapshot into the draft of this name. The reply is [`Written`].
    WriteSnapshot {
        draft: String,
        step: u64,
    },
    ReleaseSnapshot,
}

/// What any process needs to build its own part of a [`Batch`], so that no data passes between them.
#[derive(Clone, PartialEq, Archive, Serialize, Deserialize)]
pub struct BatchSpec {
    /// By micro-batch.
    pub entries: Vec<EntryId>,
    /// Which of the job's datasets the rows are from.
    pub mode: Mode,
    pub rows: Vec<usize>,
    /// The tokens that the rows are cut to, if the entry takes shorter rows than the data's.
    pub tokens: Option<usize>,
    /// The key of the step's random numbers.
    pub key: i64,
    pub counts: BatchCounts,
}

/// From a process's stages, each after the stage's number.
#[derive(Archive, Serialize, Deserialize)]
pub struct Reports(pub Vec<(usize, Report)>);

#[derive(Archive, Serialize, Deserialize)]
pub enum Report {
    Status(Status),
    Reply(Reply),
    Spans(Vec<RelativeSpan>),
}

/// The name of a tensor that is not finite, if the process has one.
#[derive(Archive, Serialize, Deserialize)]
pub struct Examined(pub Option<String>);

#[derive(Archive, Serialize, Deserialize)]
pub struct Written(pub Vec<Share>);

/// A span whose times count from an epoch, since machines share no clock.
#[derive(Archive, Serialize, Deserialize)]
pub struct RelativeSpan {
    label: SpanLabel,
    start: Duration,
    end: Duration,
}

impl RelativeSpan {
    pub fn since(epoch: Instant, Span { label, start, end }: Span) -> Self {
        Self { label, start: start - epoch, end: end - epoch }
    }

    pub fn after(&self, epoch: Instant) -> Span {
        Span { label: self.label, start: epoch + self.start, end: epoch + self.end }
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Loading => write!(f, "start-up"),
            Self::Training(PassId { step, action: Action { pass, micro_batch, .. }, .. }) => {
                let pass = match pass {
                    Pass::Forward => "forward",
                    Pass::Backward => "backward",
                    Pass::WeightGradient => "weight gradient",
                };
                write!(f, "the {pass} pass of micro-batch {micro_batch} in step {step}")
            }
            Self::Evaluating(PassId { action, .. }) => {
                write!(f, "the evaluation of micro-batch {}", action.micro_batch)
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
