//! `troupe export`.

use std::path::PathBuf;

use clap::Args;

use super::output::Result;
use crate::console::say;
use crate::job::Override;
use crate::model::Foreign;
use crate::run::RunAt;
use crate::runner::{ExportForm, StoredRun};

#[derive(Args)]
pub struct ExportCommand {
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

impl ExportCommand {
    pub fn run(self) -> Result {
        let run = StoredRun::open_best(&self.run, &self.overrides)?;
        let form = if self.adapter { ExportForm::Adapter } else { ExportForm::Model };
        let foreign = if self.overwrite { Foreign::Replaced } else { Foreign::Refused };
        run.export(form, &self.to, foreign)?;
        say(format_args!("wrote step {} to {}", run.checkpoint.step(), self.to.display()));
        Ok(())
    }
}
