//! Training itself: a coordinator actor, an actor for each stage, and the links between them.
//!
//! ```text
//!            ┌──────────── Coordinator ────────────┐     actix mailboxes: what to do next
//!   batches  │  verdicts ▼            ▲ events     │
//!            Stage 0  ⇄  Stage 1  ⇄  …  ⇄  Stage p−1     crossbeam channels: parcels of tensors
//! ```
//!
//! A [`Problem`] joins a model to its data and loss. A [`Setup`] adds the plan for running it, and an
//! [`Engine`] is that plan running. Actors share nothing that changes. In a job of several
//! processes, the first has the engine, and each of the others runs its stages through [`follow`].

mod binding;
mod coordinator;
mod courier;
mod crew;
mod culprit;
mod datasets;
mod deadline;
mod error;
#[cfg(debug_assertions)]
mod faults;
mod feed;
mod follower;
mod inspector;
mod intake;
mod lanes;
mod lengths;
mod link;
mod messages;
mod next_token;
mod pipeline;
mod planning;
mod post;
mod problem;
mod profile;
mod proof;
mod ranges;
mod recorder;
mod sampling;
mod scale;
mod setup;
mod shares;
mod snapshot;
mod stage;
mod standalone;
mod state;
mod tickets;
mod timesheet;
mod worker;

use actix::{Actor, Addr, Handler, Message, System, SystemRunner};
use coordinator::Coordinator;
pub use coordinator::Outcome;
pub use error::{ProblemError, TrainError};
pub use follower::follow;
pub use intake::Intake;
pub use problem::Problem;
pub use profile::{Timing, profile};
pub use proof::proven_route;
pub use recorder::{Recorder, Stop};
pub use sampling::{Sampler, Sampling, TextInputs};
pub use setup::{Precision, Settings, Setup};
pub use state::{Fingerprints, Position, Saved, Start, model_fingerprint, weights_of};

use crate::checkpoint::{EvalRecord, Run, StepRecord};
use crate::data::Dataset;
use crate::observe::Metrics;
pub use crate::panics::{catch_panic, quieten_caught_panics};
use crate::tensor::file::Tensors;

/// A running pipeline. Each method sends one message to the coordinator, and waits for its answer.
/// After an error the stages have been cancelled, and every later call fails.
pub struct Engine {
    coordinator: Addr<Coordinator>,
    system: SystemRunner,
}

impl Engine {
    /// Opens the devices, proves the links, and loads each stage's programs and state.
    pub fn start(setup: Setup, start: Start, metrics: &Metrics) -> Result<Self, TrainError> {
        let system = System::new();
        let coordinator =
            system.block_on(async { Coordinator::new(setup, start, metrics).map(Actor::start) })?;
        Ok(Self { coordinator, system })
    }

    /// Takes so many steps, and leaves no record of them but the one that it returns.
    pub fn steps(&self, count: u64) -> Result<Vec<StepRecord>, TrainError> {
        self.ask(coordinator::Steps(count))
    }

    /// Takes one step on a batch that an [`Intake`] has admitted, and reads none of the job's rows.
    pub fn step_on(&self, batch: Dataset) -> Result<StepRecord, TrainError> {
        self.ask(coordinator::StepOn(batch))
    }

    /// Over every row of the problem's evaluation data, or of what an [`Intake`] has admitted.
    pub fn evaluate(&self, data: &Dataset) -> Result<EvalRecord, TrainError> {
        self.ask(coordinator::Evaluate(data.clone()))
    }

    /// Writes a checkpoint, and says whether it is sound enough to take the place of older ones.
    pub fn save(&self, run: Run, fingerprints: Fingerprints) -> Result<bool, TrainError> {
        self.ask(coordinator::Save(run, fingerprints))
    }

    /// The values of the weights that have been trained.
    pub fn weights(&self) -> Result<Tensors, TrainError> {
        self.ask(coordinator::Weights)
    }

    /// Trains to the end of the job or until `stop`, with evaluations and checkpoints on the way.
    pub fn train(&self, recorder: Recorder, stop: Stop) -> Result<Outcome, TrainError> {
        self.ask(coordinator::Train { recorder, stop })
    }

    fn ask<M>(&self, message: M) -> M::Result
    where
        M: Message<Result: Send> + Send + 'static,
        Coordinator: Handler<M>,
    {
        self.system.block_on(self.coordinator.send(message)).expect("the coordinator is running")
    }
}
