//! Runs programs on the host's cores, in the widest vector instructions that they have.
//!
//! Results are the same, bit for bit, for any number of threads: work is cut into jobs that write
//! apart from each other, and every sum has an order that depends only on shapes.

mod attention;
mod available;
mod convolution;
mod copy;
mod depthwise;
mod fp8_transpose;
mod grid;
mod kernel;
mod lanes;
mod loops;
mod math;
mod matmul;
mod memory;
mod pool;
mod product;
mod runnable;
mod runs;
mod table;
#[cfg(test)]
mod tests;
mod weights;
mod winograd;
mod workers;

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use rustc_hash::FxHashMap;

pub use self::available::free_bytes;
use self::memory::{ByteSpan, Pages};
use self::runnable::Runnable;
use self::workers::{Worker, WorkerPool, WorkspaceSize};
use super::transfer::TransferBuffer;
use super::{Arenas, Bound, Buffer, BusyInterval, BusyIntervals, Device, Loaded, Region, Result};
use crate::compile::{Place, Program, Work};

/// A program that costs less than this many cycles is over before another thread could wake.
const WORTH_WAKING_CYCLES: usize = 200_000;

pub struct Cpu {
    workers: WorkerPool,
    buffers: Vec<Pages>,
    prepared: Vec<Box<dyn Runnable>>,
    /// Where each work lies in `prepared`.
    known: FxHashMap<Work, usize>,
    loaded: Vec<Vec<CpuTask<Place>>>,
    bound: Vec<Vec<CpuTask<ByteSpan>>>,
    intervals: Vec<BusyInterval>,
}

struct CpuTask<Argument> {
    /// An index into `Cpu::prepared`.
    work: usize,
    arguments: Vec<Argument>,
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self {
            workers: WorkerPool::new(threads.max(1))?,
            buffers: Vec::new(),
            prepared: Vec::new(),
            known: FxHashMap::default(),
            loaded: Vec::new(),
            bound: Vec::new(),
            intervals: Vec::new(),
        })
    }

    fn prepare(&mut self, work: &Work) -> usize {
        *self.known.entry(work.clone()).or_insert_with(|| {
            self.prepared.push(runnable(work, self.workers.size()));
            self.prepared.len() - 1
        })
    }

    /// Runs a range of a program's tasks, and says when that began and ended.
    fn timed(&mut self, program: Bound, range: Range<usize>) -> BusyInterval {
        let start = Instant::now();
        let tasks = &self.bound[program.0][range];
        let prepared = &self.prepared;
        let body = |worker: &mut Worker| {
            tasks.iter().for_each(|task| prepared[task.work].run(&task.arguments, worker));
        };
        let cycles: usize = tasks.iter().map(|task| prepared[task.work].cycles()).sum();
        if cycles < WORTH_WAKING_CYCLES {
            self.workers.run_alone(body);
        } else {
            self.workers.run(body);
        }
        start..Instant::now()
    }

    fn bytes(&mut self, region: Region) -> &mut [u8] {
        self.buffers[region.buffer.0].bytes(region.offset_bytes, region.bytes)
    }
}

fn runnable(work: &Work, threads: usize) -> Box<dyn Runnable> {
    if let Some(parts) = work.parts() {
        return Box::new(Vec::from_iter(parts.iter().map(|part| runnable(part, threads))));
    }
    match work.clone() {
        Work::Kernel(kernel) => Box::new(kernel::CpuKernel::new(kernel)),
        Work::MatMul(work) => {
            let product = |x| Box::new(matmul::CpuMatMul::new(x, threads)) as Box<dyn Runnable>;
            Box::new(Vec::from_iter(work.steps().into_iter().map(product)))
        }
        Work::Attention(work) => Box::new(attention::CpuAttention::new(*work)),
        Work::Convolution(work) => {
            if let Some(depthwise) = depthwise::CpuDepthwise::new(&work) {
                Box::new(depthwise)
            } else if let Some(winograd) = winograd::Winograd::new(&work, threads) {
                Box::new(winograd)
            } else {
                Box::new(convolution::CpuConvolution::new(work, threads))
            }
        }
        Work::Pool(work) => Box::new(pool::CpuPool::new(work)),
        Work::Gather { table, indices, out } => Box::new(table::Gather { table, indices, out }),
        Work::ScatterAdd { table, indices, updates } => {
            Box::new(table::ScatterAdd { table, indices, updates })
        }
        Work::Fp8Transpose(work) => Box::new(work),
        Work::Decode(work) => Box::new(work),
        Work::Transfer(work) => Box::new(work),
        Work::Collective(_) => unreachable!("a stage performs its collectives"),
        Work::CumulativeSum { input, out } => Box::new(table::CumulativeSum { input, out }),
    }
}

/// The workspace that a CPU device with `threads` holds for these works.
pub(super) fn workspace_bytes<'a>(
    works: impl IntoIterator<Item = &'a Work>,
    threads: usize,
) -> usize {
    let most =
        WorkspaceSize::largest(works.into_iter().map(|work| runnable(work, threads).workspace()));
    threads * most.scratch_bytes + most.shared_bytes
}

/// How many cores this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Device for Cpu {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.buffers.push(Pages::new(bytes)?);
        Ok(Buffer(self.buffers.len() - 1))
    }

    fn load(&mut self, programs: &[&Program]) -> Result<Vec<Loaded>> {
        let first = self.loaded.len();
        for program in programs {
            let tasks = program.tasks.iter().map(|task| CpuTask {
                work: self.prepare(&task.work),
                arguments: task.arguments.clone(),
            });
            let tasks = tasks.collect();
            self.loaded.push(tasks);
        }
        self.workers.reserve(self.prepared.iter().map(|work| work.workspace()))?;
        Ok((first..self.loaded.len()).map(Loaded).collect())
    }

    /// All of the CPU's work is deterministic already.
    fn require_determinism(&mut self) {}

    fn bind(&mut self, program: Loaded, arenas: &Arenas) -> Result<Bound> {
        let locate = |&place: &Place| {
            let Region { buffer, offset_bytes, bytes } = arenas.region(place);
            self.buffers[buffer.0].span().part(offset_bytes, bytes)
        };
        let tasks = self.loaded[program.0].iter().map(|task| CpuTask {
            work: task.work,
            arguments: task.arguments.iter().map(locate).collect(),
        });
        self.bound.push(tasks.collect());
        Ok(Bound(self.bound.len() - 1))
    }

    fn run(&mut self, program: Bound) -> Result<()> {
        let interval = self.timed(program, 0..self.bound[program.0].len());
        self.intervals.push(interval);
        Ok(())
    }

    fn time_tasks(&mut self, program: Bound) -> Result<Vec<f64>> {
        Ok((0..self.bound[program.0].len())
            .map(|task| self.timed(program, task..task + 1))
            .map(|interval| (interval.end - interval.start).as_secs_f64())
            .collect())
    }

    fn upload(&mut self, bytes: &[u8], to: Region) -> Result<()> {
        self.bytes(to).copy_from_slice(bytes);
        Ok(())
    }

    fn download(&mut self, from: Region, bytes: &mut [u8]) -> Result<()> {
        self.buffers[from.buffer.0].span().part(from.offset_bytes, from.bytes).read_into(bytes);
        Ok(())
    }

    unsafe fn lend(&mut self, region: Region) -> Result<Bytes> {
        // SAFETY: it asks what the caller promises.
        Ok(unsafe { self.buffers[region.buffer.0].lend(region.offset_bytes, region.bytes) })
    }

    fn pack(&mut self, from: &[Region], transfer_buffer: &mut TransferBuffer) -> Result<()> {
        let mut rest = transfer_buffer.host_bytes()?;
        let start = Instant::now();
        for &region in from {
            let bytes =
                rest.split_off_mut(..region.bytes).expect("the transfer buffer holds every region");
            self.download(region, bytes)?;
        }
        self.intervals.push(start..Instant::now());
        Ok(())
    }

    fn unpack(&mut self, transfer_buffer: &mut TransferBuffer, to: &[Region]) -> Result<()> {
        let mut rest = &*transfer_buffer.host_bytes()?;
        let start = Instant::now();
        for &region in to {
            let bytes =
                rest.split_off(..region.bytes).expect("the transfer buffer holds every region");
            self.upload(bytes, region)?;
        }
        self.intervals.push(start..Instant::now());
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn take_intervals(&mut self) -> Result<BusyIntervals<'_>> {
        Ok(self.intervals.drain(..))
    }

    fn workspace_bytes(&self) -> usize {
        self.workers.workspace_bytes()
    }
}
