//! The model that a job trains: an ONNX file or a Hugging Face model, perhaps with adapters.
//!
//! Past this module, nothing knows which it is. A model gives graphs, and each weight's first value
//! when a stage asks for it; and it writes itself back with trained values.

mod adapting;
mod destination;
pub mod families;
pub mod folder;
mod kept;
mod layers;
mod ledger;
mod lora;
pub mod onnx;
mod output;
mod peft;
mod saving;
mod settings;
mod source;
mod ties;
mod token_rows;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;
pub use destination::{Destination, Foreign, sync_folder};
use folder::ModelFolder;
pub use kept::Kept;
pub use ledger::Ledger;
pub use lora::{Adapters, Settings as LoraSettings};
use miette::Diagnostic;
pub use output::{Dtype, Settings as OutputSettings};
pub use peft::CONFIG as ADAPTER_CONFIG;
pub use settings::{Init, Settings};
pub use source::{Call, Source};
use thiserror::Error;
use ties::Ties;
use vocabulary::Vocabulary;

use crate::graph::{Graph, Mode};
use crate::names::{Unmatched, any_matches, require_matches};
use crate::tensor::file::{Fault, FileError};
use crate::tensor::{FileChanged, Shape, Stored, map_file, require_unchanged};
use crate::{data, hub};

pub struct Model {
    pub source: Source,
    settings: Settings,
    seed: u64,
    shapes: BTreeMap<String, Shape>,
    ties: Ties,
    adapters: Option<Adapters>,
    adapter_dropout: f64,
    /// The adapter that `lora.from` names.
    given: Option<peft::Adapter>,
    /// The weights of the source that train beside the adapters, whatever `model.unfreeze` says.
    trained_whole: BTreeSet<String>,
    vocabulary: Vocabulary,
    /// Of each of the source's files, as it was opened.
    contents: Vec<Bytes>,
    output: OutputSettings,
}

#[derive(Debug, Error, Diagnostic)]
pub enum ModelError {
    #[error("{what}")]
    Unfit {
        what: String,
        #[help]
        advice: String,
    },
    #[error("cannot write {}: {cause}", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    #[diagnostic(transparent)]
    Changed(#[from] FileChanged),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Data(#[from] Box<data::DataError>),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Glob(#[from] Unmatched),
    #[error(transparent)]
    #[diagnostic(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Onnx(#[from] onnx::OnnxError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Folder(#[from] folder::FolderError),
}

fn unfit(what: impl Into<String>, advice: impl Into<String>) -> ModelError {
    ModelError::Unfit { what: what.into(), advice: advice.into() }
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> ModelError {
    move |cause| ModelError::Unwritable { path: path.into(), cause }
}

/// The files that say what a source computes. They stay as they are if another takes their name.
fn contents(source: &Source) -> Result<Vec<Bytes>, ModelError> {
    let config = source.as_folder().and_then(|model| model.side_files().get(hub::CONFIG));
    let content = |path: PathBuf| match config.filter(|config| config.path == path) {
        Some(config) => Ok(config.bytes.clone()),
        None => map_file(&path)
            .map_err(|cause| FileError { path, fault: Fault::Unreadable(cause) }.into()),
    };
    source.files().into_iter().map(content).collect()
}

/// The output that holds a classifier's scores. A model that also computes its loss has them apart.
fn scores(outputs: Vec<String>, named: Option<&str>) -> String {
    let usual = outputs.iter().find(|name| *name == "logits").or(outputs.first());
    named.filter(|&name| name != "loss").or(usual.map(String::as_str)).unwrap_or_default().into()
}

impl Model {
    /// Records the hub's commit in `settings`. `seed` decides the weights that start at random, and
    /// `output` is the one that the loss reads, if the job names it.
    pub fn open(
        settings: &mut Settings,
        seed: u64,
        output: Option<&str>,
    ) -> Result<Self, ModelError> {
        let mut source = settings.open(seed)?;
        let contents = contents(&source)?;
        match &mut source {
            Source::Onnx(model) => {
                model.unfreeze(|name| any_matches(&settings.unfreeze, name));
                model.freeze(|name| any_matches(&settings.freeze, name));
                model.set_no_grad(settings.no_grad);
                // A run that has begun may always finish as it is.
                if settings.kept.has_begun {
                    model.accept_lost_statistics();
                }
                if let Some(classes) = settings.classes {
                    model.replace_head(&scores(model.outputs(), output), classes.get(), seed)?;
                }
            }
            Source::Folder(_) if settings.classes.is_some() => {
                let advice = "a Hugging Face model predicts tokens; export a classifier to ONNX";
                return Err(unfit("`model.classes` is for ONNX models", advice));
            }
            Source::Folder(_) => {}
        }
        let groups = settings.tie.take().map_or_else(|| ties::of_export(&source), Ok)?;
        let ties = Ties::new(settings.tie.insert(groups), &source)?;
        let mut shapes = source.weight_shapes();
        let tied_head = source.as_folder().filter(|model| model.is_tied()).map(ModelFolder::head);
        let names = Vec::from_iter(shapes.keys().chain(&tied_head));
        require_matches("model.unfreeze", &settings.unfreeze, &names)?;
        shapes.retain(|name, _| ties.owner(name) == name);
        Ok(Self {
            source,
            settings: settings.clone(),
            seed,
            shapes,
            ties,
            adapters: None,
            adapter_dropout: 0.0,
            given: None,
            trained_whole: BTreeSet::new(),
            vocabulary: Vocabulary::default(),
            contents,
            output: OutputSettings::default(),
        })
    }

    /// The bytes of each of its source's files, as they were when it was opened.
    pub fn contents(&self) -> &[Bytes] {
        &self.contents
    }

    /// Fails if one of its files has been written to. Call it after reading weights from them.
    pub fn require_unchanged(&self) -> Result<(), ModelError> {
        Ok(require_unchanged(&self.contents)?)
    }

    pub fn adapters(&self) -> Option<&Adapters> {
        self.adapters.as_ref()
    }

    /// Its name on the hub, or its path.
    pub fn name(&self) -> String {
        let path = || self.settings.path.as_deref().unwrap_or(Path::new("")).display().to_string();
        self.settings.hub.clone().unwrap_or_else(path)
    }

    /// The seed of its weights, if no file holds them.
    pub fn random_seed(&self) -> Option<u64> {
        (self.settings.init == Init::Random).then_some(self.seed)
    }

    /// How the job makes it differ from its files, in words. Empty if it does not.
    pub fn alterations(&self) -> String {
        let Settings { classes, tie, new_tokens, .. } = &self.settings;
        let classes = classes.iter().map(|count| format!(", with {count} classes"));
        classes
            .chain(tie.iter().flatten().map(|group| format!(", with {} tied", group.join(" and "))))
            .chain(new_tokens.iter().map(|token| format!(", with the token {token:?}")))
            .collect()
    }

    /// Each matrix of which the exporter stored a transposed copy that trains apart, with that
    /// copy.
    pub fn untied(&self) -> Vec<(String, String)> {
        let mut pairs = self.source.as_onnx().map(onnx::Model::untied).unwrap_or_default();
        pairs.retain(|(original, copy)| self.ties.owner(original) != self.ties.owner(copy));
        pairs
    }

    pub fn weight_shapes(&self) -> &BTreeMap<String, Shape> {
        &self.shapes
    }

    /// The weights that stay as they are: those that the job freezes and, beside adapters, the
    /// source's own, unless they are unfrozen or have yet to be learned.
    pub fn frozen(&self) -> Result<BTreeSet<String>, ModelError> {
        let freeze = &self.settings.freeze;
        let names = Vec::from_iter(self.shapes.keys());
        require_matches("model.freeze", freeze, &names)?;
        let is_base = |name: &str| self.adapters.as_ref().is_some_and(|x| !x.owns(name));
        let is_frozen = |name: &&String| {
            any_matches(freeze, name) || (is_base(name) && !self.trains_whole(name))
        };
        Ok(names.into_iter().filter(is_frozen).cloned().collect())
    }

    /// Whether a weight of the source trains although there are adapters.
    fn trains_whole(&self, name: &str) -> bool {
        let unfreeze = &self.settings.unfreeze;
        let is_implied = match &self.source {
            Source::Onnx(model) => model.fresh_weights().contains(name),
            Source::Folder(model) => {
                model.is_tied() && name == model.embedding() && any_matches(unfreeze, &model.head())
            }
        };
        is_implied || any_matches(unfreeze, name) || self.trained_whole.contains(name)
    }

    /// A weight's first value. It is mapped from its file, or else made anew by each call.
    pub fn weight(&self, name: &str) -> Stored {
        let given = self.given.as_ref().and_then(|adapter| adapter.tensor(name));
        let adapters = self.adapters.as_ref().filter(|adapters| adapters.owns(name));
        if let Some(rows) = adapters.map(|adapters| &adapters.tokens)
            && let Some(table) = rows.table_of(name)
        {
            return rows.initial(table, &self.weight(table), given);
        }
        match given {
            Some(given) => given.clone(),
            None if adapters.is_some() => lora::initial(name, &self.shapes[name], self.seed),
            None => self.source.weight(name),
        }
    }

    pub fn graph(&self, call: &Call) -> Result<Graph, ModelError> {
        self.graph_in(Graph::new(), call)
    }

    /// As [`Model::graph`], in an empty graph of the caller's choice.
    pub fn graph_in(&self, graph: Graph, call: &Call) -> Result<Graph, ModelError> {
        let graph = self.ties.insert(self.source.graph_in(graph, call)?);
        let dropout = if call.mode == Mode::Training { self.adapter_dropout } else { 0.0 };
        Ok(self.adapters.iter().fold(graph, |graph, adapters| adapters.insert(&graph, dropout)))
    }
}
