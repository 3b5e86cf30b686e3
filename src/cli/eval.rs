//! `troupe eval`.

use std::path::PathBuf;

use clap::Args;

use super::output::{Result, print};
use crate::data::Files;
use crate::job::Override;
use crate::run::RunAt;
use crate::runner::{StoredRun, failed};

#[derive(Args)]
pub struct EvalCommand {
    /// The run folder; the newest checkpoint unless a step is given.
    #[arg(value_name = "RUN[@STEP]")]
    run: RunAt,
    /// The data to evaluate on [default: the job's `data.eval`].
    #[arg(long, value_name = "FILE")]
    data: Vec<PathBuf>,
    /// Overrides a key of the run's job, such as `pipeline.devices`.
    #[arg(long = "set", value_name = "TABLE.KEY=VALUE")]
    overrides: Vec<Override>,
}

impl EvalCommand {
    pub fn run(self) -> Result {
        let run = StoredRun::open(&self.run, &self.overrides)?;
        let files = Some(Files::new(self.data)).filter(|files| !files.is_empty());
        let record = run.start_evaluating(files)?.evaluate().map_err(failed)?;
        print(serde_json::to_string(&record).expect("it holds only numbers"))
    }
}
