//! The entries of a job's plan, and which of them a micro-batch runs.

use std::num::NonZeroU64;
use std::sync::Arc;

use crate::plan::EntryId;

/// What one of a job's entries is for. A `length` of 0 is the data's own, and later ones are shorter.
#[derive(Clone, Copy, PartialEq)]
pub enum EntryKind {
    Training {
        length: usize,
    },
    /// Training, with a head that scores at most so many tokens.
    FewTargets {
        capacity: usize,
    },
    Evaluation,
    /// Training with taps.
    Inspection {
        length: usize,
    },
}

#[derive(Clone)]
pub struct Entries {
    /// By [`EntryId`].
    pub kinds: Arc<[EntryKind]>,
    pub inspect_every: Option<NonZeroU64>,
}

impl Entries {
    /// For `step`, on rows of the length with this number.
    pub fn for_step(&self, step: u64, length: usize) -> EntryId {
        let kind = match self.inspects(step) {
            true => EntryKind::Inspection { length },
            false => EntryKind::Training { length },
        };
        self.find(|x| x == kind).expect("the plan has each length")
    }

    /// Whether a micro-batch of `step` may take an entry of [`Self::for_targets`].
    pub fn counts_targets(&self, step: u64) -> bool {
        !self.inspects(step) && self.for_targets(0).is_some()
    }

    /// The first entry with a head for few targets that holds so many.
    pub fn for_targets(&self, count: usize) -> Option<EntryId> {
        self.find(|kind| matches!(kind, EntryKind::FewTargets { capacity } if capacity >= count))
    }

    pub fn evaluation(&self) -> Option<EntryId> {
        self.find(|kind| kind == EntryKind::Evaluation)
    }

    pub fn inspects(&self, step: u64) -> bool {
        self.inspect_every.is_some_and(|every| step.is_multiple_of(every.get()))
    }

    fn find(&self, is_wanted: impl Fn(EntryKind) -> bool) -> Option<EntryId> {
        self.kinds.iter().copied().position(is_wanted).map(EntryId)
    }
}
