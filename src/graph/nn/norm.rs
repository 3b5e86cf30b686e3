//! Softmax, and the normalisations that keep no statistics.

use crate::graph::{MaskedRow, Op, Value};

impl<'g> Value<'g> {
    pub fn softmax(self, axis: usize) -> Self {
        self.along_last(axis, |x| x.then(Op::Softmax(MaskedRow::Nan)))
    }

    pub fn log_softmax(self, axis: usize) -> Self {
        let shifted = self - self.finite_peak(&[axis]);
        shifted - shifted.exp().sum(&[axis]).log()
    }

    /// Brings the values along `axes` to mean zero and variance one.
    pub fn standardise(self, axes: &[usize], epsilon: f64) -> Self {
        // Centre first: mean(x²) − mean(x)² loses its digits when the mean is large.
        (self - self.mean(axes)).rms_normalise(axes, epsilon)
    }

    /// Brings the values along `axes` to a root mean square of one.
    pub fn rms_normalise(self, axes: &[usize], epsilon: f64) -> Self {
        self * (1.0 / ((self * self).mean(axes) + epsilon).sqrt())
    }
}
