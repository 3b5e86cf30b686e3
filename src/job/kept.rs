//! What a run folder keeps of a job's model, and how a later command comes to read that.

use std::path::Path;

use miette::{IntoDiagnostic, Result, WrapErr};

use super::{Job, Override};
use crate::hub::{TEMPLATE, TOKENIZER};
use crate::model::{Kept, Ledger, Model};
use crate::run::RunFolder;

impl Job {
    /// Has the run in `folder` keep what could change under it. Call it before the run removes or
    /// writes a model.
    pub fn keep_model_in(&self, folder: &RunFolder, model: &Model) -> Result<()> {
        open_ledger(folder, model)?;
        let is_another_runs = self.model.path.as_deref().is_some_and(is_output_of_a_run);
        Ok(model.keep_in(folder.path(), is_another_runs)?)
    }

    /// For the job that is stored in `folder`: reads what the run has kept in place of the files
    /// that it names, unless the `overrides` name others.
    pub(super) fn follow_run(&mut self, folder: &RunFolder, overrides: &[Override]) {
        self.lora.iter_mut().for_each(|lora| lora.settle_as_stored());
        // A run that records no ties has none, whatever the default would tie.
        self.model.tie.get_or_insert_default();
        if folder.steps().unwrap_or_default().is_empty() {
            return;
        }
        let is_stored = |key| !overrides.iter().any(|setting| setting.sets(key));
        let mut kept = Kept::by(folder.path(), self.model.path.as_deref());
        kept.weights.take_if(|_| !is_stored("model.path"));
        if let Some(files) = &kept.side_files {
            if self.data.tokenizer.is_some() && is_stored("data.tokenizer") {
                self.data.tokenizer = Some(files.join(TOKENIZER).display().to_string());
            }
            if self.data.chat_template.is_some() && is_stored("data.chat_template") {
                self.data.chat_template = Some(files.join(TEMPLATE));
            }
        }
        self.model.kept = kept;
    }

    /// For a job that goes on from an `earlier` one's checkpoint. It reads the side files that it
    /// names, so that an edit is seen, unless they belong to a model that has been replaced.
    pub(super) fn inherit_model(&mut self, earlier: &Job) {
        let mut kept = earlier.model.kept.clone();
        // The run and its model may have moved together.
        let ending = |job: &Job| {
            let names = job.model.path.iter().flat_map(|path| path.iter().rev().take(2));
            Vec::from_iter(names.map(ToOwned::to_owned))
        };
        if kept.weights.is_none() || ending(self) != ending(earlier) {
            kept.weights = None;
            kept.side_files = None;
        }
        self.model.kept = kept;
        if let Some((lora, earlier_lora)) = self.lora.as_mut().zip(earlier.lora.clone()) {
            if lora.from.is_some()
                && self.model.new_tokens.iter().all(|x| earlier.model.new_tokens.contains(x))
            {
                // The adapter brought the others.
                self.model.new_tokens.clone_from(&earlier.model.new_tokens);
            }
            lora.inherit(earlier_lora);
        }
    }
}

/// The record of what the run in `folder` has written.
pub fn open_ledger(folder: &RunFolder, model: &Model) -> Result<Ledger> {
    let ledger = Ledger::of(folder.path());
    let opened = model.open_ledger(&ledger, &folder.outputs());
    opened
        .into_diagnostic()
        .wrap_err_with(|| format!("cannot write in {}", folder.path().display()))?;
    Ok(ledger)
}

/// The run whose job is stored at this absolute `path`, if it is a run's.
pub(super) fn run_of_job(path: &Path) -> Option<RunFolder> {
    let folder = RunFolder::new(path.parent()?);
    (path == folder.job() && folder.is_run()).then_some(folder)
}

fn is_output_of_a_run(path: &Path) -> bool {
    let paths = path.canonicalize().into_iter().chain([path.into()]);
    paths.into_iter().any(|path| {
        let run = run_of_job(&RunFolder::new(path.with_file_name("")).job());
        run.is_some_and(|run| run.outputs().contains(&path))
    })
}
