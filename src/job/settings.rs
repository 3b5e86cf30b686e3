//! A job's tables, and what follows from them before any file is opened.

use std::num::NonZeroUsize;

use miette::{Result, miette};
use serde::{Deserialize, Serialize};

use crate::data::Evaluation;
use crate::model::{self, LoraSettings, OutputSettings};
use crate::plan::{self, Placement, StageSettings};
use crate::{data, objective, observe, optimizer, run, train};

/// A job's settings, a field for each table of its file. [`Job::resolve`] fills in the keys that
/// depend on the model and the data.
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
    /// This machine's devices, with the job's wishes for them.
    pub fn placement(&self) -> Result<Placement> {
        Ok(Placement::new(&self.pipeline, &self.stages)?)
    }

    /// The placement for a command that only runs the model, however many replicas trained it.
    pub fn placement_of_one_replica(&self) -> Result<Placement> {
        let replicas = NonZeroUsize::new(1);
        Ok(Placement::new(&plan::Settings { replicas, ..self.pipeline.clone() }, &self.stages)?)
    }

    /// A hash that differs whenever the job or the devices do in a way that could call for another
    /// plan. A resumed run keeps its plan while the hash is the same.
    pub fn plan_basis(&self, placement: &Placement) -> String {
        let Self { model, lora, train, pipeline, stages, optimizer, .. } = self;
        let sizes =
            (train.batch_size, train.micro_batch_size, train.precision, self.data.sequence_length);
        let basis = format!(
            "{:?}",
            (
                &model.freeze,
                // The keys that a resumed run inherits are left out, or it would never match.
                lora.as_ref().map(|x| (x.rank, &x.targets, x.dora, &x.from)),
                self.metrics.inspect_every.is_some(),
                sizes,
                (optimizer.kind, optimizer.state, optimizer.master, model.quantize),
                pipeline,
                stages,
                placement.sites(),
                placement.processes.len()
            )
        );
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(basis.as_bytes()))
    }

    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|error| miette!("cannot write the job down: {error}"))
    }

    /// The share of the training rows that is held out, if `data.eval` is a share.
    pub(super) fn held_out_share(&self) -> Option<f64> {
        if let Some(Evaluation::Share(share)) = self.data.eval { Some(share) } else { None }
    }
}
