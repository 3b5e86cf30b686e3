//! What a program sees of troupe: a job that it trains a step at a time. The commands train and
//! evaluate through it too.

mod batch;
mod error;
mod options;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use batch::{Batch, Element};
pub use error::{Error, Result};
use miette::miette;
use ndarray::ArrayD;
pub use options::Options;

use crate::data::Dataset;
use crate::graph::Mode;
use crate::job::Job;
use crate::model::{Destination, Foreign};
use crate::observe::Metrics;
use crate::run::{Claim, EvalRecord, Run, RunFolder, Standings, StepRecord};
use crate::runtime::{Fingerprints, Start, Stop, TrainError};
use crate::train::{BatchValidator, Engine, Outcome, Recorder, Setup};

/// A job whose stages are running, each on its own thread and device. Dropping it stops them.
///
/// Every method blocks, and none may be called from asynchronous code. A batch that is refused
/// changes nothing, but once a stage has failed, every later call fails.
pub struct Trainer {
    job: Job,
    setup: Setup,
    engine: Engine,
    steps_done: u64,
    /// The checkpoint that it last wrote or began from, and the steps since.
    saved: Option<PathBuf>,
    unsaved: Vec<StepRecord>,
    /// Both take time to make, and many programs need neither.
    validator: OnceCell<BatchValidator>,
    fingerprints: Option<Fingerprints>,
}

impl Trainer {
    /// Starts the job in this file, from its model's own weights. [`Options`] has other ways.
    pub fn load(job: impl AsRef<Path>) -> Result<Self> {
        Options::new().load(job)
    }

    /// Those of any checkpoint that it began from included, and skipped ones too.
    pub fn steps_done(&self) -> u64 {
        self.steps_done
    }

    /// Until the end of the job, on which the learning rate's schedule depends.
    pub fn steps_left(&self) -> u64 {
        self.setup.steps.saturating_sub(self.steps_done)
    }

    /// Takes so many steps on the job's own data, as `troupe train` would.
    pub fn train(&mut self, steps: u64) -> Result<Vec<StepRecord>> {
        self.require_left(steps)?;
        let records = self.engine.steps(steps)?;
        self.steps_done += steps;
        self.unsaved.extend(&records);
        Ok(records)
    }

    /// Takes one step on a batch of `train.batch_size` rows, shaped like those of the job's data.
    pub fn step(&mut self, batch: &Batch) -> Result<StepRecord> {
        self.require_left(1)?;
        let record = self.engine.step_on(self.admit(Mode::Training, batch)?)?;
        self.steps_done += 1;
        self.unsaved.push(record);
        Ok(record)
    }

    /// Evaluates on the job's `data.eval`, with dropout off.
    pub fn evaluate(&self) -> Result<EvalRecord> {
        let missing = || miette!(help = "set `data.eval`", "the job has no evaluation data");
        Ok(self.engine.evaluate(self.setup.problem.evaluation.as_ref().ok_or_else(missing)?)?)
    }

    /// Evaluates on any number of rows, shaped like those of `data.eval` or else of `data.train`.
    pub fn evaluate_on(&self, rows: &Batch) -> Result<EvalRecord> {
        Ok(self.engine.evaluate(&self.admit(Mode::Evaluation, rows)?)?)
    }

    /// A copy of the weights that training changes, by their names in the model.
    pub fn weights(&self) -> Result<BTreeMap<String, ArrayD<f32>>> {
        let weights = self.engine.weights()?.into_iter();
        Ok(weights.map(|(name, values)| (name, values.floats())).collect())
    }

    /// Saves a checkpoint in the folder `run`, for [`Options::resume`] and for the commands, and
    /// retires old ones as `[checkpoint]` says. The folder must be new, or its newest checkpoint the
    /// one that this trainer last saved or began from.
    pub fn checkpoint(&mut self, run: impl AsRef<Path>) -> Result<()> {
        let (folder, step) = (RunFolder::new(run.as_ref()), self.steps_done);
        let run = self.claim(&folder)?.begin()?;
        if run.newest_checkpoint() == Some(step) {
            return Ok(());
        }
        self.job.keep_model_in(&folder, &self.setup.problem.model)?;
        if self.steps_left() == 0 {
            // So a model beside the last checkpoint is never that of a shorter run.
            run.remove_model()?;
        }
        run.write_job(&self.job.to_record()?)?;
        self.unsaved.iter().try_for_each(|record| run.log_step(record))?;
        let fingerprints = self
            .fingerprints
            .take()
            .map_or_else(|| self.job.fingerprints(&self.setup.problem), Ok)?;
        let is_sound =
            self.engine.save(run.clone(), self.fingerprints.insert(fingerprints).clone())?;
        (self.saved, self.unsaved) = (folder.checkpoint(step).canonicalize().ok(), Vec::new());
        if is_sound {
            let standings = Standings::read(&folder, self.job.checkpoint.best, step)?;
            run.prune(&self.job.checkpoint, self.setup.steps, &standings)?;
        }
        Ok(())
    }

    /// Writes the model as it is now, with any adapters merged: an ONNX file or a Hugging Face
    /// folder, whichever the job began with, and as its `[output]` says. It replaces any model at
    /// that path. Other files in a folder stay.
    pub fn export(&self, to: impl AsRef<Path>) -> Result<()> {
        let to = Destination { path: to.as_ref(), ledger: None, foreign: Foreign::Replaced };
        let Setup { problem, precision, .. } = &self.setup;
        Ok(problem.model.write(&self.engine.weights()?, precision.dtype(), &to)?)
    }

    pub(crate) fn start(
        job: Job,
        setup: Setup,
        start: Start,
        metrics: &Metrics,
    ) -> std::result::Result<Self, TrainError> {
        let saved = start.checkpoint.as_ref().and_then(|saved| saved.path().canonicalize().ok());
        let (steps_done, engine) =
            (start.position.step, Engine::start(setup.clone(), start, metrics)?);
        let (unsaved, validator, fingerprints) = Default::default();
        Ok(Self { job, setup, engine, steps_done, saved, unsaved, validator, fingerprints })
    }

    /// One that serves no metrics.
    pub(crate) fn unobserved(job: Job, setup: Setup, start: Start) -> Result<Self> {
        let metrics = Metrics::unobserved(&setup.plan)?;
        Ok(Self::start(job, setup, start, &metrics)?)
    }

    /// Trains to the end of the job or until `stop`, and leaves all that a `run` should hold.
    pub(crate) fn finish(
        &self,
        run: Run,
        fingerprints: Fingerprints,
        metrics: &Metrics,
        stop: Stop,
    ) -> Result<Outcome> {
        let (Job { checkpoint, train, .. }, steps) = (&self.job, self.steps_done..self.setup.steps);
        let recorder = Recorder::new(
            run,
            checkpoint.clone(),
            fingerprints,
            steps,
            train.patience,
            metrics.run(),
        )?;
        Ok(self.engine.train(recorder, stop)?)
    }

    fn require_left(&self, steps: u64) -> Result<()> {
        let (done, all) = (self.steps_done, self.setup.steps);
        let past = || {
            miette!(
                help = "raise `train.steps`",
                "the job has {all} steps and has taken {done}, so it cannot take {steps} more"
            )
        };
        Ok((steps <= self.steps_left()).then_some(()).ok_or_else(past)?)
    }

    fn admit(&self, mode: Mode, batch: &Batch) -> Result<Dataset> {
        let validator = match self.validator.get() {
            Some(validator) => validator,
            None => BatchValidator::new(&self.setup)
                .map(|validator| self.validator.get_or_init(|| validator))?,
        };
        Ok(validator.admit(mode, batch.0.clone())?)
    }

    /// Fails if saving in `folder` would write into another run.
    fn claim(&self, folder: &RunFolder) -> Result<Claim> {
        let (claim, own_job) = (folder.claim()?, self.job.to_toml()?);
        let is_own = match claim.checkpoint() {
            Some(newest) => self.saved.is_some() && newest.path().canonicalize().ok() == self.saved,
            None => folder.model().is_none() && folder.read_job()?.is_none_or(|job| job == own_job),
        };
        let help = "choose another folder, or go on from that run with `Options::resume`";
        let foreign = || miette!(help = help, "{} holds another run", folder.path().display());
        Ok(is_own.then_some(claim).ok_or_else(foreign)?)
    }
}
