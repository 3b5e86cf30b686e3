//! A run's job and one of its checkpoints, read back to be evaluated, sampled from or exported.

use std::path::Path;

use miette::miette;

use super::error::Result;
use super::overview::stored_precision;
use super::record::{ledger_for_exports, require_outside_private_folders};
use super::running::RunningJob;
use crate::console::say;
use crate::data::{Dataset, Evaluation, Files};
use crate::job::{Job, JobSource, Override, adopt_adapters, require_same_model};
use crate::model::{Destination, Foreign, Model};
use crate::run::{Checkpoint, RunAt, RunFolder};
use crate::runtime::{Saved, Start, weights_of};
use crate::tensor::file::Tensors;

/// A checkpoint and its run's job. It takes no lock, so the run may still be training.
pub struct StoredRun {
    folder: RunFolder,
    pub job: Job,
    pub checkpoint: Checkpoint,
}

/// The model that a run began with, and the weights that a checkpoint has in place of its own.
pub struct TrainedModel {
    /// It has the checkpoint's adapters, if there are any.
    pub model: Model,
    pub trained: Tensors,
}

/// What an export writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExportForm {
    /// The whole model, with any adapters merged.
    Model,
    /// A peft adapter alone.
    Adapter,
}

impl StoredRun {
    /// Opens the checkpoint that `run` names, or else the newest. `overrides` change the run's job.
    pub fn open(run: &RunAt, overrides: &[Override]) -> Result<Self> {
        let folder = run.folder.clone();
        if folder.path().is_file() {
            let help = "name the folder that `troupe train` wrote, such as `runs/job`";
            let path = folder.path().display();
            return Err(miette!(help = help, "{path} is a file, not a run folder").into());
        }
        let checkpoint = run.open()?;
        let mut job = JobSource::file(folder.job()).with(overrides.to_vec()).read()?;
        if !overrides.is_empty() {
            let stored = Job::of_run(&folder)?;
            if job.model.quantize != stored.model.quantize {
                let help = "a checkpoint is read on the base that it was trained on";
                return Err(miette!(help = help, "`--set` cannot change `model.quantize`").into());
            }
            job.inherit_held_out_rows(&stored);
        }
        Self::at(folder, job, checkpoint)
    }

    /// Has `job` open its model as the one that `checkpoint` was trained on.
    fn at(folder: RunFolder, mut job: Job, checkpoint: Checkpoint) -> Result<Self> {
        let Saved { fingerprints, .. } = checkpoint.state()?;
        job.model.quantized_in_checkpoint = Some(fingerprints.quantized);
        Ok(Self { folder, job, checkpoint })
    }

    /// As [`Self::open`], but with no step given it takes the job's `checkpoint.best`, if it has one.
    pub fn open_best(run: &RunAt, overrides: &[Override]) -> Result<Self> {
        let stored = Self::open(run, overrides)?;
        let (None, Some(figure)) = (run.step, stored.job.checkpoint.best) else {
            return Ok(stored);
        };
        let best = run.folder.open(run.folder.best_step(figure)?)?;
        Self::at(stored.folder, stored.job, best)
    }

    pub fn trained_model(&self) -> Result<TrainedModel> {
        let mut model = self.job.open_model()?;
        let trained = weights_of(&self.checkpoint)?;
        adopt_adapters(&mut model, &self.job, &self.checkpoint, &trained)?;
        Ok(TrainedModel { model, trained })
    }

    /// Writes the checkpoint to `path`. `foreign` decides the fate of a model there that this run did
    /// not write.
    pub fn export(&self, form: ExportForm, path: &Path, foreign: Foreign) -> Result<()> {
        require_outside_private_folders(path)?;
        let TrainedModel { model, trained } = self.trained_model()?;
        let folder = &self.folder;
        let ledger = ledger_for_exports(folder, &model);
        let to = Destination { path, ledger: &ledger, foreign };
        match form {
            ExportForm::Adapter => model.write_adapter(&trained, &to)?,
            ExportForm::Model => {
                let precision = stored_precision(folder).unwrap_or(self.job.train.precision);
                model.write(&trained, precision.dtype(), &to)?
            }
        }
        if form == ExportForm::Adapter || !model.is_merged() {
            model.base_advice().iter().for_each(say);
        }
        Ok(())
    }

    /// Starts stages that can only evaluate the checkpoint, on `files` or else on the job's `data.eval`.
    pub fn start_evaluating(self, files: Option<Files>) -> Result<RunningJob> {
        let job = only_evaluating(self.job, files)?.resolve_with(|problem| {
            if problem.evaluation.is_none() {
                problem.evaluate_on_training_data();
            }
        })?;
        if let Some(summary) = job.problem().evaluation.as_ref().and_then(Dataset::summary) {
            say(format_args!("note: {summary}"));
        }
        require_same_model(&self.checkpoint, &job.problem().model)?;
        let placement = job.placement_of_one_replica()?;
        RunningJob::unobserved(job.plan(&placement)?, Start::at(&self.checkpoint)?)
    }
}

/// A job that trains nothing, so that no weight needs state. Only a held-out share needs the training
/// data, so files to evaluate on take its place.
fn only_evaluating(mut job: Job, files: Option<Files>) -> Result<Job> {
    let help = "name some with `--data FILE`";
    let missing = || miette!(help = help, "the run's job has no evaluation data");
    let data = files.map(Evaluation::Files).or(job.data.eval.clone()).ok_or_else(missing)?;
    if let Evaluation::Files(files) = data {
        job.data.train = files.resolve("--data", Path::new("."))?;
        job.data.eval = None;
    }
    job.data = job.data.resolve(Path::new("."))?;
    job.pipeline.measure = false;
    job.metrics.inspect_every = None;
    job.train.patience = None;
    job.checkpoint.best = None;
    job.model.freeze = vec!["*".into()];
    Ok(job)
}
