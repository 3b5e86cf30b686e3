//! The intermediate representation: a graph of static-shaped tensor operations, with its builder,
//! rewrites, gradients and reference evaluator.
//!
//! A graph holds no weight's values, and knows nothing of files, stages or devices. Nodes are
//! hash-consed and never change, so equal handles mean equal computations, and a node's inputs
//! always come before it.

mod attention;
mod channels;
mod evaluate;
mod fold;
mod formulas;
mod gradient;
mod op;
mod operators;
mod port;
mod precision;
mod print;
mod recompute;
mod recover;
mod rewrite;
mod rows;
mod running;
mod scalar;
mod siblings;
mod speed;
mod value;
mod windows;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

pub use attention::{Attend, Attention, Bias};
pub use evaluate::{Array, evaluate, evaluate_ports};
pub use gradient::{gradients, needing_gradients};
pub use op::{Binary, Bounds, Dropout, Leaf, MaskedRow, Move, Op, Reduction, Unary};
pub use operators::IntoValue;
pub use port::{Port, ReadingId, ReadingPart, StepInput};
pub use rows::Rows;
pub use running::{Moments, Running};
use rustc_hash::FxHashMap;
pub use scalar::random;
pub use siblings::Siblings;
pub use speed::padded_shape;
pub use value::Value;
pub use windows::{Convolution, Pool, Pooling, Side, Slide, Windows};

use crate::tensor::{DType, Scalar, Shape, Stored, Tensor};

/// Built through a shared reference, so that formulas can be written with operators on [`Value`].
#[derive(Clone, Default)]
pub struct Graph {
    nodes: RefCell<Vec<Node>>,
    interned: RefCell<FxHashMap<(Op, Vec<Id>), Id>>,
    outputs: RefCell<BTreeMap<Port, Id>>,
    origins: RefCell<Arc<Vec<Origin>>>,
    running: RefCell<Vec<Running>>,
    /// The origin that new nodes get.
    position: Cell<usize>,
    keeps_sums: bool,
}

/// A node's index in its graph.
pub type Id = usize;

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

/// The node of the source model that a value comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// A dotted path such as `transformer.h.3.mlp`; empty if the source does not say.
    pub layer: String,
    pub node: String,
}

impl Origin {
    /// Its layer or, if it has none, its node.
    pub fn name(&self) -> &str {
        if self.layer.is_empty() { &self.node } else { &self.layer }
    }
}

/// Whether dropout is on, and batch norms use and follow their batch.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub enum Mode {
    Training,
    Evaluation,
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

    /// `x` at every place of `shape`.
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

    fn intern<'g>(&'g self, op: Op, inputs: &[Value], shape: Shape, dtype: DType) -> Value<'g> {
        let key = (op, inputs.iter().map(|x| x.id()).collect::<Vec<_>>());
        let reads_input = matches!(key.0, Op::Input(_)) || inputs.iter().any(|x| x.reads_input());
        let reads_weight =
            matches!(key.0, Op::Weight(_)) || inputs.iter().any(|x| x.reads_weight());
        let mut interned = self.interned.borrow_mut();
        let id = interned.entry(key).or_insert_with_key(|key| {
            let ((op, inputs), position) = (key.clone(), self.position.get());
            let mut nodes = self.nodes.borrow_mut();
            nodes.push(Node { op, inputs, shape, dtype, position, reads_input, reads_weight });
            nodes.len() - 1
        });
        self.value(*id)
    }

    pub fn value(&self, id: Id) -> Value<'_> {
        Value::new(self, id)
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

    /// What the outputs need, inputs first.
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
}
