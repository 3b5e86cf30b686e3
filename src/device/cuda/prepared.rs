//! Work that is ready to launch, and the one place that knows which candidates each kind has.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::attention::{self, CudnnAttention};
use super::blas::{Algorithm, Blas, BlasProduct};
use super::code::{Code, GpuTarget};
use super::convolution::CudnnConvolution;
use super::fused::{self, ThreadLayout};
use super::nvrtc::{self, LoadedCode};
use super::tuning::{Benchmark, LaunchCandidate, candidates};
use super::{depthwise, product};
use crate::compile::{MatMul, Program, Task, Work};
use crate::device::nvidia::api::{BlasLt, Cudnn};
use crate::device::nvidia::driver::{Address, CudaContext, Stream};
use crate::device::{DeviceError, Priority, Result};

pub enum PreparedWork {
    Code(LoadedCode),
    /// A call of cuBLASLt for each step.
    Products(Vec<(BlasProduct, Algorithm)>),
    Attention(CudnnAttention),
    Convolution(CudnnConvolution),
    /// A product, and then its epilogue as a kernel of its own.
    Apart(Box<[PreparedWork; 2]>),
}

impl PreparedWork {
    pub fn workspace_bytes(&self) -> usize {
        match self {
            Self::Code(code) => code.workspace_bytes,
            Self::Products(steps) => steps.iter().map(|(_, x)| x.workspaceSize).max().unwrap_or(0),
            Self::Attention(attention) => attention.workspace_bytes(),
            Self::Convolution(convolution) => convolution.plan.workspace_bytes(),
            Self::Apart(parts) => parts[0].workspace_bytes().max(parts[1].workspace_bytes()),
        }
    }

    /// Puts the work on the stream, whether or not that is being captured.
    ///
    /// # Safety
    /// The arguments must be those of a task with this work, and the workspace as it asked.
    pub unsafe fn launch(
        &self,
        blas: &Blas,
        stream: &Stream,
        arguments: &[Address],
        workspace: Address,
    ) -> Result<()> {
        // SAFETY: each asks what the caller promises.
        unsafe {
            match self {
                Self::Code(code) => code.launch(stream, arguments, workspace),
                Self::Products(steps) => steps.iter().try_for_each(|(product, algorithm)| {
                    product.launch(blas, algorithm, stream, arguments, workspace)
                }),
                Self::Attention(attention) => attention.launch(stream, arguments, workspace),
                Self::Convolution(convolution) => {
                    convolution.launch(0, stream, arguments, workspace)
                }
                Self::Apart(parts) => parts
                    .iter()
                    .try_for_each(|part| part.launch(blas, stream, arguments, workspace)),
            }
        }
    }
}

/// What work is prepared for, and with.
pub(super) struct Preparer<'a> {
    pub blas: &'a Blas,
    pub stream: &'a Stream,
    pub target: GpuTarget,
    pub priority: Priority,
}

impl Preparer<'_> {
    /// Each task's work, in order. Kernels compile on all cores while this thread times cuBLASLt's
    /// algorithms.
    pub fn prepare(&self, tasks: &[&Task]) -> Result<Vec<PreparedWork>> {
        let (context, target, priority) = (self.stream.context, self.target, self.priority);
        let tasks = Vec::from_iter(tasks.iter().flat_map(|&task| {
            parts_and_whole(&task.work).map(move |work| Task { work, ..task.clone() })
        }));
        let build = |task: &Task| Candidates::of(&task.work, context, target, priority);
        let mut built = Vec::new();
        let products: Vec<_> = rayon::in_place_scope(|scope| {
            scope.spawn(|_| built = tasks.par_iter().with_max_len(1).map(build).collect());
            tasks.iter().map(|task| self.products(task)).collect()
        });
        let choose = |built: Result<_>, fallback: Result<Option<_>>, task| match built? {
            Candidates::Kernels(kernels) => {
                let kernels = kernels.into_iter().map(PreparedWork::Code);
                self.fastest(kernels.chain(fallback?).collect(), task)
            }
            Candidates::Attention(attention) => {
                attention.plan.attach(self.stream).map(|()| PreparedWork::Attention(attention))
            }
            Candidates::Convolution(engines) => self.convolution(engines, task),
        };
        let mut prepared = Vec::new();
        for ((built, mut fallback), task) in built.into_iter().zip(products).zip(&tasks) {
            if task.work.parts().is_some() {
                let [kernel, product] =
                    [(); 2].map(|()| prepared.pop().expect("the parts come first"));
                fallback = Ok(Some(PreparedWork::Apart(Box::new([product, kernel]))));
            }
            prepared
                .push(choose(built, fallback, task).map_err(|error| in_layer(&task.layer, error))?);
        }
        Ok(prepared)
    }

    /// cuBLASLt's fastest algorithm for each step, if the task is a product that our kernel does not take.
    fn products(&self, task: &Task) -> Result<Option<PreparedWork>> {
        let Work::MatMul(work) = &task.work else { return Ok(None) };
        if work.epilogue.is_some() || product::takes(work, self.target) {
            return Ok(None);
        }
        let library = format!("cuBLASLt {}", BlasLt::get()?.version());
        let tuned = |step: &MatMul| {
            let product =
                BlasProduct::new(self.blas, step, candidates(step.flops(), self.priority))?;
            let algorithms = &product.algorithms;
            // SAFETY: a benchmark has the task's arguments, and the workspace that it is told to.
            let launch = |index: usize, arguments: &[Address], workspace| unsafe {
                product.launch(self.blas, &algorithms[index], self.stream, arguments, workspace)
            };
            let workspaces = algorithms.iter().map(|algorithm| algorithm.workspaceSize);
            let benchmark =
                Benchmark { flops: step.flops(), ..self.benchmark(task, workspaces, &launch) };
            let algorithm = algorithms[benchmark.choice(&library, step)?];
            Ok((product, algorithm))
        };
        Ok(Some(PreparedWork::Products(work.steps().iter().map(tuned).collect::<Result<_>>()?)))
    }

    /// `convolution` with only its fastest engine.
    fn convolution(&self, mut convolution: CudnnConvolution, task: &Task) -> Result<PreparedWork> {
        convolution.plan.attach(self.stream)?;
        // SAFETY: as in `products`.
        let launch = |index, arguments: &[Address], workspace| unsafe {
            convolution.launch(index, self.stream, arguments, workspace)
        };
        let benchmark = self.benchmark(task, convolution.plan.workspaces(), &launch);
        let library = format!("cuDNN {}", Cudnn::get()?.version_number());
        let choice = benchmark.choice(&library, &task.work)?;
        // An engine may set itself up when it first runs, which is best not done in a capture.
        benchmark.rehearse(choice)?;
        convolution.plan.keep(choice);
        Ok(PreparedWork::Convolution(convolution))
    }

    /// The fastest of `all`, or the first if they are not worth timing.
    fn fastest(&self, mut all: Vec<PreparedWork>, task: &Task) -> Result<PreparedWork> {
        all.truncate(candidates(task.work.effort().flops, self.priority));
        // SAFETY: as in `products`.
        let launch = |index: usize, arguments: &[Address], workspace| unsafe {
            all[index].launch(self.blas, self.stream, arguments, workspace)
        };
        let benchmark =
            self.benchmark(task, all.iter().map(PreparedWork::workspace_bytes), &launch);
        let choice = benchmark.choice(concat!("troupe ", env!("CARGO_PKG_VERSION")), &task.work)?;
        Ok(all.swap_remove(choice))
    }

    /// A benchmark of as many candidates as there are `workspaces`, which are in bytes.
    fn benchmark<'a>(
        &'a self,
        task: &'a Task,
        workspaces: impl ExactSizeIterator<Item = usize>,
        launch: &'a LaunchCandidate<'a>,
    ) -> Benchmark<'a> {
        Benchmark {
            task,
            flops: task.work.effort().flops,
            candidates: workspaces.len(),
            workspace_bytes: workspaces.max().unwrap_or(0),
            launch,
            stream: self.stream,
            target: self.target,
        }
    }
}

/// The candidates that must be compiled, which any thread can do. None is yet tied to a stream.
enum Candidates {
    Kernels(Vec<LoadedCode>),
    Attention(CudnnAttention),
    Convolution(CudnnConvolution),
}

impl Candidates {
    fn of(
        work: &Work,
        context: CudaContext,
        target: GpuTarget,
        priority: Priority,
    ) -> Result<Self> {
        let count = candidates(work.effort().flops, priority);
        let kernels = kernels(work, target);
        if let Work::Attention(work) = work
            && let Some(attention) = CudnnAttention::new(work, context, target, priority)?
        {
            return Ok(Self::Attention(attention));
        }
        if let (Work::Convolution(work), []) = (work, &kernels[..]) {
            return CudnnConvolution::new(work, context, priority, count).map(Self::Convolution);
        }
        let loaded =
            kernels.into_iter().take(count).map(|code| LoadedCode::new(code, context, target));
        loaded.collect::<Result<_>>().map(Self::Kernels)
    }
}

/// Compiles each kernel that these programs would need on a GPU of this architecture (90 for
/// `sm_90`), and throws the results away. It needs NVRTC, but no GPU or driver.
pub fn check_kernels(programs: &[&Program], architecture: u32) -> Result<()> {
    // An H100's count. It changes only how rows are divided among blocks.
    let target = GpuTarget { architecture, multiprocessors: 132 };
    let tasks = programs.iter().flat_map(|program| &program.tasks);
    let on_device = |task: &Task| match task.work {
        Work::Collective(work) => Vec::from_iter(work.contributions().map(Work::Kernel)),
        ref work => parts_and_whole(work).collect(),
    };
    let works = tasks.flat_map(on_device);
    let codes = works.flat_map(|work| kernels(&work, target).into_iter().chain(helpers(&work)));
    let sources = BTreeSet::from_iter(codes.map(|code| code.source));
    sources.par_iter().try_for_each(|source| nvrtc::compile(source, target).map(drop))
}

/// What must be prepared for `work`: any [`Work::parts`], and then itself.
fn parts_and_whole(work: &Work) -> impl Iterator<Item = Work> + use<> {
    work.parts().into_iter().flatten().chain([work.clone()])
}

/// Our kernels for the work, each of which does all of it. The likeliest to be fastest is first.
fn kernels(work: &Work, target: GpuTarget) -> Vec<Code> {
    vec![match work {
        Work::Kernel(kernel) => fused::generate(kernel, ThreadLayout::choose(kernel, target)),
        Work::Gather { table, indices, out } => Code::gather(table, indices, out),
        Work::ScatterAdd { table, indices, updates } => Code::scatter_add(table, indices, updates),
        Work::CumulativeSum { input, out } => Code::cumulative_sum(input, out),
        Work::Pool(work) => Code::pool(work),
        Work::Fp8Transpose(work) => Code::fp8_transpose(work),
        Work::Decode(work) => Code::decode(work),
        Work::MatMul(work) => return product::candidates(work, target),
        Work::Convolution(work) => return Vec::from_iter(depthwise::kernel(work, target)),
        Work::Attention(work) => return Vec::from_iter(attention::kernel(work, target)),
        Work::Transfer(_) | Work::Collective(_) => return Vec::new(),
    }]
}

/// The kernels that help a library with the work.
fn helpers(work: &Work) -> Vec<Code> {
    match work {
        Work::MatMul(_) => vec![Code::noise()],
        Work::Attention(work) => attention::helpers(work),
        _ => Vec::new(),
    }
}

pub fn in_layer(layer: &str, error: DeviceError) -> DeviceError {
    match layer {
        "" => error,
        _ => DeviceError { cause: format!("in `{layer}`: {error}"), ..error },
    }
}
