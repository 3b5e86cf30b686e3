//! Rewrites a graph into the forms that kernels and libraries take.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::aligned::with_aligned_products;
use super::forms::is_fp8_product;
use super::joined::with_parts_read_in_place;
use super::sweep::swept;
use super::updates::with_updated_products;
use crate::graph::{Bias, Binary, Graph, Id, Move, Op, Value};
use crate::tensor::DType;

/// How many operations a move is carried up through.
const MOVED_DEPTH: usize = 8;

pub(super) fn lower(graph: &Graph) -> Graph {
    let graph = graph.rewrite(|value| match value.op() {
        Op::Softmax(_) => value.expansion(),
        _ => None,
    });
    let graph = with_aligned_products(with_updated_products(with_parts_read_in_place(graph)));
    moves_on_inputs(&with_biased_products(&graph)).rebuild(|graph, old, inputs| match old.op() {
        Op::Detach | Op::Within(_) | Op::Fp8Operand(_) | Op::Replicated(_) => inputs[0],
        Op::CumulativeSum => inputs[0].cast(old.dtype()).then(Op::CumulativeSum),
        Op::Reduce(reduction, axes) => swept(inputs[0], reduction, &axes),
        Op::Attention(settings) | Op::AttentionGradient(settings) => {
            let mut inputs = inputs.to_vec();
            if settings.bias != Bias::None {
                inputs[3] = inputs[3].cast(inputs[0].dtype());
            }
            if let Some(sinks) = settings.sinks_input() {
                inputs[sinks] = inputs[sinks].cast(DType::F32);
            }
            graph.apply(old.op(), &inputs)
        }
        op => graph.apply(op, inputs),
    })
}

/// The graph in which a product that is read only with its bias adds that itself.
fn with_biased_products(graph: &Graph) -> Graph {
    let uses = graph.uses();
    let is_private = |x: Value| uses[&x] == 1 && uses[&x.unreshaped()] == 1;
    graph.rebuild(|graph, old, inputs| {
        let biased = |side: usize| {
            let may_fuse = old.op() == Op::Binary(Binary::Add) && is_private(old.input(side));
            may_fuse.then(|| with_bias(inputs[side], inputs[1 - side]))?
        };
        biased(0).or_else(|| biased(1)).unwrap_or_else(|| graph.apply(old.op(), inputs))
    })
}

/// Permutes and slices the inputs of arithmetic that has no other reader, rather than its result,
/// which would have to pass through memory.
fn moves_on_inputs(graph: &Graph) -> Graph {
    let uses = graph.uses();
    // A product reads a transposed matrix where it lies.
    let products = uses.keys().filter(|x| matches!(x.op(), Op::MatMul | Op::UpdatedMatMul(_)));
    let factors = FxHashSet::from_iter(products.flat_map(|product| product.inputs()));
    let mut shared = FxHashSet::default();
    graph.rebuild(|graph, old, inputs| {
        let new = match old.op() {
            op @ Op::Move(Move::Permute(_)) if old.rank() == 2 && factors.contains(&old) => {
                graph.apply(op, inputs)
            }
            Op::Move(movement @ (Move::Permute(_) | Move::Slice { .. })) => {
                moved(inputs[0], &movement, &shared, MOVED_DEPTH)
            }
            op => graph.apply(op, inputs),
        };
        if uses[&old] > 1 {
            shared.insert(new.unreshaped().id());
        }
        new
    })
}

fn moved<'g>(value: Value<'g>, movement: &Move, shared: &FxHashSet<Id>, depth: usize) -> Value<'g> {
    let core = value.unreshaped();
    let plain = value.then(Op::Move(movement.clone()));
    let is_rounded_weight = matches!(core.op(), Op::Cast(_)) && core.input(0).leaf().is_some();
    let is_kept = shared.contains(&core.id()) && !is_scaled_product(core);
    if depth == 0 || !core.op().is_elementwise() || is_kept || is_rounded_weight {
        return plain;
    }
    // Inputs are only ever split into more axes, which is free. Merging axes might need a copy.
    let (shape, movement) = match (runs(&value.shape(), &core.shape()), movement) {
        _ if runs(&core.shape(), &value.shape()).is_some() => (value.shape(), movement.clone()),
        (Some(runs), Move::Permute(order)) => (
            core.shape(),
            Move::Permute(order.iter().flat_map(|&axis| runs[axis].clone()).collect()),
        ),
        _ => return plain,
    };
    let input = |x: Value<'g>| moved(x.reshape(&shape), &movement, shared, depth - 1);
    let inputs: Vec<_> = core.inputs().into_iter().map(input).collect();
    value.graph().apply(core.op(), &inputs).reshape(&plain.shape())
}

/// Whether `value` only gives an FP8 product its rows' scales, or then its bias. Each reader does that
/// for itself, or else it would take a pass of its own.
fn is_scaled_product(value: Value) -> bool {
    let Op::Binary(Binary::Mul | Binary::Add) = value.op() else { return false };
    let (whole, broadcast) = (value.input(0).unmoved(), value.input(1));
    broadcast.unmoved().elements() < value.elements()
        && (is_fp8_product(whole) || is_scaled_product(whole))
}

/// The axes of `fine` that make up each axis of `coarse`, if `fine` only splits them.
fn runs(coarse: &[usize], fine: &[usize]) -> Option<Vec<Range<usize>>> {
    let mut start = 0;
    let mut run = |(axis, &size): (usize, &usize)| {
        let mut ends =
            (start..=fine.len()).filter(|&end| fine[start..end].iter().product::<usize>() == size);
        let end = if axis + 1 == coarse.len() { ends.next_back() } else { ends.next() }?;
        Some(std::mem::replace(&mut start, end)..end)
    };
    coarse.iter().enumerate().map(&mut run).collect()
}

/// `product + bias` as one matmul, where the bias is a weight with a value for each column.
fn with_bias<'g>(product: Value<'g>, bias: Value<'g>) -> Option<Value<'g>> {
    let matmul = product.unreshaped();
    let row = bias.unexpanded();
    let &[a, b] = &matmul.inputs()[..] else { return None };
    let fits = matmul.op() == Op::MatMul
        && matmul.rank() == 2
        && row.shape().last() == Some(&b.size(1))
        && row.elements() == b.size(1)
        && matches!(row.unmoved().op(), Op::Weight(_));
    fits.then(|| {
        let row = row.reshape(&[b.size(1)]).cast(matmul.dtype());
        product.graph().apply(Op::MatMul, &[a, b, row]).reshape(&product.shape())
    })
}
