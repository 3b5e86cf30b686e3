//! The arguments that name a job, which several commands take.

use std::path::PathBuf;

use clap::Args;

use super::output::Result;
use crate::job::{JobSource, Override, PlannedJob, ResolvedJob};
use crate::model::Init;

#[derive(Args)]
pub struct JobArguments {
    /// The job file.
    pub job: PathBuf,
    /// Overrides a key of the job file. The value is TOML, or else a bare string.
    #[arg(long = "set", value_name = "TABLE.KEY=VALUE")]
    overrides: Vec<Override>,
}

impl JobArguments {
    pub fn source(&self) -> JobSource {
        JobSource::file(&self.job).with(self.overrides.clone())
    }

    /// The job as it would be trained on this machine.
    pub fn plan(&self) -> Result<PlannedJob> {
        let job = self.source().load()?;
        let placement = job.placement()?;
        Ok(job.resolve()?.plan_training(&placement)?)
    }

    /// The job and its data. A Hugging Face model's weights are neither fetched nor read.
    pub fn resolve_for_data(&self) -> Result<ResolvedJob> {
        let mut job = self.source().load()?;
        if job.model.path.as_ref().is_none_or(|path| path.is_dir()) {
            job.model.init = Init::Random;
        }
        Ok(job.resolve()?)
    }
}
