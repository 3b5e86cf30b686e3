//! Finding a checkpoint in a run folder: the newest, the best, or that of a given step.

use std::convert::Infallible;
use std::path::Path;
use std::str::FromStr;

use super::ranking::Standings;
use super::reader::{Checkpoint, read_manifest};
use super::standing::Figure;
use crate::run::error::{Result, RunError};
use crate::run::folder::RunFolder;

impl RunFolder {
    /// How many of the run's checkpoints pruning may delete to make room for later ones.
    pub fn retirable_checkpoints(&self) -> Result<u64> {
        let may_retire =
            |step: &u64| read_manifest(&self.checkpoint(*step)).is_ok_and(|x| x.may_retire);
        Ok(self.steps()?.into_iter().filter(may_retire).count() as u64)
    }

    /// The checkpoint at `step`, or else the newest. Takes no lock and changes nothing.
    pub fn open(&self, step: Option<u64>) -> Result<Checkpoint> {
        loop {
            let path = self.path().to_owned();
            let kept = self.steps()?;
            let Some(&newest) = kept.last() else {
                return Err(RunError::NoCheckpoint(path));
            };
            let step = step.unwrap_or(newest);
            if !kept.contains(&step) {
                return Err(RunError::NoSuchStep { path, step, kept });
            }
            let opened = Checkpoint::open(self.checkpoint(step), step);
            // A live trainer may have retired the checkpoint since the listing. If so, look again.
            if opened.is_ok() || self.steps()?.contains(&step) {
                return opened;
            }
        }
    }

    /// The step of the checkpoint whose evaluation is best by `figure`, if any has been evaluated.
    pub fn best_step(&self, figure: Figure) -> Result<Option<u64>> {
        Ok(Standings::read(self, Some(figure), u64::MAX)?.best_among(&self.steps()?))
    }
}

/// `RUN` or `RUN@STEP`, as commands take it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunAt {
    pub folder: RunFolder,
    /// `None` means the newest checkpoint.
    pub step: Option<u64>,
}

impl RunAt {
    pub fn open(&self) -> Result<Checkpoint> {
        self.folder.open(self.step)
    }
}

impl FromStr for RunAt {
    type Err = Infallible;

    /// A folder whose own name ends like a step is taken as that folder.
    fn from_str(text: &str) -> Result<Self, Infallible> {
        let (folder, step) = text
            .rsplit_once('@')
            .filter(|_| !Path::new(text).is_dir())
            .and_then(|(folder, step)| Some((folder, Some(step.parse().ok()?))))
            .unwrap_or((text, None));
        Ok(Self { folder: RunFolder::new(folder), step })
    }
}
