//! A running job, with the loop left to the program.

use std::collections::BTreeMap;
use std::path::Path;

use ndarray::ArrayD;

use super::Result;
use super::batch::Batch;
use crate::job::JobSource;
use crate::model::Foreign;
use crate::run::{EvalRecord, RunFolder, StepRecord};
use crate::runner::RunningJob;

/// A job whose stages are running, each on its own thread and device. Dropping it stops them.
///
/// A trainer may be moved to another thread. Every method blocks, so none should be called from
/// asynchronous code. A batch that is refused changes nothing, but once a stage has failed, every
/// later call fails.
pub struct Trainer(pub(super) RunningJob);

impl Trainer {
    /// Starts the job in this file, from its model's own weights. [`Options`](crate::Options) has
    /// other ways.
    pub fn load(job: impl AsRef<Path>) -> Result<Self> {
        RunningJob::load(JobSource::file(job.as_ref()).load()?, None).map(Self)
    }

    /// The steps taken so far, which include skipped ones and those of the checkpoint that the
    /// trainer began from.
    pub fn steps_done(&self) -> u64 {
        self.0.steps_done()
    }

    /// The steps until the end of the job, on which the learning rate's schedule depends.
    pub fn steps_left(&self) -> u64 {
        self.0.steps_left()
    }

    /// Takes this number of steps on the job's own data, as `troupe train` would.
    pub fn train(&mut self, steps: u64) -> Result<Vec<StepRecord>> {
        self.0.train(steps)
    }

    /// Takes one step on a batch of `train.batch_size` rows, shaped like those of the job's data.
    pub fn step(&mut self, batch: &Batch) -> Result<StepRecord> {
        self.0.step_on(batch.0.clone())
    }

    /// Evaluates on the job's `data.eval`, with dropout off.
    pub fn evaluate(&self) -> Result<EvalRecord> {
        self.0.evaluate()
    }

    /// Evaluates on any number of rows, shaped like those of `data.eval` or else of `data.train`.
    pub fn evaluate_on(&self, rows: &Batch) -> Result<EvalRecord> {
        self.0.evaluate_on(rows.0.clone())
    }

    /// A copy of the weights that training changes, by their names in the model.
    pub fn weights(&self) -> Result<BTreeMap<String, ArrayD<f32>>> {
        self.0.weights()
    }

    /// Saves a checkpoint in the folder `run`, for [`Options::resume`](crate::Options::resume) and
    /// for the commands, and retires old ones as `[checkpoint]` says. The folder must be new, or its
    /// newest checkpoint the one that this trainer last saved or began from.
    pub fn checkpoint(&mut self, run: impl AsRef<Path>) -> Result<()> {
        self.0.checkpoint(&RunFolder::new(run.as_ref()))
    }

    /// Writes the model as it is now, with any adapters merged: an ONNX file or a Hugging Face
    /// folder, whichever the job began with, and as its `[output]` says.
    ///
    /// It replaces only a model that this trainer wrote, or the run that it last saved in or began
    /// from. Other files in a folder stay.
    pub fn export(&self, to: impl AsRef<Path>) -> Result<()> {
        self.0.export(to.as_ref(), Foreign::Refused)
    }

    /// As [`Trainer::export`], but it replaces any model at that path.
    pub fn export_overwriting(&self, to: impl AsRef<Path>) -> Result<()> {
        self.0.export(to.as_ref(), Foreign::Replaced)
    }
}
