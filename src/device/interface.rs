//! The trait that every kind of device implements, and the handles that it gives out.

use std::ops::{Index, IndexMut, Range};
use std::time::Instant;
use std::vec;

use bytes::Bytes;

use super::nvidia::nccl::{Call, Communicator, Operation};
use super::{Result, TransferBuffer};
use crate::compile::{Arena, Place, Program, Residence};

/// One stage's share of a processor: its memory, and a queue of work that runs in order.
///
/// Calls may return before their work is done. Only `download` and `synchronize` wait for it.
/// A device stays on the thread that opened it, and frees its memory when dropped.
pub trait Device {
    /// Allocates zeroed memory, aligned to `ALIGNMENT_BYTES`. `bytes` may be zero.
    fn allocate(&mut self, bytes: usize) -> Result<Buffer>;

    /// As `allocate`, in the host's memory.
    fn allocate_on_host(&mut self, bytes: usize) -> Result<Buffer> {
        self.allocate(bytes)
    }

    /// Does all that can be done for `programs` before they are bound: compiling, choosing
    /// algorithms, reserving workspace. Equal work is prepared once. They must have no collective.
    fn load(&mut self, programs: &[&Program]) -> Result<Vec<Loaded>>;

    /// Makes every later `load` choose only work whose results repeat bit for bit, or else fail.
    fn require_determinism(&mut self);

    /// Ties a program to memory, whose contents it leaves as they are. Call it only after the last
    /// `load`. Panics if an arena that the program uses is missing or too small.
    fn bind(&mut self, program: Loaded, arenas: &Arenas) -> Result<Bound>;

    /// Queues a program. It allocates nothing, and waits for nothing.
    fn run(&mut self, program: Bound) -> Result<()>;

    /// Runs a program once, waits for it, and gives each task's seconds.
    fn time_tasks(&mut self, program: Bound) -> Result<Vec<f64>>;

    /// Announces how large one pass's inputs are, so that the device can upload them while the pass
    /// before is still running.
    fn expect_inputs(&mut self, _bytes: usize) -> Result<()> {
        Ok(())
    }

    /// Copies `bytes` to the device. The caller may reuse `bytes` as soon as this returns.
    fn upload(&mut self, bytes: &[u8], to: Region) -> Result<()>;

    /// Copies a region to the host, once all earlier work has ended.
    fn download(&mut self, from: Region, bytes: &mut [u8]) -> Result<()>;

    /// The bytes of a region that lies in the host's memory, with no copy, once all earlier work
    /// has ended. Panics if it lies elsewhere.
    ///
    /// # Safety
    /// Nothing may write to the region until the result and all its clones have been dropped.
    unsafe fn lend(&mut self, region: Region) -> Result<Bytes>;

    /// Copies the regions, end to end, into a transfer buffer that was made for this device to
    /// send.
    fn pack(&mut self, from: &[Region], transfer_buffer: &mut TransferBuffer) -> Result<()>;

    /// Copies a received transfer buffer into the regions. The buffer may go back to its sender as
    /// soon as this returns.
    fn unpack(&mut self, transfer_buffer: &mut TransferBuffer, to: &[Region]) -> Result<()>;

    /// Waits for all queued work.
    fn synchronize(&mut self) -> Result<()>;

    /// The intervals that have ended since the last call, in order: one for each `run`, `pack` and
    /// `unpack`. It does not wait for work that is still running.
    fn take_intervals(&mut self) -> Result<BusyIntervals<'_>>;

    /// The memory that the device holds beyond the buffers from `allocate`.
    fn workspace_bytes(&self) -> usize;

    /// `None` unless it is a GPU.
    fn nccl(&mut self) -> Option<&mut dyn NcclDevice> {
        None
    }
}

/// A device's second queue, for NCCL's operations. Each starts after all that both queues hold, and
/// runs beside the first queue's later work. Each `start` and `transfer` gives the device an interval.
pub trait NcclDevice {
    /// Queues `calls` as one group. Their regions are in use until the ticket has been finished.
    fn start(&mut self, communicator: &Communicator, calls: &[Call<Region>]) -> Result<Ticket>;

    /// Puts the first queue's later work behind the ticket's calls, and all before them.
    fn finish(&mut self, ticket: Ticket) -> Result<()>;

    /// Sends or receives the first `bytes` of a transfer buffer that has this device at both ends. The
    /// communicator has two ranks.
    fn transfer(
        &mut self,
        communicator: &Communicator,
        operation: Operation,
        transfer_buffer: &mut TransferBuffer,
        bytes: usize,
    ) -> Result<()>;
}

/// Calls from [`NcclDevice::start`].
#[derive(Clone, Copy, Debug)]
pub struct Ticket(pub(super) u64);

/// What decides between two ways of doing the same work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Speed,
    /// No float atomics, and no choice made by timing.
    Determinism,
}

impl Priority {
    /// The priority that a job's `train.deterministic` asks for.
    pub fn of(deterministic: bool) -> Self {
        if deterministic { Self::Determinism } else { Self::Speed }
    }
}

/// When a device worked on something, less any wait for another device.
pub type BusyInterval = Range<Instant>;
pub type BusyIntervals<'a> = vec::Drain<'a, BusyInterval>;

/// Memory from [`Device::allocate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer(pub(super) usize);

/// A program from [`Device::load`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Loaded(pub(super) usize);

/// A program from [`Device::bind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bound(pub(super) usize);

/// A buffer for each part of an arena that a program uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arenas([[Option<Buffer>; Residence::ALL.len()]; Arena::COUNT]);

impl Arenas {
    /// Where `place` lies. Panics if its arena has no buffer.
    pub fn region(&self, Place { arena, residence, offset_bytes, bytes }: Place) -> Region {
        let buffer = self[(arena, residence)].unwrap_or_else(|| panic!("{arena:?} is not bound"));
        Region { buffer, offset_bytes, bytes }
    }
}

impl Index<(Arena, Residence)> for Arenas {
    type Output = Option<Buffer>;

    fn index(&self, (arena, residence): (Arena, Residence)) -> &Self::Output {
        &self.0[arena as usize][residence as usize]
    }
}

impl IndexMut<(Arena, Residence)> for Arenas {
    fn index_mut(&mut self, (arena, residence): (Arena, Residence)) -> &mut Self::Output {
        &mut self.0[arena as usize][residence as usize]
    }
}

/// Part of a buffer. Devices panic if it is out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub buffer: Buffer,
    pub offset_bytes: usize,
    pub bytes: usize,
}
