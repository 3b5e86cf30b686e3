//! What a stage's device did, and when. The series, the status and the trace all come from these.

use std::time::Instant;

use crate::device::Operation;
use crate::plan::Action;
use crate::run::Occupation;

/// A stretch of one stage's time. A stage's spans follow each other with no gaps, apart from
/// NCCL's, which run beside them.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub label: SpanLabel,
    pub start: Instant,
    pub end: Instant,
}

/// What a span was spent on. A wait has the step and the action of the work that follows it.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SpanLabel {
    pub kind: Occupation,
    /// `None` in an evaluation.
    pub step: Option<u64>,
    /// `None` for work that belongs to a whole step, such as the update.
    pub action: Option<Action>,
    /// What NCCL did, if the span is on its stream.
    pub nccl: Option<Operation>,
}

/// The seconds spent on each occupation, indexed by `Occupation as usize`.
pub(super) type OccupationSeconds = [f64; Occupation::ALL.len()];

impl Span {
    pub fn seconds(&self) -> f64 {
        (self.end - self.start).as_secs_f64()
    }
}

pub(super) fn add_up(spans: &[Span], mut seconds: OccupationSeconds) -> OccupationSeconds {
    let own = spans.iter().filter(|span| span.label.nccl.is_none());
    own.for_each(|span| seconds[span.label.kind as usize] += span.seconds());
    seconds
}
