//! The two formats that users bring a model in, behind one type.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::error::{ModelError, unfit};
use super::families::{TokenBatch, TokenLayout};
use super::folder::{self, ModelFolder};
use super::onnx;
use super::settings::{Init, Settings};
use crate::graph::{Graph, Mode};
use crate::hub;
use crate::names::any_matches;
use crate::signature::{ATTENTION_MASK, INPUT_IDS, LOGITS, Language, Signature};
use crate::tensor::file::{Fault, FileError};
use crate::tensor::{Encoding, Quantization, QuantizedWeight, Shape, Stored, map_file};

pub(super) enum Source {
    Onnx(Box<onnx::OnnxModel>),
    Folder(Box<ModelFolder>),
}

/// What a graph is built for.
pub struct Call<'a> {
    /// The shape of each input, by name.
    pub shapes: &'a BTreeMap<String, Shape>,
    /// The most documents in a row, if rows are packed.
    pub documents: Option<usize>,
    /// The name of the output to compute.
    pub output: &'a str,
    pub mode: Mode,
}

impl Source {
    pub(super) fn open(path: &Path, settings: &Settings, seed: u64) -> Result<Self, ModelError> {
        let init = match settings.init {
            Init::Pretrained => folder::WeightInit::Pretrained,
            Init::Random => folder::WeightInit::Random { seed },
        };
        if path.is_dir() {
            let side_files = settings.kept.side_files.as_deref().unwrap_or(path);
            let model = ModelFolder::open_apart(side_files, path, init)?;
            if !settings.kept.has_begun {
                model.require_known_keys(&settings.ignore_config)?;
            }
            return Ok(Self::Folder(model.into()));
        }
        if settings.init == Init::Random {
            return Err(unfit(
                format!(
                    "`model.init` is for Hugging Face models, and {} is not a folder",
                    path.display()
                ),
                "an ONNX model starts from the weights in its file",
            ));
        }
        Ok(Self::Onnx(onnx::OnnxModel::open(path)?.into()))
    }

    /// Applies the settings that change how an ONNX file is imported. `output` is the one that the
    /// loss reads, if the job names it.
    pub(super) fn configure(
        &mut self,
        settings: &Settings,
        seed: u64,
        output: Option<&str>,
    ) -> Result<(), ModelError> {
        match self {
            Self::Onnx(model) => {
                model.unfreeze(|name| any_matches(&settings.unfreeze, name));
                model.freeze(|name| any_matches(&settings.freeze, name));
                model.set_no_grad(settings.no_grad);
                // A run that has begun may always finish as it is.
                if settings.kept.has_begun {
                    model.accept_lost_statistics();
                }
                if let Some(classes) = settings.classes {
                    let scores = scores_output(model.outputs(), output);
                    model.replace_head(&scores, classes.get(), seed)?;
                }
                Ok(())
            }
            Self::Folder(_) if settings.classes.is_some() => {
                let advice = "a Hugging Face model predicts tokens; export a classifier to ONNX";
                Err(unfit("`model.classes` is for ONNX models", advice))
            }
            Self::Folder(_) => Ok(()),
        }
    }

    /// The bytes of each of [`Source::files`]. They stay as they are if another file takes its
    /// name.
    pub(super) fn contents(&self) -> Result<Vec<Bytes>, ModelError> {
        let config = self.as_folder().and_then(|model| model.side_files().get(hub::CONFIG));
        let content = |path: PathBuf| match config.filter(|config| config.path == path) {
            Some(config) => Ok(config.bytes.clone()),
            None => map_file(&path)
                .map_err(|cause| FileError { path, fault: Fault::Unreadable(cause) }.into()),
        };
        self.files().into_iter().map(content).collect()
    }

    /// The files that say what the model computes.
    pub(super) fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::Onnx(model) => model.files(),
            Self::Folder(model) => model.files(),
        }
    }

    pub(super) fn as_onnx(&self) -> Option<&onnx::OnnxModel> {
        if let Self::Onnx(model) = self { Some(model) } else { None }
    }

    pub(super) fn as_folder(&self) -> Option<&ModelFolder> {
        if let Self::Folder(model) = self { Some(model) } else { None }
    }

    /// With only the inputs that `output` depends on, if one is given.
    pub(super) fn signature(&self, output: Option<&str>) -> Signature {
        match self {
            Self::Onnx(model) => Signature {
                inputs: match output {
                    Some(output) => model.inputs_of(output).into_iter().cloned().collect(),
                    None => model.inputs().into(),
                },
                optional_inputs: Vec::new(),
                outputs: model.outputs(),
                language: None,
            },
            Self::Folder(model) => Signature::of_language_model(Language {
                folder: model.folder().into(),
                position_limit: model.position_limit(),
                end_tokens: model.end_tokens(),
                new_tokens: model.added_tokens(),
            }),
        }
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

    /// The format of the weights that the model's files hold quantised, if there are any.
    pub(super) fn quantization(&self) -> Option<Quantization> {
        self.as_folder()?.quantization()
    }

    /// How the model's files hold a weight, if they hold it quantised.
    pub(super) fn quantized(&self, name: &str) -> Option<QuantizedWeight> {
        self.as_folder()?.quantized(name)
    }

    pub(super) fn graph_in(&self, graph: Graph, call: &Call) -> Result<Graph, ModelError> {
        Ok(match self {
            Self::Onnx(model) => model.graph_in(graph, call.shapes, call.output, call.mode)?,
            Self::Folder(model) => {
                model.graph(graph, call.tokens(model.position_limit())?, call.mode)
            }
        })
    }

    /// The types of the weights in the model's files.
    pub(super) fn encodings(&self) -> Vec<Encoding> {
        match self {
            Self::Onnx(model) => model.weights().values().map(Stored::encoding).collect(),
            Self::Folder(model) => model.stored_encodings(),
        }
    }
}

impl Call<'_> {
    /// The micro-batch that this call gives a language model with `limit` positions.
    fn tokens(&self, limit: usize) -> Result<TokenBatch, ModelError> {
        let [rows, length] = [0, 1].map(|axis| self.shapes[INPUT_IDS][axis]);
        if length > limit && self.documents.is_none() {
            return Err(unfit(
                format!("rows of {length} tokens are past the model's limit of {limit} positions"),
                "lower `data.sequence_length`, or make the rows shorter",
            ));
        }
        if self.shapes.get(ATTENTION_MASK).is_some_and(|mask| *mask != self.shapes[INPUT_IDS]) {
            let what =
                format!("the columns `{INPUT_IDS}` and `{ATTENTION_MASK}` have different shapes");
            return Err(unfit(what, "each token needs a 1, or a 0 if it is padding"));
        }
        let layout = match self.documents {
            Some(documents) => TokenLayout::Packed { documents },
            None if self.shapes.contains_key(ATTENTION_MASK) => TokenLayout::Padded,
            None => TokenLayout::Plain,
        };
        Ok(TokenBatch { rows, length, layout })
    }
}

/// The output that holds a classifier's scores. A model that also computes its loss has them apart.
fn scores_output(outputs: Vec<String>, named: Option<&str>) -> String {
    let usual = outputs.iter().find(|name| *name == LOGITS).or(outputs.first());
    named.filter(|&name| name != "loss").or(usual.map(String::as_str)).unwrap_or_default().into()
}
