//! The job file: one TOML table for each module's settings, assembled into something to train.

mod advice;
mod changes;
mod kept;
mod parse;
mod resuming;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use changes::Change;
pub use kept::open_ledger;
use miette::Result;
pub use parse::{JobError, Override};
pub use resuming::{adopt_adapters, require_same_model};
use serde::{Deserialize, Serialize};

use crate::model::{self, LoraSettings, Model, OutputSettings};
use crate::optimizer::{self, Optimizer};
use crate::plan::{self, Placement, StageSettings};
use crate::problem::Problem;
use crate::runtime::{Fingerprints, model_fingerprint};
use crate::train::{self, Setup};
use crate::{data, objective, observe, run};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job {
    pub model: model::Settings,
    pub lora: Option<LoraSettings>,
    pub data: data::Settings,
    #[serde(default)]
    pub loss: objective::Settings,
    pub train: train::Settings,
    #[serde(default)]
    pub optimizer: optimizer::Settings,
    #[serde(default)]
    pub pipeline: plan::Settings,
    #[serde(default, rename = "stage", skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageSettings>,
    #[serde(default)]
    pub checkpoint: run::Settings,
    #[serde(default)]
    pub metrics: observe::Settings,
    #[serde(default)]
    pub output: OutputSettings,
}

impl Job {
    /// Reads a job file, applies the overrides, and makes its paths absolute. Its data files are
    /// not looked for yet.
    pub fn load(path: &Path, overrides: &[Override]) -> Result<Self, JobError> {
        let mut job = parse::read(path, overrides)?;
        let folder = std::path::absolute(path)
            .map_err(|cause| JobError::Read { path: path.into(), cause })?;
        let adapter = job.lora.iter_mut().filter_map(|lora| lora.from.as_mut());
        for path in adapter.chain(&mut job.model.path) {
            *path = folder.with_file_name("").join(&path);
        }
        if let Some(run) = kept::run_of_job(&folder) {
            job.follow_run(&run, overrides);
        }
        Ok(job)
    }

    /// As [`Job::load`], with the list of data files in place of each folder and glob.
    pub fn resolve(path: &Path, overrides: &[Override]) -> Result<Self> {
        Self::load(path, overrides)?.with_files_beside(path)
    }

    /// `path` is the job file.
    pub fn with_files_beside(self, path: &Path) -> Result<Self> {
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        Ok(Self { data: self.data.resolve(folder.unwrap_or(Path::new(".")))?, ..self })
    }

    pub fn placement(&self) -> Result<Placement> {
        Ok(Placement::new(&self.pipeline, &self.stages)?)
    }

    /// For a command that only runs the model, whatever number of replicas trained it.
    pub fn placement_of_one_replica(&self) -> Result<Placement> {
        let replicas = NonZeroUsize::new(1);
        Ok(Placement::new(&plan::Settings { replicas, ..self.pipeline.clone() }, &self.stages)?)
    }

    /// A model must be served with the tokenizer and the template that it trained with, so it
    /// takes on those that the job names.
    pub fn open_model(&mut self) -> Result<Model> {
        let mut model = Model::open(&mut self.model, self.train.seed, self.loss.output.as_deref())?;
        model.set_output(self.output, self.lora.is_some())?;
        let adapter = self.lora.as_ref().and_then(|lora| lora.from.as_deref());
        model.serve_with(&mut self.model, &self.data, adapter)?;
        Ok(model)
    }

    /// Opens the model and the data, and fills in what the job left to be worked out from them.
    pub fn problem(&mut self) -> Result<Problem> {
        // A slip in `[optimizer]` should not wait for a download.
        Optimizer::new(&mut self.optimizer.clone())?;
        let model = self.open_model()?;
        if model.source.language().is_some() {
            self.optimizer.clip_norm.get_or_insert(1.0);
        }
        Optimizer::new(&mut self.optimizer)?;
        Ok(Problem::new(
            model,
            self.lora.as_mut(),
            &mut self.data,
            &mut self.loss,
            self.train.seed_of_share(),
        )?)
    }

    pub fn setup(&self, problem: Arc<Problem>, placement: &Placement) -> Result<Setup> {
        self.checkpoint.best.map(|figure| train::check_figure(&problem, figure)).transpose()?;
        let setup = self.planned(problem.clone(), placement);
        Ok(setup.map_err(|error| self.with_advice(error, &problem, placement))?)
    }

    fn planned(
        &self,
        problem: Arc<Problem>,
        placement: &Placement,
    ) -> Result<Setup, train::SetupError> {
        let optimizer = Optimizer::new(&mut self.optimizer.clone())?;
        let inspect_every = self.metrics.inspect_every;
        Setup::new(problem, &self.train, optimizer, &self.pipeline, placement, inspect_every)
    }

    /// As [`Job::setup`], for a job that must train something. Records the micro-batch size.
    pub fn training_setup(&mut self, problem: Problem, placement: &Placement) -> Result<Setup> {
        let setup = self.setup(Arc::new(problem), placement)?;
        if setup.plan.trained().is_empty() {
            let help = "check `model.freeze`, and that the loss depends smoothly on some weight";
            let model = setup.problem.model.name();
            return Err(miette::miette!(help = help, "no weight of {model} would be trained"));
        }
        self.train.micro_batch_size = NonZeroUsize::new(setup.micro_batch_size);
        Ok(setup)
    }

    pub fn fingerprints(&self, problem: &Problem) -> Result<Fingerprints> {
        let tokenizer = self.data.tokenizer.as_deref().map(data::tokenizer_file).transpose()?;
        let mut data = BTreeMap::new();
        if let Some(file) = tokenizer {
            data.insert("data.tokenizer".to_owned(), run::fingerprint(&[file])?);
        }
        let datasets = [&problem.training].into_iter().chain(&problem.evaluation);
        for (key, dataset) in ["data.train", "data.eval"].into_iter().zip(datasets) {
            // A program's own rows may well differ from one start to the next.
            let of_files = |files: &[PathBuf]| match self.data.arrays {
                Some(_) if files == &*self.data.train => Ok("in memory".into()),
                _ => run::fingerprint(files),
            };
            data.insert(key.to_owned(), dataset.fingerprint(of_files)?);
        }
        let (model, adapters) =
            (model_fingerprint(&problem.model)?, problem.model.adapters().cloned());
        Ok(Fingerprints { model, adapters, data })
    }

    /// Differs whenever the job or the devices do in a way that could call for another plan.
    pub fn plan_basis(&self, placement: &Placement) -> String {
        let Self { model, lora, train, pipeline, stages, optimizer, .. } = self;
        let sizes =
            (train.batch_size, train.micro_batch_size, train.precision, self.data.sequence_length);
        let basis = format!(
            "{:?}",
            (
                &model.freeze,
                lora,
                self.metrics.inspect_every.is_some(),
                sizes,
                optimizer.kind,
                pipeline,
                stages,
                placement.sites(),
                placement.processes.len()
            )
        );
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(basis.as_bytes()))
    }

    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|error| miette::miette!("cannot write the job down: {error}"))
    }
}
