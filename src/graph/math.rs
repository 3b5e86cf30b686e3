//! Everyday mathematics on values, each function a short formula over the primitives.

use super::{Binary, IntoValue, Reduction, Unary, Value};
use crate::tensor::{Scalar, inverse_permutation};

/// Elementwise.
impl<'g> Value<'g> {
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }

    pub fn log(self) -> Self {
        self.unary(Unary::Log)
    }

    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    pub fn tanh(self) -> Self {
        self.unary(Unary::Tanh)
    }

    pub fn sigmoid(self) -> Self {
        self.unary(Unary::Sigmoid)
    }

    pub fn pow(self, exponent: impl IntoValue<'g>) -> Self {
        self.binary(Binary::Pow, exponent)
    }

    /// The elementwise maximum. At a tie, each side gets half of the gradient; so too in `minimum`.
    pub fn maximum(self, other: impl IntoValue<'g>) -> Self {
        self.binary(Binary::Max, other)
    }

    pub fn minimum(self, other: impl IntoValue<'g>) -> Self {
        self.binary(Binary::Min, other)
    }

    pub fn equal(self, other: impl IntoValue<'g>) -> Self {
        self.binary(Binary::Equal, other)
    }

    pub fn less(self, other: impl IntoValue<'g>) -> Self {
        self.binary(Binary::Less, other)
    }

    pub fn less_or_equal(self, other: impl IntoValue<'g>) -> Self {
        self.binary(Binary::LessOrEqual, other)
    }

    pub fn greater(self, other: impl IntoValue<'g>) -> Self {
        other.beside(self).less(self)
    }

    pub fn greater_or_equal(self, other: impl IntoValue<'g>) -> Self {
        other.beside(self).less_or_equal(self)
    }

    pub fn is_nan(self) -> Self {
        !self.equal(self)
    }

    /// The sign of each element: −1, 0 or 1.
    pub fn sign(self) -> Self {
        let dtype = self.dtype().widened();
        self.greater(0).cast(dtype) - self.less(0).cast(dtype)
    }

    /// `log(1 + eˣ)`, which neither overflows nor loses its gradient at zero.
    pub fn softplus(self) -> Self {
        self.maximum(0.0) + (-self.abs()).exp().unary(Unary::Log1p)
    }

    pub fn full_like(self, x: impl Into<Scalar>) -> Self {
        self.graph().full(&self.shape(), x.into().cast(self.dtype()))
    }
}

/// Rearrangements.
impl<'g> Value<'g> {
    /// Swaps the last two axes.
    pub fn transpose(self) -> Self {
        self.move_axis(self.rank() - 1, self.rank() - 2)
    }

    pub fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permute(&order)
    }

    /// Inserts an axis of size one.
    pub fn unsqueeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        shape.insert(axis, 1);
        self.reshape(&shape)
    }

    /// Removes an axis of size one.
    pub fn squeeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        shape.remove(axis);
        self.reshape(&shape)
    }

    pub fn flip(self, axis: usize) -> Self {
        self.slice_by(axis, self.size(axis).saturating_sub(1), -1, self.size(axis))
    }

    /// Adds `before` and `after` copies of the scalar `fill` along `axis`.
    pub fn pad(self, axis: usize, before: usize, after: usize, fill: impl IntoValue<'g>) -> Self {
        let border = |size| {
            let mut shape = self.shape();
            shape[axis] = size;
            fill.beside(self).expand(&shape)
        };
        Self::concat(&[border(before), self, border(after)], axis)
    }

    /// Each element's index along `axis`, in a shape that broadcasts against `self`.
    pub fn index_along(self, axis: usize) -> Self {
        let mut shape = vec![1; self.rank()];
        shape[axis] = self.size(axis);
        self.graph().iota(self.size(axis)).reshape(&shape)
    }

    /// Each element's row-major index.
    pub fn flat_index(self) -> Self {
        self.graph().iota(self.elements()).reshape(&self.shape())
    }

    /// Applies to `axis` an operation that works along the last one.
    pub fn along_last(self, axis: usize, operation: impl FnOnce(Self) -> Self) -> Self {
        let order: Vec<_> = (0..self.rank()).filter(|&a| a != axis).chain([axis]).collect();
        operation(self.permute(&order)).permute(&inverse_permutation(&order))
    }
}

/// Reductions. The reduced axes stay, with size one.
impl<'g> Value<'g> {
    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    /// The sum of all elements, with no axes.
    pub fn total(self) -> Self {
        self.sum(&Vec::from_iter(0..self.rank())).reshape(&[])
    }

    pub fn mean(self, axes: &[usize]) -> Self {
        self.sum(axes) / axes.iter().map(|&axis| self.size(axis)).product::<usize>() as i64
    }

    /// The maximum along `axes`. Tied elements share the gradient equally.
    pub fn largest(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Max, axes)
    }

    /// The index of the first largest element along `axis`.
    pub fn argmax(self, axis: usize) -> Self {
        let is_best = self.equal(self.largest(&[axis])) | self.is_nan();
        -is_best.select(-self.index_along(axis), i64::MIN).largest(&[axis])
    }

    pub fn log_sum_exp(self, axes: &[usize]) -> Self {
        let peak = self.finite_peak(axes);
        (self - peak).exp().sum(axes).log() + peak
    }

    /// What to subtract before `exp`, so that it cannot overflow. Results do not depend on it.
    pub(super) fn finite_peak(self, axes: &[usize]) -> Self {
        let peak = self.largest(axes);
        peak.abs().equal(f64::INFINITY).select(0.0, peak).detach()
    }
}
