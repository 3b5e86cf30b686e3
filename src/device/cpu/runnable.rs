//! What every kind of work looks like once the CPU has prepared it.

use super::memory::Span;
use super::team::{Needs, Worker};

/// A [`Work`](crate::compile::Work), ready to run.
pub trait Routine: Sync {
    fn needs(&self) -> Needs;

    /// Roughly how long it takes on one core.
    fn cycles(&self) -> usize;

    /// Every worker calls this, so it may touch tensors only within [`Worker::share`].
    fn run(&self, arguments: &[Span], worker: &mut Worker);
}
