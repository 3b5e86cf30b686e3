//! Runs the programs of stages that share a GPU one at a time.
//!
//! Each kernel is laid out to fill the GPU, and finds its input in the L2 cache. Interleaving the
//! kernels of four streams made a step 8% slower. Programs run in the order in which they are
//! submitted. A program is submitted only after everything that it waits for, so the queue cannot
//! deadlock.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::device::Result;
use crate::device::nvidia::driver::{CudaContext, CudaEvent, Stream};

/// One GPU's queue, held as the event that marks the end of its latest program.
#[derive(Clone)]
pub struct ProgramQueue(Arc<Mutex<CudaEvent>>);

impl ProgramQueue {
    pub fn of_gpu(index: usize, context: CudaContext) -> Result<Self> {
        static GPUS: Mutex<BTreeMap<usize, ProgramQueue>> = Mutex::new(BTreeMap::new());
        let first = Self(Arc::new(Mutex::new(CudaEvent::untimed(context)?)));
        let mut gpus = GPUS.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(gpus.entry(index).or_insert(first).clone())
    }

    /// Puts what `enqueue` launches behind all earlier programs. `stream` waits for those; the host
    /// does not.
    pub fn submit(&self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        stream.wait_for(&latest)?;
        enqueue()?;
        stream.record(&latest)
    }
}
