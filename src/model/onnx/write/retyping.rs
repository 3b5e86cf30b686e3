//! Changes the type in which a file holds its weights. Its inputs and outputs keep theirs.
//!
//! A file of 16-bit floats is *widened* whole, since rounding a weight on its way to an operator
//! would lose what rounding it in the file does. Weights are *narrowed* only where they are stored,
//! and cast back, since few runtimes have every operator in 16 bits.

use std::collections::BTreeMap;

use crate::model::onnx::OnnxModel;
use crate::model::onnx::error::{Result, require};
use crate::model::onnx::proto::{
    AttributeKind, AttributeProto, NodeProto, TensorProto, TensorTypeProto, TypeProto,
    ValueInfoProto,
};
use crate::tensor::{Encoding, Stored};

/// Numbers of `TensorProto.DataType`.
const FLOAT: i32 = 1;
const FLOAT16: i32 = 10;
const BFLOAT16: i32 = 16;

/// The first opset whose Cast takes bf16.
const BFLOAT16_OPSET: i64 = 13;

/// The attributes that hold a `TensorProto.DataType`.
const TYPE_ATTRIBUTES: [&str; 3] = ["to", "dtype", "output_datatype"];

/// The changes of type to make in a file. The default changes nothing.
#[derive(Default)]
pub struct Retyping {
    is_widening: bool,
    /// How many nodes the file has, which makes new names unlike those of an earlier retyping.
    nodes: usize,
    /// The weights, inputs and outputs that a new Cast separates from the main graph's nodes.
    boundary: BTreeMap<String, Boundary>,
    /// The Casts that precede the file's own nodes.
    pub leading: Vec<NodeProto>,
    /// The Casts that follow the file's own nodes.
    pub trailing: Vec<NodeProto>,
}

struct Boundary {
    /// What the nodes call the value, on their side of the Cast.
    inner_name: String,
    data_type: i32,
}

impl Retyping {
    pub fn new(model: &OnnxModel, encoding: Encoding) -> Result<Self> {
        let main = &model.main;
        // A counter is a weight too, and keeps its type.
        let is_float = |values: &Stored| values.encoding().dtype().is_float();
        let weights =
            main.initializer.iter().filter(|x| model.weights.get(&x.name).is_some_and(is_float));
        let mut retyping = Self { nodes: main.node.len(), ..Self::default() };
        if encoding != Encoding::F32 {
            let narrow = if encoding == Encoding::F16 { FLOAT16 } else { BFLOAT16 };
            require!(
                narrow == FLOAT16 || model.opset >= BFLOAT16_OPSET,
                "`output.dtype` is bf16, which needs opset {BFLOAT16_OPSET} or later"
            );
            for weight in weights.filter(|weight| weight.data_type != narrow) {
                let inner = retyping.separate(&weight.name, narrow);
                retyping.leading.push(cast(&weight.name, &inner, weight.data_type));
            }
        } else if weights.into_iter().any(|weight| is_narrow(weight.data_type)) {
            retyping.is_widening = true;
            let stored = main.initializers();
            for (name, narrow) in narrow_values(&main.input).filter(|x| !stored.contains_key(x.0)) {
                let inner = retyping.separate(name, narrow);
                retyping.leading.push(cast(name, &inner, FLOAT));
            }
            for (name, narrow) in narrow_values(&main.output) {
                if !stored.contains_key(name) && !retyping.boundary.contains_key(name) {
                    let inner = retyping.separate(name, narrow);
                    retyping.trailing.push(cast(&inner, name, narrow));
                }
            }
        }
        Ok(retyping)
    }

    /// What the nodes of the main graph, and of the graphs within it, call a value.
    pub fn inner_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.boundary.get(name).map_or(name, |value| &value.inner_name)
    }

    /// The type of an initializer of the main graph, if it changes.
    pub fn of_initializer(&self, tensor: &TensorProto) -> Option<i32> {
        self.of_value(&tensor.name, tensor.data_type)
    }

    /// The type of any other tensor, if it changes.
    pub fn of_constant(&self, tensor: &TensorProto) -> Option<i32> {
        self.widened(tensor.data_type)
    }

    /// The value of an attribute, if it is a type that changes.
    pub fn of_attribute(&self, attribute: &AttributeProto) -> Option<i32> {
        let is_type = TYPE_ATTRIBUTES.contains(&&*attribute.name);
        self.widened(attribute.i.try_into().ok().filter(|_| is_type)?)
    }

    /// What to merge into a value's declaration, if its type changes.
    pub fn of_declaration(&self, info: &ValueInfoProto) -> Option<ValueInfoProto> {
        let elem_type = self.of_value(&info.name, info.tensor_type()?.elem_type)?;
        let tensor_type = Some(TensorTypeProto { elem_type, shape: None });
        Some(ValueInfoProto { of_type: Some(TypeProto { tensor_type }), ..Default::default() })
    }

    fn of_value(&self, name: &str, data_type: i32) -> Option<i32> {
        match self.boundary.get(name) {
            Some(value) => Some(value.data_type).filter(|&new| new != data_type),
            None => self.widened(data_type),
        }
    }

    fn widened(&self, data_type: i32) -> Option<i32> {
        (self.is_widening && is_narrow(data_type)).then_some(FLOAT)
    }

    /// Gives a value this type, and returns the name of its copy in the type that the nodes use.
    fn separate(&mut self, name: &str, data_type: i32) -> String {
        let inner_name = format!("{name}/cast_{}", self.nodes);
        self.boundary.insert(name.into(), Boundary { inner_name: inner_name.clone(), data_type });
        inner_name
    }
}

fn is_narrow(data_type: i32) -> bool {
    matches!(data_type, FLOAT16 | BFLOAT16)
}

/// The name and type of each value that is declared as 16-bit floats.
fn narrow_values(values: &[ValueInfoProto]) -> impl Iterator<Item = (&str, i32)> {
    let typed = values.iter().filter_map(|x| Some((&*x.name, x.tensor_type()?.elem_type)));
    typed.filter(|&(_, data_type)| is_narrow(data_type))
}

fn cast(input: &str, output: &str, data_type: i32) -> NodeProto {
    let to = AttributeProto {
        name: "to".into(),
        i: data_type.into(),
        kind: AttributeKind::Int as i32,
        ..Default::default()
    };
    NodeProto {
        op_type: "Cast".into(),
        input: vec![input.into()],
        output: vec![output.into()],
        attribute: vec![to],
        ..Default::default()
    }
}
