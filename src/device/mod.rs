//! Runs programs: one small trait, with the CPU and CUDA behind it.
//!
//! A device knows nothing of stages, steps or models. All `unsafe` code that touches tensor memory
//! lies below this module.

pub mod cpu;
pub mod cuda;
mod transfer;

use std::ops::Range;
use std::time::Instant;
use std::{fmt, vec};

use miette::Diagnostic;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use thiserror::Error;
pub use transfer::{Route, TransferBuffer};

use crate::compile::{Arena, Program};
use crate::graph::Value;
use crate::tensor::DType;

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
pub struct Buffer(usize);

/// A program from [`Device::load`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Loaded(usize);

/// A program from [`Device::bind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bound(usize);

/// A buffer for each arena that a program uses, indexed by `Arena as usize`.
pub type Arenas = [Option<Buffer>; Arena::COUNT];

/// Part of a buffer. Devices panic if it is out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub buffer: Buffer,
    pub offset_bytes: usize,
    pub bytes: usize,
}

/// A processor, as a job file names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum DeviceId {
    Cpu,
    Cuda(usize),
}

impl DeviceId {
    /// The `N` of `cuda:N`.
    pub fn gpu(self) -> Option<usize> {
        let Self::Cuda(index) = self else { return None };
        Some(index)
    }

    /// `cpu_threads` is how many cores a CPU device may keep busy.
    pub fn open(self, cpu_threads: usize) -> Result<Box<dyn Device>> {
        Ok(match self {
            Self::Cpu => Box::new(cpu::Cpu::new(cpu_threads)?),
            Self::Cuda(index) => Box::new(cuda::Cuda::new(index)?),
        })
    }

    /// What this kind of device would hold for `programs`, beyond their arenas. For a GPU, whose
    /// libraries have the last word, it is an estimate.
    pub fn workspace_bytes(
        self,
        programs: &[&Program],
        cpu_threads: usize,
        deterministic: bool,
    ) -> usize {
        let works = programs.iter().flat_map(|program| &program.tasks).map(|task| &task.work);
        match self {
            Self::Cpu => cpu::workspace_bytes(FxHashSet::from_iter(works), cpu_threads),
            Self::Cuda(_) => works
                .map(|work| cuda::workspace_bytes(work, Priority::of(deterministic)))
                .max()
                .unwrap_or(0),
        }
    }

    /// What it would hold for [`Device::expect_inputs`].
    pub fn prefetch_bytes(self, input_bytes: usize) -> usize {
        if self == Self::Cpu { 0 } else { cuda::prefetch_bytes(input_bytes) }
    }

    /// The most FLOP/s that products of this type can reach, if its maker has said.
    pub fn peak_flops_per_second(self, dtype: DType) -> Option<f64> {
        cuda::peak_flops_per_second(self.gpu()?, dtype)
    }

    /// Why this kind of device has no fused kernel for an `Op::Attention` node, if it has none.
    pub fn refuses_attention(self, attention: Value, priority: Priority) -> Option<String> {
        match self {
            Self::Cpu => None,
            Self::Cuda(index) => cuda::refuses_attention(index, attention, priority),
        }
    }
}

impl From<DeviceId> for String {
    fn from(device: DeviceId) -> Self {
        device.to_string()
    }
}

impl TryFrom<String> for DeviceId {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| format!("`{name}` is not a device: write `cpu`, `cuda:0`, `cuda:1`, …"))
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

pub type Result<T, E = DeviceError> = std::result::Result<T, E>;

#[derive(Debug, Error, Diagnostic)]
#[error("{cause}")]
pub struct DeviceError {
    pub cause: String,
    /// What the user can do about it.
    #[help]
    pub advice: Option<String>,
}

impl DeviceError {
    pub fn new(cause: impl fmt::Display) -> Self {
        Self { cause: cause.to_string(), advice: None }
    }
}
