//! Along which axes each operation can be divided, so that a rank needs only its own pieces.

use rustc_hash::FxHashSet;

use crate::graph::{Attention, Bias, Graph, Move, Op, Reduction, Value};
use crate::tensor::Division;

/// One way to divide a node.
#[derive(Clone, PartialEq)]
pub struct Rule {
    /// For each of its [`operands`]. `None` is whole.
    pub operands: Vec<Option<Division>>,
    /// `None` if the node reduces the divided axis, so that an all-reduce must finish it.
    pub result: Option<Division>,
}

/// One of the values that a node reads or gives.
#[derive(Clone, Copy, PartialEq)]
pub enum Terminal {
    Operand(usize),
    Result,
}

/// The axes of a node's operands and of its result that one index runs along, as in an einsum.
type SharedAxis = (Vec<Option<usize>>, Option<usize>);

pub struct Rules<'g> {
    /// The values that a gradient may reach.
    differentiated: FxHashSet<Value<'g>>,
}

impl<'g> Rules<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        let stops = |x: Value| x.op() == Op::Detach || !x.dtype().is_float();
        let reached = Value::ancestors_until(graph.outputs().into_values(), stops);
        Self { differentiated: reached.into_iter().filter(|&x| !stops(x)).collect() }
    }

    /// The rule for `node` under which one of its terminals has this `division`, if there is one.
    pub fn of(&self, node: Value<'g>, terminal: Terminal, division: Division) -> Option<Rule> {
        let rule = match node.op() {
            Op::Move(Move::Reshape(shape)) => {
                let input = node.input(0).shape();
                let (from, to) = match terminal {
                    Terminal::Result => (division.reshaped(&shape, &input)?, division),
                    Terminal::Operand(_) => (division, division.reshaped(&input, &shape)?),
                };
                Rule { operands: vec![Some(from)], result: Some(to) }
            }
            Op::Part(_) => for_attention(node, attention_of(node)?, division)?,
            _ => {
                let along = |axis: Option<usize>| Some(Division { axis: axis?, ..division });
                let rule = |(operands, result): SharedAxis| Rule {
                    operands: operands.into_iter().map(along).collect(),
                    result: along(result),
                };
                let mut rules = self.shared_axes(node, division).into_iter().map(rule);
                rules.find(|rule| rule.at(terminal) == Some(division))?
            }
        };
        let fits = rule.divided(node).iter().all(|(x, division)| division.fits(&x.shape()));
        (fits && rule.at(terminal) == Some(division)).then_some(rule)
    }

    /// Those that can be dealt out in the rounds of `division`.
    fn shared_axes(&self, node: Value<'g>, division: Division) -> Vec<SharedAxis> {
        let (inputs, axes) = (node.inputs(), 0..node.rank());
        let in_all = |axis| (vec![Some(axis); inputs.len()], Some(axis));
        match node.op() {
            op if op.is_elementwise() => axes.map(in_all).collect(),
            Op::Detach | Op::Concat(_) => axes.map(in_all).collect(),
            Op::Softmax(_) | Op::CumulativeSum => axes.rev().skip(1).map(in_all).collect(),
            Op::Move(Move::Permute(order)) => {
                axes.map(|axis| (vec![Some(order[axis])], Some(axis))).collect()
            }
            Op::Move(Move::Expand(shape)) => {
                let kept = |axis| (inputs[0].size(axis) == shape[axis]).then_some(axis);
                axes.map(|axis| (vec![kept(axis)], Some(axis))).collect()
            }
            Op::Move(Move::Slice { axis: cut, start, step, .. }) => {
                let keeps_rounds = step == 1 && start.is_multiple_of(division.round());
                axes.filter(|&axis| axis != cut || keeps_rounds).map(in_all).collect()
            }
            Op::Reduce(reduction, reduced) => {
                // Tied maxima share a gradient, and no rank knows of another's ties.
                let reduces = reduction == Reduction::Sum || !self.differentiated.contains(&node);
                let shared = |axis| match reduced.contains(&axis) {
                    true => reduces.then(|| (vec![Some(axis)], None)),
                    false => Some(in_all(axis)),
                };
                axes.filter_map(shared).collect()
            }
            Op::MatMul => {
                let [rows, columns] = [2, 1].map(|back| Some(node.rank() - back));
                let of_matrices = [
                    (vec![rows, None], rows),
                    (vec![None, columns], columns),
                    (vec![columns, rows], None),
                ];
                axes.rev().skip(2).map(in_all).chain(of_matrices).collect()
            }
            Op::Gather => {
                let indices = inputs[1].rank();
                let shared = |axis: usize| match axis.checked_sub(indices) {
                    Some(within_row) => (vec![Some(1 + within_row), None], Some(axis)),
                    None => (vec![None, Some(axis)], Some(axis)),
                };
                let by_rows = node.dtype().is_float() && inputs[0].size(0) == division.round();
                axes.map(shared).chain(by_rows.then(|| (vec![Some(0), None], None))).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Rule {
    /// The terminals of `node` that it divides.
    pub fn divided<'g>(&self, node: Value<'g>) -> Vec<(Value<'g>, Division)> {
        let all = operands(node).into_iter().zip(&self.operands).chain([(node, &self.result)]);
        all.filter_map(|(value, &division)| Some((value, division?))).collect()
    }

    fn at(&self, terminal: Terminal) -> Option<Division> {
        match terminal {
            Terminal::Operand(index) => self.operands[index],
            Terminal::Result => self.result,
        }
    }
}

/// The live values, with each attention's output standing for it.
pub fn nodes(graph: &Graph) -> Vec<Value<'_>> {
    graph.live().into_iter().filter(|x| !matches!(x.op(), Op::Attention(_))).collect()
}

/// The inputs of one of the [`nodes`].
pub fn operands(node: Value) -> Vec<Value> {
    attention_of(node).map_or(node, |_| node.input(0)).inputs()
}

/// The settings of the attention whose output `node` is.
pub fn attention_of(node: Value) -> Option<Attention> {
    let Op::Part(0) = node.op() else { return None };
    let Op::Attention(settings) = node.input(0).op() else { return None };
    Some(settings)
}

/// Each rank takes neighbouring heads or, where a model has merged its heads with its rows, some of
/// the sequences. An operand that has one head or sequence serves them all.
fn for_attention(node: Value, settings: Attention, division: Division) -> Option<Rule> {
    let divided = |x: Value, axis_of_heads: Option<usize>| {
        let axis = if division.axis == 0 { Some(0) } else { axis_of_heads };
        match axis.filter(|&axis| x.rank() > 0 && x.size(axis) > 1) {
            None => Some(None),
            Some(0) => Some(Some(division)),
            Some(axis) => Division::even(&x.shape(), axis, 1, division.ranks).map(Some),
        }
    };
    let operand = |(index, x)| match index {
        0..3 => divided(x, Some(2)),
        3 if settings.bias != Bias::None => divided(x, Some(1)),
        _ if settings.sinks_input() == Some(index) => divided(x, Some(1)),
        _ => divided(x, None),
    };
    let operands = operands(node).into_iter().enumerate().map(operand).collect::<Option<_>>()?;
    Some(Rule { operands, result: Some(divided(node, Some(2))??) })
}
