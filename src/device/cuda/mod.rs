//! Runs programs on an NVIDIA GPU, each binding as one CUDA graph.
//! `docs/reference/gpus.md` describes it for users.
//!
//! Stages that share a GPU share its context, and each has its own stream. So nothing here waits
//! for a whole context while a step runs. At other times, a call that may do so first waits for any
//! stream capture to end.

mod attention;
mod blas;
mod cache;
mod code;
mod convolution;
mod cudnn;
mod fused;
mod nccl;
mod nvrtc;
mod prepared;
mod queue;
mod staging;
mod tuning;

pub use super::nvidia::api::NcclId;
use super::nvidia::driver::{Address, CudaEvent, CudaGraph, GpuMemory, Stream};
pub(super) use super::nvidia::gpus::peak_flops_per_second;
pub use super::nvidia::gpus::{Gpu, describe, gpus, identities};
pub use super::nvidia::inventory::{Installed, Library, libraries};
pub use super::nvidia::machine::{gpu_count, has_driver};
use super::nvidia::stopwatch::Stopwatch;
use attention::FusedAttention;
pub use attention::refuses_all_attention;
pub(super) use attention::refuses_attention;
use blas::Blas;
use code::GpuTarget;
pub use nccl::NcclChannel;
pub use prepared::check_kernels;
use prepared::{PreparedWork, in_layer};
use queue::ProgramQueue;
use rustc_hash::FxHashMap;
use staging::Staging;
pub(super) use staging::prefetch_bytes;

use super::transfer::{Part, TransferBuffer};
use super::{Arenas, Bound, Buffer, BusyIntervals, Device, Loaded, Priority, Region, Result};
use crate::compile::{Place, Program, Task, Work};

/// One stage's stream on a GPU, with all that its work needs.
pub struct Cuda {
    target: GpuTarget,
    priority: Priority,
    bound: Vec<BoundProgram>,
    programs: Vec<Vec<CudaTask>>,
    prepared: Vec<PreparedWork>,
    /// Where each work lies in `prepared`.
    known: FxHashMap<Work, usize>,
    buffers: Vec<GpuMemory>,
    /// The last workspace serves every task, since tasks run one at a time. Graphs that were
    /// captured earlier may still use the others.
    workspaces: Vec<GpuMemory>,
    staging: Staging,
    stopwatch: Stopwatch,
    queue: ProgramQueue,
    blas: Blas,
    stream: Stream,
}

/// A program, captured as a CUDA graph over these arenas.
struct BoundProgram {
    graph: CudaGraph,
    program: Loaded,
    arenas: Arenas,
}

/// A task whose work is prepared.
struct CudaTask {
    /// An index into `Cuda::prepared`.
    prepared: usize,
    arguments: Vec<Place>,
    layer: String,
}

impl Cuda {
    pub fn new(index: usize) -> Result<Self> {
        let context = super::nvidia::gpus::open(index)?;
        let (major, minor) = context.gpu.compute_capability()?;
        let multiprocessors = context.gpu.multiprocessors()?;
        Ok(Self {
            target: GpuTarget { architecture: 10 * major + minor, multiprocessors },
            priority: Priority::Speed,
            bound: Vec::new(),
            programs: Vec::new(),
            prepared: Vec::new(),
            known: FxHashMap::default(),
            buffers: Vec::new(),
            workspaces: Vec::new(),
            staging: Staging::new(context, 0)?,
            stopwatch: Stopwatch::default(),
            queue: ProgramQueue::of_gpu(index, context)?,
            blas: Blas::new(context)?,
            stream: Stream::new(context)?,
        })
    }

    /// Prepares the work that is not yet known, and makes the workspace fit it.
    fn prepare(&mut self, programs: &[&Program]) -> Result<()> {
        let mut fresh: Vec<&Task> = Vec::new();
        let mut places = FxHashMap::default();
        for task in programs.iter().flat_map(|program| &program.tasks) {
            if !self.known.contains_key(&task.work) && !places.contains_key(&task.work) {
                places.insert(task.work.clone(), self.prepared.len() + fresh.len());
                fresh.push(task);
            }
        }
        self.stream.context.enter()?;
        self.prepared.extend(PreparedWork::all(
            &fresh,
            &self.blas,
            &self.stream,
            self.target,
            self.priority,
        )?);
        self.known.extend(places);

        let needed = self.prepared.iter().map(PreparedWork::workspace_bytes).max().unwrap_or(0);
        if self.workspaces.last().is_none_or(|workspace| workspace.bytes < needed) {
            if self.bound.is_empty() {
                self.workspaces.clear();
            }
            self.workspaces.push(GpuMemory::new(self.stream.context, needed)?);
        }
        Ok(())
    }

    /// Puts one task on the stream, whether or not that is being captured.
    fn launch(&self, task: &CudaTask, arguments: &[Address]) -> Result<()> {
        let workspace = self.workspaces.last().expect("`load` made one").address;
        // SAFETY: no task reaches outside its places, which `addresses` checked, and `prepare`
        // sized the workspace. All that memory lasts until the stream is idle.
        unsafe {
            self.prepared[task.prepared].launch(&self.blas, &self.stream, arguments, workspace)
        }
        .map_err(|error| in_layer(&task.layer, error))
    }

    fn addresses(&self, task: &CudaTask, arenas: &Arenas) -> Vec<Address> {
        let address = |&Place { arena, offset_bytes, bytes }: &Place| {
            let buffer = arenas[arena as usize].unwrap_or_else(|| panic!("{arena:?} is not bound"));
            self.address(Region { buffer, offset_bytes, bytes })
        };
        task.arguments.iter().map(address).collect()
    }

    fn address(&self, region: Region) -> Address {
        self.buffers[region.buffer.0].at(region.offset_bytes, region.bytes)
    }

    fn parts(&self, regions: &[Region]) -> Vec<Part> {
        let part = |&region: &Region| Part { address: self.address(region), bytes: region.bytes };
        regions.iter().map(part).collect()
    }
}

impl Device for Cuda {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        let memory = GpuMemory::new(self.stream.context, bytes)?;
        self.stream.zero(&memory)?;
        self.buffers.push(memory);
        Ok(Buffer(self.buffers.len() - 1))
    }

    fn load(&mut self, programs: &[&Program]) -> Result<Vec<Loaded>> {
        self.prepare(programs)?;
        let task = |Task { work, arguments, layer, .. }: &Task| CudaTask {
            prepared: self.known[work],
            arguments: arguments.clone(),
            layer: layer.clone(),
        };
        let first = self.programs.len();
        self.programs.extend(programs.iter().map(|x| x.tasks.iter().map(task).collect()));
        Ok((first..self.programs.len()).map(Loaded).collect())
    }

    fn require_determinism(&mut self) {
        self.priority = Priority::Determinism;
    }

    fn bind(&mut self, program: Loaded, arenas: &Arenas) -> Result<Bound> {
        let tasks = self.programs[program.0].iter();
        let tasks: Vec<_> = tasks.map(|task| (task, self.addresses(task, arenas))).collect();
        let enqueue =
            || tasks.iter().try_for_each(|(task, arguments)| self.launch(task, arguments));
        let graph = self.stream.capture(enqueue)?;
        self.bound.push(BoundProgram { graph, program, arenas: *arenas });
        Ok(Bound(self.bound.len() - 1))
    }

    fn run(&mut self, program: Bound) -> Result<()> {
        let replay = || self.stream.replay(&self.bound[program.0].graph);
        self.queue.submit(&self.stream, || self.stopwatch.time(&self.stream, replay))
    }

    /// Times a CUDA graph, so that the host's launch time is not in the figures. The event after
    /// each task adds a little.
    fn time_tasks(&mut self, program: Bound) -> Result<Vec<f64>> {
        let BoundProgram { program: loaded, arenas, .. } = &self.bound[program.0];
        let tasks = &self.programs[loaded.0];
        let events = (0..=tasks.len()).map(|_| CudaEvent::timed(self.stream.context));
        let events = events.collect::<Result<Vec<_>>>()?;
        let graph = self.stream.capture(|| {
            self.stream.record_on_replay(&events[0])?;
            tasks.iter().zip(&events[1..]).try_for_each(|(task, end)| {
                self.launch(task, &self.addresses(task, arenas))?;
                self.stream.record_on_replay(end)
            })
        })?;
        self.stream.replay(&graph)?;
        self.stream.synchronize()?;
        events.windows(2).map(|pair| pair[1].seconds_since(&pair[0])).collect()
    }

    fn expect_inputs(&mut self, bytes: usize) -> Result<()> {
        if prefetch_bytes(bytes) > 0 {
            self.stream.synchronize()?;
            self.staging = Staging::new(self.stream.context, prefetch_bytes(bytes))?;
        }
        Ok(())
    }

    fn upload(&mut self, bytes: &[u8], to: Region) -> Result<()> {
        assert_eq!(bytes.len(), to.bytes, "an upload must fill its region");
        self.staging.upload(&self.stream, bytes, self.address(to))
    }

    fn download(&mut self, from: Region, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), from.bytes, "a download must read its whole region");
        self.staging.download(&self.stream, self.address(from), bytes)
    }

    fn pack(&mut self, from: &[Region], transfer_buffer: &mut TransferBuffer) -> Result<()> {
        let parts = self.parts(from);
        transfer_buffer.on_gpu().pack(&self.stream, &parts, &mut self.stopwatch)
    }

    fn unpack(&mut self, transfer_buffer: &mut TransferBuffer, to: &[Region]) -> Result<()> {
        let parts = self.parts(to);
        transfer_buffer.on_gpu().unpack(&self.stream, &parts, &mut self.stopwatch)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.stream.synchronize()
    }

    fn take_intervals(&mut self) -> Result<BusyIntervals<'_>> {
        self.stopwatch.take_intervals()
    }

    fn workspace_bytes(&self) -> usize {
        self.workspaces.iter().map(|workspace| workspace.bytes).sum::<usize>()
            + self.staging.prefetch_bytes()
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Nothing may be freed under running work. An error means that the work has stopped.
        let _ = self.stream.synchronize();
    }
}

/// About how much workspace the libraries ask for to do this work.
pub(super) fn workspace_bytes(work: &Work, priority: Priority) -> usize {
    const PRODUCT_BYTES: usize = 32 << 20;
    match work {
        Work::Attention(work) => FusedAttention::estimate_bytes(work, priority),
        Work::Convolution(_) => convolution::WORKSPACE_BYTES,
        _ => PRODUCT_BYTES,
    }
}
