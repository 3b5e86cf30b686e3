//! Copies between ordinary host memory and a GPU, through a ring of page-locked memory.
//!
//! The driver would do this too, but with one thread, and waiting for the stream each time.

use std::collections::VecDeque;
use std::ops::Range;

use crate::compile::ALIGNMENT_BYTES;
use crate::device::Result;
use crate::device::nvidia::driver::{
    Address, CudaContext, CudaEvent, GpuMemory, PinnedMemory, Stream, copy_in_parallel,
};

const RING_BYTES: usize = 32 << 20;
/// The host fills or empties one piece while the GPU copies the others.
const PIECE_BYTES: usize = 8 << 20;

/// Smaller inputs are not prefetched: they cross the bus in a small part of any pass.
const WORTH_PREFETCHING_BYTES: usize = 4 << 20;
const LARGEST_PREFETCH_BYTES: usize = 256 << 20;

/// The size of the [`PrefetchBuffer`] for inputs of `input_bytes`, or zero if they need none.
pub fn prefetch_bytes(input_bytes: usize) -> usize {
    let whole = input_bytes.next_multiple_of(PIECE_BYTES).clamp(RING_BYTES, LARGEST_PREFETCH_BYTES);
    if input_bytes < WORTH_PREFETCHING_BYTES { 0 } else { whole }
}

/// A copy of the ring on the GPU. Its own stream fills it while the stage's stream is busy, which
/// then only has to copy within the GPU.
struct PrefetchBuffer {
    memory: GpuMemory,
    stream: Stream,
    arrived: CudaEvent,
}

pub struct Staging {
    ring: PinnedMemory,
    ring_bytes: usize,
    prefetch: Option<PrefetchBuffer>,
    /// Where the next piece starts, if it fits there.
    head: usize,
    /// The pieces that the GPU may still be copying, oldest first.
    busy: VecDeque<(Range<usize>, CudaEvent)>,
    spare_events: Vec<CudaEvent>,
}

impl Staging {
    pub fn new(context: CudaContext, prefetch_bytes: usize) -> Result<Self> {
        let prefetch = || -> Result<_> {
            let memory = GpuMemory::new(context, prefetch_bytes)?;
            let stream = Stream::new(context)?;
            Ok(PrefetchBuffer { memory, stream, arrived: CudaEvent::untimed(context)? })
        };
        let ring_bytes = prefetch_bytes.max(RING_BYTES);
        Ok(Self {
            ring: PinnedMemory::new(context, ring_bytes)?,
            ring_bytes,
            prefetch: (prefetch_bytes > 0).then(prefetch).transpose()?,
            head: 0,
            busy: VecDeque::new(),
            spare_events: Vec::new(),
        })
    }

    pub fn prefetch_bytes(&self) -> usize {
        self.prefetch.as_ref().map_or(0, |prefetch| prefetch.memory.bytes)
    }

    /// Copies `bytes` to the GPU. It waits for the stream only while the ring is full.
    pub fn upload(&mut self, stream: &Stream, bytes: &[u8], to: Address) -> Result<()> {
        for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
            let start = self.claim(piece.len())?;
            // SAFETY: `claim` waited for every copy that used this range.
            copy_in_parallel(piece, unsafe { self.ring.slice(start, piece.len()) });
            let to = to + (index * PIECE_BYTES) as u64;
            if let Some(PrefetchBuffer { memory, stream: side, arrived }) = &self.prefetch {
                let prefetched = memory.at(start, piece.len());
                side.copy_in(&self.ring, start, prefetched, piece.len())?;
                side.record(arrived)?;
                stream.wait_for(arrived)?;
                stream.copy(prefetched, to, stream.context, piece.len())?;
            } else {
                stream.copy_in(&self.ring, start, to, piece.len())?;
            }
            self.mark_busy(stream, start..start + piece.len())?;
        }
        Ok(())
    }

    /// Copies from the GPU into `bytes`. The stream orders these copies after any uploads, so they
    /// may use the whole ring.
    pub fn download(&mut self, stream: &Stream, from: Address, bytes: &mut [u8]) -> Result<()> {
        const AHEAD: usize = RING_BYTES / PIECE_BYTES;
        let total = bytes.len();
        let mut requests = (0..total).step_by(PIECE_BYTES).peekable();
        let mut uploads = self.busy.len();
        for (index, piece) in bytes.chunks_mut(PIECE_BYTES).enumerate() {
            while let Some(offset) = requests.next_if(|offset| offset / PIECE_BYTES < index + AHEAD)
            {
                let start = offset % RING_BYTES;
                let length = PIECE_BYTES.min(total - offset);
                stream.copy_out(from + offset as u64, &self.ring, start, length)?;
                self.mark_busy(stream, start..start + length)?;
            }
            (0..=std::mem::take(&mut uploads)).try_for_each(|_| self.await_oldest())?;
            // SAFETY: this piece's copy has ended, and no other into its range is asked for yet.
            copy_in_parallel(
                unsafe { self.ring.slice(index % AHEAD * PIECE_BYTES, piece.len()) },
                piece,
            );
        }
        Ok(())
    }

    /// Finds `bytes` of the ring that no copy is using, and gives their offset.
    fn claim(&mut self, bytes: usize) -> Result<usize> {
        while self.busy.front().map_or(Ok(false), |(_, event)| event.has_passed())? {
            self.await_oldest()?;
        }
        let start =
            if self.busy.is_empty() || self.head + bytes > self.ring_bytes { 0 } else { self.head };
        while self.busy.iter().any(|(range, _)| range.start < start + bytes && start < range.end) {
            self.await_oldest()?;
        }
        self.head = (start + bytes).next_multiple_of(ALIGNMENT_BYTES);
        Ok(start)
    }

    fn mark_busy(&mut self, stream: &Stream, range: Range<usize>) -> Result<()> {
        let event =
            self.spare_events.pop().map_or_else(|| CudaEvent::untimed(stream.context), Ok)?;
        stream.record(&event)?;
        self.busy.push_back((range, event));
        Ok(())
    }

    fn await_oldest(&mut self) -> Result<()> {
        let (_, event) = self.busy.pop_front().expect("a piece is busy");
        event.synchronize()?;
        self.spare_events.push(event);
        Ok(())
    }
}
