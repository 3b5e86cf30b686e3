//! What a job must share with a checkpoint to go on from it: the model, and the meaning of a step.

use miette::{Result, bail, miette};

use super::resolved::ResolvedJob;
use super::settings::Job;
use crate::model::{Adapters, Model};
use crate::names::listed;
use crate::run::Checkpoint;
use crate::runtime::{Saved, model_fingerprint, weight_named};
use crate::tensor::file::Tensors;

impl ResolvedJob {
    /// Fails if the run's length is set in rows or tokens, and the steps that `checkpoint` has taken
    /// are not steps through this job's data. `earlier` is the job that took them.
    pub fn require_known_length(
        &self,
        checkpoint: &Checkpoint,
        earlier: Option<&Job>,
    ) -> Result<()> {
        let length_key = match (self.train.epochs, self.train.tokens) {
            (Some(_), _) => "train.epochs",
            (_, Some(_)) => "train.tokens",
            _ => return Ok(()),
        };
        let Saved { position, fingerprints: theirs } = checkpoint.state()?;
        let rows = position.step.saturating_mul(self.train.batch_size.get() as u64);
        let difference = if position.step == 0 {
            return Ok(());
        } else if theirs.data.get("data.train") != self.fingerprints()?.data.get("data.train") {
            "on another `data.train`"
        } else if earlier.is_some_and(|earlier| !cut_rows_alike(self, earlier)) {
            "on rows of another length"
        } else if position.rows != rows {
            "at another `train.batch_size`"
        } else {
            return Ok(());
        };
        let path = checkpoint.path().display();
        let step = position.step;
        bail!(
            help = format!(
                "start a new run at step 0 with `--weights-from RUN --out NEW_FOLDER`, or keep the \
                 optimizer's state and name the last step in `train.steps`, in place of `{length_key}`"
            ),
            "`{length_key}` would count the {step} steps that {path} took {difference}"
        )
    }
}

/// Whether two jobs make the same rows of the same text.
fn cut_rows_alike(a: &Job, b: &Job) -> bool {
    let cutting = |job: &Job| (job.data.sequence_length, job.data.pack, job.data.too_long);
    cutting(a) == cutting(b)
}

/// Fails unless `checkpoint` was trained from `model`, with the same adapters. A checkpoint holds
/// only what training changed, so it is of no use with another model.
pub fn require_same_model(checkpoint: &Checkpoint, model: &Model) -> Result<()> {
    if adapters_of(checkpoint, model)?.as_ref() == model.adapters() {
        return require_untrained_where_quantized(checkpoint, model);
    }
    let help =
        "put `[lora]` back as it was, or `troupe export` the run and train that model in a new one";
    let path = checkpoint.path().display();
    Err(miette!(
        help = help,
        "`[lora]` does not give the rank, alpha and layers that {path} has, or its tokens, `rslora` \
         or `dora`"
    ))
}

/// A quantised weight's codes come from the model's files, so they cannot stand for trained values.
fn require_untrained_where_quantized(checkpoint: &Checkpoint, model: &Model) -> Result<()> {
    let mut trained = checkpoint.names().filter_map(weight_named);
    let Some(name) = trained.find(|name| model.quantized().contains_key(*name)) else {
        return Ok(());
    };
    bail!(
        help =
            "let it train as before, or `troupe export` the run and train that model in a new one",
        "the job holds `{name}` frozen and quantised, but {} has trained it",
        checkpoint.path().display()
    )
}

/// Gives the `job`'s model the adapters that a checkpoint has for it, among its `trained` weights.
pub fn adopt_adapters(
    model: &mut Model,
    job: &Job,
    checkpoint: &Checkpoint,
    trained: &Tensors,
) -> Result<()> {
    let Some(adapters) = adapters_of(checkpoint, model)? else { return Ok(()) };
    Ok(model.adopt(adapters, &job.lora.clone().unwrap_or_default(), trained)?)
}

/// The adapters that `checkpoint` has for `model`. Fails if it was trained from another model.
fn adapters_of(checkpoint: &Checkpoint, model: &Model) -> Result<Option<Adapters>> {
    let saved = checkpoint.state::<Saved>()?.fingerprints;
    let name = model.name();
    let checkpoint = checkpoint.path().display();
    if saved.model != model_fingerprint(model)? {
        let files = listed(model.files().iter().map(|file| file.display().to_string()));
        let help = format!(
            "put {files} back as the run found them, with its `model.classes`, `model.tie` and \
             `model.new_tokens`, or start a new run with `troupe train --out NEW_FOLDER`"
        );
        let drawn =
            if model.random_seed().is_some() { ", drawn from this `train.seed`," } else { "" };
        let what = format!("{name}{drawn} is not the model that {checkpoint} was trained from");
        return Err(miette!(help = help, "{what}"));
    }
    Ok(saved.adapters)
}
