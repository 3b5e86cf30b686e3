//! What can be wrong with a model file.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;
use std::path::PathBuf;

use miette::Diagnostic;
use thiserror::Error;

#[derive(Debug, Error, Diagnostic)]
pub enum OnnxError {
    #[error("cannot read {path}")]
    #[diagnostic(help("check the path; a model's external data must lie beside it"))]
    Read { path: PathBuf, source: io::Error },

    #[error("{path} is not a usable ONNX file: {problem}")]
    #[diagnostic(help("if it was cut short or damaged, download or export it again"))]
    Invalid { path: PathBuf, problem: String },

    #[error("{path} keeps `{tensor}` in `{location}`, which is outside the model's folder")]
    #[diagnostic(help("save the model again, with its external data in the same folder"))]
    Escapes { path: PathBuf, tensor: String, location: String },

    #[error("{path} has no output named `{name}`")]
    #[diagnostic(help("its outputs are: {}", known.join(", ")))]
    UnknownOutput { path: PathBuf, name: String, known: Vec<String> },

    #[error("the input `{name}` of {path} {problem}")]
    #[diagnostic(help("the data needs a column of this name, with the axes that the model has"))]
    Input { path: PathBuf, name: String, problem: String },

    #[error("{path} needs operators that troupe does not support:{}", listed(nodes))]
    #[diagnostic(help("docs/reference/operators.md lists the supported operators"))]
    Unsupported {
        path: PathBuf,
        /// The names of each operator's nodes.
        nodes: BTreeMap<String, Vec<String>>,
    },

    #[error("{path} is {kind}, which gradients cannot train: the node `{node}` is {operator}")]
    #[diagnostic(help("{advice}"))]
    Untrainable {
        path: PathBuf,
        kind: &'static str,
        node: String,
        operator: String,
        advice: &'static str,
    },

    #[error("{path}: {node}: {problem}")]
    #[diagnostic(help(
        "check the data's shapes against the model's; docs/reference/exporting.md shows how to \
         export a model whose batch size and sequence length may vary"
    ))]
    Node {
        path: PathBuf,
        /// The node's name, operator, layer and input shapes.
        node: String,
        problem: String,
    },

    /// The exporter recorded something about training that troupe cannot follow.
    #[error("{path}: the node `{node}` {problem}")]
    #[diagnostic(help("{advice}"))]
    Recorded { path: PathBuf, node: String, problem: String, advice: String },

    #[error("`model.classes` cannot replace the output layer of {path}: {problem}")]
    #[diagnostic(help(
        "it needs a model that ends in a linear layer or a convolution of its own; export one that \
         does, or name another output in `loss.output`"
    ))]
    Head { path: PathBuf, problem: String },

    #[error("cannot store `{name}` in {path}: {problem}")]
    #[diagnostic(help("the weights must come from a run of this same model"))]
    Trained { path: PathBuf, name: String, problem: String },

    #[error("writing {path} would overwrite the source model")]
    #[diagnostic(help("choose another path"))]
    Overwrite { path: PathBuf },

    #[error("cannot write {path}")]
    #[diagnostic(help("check that its folder exists, is writable and has room"))]
    Write { path: PathBuf, source: io::Error },
}

/// Lists the nodes, with a line for each operator. A long list of nodes is cut short.
fn listed(nodes: &BTreeMap<String, Vec<String>>) -> String {
    const SHOWN: usize = 20;
    let mut text = String::new();
    for (operator, names) in nodes {
        let _ = write!(text, "\n  {operator}: {}", names[..names.len().min(SHOWN)].join(", "));
        if names.len() > SHOWN {
            let _ = write!(text, " and {} more", names.len() - SHOWN);
        }
    }
    text
}

/// Something that a file gets wrong, in words. The caller adds the file and the node.
#[derive(Debug)]
pub(super) struct Fault(pub String);

impl From<prost::DecodeError> for Fault {
    fn from(error: prost::DecodeError) -> Self {
        Self(error.to_string())
    }
}

pub(super) type Result<T, E = Fault> = std::result::Result<T, E>;

/// A [`Fault`], from the arguments of `format!`.
macro_rules! fault {
    ($($words:tt)*) => { $crate::model::onnx::error::Fault(format!($($words)*)) };
}

/// Returns a [`Fault`] unless the condition holds.
macro_rules! require {
    ($holds:expr, $($words:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::model::onnx::error::fault!($($words)*));
        }
    };
}

pub(super) use fault;
pub(super) use require;
