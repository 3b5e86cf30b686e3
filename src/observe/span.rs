//! What a stage's device did, and when. The series, the status and the trace all come from these.

use std::time::Instant;

use crate::plan::Action;
use crate::run::Occupation;

/// A stage's spans lie end to end.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub label: SpanLabel,
    pub start: Instant,
    pub end: Instant,
}

/// A wait has the step and the action of the work that ends it.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SpanLabel {
    pub kind: Occupation,
    /// `None` in an evaluation.
    pub step: Option<u64>,
    /// `None` for what belongs to a whole step.
    pub action: Option<Action>,
}

/// Indexed by `Occupation as usize`.
pub(super) type Seconds = [f64; Occupation::ALL.len()];

impl Span {
    pub fn seconds(&self) -> f64 {
        (self.end - self.start).as_secs_f64()
    }
}

pub(super) fn add_up(spans: &[Span], mut seconds: Seconds) -> Seconds {
    spans.iter().for_each(|span| seconds[span.label.kind as usize] += span.seconds());
    seconds
}
