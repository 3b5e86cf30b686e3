//! Writes ONNX files from a terse notation, with an encoder that shares nothing with troupe's.
//!
//! A tensor is written as in Python: `[[1., 2.]]`, `[3]`, `true`. A node is `y, z = Op a b key=1`,
//! where `_` is an input left out, and `{a,b}` a list of strings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ndarray::ArrayD;
use tempfile::TempDir;
use troupe::graph::{Array, Graph, Mode, evaluate};
use troupe::model::onnx::{OnnxError, OnnxModel};
use troupe::tensor::{DType, Scalar, Stored, Tensor};

#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    fn varint(mut self, mut x: u64) -> Self {
        while x >= 0x80 {
            self.0.push(x as u8 | 0x80);
            x >>= 7;
        }
        self.0.push(x as u8);
        self
    }

    pub fn int(self, tag: u64, x: i64) -> Self {
        self.varint(tag << 3).varint(x as u64)
    }

    pub fn float(self, tag: u64, x: f32) -> Self {
        self.varint(tag << 3 | 5).then(x.to_le_bytes())
    }

    pub fn field(self, tag: u64, body: impl AsRef<[u8]>) -> Self {
        self.varint(tag << 3 | 2).varint(body.as_ref().len() as u64).then(body)
    }

    pub fn entry(self, tag: u64, key: &str, value: &str) -> Self {
        self.field(tag, message().field(1, key).field(2, value))
    }

    pub fn then(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend(bytes.as_ref());
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn message() -> Message {
    Message::default()
}

pub fn array(text: &str) -> Array {
    let number = |word: &str| match (word.parse(), word.parse()) {
        (Ok(x), _) => Scalar::Int(x),
        (_, Ok(x)) => Scalar::Bool(x),
        _ => Scalar::Float(word.parse().unwrap()),
    };
    let words = text.split(['[', ']', ',', ' ']).filter(|word| !word.is_empty());
    let values: Vec<_> = words.map(number).collect();
    // How many lists open at each depth; the ratios of those counts are the sizes.
    let (mut counts, mut depth) = (Vec::new(), 0);
    for c in text.chars() {
        if c == '[' {
            counts.resize(counts.len().max(depth + 1), 0);
            counts[depth] += 1;
        }
        depth = depth + usize::from(c == '[') - usize::from(c == ']');
    }
    counts.push(values.len());
    let shape: Vec<_> = counts.windows(2).map(|pair| pair[1] / pair[0]).collect();
    ArrayD::from_shape_vec(shape, values).unwrap()
}

fn dtype(array: &Array) -> DType {
    array.first().map_or(DType::I64, |x| x.dtype())
}

fn data_type(dtype: DType) -> i64 {
    match dtype {
        DType::I64 => 7,
        DType::Bool => 9,
        _ => 1,
    }
}

pub fn stored(text: &str) -> Stored {
    let array = array(text);
    Stored::encode(&Tensor::from_scalars(&array, dtype(&array)))
}

/// A tensor's message, but for its values.
pub fn header(name: &str, data_type: i64, shape: &[usize]) -> Message {
    let dims = shape.iter().fold(message(), |dims, &size| dims.int(1, size as i64));
    dims.int(2, data_type).field(8, name)
}

pub fn tensor(name: &str, text: &str) -> Message {
    let stored = stored(text);
    header(name, data_type(stored.encoding().dtype()), stored.shape()).field(9, stored.bytes())
}

pub fn node(text: &str) -> Message {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let operator = words.next().unwrap();
    let (attributes, inputs): (Vec<_>, Vec<_>) = words.partition(|word| word.contains('='));
    let node =
        inputs.iter().fold(message(), |node, name| node.field(1, name.trim_start_matches('_')));
    let node = outputs.split(", ").fold(node, |node, name| node.field(2, name));
    let node = match operator.rsplit_once('.') {
        Some((domain, operator)) => node.field(4, operator).field(7, domain),
        None => node.field(4, operator),
    };
    attributes.iter().fold(node, |node, text| node.field(5, attribute(text)))
}

fn attribute(text: &str) -> Message {
    let (name, value) = text.split_once('=').unwrap();
    let named = message().field(1, name);
    if name == "value" {
        named.field(5, tensor("", value)).int(20, 4)
    } else if let Some(outer) = value.strip_prefix('@') {
        named.field(21, outer)
    } else if let Some(words) = value.strip_prefix('{').and_then(|x| x.strip_suffix('}')) {
        words.split(',').fold(named, |list, word| list.field(9, word)).int(20, 8)
    } else if value.starts_with('[') && value.contains('.') {
        array(value).iter().fold(named, |list, x| list.float(7, x.as_f64() as f32)).int(20, 6)
    } else if value.starts_with('[') {
        array(value).iter().fold(named, |list, x| list.int(8, x.as_i64())).int(20, 7)
    } else if let Ok(x) = value.parse() {
        named.int(3, x).int(20, 2)
    } else if let Ok(x) = value.parse() {
        named.float(2, x).int(20, 1)
    } else {
        named.field(4, value).int(20, 3)
    }
}

/// A model under construction, with the values to feed it. Its first output is `y`.
#[derive(Clone)]
pub struct File {
    pub graph: Message,
    /// The model's fields other than its graph.
    pub rest: Message,
    pub feed: BTreeMap<String, Array>,
}

impl File {
    pub fn new(opset: i64) -> Self {
        let rest = message().field(8, message().int(2, opset));
        Self { graph: message(), rest, feed: BTreeMap::new() }.output("y")
    }

    /// The start of a legacy export that stored `onnx::MatMul_1` and `onnx::MatMul_2` as one `matrix`.
    pub fn with_merged_matrices(matrix: &str) -> Self {
        let file = Self::new(17).input("x", "[[1., 1.]]").initializer("onnx::MatMul_1", matrix);
        file.named("Identity_0", "onnx::MatMul_2 = Identity onnx::MatMul_1")
    }

    /// Adds a field to the graph.
    pub fn with(self, tag: u64, body: Message) -> Self {
        Self { graph: self.graph.field(tag, body), ..self }
    }

    pub fn input(mut self, name: &str, text: &str) -> Self {
        let values = array(text);
        let of_type = message().field(1, message().int(1, data_type(dtype(&values))));
        self.feed.insert(name.into(), values);
        self.with(11, message().field(1, name).field(2, of_type))
    }

    pub fn output(self, name: &str) -> Self {
        self.with(12, message().field(1, name))
    }

    pub fn initializer(self, name: &str, text: &str) -> Self {
        self.with(5, tensor(name, text))
    }

    pub fn node(self, text: &str) -> Self {
        self.with(1, node(text))
    }

    pub fn named(self, name: &str, text: &str) -> Self {
        self.with(1, node(text).field(3, name))
    }

    pub fn bytes(&self) -> Vec<u8> {
        message().int(1, 10).field(7, &self.graph).then(&self.rest).0
    }

    pub fn save(&self, folder: &Path) -> PathBuf {
        let path = folder.join("model.onnx");
        std::fs::write(&path, self.bytes()).unwrap();
        path
    }

    /// The folder lasts as long as it is held.
    pub fn open(&self) -> (OnnxModel, TempDir) {
        let folder = TempDir::new().unwrap();
        (OnnxModel::open(&self.save(folder.path())).unwrap(), folder)
    }

    pub fn import(&self, mode: Mode) -> Result<Graph, OnnxError> {
        let folder = TempDir::new().unwrap();
        import(&OnnxModel::open(&self.save(folder.path()))?, &self.feed, "y", mode)
    }

    pub fn run(&self) -> Array {
        run(&self.open().0, &self.feed, "y").unwrap()
    }

    pub fn error(&self) -> String {
        self.import(Mode::Training).err().expect("the file must be refused").to_string()
    }
}

pub type Feed = BTreeMap<String, Array>;

pub fn import(
    model: &OnnxModel,
    feed: &Feed,
    output: &str,
    mode: Mode,
) -> Result<Graph, OnnxError> {
    let shapes = feed.iter().map(|(name, x)| (name.clone(), x.shape().into())).collect();
    model.graph(&shapes, output, mode)
}

pub fn run(model: &OnnxModel, feed: &Feed, output: &str) -> Result<Array, OnnxError> {
    let graph = import(model, feed, output, Mode::Evaluation)?;
    let weights = model.weights().iter().map(|(name, x)| (name.clone(), x.decode().to_scalars()));
    Ok(evaluate(&graph, &weights.chain(feed.clone()).collect()).remove(output).unwrap())
}

/// Equal in shape and type; floats within `absolute + relative · |expected|`.
pub fn agree(got: &Array, expected: &Array, relative: f64, absolute: f64) -> bool {
    let close = |pair| match pair {
        (&Scalar::Float(a), &Scalar::Float(b)) if b.is_finite() => {
            (a - b).abs() <= absolute + relative * b.abs()
        }
        (&Scalar::Float(a), &Scalar::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
        (a, b) => a == b,
    };
    got.shape() == expected.shape() && got.iter().zip(expected).all(close)
}

#[track_caller]
pub fn assert_says(error: impl ToString, words: &str) {
    let error = error.to_string();
    assert!(error.contains(words), "{error:?} should say {words:?}");
}
