//! The kinds of model that no operator could make trainable, so that the error says what would.

use std::path::Path;

use rustc_hash::FxHashSet;

use super::error::OnnxError;
use super::proto::{GraphProto, NodeProto};

struct UntrainableKind {
    name: &'static str,
    /// Parts of the names of the operators that such a model has.
    marks: &'static [&'static str],
    advice: &'static str,
}

/// The domains that are searched. In any other, a name could be that of a model's own module.
const OFFICIAL_DOMAINS: [&str; 4] = ["", "ai.onnx", "ai.onnx.ml", "com.microsoft"];

const REFIT: &str = "fit it again with the library that made it; troupe trains neural networks";

const KINDS: &[UntrainableKind] = &[
    UntrainableKind { name: "a tree ensemble", marks: &["TreeEnsemble"], advice: REFIT },
    UntrainableKind {
        name: "a fitted classical model",
        marks: &["SVMClassifier", "SVMRegressor", "LinearClassifier", "LinearRegressor"],
        advice: REFIT,
    },
    UntrainableKind {
        name: "a quantised model",
        marks: &["Quantize", "Dequantize", "QLinear", "Integer", "NBits", "Bnb4"],
        advice: "train the float file that it was made from, and quantise the result",
    },
];

/// Refuses a model whose every output passes through such a node. This check comes before any
/// question of outputs, data or loss, since no answer to those would help.
pub fn check(graph: &GraphProto, path: &Path) -> Result<(), OnnxError> {
    let marked = |node: &NodeProto| {
        let is_marked =
            |kind: &&UntrainableKind| kind.marks.iter().any(|mark| node.op_type.contains(mark));
        KINDS.iter().find(is_marked).filter(|_| OFFICIAL_DOMAINS.contains(&&*node.domain))
    };
    let mut nodes = graph.node.iter();
    let Some((node, kind)) = nodes.find_map(|node| Some((node, marked(node)?))) else {
        return Ok(());
    };
    let mut affected = FxHashSet::default();
    for node in &graph.node {
        if marked(node).is_some() || node.reads().iter().any(|name| affected.contains(name)) {
            affected.extend(node.output.iter().map(String::as_str).filter(|name| !name.is_empty()));
        }
    }
    if graph.output.iter().any(|output| !affected.contains(&*output.name)) {
        return Ok(());
    }
    Err(OnnxError::Untrainable {
        path: path.into(),
        kind: kind.name,
        node: node.label().into(),
        operator: node.op_type.clone(),
        advice: kind.advice,
    })
}
