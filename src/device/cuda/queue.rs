//! Makes the stages that share a GPU take turns, a whole program at a time.
//!
//! Each kernel is laid out to fill the GPU, and finds its input in the L2 cache. Interleaving those
//! of four streams made a step 8% slower. Turns go in the order in which hosts ask for them, which
//! is after all that a program waits for, so they cannot deadlock.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::device::Result;
use crate::device::nvidia::driver::{CudaContext, CudaEvent, Stream};

/// The end of the latest turn on one GPU.
#[derive(Clone)]
pub struct ProgramQueue(Arc<Mutex<CudaEvent>>);

impl ProgramQueue {
    pub fn of_gpu(index: usize, context: CudaContext) -> Result<Self> {
        static GPUS: Mutex<BTreeMap<usize, ProgramQueue>> = Mutex::new(BTreeMap::new());
        let first = Self(Arc::new(Mutex::new(CudaEvent::untimed(context)?)));
        let mut gpus = GPUS.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(gpus.entry(index).or_insert(first).clone())
    }

    /// Holds `stream`, but not the host, until the turns before this one have ended.
    pub fn submit(&self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        stream.wait_for(&latest)?;
        enqueue()?;
        stream.record(&latest)
    }
}
