//! Where a job's TOML comes from, and which folder its relative paths start in.

use std::io;
use std::path::{Path, PathBuf};

use miette::Result;

use super::inherit::run_of_job;
use super::parse::{self, JobError, Limits, Override};
use super::settings::Job;
use crate::run::RunFolder;
use crate::tensor::file::Tensors;

/// Stands for the file's path in the messages about a job in memory.
const IN_MEMORY: &str = "the job";

/// Stands for the files of a job whose rows a program gave, in messages and in a run's job.toml.
const ROWS_IN_MEMORY: &str = "data.train='the rows in memory'";

/// A job that has not been read yet: a file or TOML in memory, and what to change in it.
#[derive(Clone, Debug)]
pub struct JobSource {
    document: JobText,
    overrides: Vec<Override>,
    rows: Option<Tensors>,
}

#[derive(Clone, Debug)]
enum JobText {
    File(PathBuf),
    Text { toml: String, base: PathBuf },
}

impl JobSource {
    /// A job file, whose relative paths start in its own folder.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self::new(JobText::File(path.into()))
    }

    /// What a job file would hold. Its relative paths start in the folder `base`.
    pub fn text(toml: impl Into<String>, base: impl Into<PathBuf>) -> Self {
        Self::new(JobText::Text { toml: toml.into(), base: base.into() })
    }

    /// As [`Self::text`], for a job that a program has put together key by key.
    pub fn table(table: &toml::Table, base: impl Into<PathBuf>) -> Self {
        Self::text(table.to_string(), base)
    }

    fn new(document: JobText) -> Self {
        Self { document, overrides: Vec::new(), rows: None }
    }

    /// Adds overrides, as `--set` does. Of two that set one key, the later wins.
    pub fn with(mut self, overrides: impl IntoIterator<Item = Override>) -> Self {
        self.overrides.extend(overrides);
        self
    }

    /// Takes these columns in place of `data.train`.
    pub fn with_rows(self, rows: Tensors) -> Self {
        let stand_in = ROWS_IN_MEMORY.parse().expect("it sets a key");
        Self { rows: Some(rows), ..self.with([stand_in]) }
    }

    /// The job, with the list of its data files in place of each folder and glob.
    pub fn load(&self) -> Result<Job> {
        let job = self.read()?;
        Ok(Job { data: job.data.resolve(self.base())?, ..job })
    }

    /// The job, with absolute paths for its model and adapter. Its data files are not looked for.
    pub fn read(&self) -> Result<Job, JobError> {
        let mut job = match &self.document {
            JobText::File(path) => self.read_file(path)?,
            JobText::Text { toml, .. } => {
                let name = Path::new(IN_MEMORY);
                let mut job = parse::from_text(toml, name, Limits::WRITTEN, &self.overrides)?;
                start_paths_in(
                    &mut job,
                    &std::path::absolute(self.base()).map_err(unreadable(name))?,
                );
                job
            }
        };
        job.data.arrays.clone_from(&self.rows);
        Ok(job)
    }

    fn read_file(&self, path: &Path) -> Result<Job, JobError> {
        let limits = if run_of_job(path).is_some() { Limits::RECORDED } else { Limits::WRITTEN };
        let mut job = parse::from_file(path, limits, &self.overrides)?;
        let path = std::path::absolute(path).map_err(unreadable(path))?;
        start_paths_in(&mut job, &path.with_file_name(""));
        if let Some(run) = run_of_job(&path) {
            job.read_as_stored_in(&run, &self.overrides);
        }
        Ok(job)
    }

    /// The folder that the job's relative paths start in.
    fn base(&self) -> &Path {
        let folder = match &self.document {
            JobText::File(path) => path.parent(),
            JobText::Text { base, .. } => Some(base.as_path()),
        };
        folder.filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }
}

impl Job {
    /// The job that the run in `folder` has stored.
    pub fn of_run(folder: &RunFolder) -> Result<Self, JobError> {
        JobSource::file(folder.job()).read()
    }
}

fn start_paths_in(job: &mut Job, folder: &Path) {
    let adapter = job.lora.iter_mut().filter_map(|lora| lora.from.as_mut());
    for path in adapter.chain(&mut job.model.path) {
        *path = folder.join(&path);
    }
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> JobError {
    move |cause| JobError::Read { path: path.into(), cause }
}
