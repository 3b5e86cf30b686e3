//! How a run's evaluations compare: which was the best, and how many have brought no gain.
//!
//! Each checkpoint's manifest holds its [`Standing`], so all of it comes out the same after a kill.
//! eval.jsonl is read only for the checkpoints of troupe 0.1.0, which hold none.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::{fs, io};

use serde::Deserialize;

use super::reader::read_manifest;
use super::standing::{Figure, Standing};
use crate::run::error::{Result, cannot};
use crate::run::folder::RunFolder;
use crate::run::log::EvalRecord;

/// A run's evaluations so far, and the ranking of its checkpoints by one figure.
#[derive(Clone, Debug, Default)]
pub struct Standings {
    figure: Figure,
    latest: Standing,
    /// The score of each checkpoint that was evaluated on the latest evaluation set, by step. Lower
    /// is better.
    scores: BTreeMap<u64, f32>,
}

impl Standings {
    /// Reads the standings as of the newest checkpoint up to `last_step`. With no `best`, only that
    /// one checkpoint is read.
    pub fn read(folder: &RunFolder, best: Option<Figure>, last_step: u64) -> Result<Self> {
        let steps = folder.steps()?.into_iter().rev().filter(|&step| step <= last_step);
        let manifests = steps.filter_map(|step| read_manifest(&folder.checkpoint(step)).ok());
        let wanted = manifests.take(if best.is_some() { usize::MAX } else { 1 });
        let stored = Vec::from_iter(wanted.map(|manifest| (manifest.step, manifest.standing)));
        let are_all_stored = stored.iter().all(|(_, standing)| standing.is_some());
        let logged = if are_all_stored { BTreeMap::new() } else { logged_standings(folder)? };

        let mut standings = Self { figure: best.unwrap_or_default(), ..Self::default() };
        for (step, standing) in stored.into_iter().rev() {
            let from_log = || logged.range(..=step).next_back().map(|(_, standing)| *standing);
            let standing = standing.or_else(from_log).unwrap_or_default();
            if standing.evaluation_set != standings.latest.evaluation_set {
                standings.scores.clear();
            }
            standings.latest = standing;
            standings.note_checkpoint(step);
        }
        Ok(standings)
    }

    pub fn figure(&self) -> Figure {
        self.figure
    }

    /// The standing to store in the next checkpoint.
    pub fn latest(&self) -> Standing {
        self.latest
    }

    pub fn has_evaluated(&self, step: u64) -> bool {
        self.latest.evaluated_step == Some(step)
    }

    /// Counts an evaluation, unless its step has been evaluated already.
    pub fn add(&mut self, record: &EvalRecord) {
        if !self.has_evaluated(record.step) {
            self.latest.add(record.step, record.loss, record.accuracy);
        }
    }

    /// Ranks the checkpoint of `step`, if the last evaluation was at that step.
    pub fn note_checkpoint(&mut self, step: u64) {
        self.scores.extend(self.score_at(step).map(|score| (step, score)));
    }

    /// Whether the last evaluation was at `step`, and beats those of all the checkpoints.
    pub fn is_new_best(&self, step: u64) -> bool {
        self.score_at(step).is_some_and(|score| self.scores.values().all(|&other| score < other))
    }

    /// Whether the last `patience` evaluations have brought no gain, so that the run should stop.
    pub fn exhaust(&self, patience: Option<NonZeroU64>) -> bool {
        let without_gain = self.latest.scores(self.figure).evaluations_without_gain;
        patience.is_some_and(|patience| without_gain >= patience.get())
    }

    /// The one of `steps` with the best evaluation, and of equals the earliest.
    pub fn best_among(&self, steps: &[u64]) -> Option<u64> {
        let scored = steps.iter().filter_map(|step| self.scores.get_key_value(step));
        scored.min_by(|a, b| a.1.total_cmp(b.1).then(a.0.cmp(b.0))).map(|(&step, _)| step)
    }

    fn score_at(&self, step: u64) -> Option<f32> {
        self.latest.scores(self.figure).last.filter(|_| self.has_evaluated(step))
    }
}

/// The standing after each line of eval.jsonl, by step.
fn logged_standings(folder: &RunFolder) -> Result<BTreeMap<u64, Standing>> {
    #[derive(Deserialize)]
    struct Line {
        step: u64,
        loss: Option<f64>,
        accuracy: Option<f64>,
    }

    let log = match fs::read(folder.evaluations()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        log => log.map_err(cannot("read", &folder.evaluations()))?,
    };
    let lines = log.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    let lines = lines.filter_map(|line| serde_json::from_slice::<Line>(line).ok());
    let mut standing = Standing::default();
    let after = |Line { step, loss, accuracy }| {
        standing.add(step, loss.unwrap_or(f64::NAN), accuracy);
        (step, standing)
    };
    Ok(lines.map(after).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tie_or_a_loss_that_is_not_finite_is_no_gain() {
        let mut standings = Standings { figure: Figure::Accuracy, ..Standings::default() };
        for (step, (loss, accuracy)) in
            (1..).zip([(1.0, 0.5), (2.0, 0.7), (0.5, 0.7), (f64::NAN, 0.9)])
        {
            standings.add(&EvalRecord { step, loss, accuracy: Some(accuracy), perplexity: None });
            assert_eq!(standings.is_new_best(step), step <= 2);
            standings.note_checkpoint(step);
        }
        assert!(standings.exhaust(NonZeroU64::new(2)) && !standings.exhaust(NonZeroU64::new(3)));
        assert_eq!(standings.best_among(&[4, 3, 2, 1]), Some(2));
        assert_eq!(standings.best_among(&[1, 3, 4]), Some(3));
        assert_eq!(standings.best_among(&[4, 5]), None);
    }
}
