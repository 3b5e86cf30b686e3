//! A run folder in the hands of its trainer.

use std::fs;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use serde::Serialize;

use super::crash::crash_point;
use super::draft::Draft;
use super::error::{Damage, Result, RunError, cannot};
use super::folder::RunFolder;
use super::inspection::Inspection;
use super::lock::Lock;
use super::log::{EvalRecord, Log, StepRecord};
use super::retention::{Kept, set_aside};
use super::saved::{Checkpoint, read_manifest};
use super::settings::Settings;
use super::standings::{Standing, Standings};
use super::status::Status;
use super::{disk, manifest};
use crate::model::{self, Ledger};

/// The right to write in a run folder. Clones share it, and the last one releases the lock.
#[derive(Clone)]
pub struct Run(Arc<Shared>);

struct Shared {
    folder: RunFolder,
    metrics: Log,
    evaluations: Log,
    /// Only a run that has been inspected has one.
    inspections: OnceLock<Log>,
    /// WeightSlot while pruning.
    kept: Mutex<Kept>,
    lock: Lock,
}

impl Run {
    pub fn folder(&self) -> &RunFolder {
        &self.0.folder
    }

    pub fn write_job(&self, toml: &str) -> Result<()> {
        self.0.lock.confirm()?;
        disk::write_atomically(&self.folder().job(), toml.as_bytes())
    }

    /// Records the option that names the checkpoint which the run starts from.
    pub fn write_origin(&self, option: &str) -> Result<()> {
        self.0.lock.confirm()?;
        disk::write_atomically(&self.folder().origin(), option.as_bytes())
    }

    pub fn write_plan(&self, json: &str) -> Result<()> {
        self.0.lock.confirm()?;
        disk::write_atomically(&self.folder().plan(), json.as_bytes())
    }

    pub fn write_targets(&self, json: &str) -> Result<()> {
        self.0.lock.confirm()?;
        disk::write_hastily(&self.folder().targets(), json.as_bytes())
    }

    pub fn write_status(&self, status: &Status) -> Result<()> {
        self.0.lock.confirm()?;
        let json = serde_json::to_vec(status).expect("it is plain data");
        disk::write_hastily(&self.folder().status(), &json)
    }

    /// Adds a line to metrics.jsonl. It must come before the commit of a checkpoint at its step.
    pub fn log_step(&self, record: &StepRecord) -> Result<()> {
        self.0.lock.confirm()?;
        self.0.metrics.append(record.step, record)
    }

    /// Adds a line to eval.jsonl, unless that step has one.
    pub fn log_evaluation(&self, record: &EvalRecord) -> Result<()> {
        self.0.lock.confirm()?;
        self.0.evaluations.append(record.step, record)
    }

    pub fn log_inspection(&self, record: &Inspection) -> Result<()> {
        self.0.lock.confirm()?;
        if self.0.inspections.get().is_none() {
            _ = self.0.inspections.set(Log::resume(self.folder().inspections(), None)?);
        }
        self.0.inspections.wait().append(record.step, record)
    }

    /// The step of eval.jsonl's last line. It tells whether the step that a run resumes at is
    /// still owed its evaluation.
    pub fn last_evaluated_step(&self) -> Option<u64> {
        self.0.evaluations.last_step()
    }

    /// Makes every line logged so far durable.
    pub fn sync_logs(&self) -> Result<()> {
        self.0.metrics.sync()?;
        self.0.evaluations.sync()?;
        self.0.inspections.get().map_or(Ok(()), Log::sync)?;
        crash_point();
        self.0.lock.confirm()
    }

    /// Removes the trained model, if there is one, which marks the run as unfinished. Files that
    /// the run did not write stay.
    pub fn remove_model(&self) -> Result<()> {
        self.0.lock.confirm()?;
        let ledger = Ledger::of(self.folder().path());
        for path in self.folder().outputs() {
            if path.exists() {
                ledger.withdraw(&path).map_err(cannot("remove", &path))?;
                crash_point();
            }
        }
        Ok(())
    }

    /// The step of the newest sound checkpoint.
    pub fn newest_checkpoint(&self) -> Option<u64> {
        self.kept().newest()
    }

    /// Starts the checkpoint of `step`, which will be made of `shares` parts.
    pub fn draft(&self, step: u64, shares: usize) -> Result<Draft> {
        self.0.lock.confirm()?;
        Draft::new(self.folder(), step, shares)
    }

    /// Makes the draft a checkpoint, visible and durable, along with every line logged so far.
    /// Fails unless every share has been added. The step must not have a checkpoint yet.
    ///
    /// `state` is kept as JSON. An `f64` that must come back exactly should go in as its bits.
    pub fn commit(&self, draft: &Draft, state: &impl Serialize, standing: Standing) -> Result<()> {
        draft.write_manifest(state, standing)?;
        // The logs go first: a resumed run never repeats the steps that a checkpoint covers.
        self.sync_logs()?;
        disk::rename(draft.path(), &self.folder().checkpoint(draft.step()))?;
        self.kept().add(draft.step());
        Ok(())
    }

    /// Replaces what the checkpoint of `step` holds of the run's evaluations.
    pub fn write_standing(&self, step: u64, standing: Standing) -> Result<()> {
        self.sync_logs()?;
        let checkpoint = self.folder().checkpoint(step);
        let mut manifest = read_manifest(&checkpoint)?;
        manifest.standing = Some(standing);
        let path = checkpoint.join(manifest::FILE_NAME);
        disk::write_by_way_of(&self.folder().checkpoints(), &path, &manifest.to_bytes())
    }

    /// Deletes the sound checkpoints that `settings` do not keep. Damaged ones count for nothing:
    /// they are set aside, and returned to be reported.
    pub fn prune(
        &self,
        settings: &Settings,
        total_steps: u64,
        standings: &Standings,
    ) -> Result<Vec<Damage>> {
        self.0.lock.confirm()?;
        self.kept().prune(self.folder(), settings, total_steps, standings)
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.0.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A locked run folder that has lost only its unfinished files, so that a job can still be refused.
pub struct Claim {
    folder: RunFolder,
    checkpoint: Option<Checkpoint>,
    damaged: Vec<Damage>,
    lock: Lock,
}

/// A run folder that is locked, and has not been looked into.
pub struct Locked {
    folder: RunFolder,
    lock: Lock,
}

impl Locked {
    pub(super) fn new(folder: RunFolder) -> Result<Self> {
        folder.check()?;
        fs::create_dir_all(folder.path()).map_err(cannot("create", folder.path()))?;
        Ok(Self { lock: Lock::take(folder.path())?, folder })
    }

    /// Finds the newest sound checkpoint, which means reading it whole.
    pub fn claim(self) -> Result<Claim> {
        let Self { folder, lock } = self;
        // Before the disk's room is measured, or a kill in a large write could block the run.
        disk::sweep(folder.path())?;
        disk::sweep(&folder.checkpoints())?;

        let mut damaged = Vec::new();
        for step in folder.steps()?.into_iter().rev() {
            let opened = Checkpoint::open(folder.checkpoint(step), step);
            match opened.and_then(|checkpoint| checkpoint.verify().map(|()| checkpoint)) {
                Ok(sound) => return Ok(Claim { folder, checkpoint: Some(sound), damaged, lock }),
                Err(RunError::Damaged(damage)) => damaged.push(damage),
                Err(other) => return Err(other),
            }
        }
        if !damaged.is_empty() {
            return Err(RunError::NoneSound { path: folder.path().into(), damaged });
        }
        Ok(Claim { folder, checkpoint: None, damaged, lock })
    }
}

impl Claim {
    /// The newest sound checkpoint, verified whole. `None` if the run has not saved one.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    /// The damaged checkpoints that are newer than that one, for the caller to report.
    pub fn damaged(&self) -> &[Damage] {
        &self.damaged
    }

    /// Puts the folder back as it was at that checkpoint: sets the damaged ones aside, and cuts
    /// the logs back.
    pub fn begin(self) -> Result<Run> {
        let Self { folder, checkpoint, damaged, lock } = self;
        let checkpoints = folder.checkpoints();
        fs::create_dir_all(&checkpoints).map_err(cannot("create", &checkpoints))?;
        damaged.iter().try_for_each(|damage| set_aside(&damage.path))?;

        let step = checkpoint.as_ref().map(Checkpoint::step);
        let metrics = Log::resume(folder.metrics(), step)?;
        let evaluations = Log::resume(folder.evaluations(), step)?;
        let inspections = match folder.inspections() {
            path if path.exists() => Log::resume(path, step)?.into(),
            _ => OnceLock::new(),
        };
        model::sync_folder(folder.path()).map_err(cannot("write in", folder.path()))?;
        let kept = Mutex::new(Kept::new(&folder, checkpoint.as_ref())?);
        Ok(Run(Arc::new(Shared { folder, metrics, evaluations, inspections, kept, lock })))
    }
}
