//! What a run folder keeps of its job, so that the run can be resumed and exported later.

use std::path::Path;

use miette::{IntoDiagnostic, WrapErr};

use super::error::Result;
use crate::job::{ResolvedJob, run_of_job};
use crate::model::{Ledger, Model};
use crate::run::{Run, RunFolder};

/// A job that is known to fit in a run's job.toml.
pub(super) struct JobRecord<'a> {
    job: &'a ResolvedJob,
    toml: String,
}

impl<'a> JobRecord<'a> {
    pub fn new(job: &'a ResolvedJob) -> Result<Self> {
        Ok(Self { job, toml: job.to_record()? })
    }

    /// Makes this the job of `run`, which also keeps the files that could change under it.
    ///
    /// A model beside the last checkpoint marks a run as finished. So if the job `is_at_its_end`, any
    /// model is removed first: it may be that of a shorter job.
    pub fn write(&self, run: &Run, is_at_its_end: bool) -> Result<()> {
        let model = &self.job.problem().model;
        open_ledger(run.folder(), model)?;
        let is_another_runs = self.job.model.path.as_deref().is_some_and(is_output_of_a_run);
        model.keep_in(run.folder().path(), is_another_runs)?;
        if is_at_its_end {
            run.remove_model()?;
        }
        Ok(run.write_job(&self.toml)?)
    }
}

/// The list of the files that the run in `folder` has written, which alone it may replace.
pub(super) fn open_ledger(folder: &RunFolder, model: &Model) -> Result<Ledger> {
    let ledger = Ledger::of(folder.path());
    let opened = model.open_ledger(&ledger, &folder.outputs());
    opened
        .into_diagnostic()
        .wrap_err_with(|| format!("cannot write in {}", folder.path().display()))?;
    Ok(ledger)
}

/// Whether `path` is a run's trained model, which that run replaces if it is made longer.
fn is_output_of_a_run(path: &Path) -> bool {
    let mut paths = path.canonicalize().into_iter().chain([path.into()]);
    paths.any(|path| {
        let run = run_of_job(&RunFolder::new(path.with_file_name("")).job());
        run.is_some_and(|run| run.outputs().contains(&path))
    })
}
