//! A running plan: the stage actors, the links between them, and their supervision.
//!
//! ```text
//!            ┌──────────── Supervisor ─────────────┐     actix mailboxes: what to do next
//!   batches  │  decisions ▼           ▲ events     │
//!            Stage 0  ⇄  Stage 1  ⇄  …  ⇄  Stage p−1     crossbeam channels: tensors
//! ```
//!
//! Start at `protocol`, which has every message. The runtime knows no job, loss or optimizer.

mod deadline;
mod deployment;
mod error;
mod link;
mod local_stages;
mod protocol;
mod rehearsal;
mod save;
mod stage;
mod state;
mod stop;
mod supervisor;

pub use deployment::{Deployment, open_device};
pub use error::TrainError;
pub use link::{collective_speeds, proven_route, route_speed};
pub use local_stages::LocalStages;
pub use protocol::{
    Batch, BatchSpec, BeginRun, Command, Evaluate, Event, Examined, LocalSnapshot, Outcome,
    ProcessCommand, Reading, RelativeSpan, Reply, Report, ReportWeights, Reports, RunForward,
    RunStep, Save, Status, StepOn, StepReport, Steps, TakeSnapshot, Train, UpdateDecision,
    WeightSquares, Weights, Written,
};
pub use rehearsal::{Rehearsal, Timing};
pub use save::{OwnShares, Shares};
pub use state::{
    Fingerprints, LossScale, Position, Saved, Snapshot, Start, model_fingerprint, weight_named,
    weights_of,
};
pub use stop::Stop;
pub use supervisor::Supervisor;
