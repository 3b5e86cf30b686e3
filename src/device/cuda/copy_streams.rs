//! The streams on which a program's transfers run beside its other tasks.

use crate::compile::{Direction, Phase, Transfer};
use crate::device::Result;
use crate::device::nvidia::driver::{Address, CudaContext, CudaEvent, Stream};

/// A stream for each [`Direction`], since a GPU can copy both ways at once.
pub struct CopyStreams([CopyStream; 2]);

struct CopyStream {
    stream: Stream,
    /// Marks the tasks that a transfer must come after.
    fork: CudaEvent,
    /// Marks the end of each of a program's transfers.
    ends: Vec<CudaEvent>,
}

/// How many of a program's transfers have started and finished, by [`Direction`] and [`Phase`].
#[derive(Default)]
pub struct TransferCounts([[usize; 2]; 2]);

impl CopyStreams {
    pub fn new(context: CudaContext) -> Result<Self> {
        let open = || -> Result<_> {
            let fork = CudaEvent::untimed(context)?;
            Ok(CopyStream { stream: Stream::new(context)?, fork, ends: Vec::new() })
        };
        Ok(Self([open()?, open()?]))
    }

    /// Makes room for a program with so many transfers in one direction.
    pub fn reserve(&mut self, direction: Direction, count: usize) -> Result<()> {
        let CopyStream { stream, ends, .. } = &mut self.0[direction as usize];
        while ends.len() < count {
            ends.push(CudaEvent::untimed(stream.context)?);
        }
        Ok(())
    }

    /// Puts one phase of a transfer among the tasks on `main`, whether or not that is being captured.
    pub fn enqueue(
        &self,
        main: &Stream,
        Transfer { direction, phase, bytes }: Transfer,
        [from, to]: [Address; 2],
        counts: &mut TransferCounts,
    ) -> Result<()> {
        let CopyStream { stream, fork, ends } = &self.0[direction as usize];
        let count = &mut counts.0[direction as usize][phase as usize];
        let end = &ends[*count];
        *count += 1;
        match phase {
            Phase::Start => {
                main.record(fork)?;
                stream.wait_for(fork)?;
                stream.copy_anywhere(from, to, bytes)?;
                stream.record(end)
            }
            Phase::Finish => main.wait_for(end),
        }
    }
}
