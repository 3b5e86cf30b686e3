//! A tensor's decoded values, as `ndarray` holds them.

use ndarray::ArrayD;

use super::dtype::DType;
use super::scalar::Scalar;

/// A tensor's values, in host memory.
#[derive(Clone, Debug, PartialEq)]
pub enum Tensor {
    F32(ArrayD<f32>),
    I64(ArrayD<i64>),
    Bool(ArrayD<bool>),
}

impl Tensor {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::F32(array) => array.shape(),
            Self::I64(array) => array.shape(),
            Self::Bool(array) => array.shape(),
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::F32(_) => DType::F32,
            Self::I64(_) => DType::I64,
            Self::Bool(_) => DType::Bool,
        }
    }

    /// Keeps the first `size` positions along `axis`.
    pub fn truncate(&mut self, axis: usize, size: usize) {
        let axis = ndarray::Axis(axis);
        let kept = (..size).into();
        match self {
            Self::F32(array) => array.slice_axis_inplace(axis, kept),
            Self::I64(array) => array.slice_axis_inplace(axis, kept),
            Self::Bool(array) => array.slice_axis_inplace(axis, kept),
        }
    }

    /// The nearest tensor of type `dtype`, where all float types give `F32`.
    pub fn from_scalars(scalars: &ArrayD<Scalar>, dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::Bf16 | DType::F16 | DType::I8 | DType::E4m3 | DType::E5m2 => {
                Self::F32(scalars.mapv(|x| x.as_f64() as f32))
            }
            DType::I64 => Self::I64(scalars.mapv(Scalar::as_i64)),
            DType::Bool => Self::Bool(scalars.mapv(Scalar::as_bool)),
        }
    }

    pub fn to_scalars(&self) -> ArrayD<Scalar> {
        match self {
            Self::F32(array) => array.mapv(|x| Scalar::Float(x.into())),
            Self::I64(array) => array.mapv(Scalar::Int),
            Self::Bool(array) => array.mapv(Scalar::Bool),
        }
    }
}
