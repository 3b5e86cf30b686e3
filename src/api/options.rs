//! How a job file becomes a [`Trainer`].

use std::path::{Path, PathBuf};

use miette::miette;

use super::Trainer;
use super::batch::Batch;
use super::error::Result;
use crate::job::{Job, Override};
use crate::run::{Claim, RunFolder};
use crate::runtime::Start;

/// Stands for the files of a job whose rows a program gave, in messages and in a run's job.toml.
const ROWS_IN_MEMORY: &str = "data.train='the rows in memory'";

/// What to change about a job as it is loaded.
///
/// ```no_run
/// let options = troupe::Options::new().set("optimizer.lr=3e-4").resume("runs/mine");
/// let trainer = options.load("job.toml")?;
/// # Ok::<(), troupe::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    overrides: Vec<String>,
    rows: Option<Batch>,
    run: Option<PathBuf>,
}

impl Options {
    /// The job as its file has it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Overrides a key, as `--set table.key=value` does.
    pub fn set(mut self, setting: impl Into<String>) -> Self {
        self.overrides.push(setting.into());
        self
    }

    /// Takes these rows in place of `data.train`, so that the job needs no `[data]`. If every step
    /// brings its own batch, one row is enough to show the columns' shapes.
    pub fn rows(self, rows: Batch) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// Goes on from the newest sound checkpoint in the folder `run`, if it has one. The job may
    /// differ from that run's only in what cannot change the result.
    pub fn resume(self, run: impl Into<PathBuf>) -> Self {
        Self { run: Some(run.into()), ..self }
    }

    /// Reads the job file, its model and its data, plans the split, and starts the stages.
    pub fn load(self, job: impl AsRef<Path>) -> Result<Trainer> {
        let mut job = self.job(job.as_ref())?;
        let folder = self.run.map(RunFolder::new).filter(|folder| folder.job().exists());
        let claim = folder.as_ref().map(RunFolder::claim).transpose()?;
        let resumed = folder.as_ref().zip(claim.as_ref().and_then(Claim::checkpoint));
        if let Some((folder, _)) = resumed {
            job.inherit(&Job::load(&folder.job(), &[])?);
        }

        let (placement, mut problem) = (job.placement()?, job.problem()?);
        problem.always_evaluates = true;
        let setup = job.training_setup(problem, &placement)?;
        let Some((folder, checkpoint)) = resumed else {
            setup.optimizer.schedule.check_length(setup.steps)?;
            return Trainer::unobserved(job, setup, Start::default());
        };
        let fingerprints = job.fingerprints(&setup.problem)?;
        if let Some(changes) =
            job.changes_to_run((folder, Some(checkpoint)), &setup, &fingerprints)?
        {
            return Err(miette!(
                help = "put the job back as it was, or use another folder",
                "{changes}"
            )
            .into());
        }
        Trainer::unobserved(job, setup, Start::at(checkpoint)?)
    }

    fn job(&self, path: &Path) -> Result<Job> {
        let rows = self.rows.as_ref().map(|_| ROWS_IN_MEMORY);
        let parse = |text: &str| {
            text.parse::<Override>().map_err(|help| miette!(help = help, "`{text}` sets no key"))
        };
        let overrides = self.overrides.iter().map(String::as_str).chain(rows).map(parse);
        let mut job = Job::load(path, &overrides.collect::<miette::Result<Vec<_>>>()?)?;
        job.data.arrays = self.rows.clone().map(|rows| rows.0);
        // Only `troupe train` has a log for inspections.
        job.metrics.inspect_every = None;
        Ok(job.with_files_beside(path)?)
    }
}
