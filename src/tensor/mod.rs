//! Numbers on the host: their types, their layout in memory, and their encoding in files.
//!
//! Nothing here knows of graphs or devices.

pub mod file;
mod mapping;
mod scalar;
mod stamp;
mod stored;
mod view;

use std::fmt;

pub use mapping::{Extent, FileChanged, map_file, require_unchanged};
use ndarray::ArrayD;
pub use scalar::Scalar;
pub use stored::{Encoding, Stored};
pub use view::{Axis, View};

/// The size of each axis, outermost first.
pub type Shape = Vec<usize>;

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
        let (axis, kept) = (ndarray::Axis(axis), (..size).into());
        match self {
            Self::F32(array) => array.slice_axis_inplace(axis, kept),
            Self::I64(array) => array.slice_axis_inplace(axis, kept),
            Self::Bool(array) => array.slice_axis_inplace(axis, kept),
        }
    }

    /// The nearest tensor of type `dtype`, where all float types give `F32`.
    pub fn from_scalars(scalars: &ArrayD<Scalar>, dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::Bf16 | DType::F16 => Self::F32(scalars.mapv(|x| x.as_f64() as f32)),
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

/// The element types that troupe computes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    F32,
    /// This and `F16` are *narrow*: storage formats only, whose arithmetic is done in f32.
    Bf16,
    F16,
    I64,
    /// One byte, 0 or 1.
    Bool,
}

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::I64 => 8,
            Self::Bool => 1,
        }
    }

    pub fn is_float(self) -> bool {
        self.widened() == Self::F32
    }

    pub fn is_narrow(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16)
    }

    /// The type that arithmetic on this one is done in.
    pub fn widened(self) -> Self {
        if self.is_narrow() { Self::F32 } else { self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Encoding::from(*self).fmt(f)
    }
}

/// The shape that NumPy's rules broadcast `a` and `b` to, if there is one.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Shape> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(1, |own_axis| shape[own_axis])
    };
    let common = |axis| match (size(a, axis), size(b, axis)) {
        (1, size) | (size, 1) => Some(size),
        (x, y) => (x == y).then_some(x),
    };
    (0..rank).map(common).collect()
}

/// The order of axes that undoes `order`.
pub fn inverse_permutation(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
