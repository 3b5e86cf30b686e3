//! A handle to a node: what can be asked of it, and the primitives that can be built on it.

use std::collections::{BTreeSet, BinaryHeap};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::{Binary, Bounds, Graph, Id, IntoValue, Leaf, Move, Node, Op, Origin, Reduction, Unary};
use crate::tensor::{DType, Scalar, Shape, broadcast_shapes};

/// A symbol for a tensor. Its methods add nodes to the graph, and touch no numbers.
///
/// They broadcast as NumPy does, and panic on shapes or types that do not fit.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    graph: &'g Graph,
    id: Id,
}

/// Questions.
impl<'g> Value<'g> {
    pub(super) fn new(graph: &'g Graph, id: Id) -> Self {
        Self { graph, id }
    }

    fn node<T>(self, read: impl FnOnce(&Node) -> T) -> T {
        read(&self.graph.nodes.borrow()[self.id])
    }

    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    pub fn id(self) -> Id {
        self.id
    }

    pub fn op(self) -> Op {
        self.node(|node| node.op.clone())
    }

    pub fn inputs(self) -> Vec<Self> {
        self.node(|node| node.inputs.iter().map(|&id| self.graph.value(id)).collect())
    }

    pub fn input(self, index: usize) -> Self {
        self.graph.value(self.node(|node| node.inputs[index]))
    }

    pub fn shape(self) -> Shape {
        self.node(|node| node.shape.clone())
    }

    pub fn rank(self) -> usize {
        self.node(|node| node.shape.len())
    }

    pub fn size(self, axis: usize) -> usize {
        self.node(|node| node.shape[axis])
    }

    pub fn elements(self) -> usize {
        self.node(|node| node.shape.iter().product())
    }

    pub fn dtype(self) -> DType {
        self.node(|node| node.dtype)
    }

    pub fn bytes(self) -> usize {
        self.elements() * self.dtype().bytes()
    }

    /// Its origin's place in the source model's order.
    pub fn position(self) -> usize {
        self.node(|node| node.position)
    }

    pub fn origin(self) -> Origin {
        self.graph.origins().get(self.position()).cloned().unwrap_or_default()
    }

    /// Whether it depends, however indirectly, on an input.
    pub fn reads_input(self) -> bool {
        self.node(|node| node.reads_input)
    }

    /// Whether it depends, however indirectly, on a weight.
    pub fn reads_weight(self) -> bool {
        self.node(|node| node.reads_weight)
    }

    /// The roots and all that they depend on, inputs first.
    pub fn ancestors(roots: impl IntoIterator<Item = Self>) -> Vec<Self> {
        Self::ancestors_until(roots, |_| false)
    }

    /// As [`Value::ancestors`], but does not look past values where `stop` holds.
    pub fn ancestors_until(
        roots: impl IntoIterator<Item = Self>,
        stop: impl Fn(Self) -> bool,
    ) -> Vec<Self> {
        let (mut pending, mut found) = (BinaryHeap::from_iter(roots), Vec::new());
        while let Some(value) = pending.pop() {
            if found.last() != Some(&value) {
                found.push(value);
                pending.extend(if stop(value) { Vec::new() } else { value.inputs() });
            }
        }
        found.reverse();
        found
    }

    /// Its port, shape and type, if it is an input or a weight.
    pub fn leaf(self) -> Option<Leaf> {
        let (Op::Input(leaf) | Op::Weight(leaf)) = self.op() else { return None };
        Some(leaf)
    }

    /// Its name, if it is a weight.
    pub fn weight_name(self) -> Option<String> {
        let Op::Weight(leaf) = self.op() else { return None };
        Some(leaf.name().into())
    }

    /// Whether it is a weight with none of these names.
    pub fn is_weight_outside(self, names: &BTreeSet<String>) -> bool {
        matches!(self.op(), Op::Weight(leaf) if !names.contains(leaf.name()))
    }

    pub fn as_unary(self, op: Unary) -> Option<Self> {
        (self.op() == Op::Unary(op)).then(|| self.input(0))
    }

    pub fn as_binary(self, op: Binary) -> Option<(Self, Self)> {
        (self.op() == Op::Binary(op)).then(|| (self.input(0), self.input(1)))
    }

    pub fn as_move(self) -> Option<(Move, Self)> {
        match self.op() {
            Op::Move(movement) => Some((movement, self.input(0))),
            _ => None,
        }
    }

    /// The one number that it holds everywhere, if that is plain from its form.
    pub fn as_scalar(self) -> Option<Scalar> {
        match self.unmoved().op() {
            Op::Scalar(x) => Some(x),
            _ => None,
        }
    }

    /// Whether [`Value::as_scalar`] is this number.
    pub fn is(self, number: f64) -> bool {
        self.as_scalar().is_some_and(|x| x.as_f64() == number)
    }

    /// The value that it is a rearrangement of.
    pub fn unmoved(self) -> Self {
        self.as_move().map_or(self, |(_, x)| x.unmoved())
    }

    /// The value before any broadcast. Folding keeps `Expand` outermost where it can.
    pub fn unexpanded(self) -> Self {
        match self.as_move() {
            Some((Move::Expand(_), x)) => x,
            _ => self,
        }
    }

    pub fn unreshaped(self) -> Self {
        match self.as_move() {
            Some((Move::Reshape(_), x)) => x,
            _ => self,
        }
    }
}

/// Primitives.
impl<'g> Value<'g> {
    pub fn then(self, op: Op) -> Self {
        self.graph.apply(op, &[self])
    }

    pub fn unary(self, op: Unary) -> Self {
        self.then(Op::Unary(op))
    }

    pub fn binary(self, op: Binary, other: impl IntoValue<'g>) -> Self {
        Self::elementwise(Op::Binary(op), &[self, other.beside(self)])
    }

    /// `if_true` where `self` holds, else `if_false`. Two plain numbers give a float.
    pub fn select(self, if_true: impl IntoValue<'g>, if_false: impl IntoValue<'g>) -> Self {
        let kind = if_true.value().or(if_false.value()).unwrap_or_else(|| self.graph.scalar(0.0));
        Self::elementwise(Op::Select, &[self, if_true.beside(kind), if_false.beside(kind)])
    }

    fn elementwise(op: Op, inputs: &[Self]) -> Self {
        let shape = inputs.iter().try_fold(Vec::new(), |all, x| broadcast_shapes(&all, &x.shape()));
        let shape = shape.unwrap_or_else(|| panic!("cannot broadcast {inputs:?}"));
        let expanded: Vec<_> = inputs.iter().map(|x| x.expand(&shape)).collect();
        inputs[0].graph.apply(op, &expanded)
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
        parts[0].graph.apply(Op::Concat(axis), parts)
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
        let picked = self.graph.apply(Op::Gather, &[self.move_axis(axis, 0), indices]);
        let (inner, rest) = (indices.rank(), indices.rank() + axis);
        let order: Vec<_> = (inner..rest).chain(0..inner).chain(rest..picked.rank()).collect();
        picked.permute(&order)
    }

    /// Adds each slice of `self` to the row that `indices` names, in a table of zeros.
    pub fn scatter_add(self, indices: Self, rows: usize) -> Self {
        self.graph.apply(Op::ScatterAdd(rows), &[indices, self])
    }

    /// NumPy's `matmul`, for floats with at least two axes.
    pub fn matmul(self, other: Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        let ((a_batch, a_matrix), (b_batch, b_matrix)) =
            (a.split_at(a.len() - 2), b.split_at(b.len() - 2));
        let batch = broadcast_shapes(a_batch, b_batch).expect("batch axes broadcast");
        if b_batch.iter().all(|&size| size == 1) && !other.reads_input() {
            // One tall product, whose weight gradient needs no sum over the batch.
            let rows = a[..a.len() - 1].iter().product();
            let operands = [self.reshape(&[rows, a_matrix[1]]), other.reshape(b_matrix)];
            let shape = [&batch[..], &[a_matrix[0], b_matrix[1]]].concat();
            return self.graph.apply(Op::MatMul, &operands).reshape(&shape);
        }
        let stacked = |x: Self, matrix: &[usize]| x.expand(&[&batch, matrix].concat());
        self.graph.apply(Op::MatMul, &[stacked(self, a_matrix), stacked(other, b_matrix)])
    }
}

impl PartialEq for Value<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Value<'_> {}

impl Hash for Value<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

/// Inputs sort before their readers.
impl Ord for Value<'_> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.id.cmp(&other.id)
    }
}

impl PartialOrd for Value<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "%{}: {}{:?}", self.id, self.dtype(), self.shape())
    }
}
