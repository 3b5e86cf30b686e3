//! `troupe export`.

use std::fs;
use std::path::PathBuf;

use clap::Args;
use serde::Deserialize;

use super::{Result, open_run};
use crate::console::say;
use crate::job::{Job, Override, adopt_adapters, open_ledger};
use crate::model::{Destination, Foreign, Ledger};
use crate::run::{RunAt, RunFolder};
use crate::runtime::weights_of;
use crate::train::Precision;

#[derive(Args)]
pub struct Export {
    /// The run folder; unless a step is given, the newest checkpoint, or the job's `checkpoint.best`.
    #[arg(value_name = "RUN[@STEP]")]
    run: RunAt,
    /// The ONNX file or the Hugging Face folder to write.
    #[arg(long, value_name = "PATH")]
    to: PathBuf,
    /// Writes a peft adapter, in place of the model with its adapters merged.
    #[arg(long)]
    adapter: bool,
    /// Replaces a model that this run did not write. Other files in its folder stay.
    #[arg(long)]
    overwrite: bool,
    /// Overrides a key of the run's job, such as `model.path` if the model has moved.
    #[arg(long = "set", value_name = "TABLE.KEY=VALUE")]
    overrides: Vec<Override>,
}

impl Export {
    pub fn run(self) -> Result {
        let (mut job, mut checkpoint) = open_run(&self.run, &self.overrides)?;
        if let (None, Some(figure)) = (self.run.step, job.checkpoint.best) {
            checkpoint = self.run.folder.open(self.run.folder.best_step(figure)?)?;
        }
        let mut model = job.open_model()?;
        let trained = weights_of(&checkpoint)?;
        adopt_adapters(&mut model, &job, &checkpoint, &trained)?;

        let folder = &self.run.folder;
        // A run that cannot be written to can still be exported.
        let ledger = open_ledger(folder, &model).unwrap_or_else(|_| Ledger::of(folder.path()));
        let foreign = if self.overwrite { Foreign::Replaced } else { Foreign::Refused };
        let to = Destination { path: &self.to, ledger: Some(&ledger), foreign };
        match self.adapter {
            true => model.write_adapter(&trained, &to)?,
            false => model.write(&trained, precision(folder, &job).dtype(), &to)?,
        }
        say(format_args!("wrote step {} to {}", checkpoint.step(), self.to.display()));
        Ok(())
    }
}

/// The precision that the run trained in, which its job may have left to the devices.
fn precision(folder: &RunFolder, job: &Job) -> Precision {
    #[derive(Deserialize)]
    struct Plan {
        precision: Precision,
    }
    let plan = fs::read(folder.plan()).ok().and_then(|json| serde_json::from_slice(&json).ok());
    plan.map_or(job.train.precision, |plan: Plan| plan.precision)
}
