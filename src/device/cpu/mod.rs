//! Runs programs on the host's cores, in the widest vector instructions that they have.
//!
//! Results are the same, bit for bit, for any number of threads: work is cut into jobs that write
//! apart from each other, and every sum has an order that depends only on shapes.

mod attention;
mod channelwise;
mod convolution;
mod copy;
mod grid;
mod kernel;
mod lanes;
mod loops;
mod math;
mod matmul;
mod memory;
mod product;
mod runnable;
mod runs;
mod table;
mod team;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::time::Instant;

use rustc_hash::FxHashMap;

use self::memory::{Pages, Span};
use self::runnable::Routine;
use self::team::{Needs, Team, Worker};
use super::transfer::TransferBuffer;
use super::{Arenas, Bound, Buffer, BusyInterval, BusyIntervals, Device, Loaded, Region, Result};
use crate::compile::{Place, Program, Work};

/// A program that costs less than this many cycles is over before another thread could wake.
const WORTH_WAKING_CYCLES: usize = 200_000;

pub struct Cpu {
    team: Team,
    buffers: Vec<Pages>,
    routines: Vec<Box<dyn Routine>>,
    prepared: FxHashMap<Work, usize>,
    loaded: Vec<Vec<Call<Place>>>,
    bound: Vec<Vec<Call<Span>>>,
    intervals: Vec<BusyInterval>,
}

struct Call<Argument> {
    routine: usize,
    arguments: Vec<Argument>,
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self {
            team: Team::new(threads.max(1))?,
            buffers: Vec::new(),
            routines: Vec::new(),
            prepared: FxHashMap::default(),
            loaded: Vec::new(),
            bound: Vec::new(),
            intervals: Vec::new(),
        })
    }

    fn prepare(&mut self, work: &Work) -> usize {
        *self.prepared.entry(work.clone()).or_insert_with(|| {
            self.routines.push(routine(work, self.team.size()));
            self.routines.len() - 1
        })
    }

    /// Runs some of a program's tasks.
    fn timed(&mut self, program: Bound, tasks: Range<usize>) -> BusyInterval {
        let start = Instant::now();
        let (calls, routines) = (&self.bound[program.0][tasks], &self.routines);
        let script = |worker: &mut Worker| {
            calls.iter().for_each(|call| routines[call.routine].run(&call.arguments, worker));
        };
        let cycles: usize = calls.iter().map(|call| routines[call.routine].cycles()).sum();
        if cycles < WORTH_WAKING_CYCLES {
            self.team.run_alone(script);
        } else {
            self.team.run(script);
        }
        start..Instant::now()
    }

    fn bytes(&mut self, region: Region) -> &mut [u8] {
        &mut self.buffers[region.buffer.0].bytes()[region.offset_bytes..][..region.bytes]
    }
}

fn routine(work: &Work, threads: usize) -> Box<dyn Routine> {
    match work.clone() {
        Work::Kernel(kernel) => Box::new(kernel::Plan::new(kernel)),
        Work::MatMul(work) => Box::new(matmul::Plan::new(work, threads)),
        Work::Attention(work) => Box::new(attention::Plan::new(*work)),
        Work::Convolution(work) => match channelwise::Plan::depthwise(&work) {
            Some(plan) => Box::new(plan),
            None => Box::new(convolution::Plan::new(work, threads)),
        },
        Work::Pool(work) => Box::new(channelwise::Plan::pool(work)),
        Work::Gather { table, indices, out } => Box::new(table::Gather { table, indices, out }),
        Work::ScatterAdd { table, indices, updates } => {
            Box::new(table::ScatterAdd { table, indices, updates })
        }
        Work::CumulativeSum { input, out } => Box::new(table::CumulativeSum { input, out }),
    }
}

/// What a CPU device of so many threads holds for these works.
pub(super) fn workspace_bytes<'a>(
    works: impl IntoIterator<Item = &'a Work>,
    threads: usize,
) -> usize {
    let most = Needs::most(works.into_iter().map(|work| routine(work, threads).needs()));
    threads * most.scratch_bytes + most.shared_bytes
}

/// Those that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The memory that a process could take without swapping. Only Linux says, so elsewhere it is all.
pub fn free_bytes() -> u64 {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    line.and_then(|kibibytes| kibibytes.trim().parse::<u64>().ok()).map_or(u64::MAX, |n| n << 10)
}

impl Device for Cpu {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.buffers.push(Pages::new(bytes)?);
        Ok(Buffer(self.buffers.len() - 1))
    }

    fn load(&mut self, programs: &[&Program]) -> Result<Vec<Loaded>> {
        let first = self.loaded.len();
        for program in programs {
            let calls = program.tasks.iter().map(|task| Call {
                routine: self.prepare(&task.work),
                arguments: task.arguments.clone(),
            });
            let calls = calls.collect();
            self.loaded.push(calls);
        }
        self.team.reserve(self.routines.iter().map(|routine| routine.needs()))?;
        Ok((first..self.loaded.len()).map(Loaded).collect())
    }

    /// It has no other kind of work.
    fn require_determinism(&mut self) {}

    fn bind(&mut self, program: Loaded, arenas: &Arenas) -> Result<Bound> {
        let locate = |place: &Place| {
            let buffer = arenas[place.arena as usize];
            let buffer = buffer.unwrap_or_else(|| panic!("{:?} is not bound", place.arena));
            self.buffers[buffer.0].span().part(place.offset_bytes, place.bytes)
        };
        let calls = self.loaded[program.0].iter().map(|call| Call {
            routine: call.routine,
            arguments: call.arguments.iter().map(locate).collect(),
        });
        self.bound.push(calls.collect());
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
        bytes.copy_from_slice(self.bytes(from));
        Ok(())
    }

    fn pack(&mut self, from: &[Region], transfer_buffer: &mut TransferBuffer) -> Result<()> {
        let (mut rest, start) = (transfer_buffer.host_bytes()?, Instant::now());
        for &region in from {
            let bytes = rest.split_off_mut(..region.bytes).expect("the parcel holds every region");
            self.download(region, bytes)?;
        }
        self.intervals.push(start..Instant::now());
        Ok(())
    }

    fn unpack(&mut self, transfer_buffer: &mut TransferBuffer, to: &[Region]) -> Result<()> {
        let (mut rest, start) = (&*transfer_buffer.host_bytes()?, Instant::now());
        for &region in to {
            let bytes = rest.split_off(..region.bytes).expect("the parcel holds every region");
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
        self.team.workspace_bytes()
    }
}
