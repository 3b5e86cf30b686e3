//! The entries of a job's plan, and which of them a step runs.

use std::num::NonZeroU64;

use crate::plan::EntryId;

/// The plan's entries are, in order: training at each length of rows, longest first; evaluation, if
/// there is data for it; and training with taps at each length, if steps are inspected.
#[derive(Clone, Copy)]
pub struct Entries {
    pub lengths: usize,
    pub evaluates: bool,
    pub inspect_every: Option<NonZeroU64>,
}

impl Entries {
    /// For `step`, on rows of the length with this number.
    pub fn for_step(self, step: u64, length: usize) -> EntryId {
        let inspections = self.lengths + usize::from(self.evaluates);
        EntryId(if self.inspects(step) { inspections + length } else { length })
    }

    pub fn evaluation(self) -> Option<EntryId> {
        self.evaluates.then_some(EntryId(self.lengths))
    }

    pub fn inspects(self, step: u64) -> bool {
        self.inspect_every.is_some_and(|every| step.is_multiple_of(every.get()))
    }
}
