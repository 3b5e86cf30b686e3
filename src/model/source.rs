//! The two kinds of model that users bring, as one.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::families::{TokenBatch, TokenLayout};
use super::folder::ModelFolder;
use super::{ModelError, onnx, unfit};
use crate::data::{Dataset, Language};
use crate::graph::{Graph, Mode};
use crate::signature::{ATTENTION_MASK, Dimension, INPUT_IDS, Input, LOGITS, POSITION_IDS};
use crate::tensor::{DType, Encoding, Shape, Stored};

pub enum Source {
    Onnx(Box<onnx::Model>),
    Folder(Box<ModelFolder>),
}

/// What a graph is built for.
pub struct Call<'a> {
    /// Of each input, by name.
    pub shapes: &'a BTreeMap<String, Shape>,
    /// The most documents in a row, if rows are packed.
    pub documents: Option<usize>,
    pub output: &'a str,
    pub mode: Mode,
}

impl From<onnx::Model> for Source {
    fn from(model: onnx::Model) -> Self {
        Self::Onnx(model.into())
    }
}

impl From<ModelFolder> for Source {
    fn from(model: ModelFolder) -> Self {
        Self::Folder(model.into())
    }
}

impl Source {
    /// The files that say what it computes.
    pub fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::Onnx(model) => model.files(),
            Self::Folder(model) => model.files(),
        }
    }

    pub fn as_onnx(&self) -> Option<&onnx::Model> {
        if let Self::Onnx(model) = self { Some(model) } else { None }
    }

    /// Has an ONNX file written with these facts about its data.
    pub fn describe(&mut self, facts: BTreeMap<String, String>) {
        if let Self::Onnx(model) = self {
            model.set_metadata(facts);
        }
    }

    pub fn as_folder(&self) -> Option<&ModelFolder> {
        if let Self::Folder(model) = self { Some(model) } else { None }
    }

    /// What it says of text, which an ONNX file does not.
    pub fn language(&self) -> Option<Language> {
        let model = self.as_folder()?;
        Some(Language {
            folder: model.folder().into(),
            position_limit: model.position_limit(),
            end_tokens: model.end_tokens(),
            new_tokens: model.added_tokens(),
        })
    }

    pub fn outputs(&self) -> Vec<String> {
        self.as_onnx().map_or_else(|| vec![LOGITS.into()], onnx::Model::outputs)
    }

    /// The inputs that `output` depends on. A Hugging Face model takes those that suit the data.
    pub fn inputs_of(&self, output: &str, data: &Dataset) -> Result<Vec<Input>, ModelError> {
        if let Self::Onnx(model) = self {
            return Ok(model.inputs_of(output).into_iter().cloned().collect());
        }
        // Unpacked text is padded on the right, where a causal model cannot see it.
        let has = |column| !data.is_text() && data.columns().contains_key(column);
        if has(POSITION_IDS) {
            return Err(unfit(
                format!(
                    "{} has a column `{POSITION_IDS}`, which would be ignored",
                    data.files()[0].display()
                ),
                "remove it, or give troupe the documents as text, which it packs itself",
            ));
        }
        let names = [
            Some(INPUT_IDS),
            data.documents().map(|_| POSITION_IDS),
            has(ATTENTION_MASK).then_some(ATTENTION_MASK),
        ];
        let axes = Some(["rows", "length"].map(|axis| Dimension::Named(axis.into())).to_vec());
        let input = |name: &str| Input { name: name.into(), dtype: DType::I64, axes: axes.clone() };
        Ok(names.into_iter().flatten().map(input).collect())
    }

    pub(super) fn weight_shapes(&self) -> BTreeMap<String, Shape> {
        match self {
            Self::Onnx(model) => {
                model.weights().iter().map(|(name, x)| (name.clone(), x.shape().into())).collect()
            }
            Self::Folder(model) => model.weight_shapes(),
        }
    }

    pub(super) fn weight(&self, name: &str) -> Stored {
        match self {
            Self::Onnx(model) => model.weights()[name].clone(),
            Self::Folder(model) => model.weight(name),
        }
    }

    pub(super) fn graph_in(&self, graph: Graph, call: &Call) -> Result<Graph, ModelError> {
        let model = match self {
            Self::Onnx(model) => {
                return Ok(model.graph_in(graph, call.shapes, call.output, call.mode)?);
            }
            Self::Folder(model) => model,
        };
        let ([rows, length], limit) =
            ([0, 1].map(|axis| call.shapes[INPUT_IDS][axis]), model.position_limit());
        if length > limit && call.documents.is_none() {
            return Err(unfit(
                format!("rows of {length} tokens are past the model's limit of {limit} positions"),
                "lower `data.sequence_length`, or make the rows shorter",
            ));
        }
        if call.shapes.get(ATTENTION_MASK).is_some_and(|mask| *mask != call.shapes[INPUT_IDS]) {
            let what =
                format!("the columns `{INPUT_IDS}` and `{ATTENTION_MASK}` have different shapes");
            return Err(unfit(what, "each token needs a 1, or a 0 if it is padding"));
        }
        let layout = match call.documents {
            Some(documents) => TokenLayout::Packed { documents },
            None if call.shapes.contains_key(ATTENTION_MASK) => TokenLayout::Padded,
            None => TokenLayout::Plain,
        };
        Ok(model.graph(graph, TokenBatch { rows, length, layout }, call.mode))
    }

    /// The types of the weights in its files.
    pub(super) fn encodings(&self) -> Vec<Encoding> {
        match self {
            Self::Onnx(model) => model.weights().values().map(Stored::encoding).collect(),
            Self::Folder(model) => model.stored_encodings(),
        }
    }
}
