//! The trait that every kind of device implements, and the handles that it gives out.

use std::ops::Range;
use std::time::Instant;
use std::vec;

use super::{Result, TransferBuffer};
use crate::compile::{Arena, Program};

/// One stage's share of a processor: its memory, and a queue of work that runs in order.
///
/// Calls may return before their work is done. Only `download` and `synchronize` wait for it.
/// A device stays on the thread that opened it, and frees its memory when dropped.
pub trait Device {
    /// Zeroed memory, aligned to `ALIGNMENT_BYTES`. It may be empty.
    fn allocate(&mut self, bytes: usize) -> Result<Buffer>;

    /// Does all that can be done for `programs` before they are bound: compiling, choosing
    /// algorithms, reserving workspace. Equal work is prepared once.
    fn load(&mut self, programs: &[&Program]) -> Result<Vec<Loaded>>;

    /// Has every later `load` choose only work whose results repeat bit for bit, or fail.
    fn require_determinism(&mut self);

    /// Ties a program to memory. Panics if an arena that it uses is missing or too small.
    /// It leaves that memory as it is, and comes after every `load`.
    fn bind(&mut self, program: Loaded, arenas: &Arenas) -> Result<Bound>;

    /// Allocates nothing, and waits for nothing.
    fn run(&mut self, program: Bound) -> Result<()>;

    /// Runs a program once, waits for it, and gives each task's seconds.
    fn time_tasks(&mut self, program: Bound) -> Result<Vec<f64>>;

    /// Lets the inputs of a pass, which are so large, travel while the pass before it runs.
    fn expect_inputs(&mut self, _bytes: usize) -> Result<()> {
        Ok(())
    }

    /// `bytes` is free again on return.
    fn upload(&mut self, bytes: &[u8], to: Region) -> Result<()>;

    fn download(&mut self, from: Region, bytes: &mut [u8]) -> Result<()>;

    /// Copies the regions, end to end, into a transfer buffer that was made for this device to send.
    fn pack(&mut self, from: &[Region], transfer_buffer: &mut TransferBuffer) -> Result<()>;

    /// The reverse, on the receiving device. The transfer buffer may go back to its sender on return.
    fn unpack(&mut self, transfer_buffer: &mut TransferBuffer, to: &[Region]) -> Result<()>;

    fn synchronize(&mut self) -> Result<()>;

    /// Each `run`, `pack` and `unpack` is one interval. This gives those that have ended since the
    /// last call, in order, and waits for none.
    fn take_intervals(&mut self) -> Result<BusyIntervals<'_>>;

    /// What it holds beyond the buffers that it was asked for.
    fn workspace_bytes(&self) -> usize;
}

/// What decides between two ways of doing the same work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Speed,
    /// No float atomics, and no choice made by timing.
    Determinism,
}

impl Priority {
    /// For a job's `train.deterministic`.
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

/// A buffer for each arena that a program uses, indexed by `Arena as usize`.
pub type Arenas = [Option<Buffer>; Arena::COUNT];

/// Part of a buffer. Devices panic if it is out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub buffer: Buffer,
    pub offset_bytes: usize,
    pub bytes: usize,
}
