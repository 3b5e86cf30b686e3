//! Sequences and branches, both of which are resolved during import.

use super::row::{Formula, Many, Operator, one};
use super::shape::parts;
use crate::graph::Value;
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::Node;
use crate::model::onnx::proto::{AttributeKind, GraphProto};
use crate::tensor::Encoding;

pub const OPERATORS: &[Operator] = &[
    Operator::new("If", 1, Formula::Branch(branch)).only("a constant condition"),
    sequence("SequenceEmpty", empty),
    sequence("SequenceConstruct", |node| node.all(Node::input)),
    sequence("SequenceInsert", insert),
    sequence("SequenceErase", erase),
    sequence("SplitToSequence", split),
    one("SequenceAt", 11, at),
    one("SequenceLength", 11, length),
    one("ConcatFromSequence", 11, concat),
];

const fn sequence(name: &'static str, formula: Many) -> Operator {
    Operator::new(name, 11, Formula::Sequence(formula))
}

fn branch<'g>(node: &Node<'g>) -> Result<&'g GraphProto> {
    node.ignore(&["then_branch", "else_branch"]);
    let taken = if node.constant(0)?.as_bool() { "then_branch" } else { "else_branch" };
    let graph = node.attribute(taken, AttributeKind::Graph)?.and_then(|x| x.g.as_deref());
    graph.ok_or_else(|| fault!("the attribute `{taken}` is missing"))
}

fn empty<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    // A sequence takes the type of the first tensor put in it.
    node.ignore(&["dtype"]);
    Ok(Vec::new())
}

/// The place that an input names in a sequence of `length`, if that is below `end`.
fn place(node: &Node, index: usize, length: usize, end: usize) -> Result<usize> {
    let given = node.optional(index, Node::constant_int)?.unwrap_or(end as i64 - 1);
    let place = if given < 0 { given + length as i64 } else { given };
    require!((0..end as i64).contains(&place), "a sequence of {length} has no place {given}");
    Ok(place as usize)
}

fn insert<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    let mut tensors = node.sequence(0)?;
    tensors.insert(place(node, 2, tensors.len(), tensors.len() + 1)?, node.input(1)?);
    Ok(tensors)
}

fn erase<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    let mut tensors = node.sequence(0)?;
    tensors.remove(place(node, 1, tensors.len(), tensors.len())?);
    Ok(tensors)
}

fn at<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let tensors = node.sequence(0)?;
    Ok(tensors[place(node, 1, tensors.len(), tensors.len())?])
}

fn length<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    Ok(node.produce(node.graph.scalar(node.sequence(0)?.len() as i64), Encoding::I64))
}

/// `split` lists the parts' sizes, or is one size for all but a shorter last part.
fn split<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    let x = node.input(0)?;
    let axis = node.axis_or(0, x.rank())?;
    let keeps_axis = node.flag_or("keepdims", true)?;
    if node.optional(1, Node::integer)?.is_some_and(|sizes| sizes.rank() > 0) {
        return parts(x, axis, &node.constant_ints(1)?);
    }
    let each = node.optional(1, Node::constant_int)?.unwrap_or(1);
    let total = x.size(axis) as i64;
    require!(
        each > 0 && total / each <= checks::PARTS as i64,
        "parts of size {each} are too small"
    );
    let starts = (0..total).step_by(each as usize);
    let parts = parts(x, axis, &starts.map(|start| each.min(total - start)).collect::<Vec<_>>())?;
    Ok(if keeps_axis || node.has(1) {
        parts
    } else {
        parts.iter().map(|x| x.squeeze(axis)).collect()
    })
}

fn concat<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let mut tensors = node.sequence(0)?;
    let stacks = node.flag_or("new_axis", false)?;
    let rank = tensors.first().ok_or(fault!("the sequence is empty"))?.rank();
    require!(tensors.iter().all(|x| x.rank() == rank), "the tensors must have equally many axes");
    let axis = checks::axis(node.required_int("axis")?, rank + usize::from(stacks))?;
    if stacks {
        tensors.iter_mut().for_each(|x| *x = x.unsqueeze(axis));
    }
    checks::concat(&tensors, axis)
}
