//! When a run is asked to stop early.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// When to stop before the job's last step.
#[derive(Clone, Default)]
pub struct Stop {
    pub after_step: Option<u64>,
    /// The number of a signal that has arrived, or 0.
    pub signal: Arc<AtomicUsize>,
}

impl Stop {
    pub fn signal(&self) -> Option<i32> {
        Some(self.signal.load(Ordering::Relaxed) as i32).filter(|&signal| signal != 0)
    }

    pub fn is_reached(&self, step: u64) -> bool {
        self.after_step.is_some_and(|last| step >= last)
    }
}
