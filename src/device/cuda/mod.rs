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
mod copy_streams;
mod cudnn;
mod depthwise;
mod fused;
mod nccl_stream;
mod nvrtc;
mod prepared;
mod product;
mod queue;
mod staging;
mod tuning;

use std::sync::Arc;

pub use super::nvidia::api::NcclId;
pub use super::nvidia::cards::{Card, Peers};
use super::nvidia::driver::{
    Address, CudaEvent, CudaGraph, GpuMemory, PinnedMemory, Stream, copy_in_parallel,
};
pub(super) use super::nvidia::gpus::peak_flops_per_second;
pub use super::nvidia::gpus::{Gpu, describe, gpus, identities};
pub use super::nvidia::inventory::{Installed, Library, libraries};
pub use super::nvidia::machine::{gpu_count, has_driver};
pub use super::nvidia::nccl::has_nccl;
use super::nvidia::stopwatch::Stopwatch;
pub use attention::attention_warning;
pub(super) use attention::refuses_attention;
use blas::Blas;
use bytes::Bytes;
use code::GpuTarget;
use copy_streams::{CopyStreams, TransferCounts};
use nccl_stream::NcclStream;
pub use prepared::check_kernels;
use prepared::{PreparedWork, Preparer, in_layer};
use queue::ProgramQueue;
use rustc_hash::FxHashMap;
use staging::Staging;
pub(super) use staging::prefetch_bytes;

use super::transfer::{Part, TransferBuffer};
use super::{
    Arenas, Bound, Buffer, BusyIntervals, Call, Communicator, Device, Loaded, NcclDevice,
    Operation, Priority, Region, Result, Ticket,
};
use crate::compile::{
    ALIGNMENT_BYTES, Direction, Phase, Place, Program, Residence, Task, Transfer, Work,
};
use crate::tensor::DType;

/// What a process holds on a GPU before it allocates: 0.6 GiB on an H200, and a margin.
pub(super) const CONTEXT_BYTES: u64 = 768 << 20;
/// An allowance for each task of a CUDA graph.
pub(super) const GRAPH_NODE_BYTES: usize = 8 << 10;

/// One stage's stream on a GPU, with all that its work needs.
pub struct Cuda {
    target: GpuTarget,
    priority: Priority,
    bound: Vec<BoundProgram>,
    programs: Vec<Vec<CudaTask>>,
    prepared: Vec<PreparedWork>,
    /// Where each work lies in `prepared`.
    known: FxHashMap<Work, usize>,
    buffers: Vec<CudaBuffer>,
    /// The last workspace serves every task, since tasks run one at a time. Graphs that were
    /// captured earlier may still use the others.
    workspaces: Vec<GpuMemory>,
    staging: Staging,
    copy_streams: CopyStreams,
    nccl: NcclStream,
    stopwatch: Stopwatch,
    queue: ProgramQueue,
    blas: Blas,
    stream: Stream,
}

enum CudaBuffer {
    Gpu(GpuMemory),
    Pinned(Arc<PinnedMemory>),
}

/// A program, captured as a CUDA graph over these arenas.
struct BoundProgram {
    graph: CudaGraph,
    program: Loaded,
    arenas: Arenas,
}

/// A task whose work is prepared.
struct CudaTask {
    work: CudaWork,
    arguments: Vec<Place>,
    layer: String,
}

enum CudaWork {
    /// An index into `Cuda::prepared`.
    Prepared(usize),
    Transfer(Transfer),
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
            copy_streams: CopyStreams::new(context)?,
            nccl: NcclStream::new(context)?,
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
            let is_ready =
                matches!(task.work, Work::Transfer(_)) || self.known.contains_key(&task.work);
            if !is_ready && !places.contains_key(&task.work) {
                places.insert(task.work.clone(), self.prepared.len() + fresh.len());
                fresh.push(task);
            }
        }
        self.stream.context.enter()?;
        let (target, priority) = (self.target, self.priority);
        let preparer = Preparer { blas: &self.blas, stream: &self.stream, target, priority };
        self.prepared.extend(preparer.prepare(&fresh)?);
        self.known.extend(places);
        for direction in [Direction::Fetch, Direction::Evict] {
            let starts = |task: &&Task| matches!(task.work, Work::Transfer(x) if (x.direction, x.phase) == (direction, Phase::Start));
            let counts = programs.iter().map(|x| x.tasks.iter().filter(starts).count());
            self.copy_streams.reserve(direction, counts.max().unwrap_or(0))?;
        }

        let needed = self.prepared.iter().map(PreparedWork::workspace_bytes).max().unwrap_or(0);
        if self.workspaces.last().is_none_or(|workspace| workspace.bytes < needed) {
            if self.bound.is_empty() {
                self.workspaces.clear();
            }
            self.workspaces.push(GpuMemory::new(self.stream.context, needed)?);
        }
        Ok(())
    }

    /// Records a program as a CUDA graph. `before` and `after_each` may record more, the
    /// second given a task's index.
    fn capture(
        &self,
        program: Loaded,
        arenas: &Arenas,
        before: impl FnOnce() -> Result<()>,
        after_each: impl Fn(usize) -> Result<()>,
    ) -> Result<CudaGraph> {
        let tasks = &self.programs[program.0];
        let addresses = |task: &CudaTask| {
            Vec::from_iter(task.arguments.iter().map(|&place| self.address(arenas.region(place))))
        };
        // A place that is out of range panics, which is best not done in a capture.
        let addresses = Vec::from_iter(tasks.iter().map(addresses));
        self.stream.capture(|| {
            before()?;
            let mut transfers = TransferCounts::default();
            for (index, (task, arguments)) in tasks.iter().zip(&addresses).enumerate() {
                self.launch(task, arguments, &mut transfers)
                    .map_err(|error| in_layer(&task.layer, error))?;
                after_each(index)?;
            }
            Ok(())
        })
    }

    fn launch(
        &self,
        task: &CudaTask,
        arguments: &[Address],
        transfers: &mut TransferCounts,
    ) -> Result<()> {
        let workspace = self.workspaces.last().expect("`load` made one").address;
        match task.work {
            // SAFETY: no task reaches outside its places, which `address` checked, and `prepare`
            // sized the workspace. All that memory lasts until the stream is idle.
            CudaWork::Prepared(index) => unsafe {
                self.prepared[index].launch(&self.blas, &self.stream, arguments, workspace)
            },
            CudaWork::Transfer(transfer) => {
                let ends = [arguments[0], arguments[1]];
                self.copy_streams.enqueue(&self.stream, transfer, ends, transfers)
            }
        }
    }

    fn address(&self, Region { buffer, offset_bytes, bytes }: Region) -> Address {
        match &self.buffers[buffer.0] {
            CudaBuffer::Gpu(memory) => memory.at(offset_bytes, bytes),
            CudaBuffer::Pinned(memory) => memory.address(offset_bytes, bytes),
        }
    }

    /// The memory of a buffer that lies on the host.
    fn pinned(&self, buffer: Buffer) -> Option<&Arc<PinnedMemory>> {
        let CudaBuffer::Pinned(memory) = &self.buffers[buffer.0] else { return None };
        Some(memory)
    }

    fn parts(&self, regions: &[Region]) -> Vec<Part> {
        let part = |&region: &Region| Part {
            address: self.address(region),
            bytes: region.bytes,
            residence: self.pinned(region.buffer).map_or(Residence::Device, |_| Residence::Host),
        };
        regions.iter().map(part).collect()
    }
}

impl Device for Cuda {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        let memory = GpuMemory::new(self.stream.context, bytes)?;
        self.stream.zero(&memory)?;
        self.buffers.push(CudaBuffer::Gpu(memory));
        Ok(Buffer(self.buffers.len() - 1))
    }

    fn allocate_on_host(&mut self, bytes: usize) -> Result<Buffer> {
        // It is padded as a GPU's memory is, for kernels that read whole vectors.
        let padded = bytes.next_multiple_of(ALIGNMENT_BYTES);
        let memory = PinnedMemory::new(self.stream.context, padded)?;
        self.buffers.push(CudaBuffer::Pinned(memory.into()));
        Ok(Buffer(self.buffers.len() - 1))
    }

    fn load(&mut self, programs: &[&Program]) -> Result<Vec<Loaded>> {
        self.prepare(programs)?;
        let task = |Task { work, arguments, layer, .. }: &Task| CudaTask {
            work: match *work {
                Work::Transfer(transfer) => CudaWork::Transfer(transfer),
                _ => CudaWork::Prepared(self.known[work]),
            },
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
        let graph = self.capture(program, arenas, || Ok(()), |_| Ok(()))?;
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
        let mark = |index: usize| self.stream.record_on_replay(&events[index]);
        let graph = self.capture(*loaded, arenas, || mark(0), |task| mark(task + 1))?;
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
        let Some(memory) = self.pinned(to.buffer) else {
            return self.staging.upload(&self.stream, bytes, self.address(to));
        };
        self.stream.synchronize()?;
        // SAFETY: the GPU is idle, and a region that is lent is not written.
        unsafe { memory.write(to.offset_bytes, bytes) };
        Ok(())
    }

    fn download(&mut self, from: Region, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), from.bytes, "a download must read its whole region");
        if self.pinned(from.buffer).is_none() {
            return self.staging.download(&self.stream, self.address(from), bytes);
        }
        // SAFETY: the loan ends within this call, which queues no work.
        copy_in_parallel(&unsafe { self.lend(from) }?, bytes);
        Ok(())
    }

    unsafe fn lend(&mut self, region: Region) -> Result<Bytes> {
        self.stream.synchronize()?;
        let memory = self.pinned(region.buffer).expect("only the host's memory can be lent");
        // SAFETY: the GPU is idle, and the caller promises the rest.
        Ok(unsafe { memory.lend(region.offset_bytes, region.bytes) })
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
        self.nccl.stream.synchronize()?;
        self.stream.synchronize()
    }

    fn take_intervals(&mut self) -> Result<BusyIntervals<'_>> {
        self.stopwatch.take_intervals()
    }

    fn workspace_bytes(&self) -> usize {
        self.workspaces.iter().map(|workspace| workspace.bytes).sum::<usize>()
            + self.staging.prefetch_bytes()
    }

    fn nccl(&mut self) -> Option<&mut dyn NcclDevice> {
        Some(self)
    }
}

impl NcclDevice for Cuda {
    fn start(&mut self, communicator: &Communicator, calls: &[Call<Region>]) -> Result<Ticket> {
        let locate = |region: Region| (self.address(region), region.bytes);
        let calls = Vec::from_iter(calls.iter().map(|call| call.map(locate)));
        let stream = &self.nccl.stream;
        self.nccl.follow(&self.stream)?;
        self.stopwatch.time(stream, || communicator.issue(stream, &calls))?;
        self.nccl.ticket()
    }

    fn finish(&mut self, ticket: Ticket) -> Result<()> {
        self.nccl.join(&self.stream, ticket)
    }

    fn transfer(
        &mut self,
        communicator: &Communicator,
        operation: Operation,
        transfer_buffer: &mut TransferBuffer,
        bytes: usize,
    ) -> Result<()> {
        let stream = &self.nccl.stream;
        // A receive that started as soon as the host issued it would hold multiprocessors while it waits.
        self.nccl.follow(&self.stream)?;
        let transfer = |address| {
            let call =
                Call::in_place(operation, 1 - communicator.rank, DType::I8, (address, bytes));
            self.stopwatch.time(stream, || communicator.issue(stream, &[call]))
        };
        transfer_buffer.on_gpu().transfer_with(
            stream,
            operation == Operation::Send,
            bytes,
            transfer,
        )
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Nothing may be freed under running work. An error means that the work has stopped.
        let _ = (self.stream.synchronize(), self.nccl.stream.synchronize());
    }
}

/// About how much workspace the libraries ask for to do this work.
pub(super) fn workspace_bytes(work: &Work, priority: Priority) -> usize {
    const PRODUCT_BYTES: usize = 32 << 20;
    match work {
        Work::Attention(work) => attention::estimate_bytes(work, priority),
        Work::Convolution(_) => convolution::WORKSPACE_BYTES,
        _ => PRODUCT_BYTES,
    }
}
