//! A running pipeline, as its owner sees it.

use actix::{Actor, Addr, Handler, Message, System, SystemRunner};

use super::coordinator::{self, Coordinator, Outcome};
use super::recorder::Recorder;
use super::setup::Setup;
use crate::data::Dataset;
use crate::observe::Metrics;
use crate::run::{EvalRecord, Run, StepRecord};
use crate::runtime::{Fingerprints, Start, Stop, TrainError};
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

    /// Takes one step on a batch that an [`BatchValidator`] has admitted, and reads none of the job's rows.
    pub fn step_on(&self, batch: Dataset) -> Result<StepRecord, TrainError> {
        self.ask(coordinator::StepOn(batch))
    }

    /// Over every row of the problem's evaluation data, or of what an [`BatchValidator`] has admitted.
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
