//! Identities applied as each node is built, so that no pass ever sees the longer form.
//!
//! Besides shrinking the graph, they keep one invariant that masks and fusion rely on: a broadcast
//! happens as late as possible, so work is done at the smallest shape.
//!
//! A rule builds its simpler form with the ordinary methods of [`Value`], so that is folded in
//! turn.

use super::infer::common_dtype;
use super::{Binary, Graph, Move, Op, Reduction, Value, evaluate};
use crate::tensor::{DType, Scalar, Shape, Tensor, View};

/// Larger constants stay formulas, which kernels compute more cheaply than they could load.
const FOLDED_ELEMENTS: usize = 64;

/// Something simpler than `op` of `inputs`, which would have this shape and type.
pub(super) fn simpler<'g>(
    graph: &'g Graph,
    op: &Op,
    inputs: &[Value<'g>],
    shape: &[usize],
    dtype: DType,
) -> Option<Value<'g>> {
    let zero = Scalar::Int(0).cast(dtype);
    let is_spread_scalar = matches!(op, Op::Move(_)) && inputs[0].as_scalar().is_some();
    if shape.contains(&0) && !is_spread_scalar {
        return Some(graph.full(shape, zero));
    }
    let simpler = match (op, inputs) {
        (Op::Iota(1), _) => Some(graph.full(shape, 0)),
        (_, []) => None,
        (Op::Move(movement), &[x]) => moved(movement, x, shape),
        (Op::Concat(axis), _) => joined(inputs, *axis),
        (Op::Reduce(reduction, axes), &[x]) => reduced(*reduction, axes, x, shape),
        (Op::MatMul, &[a, b]) => multiplied(a, b, shape),
        (Op::Gather, &[table, indices]) => gathered(table, indices, shape),
        (Op::ScatterAdd(_), &[indices, _]) if indices.elements() == 0 => {
            Some(graph.full(shape, zero))
        }
        (Op::Dropout(dropout), &[x, ..]) => (dropout.rate.as_f64() == 0.0).then_some(x),
        (Op::RecomputeBarrier, &[x]) => match x.as_move() {
            Some((movement, source)) => {
                Some(source.then(Op::RecomputeBarrier).then(Op::Move(movement)))
            }
            None => x.as_scalar().map(|_| x),
        },
        (Op::Detach, &[x]) => x.as_scalar().map(|_| x),
        _ if op.is_elementwise() => elementwise(op, inputs).or_else(|| narrowed(op, inputs, shape)),
        _ => None,
    };
    simpler.or_else(|| computed(op, inputs, shape, dtype))
}

/// Evaluates small arithmetic on constants, which is what exporters' shape calculations are.
fn computed<'g>(op: &Op, inputs: &[Value<'g>], shape: &[usize], dtype: DType) -> Option<Value<'g>> {
    let is_literal = |x: &Value| {
        let literal = matches!(x.unmoved().op(), Op::Scalar(_) | Op::Constant(_) | Op::Iota(_));
        literal && x.elements().max(x.unmoved().elements()) <= FOLDED_ELEMENTS
    };
    let computes = op.is_elementwise()
        || matches!(op, Op::Concat(_) | Op::Reduce(..) | Op::CumulativeSum | Op::Gather);
    let small = shape.iter().product::<usize>() <= FOLDED_ELEMENTS;
    if !(computes && small && !dtype.is_narrow() && inputs.iter().all(is_literal)) {
        return None;
    }
    let arrays: Vec<_> = inputs.iter().map(|x| x.to_constant()).collect::<Option<_>>()?;
    let views: Vec<_> = arrays.iter().map(|array| array.view()).collect();
    let result = evaluate::primitive(op, &views, shape, dtype);
    Some(inputs[0].graph().constant(&Tensor::from_scalars(&result, dtype)))
}

fn moved<'g>(movement: &Move, x: Value<'g>, shape: &[usize]) -> Option<Value<'g>> {
    let whole = View::contiguous(&x.shape());
    if movement.apply(&whole).is_some_and(|view| view.merged() == whole.merged()) {
        if shape == x.shape() {
            return Some(x);
        } else if !matches!(movement, Move::Reshape(_)) {
            return Some(x.reshape(shape));
        }
    }
    let (earlier, source) = x.as_move()?;
    match (&earlier, movement) {
        (Move::Reshape(_), Move::Reshape(_)) => Some(source.reshape(shape)),
        (Move::Expand(_), Move::Expand(_)) => Some(source.expand(shape)),
        (Move::Permute(first), Move::Permute(second)) => {
            Some(source.permute(&second.iter().map(|&axis| first[axis]).collect::<Vec<_>>()))
        }
        (Move::Expand(_), _) => moved_before_expanding(movement, x, shape),
        (Move::Permute(_), Move::Reshape(_)) => single_permutation(x, shape),
        _ => None,
    }
}

/// `movement` of the broadcast `x`, as a broadcast of a moved value.
fn moved_before_expanding<'g>(movement: &Move, x: Value<'g>, shape: &[usize]) -> Option<Value<'g>> {
    let source = x.unexpanded();
    if source.elements() == 1 {
        return Some(source.reshape(&[]).expand(shape));
    }
    let small = match *movement {
        Move::Permute(ref order) => source.permute(order),
        Move::Slice { axis, .. } if source.size(axis) == 1 => source,
        Move::Slice { .. } => source.then(Op::Move(movement.clone())),
        _ => {
            let view = View::contiguous(&source.shape()).expand(&x.shape()).reshape(shape)?;
            let sizes = view.axes.iter().map(|axis| if axis.stride == 0 { 1 } else { axis.size });
            source.reshape(&sizes.collect::<Shape>())
        }
    };
    Some(small.expand(shape))
}

/// Reshape, permute, reshape, where all three amount to one permutation.
fn single_permutation<'g>(permuted: Value<'g>, shape: &[usize]) -> Option<Value<'g>> {
    let (permutation, reshaped) = permuted.as_move()?;
    let source = reshaped.unreshaped();
    let view = permutation.apply(&View::contiguous(&reshaped.shape()))?.reshape(shape)?;
    let mut unused: Vec<_> = View::contiguous(&source.shape()).axes.into_iter().zip(0..).collect();
    let mut order = Vec::new();
    for axis in view.axes {
        let found = unused.iter().position(|(old, _)| {
            old.size == axis.size && (axis.size == 1 || old.stride == axis.stride)
        })?;
        order.push(unused.remove(found).1);
    }
    unused.is_empty().then(|| source.permute(&order))
}

fn joined<'g>(parts: &[Value<'g>], axis: usize) -> Option<Value<'g>> {
    let filled: Vec<_> = parts.iter().copied().filter(|part| part.size(axis) > 0).collect();
    match filled[..] {
        [only] => Some(only),
        _ => (filled.len() < parts.len()).then(|| Value::concat(&filled, axis)),
    }
}

fn reduced<'g>(op: Reduction, axes: &[usize], x: Value<'g>, shape: &[usize]) -> Option<Value<'g>> {
    let long: Vec<_> = axes.iter().copied().filter(|&axis| x.size(axis) != 1).collect();
    match long.len() {
        _ if x.elements() == 0 => Some(x.graph().full(shape, op.identity(x.dtype()))),
        _ if x.graph().keeps_sums
            && op == Reduction::Sum
            && x.reads_input()
            && !axes.is_empty() =>
        {
            None
        }
        0 => Some(x.cast(x.dtype().widened())),
        count => (count < axes.len()).then(|| x.reduce(op, &long)),
    }
}

fn multiplied<'g>(a: Value<'g>, b: Value<'g>, shape: &[usize]) -> Option<Value<'g>> {
    match a.size(a.rank() - 1) {
        0 => Some(a.graph().full(shape, 0.0)),
        1 => Some(a * b),
        _ => (a.dtype() != b.dtype()).then(|| {
            let narrow = common_dtype(&[a, b]);
            a.graph().apply(Op::MatMul, &[a, b].map(|x| x.cast(narrow)))
        }),
    }
}

/// A gather of one known index, as a slice.
fn gathered<'g>(table: Value<'g>, indices: Value<'g>, shape: &[usize]) -> Option<Value<'g>> {
    let index = indices.as_scalar()?.as_i64();
    let rows = table.size(0) as i64;
    let row = (-rows..rows).contains(&index).then(|| index.rem_euclid(rows) as usize)?;
    Some(table.slice(0, row..row + 1).squeeze(0).expand(shape))
}

fn elementwise<'g>(op: &Op, inputs: &[Value<'g>]) -> Option<Value<'g>> {
    match (op, inputs) {
        (Op::Cast(dtype), &[x]) if x.dtype() == *dtype => Some(x),
        // A stage keeps a narrow copy of each weight, so round first and rearrange that.
        (&Op::Cast(to), &[x]) if to.is_narrow() && matches!(x.unmoved().op(), Op::Weight(_)) => {
            x.as_move().map(|(movement, x)| x.cast(to).then(Op::Move(movement)))
        }
        (Op::Binary(op), &[a, b]) => binary(*op, a, b),
        (Op::Select, &[condition, a, b]) => match condition.as_scalar() {
            Some(known) => Some(if known.as_bool() { a } else { b }),
            None if a == b => Some(a),
            None => {
                let (opposite, ones) = condition.unexpanded().as_binary(Binary::Xor)?;
                ones.is(1.0).then(|| opposite.select(b, a))
            }
        },
        _ => None,
    }
}

fn binary<'g>(op: Binary, a: Value<'g>, b: Value<'g>) -> Option<Value<'g>> {
    let is_bool = a.dtype() == DType::Bool;
    match op {
        Binary::Add | Binary::Sub | Binary::Or if b.is(0.0) => Some(a),
        Binary::Add | Binary::Or if a.is(0.0) => Some(b),
        Binary::Mul | Binary::Div | Binary::Pow if b.is(1.0) => Some(a),
        Binary::Mul if a.is(1.0) => Some(b),
        Binary::And if is_bool && b.is(1.0) => Some(a),
        Binary::And if is_bool && a.is(1.0) => Some(b),
        Binary::Pow if b.is(2.0) => Some(a * a),
        Binary::Pow if b.is(3.0) => Some(a * a * a),
        Binary::Pow if b.is(0.5) => Some(a.sqrt()),
        Binary::Pow if b.is(-0.5) => Some(1.0 / a.sqrt()),
        _ => None,
    }
}

/// An elementwise operation on broadcasts, as a broadcast of the operation.
fn narrowed<'g>(op: &Op, inputs: &[Value<'g>], shape: &[usize]) -> Option<Value<'g>> {
    let sources: Vec<_> = inputs.iter().map(|x| x.unexpanded()).collect();
    let size = |axis: usize| sources.iter().map(|x| x.size(axis)).max().unwrap_or(1);
    let small: Shape = (0..shape.len()).map(size).collect();
    (small != shape).then(|| {
        let sources: Vec<_> = sources.iter().map(|x| x.expand(&small)).collect();
        sources[0].graph().apply(op.clone(), &sources).expand(shape)
    })
}
