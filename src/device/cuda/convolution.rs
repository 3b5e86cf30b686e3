//! Convolutions in all three directions, by cuDNN.

use super::cudnn::{
    CudnnTensor, EngineRequirements, ExecutionPlan, OperationGraph, TensorLayout, data_type,
};
use crate::compile::{ConvolutionWork, Operand};
use crate::device::Priority;
use crate::device::Result;
use crate::device::nvidia::driver::{Address, CudaContext, Stream};
use crate::graph::Convolution;
use crate::tensor::{DType, View};

/// An engine that asks for more workspace is taken only if no other will do.
pub const WORKSPACE_BYTES: usize = 64 << 20;

pub struct CudnnConvolution {
    pub plan: ExecutionPlan,
    /// The input, filter and output, each with the index of the task's argument that holds it.
    sides: [(CudnnTensor, usize); 3],
}

impl CudnnConvolution {
    pub(super) fn new(
        work: &ConvolutionWork,
        context: CudaContext,
        priority: Priority,
        choices: usize,
    ) -> Result<Self> {
        // cuDNN wants at least two spatial axes, and lists the channels before them.
        let settings = Convolution { windows: work.settings.windows.widened(2), ..work.settings };
        let axes = settings.windows.0.len() + 2;
        let layout = |Operand { view, .. }: &Operand| {
            let mut shape = view.shape();
            shape.splice(1..1, vec![1; axes - shape.len()]);
            let order = Vec::from_iter([0, axes - 1].into_iter().chain(1..axes - 1));
            TensorLayout { view: View::contiguous(&shape).permute(&order), starts: None }
        };
        let mut graph = OperationGraph::default();
        let dtype = work.sides[0].dtype;
        let ty = data_type(dtype);
        let sides =
            work.sides.each_ref().map(|side| (graph.input(ty, layout(side)), side.argument));
        graph.convolve(settings, sides.map(|(tensor, _)| tensor));
        let requirements = EngineRequirements {
            priority,
            in_f32: dtype == DType::F32,
            workspace_bytes: WORKSPACE_BYTES,
            choices,
        };
        Ok(Self { plan: graph.compile(context, requirements)?, sides })
    }

    /// # Safety
    /// The arguments must be as large as the work says, and the workspace as the plan asked.
    pub unsafe fn launch(
        &self,
        choice: usize,
        stream: &Stream,
        arguments: &[Address],
        workspace: Address,
    ) -> Result<()> {
        let tensors =
            self.sides.iter().map(|&(tensor, argument)| (tensor.id(), arguments[argument]));
        // SAFETY: the caller promises the sizes, and each side starts where its argument does.
        unsafe { self.plan.launch(choice, stream, tensors, workspace) }
    }
}
