//! What a job must share with a run to go on from its checkpoint.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use miette::{Result, bail, miette};

use super::{Change, Job};
use crate::data::Evaluation;
use crate::model::{Adapters, Model};
use crate::names::listed;
use crate::run::{Checkpoint, RunFolder};
use crate::runtime::{Fingerprints, Saved, model_fingerprint};
use crate::tensor::file::Tensors;
use crate::train::Setup;

/// The ways in which a job differs from that of the run in a folder. There is at least one.
pub struct Changes {
    folder: PathBuf,
    list: Vec<Change>,
}

impl Job {
    /// Takes on what an `earlier` job left open and its run has settled.
    pub fn inherit(&mut self, earlier: &Job) {
        self.model.keep_commit_of(&earlier.model);
        self.inherit_model(earlier);
        // A run that began with its weights apart keeps them so, whatever the default would tie.
        self.model.tie = self.model.tie.take().or(earlier.model.tie.clone().filter(Vec::is_empty));
        self.data.date = self.data.date.take().or(earlier.data.date.clone());
        self.data.classes = self.data.classes.take().or(earlier.data.classes.clone());
        self.data.keep_rows_of(&earlier.data);
        self.keep_share_of(earlier);
    }

    /// Holds out the rows that `earlier` did, whatever `train.seed` has become.
    pub fn keep_share_of(&mut self, earlier: &Job) {
        let has_share = earlier.held_out_share().is_some() || earlier.train.holdout_seed.is_some();
        let seed = earlier.train.seed_of_share();
        if has_share && seed != self.train.seed {
            self.train.holdout_seed.get_or_insert(seed);
        }
    }

    pub(super) fn held_out_share(&self) -> Option<f64> {
        if let Some(Evaluation::Share(share)) = self.data.eval { Some(share) } else { None }
    }

    /// Fails if the run's length is set in rows or tokens, and the steps that `checkpoint` has taken
    /// are not steps through this job's data. `earlier` is the job that took them.
    pub fn require_known_length(
        &self,
        checkpoint: &Checkpoint,
        earlier: Option<&Job>,
        fingerprints: &Fingerprints,
    ) -> Result<()> {
        let length_key = match (self.train.epochs, self.train.tokens) {
            (Some(_), _) => "train.epochs",
            (_, Some(_)) => "train.tokens",
            _ => return Ok(()),
        };
        let Saved { position, fingerprints: theirs } = checkpoint.state()?;
        let rows = position.step.saturating_mul(self.train.batch_size.get() as u64);
        let other = if position.step == 0 {
            return Ok(());
        } else if theirs.data.get("data.train") != fingerprints.data.get("data.train") {
            "on another `data.train`"
        } else if earlier.is_some_and(|earlier| !self.cuts_rows_like(earlier)) {
            "on rows of another length"
        } else if position.rows != rows {
            "at another `train.batch_size`"
        } else {
            return Ok(());
        };
        let (path, step) = (checkpoint.path().display(), position.step);
        bail!(
            help = format!(
                "start a new run at step 0 with `--weights-from RUN --out NEW_FOLDER`, or keep the \
                 optimizer's state and name the last step in `train.steps`, in place of `{length_key}`"
            ),
            "`{length_key}` would count the {step} steps that {path} took {other}"
        )
    }

    /// Fails if this job may evaluate on rows that `checkpoint` was trained on, unless the `earlier`
    /// job, which trained it, evaluated on them too.
    pub fn require_unseen_evaluation(
        &self,
        checkpoint: &Checkpoint,
        earlier: Option<&Job>,
        fingerprints: &Fingerprints,
    ) -> Result<()> {
        let theirs = checkpoint.state::<Saved>()?.fingerprints;
        let Some(evaluated) = content_of(fingerprints, "data.eval") else { return Ok(()) };
        let is_same_content = content_of(&theirs, "data.train") == Some(evaluated);
        let trained_files =
            BTreeSet::from_iter(earlier.iter().flat_map(|job| job.data.train.iter()));
        let evaluated_files = self.data.files().last().expect("every job has data");
        let shares_a_file = evaluated_files.iter().any(|file| trained_files.contains(file));
        let is_same_set = theirs.data.get("data.eval") == fingerprints.data.get("data.eval");
        let was_held_out = match (self.held_out_share(), earlier) {
            (None, _) => is_same_set,
            (Some(_), None) => false,
            (Some(share), Some(earlier)) => {
                // Under one seed, a smaller share is a part of a larger one.
                let is_part = is_same_content
                    && earlier.held_out_share().is_some_and(|theirs| share <= theirs)
                    && earlier.data.overlap == self.data.overlap
                    && self.cuts_rows_like(earlier);
                (is_same_set || is_part)
                    && earlier.train.seed_of_share() == self.train.seed_of_share()
            }
        };
        if was_held_out || !(is_same_content || shares_a_file) {
            return Ok(());
        }
        bail!(
            help = "keep that run's `data.train`, `data.eval` and `train.holdout_seed`, or name files \
                    that it never read in `data.eval`; `--accept-changes` evaluates on these rows anyway",
            "`data.eval` takes its rows from data that {} was trained on, and they are not the rows \
             that it held out",
            checkpoint.path().display()
        )
    }

    fn cuts_rows_like(&self, other: &Job) -> bool {
        let cutting = |job: &Job| (job.data.sequence_length, job.data.pack, job.data.too_long);
        cutting(self) == cutting(other)
    }

    /// How it would change the run in `folder`, if it would. Another model is an error.
    pub fn changes_to_run(
        &self,
        (folder, resumed): (&RunFolder, Option<&Checkpoint>),
        setup: &Setup,
        fingerprints: &Fingerprints,
    ) -> Result<Option<Changes>> {
        let saved = resumed.map(Checkpoint::state::<Saved>).transpose()?;
        let updates = saved.as_ref().map_or(0, |saved| saved.position.all_updates());
        let mut changes = self.changes_from(&Job::load(&folder.job(), &[])?, setup, updates);
        if let Some((checkpoint, saved)) = resumed.zip(saved) {
            require_same_model(checkpoint, &setup.problem.model)?;
            let edited = setup.problem.model.edited_files(folder.path());
            changes.extend(edited.iter().map(|path| Change::in_file(path)));
            changes.extend(Change::in_data(&saved.fingerprints, fingerprints));
        }
        Ok((!changes.is_empty()).then(|| Changes { folder: folder.path().into(), list: changes }))
    }
}

impl Changes {
    /// Whether evaluations before and after them cannot be compared.
    pub fn alter_evaluation(&self) -> bool {
        self.list.iter().any(Change::alters_evaluation)
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list = Vec::from_iter(self.list.iter().map(Change::to_string)).join("; ");
        write!(f, "{} holds a run of a different job: {list}", self.folder.display())
    }
}

/// The hash of all the data under `key`, without what a fingerprint adds for a share of its rows.
fn content_of<'a>(fingerprints: &'a Fingerprints, key: &str) -> Option<&'a str> {
    fingerprints.data.get(key)?.split('/').next()
}

/// A checkpoint holds only what training changed, so it is of no use with another model.
pub fn require_same_model(checkpoint: &Checkpoint, model: &Model) -> Result<()> {
    if adapters_of(checkpoint, model)?.as_ref() == model.adapters() {
        return Ok(());
    }
    let help =
        "put `[lora]` back as it was, or `troupe export` the run and train that model in a new one";
    let path = checkpoint.path().display();
    Err(miette!(
        help = help,
        "`[lora]` does not give the rank, alpha and layers that {path} has, or its tokens"
    ))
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

/// Those that a checkpoint has for `model`, which it must have been trained from.
fn adapters_of(checkpoint: &Checkpoint, model: &Model) -> Result<Option<Adapters>> {
    let saved = checkpoint.state::<Saved>()?.fingerprints;
    let (name, checkpoint) = (model.name(), checkpoint.path().display());
    if saved.model != model_fingerprint(model)? {
        let files = listed(model.source.files().iter().map(|file| file.display().to_string()));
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
