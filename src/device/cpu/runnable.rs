//! What every kind of work looks like once the CPU has prepared it.

use super::memory::ByteSpan;
use super::workers::{Worker, WorkspaceSize};

/// A [`Work`](crate::compile::Work), ready to run.
pub trait Runnable: Sync {
    fn workspace(&self) -> WorkspaceSize;

    /// Roughly how long the work takes on one core.
    fn cycles(&self) -> usize;

    /// Does the work. Every worker calls this, so it may touch tensors only within
    /// [`Worker::run_jobs`].
    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker);
}

/// Steps that run one after another, on the same arguments.
impl Runnable for Vec<Box<dyn Runnable>> {
    fn workspace(&self) -> WorkspaceSize {
        WorkspaceSize::largest(self.iter().map(|step| step.workspace()))
    }

    fn cycles(&self) -> usize {
        self.iter().map(|step| step.cycles()).sum()
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        self.iter().for_each(|step| step.run(arguments, worker));
    }
}
