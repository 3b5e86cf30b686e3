//! `troupe prepare`.

use clap::Args;

use super::arguments::JobArguments;
use super::output::{Result, print};
use crate::runner::data_reports;

#[derive(Args)]
pub struct PrepareCommand {
    #[command(flatten)]
    job: JobArguments,
}

impl PrepareCommand {
    pub fn run(self) -> Result {
        let job = self.job.resolve_for_data()?;
        let problem = job.problem();
        let reports = data_reports(&problem.training, problem.evaluation.as_ref());
        match reports.is_empty() {
            true => print("nothing to prepare: safetensors and NumPy columns are used as they are"),
            false => print(reports.join("\n")),
        }
    }
}
