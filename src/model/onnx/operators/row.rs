//! A row of the table of operators.

use crate::graph::Value;
use crate::model::onnx::error::Result;
use crate::model::onnx::node::Node;
use crate::model::onnx::proto::GraphProto;

pub struct Operator {
    pub name: &'static str,
    /// The first opset in which the operator has a meaning that the formula covers.
    pub since: i64,
    pub formula: Formula,
    /// What the formula leaves out of the standard, for the reference page.
    pub limits: &'static str,
}

#[derive(Clone, Copy)]
pub enum Formula {
    One(One),
    /// Has several outputs.
    Many(Many),
    /// Has one output, which is a sequence.
    Sequence(Many),
    /// Chooses the subgraph that gives its outputs.
    Branch(for<'g> fn(&Node<'g>) -> Result<&'g GraphProto>),
}

pub type One = for<'g> fn(&Node<'g>) -> Result<Value<'g>>;
pub type Many = for<'g> fn(&Node<'g>) -> Result<Vec<Value<'g>>>;

pub const fn one(name: &'static str, since: i64, formula: One) -> Operator {
    Operator::new(name, since, Formula::One(formula))
}

pub const fn many(name: &'static str, since: i64, formula: Many) -> Operator {
    Operator::new(name, since, Formula::Many(formula))
}

impl Operator {
    pub const fn new(name: &'static str, since: i64, formula: Formula) -> Self {
        Self { name, since, formula, limits: "" }
    }

    /// Notes what the formula leaves out of the standard.
    pub const fn only(self, limits: &'static str) -> Self {
        Self { limits, ..self }
    }
}
