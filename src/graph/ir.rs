//! A graph's storage, and [`Value`], the handle to one of its nodes. The methods that build
//! operations on them are in `builder.rs`.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Binary, Id, Leaf, Move, Op, Origin, Port, Running, Unary};
use crate::tensor::{DType, Scalar, Shape};

/// A graph of tensor operations. It is built through a shared reference, so that formulas can be
/// written with operators on [`Value`].
#[derive(Clone, Default)]
pub struct Graph {
    nodes: RefCell<Vec<Node>>,
    interned: RefCell<FxHashMap<(Op, Vec<Id>), Id>>,
    pub(super) outputs: RefCell<BTreeMap<Port, Id>>,
    origins: RefCell<Arc<Vec<Origin>>>,
    pub(super) running: RefCell<Vec<Running>>,
    /// The index in `origins` that new nodes get.
    position: Cell<usize>,
    /// Whether sums over axes of size one are left unfolded. See [`Graph::keeping_sums`].
    pub(super) keeps_sums: bool,
}

#[derive(Clone)]
struct Node {
    op: Op,
    inputs: Vec<Id>,
    shape: Shape,
    dtype: DType,
    /// Indexes `Graph::origins`.
    position: usize,
    reads_input: bool,
    reads_weight: bool,
}

impl Graph {
    pub fn new() -> Self {
        Self::default()
    }

    /// A graph in which sums of inputs stay as written, even along axes of size one, so that a sum
    /// over one row can be found. The first rewrite simplifies them.
    pub fn keeping_sums() -> Self {
        Self { keeps_sums: true, ..Self::default() }
    }

    /// Gives the nodes built from here on this origin. Its position counts the calls so far, and
    /// is what a cut refers to: a model must make the same calls whatever the shapes and mode.
    pub fn enter(&self, origin: Origin) {
        let mut origins = self.origins.borrow_mut();
        self.position.set(origins.len());
        Arc::make_mut(&mut origins).push(origin);
    }

    /// Every origin, by position.
    pub fn origins(&self) -> Arc<Vec<Origin>> {
        self.origins.borrow().clone()
    }

    /// The one node with this operation and these inputs, which is added if it is new.
    pub(super) fn intern<'g>(
        &'g self,
        op: Op,
        inputs: &[Value],
        shape: Shape,
        dtype: DType,
    ) -> Value<'g> {
        let key = (op, inputs.iter().map(|x| x.id()).collect::<Vec<_>>());
        let reads_input = matches!(key.0, Op::Input(_)) || inputs.iter().any(|x| x.reads_input());
        let reads_weight =
            matches!(key.0, Op::Weight(_)) || inputs.iter().any(|x| x.reads_weight());
        let mut interned = self.interned.borrow_mut();
        let id = interned.entry(key).or_insert_with_key(|key| {
            let (op, inputs) = key.clone();
            let position = self.position.get();
            let mut nodes = self.nodes.borrow_mut();
            nodes.push(Node { op, inputs, shape, dtype, position, reads_input, reads_weight });
            nodes.len() - 1
        });
        self.value(*id)
    }

    pub fn value(&self, id: Id) -> Value<'_> {
        Value { graph: self, id }
    }

    /// One more than the largest [`Id`].
    pub fn node_count(&self) -> usize {
        self.nodes.borrow().len()
    }

    pub fn set_output(&self, port: impl Into<Port>, value: Value) {
        self.outputs.borrow_mut().insert(port.into(), value.id());
    }

    /// Stops `port` being an output, and returns its value.
    pub fn take_output(&self, port: impl Into<Port>) -> Option<Value<'_>> {
        self.outputs.borrow_mut().remove(&port.into()).map(|id| self.value(id))
    }

    /// Panics if there is no such output.
    pub fn output(&self, port: impl Into<Port>) -> Value<'_> {
        self.value(self.outputs.borrow()[&port.into()])
    }

    pub fn outputs(&self) -> BTreeMap<Port, Value<'_>> {
        self.outputs.borrow().iter().map(|(port, &id)| (port.clone(), self.value(id))).collect()
    }

    /// The values that the outputs need, inputs first.
    pub fn live(&self) -> Vec<Value<'_>> {
        Value::ancestors(self.outputs().into_values())
    }

    /// How often each live value is an input of another, or an output.
    pub fn uses(&self) -> FxHashMap<Value<'_>, usize> {
        let mut uses = FxHashMap::default();
        let inputs = self.live().into_iter().flat_map(Value::inputs);
        for value in inputs.chain(self.outputs().into_values()) {
            *uses.entry(value).or_default() += 1;
        }
        uses
    }

    /// The running statistics that the graph's [`Port::Observed`] outputs move.
    pub fn running(&self) -> Vec<Running> {
        self.running.borrow().clone()
    }

    /// A graph with the same origins and running statistics, and no nodes.
    pub fn empty_like(&self) -> Graph {
        Graph { origins: self.origins().into(), running: self.running.clone(), ..Graph::default() }
    }

    /// Gives the nodes built from here on the origin of `value`.
    pub fn resume_at(&self, value: Value) {
        self.position.set(value.position());
    }
}

/// A symbol for a tensor. Its methods add nodes to the graph, and touch no numbers.
///
/// They broadcast as NumPy does, and panic on shapes or types that do not fit.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    graph: &'g Graph,
    id: Id,
}

/// What can be asked of a value.
impl<'g> Value<'g> {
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

    /// The place of this value's origin in the source model's order.
    pub fn position(self) -> usize {
        self.node(|node| node.position)
    }

    pub fn origin(self) -> Origin {
        self.graph.origins().get(self.position()).cloned().unwrap_or_default()
    }

    /// Whether this value depends, however indirectly, on an input.
    pub fn reads_input(self) -> bool {
        self.node(|node| node.reads_input)
    }

    /// Whether this value depends, however indirectly, on a weight.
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
        let mut pending = BinaryHeap::from_iter(roots);
        let mut found = Vec::new();
        while let Some(value) = pending.pop() {
            if found.last() != Some(&value) {
                found.push(value);
                pending.extend(if stop(value) { Vec::new() } else { value.inputs() });
            }
        }
        found.reverse();
        found
    }

    /// The port, shape and type, if this value is an input or a weight.
    pub fn leaf(self) -> Option<Leaf> {
        let (Op::Input(leaf) | Op::Weight(leaf)) = self.op() else { return None };
        Some(leaf)
    }

    /// The name, if this value is a weight.
    pub fn weight_name(self) -> Option<String> {
        let Op::Weight(leaf) = self.op() else { return None };
        Some(leaf.name().into())
    }

    /// Whether this value is a weight whose name is not among `names`.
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

    /// The one number that this value holds everywhere, if that is plain from its form.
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

    /// The value before any reshapes, permutations, broadcasts and slices.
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
