//! Chooses the algorithm of a matrix product or a convolution by timing, since the heuristic's
//! first choice can be a sixth slower.

use std::fmt::Debug;
use std::sync::{Mutex, PoisonError};

use super::blas::{Algorithm, Blas, BlasProduct};
use super::cache::cached;
use super::code::{Code, GpuTarget};
use super::convolution::CudnnConvolution;
use super::nvrtc::LoadedCode;
use crate::compile::{MatMul, Operand, Work};
use crate::device::Priority;
use crate::device::Result;
use crate::device::nvidia::api::{BlasLt, Cudnn};
use crate::device::nvidia::driver::{Address, CudaEvent, CudaGraph, GpuMemory, Stream};

const CANDIDATES: usize = 8;
/// A smaller product takes a few microseconds, whatever runs it.
const WORTH_TIMING_FLOPS: usize = 1 << 30;
const ROUNDS: usize = 3;
/// A later candidate must beat the first by more than timings vary.
const MARGIN: f64 = 0.98;

/// How many candidate algorithms are worth timing for work of `flops`.
pub(super) fn candidates(flops: usize, priority: Priority) -> usize {
    if priority == Priority::Speed && flops >= WORTH_TIMING_FLOPS { CANDIDATES } else { 1 }
}

/// The product, and the algorithm to run it with.
pub(super) fn tuned(
    work: &MatMul,
    blas: &Blas,
    stream: &Stream,
    target: GpuTarget,
    priority: Priority,
) -> Result<(BlasProduct, Algorithm)> {
    let flops = 2 * work.out.view.elements() * work.a.view.axes[2].size;
    let product = BlasProduct::new(blas, work, candidates(flops, priority))?;
    let algorithms = &product.algorithms;
    let benchmark = Benchmark {
        operands: [&work.a, &work.b, &work.out]
            .into_iter()
            .chain(&work.bias)
            .chain(&work.scale)
            .collect(),
        workspace_bytes: algorithms.iter().map(|x| x.workspaceSize).max().unwrap_or(0),
        candidates: algorithms.len(),
        // SAFETY: a benchmark sizes the arguments and the workspace as it is told here.
        launch: &|candidate, arguments, workspace| unsafe {
            product.launch(blas, &algorithms[candidate], stream, arguments, workspace)
        },
        stream,
        target,
        flops,
    };
    let algorithm =
        algorithms[benchmark.choice(&format!("cuBLASLt {}", BlasLt::get()?.version()), work)?];
    Ok((product, algorithm))
}

/// Leaves `convolution` with only its fastest engine for `work`.
pub(super) fn tuned_convolution(
    mut convolution: CudnnConvolution,
    work: &Work,
    stream: &Stream,
    target: GpuTarget,
) -> Result<CudnnConvolution> {
    let Work::Convolution(settings) = work else { panic!("{work} is no convolution") };
    convolution.plan.attach(stream)?;
    let benchmark = Benchmark {
        operands: settings.sides.iter().collect(),
        workspace_bytes: convolution.plan.workspace_bytes(),
        candidates: convolution.plan.choices(),
        // SAFETY: a benchmark sizes the arguments and the workspace as it is told here.
        launch: &|candidate, arguments, workspace| unsafe {
            convolution.launch(candidate, stream, arguments, workspace)
        },
        stream,
        target,
        flops: work.effort().flops,
    };
    let choice =
        benchmark.choice(&format!("cuDNN {}", Cudnn::get()?.version_number()), settings)?;
    // An engine may set itself up when it first runs, which is best not done in a capture.
    if let Ok(memory) = benchmark.allocate() {
        (benchmark.launch)(choice, &memory.addresses, memory.workspace.address)
            .and(stream.synchronize())?;
    }
    convolution.plan.keep(choice);
    Ok(convolution)
}

/// Times the candidate algorithms for one piece of work, on random operands.
struct Benchmark<'a> {
    operands: Vec<&'a Operand>,
    workspace_bytes: usize,
    candidates: usize,
    launch: &'a LaunchCandidate<'a>,
    stream: &'a Stream,
    target: GpuTarget,
    flops: usize,
}

/// Launches a candidate, given its index, the arguments and the workspace.
type LaunchCandidate<'a> = dyn Fn(usize, &[Address], Address) -> Result<()> + 'a;

/// The memory that a benchmark runs in.
struct BenchmarkMemory {
    arguments: Vec<GpuMemory>,
    addresses: Vec<Address>,
    workspace: GpuMemory,
}

impl Benchmark<'_> {
    /// The index of the fastest candidate. Choices are cached, so that running the same command
    /// again sums in the same order.
    fn choice(&self, library: &str, work: &dyn Debug) -> Result<usize> {
        if self.candidates == 1 {
            return Ok(0);
        }
        let key = format!(
            "{library} on {}: {work:?} of {}",
            self.stream.context.gpu.name()?,
            self.candidates
        );
        // A benchmark that finds no memory to run in leaves the heuristic's choice, and is not
        // cached. Any other fault of the GPU's is reported by the next call.
        Ok(cached(&key, || Ok(vec![self.fastest()? as u8])).map_or(0, |bytes| bytes[0].into()))
    }

    fn fastest(&self) -> Result<usize> {
        // Stages that share a GPU would spoil each other's timings.
        static TIMING: Mutex<()> = Mutex::new(());
        let noise = LoadedCode::new(Code::noise(), self.stream.context, self.target)?;
        let _alone = TIMING.lock().unwrap_or_else(PoisonError::into_inner);
        let memory = self.allocate()?;
        let seconds = self.seconds(&noise, &memory);
        self.stream.synchronize()?;
        let mut seconds = seconds?;
        seconds[0] *= MARGIN;
        Ok((0..seconds.len()).min_by(|&a, &b| seconds[a].total_cmp(&seconds[b])).unwrap_or(0))
    }

    /// Each candidate's best time. Their runs are interleaved, because a GPU's clock drifts as it
    /// warms.
    fn seconds(&self, noise: &LoadedCode, memory: &BenchmarkMemory) -> Result<Vec<f64>> {
        let stream = self.stream;
        for argument in &memory.arguments {
            // SAFETY: the count is of this memory's own words.
            unsafe { noise.launch(stream, &[argument.address, argument.bytes as u64 / 4], 0) }?;
        }
        let repeats = (200 * WORTH_TIMING_FLOPS / self.flops).clamp(1, 8);
        let launch =
            |candidate| (self.launch)(candidate, &memory.addresses, memory.workspace.address);
        (0..self.candidates).try_for_each(launch)?;
        let capture =
            |candidate| stream.capture(|| (0..repeats).try_for_each(|_| launch(candidate)));
        let graphs = (0..self.candidates).map(capture).collect::<Result<Vec<CudaGraph>>>()?;
        let marks = (0..=graphs.len()).map(|_| CudaEvent::timed(stream.context));
        let marks = marks.collect::<Result<Vec<_>>>()?;
        let mut best = vec![f64::INFINITY; graphs.len()];
        for _ in 0..ROUNDS {
            // This keeps the GPU busy, so that the first time does not include the host's launch.
            stream.replay(&graphs[0])?;
            stream.record(&marks[0])?;
            for (graph, end) in graphs.iter().zip(&marks[1..]) {
                stream.replay(graph)?;
                stream.record(end)?;
            }
            stream.synchronize()?;
            for (best, pair) in best.iter_mut().zip(marks.windows(2)) {
                *best = best.min(pair[1].seconds_since(&pair[0])?);
            }
        }
        Ok(best)
    }

    fn allocate(&self) -> Result<BenchmarkMemory> {
        let mut sizes = Vec::new();
        for operand in &self.operands {
            sizes.resize(sizes.len().max(operand.argument + 1), 0);
            let bytes = operand.view.end() * operand.dtype.bytes();
            sizes[operand.argument] = bytes.max(sizes[operand.argument]);
        }
        let allocate = |bytes| GpuMemory::new(self.stream.context, bytes);
        let arguments = sizes.into_iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let addresses = arguments.iter().map(|memory| memory.address).collect();
        Ok(BenchmarkMemory { arguments, addresses, workspace: allocate(self.workspace_bytes)? })
    }
}
