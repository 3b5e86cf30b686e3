//! Adds nodes to a graph: leaves, constants, and each primitive with NumPy's broadcasting.
//!
//! Every node goes through [`Graph::apply`], which infers its type and then folds it if it can.

use std::ops::Range;

use super::{
    Binary, Bounds, Graph, Leaf, Move, Op, Port, Reduction, StepInput, Unary, Value, fold,
};
use crate::tensor::{DType, Scalar, Stored, Tensor, broadcast_shapes};

impl Graph {
    pub fn input(&self, port: impl Into<Port>, shape: &[usize], dtype: DType) -> Value<'_> {
        self.apply(Op::Input(Leaf { port: port.into(), shape: shape.into(), dtype }), &[])
    }

    pub fn step_input(&self, input: StepInput) -> Value<'_> {
        self.input(input, &[], DType::I64)
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Value<'_> {
        let leaf = Leaf { port: name.into(), shape: shape.into(), dtype: DType::F32 };
        self.apply(Op::Weight(leaf), &[])
    }

    pub fn scalar(&self, x: impl Into<Scalar>) -> Value<'_> {
        self.apply(Op::Scalar(x.into()), &[])
    }

    /// The number `x` at every place of `shape`.
    pub fn full(&self, shape: &[usize], x: impl Into<Scalar>) -> Value<'_> {
        self.scalar(x).expand(shape)
    }

    pub fn constant(&self, tensor: &Tensor) -> Value<'_> {
        let scalars = tensor.to_scalars();
        let first = scalars.first().copied().unwrap_or(Scalar::Int(0).cast(tensor.dtype()));
        if scalars.iter().all(|&x| x == first) {
            return self.full(tensor.shape(), first);
        }
        self.apply(Op::Constant(Stored::encode(tensor)), &[])
    }

    /// The integers `0..count`.
    pub fn iota(&self, count: usize) -> Value<'_> {
        self.apply(Op::Iota(count), &[])
    }

    /// The result of `op`, in the simplest form that `fold.rs` knows.
    pub fn apply<'g>(&'g self, op: Op, inputs: &[Value<'g>]) -> Value<'g> {
        let (shape, dtype) = op.infer(inputs);
        fold::simpler(self, &op, inputs, &shape, dtype)
            .unwrap_or_else(|| self.intern(op, inputs, shape, dtype))
    }
}

/// Primitives.
impl<'g> Value<'g> {
    pub fn then(self, op: Op) -> Self {
        self.graph().apply(op, &[self])
    }

    pub fn unary(self, op: Unary) -> Self {
        self.then(Op::Unary(op))
    }

    pub fn binary(self, op: Binary, other: impl IntoValue<'g>) -> Self {
        Self::elementwise(Op::Binary(op), &[self, other.beside(self)])
    }

    /// `if_true` where `self` holds, else `if_false`. Two plain numbers give a float.
    pub fn select(self, if_true: impl IntoValue<'g>, if_false: impl IntoValue<'g>) -> Self {
        let kind = if_true.value().or(if_false.value()).unwrap_or_else(|| self.graph().scalar(0.0));
        Self::elementwise(Op::Select, &[self, if_true.beside(kind), if_false.beside(kind)])
    }

    fn elementwise(op: Op, inputs: &[Self]) -> Self {
        let shape = inputs.iter().try_fold(Vec::new(), |all, x| broadcast_shapes(&all, &x.shape()));
        let shape = shape.unwrap_or_else(|| panic!("cannot broadcast {inputs:?}"));
        let expanded: Vec<_> = inputs.iter().map(|x| x.expand(&shape)).collect();
        inputs[0].graph().apply(op, &expanded)
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.then(Op::Cast(dtype))
    }

    pub fn detach(self) -> Self {
        self.then(Op::Detach)
    }

    /// Declares that these integers are ids or classes, so that data is checked before training.
    pub fn within(self, bounds: Bounds) -> Self {
        self.then(Op::Within(bounds))
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        self.then(Op::Move(Move::Reshape(shape.into())))
    }

    pub fn permute(self, order: &[usize]) -> Self {
        self.then(Op::Move(Move::Permute(order.into())))
    }

    /// Broadcasts to exactly `shape`, adding leading axes as needed.
    pub fn expand(self, shape: &[usize]) -> Self {
        let aligned = [vec![1; shape.len() - self.rank()], self.shape()].concat();
        self.reshape(&aligned).then(Op::Move(Move::Expand(shape.into())))
    }

    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        self.slice_by(axis, range.start, 1, range.len())
    }

    /// `size` elements along `axis`: those at `start`, `start + step`, and so on.
    pub fn slice_by(self, axis: usize, start: usize, step: isize, size: usize) -> Self {
        self.then(Op::Move(Move::Slice { axis, start, step, size }))
    }

    pub fn concat(parts: &[Self], axis: usize) -> Self {
        parts[0].graph().apply(Op::Concat(axis), parts)
    }

    /// The reduced axes stay, with size one.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        let axes = (0..self.rank()).filter(|axis| axes.contains(axis)).collect();
        self.then(Op::Reduce(reduction, axes))
    }

    pub fn cumulative_sum(self, axis: usize) -> Self {
        self.along_last(axis, |x| x.then(Op::CumulativeSum))
    }

    /// NumPy's `take`: `axis` gives way to the axes of `indices`.
    pub fn gather(self, axis: usize, indices: Self) -> Self {
        let picked = self.graph().apply(Op::Gather, &[self.move_axis(axis, 0), indices]);
        let inner = indices.rank();
        let rest = indices.rank() + axis;
        let order: Vec<_> = (inner..rest).chain(0..inner).chain(rest..picked.rank()).collect();
        picked.permute(&order)
    }

    /// Adds each slice of `self` to the row that `indices` names, in a table of zeros.
    pub fn scatter_add(self, indices: Self, rows: usize) -> Self {
        self.graph().apply(Op::ScatterAdd(rows), &[indices, self])
    }

    /// NumPy's `matmul`, for floats with at least two axes.
    pub fn matmul(self, other: Self) -> Self {
        let a = self.shape();
        let b = other.shape();
        let (a_batch, a_matrix) = a.split_at(a.len() - 2);
        let (b_batch, b_matrix) = b.split_at(b.len() - 2);
        let batch = broadcast_shapes(a_batch, b_batch).expect("batch axes broadcast");
        if b_batch.iter().all(|&size| size == 1) && !other.reads_input() {
            // One tall product, whose weight gradient needs no sum over the batch.
            let rows = a[..a.len() - 1].iter().product();
            let operands = [self.reshape(&[rows, a_matrix[1]]), other.reshape(b_matrix)];
            let shape = [&batch[..], &[a_matrix[0], b_matrix[1]]].concat();
            return self.graph().apply(Op::MatMul, &operands).reshape(&shape);
        }
        let stacked = |x: Self, matrix: &[usize]| x.expand(&[&batch, matrix].concat());
        self.graph().apply(Op::MatMul, &[stacked(self, a_matrix), stacked(other, b_matrix)])
    }
}

/// A value, or a plain number that takes the type of the value beside it.
pub trait IntoValue<'g>: Copy {
    fn beside(self, other: Value<'g>) -> Value<'g>;

    fn value(self) -> Option<Value<'g>> {
        None
    }
}

impl<'g> IntoValue<'g> for Value<'g> {
    fn beside(self, _: Value<'g>) -> Value<'g> {
        self
    }

    fn value(self) -> Option<Value<'g>> {
        Some(self)
    }
}

impl<'g, T: Into<Scalar> + Copy> IntoValue<'g> for T {
    fn beside(self, other: Value<'g>) -> Value<'g> {
        other.graph().scalar(self.into().cast(other.dtype()))
    }
}
