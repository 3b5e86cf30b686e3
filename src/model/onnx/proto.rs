//! The parts of `onnx.proto` that troupe reads. `Bytes` fields point into the mapped file.

use bytes::Bytes;
use prost::Message;
use rustc_hash::FxHashMap;

#[derive(Clone, PartialEq, Message)]
pub struct ModelProto {
    #[prost(message, optional, tag = "7")]
    pub graph: Option<GraphProto>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<OperatorSetProto>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<FunctionProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OperatorSetProto {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct GraphProto {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<NodeProto>,
    #[prost(message, repeated, tag = "5")]
    pub initializer: Vec<TensorProto>,
    #[prost(message, repeated, tag = "11")]
    pub input: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = "12")]
    pub output: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = "13")]
    pub value_info: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = "16")]
    pub metadata_props: Vec<Entry>,
}

#[derive(Clone, PartialEq, Message)]
pub struct FunctionProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub output: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    pub node: Vec<NodeProto>,
    #[prost(message, repeated, tag = "9")]
    pub opset_import: Vec<OperatorSetProto>,
    #[prost(string, tag = "10")]
    pub domain: String,
    /// The default values of attributes.
    #[prost(message, repeated, tag = "11")]
    pub attribute_proto: Vec<AttributeProto>,
    #[prost(string, tag = "13")]
    pub overload: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeProto {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<AttributeProto>,
    #[prost(string, tag = "7")]
    pub domain: String,
    #[prost(string, tag = "8")]
    pub overload: String,
    #[prost(message, repeated, tag = "9")]
    pub metadata_props: Vec<Entry>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AttributeProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub f: f32,
    #[prost(int64, tag = "3")]
    pub i: i64,
    #[prost(bytes = "bytes", tag = "4")]
    pub s: Bytes,
    #[prost(message, optional, boxed, tag = "5")]
    pub t: Option<Box<TensorProto>>,
    #[prost(message, optional, boxed, tag = "6")]
    pub g: Option<Box<GraphProto>>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "9")]
    pub strings: Vec<Bytes>,
    /// An [`AttributeKind`].
    #[prost(int32, tag = "20")]
    pub kind: i32,
    /// Within a function: the caller's attribute that gives this one its value.
    #[prost(string, tag = "21")]
    pub ref_attr_name: String,
}

#[derive(Clone, Copy, Debug)]
pub enum AttributeKind {
    Float = 1,
    Int = 2,
    String = 3,
    Tensor = 4,
    Graph = 5,
    Floats = 6,
    Ints = 7,
    Strings = 8,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorProto {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(float, repeated, tag = "4")]
    pub float_data: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub int32_data: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub int64_data: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw_data: Bytes,
    #[prost(double, repeated, tag = "10")]
    pub double_data: Vec<f64>,
    #[prost(uint64, repeated, tag = "11")]
    pub uint64_data: Vec<u64>,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Entry>,
    /// `data_location`, whose only other value is "in this file".
    #[prost(bool, tag = "14")]
    pub is_external: bool,
    #[prost(message, repeated, tag = "16")]
    pub metadata_props: Vec<Entry>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ValueInfoProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub of_type: Option<TypeProto>,
    #[prost(message, repeated, tag = "4")]
    pub metadata_props: Vec<Entry>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TypeProto {
    #[prost(message, optional, tag = "1")]
    pub tensor_type: Option<TensorTypeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorTypeProto {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<ShapeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ShapeProto {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<DimensionProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct DimensionProto {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(string, tag = "2")]
    pub dim_param: String,
}

/// `StringStringEntryProto`.
#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

impl Entry {
    pub fn new(key: &'static str, value: impl ToString) -> Self {
        Self { key: key.into(), value: value.to_string().into() }
    }
}

/// The text under `key`.
pub fn lookup<'a>(entries: &'a [Entry], key: &str) -> Option<&'a str> {
    str::from_utf8(&entries.iter().find(|entry| entry.key == key)?.value).ok()
}

/// The items of a Python list of strings, such as `['a', 'b']`.
pub fn python_strings(list: &str) -> impl DoubleEndedIterator<Item = &str> {
    list.trim_matches(['[', ']']).split(',').map(|item| item.trim_matches([' ', '\'', '"']))
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

pub fn standard_opset(imports: &[OperatorSetProto]) -> Option<i64> {
    imports.iter().find(|set| is_standard(&set.domain)).map(|set| set.version)
}

impl GraphProto {
    pub fn initializers(&self) -> FxHashMap<&str, &TensorProto> {
        self.initializer.iter().map(|tensor| (&*tensor.name, tensor)).collect()
    }

    /// Visits the initializers and the tensors in attributes, at every depth.
    pub fn visit_tensors<E>(&mut self, visit: &mut TensorVisitor<E>) -> Result<(), E> {
        self.initializer.iter_mut().try_for_each(&mut *visit)?;
        self.node.iter_mut().try_for_each(|node| node.visit_tensors(visit))
    }
}

type TensorVisitor<'a, E> = dyn FnMut(&mut TensorProto) -> Result<(), E> + 'a;

impl NodeProto {
    /// The name of the node's operator, unless that belongs to another domain than ONNX's own.
    pub fn standard_operator(&self) -> Option<&str> {
        is_standard(&self.domain).then_some(&self.op_type)
    }

    pub fn is(&self, operator: &str) -> bool {
        self.standard_operator() == Some(operator)
    }

    /// What to call the node in a message: a name is optional, but an output is not.
    pub fn label(&self) -> &str {
        let mut names = [&self.name].into_iter().chain(&self.output);
        names.find(|name| !name.is_empty()).unwrap_or(&self.op_type)
    }

    /// The node's inputs, then every name that its subgraphs read.
    pub fn reads(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.input.iter().map(String::as_str).collect();
        for graph in self.attribute.iter().filter_map(|attribute| attribute.g.as_ref()) {
            names.extend(graph.node.iter().flat_map(Self::reads));
            names.extend(graph.output.iter().map(|output| &*output.name));
        }
        names
    }

    pub fn visit_tensors<E>(&mut self, visit: &mut TensorVisitor<E>) -> Result<(), E> {
        for attribute in &mut self.attribute {
            attribute.t.iter_mut().try_for_each(|tensor| visit(tensor))?;
            attribute.g.iter_mut().try_for_each(|graph| graph.visit_tensors(visit))?;
        }
        Ok(())
    }
}

impl ValueInfoProto {
    pub fn tensor_type(&self) -> Option<&TensorTypeProto> {
        self.of_type.as_ref()?.tensor_type.as_ref()
    }
}
