//! Retiring old checkpoints, at a cost that does not grow with the number that stay.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::ranking::Standings;
use super::reader::Checkpoint;
use super::settings::Settings;
use crate::run::disk;
use crate::run::error::{Damage, Result, RunError};
use crate::run::folder::RunFolder;

/// How many of the newest checkpoints are opened again, along with the best, before any other is
/// deleted.
const MOST_REOPENED: usize = 4;

/// A run's checkpoints as its trainer knows them, by step.
pub(in crate::run) struct KeptCheckpoints(BTreeMap<u64, Condition>);

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Unread,
    /// This process wrote the checkpoint, or has read it whole.
    Sound {
        may_retire: bool,
    },
}

impl KeptCheckpoints {
    /// Lists the checkpoints in `folder`, of which `verified` has been read whole.
    pub fn new(folder: &RunFolder, verified: Option<&Checkpoint>) -> Result<Self> {
        let unread = folder.steps()?.into_iter().map(|step| (step, Condition::Unread));
        let sound = verified.map(|x| (x.step(), Condition::Sound { may_retire: x.may_retire() }));
        Ok(Self(unread.chain(sound).collect()))
    }

    pub fn newest(&self) -> Option<u64> {
        self.0.keys().next_back().copied()
    }

    pub fn add(&mut self, step: u64) {
        self.0.insert(step, Condition::Sound { may_retire: true });
    }

    /// See [`Run::prune`](crate::run::Run::prune).
    pub fn prune(
        &mut self,
        folder: &RunFolder,
        settings: &Settings,
        total_steps: u64,
        standings: &Standings,
    ) -> Result<Vec<Damage>> {
        if self.0.len() <= settings.keep.get() {
            return Ok(Vec::new());
        }
        let best = |kept: &Self| settings.best.and_then(|_| standings.best_among(&kept.steps()));
        let mut damaged = Vec::new();
        let mut reopened = 0;
        let best_so_far = best(self);
        for (step, condition) in self.0.clone().into_iter().rev() {
            if reopened < MOST_REOPENED
                || condition == Condition::Unread
                || Some(step) == best_so_far
            {
                damaged.extend(self.examine(folder, step));
                reopened += usize::from(self.0.contains_key(&step));
            }
        }
        if !self.0.is_empty() {
            damaged.iter().try_for_each(|damage| set_aside(&damage.path))?;
        }

        let best = best(self);
        for step in settings.outdated(&self.steps(), total_steps) {
            if Some(step) != best && self.0[&step] == (Condition::Sound { may_retire: true }) {
                self.0.remove(&step);
                // The user may have deleted the checkpoint already.
                if folder.checkpoint(step).exists() {
                    disk::remove_atomically(&folder.checkpoint(step))?;
                }
            }
        }
        Ok(damaged)
    }

    fn steps(&self) -> Vec<u64> {
        self.0.keys().copied().collect()
    }

    /// Opens a checkpoint, forgets it unless it is sound, and returns its damage. A failure that is
    /// not damage, such as a denied permission, returns nothing.
    fn examine(&mut self, folder: &RunFolder, step: u64) -> Option<Damage> {
        let is_unread = self.0.remove(&step) == Some(Condition::Unread);
        // Opening finds missing and truncated files. Reading every tensor again after each save
        // would cost several times the save itself.
        let verify =
            |saved: Checkpoint| if is_unread { saved.verify().map(|()| saved) } else { Ok(saved) };
        match Checkpoint::open(folder.checkpoint(step), step).and_then(verify) {
            Ok(saved) => {
                self.0.insert(step, Condition::Sound { may_retire: saved.may_retire() });
                None
            }
            Err(RunError::Damaged(damage)) if damage.path.exists() => Some(damage),
            Err(_) => None,
        }
    }
}

/// Renames `step-00000500` to `damaged-1-step-00000500`, or to the first such name that is free.
pub(in crate::run) fn set_aside(checkpoint: &Path) -> Result<()> {
    let name = checkpoint.file_name().expect("a checkpoint has a name").display();
    let aside = |number: u32| checkpoint.with_file_name(format!("damaged-{number}-{name}"));
    let free: Option<PathBuf> = (1..u32::MAX).map(aside).find(|path| !path.exists());
    disk::rename(checkpoint, &free.expect("some number is free"))
}
