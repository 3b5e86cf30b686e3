//! The ways in which a job differs from the one that a run began with, or that another process
//! runs, as far as they matter.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use miette::{Result, ensure};

use super::Job;
use crate::plan::ScheduleKind;
use crate::runtime::Fingerprints;
use crate::train::Setup;

/// Keys that cannot change a result. Files are compared by content, and the length in steps.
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

/// A difference that would make the rest of the run unlike the start.
#[derive(Debug, PartialEq)]
pub struct Change {
    pub key: String,
    how: String,
}

impl Job {
    /// What `setup`, which this job made, changes from `earlier`, which has made so many `updates`.
    pub fn changes_from(&self, earlier: &Job, setup: &Setup, updates: u64) -> Vec<Change> {
        let is_free = |key: &str| {
            let is_split = key == "train.micro_batch_size" && setup.mixer.is_none();
            is_split || FREE.iter().any(|free| key == *free || key.split('.').next() == Some(free))
        };
        let (old, new) = (earlier.by_key(), self.by_key());
        let mut changes =
            differences(&old, &new, |old, new| format!("was {old}, and is now {new}"));
        changes.retain(|change| !is_free(&change.key));
        let [was, is] = [earlier, self].map(|job| job.train.seed_of_share());
        if was != is && earlier.held_out_share().and(self.held_out_share()).is_some() {
            let how = format!("was {was}, and is now {is}, which holds out other rows");
            changes.push(Change { key: "train.holdout_seed".into(), how });
        }
        // Every other schedule gives the same result.
        let [was, is] = [earlier, self].map(|job| job.pipeline.schedule);
        if (was == ScheduleKind::Async) != (is == ScheduleKind::Async) {
            let how =
                format!("was `{was}`, and is now `{is}`, which updates the weights differently");
            changes.push(Change { key: "pipeline.schedule".into(), how });
        }
        let [was, is] = [earlier, self].map(|job| job.pipeline.reduce_in.dtype());
        if was != is {
            let how = format!("was {was}, and is now {is}, which rounds the gradients differently");
            changes.push(Change { key: "pipeline.reduce_in".into(), how });
        }
        let (was, is) = (earlier.train.steps(&setup.problem).unwrap_or(setup.steps), setup.steps);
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

    /// Fails unless this is the job that rank 0 runs, apart from what belongs to a machine.
    pub fn require_same_as_rank_0(&self, theirs: &Job) -> Result<()> {
        let describe = |theirs: &str, ours: &str| format!("is {ours} here, and {theirs} there");
        let mut changes = differences(&theirs.by_key(), &self.by_key(), describe);
        changes.retain(|change| !LOCAL.contains(&&*change.key));
        if self.stages != theirs.stages {
            changes.push(Change { key: "[[stage]]".into(), how: "differs".into() });
        }
        refuse("job", &changes)
    }

    pub fn require_same_files_as_rank_0(ours: &Fingerprints, theirs: &Fingerprints) -> Result<()> {
        let other = |_: &str, _: &str| "holds other data".into();
        let mut changes = differences(&theirs.data, &ours.data, other);
        if (&ours.model, &ours.adapters) != (&theirs.model, &theirs.adapters) {
            changes.push(Change { key: "[model]".into(), how: "names another model".into() });
        }
        refuse("input", &changes)
    }

    fn by_key(&self) -> BTreeMap<String, String> {
        let tables = toml::Table::try_from(self).unwrap_or_default();
        let entries = tables.iter().filter_map(|(name, table)| Some((name, table.as_table()?)));
        entries
            .flat_map(|(name, table)| {
                table.iter().map(move |(key, value)| (format!("{name}.{key}"), value.to_string()))
            })
            .collect()
    }
}

impl Change {
    /// For a side file of the model, which would be saved with it.
    pub fn in_file(path: &Path) -> Self {
        Self { key: path.display().to_string(), how: "has changed since the run began".into() }
    }

    /// Whether it keeps evaluations before and after it from being compared.
    pub fn alters_evaluation(&self) -> bool {
        match self.key.as_str() {
            "data.train" | "data.shuffle" => false,
            key => {
                key == "train.holdout_seed" || key.starts_with("data.") || key.starts_with("loss.")
            }
        }
    }

    pub fn in_data(earlier: &Fingerprints, now: &Fingerprints) -> Vec<Self> {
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

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}` {}", self.key, self.how)
    }
}
