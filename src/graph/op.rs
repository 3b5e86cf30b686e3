//! What a node can do, and the shape and type of its result.

use super::Port;
use super::Value;
use super::attention::Attention;
use super::windows::{Convolution, Pool};
use crate::tensor::{DType, Scalar, Shape, Stored, View};

/// An operation with all its settings. Elementwise inputs have equal shapes: the builder spells
/// every broadcast as `Expand`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A value that the caller supplies for each run.
    Input(Leaf),
    /// A parameter, trained or frozen. Only its stage ever reads its values.
    Weight(Leaf),
    /// A constant with no axes.
    Scalar(Scalar),
    Constant(Stored),
    /// `0, 1, …, n − 1`.
    Iota(usize),

    Unary(Unary),
    Binary(Binary),
    /// `[condition, if true, if false]`.
    Select,
    Cast(DType),

    Move(Move),
    /// Joins the inputs along an axis.
    Concat(usize),

    /// Reduces the sorted axes to size one.
    Reduce(Reduction, Vec<usize>),
    /// Running totals along the last axis.
    CumulativeSum,
    /// `[table, indices]`: slices of the table along its first axis. Negative indices count from
    /// the end. One out of range gives NaN, so that it cannot pass unnoticed, or 0 if not a float.
    Gather,
    /// `[indices, updates]`: the transpose of `Gather`, into a table of zeros with this many rows.
    ScatterAdd(usize),
    /// `[…, m, k]` by `[…, k, n]`, with equal leading axes. The compiler may add a bias, `[n]`.
    MatMul,
    Convolution(Convolution),
    Pool(Pool),

    /// Its input, with no gradient.
    Detach,
    /// Its input, but as a new value: what is computed from it is computed again, and no earlier.
    RecomputeBarrier,
    /// Its input, which the data must keep within these bounds.
    Within(Bounds),

    /// Along the last axis.
    Softmax(MaskedRow),
    /// `[x, site]` as imported. Once keyed, `[x, key, first]`, where `first` elements precede `x` in
    /// the whole batch.
    Dropout(Dropout),
    /// `[q, k, v]`, then the optional inputs that its settings name. Has two `Part`s: the output,
    /// and each query's log-sum-exp.
    Attention(Attention),
    /// Attention's inputs, its two parts, and the output's gradient. Its `Part`s are the gradients
    /// of `q`, `k`, `v` and the bias.
    AttentionGradient(Attention),
    /// One result of an operation that has several.
    Part(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Leaf {
    pub port: Port,
    pub shape: Shape,
    pub dtype: DType,
}

impl Leaf {
    /// Panics unless it is a weight or one of the model's own inputs, which have names.
    pub fn name(&self) -> &str {
        self.port.name().expect("the leaf is the model's own")
    }
}

/// All take floats; `Neg` and `Abs` also take integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sqrt,
    Sin,
    Cos,
    Atan,
    Tanh,
    Sigmoid,
    Erf,
    Floor,
    /// Ties go to the even neighbour.
    Round,
}

/// Both inputs are floats, or both integers, or both booleans. `scalar.rs` defines each exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// The remainder has the sign of the dividend.
    Rem,
    Pow,
    /// NaN wins, here and in `Min`.
    Max,
    Min,
    Less,
    LessOrEqual,
    Equal,
    /// Logical on booleans and bitwise on integers, like `Or` and `Xor`.
    And,
    Or,
    Xor,
    /// A float in [0, 1) that depends only on two integers: a key and a counter.
    Random,
}

impl Binary {
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Less | Self::LessOrEqual | Self::Equal)
    }
}

/// Both take floats or integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Max,
}

/// A rearrangement that computes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Move {
    Reshape(Shape),
    /// Axis `i` of the result is axis `order[i]` of the input.
    Permute(Vec<usize>),
    /// Repeats axes of size one. The rank stays.
    Expand(Shape),
    Slice {
        axis: usize,
        start: usize,
        step: isize,
        size: usize,
    },
}

impl Move {
    /// `None` for a reshape that strides cannot express.
    pub fn apply(&self, view: &View) -> Option<View> {
        match *self {
            Self::Reshape(ref shape) => view.reshape(shape),
            Self::Permute(ref order) => Some(view.permute(order)),
            Self::Expand(ref shape) => Some(view.expand(shape)),
            Self::Slice { axis, start, step, size } => Some(view.slice(axis, start, step, size)),
        }
    }

    fn shape(&self, input: &[usize]) -> Shape {
        let fits = match *self {
            Self::Reshape(ref shape) => {
                shape.iter().product::<usize>() == input.iter().product::<usize>()
            }
            Self::Permute(ref order) => {
                order.len() == input.len() && (0..input.len()).all(|axis| order.contains(&axis))
            }
            Self::Expand(ref shape) => {
                shape.len() == input.len()
                    && input.iter().zip(shape).all(|(a, b)| a == b || *a == 1)
            }
            Self::Slice { axis, start, step, size } => {
                let last = start as isize + step * (size as isize - 1);
                size == 0 || (start < input[axis] && (0..input[axis] as isize).contains(&last))
            }
        };
        assert!(fits, "{self:?} does not fit {input:?}");
        match self {
            Self::Reshape(shape) => shape.clone(),
            _ => self.apply(&View::contiguous(input)).expect("only a reshape can fail").shape(),
        }
    }
}

/// The integers `0..count`, and one more that stands for "no target".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bounds {
    pub count: usize,
    pub ignored: Option<i64>,
}

impl Bounds {
    pub fn contains(self, index: i64) -> bool {
        (0..self.count as i64).contains(&index) || Some(index) == self.ignored
    }
}

/// What a softmax gives for a row that is −∞ throughout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MaskedRow {
    Nan,
    Zeros,
}

/// Zeroes a share of the elements, and scales up the rest to keep the mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dropout {
    pub rate: Scalar,
}

impl Op {
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast(_))
    }

    /// The shape and type of the result. Panics if the inputs do not fit: importers check first.
    pub(super) fn infer(&self, inputs: &[Value]) -> (Shape, DType) {
        let shape = |i: usize| inputs[i].shape();
        if self.is_elementwise() {
            let same = inputs.iter().all(|x| x.shape() == shape(0));
            assert!(same, "{self:?} of unequal shapes: {inputs:?}");
        }
        match self {
            Self::Input(leaf) | Self::Weight(leaf) => (leaf.shape.clone(), leaf.dtype),
            Self::Scalar(x) => (Vec::new(), x.dtype()),
            Self::Constant(stored) => (stored.shape().into(), stored.encoding().dtype()),
            Self::Iota(count) => (vec![*count], DType::I64),
            Self::Binary(op) => match common_dtype(inputs) {
                _ if op.is_comparison() => (shape(0), DType::Bool),
                _ if *op == Binary::Random => (shape(0), DType::F32),
                dtype => (shape(0), dtype),
            },
            Self::Select => {
                assert_eq!(inputs[0].dtype(), DType::Bool, "a condition must be boolean");
                (shape(0), common_dtype(&inputs[1..]))
            }
            Self::Cast(dtype) => (shape(0), *dtype),
            Self::Move(movement) => (movement.shape(&shape(0)), inputs[0].dtype()),
            Self::Concat(axis) => {
                let with_size = |mut shape: Shape, size| {
                    shape[*axis] = size;
                    shape
                };
                let total = inputs.iter().map(|x| x.size(*axis)).sum();
                let joined = with_size(shape(0), total);
                let fit = inputs.iter().all(|x| with_size(x.shape(), total) == joined);
                assert!(fit, "cannot join {inputs:?} along axis {axis}");
                (joined, common_dtype(inputs))
            }
            Self::Reduce(_, axes) => {
                let mut reduced = shape(0);
                axes.iter().for_each(|&axis| reduced[axis] = 1);
                (reduced, inputs[0].dtype().widened())
            }
            Self::CumulativeSum => (shape(0), inputs[0].dtype().widened()),
            Self::Gather => ([&shape(1), &shape(0)[1..]].concat(), inputs[0].dtype()),
            Self::ScatterAdd(rows) => {
                let slice = &shape(1)[inputs[0].rank()..];
                ([&[*rows], slice].concat(), inputs[1].dtype().widened())
            }
            Self::MatMul => {
                let (mut a, b, m) = (shape(0), shape(1), inputs[0].rank() - 2);
                let fit = a.len() == b.len() && a[..m] == b[..m] && a[m + 1] == b[m];
                assert!(fit, "cannot multiply {a:?} by {b:?}");
                a[m + 1] = b[m + 1];
                (a, common_dtype(inputs))
            }
            Self::Convolution(settings) => {
                (settings.infer([inputs[0], inputs[1]]), inputs[0].dtype())
            }
            Self::Pool(settings) => settings.infer(inputs[0]),
            Self::Part(index) => Attention::infer_part(inputs[0], *index),
            Self::Unary(_)
            | Self::Detach
            | Self::RecomputeBarrier
            | Self::Within(_)
            | Self::Softmax(_)
            | Self::Dropout(_)
            | Self::Attention(_)
            | Self::AttentionGradient(_) => (shape(0), inputs[0].dtype()),
        }
    }
}

/// Whatever is computed from a narrow value is narrow too, until a reduction widens it again.
pub(super) fn common_dtype(inputs: &[Value]) -> DType {
    let kind = inputs[0].dtype().widened();
    assert!(inputs.iter().all(|x| x.dtype().widened() == kind), "mixed types: {inputs:?}");
    inputs.iter().map(|x| x.dtype()).find(|dtype| dtype.is_narrow()).unwrap_or(kind)
}
