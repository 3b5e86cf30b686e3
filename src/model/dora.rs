//! DoRA (Liu et al., 2024): each row of an adapted weight `W + s·B·A` is scaled to a learned length.
//!
//! As in peft, no gradient passes through the norm that a row is divided by. Matrices here are
//! `[out, in]` unless they say otherwise.

use ndarray::{Array1, Array2, ArrayD, Axis};
use rayon::prelude::*;

use crate::graph::Value;
use crate::tensor::{Encoding, Stored};

/// What follows a layer's name in that of its rows' learned lengths. It is peft's.
pub(super) const MAGNITUDE: &str = ".lora_magnitude_vector";
/// What follows a layer's name in that of the squared norms of the rows of `W`. They are a frozen
/// weight that is made on loading, and no file holds it.
pub(super) const BASE_SQUARES: &str = ".lora_base_squares";

/// The least squared norm, so that a row of zeros stays zero and does not become NaN.
const LEAST_SQUARE: f32 = 1e-30;

/// The weights of one adapted layer, in a graph.
pub(super) struct DoraLayer<'g> {
    /// `Wᵀ`, as the layer's product reads it.
    pub base: Value<'g>,
    pub a: Value<'g>,
    pub b: Value<'g>,
    pub scale: f64,
    pub magnitude: Value<'g>,
    pub base_squares: Value<'g>,
}

impl<'g> DoraLayer<'g> {
    /// The layer's output before its bias, given the base's product `y` and the adapter's `change`.
    /// With dropout, all that is added to `y` is computed from the `dropped` input.
    pub fn output(&self, y: Value<'g>, change: Value<'g>, dropped: Option<Value<'g>>) -> Value<'g> {
        let gain = self.magnitude / self.norms().detach();
        match dropped {
            Some(x) => y + x.matmul(self.base) * (gain - 1.0) + change * gain,
            None => (y + change) * gain,
        }
    }

    /// The norm of each row of `W + s·B·A`, whose square is `‖W‖² + Σ B∘(2s·W·Aᵀ + s²·B·A·Aᵀ)`. So no
    /// matrix of the size of `W` is formed, and `W` is read only by a product, in whatever format.
    fn norms(&self) -> Value<'g> {
        let Self { base, a, scale, base_squares, .. } = *self;
        let b = self.b.transpose();
        let cross = (b * a.matmul(base)).sum(&[0]);
        let own = (b * a.matmul(a.transpose()).matmul(b)).sum(&[0]);
        let growth = cross * (2.0 * scale) + own * (scale * scale);
        let squares = base_squares + growth.reshape(&base_squares.shape());
        squares.maximum(f64::from(LEAST_SQUARE)).sqrt()
    }
}

/// The squared norm of each row of `matrix`.
pub(super) fn row_squares(matrix: &Stored) -> ArrayD<f32> {
    let matrix = matrix.converted(Encoding::F32);
    let square = |&bytes: &[u8; 4]| f64::from(f32::from_le_bytes(bytes)).powi(2);
    let rows = matrix.bytes().as_chunks().0.par_chunks(matrix.shape()[1].max(1));
    let squares: Vec<_> = rows.map(|row| row.iter().map(square).sum::<f64>() as f32).collect();
    Array1::from(squares).into_dyn()
}

/// Scales the weights of each output, which lie along the axis of `inputs`, to its `magnitude`.
pub(super) fn rescale(weight: &mut Array2<f32>, inputs: Axis, magnitude: &ArrayD<f32>) {
    for (mut row, length) in weight.lanes_mut(inputs).into_iter().zip(magnitude) {
        let square = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() as f32;
        row *= length / square.max(LEAST_SQUARE).sqrt();
    }
}
