//! How a trainer takes a run folder over: it locks the folder, finds the checkpoint to resume from,
//! and only then begins to change it.

use std::fs;

use super::checkpoint::{Checkpoint, set_aside};
use super::disk;
use super::error::{Damage, Result, RunError, cannot};
use super::folder::RunFolder;
use super::lock::Lock;
use super::writer::Run;

impl RunFolder {
    /// Creates the folder if need be, and takes its lock.
    ///
    /// If the lock was last held on another machine, this first watches the lease for a heartbeat,
    /// which takes some seconds.
    pub fn lock(&self) -> Result<Locked> {
        Locked::new(self.clone())
    }

    /// Takes the folder's lock, and finds the newest sound checkpoint.
    pub fn claim(&self) -> Result<Claim> {
        self.lock()?.claim()
    }
}

/// A locked run folder whose checkpoints have not been read yet.
pub struct Locked {
    folder: RunFolder,
    lock: Lock,
}

impl Locked {
    fn new(folder: RunFolder) -> Result<Self> {
        folder.check()?;
        fs::create_dir_all(folder.path()).map_err(cannot("create", folder.path()))?;
        Ok(Self { lock: Lock::take(folder.path())?, folder })
    }

    /// Finds the newest sound checkpoint, which means reading it whole.
    pub fn claim(self) -> Result<Claim> {
        let Self { folder, lock } = self;
        // Sweep before the free space is measured, or what a kill left of a large write could keep
        // the run from resuming.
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

/// A locked run folder whose checkpoint to resume from is known. Only unfinished files have been
/// removed, so a job can still be refused without harm to the run.
pub struct Claim {
    folder: RunFolder,
    checkpoint: Option<Checkpoint>,
    damaged: Vec<Damage>,
    lock: Lock,
}

impl Claim {
    /// The newest sound checkpoint, verified whole. `None` if the run has not saved one.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    /// The damaged checkpoints that are newer than [`Self::checkpoint`], for the caller to report.
    pub fn damaged(&self) -> &[Damage] {
        &self.damaged
    }

    /// Puts the folder back as it was at [`Self::checkpoint`]: sets the damaged checkpoints aside,
    /// and cuts the logs back.
    pub fn begin(self) -> Result<Run> {
        let Self { folder, checkpoint, damaged, lock } = self;
        let checkpoints = folder.checkpoints();
        fs::create_dir_all(&checkpoints).map_err(cannot("create", &checkpoints))?;
        damaged.iter().try_for_each(|damage| set_aside(&damage.path))?;

        Run::resume(folder, lock, checkpoint.as_ref())
    }
}
