//! The stream on which all of a stage's NCCL operations run: one at a time, beside its programs.

use std::collections::VecDeque;

use crate::device::nvidia::driver::{CudaContext, CudaEvent, Stream};
use crate::device::{Result, Ticket};

pub struct NcclStream {
    pub stream: Stream,
    /// Marks the work that an operation must come after.
    fork: CudaEvent,
    /// Marks the end of each ticket's work, from `first_pending` on.
    ends: VecDeque<CudaEvent>,
    first_pending: u64,
    spare: Vec<CudaEvent>,
}

impl NcclStream {
    pub fn new(context: CudaContext) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(context)?,
            fork: CudaEvent::untimed(context)?,
            ends: VecDeque::new(),
            first_pending: 0,
            spare: Vec::new(),
        })
    }

    /// Puts later operations behind all that `main` has queued.
    pub fn follow(&self, main: &Stream) -> Result<()> {
        main.record(&self.fork)?;
        self.stream.wait_for(&self.fork)
    }

    /// Stands for all the operations so far.
    pub fn ticket(&mut self) -> Result<Ticket> {
        let end = self.spare.pop().map_or_else(|| CudaEvent::untimed(self.stream.context), Ok)?;
        self.stream.record(&end)?;
        self.ends.push_back(end);
        Ok(Ticket(self.first_pending + self.ends.len() as u64 - 1))
    }

    /// Makes `main` wait for a ticket, unless it has waited for that or a later one.
    pub fn join(&mut self, main: &Stream, Ticket(number): Ticket) -> Result<()> {
        let Some(index) = number.checked_sub(self.first_pending) else { return Ok(()) };
        main.wait_for(&self.ends[index as usize])?;
        self.spare.extend(self.ends.drain(..=index as usize));
        self.first_pending = number + 1;
        Ok(())
    }
}
