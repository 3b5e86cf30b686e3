//! The layout of a run folder, and reading one. All of this is safe while a trainer writes there.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use super::disk::names_in;
use super::error::{Result, RunError, cannot};
use super::lock;
use super::status::Status;
use crate::hub;
use crate::model::{ADAPTER_CONFIG, ADAPTER_FOLDER, MODEL_FILE, MODEL_FOLDER};

/// A run folder, which need not exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunFolder(PathBuf);

impl RunFolder {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn job(&self) -> PathBuf {
        self.0.join("job.toml")
    }

    /// The file with the command-line option that named the checkpoint which the run started from.
    pub fn origin(&self) -> PathBuf {
        self.0.join("origin.txt")
    }

    /// The record of the data that the run and its ancestors have trained on.
    pub fn lineage(&self) -> PathBuf {
        self.0.join("lineage.json")
    }

    pub fn plan(&self) -> PathBuf {
        self.0.join("plan.json")
    }

    pub fn metrics(&self) -> PathBuf {
        self.0.join("metrics.jsonl")
    }

    pub fn evaluations(&self) -> PathBuf {
        self.0.join("eval.jsonl")
    }

    pub fn inspections(&self) -> PathBuf {
        self.0.join("inspect.jsonl")
    }

    pub fn status(&self) -> PathBuf {
        self.0.join("status.json")
    }

    pub fn trace(&self) -> PathBuf {
        self.0.join("trace.json")
    }

    pub fn targets(&self) -> PathBuf {
        self.0.join("targets.json")
    }

    /// The folder in which a job's processes find each other. It exists only while they do so.
    pub fn rendezvous(&self) -> PathBuf {
        self.0.join("rendezvous")
    }

    /// The trained model, as an ONNX file or a Hugging Face folder, or the adapter if the job
    /// writes only that. Only a finished run has one. A folder without its config file holds just
    /// the user's files, and does not count.
    pub fn model(&self) -> Option<PathBuf> {
        if self.model_file().exists() {
            Some(self.model_file())
        } else if self.model_folder().join(hub::CONFIG).exists() {
            Some(self.model_folder())
        } else {
            (self.has_adapter() && self.writes_only_adapter()).then(|| self.adapter())
        }
    }

    pub fn has_adapter(&self) -> bool {
        self.adapter().join(ADAPTER_CONFIG).exists()
    }

    /// The paths at which a trained model and its adapter may be written, the model's first.
    pub fn outputs(&self) -> [PathBuf; 3] {
        [self.model_file(), self.model_folder(), self.adapter()]
    }

    fn writes_only_adapter(&self) -> bool {
        let job = fs::read_to_string(self.job()).ok().and_then(|x| x.parse::<toml::Table>().ok());
        job.and_then(|job| job.get("output")?.get("merge")?.as_bool()) == Some(false)
    }

    pub fn model_file(&self) -> PathBuf {
        self.0.join(MODEL_FILE)
    }

    pub fn model_folder(&self) -> PathBuf {
        self.0.join(MODEL_FOLDER)
    }

    pub fn adapter(&self) -> PathBuf {
        self.0.join(ADAPTER_FOLDER)
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.0.join("checkpoints")
    }

    pub fn checkpoint(&self, step: u64) -> PathBuf {
        self.checkpoints().join(checkpoint_name(step))
    }

    /// The sub-folders in which the run replaces and removes files as it sees fit.
    pub fn private_folders(&self) -> [PathBuf; 4] {
        [self.checkpoints(), self.rendezvous(), self.0.join("source"), self.0.join("tensorboard")]
    }

    /// Fails unless the folder is missing, empty or a run.
    pub fn check(&self) -> Result<()> {
        if self.0.is_file() {
            return Err(RunError::NotARun(self.0.clone()));
        }
        let names = names_in(&self.0)?;
        let is_empty = names.iter().all(|name| name == "lost+found");
        if is_empty || self.is_run() { Ok(()) } else { Err(RunError::NotARun(self.0.clone())) }
    }

    /// Whether a trainer has written here. A job.toml does not show that, since a user's project
    /// has one too.
    pub fn is_run(&self) -> bool {
        // The lock file is the first that a trainer makes. The other three identify a run whose
        // lock file someone removed.
        self.0.join(lock::FILE_NAME).exists()
            || (self.plan().is_file() && self.metrics().is_file() && self.checkpoints().is_dir())
    }

    /// Whether a trainer has held the folder, and none does now.
    pub fn is_vacated(&self) -> bool {
        lock::is_vacated(&self.0)
    }

    /// The text of the run's job.toml, if a run has begun here. Fails where [`Self::check`] does.
    pub fn read_job(&self) -> Result<Option<String>> {
        self.check()?;
        match fs::read_to_string(self.job()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map(Some).map_err(cannot("read", &self.job())),
        }
    }

    /// The steps that have a checkpoint, sound or not, in rising order.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let step_of = |name: &String| {
            let step = name.strip_prefix("step-")?.parse().ok()?;
            (*name == checkpoint_name(step)).then_some(step)
        };
        let mut steps: Vec<_> = names_in(&self.checkpoints())?.iter().filter_map(step_of).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    /// The run's name on its page and in its Prometheus labels. It comes from the canonical path,
    /// since a path such as `.` does not end in a name.
    pub fn name(&self) -> String {
        let real = self.0.canonicalize().unwrap_or_else(|_| self.0.clone());
        real.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// The step of the first line of metrics.jsonl.
    pub fn first_logged_step(&self) -> Option<u64> {
        let line = BufReader::new(fs::File::open(self.metrics()).ok()?).lines().next()?.ok()?;
        serde_json::from_str::<serde_json::Value>(&line).ok()?["step"].as_u64()
    }

    pub fn read_status(&self) -> io::Result<Status> {
        Ok(serde_json::from_slice(&fs::read(self.status())?)?)
    }
}

fn checkpoint_name(step: u64) -> String {
    format!("step-{step:08}")
}
