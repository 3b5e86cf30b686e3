//! Rows that a program holds in `ndarray` arrays.

use ndarray::{ArrayD, ArrayRef, Dimension};

use crate::tensor::file::Tensors;
use crate::tensor::{Stored, Tensor};

/// Some rows, as named columns: one for each input of the model, and one for the loss's target.
///
/// An array's first axis is the rows. It may lie in memory in any order.
#[derive(Clone, Debug, Default)]
pub struct Batch(pub(super) Tensors);

impl Batch {
    /// A batch with no column yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The batch with a copy of `values` as its column `name`.
    #[must_use]
    pub fn with<A: Element, D: Dimension>(mut self, name: &str, values: &ArrayRef<A, D>) -> Self {
        self.0.insert(name.into(), Stored::encode(&A::tensor(values.to_owned().into_dyn())));
        self
    }
}

/// A type that a column can hold. Floats are computed with as `f32`, and integers as `i64`.
pub trait Element: Copy {
    #[doc(hidden)]
    fn tensor(values: ArrayD<Self>) -> Tensor;
}

macro_rules! elements {
    ($($own:ty => $variant:ident),*) => {$(
        impl Element for $own {
            fn tensor(values: ArrayD<Self>) -> Tensor {
                Tensor::$variant(values.mapv(|x| x as _))
            }
        }
    )*};
}

elements!(f32 => F32, f64 => F32, i64 => I64, i32 => I64, u32 => I64, u16 => I64, u8 => I64, bool => Bool);
