//! A small builder for cuDNN's operation graphs. It knows nothing of what they compute.

mod backend;

use backend::Descriptor;
pub(super) use backend::EngineRequirements;
pub use backend::ExecutionPlan;
use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnRngDistribution_t::CUDNN_RNG_DISTRIBUTION_BERNOULLI;
use cudarc::cudnn::sys::{
    cudnnDataType_t as DataType, cudnnPointwiseMode_t as Pointwise, cudnnReduceTensorOp_t as Reduce,
};

use crate::device::Result;
use crate::device::nvidia::driver::CudaContext;
use crate::graph::{Convolution, Side, Slide};
use crate::tensor::{DType, View};

pub const F32: DataType = DataType::CUDNN_DATA_FLOAT;
pub const I32: DataType = DataType::CUDNN_DATA_INT32;
pub const I64: DataType = DataType::CUDNN_DATA_INT64;

pub fn data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F32 => F32,
        DType::Bf16 => DataType::CUDNN_DATA_BFLOAT16,
        DType::F16 => DataType::CUDNN_DATA_HALF,
        DType::I8 => DataType::CUDNN_DATA_INT8,
        DType::E4m3 => DataType::CUDNN_DATA_FP8_E4M3,
        DType::E5m2 => DataType::CUDNN_DATA_FP8_E5M2,
        DType::I64 => I64,
        DType::Bool => DataType::CUDNN_DATA_BOOLEAN,
    }
}

/// A graph of cuDNN's operations. Tensors have four or five axes, and their views' offsets are
/// ignored. An operation's result is never stored, and is f32, until [`OperationGraph::cast`] or
/// [`OperationGraph::store`] changes it.
#[derive(Default)]
pub struct OperationGraph {
    tensors: Vec<TensorSpec>,
    /// Each operation, with its result.
    operations: Vec<(CudnnOperation, CudnnTensor)>,
}

struct TensorSpec {
    ty: DataType,
    layout: TensorLayout,
    storage: TensorStorage,
}

/// A tensor of an [`OperationGraph`].
#[derive(Clone, Copy)]
pub struct CudnnTensor(usize);

impl CudnnTensor {
    /// The id by which [`ExecutionPlan::launch`] refers to this tensor.
    pub fn id(self) -> i64 {
        self.0 as i64 + 1
    }
}

#[derive(Clone)]
pub struct TensorLayout {
    pub view: View,
    /// A table of where each entry along the first axis starts, used in place of that stride.
    pub starts: Option<CudnnTensor>,
}

impl TensorLayout {
    pub fn dense(shape: &[usize]) -> Self {
        Self { view: View::contiguous(shape), starts: None }
    }

    pub fn transposed(&self) -> Self {
        Self { view: self.view.permute(&[0, 1, 3, 2]), ..*self }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum TensorStorage {
    Virtual,
    Device,
    Scalar(f32),
}

enum CudnnOperation {
    MatMul { a: CudnnTensor, b: CudnnTensor, limits: [Option<CudnnTensor>; 3] },
    Pointwise { mode: Pointwise, compute: DataType, inputs: Vec<CudnnTensor>, axis: Option<i64> },
    Reduce(Reduce, CudnnTensor),
    Transpose(CudnnTensor),
    Convolution(Convolution, [CudnnTensor; 3]),
    Bernoulli { probability: f64, seed: CudnnTensor, offset: CudnnTensor },
}

impl OperationGraph {
    pub fn input(&mut self, ty: DataType, layout: TensorLayout) -> CudnnTensor {
        self.tensor(ty, layout, TensorStorage::Device)
    }

    pub fn scalar(&mut self, value: f32) -> CudnnTensor {
        self.tensor(F32, TensorLayout::dense(&[1; 4]), TensorStorage::Scalar(value))
    }

    pub fn cast(&mut self, x: CudnnTensor, ty: DataType) -> CudnnTensor {
        self.tensors[x.0].ty = ty;
        x
    }

    /// Makes `x` an output.
    pub fn store(&mut self, x: CudnnTensor, ty: DataType, layout: TensorLayout) {
        self.tensors[x.0] = TensorSpec { ty, layout, storage: TensorStorage::Device };
    }

    pub fn shape(&self, x: CudnnTensor) -> Vec<usize> {
        self.tensors[x.0].layout.view.shape()
    }

    /// The product `a·b`. `limits` may give each sequence its own `m`, `n` and `k`.
    pub fn matmul(
        &mut self,
        a: CudnnTensor,
        b: CudnnTensor,
        limits: [Option<CudnnTensor>; 3],
    ) -> CudnnTensor {
        let shape = [&self.shape(a)[..3], &self.shape(b)[3..]].concat();
        self.apply(CudnnOperation::MatMul { a, b, limits }, F32, TensorLayout::dense(&shape))
    }

    /// Computes one of three stored tensors, which are given by [`Side`], from the others. Their
    /// channels tell cuDNN the number of groups.
    pub fn convolve(&mut self, settings: Convolution, sides: [CudnnTensor; 3]) {
        let result = sides[settings.result as usize];
        self.operations.push((CudnnOperation::Convolution(settings, sides), result));
    }

    /// An elementwise operation. The result has the shape of the first input; the others broadcast.
    pub fn pointwise(&mut self, mode: Pointwise, inputs: &[CudnnTensor]) -> CudnnTensor {
        self.typed_pointwise(mode, F32, inputs, None)
    }

    pub fn compare(&mut self, mode: Pointwise, a: CudnnTensor, b: CudnnTensor) -> CudnnTensor {
        self.typed_pointwise(mode, DataType::CUDNN_DATA_BOOLEAN, &[a, b], None)
    }

    /// Each element's position along `axis`.
    pub fn index(&mut self, like: CudnnTensor, axis: i64) -> CudnnTensor {
        self.typed_pointwise(Pointwise::CUDNN_POINTWISE_GEN_INDEX, I32, &[like], Some(axis))
    }

    /// Reduces `axis` to `size`, by folding neighbours.
    pub fn reduce(&mut self, op: Reduce, x: CudnnTensor, axis: usize, size: usize) -> CudnnTensor {
        let mut shape = self.shape(x);
        shape[axis] = size;
        self.apply(CudnnOperation::Reduce(op, x), F32, TensorLayout::dense(&shape))
    }

    pub fn transpose(&mut self, x: CudnnTensor) -> CudnnTensor {
        self.apply(CudnnOperation::Transpose(x), F32, self.tensors[x.0].layout.transposed())
    }

    /// Ones with that probability and otherwise zeros, drawn from two i64s in device memory.
    pub fn bernoulli(
        &mut self,
        shape: &[usize],
        probability: f64,
        [seed, offset]: [CudnnTensor; 2],
    ) -> CudnnTensor {
        self.apply(
            CudnnOperation::Bernoulli { probability, seed, offset },
            F32,
            TensorLayout::dense(shape),
        )
    }

    pub(super) fn compile(
        &self,
        context: CudaContext,
        requirements: EngineRequirements,
    ) -> Result<ExecutionPlan> {
        context.enter()?;
        let all = || (0..self.tensors.len()).map(CudnnTensor);
        let mut tensors = Vec::new();
        for x in all() {
            tensors.push(self.describe(x, &tensors)?);
        }
        let operations = self.operations.iter().map(|(op, out)| op.describe(*out, &tensors));
        let scalar = |x: CudnnTensor| match self.tensors[x.0].storage {
            TensorStorage::Scalar(value) => Some((x.id(), value)),
            _ => None,
        };
        ExecutionPlan::new(
            context,
            &operations.collect::<Result<Vec<_>>>()?,
            all().filter_map(scalar).collect(),
            requirements,
        )
    }

    fn typed_pointwise(
        &mut self,
        mode: Pointwise,
        ty: DataType,
        inputs: &[CudnnTensor],
        axis: Option<i64>,
    ) -> CudnnTensor {
        let layout = TensorLayout::dense(&self.shape(inputs[0]));
        self.apply(
            CudnnOperation::Pointwise { mode, compute: ty, inputs: inputs.into(), axis },
            ty,
            layout,
        )
    }

    fn apply(
        &mut self,
        operation: CudnnOperation,
        ty: DataType,
        layout: TensorLayout,
    ) -> CudnnTensor {
        let out = self.tensor(ty, layout, TensorStorage::Virtual);
        self.operations.push((operation, out));
        out
    }

    fn tensor(
        &mut self,
        ty: DataType,
        layout: TensorLayout,
        storage: TensorStorage,
    ) -> CudnnTensor {
        self.tensors.push(TensorSpec { ty, layout, storage });
        CudnnTensor(self.tensors.len() - 1)
    }

    fn describe(&self, x: CudnnTensor, earlier: &[Descriptor]) -> Result<Descriptor> {
        let TensorSpec { ty, layout: TensorLayout { ref view, starts }, storage } =
            self.tensors[x.0];
        let (sizes, strides): (Vec<_>, Vec<_>) =
            view.axes.iter().map(|axis| (axis.size as i64, axis.stride as i64)).unzip();
        let is_scalar = matches!(storage, TensorStorage::Scalar(_));
        let mut tensor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?;
        if let Some(starts) = starts {
            tensor = tensor.link(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, &earlier[starts.0])?;
        }
        tensor
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &[x.id()])?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[ty])?
            .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, &sizes)?
            .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, &strides)?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &[16i64])?
            .set(
                CUDNN_ATTR_TENSOR_IS_VIRTUAL,
                CUDNN_TYPE_BOOLEAN,
                &[storage == TensorStorage::Virtual],
            )?
            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &[is_scalar])?
            .finalize()
    }
}

impl CudnnOperation {
    fn describe(&self, out: CudnnTensor, tensors: &[Descriptor]) -> Result<Descriptor> {
        let out = &tensors[out.0];
        match *self {
            Self::MatMul { a, b, limits } => {
                let settings = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?
                    .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[F32])?
                    .finalize()?;
                let mut operation = Descriptor::new(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)?
                    .link(CUDNN_ATTR_OPERATION_MATMUL_DESC, &settings)?
                    .link(CUDNN_ATTR_OPERATION_MATMUL_ADESC, &tensors[a.0])?
                    .link(CUDNN_ATTR_OPERATION_MATMUL_BDESC, &tensors[b.0])?
                    .link(CUDNN_ATTR_OPERATION_MATMUL_CDESC, out)?;
                let names = [
                    CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
                    CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
                    CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC,
                ];
                for (name, limit) in names.into_iter().zip(limits) {
                    let Some(limit) = limit else { continue };
                    operation = operation.link(name, &tensors[limit.0])?;
                }
                operation.finalize()
            }
            Self::Pointwise { mode, compute, ref inputs, axis } => {
                let mut settings = Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
                    .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, &[mode])?
                    .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, &[compute])?;
                if let Some(axis) = axis {
                    settings =
                        settings.set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, &[axis])?;
                }
                let settings = settings.finalize()?;
                let mut operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
                    .link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &settings)?
                    .link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out)?;
                let names = [
                    CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                    CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                    CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
                ];
                for (name, input) in names.into_iter().zip(inputs) {
                    operation = operation.link(name, &tensors[input.0])?;
                }
                operation.finalize()
            }
            Self::Reduce(op, x) => {
                let settings = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
                    .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, &[op])?
                    .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[F32])?
                    .finalize()?;
                Descriptor::new(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)?
                    .link(CUDNN_ATTR_OPERATION_REDUCTION_DESC, &settings)?
                    .link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, &tensors[x.0])?
                    .link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out)?
                    .finalize()
            }
            Self::Convolution(ref settings, sides) => {
                describe_convolution(settings, sides.map(|x| &tensors[x.0]))
            }
            Self::Transpose(x) => Descriptor::new(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)?
                .link(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, &tensors[x.0])?
                .link(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, out)?
                .finalize(),
            Self::Bernoulli { probability, seed, offset } => {
                let distribution = [CUDNN_RNG_DISTRIBUTION_BERNOULLI];
                let settings = Descriptor::new(CUDNN_BACKEND_RNG_DESCRIPTOR)?
                    .set(CUDNN_ATTR_RNG_DISTRIBUTION, CUDNN_TYPE_RNG_DISTRIBUTION, &distribution)?
                    .set(
                        CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY,
                        CUDNN_TYPE_DOUBLE,
                        &[probability],
                    )?
                    .finalize()?;
                Descriptor::new(CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR)?
                    .link(CUDNN_ATTR_OPERATION_RNG_DESC, &settings)?
                    .link(CUDNN_ATTR_OPERATION_RNG_SEED, &tensors[seed.0])?
                    .link(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, &tensors[offset.0])?
                    .link(CUDNN_ATTR_OPERATION_RNG_YDESC, out)?
                    .finalize()
            }
        }
    }
}

fn describe_convolution(convolution: &Convolution, sides: [&Descriptor; 3]) -> Result<Descriptor> {
    let slides = &convolution.windows.0;
    let each = |size: fn(&Slide) -> usize| Vec::from_iter(slides.iter().map(|x| size(x) as i64));
    let settings = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
        .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[F32])?
        .set(
            CUDNN_ATTR_CONVOLUTION_CONV_MODE,
            CUDNN_TYPE_CONVOLUTION_MODE,
            &[CUDNN_CROSS_CORRELATION],
        )?
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, &[slides.len() as i64])?
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, &each(|x| x.dilation))?
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, &each(|x| x.stride))?
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, &each(|x| x.padding))?
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, &each(|x| x.padding))?
        .finalize()?;
    let (kind, [input, filter, output, described, alpha, beta]) = match convolution.result {
        Side::Input => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        Side::Filter => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
        Side::Output => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
    };
    Descriptor::new(kind)?
        .link(input, sides[0])?
        .link(filter, sides[1])?
        .link(output, sides[2])?
        .link(described, &settings)?
        .set(alpha, CUDNN_TYPE_FLOAT, &[1f32])?
        .set(beta, CUDNN_TYPE_FLOAT, &[0f32])?
        .finalize()
}
