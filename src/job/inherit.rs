//! What a job takes from an earlier run.
//!
//! A run must go on as it began, although defaults, the hub, the date and the files on disk may all
//! have changed since. So a run stores its resolved job and keeps copies of some files, and they
//! come back in two steps:
//!
//! 1. [`Job::read_as_stored_in`] makes the stored job mean what it meant when it was written.
//! 2. [`Job::inherit`] gives a job that goes on from the run whatever it leaves open and the stored
//!    job has settled. A key that the job does set is left alone, for `changes` to judge.

use std::ffi::OsStr;
use std::path::Path;

use super::parse::Override;
use super::settings::Job;
use crate::hub::{TEMPLATE, TOKENIZER};
use crate::model::Kept;
use crate::run::RunFolder;

/// The run whose stored job is the file at `path`, if it is a run's.
pub fn run_of_job(path: &Path) -> Option<RunFolder> {
    let folder = RunFolder::new(path.parent()?);
    (path == folder.job() && folder.is_run()).then_some(folder)
}

/// The run whose trained model or adapter is at `path`, if it is a run's.
pub fn run_that_wrote(path: &Path) -> Option<RunFolder> {
    let mut paths = path.canonicalize().into_iter().chain([path.into()]);
    paths.find_map(|path| {
        let run = run_of_job(&RunFolder::new(path.with_file_name("")).job());
        run.filter(|run| run.outputs().contains(&path))
    })
}

// Step 1: the stored job.
impl Job {
    /// Makes this job, which was read from `folder` with these `overrides`, mean what its run did.
    pub(super) fn read_as_stored_in(&mut self, folder: &RunFolder, overrides: &[Override]) {
        self.fill_in_unrecorded_keys();
        // Until it has a checkpoint, a run depends on none of its files.
        if !folder.steps().unwrap_or_default().is_empty() {
            self.use_kept_files(folder, overrides);
        }
    }

    /// A key that a stored job lacks did not exist when the run began. It gets the value that
    /// describes what such a run did, and not today's default.
    fn fill_in_unrecorded_keys(&mut self) {
        self.data.settle();
        self.lora.iter_mut().for_each(|lora| lora.settle_as_stored());
        self.model.tie.get_or_insert_default();
    }

    /// Reads the run's copies in place of the files that the job names, unless `overrides` name others.
    fn use_kept_files(&mut self, folder: &RunFolder, overrides: &[Override]) {
        let is_overridden = |key| overrides.iter().any(|setting| setting.sets(key));
        let mut kept = Kept::by(folder.path(), self.model.path.as_deref());
        kept.weights.take_if(|_| is_overridden("model.path"));
        if let Some(files) = &kept.side_files {
            if self.data.tokenizer.is_some() && !is_overridden("data.tokenizer") {
                self.data.tokenizer = Some(files.join(TOKENIZER).display().to_string());
            }
            if self.data.chat_template.is_some() && !is_overridden("data.chat_template") {
                self.data.chat_template = Some(files.join(TEMPLATE));
            }
        }
        self.model.kept = kept;
    }
}

// Step 2: a job that goes on from the stored one.
impl Job {
    /// Takes on what this job leaves open and the `earlier` one has settled.
    pub fn inherit(&mut self, earlier: &Job) {
        self.inherit_model(earlier);
        self.inherit_adapters(earlier);
        self.inherit_data(earlier);
        self.inherit_held_out_rows(earlier);
    }

    /// For a new run that starts from another's saved model or adapter. If both hold out a share,
    /// this one is drawn as that run's was.
    pub fn inherit_from_parent(&mut self) {
        let parent = self.parent_runs().iter().find_map(|run| Job::of_run(run).ok());
        if let Some(parent) = parent
            && self.held_out_share().and(parent.held_out_share()).is_some()
        {
            self.data.keep_rows_of(&parent.data);
            self.inherit_held_out_rows(&parent);
        }
    }

    /// The runs whose saved model or adapter the job starts from.
    pub fn parent_runs(&self) -> Vec<RunFolder> {
        let adapter = self.lora.as_ref().and_then(|lora| lora.from.as_deref());
        adapter.into_iter().chain(self.model.path.as_deref()).filter_map(run_that_wrote).collect()
    }

    /// The same commit of a hub model, the run's copies of its files, and weights that stay untied.
    fn inherit_model(&mut self, earlier: &Job) {
        self.model.keep_commit_of(&earlier.model);

        // A run copies the weights only if their files may be replaced. Otherwise the job reads the
        // side files that it names too, so that an edit to one is seen.
        let mut kept = earlier.model.kept.clone();
        if kept.weights.is_none() || self.model_path_ending() != earlier.model_path_ending() {
            kept.weights = None;
            kept.side_files = None;
        }
        self.model.kept = kept;

        // A run that began with its weights apart keeps them so, whatever the default would tie.
        self.model.tie = self.model.tie.take().or(earlier.model.tie.clone().filter(Vec::is_empty));
    }

    /// The last two names of `model.path`, which stay the same if a run and its model move together.
    fn model_path_ending(&self) -> Vec<&OsStr> {
        self.model.path.iter().flat_map(|path| path.iter().rev().take(2)).collect()
    }

    /// The `[lora]` keys that were worked out, and the tokens that the adapter of `lora.from` added.
    fn inherit_adapters(&mut self, earlier: &Job) {
        let Some((lora, earlier_lora)) = self.lora.as_mut().zip(earlier.lora.clone()) else {
            return;
        };
        let earlier_tokens = &earlier.model.new_tokens;
        let adds_no_token = self.model.new_tokens.iter().all(|x| earlier_tokens.contains(x));
        if lora.from.is_some() && adds_no_token {
            self.model.new_tokens.clone_from(earlier_tokens);
        }
        lora.inherit(earlier_lora);
    }

    /// The date that chat templates see, the classes in their order, and the rows that are read.
    fn inherit_data(&mut self, earlier: &Job) {
        self.data.date = self.data.date.take().or(earlier.data.date.clone());
        self.data.classes = self.data.classes.take().or(earlier.data.classes.clone());
        self.data.keep_rows_of(&earlier.data);
    }

    /// Holds out the rows that `earlier` did, whatever `train.seed` has become.
    pub fn inherit_held_out_rows(&mut self, earlier: &Job) {
        let has_share = earlier.held_out_share().is_some() || earlier.train.holdout_seed.is_some();
        let seed = earlier.train.seed_for_holdout();
        if has_share && seed != self.train.seed {
            self.train.holdout_seed.get_or_insert(seed);
        }
    }
}
