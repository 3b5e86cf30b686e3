//! The ways in which a job differs from the one that a run began with, or that another process
//! runs, as far as they matter.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use miette::{Result, ensure};

use super::compatible::require_same_model;
use super::planned::PlannedJob;
use super::resolved::ResolvedJob;
use super::settings::Job;
use crate::plan::ScheduleKind;
use crate::run::{Checkpoint, RunFolder};
use crate::runtime::{Fingerprints, Saved};

/// The keys and tables whose text may change as a run goes on. Most cannot change a result. Files are
/// compared by content instead, and the run's length in steps.
const FREE: &[&str] = &[
    "pipeline",
    "stage",
    "checkpoint",
    "metrics",
    "output",
    "model.ignore_config",
    "train.eval_every",
    "model.path",
    "model.hub",
    "model.revision",
    "model.commit",
    "data.train",
    "data.eval",
    "data.overlap",
    "data.tokenizer",
    "data.chat_template",
    "data.accept_dropped_answers",
    "data.columns",
    "data.cache",
    "train.steps",
    "train.epochs",
    "train.tokens",
    "train.holdout_seed",
];

/// Keys that may differ between the processes of a job. Files are compared by content.
const LOCAL: &[&str] = &[
    "pipeline.devices",
    "metrics.listen",
    "model.path",
    "data.train",
    "data.eval",
    "data.tokenizer",
    "data.chat_template",
    "data.cache",
];

/// The ways in which a job differs from that of the run in a folder. There is at least one.
pub struct Changes {
    folder: PathBuf,
    list: Vec<Change>,
}

/// A difference that would make the rest of the run unlike the start.
#[derive(Debug, PartialEq)]
struct Change {
    key: String,
    how: String,
}

impl PlannedJob {
    /// How the job would change the run in `folder`, if it would. `resumed` is the checkpoint that
    /// the run would go on from. Another model is an error, and not a change.
    pub fn changes_to_run(
        &self,
        folder: &RunFolder,
        resumed: Option<&Checkpoint>,
    ) -> Result<Option<Changes>> {
        let saved = resumed.map(Checkpoint::state::<Saved>).transpose()?;
        let updates = saved.as_ref().map_or(0, |saved| saved.position.all_updates());
        let mut changes = self.changed_keys(&Job::of_run(folder)?, updates);
        if let Some((checkpoint, saved)) = resumed.zip(saved) {
            let model = &self.setup.problem.model;
            require_same_model(checkpoint, model)?;
            changes.extend(model.edited_files(folder.path()).iter().map(|x| Change::in_file(x)));
            changes.extend(Change::in_data(&saved.fingerprints, self.job.fingerprints()?));
        }
        Ok((!changes.is_empty()).then(|| Changes { folder: folder.path().into(), list: changes }))
    }

    /// The keys that differ from those of `earlier`, whose run has made this number of `updates`.
    fn changed_keys(&self, earlier: &Job, updates: u64) -> Vec<Change> {
        let job: &Job = &self.job;
        let setup = &self.setup;
        let is_free = |key: &str| {
            let is_split = key == "train.micro_batch_size" && setup.mixer.is_none();
            is_split || FREE.iter().any(|free| key == *free || key.split('.').next() == Some(free))
        };
        let mut changes = differences(&by_key(earlier), &by_key(job), |old, new| {
            format!("was {old}, and is now {new}")
        });
        changes.retain(|change| !is_free(&change.key));
        let [was, is] = [earlier, job].map(|job| job.train.seed_for_holdout());
        if was != is && earlier.held_out_share().and(job.held_out_share()).is_some() {
            let how = format!("was {was}, and is now {is}, which holds out other rows");
            changes.push(Change { key: "train.holdout_seed".into(), how });
        }
        // Every other schedule gives the same result.
        let [was, is] = [earlier, job].map(|job| job.pipeline.schedule);
        if (was == ScheduleKind::Async) != (is == ScheduleKind::Async) {
            let how =
                format!("was `{was}`, and is now `{is}`, which updates the weights differently");
            changes.push(Change { key: "pipeline.schedule".into(), how });
        }
        let [was, is] = [earlier, job].map(|job| job.pipeline.reduce_in.dtype());
        if was != is {
            let how = format!("was {was}, and is now {is}, which rounds the gradients differently");
            changes.push(Change { key: "pipeline.reduce_in".into(), how });
        }
        let is = setup.steps;
        let was = earlier.train.steps(&setup.problem).unwrap_or(is);
        let factor = |update, steps| setup.optimizer.schedule.factor(update, steps);
        let key = "train.steps".into();
        if was > is {
            changes.push(Change { key, how: format!("was {was}, and is now only {is}") });
        } else if was < is && (0..updates).any(|update| factor(update, was) != factor(update, is)) {
            let how =
                format!("was {was}, and is now {is}, which gives past steps other learning rates");
            changes.push(Change { key, how });
        }
        changes
    }
}

impl ResolvedJob {
    /// Fails unless this is the job that rank 0 runs, apart from what belongs to a machine.
    pub fn require_same_as_rank_0(&self, theirs: &Job) -> Result<()> {
        let describe = |theirs: &str, ours: &str| format!("is {ours} here, and {theirs} there");
        let mut changes = differences(&by_key(theirs), &by_key(self), describe);
        changes.retain(|change| !LOCAL.contains(&&*change.key));
        if self.stages != theirs.stages {
            changes.push(Change { key: "[[stage]]".into(), how: "differs".into() });
        }
        refuse("job", &changes)
    }

    /// Fails unless the model and the data are those of rank 0, whose fingerprints are `theirs`.
    pub fn require_same_files_as_rank_0(&self, theirs: &Fingerprints) -> Result<()> {
        let ours = self.fingerprints()?;
        let other = |_: &str, _: &str| "holds other data".into();
        let mut changes = differences(&theirs.data, &ours.data, other);
        if (&ours.model, &ours.adapters) != (&theirs.model, &theirs.adapters) {
            changes.push(Change { key: "[model]".into(), how: "names another model".into() });
        }
        refuse("input", &changes)
    }
}

/// The text of each of a job's values, by its `table.key`.
fn by_key(job: &Job) -> BTreeMap<String, String> {
    let tables = toml::Table::try_from(job).unwrap_or_default();
    let entries = tables.iter().filter_map(|(name, table)| Some((name, table.as_table()?)));
    entries
        .flat_map(|(name, table)| {
            table.iter().map(move |(key, value)| (format!("{name}.{key}"), value.to_string()))
        })
        .collect()
}

impl Changes {
    /// Whether evaluations before and after the changes cannot be compared.
    pub fn alter_evaluation(&self) -> bool {
        self.list.iter().any(Change::alters_evaluation)
    }
}

impl Change {
    /// An edit to one of the model's side files, which would be saved with the model.
    fn in_file(path: &Path) -> Self {
        Self { key: path.display().to_string(), how: "has changed since the run began".into() }
    }

    /// Whether evaluations before and after the change cannot be compared.
    fn alters_evaluation(&self) -> bool {
        match self.key.as_str() {
            "data.train" | "data.shuffle" => false,
            key => {
                key == "train.holdout_seed" || key.starts_with("data.") || key.starts_with("loss.")
            }
        }
    }

    fn in_data(earlier: &Fingerprints, now: &Fingerprints) -> Vec<Self> {
        differences(&earlier.data, &now.data, |_, _| "does not give the same data as before".into())
    }
}

fn refuse(what: &str, changes: &[Change]) -> Result<()> {
    let help = "every process needs the same job file and options, and the same model and data";
    let list = Vec::from_iter(changes.iter().map(Change::to_string)).join("; ");
    ensure!(changes.is_empty(), help = help, "its {what} is not that of rank 0: {list}");
    Ok(())
}

fn differences(
    old: &BTreeMap<String, String>,
    new: &BTreeMap<String, String>,
    describe: impl Fn(&str, &str) -> String,
) -> Vec<Change> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let change = |key: &String| {
        let [old, new] = [old, new].map(|values| values.get(key).map_or("not set", String::as_str));
        (old != new).then(|| Change { key: key.clone(), how: describe(old, new) })
    };
    keys.into_iter().filter_map(change).collect()
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list = Vec::from_iter(self.list.iter().map(Change::to_string)).join("; ");
        write!(f, "{} holds a run of a different job: {list}", self.folder.display())
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}` {}", self.key, self.how)
    }
}
