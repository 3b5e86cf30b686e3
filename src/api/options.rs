//! How a job becomes a [`Trainer`].

use std::path::{Path, PathBuf};

use miette::miette;

use super::Result;
use super::batch::Batch;
use super::trainer::Trainer;
use crate::job::{JobSource, Override};
use crate::run::RunFolder;
use crate::runner::RunningJob;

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
        self.start(JobSource::file(job.as_ref()))
    }

    /// As [`Options::load`], for a job in memory. `toml` is what a job file would hold, and its
    /// relative paths start in the folder `base`.
    ///
    /// ```no_run
    /// let job = r#"
    ///     model.path = "model.onnx"
    ///     data.train = "train.safetensors"
    ///     train = { batch_size = 32, steps = 100 }
    ///     optimizer.lr = 1e-3
    /// "#;
    /// let trainer = troupe::Options::new().load_toml(job, "my/project")?;
    /// # Ok::<(), troupe::Error>(())
    /// ```
    pub fn load_toml(self, toml: &str, base: impl AsRef<Path>) -> Result<Trainer> {
        self.start(JobSource::text(toml, base.as_ref()))
    }

    fn start(self, job: JobSource) -> Result<Trainer> {
        let parse = |text: &String| {
            text.parse::<Override>().map_err(|help| miette!(help = help, "`{text}` sets no key"))
        };
        let mut job =
            job.with(self.overrides.iter().map(parse).collect::<miette::Result<Vec<_>>>()?);
        if let Some(Batch(rows)) = self.rows {
            job = job.with_rows(rows);
        }
        RunningJob::load(job.load()?, self.run.map(RunFolder::new).as_ref()).map(Trainer)
    }
}
