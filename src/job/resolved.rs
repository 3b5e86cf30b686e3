//! A job whose model and data are open, and whose settings leave nothing to be worked out from them.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use miette::Result;

use super::settings::Job;
use crate::model::Model;
use crate::optimizer::Optimizer;
use crate::plan::Placement;
use crate::problem::{Problem, ResolvedSettings};
use crate::runtime::{Fingerprints, model_fingerprint};
use crate::train::{Setup, SetupError};
use crate::{data, run};

/// The default of `optimizer.clip_norm` for a language model. Other models are not clipped.
const LANGUAGE_MODEL_CLIP_NORM: f64 = 1.0;

/// What [`Job::resolve`] gives. Its settings can be read, through `Deref`, and not changed.
#[derive(Clone)]
pub struct ResolvedJob {
    pub(super) settings: Job,
    problem: Arc<Problem>,
    update_rule: Optimizer,
    /// Made when first asked for, since that reads every file.
    fingerprints: OnceLock<Fingerprints>,
}

impl Job {
    /// Opens the model and the data, and fills in the keys that depend on them.
    pub fn resolve(self) -> Result<ResolvedJob> {
        self.resolve_with(|_| ())
    }

    /// As [`Job::resolve`], with a last change to the problem, such as what it evaluates on.
    pub fn resolve_with(mut self, adjust: impl FnOnce(&mut Problem)) -> Result<ResolvedJob> {
        // A slip in `[optimizer]` should not wait for a download.
        Optimizer::new(&self.optimizer)?;
        let model = self.open_model()?;
        if model.signature().is_language_model() {
            self.optimizer.clip_norm.get_or_insert(LANGUAGE_MODEL_CLIP_NORM);
        }
        self.optimizer = self.optimizer.with_defaults();
        let update_rule = Optimizer::new(&self.optimizer)?;
        let mut problem = Problem::new(
            model,
            self.lora.as_ref(),
            &self.data,
            &self.loss,
            self.train.seed_for_holdout(),
        )?;
        adjust(&mut problem);
        let ResolvedSettings { model, lora, data, loss } = problem.settings().clone();
        let settings = Self { model, lora, data, loss, ..self };
        let problem = Arc::new(problem);
        Ok(ResolvedJob { settings, problem, update_rule, fingerprints: OnceLock::new() })
    }

    /// The model alone. A model must be served with the tokenizer and the template that it trained
    /// with, so it takes on those that the job names.
    pub fn open_model(&self) -> Result<Model> {
        let mut model = Model::open(&self.model, self.train.seed, self.loss.output.as_deref())?;
        model.set_output(self.output, self.lora.is_some())?;
        let adapter = self.lora.as_ref().and_then(|lora| lora.from.as_deref());
        model.serve_with(&self.data, adapter)?;
        Ok(model)
    }
}

impl ResolvedJob {
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// Hashes of the model and the data, by which a checkpoint knows what it was trained from.
    pub fn fingerprints(&self) -> Result<&Fingerprints> {
        if let Some(known) = self.fingerprints.get() {
            return Ok(known);
        }
        let fingerprints = Fingerprints {
            data: self.data_fingerprints()?,
            model: model_fingerprint(&self.problem.model)?,
            adapters: self.problem.model.adapters().cloned(),
            quantized: self.problem.model.quantized().clone(),
        };
        Ok(self.fingerprints.get_or_init(|| fingerprints))
    }

    /// A hash for each key of `[data]` that names files.
    fn data_fingerprints(&self) -> Result<BTreeMap<String, String>> {
        let mut hashes = BTreeMap::new();
        if let Some(tokenizer) = &self.data.tokenizer {
            let file = data::tokenizer_file(tokenizer)?;
            hashes.insert("data.tokenizer".to_owned(), run::fingerprint(&[file])?);
        }
        let datasets = [&self.problem.training].into_iter().chain(&self.problem.evaluation);
        for (key, dataset) in ["data.train", "data.eval"].into_iter().zip(datasets) {
            // A program's own rows may well differ from one start to the next.
            let of_files = |files: &[PathBuf]| match self.data.arrays {
                Some(_) if files == &*self.data.train => Ok("in memory".into()),
                _ => run::fingerprint(files),
            };
            hashes.insert(key.to_owned(), dataset.fingerprint(of_files)?);
        }
        Ok(hashes)
    }

    /// Plans the job for `placement`, and offers no advice if it does not fit.
    pub(super) fn setup(&self, placement: &Placement) -> Result<Setup, SetupError> {
        Setup::new(
            self.problem.clone(),
            &self.train,
            self.update_rule.clone(),
            &self.pipeline,
            placement,
            self.metrics.inspect_every,
        )
    }
}

impl Deref for ResolvedJob {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.settings
    }
}
