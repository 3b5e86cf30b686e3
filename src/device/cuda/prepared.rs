//! Work that is ready to launch, and the one place that knows which library runs which kind.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::attention::FusedAttention;
use super::blas::{Algorithm, Blas, BlasProduct};
use super::code::{Code, GpuTarget};
use super::convolution::CudnnConvolution;
use super::fused::{self, ThreadLayout};
use super::nvrtc::{self, LoadedCode};
use super::tuning::{candidates, tuned, tuned_convolution};
use crate::compile::{Program, Task, Work};
use crate::device::Priority;
use crate::device::nvidia::driver::{Address, CudaContext, Stream};
use crate::device::{DeviceError, Result};

pub enum PreparedWork {
    Code(LoadedCode),
    Product(BlasProduct, Algorithm),
    Attention(FusedAttention),
    Convolution(CudnnConvolution),
}

impl PreparedWork {
    /// Prepares each task's work, in order. Kernels compile on all cores while this thread times
    /// matrix products.
    pub(super) fn all(
        tasks: &[&Task],
        blas: &Blas,
        stream: &Stream,
        target: GpuTarget,
        priority: Priority,
    ) -> Result<Vec<Self>> {
        let context = stream.context;
        let build = |task: &&Task| CompiledWork::new(&task.work, context, target, priority);
        let tune = |task: &&Task| match &task.work {
            Work::MatMul(work) => Some(tuned(work, blas, stream, target, priority)),
            _ => None,
        };
        let mut built = Vec::new();
        let products: Vec<_> = rayon::in_place_scope(|scope| {
            scope.spawn(|_| built = tasks.par_iter().with_max_len(1).map(build).collect());
            tasks.iter().map(tune).collect()
        });
        let finish =
            |built: Option<Result<CompiledWork>>, product: Option<Result<_>>, work| match built {
                Some(built) => built?.attached(work, stream, target),
                None => {
                    let (product, algorithm) = product.expect("only a product is not built")?;
                    Ok(Self::Product(product, algorithm))
                }
            };
        let outcomes =
            built.into_iter().zip(products).zip(tasks).map(|((built, product), task)| {
                finish(built, product, &task.work).map_err(|error| in_layer(&task.layer, error))
            });
        outcomes.collect()
    }

    pub fn workspace_bytes(&self) -> usize {
        match self {
            Self::Code(code) => code.workspace_bytes,
            Self::Product(_, algorithm) => algorithm.workspaceSize,
            Self::Attention(attention) => attention.workspace_bytes(),
            Self::Convolution(convolution) => convolution.plan.workspace_bytes(),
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
                Self::Product(product, algorithm) => {
                    product.launch(blas, algorithm, stream, arguments, workspace)
                }
                Self::Attention(attention) => attention.launch(stream, arguments, workspace),
                Self::Convolution(convolution) => {
                    convolution.launch(0, stream, arguments, workspace)
                }
            }
        }
    }
}

/// Work that has been compiled, which any thread can do, but is not yet tuned or tied to a stream.
enum CompiledWork {
    Code(LoadedCode),
    Attention(FusedAttention),
    Convolution(CudnnConvolution),
}

impl CompiledWork {
    fn new(
        work: &Work,
        context: CudaContext,
        target: GpuTarget,
        priority: Priority,
    ) -> Option<Result<Self>> {
        match work {
            Work::MatMul(_) => None,
            Work::Attention(work) => {
                Some(FusedAttention::new(work, context, target, priority).map(Self::Attention))
            }
            Work::Convolution(convolution) => {
                let choices = candidates(work.effort().flops, priority);
                Some(
                    CudnnConvolution::new(convolution, context, priority, choices)
                        .map(Self::Convolution),
                )
            }
            _ => Some(
                LoadedCode::new(codes(work, target).remove(0), context, target).map(Self::Code),
            ),
        }
    }

    fn attached(self, work: &Work, stream: &Stream, target: GpuTarget) -> Result<PreparedWork> {
        match self {
            Self::Code(code) => Ok(PreparedWork::Code(code)),
            Self::Convolution(convolution) => {
                tuned_convolution(convolution, work, stream, target).map(PreparedWork::Convolution)
            }
            Self::Attention(fused) => {
                fused.plan.attach(stream).map(|()| PreparedWork::Attention(fused))
            }
        }
    }
}

/// Compiles each kernel that these programs would need on a GPU of this architecture (90 for
/// `sm_90`), and throws the results away. It needs NVRTC, but no GPU or driver.
pub fn check_kernels(programs: &[&Program], architecture: u32) -> Result<()> {
    // An H100's count. It changes only how rows are divided among blocks.
    let target = GpuTarget { architecture, multiprocessors: 132 };
    let tasks = programs.iter().flat_map(|program| &program.tasks);
    let sources: BTreeSet<_> =
        tasks.flat_map(|task| codes(&task.work, target)).map(|code| code.source).collect();
    sources.par_iter().try_for_each(|source| nvrtc::compile(source, target).map(drop))
}

/// The work's own kernels, or those that help a library with it.
fn codes(work: &Work, target: GpuTarget) -> Vec<Code> {
    vec![match work {
        Work::Kernel(kernel) => fused::generate(kernel, ThreadLayout::choose(kernel, target)),
        Work::Gather { table, indices, out } => Code::gather(table, indices, out),
        Work::ScatterAdd { table, indices, updates } => Code::scatter_add(table, indices, updates),
        Work::CumulativeSum { input, out } => Code::cumulative_sum(input, out),
        Work::Pool(work) => Code::pool(work),
        Work::Fp8Transpose(work) => Code::fp8_transpose(work),
        Work::Decode(work) => Code::decode(work),
        Work::Convolution(_) | Work::Transfer(_) => return Vec::new(),
        Work::MatMul(_) => Code::noise(),
        Work::Attention(work) => return FusedAttention::codes(work).collect(),
    }]
}

pub fn in_layer(layer: &str, error: DeviceError) -> DeviceError {
    match layer {
        "" => error,
        _ => DeviceError { cause: format!("in `{layer}`: {error}"), ..error },
    }
}
