//! Finds attention in the forms that exporters write it in.
//!
//! No exporter flags causality, so masks are taken apart: a constant part that hides nothing is
//! dropped, one that hides exactly the future becomes a flag, and the rest stays as a bias.
//!
//! `Op::Attention` gives zeros for a query that sees no key. A plain softmax under a finite mask
//! spreads such a query over the hidden keys, so a layer in which that can happen is left alone.

use rustc_hash::FxHashMap;

use crate::graph::{
    Attention, Bias, Binary, Graph, Id, MaskedRow, Move, Op, Reduction, Unary, Value,
};
use crate::tensor::{DType, Scalar};

/// A score this low gets no weight, and is the exporters' way of saying −∞.
const HIDDEN: f64 = -1e30;

impl Graph {
    /// The graph with attention as one node, and every other dropout expanded.
    pub fn with_attention_recovered(&self) -> Graph {
        let mut masks = MaskCache::default();
        self.rewrite(guarded_softmax)
            .rewrite(|value| attention(value, &mut masks))
            .rewrite(|value| matches!(value.op(), Op::Dropout(_)).then(|| value.expansion())?)
    }
}

impl Value<'_> {
    /// Whether this is the softmax of attention that is left alone because of its mask.
    pub fn is_unrecoverable_attention(self) -> bool {
        let Op::Softmax(masked_row) = self.op() else { return false };
        ScoreFormula::of(self.input(0)).is_some_and(|scores| {
            let heads = scores.heads(self);
            MaskCache::default().analyse(&scores, heads, masked_row).is_none()
        })
    }
}

/// Rewrites `where(isnan(p), 0, p)` as a softmax that gives zeros. The guard mends a fully masked
/// row's output, but its gradient would still be NaN.
fn guarded_softmax(value: Value) -> Option<Value> {
    let (Op::Select, &[is_number, p, zero]) = (value.op(), &value.inputs()[..]) else {
        return None;
    };
    let guards = is_number.as_binary(Binary::Equal)? == (p, p) && zero.is(0.0);
    (guards && matches!(p.op(), Op::Softmax(_)))
        .then(|| p.input(0).then(Op::Softmax(MaskedRow::Zeros)))
}

fn attention<'g>(value: Value<'g>, masks: &mut MaskCache) -> Option<Value<'g>> {
    let (Op::MatMul, &[weights, v]) = (value.op(), &value.inputs()[..]) else { return None };
    let (dropout, seed, softmax) = match unstacked(weights) {
        dropped if let Op::Dropout(dropout) = dropped.op() => {
            (Some(dropout), dropped.inputs().split_off(1), unstacked(dropped.input(0)))
        }
        softmax => (None, Vec::new(), softmax),
    };
    let (logits, sinks, masked_row) = match softmax.op() {
        Op::Softmax(masked_row) => (softmax.input(0), None, masked_row),
        // A query that sees no key gives all its weight to the sink.
        _ => {
            beside_sinks(softmax).map(|(logits, sinks)| (logits, Some(sinks), MaskedRow::Zeros))?
        }
    };
    let scores = ScoreFormula::of(logits)?;
    let [(q, q_scale), (k_t, k_scale)] = [0, 1].map(|side| unscaled(scores.product.input(side)));

    let (queries, keys) = (softmax.size(softmax.rank() - 2), softmax.size(softmax.rank() - 1));
    let heads = scores.heads(softmax);
    let mask = masks.analyse(&scores, heads, masked_row)?;
    let stacked = |x| stacked(x, heads);
    let (k, k_scale_before) = unscaled(stacked(unstacked(k_t).transpose()));
    let (k, v) = ungrouped(k)
        .zip(ungrouped(stacked(v)))
        .filter(|(k, v)| k.size(1) == v.size(1))
        .unwrap_or((k, stacked(v)));

    let q = mask.overwritten.map_or(stacked(q), |rows| rows.select(0.0, stacked(q)));
    let mut inputs: Vec<_> = [q, k, v].iter().map(|x| x.permute(&[0, 2, 1, 3])).collect();
    let bias = mask.bias.map_or(Bias::None, |bias| {
        let learned = bias.reads_weight();
        let (heads, queries) =
            if learned { (heads, queries) } else { (bias.size(1), bias.size(2)) };
        inputs.push(bias.expand(&[bias.size(0), heads, queries, keys]));
        if learned { Bias::Learned } else { Bias::Fixed }
    });
    if let Some(sinks) = sinks {
        inputs.push(Some(sinks).filter(|x| x.size(1) == heads)?);
    }
    if let &[key, first_element] = &seed[..] {
        inputs.extend([key, first_element / (heads * queries * keys) as i64]);
    }
    let scale = scores.scale * q_scale * k_scale * k_scale_before;
    let settings = Attention {
        causal: mask.causal,
        cap: scores.cap.map(Scalar::Float),
        bias,
        has_sinks: sinks.is_some(),
        dropout,
        ..Attention::plain(scale)
    };
    let out = value.graph().apply(Op::Attention(settings), &inputs).then(Op::Part(0));
    Some(out.permute(&[0, 2, 1, 3]).reshape(&value.shape()))
}

/// The scores and each head's sink, if `weights` are a softmax over both with the sink's column dropped.
fn beside_sinks(weights: Value) -> Option<(Value, Value)> {
    let (Move::Slice { axis: 3, start: 0, step: 1, size }, softmax) = weights.as_move()? else {
        return None;
    };
    let (Op::Softmax(_), 4) = (softmax.op(), softmax.rank()) else { return None };
    // Subtracting what is the same for all keys, such as their maximum, changes no softmax.
    let shifted = softmax.input(0).as_binary(Binary::Sub);
    let shifted = shifted.filter(|(_, shift)| shift.unexpanded().size(3) == 1);
    let joined = shifted.map_or(softmax.input(0), |(x, _)| x);
    let (Op::Concat(3), &[scores, sinks]) = (joined.op(), &joined.inputs()[..]) else {
        return None;
    };
    let (heads, by_head) = (joined.size(1), sinks.unexpanded());
    let fits = scores.size(3) == size && sinks.size(3) == 1 && by_head.shape() == [1, heads, 1, 1];
    fits.then(|| (scores, by_head.reshape(&[1, heads])))
}

/// `product · scale`, under any cap, plus `Σ terms`.
struct ScoreFormula<'g> {
    product: Value<'g>,
    scale: f64,
    cap: Option<f64>,
    terms: Vec<Value<'g>>,
    /// Whether a term stands for `masked_fill`, which also stops the gradient.
    filled: bool,
}

impl<'g> ScoreFormula<'g> {
    fn of(value: Value<'g>) -> Option<Self> {
        let (value, scale) = unscaled(unstacked(value));
        let plus =
            |scores: Self, term| Self { terms: [scores.terms, vec![term]].concat(), ..scores };
        let scores = match (value.op(), &value.inputs()[..]) {
            (Op::MatMul, _) if value.rank() > 2 => {
                Self { product: value, scale: 1.0, cap: None, terms: vec![], filled: false }
            }
            (Op::Unary(Unary::Tanh), &[x]) => {
                let bare = Self::of(x).filter(|x| x.terms.is_empty() && x.cap.is_none())?;
                Self { cap: Some(1.0), ..bare }
            }
            (Op::Binary(Binary::Add), &[a, b]) => {
                Self::of(a).map(|a| plus(a, b)).or_else(|| Self::of(b).map(|b| plus(b, a)))?
            }
            (Op::Select, &[seen, x, low]) if hides(low) => {
                Self { filled: true, ..plus(Self::of(x)?, seen.select(0.0, low)) }
            }
            (Op::Select, &[unseen, low, x]) if hides(low) => {
                Self { filled: true, ..plus(Self::of(x)?, unseen.select(low, 0.0)) }
            }
            _ if unstacked(value) != value => Self::of(value)?,
            _ => return None,
        };
        let terms = scores.terms.into_iter().map(|term| term * scale).collect();
        let cap = scores.cap.map(|cap| cap * scale);
        Some(Self { scale: scores.scale * scale, cap, terms, ..scores })
    }

    /// The number of heads. Models that merge rows and heads into one axis still show them apart
    /// somewhere.
    fn heads(&self, softmax: Value<'g>) -> usize {
        let sequences: usize = softmax.shape().iter().rev().skip(2).product();
        let heads_of = |x: &Value| match x.shape()[..] {
            [ref rows @ .., heads, _, _] if !rows.is_empty() => {
                (rows.iter().product::<usize>() * heads == sequences).then_some(heads)
            }
            _ => None,
        };
        let q = unscaled(self.product.input(0)).0;
        [softmax, q.unreshaped()].iter().chain(&self.terms).find_map(heads_of).unwrap_or(1)
    }
}

/// A stack of matrices as `[batch, heads, rows, columns]`.
fn stacked(x: Value, heads: usize) -> Value {
    let [rows, columns] = [2, 1].map(|back| x.size(x.rank() - back));
    x.reshape(&[x.elements() / (heads * rows * columns), heads, rows, columns])
}

fn hides(value: Value) -> bool {
    value.as_scalar().is_some_and(|x| x.as_f64() <= HIDDEN)
}

/// Looks through a reshape that only regroups the leading axes of a stack of matrices.
fn unstacked(value: Value) -> Value {
    let matrix = |x: Value| x.shape().last_chunk::<2>().copied();
    Some(value.unreshaped())
        .filter(|x| x.rank() > 2 && matrix(*x) == matrix(value))
        .unwrap_or(value)
}

/// `value` as something times a constant.
fn unscaled(value: Value) -> (Value, f64) {
    let number = |x: Value| x.as_scalar().map(|x| x.as_f64()).filter(|x| *x > 0.0);
    let factor = match (value.op(), &value.inputs()[..]) {
        (Op::Binary(Binary::Mul), &[a, b]) => {
            number(b).map(|n| (a, n)).or(number(a).map(|n| (b, n)))
        }
        (Op::Binary(Binary::Div), &[a, b]) => number(b).map(|n| (a, 1.0 / n)),
        _ => None,
    };
    factor.map_or((value, 1.0), |(x, factor)| {
        let (x, more) = unscaled(x);
        (x, factor * more)
    })
}

/// `[batch, heads, keys, size]` without the repeats that give each query head its own copy.
fn ungrouped(x: Value) -> Option<Value> {
    let (Move::Expand(shape), source) = x.unreshaped().as_move()? else { return None };
    let kv_heads = match (&shape[..], &source.shape()[..]) {
        (&[_, kv_heads, _, ..], &[_, same, 1, _, _]) if same == kv_heads => kv_heads,
        (_, &[_, 1, _, _]) => 1,
        _ => return None,
    };
    let distinct = [x.size(0), kv_heads, x.size(2), x.size(3)];
    let fits = shape[0] == x.size(0) && shape[shape.len() - 2..] == distinct[2..];
    (fits && source.elements() == distinct.iter().product::<usize>())
        .then(|| source.reshape(&distinct))
}

struct AttentionMask<'g> {
    causal: bool,
    /// What is left of the mask as a bias, at its smallest shape.
    bias: Option<Value<'g>>,
    /// The sequences whose scores are all replaced. Zeroing their queries stops the gradient too.
    overwritten: Option<Value<'g>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Hides {
    Nothing,
    TheFuture,
    Other,
}

/// Remembers what each constant mask hides, since every layer has the same one.
#[derive(Default)]
struct MaskCache {
    hides: FxHashMap<Id, Hides>,
    hides_all_keys: FxHashMap<Id, bool>,
}

impl MaskCache {
    /// Takes apart the terms that are added to the scores. `None` if `Op::Attention` could differ
    /// from the softmax for a query that sees no key.
    fn analyse<'g>(
        &mut self,
        scores: &ScoreFormula<'g>,
        heads: usize,
        row: MaskedRow,
    ) -> Option<AttentionMask<'g>> {
        let mut future = None;
        let mut rest = Vec::new();
        for term in scores.terms.iter().flat_map(|&term| summands(stacked(term, heads))) {
            match self.classify(term) {
                Hides::Nothing => {}
                Hides::TheFuture => future = future.filter(|x| is_finite_mask(*x)).or(Some(term)),
                Hides::Other => rest.push(term),
            }
        }
        let causal = future.is_some();
        let mut overwritten = None;
        let others: Vec<_> =
            rest.iter().copied().filter(|x| !hiding_numbers(*x).is_empty()).collect();
        let hiding = || others.iter().copied().chain(future);
        if row == MaskedRow::Nan && hiding().any(is_finite_mask) {
            match others[..] {
                [] => {}
                // Padding alone hides all of a query's keys only in an empty sequence.
                [padding] if !causal && padding.unexpanded().size(2) == 1 => {
                    if scores.filled && rest.iter().any(|x| x.reads_weight()) {
                        return None;
                    }
                    overwritten = scores.filled.then(|| fully_masked_queries(padding));
                }
                _ if self.may_hide_all_keys(hiding().reduce(|a, b| a + b)?) => return None,
                _ => {}
            }
        }
        let needs_infinity = causal || row == MaskedRow::Zeros;
        let with_infinity = |x: Value<'g>| match needs_infinity && !x.reads_weight() {
            true => x.less_or_equal(HIDDEN).select(f64::NEG_INFINITY, x),
            false => x,
        };
        let bias = rest.into_iter().map(with_infinity).reduce(|a, b| a + b).map(Value::unexpanded);
        Some(AttentionMask { causal, bias, overwritten })
    }

    /// Whether `mask` may hide every key from some query.
    fn may_hide_all_keys(&mut self, mask: Value) -> bool {
        *self.hides_all_keys.entry(mask.id()).or_insert_with(|| {
            fully_masked_queries(mask)
                .to_constant()
                .is_none_or(|masked| masked.iter().any(|x| x.as_bool()))
        })
    }

    fn classify(&mut self, term: Value) -> Hides {
        *self.hides.entry(term.id()).or_insert_with(|| {
            let Some(values) = term.unexpanded().to_constant() else { return Hides::Other };
            if values.iter().all(|x| x.as_f64() == 0.0) {
                return Hides::Nothing;
            }
            let size = term.size(3);
            let is_causal = |(index, x): (usize, &Scalar)| match x.as_f64() {
                x if index % size > index / size % size => x <= HIDDEN,
                x => x == 0.0,
            };
            let square = values.shape()[2..] == [size, size];
            if square && values.iter().enumerate().all(is_causal) {
                Hides::TheFuture
            } else {
                Hides::Other
            }
        })
    }
}

fn fully_masked_queries(mask: Value) -> Value {
    mask.unexpanded().reduce(Reduction::Max, &[3]).less_or_equal(HIDDEN)
}

fn is_finite_mask(term: Value) -> bool {
    hiding_numbers(term).into_iter().any(f64::is_finite)
}

/// The numbers with which `term` may hide a key. A bias that the data supplies could hold any.
fn hiding_numbers(term: Value) -> Vec<f64> {
    if matches!(term.unmoved().op(), Op::Input(_)) {
        return vec![HIDDEN];
    }
    let is_opaque = |x: Value| !x.dtype().is_float() || x.op() == Op::MatMul;
    let sources = Value::ancestors_until([term], is_opaque).into_iter();
    let literals = sources.filter(|x| matches!(x.op(), Op::Scalar(_) | Op::Constant(_)));
    let numbers = literals.filter_map(Value::to_constant).flatten();
    // The sign may come later, as in `(mask − 1) · 1e38`.
    numbers.map(|x| -x.as_f64().abs()).filter(|&x| x <= HIDDEN).collect()
}

/// Terms whose sum hides the same keys as `term`, each as simple as can be.
fn summands(term: Value) -> Vec<Value> {
    let (core, moves) = peeled(term);
    let parts = match (core.op(), &core.inputs()[..]) {
        (Op::Binary(Binary::Add), &[a, b]) => vec![a, b],
        (Op::Select, &[seen, zero, low]) if zero.is(0.0) && hides(low) => {
            operands(seen, Binary::And).into_iter().map(|seen| seen.select(zero, low)).collect()
        }
        (Op::Select, &[unseen, low, zero]) if zero.is(0.0) && hides(low) => {
            operands(unseen, Binary::Or).into_iter().map(|x| x.select(low, zero)).collect()
        }
        _ => Vec::new(),
    };
    if parts.len() < 2 {
        return vec![term];
    }
    parts.into_iter().flat_map(|part| summands(moved(part, &moves))).collect()
}

/// The booleans that `op` joins into `value`, each with the shape of `value`.
fn operands(value: Value, op: Binary) -> Vec<Value> {
    let (core, moves) = peeled(value);
    match core.as_binary(op).filter(|_| core.dtype() == DType::Bool) {
        Some((a, b)) => [a, b].into_iter().flat_map(|x| operands(moved(x, &moves), op)).collect(),
        None => vec![value],
    }
}

/// The value under any moves, and those moves in the order in which they apply.
fn peeled(value: Value) -> (Value, Vec<Move>) {
    value.as_move().map_or((value, Vec::new()), |(movement, input)| {
        let (core, moves) = peeled(input);
        (core, [moves, vec![movement]].concat())
    })
}

fn moved<'g>(value: Value<'g>, moves: &[Move]) -> Value<'g> {
    moves.iter().fold(value, |x, movement| x.then(Op::Move(movement.clone())))
}
