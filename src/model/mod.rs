//! The model that a job trains: an ONNX file or a Hugging Face model, perhaps with adapters.
//!
//! Past this module, nothing knows which it is. A [`Model`] gives its [`Signature`], a graph for
//! any [`Call`], and each weight's first value; and it writes itself back with trained values.
//!
//! | files | their job |
//! | --- | --- |
//! | `onnx/` | an ONNX file, as a graph and back |
//! | `families/`, `folder/` | a Hugging Face model's mathematics, and its files |
//! | `source` | those two formats behind one type |
//! | `ties`, `lora`, `dora`, `token_rows` | rewrites of any source's graph |
//! | `peft/` | adapters in peft's folder format |
//! | `destination`, `ledger` | publishing files without harming the user's |
//! | `adapting`, `quantizing`, `serving`, `saving`, `keeping` | the methods of [`Model`], by topic |

mod adapting;
mod destination;
mod dora;
mod error;
pub mod families;
pub mod folder;
mod keeping;
mod kept;
mod layers;
mod ledger;
mod lora;
pub mod onnx;
mod output;
mod peft;
mod quantizing;
mod saving;
mod serving;
mod settings;
mod source;
mod ties;
mod token_rows;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;
pub use destination::{
    ADAPTER_FOLDER, Destination, Foreign, MODEL_FILE, MODEL_FOLDER, sync_folder,
};
pub use error::ModelError;
use folder::ModelFolder;
pub use kept::Kept;
pub use ledger::Ledger;
pub use lora::{Adapters, Settings as LoraSettings};
pub use output::{Dtype, Settings as OutputSettings};
pub use peft::CONFIG as ADAPTER_CONFIG;
use settings::Location;
pub use settings::{Init, Settings};
pub use source::Call;
use source::Source;
use ties::Ties;
use vocabulary::Vocabulary;

use crate::graph::{Graph, Mode};
use crate::names::{any_matches, require_matches};
use crate::signature::Signature;
use crate::tensor::release_files;
use crate::tensor::{QuantizedWeight, Shape, Stored, require_unchanged};

pub struct Model {
    source: Source,
    settings: Settings,
    seed: u64,
    /// The shape of each weight. Adapters' are included, and those that a tie made views are not.
    shapes: BTreeMap<String, Shape>,
    ties: Ties,
    adapters: Option<Adapters>,
    adapter_dropout: f64,
    /// The adapter that `lora.from` names.
    starting_adapter: Option<peft::PeftAdapter>,
    /// The weights of the source that train beside the adapters, whatever `model.unfreeze` says.
    trained_whole: BTreeSet<String>,
    quantized: BTreeMap<String, QuantizedWeight>,
    vocabulary: Vocabulary,
    /// The bytes of each of the source's files, as it was opened.
    contents: Vec<Bytes>,
    output: OutputSettings,
}

impl Model {
    /// `seed` decides the weights that start at random, and `output` is the one that the loss
    /// reads, if the job names it.
    pub fn open(settings: &Settings, seed: u64, output: Option<&str>) -> Result<Self, ModelError> {
        let Location { path, commit } = settings.locate()?;
        let mut source = Source::open(&path, settings, seed)?;
        let contents = source.contents()?;
        source.configure(settings, seed, output)?;
        let tied_groups = settings.tie.clone().map_or_else(|| ties::of_export(&source), Ok)?;
        let ties = Ties::new(&tied_groups, &source)?;
        let mut shapes = source.weight_shapes();
        let tied_head = source.as_folder().filter(|model| model.is_tied()).map(ModelFolder::head);
        let names = Vec::from_iter(shapes.keys().chain(&tied_head));
        require_matches("model.unfreeze", &settings.unfreeze, &names)?;
        shapes.retain(|name, _| ties.owner(name) == name);
        let mut quantized = settings.quantized_in_checkpoint.clone().unwrap_or_default();
        // The files may be another model's, which is found out only once they are open.
        quantized.retain(|name, _| shapes.get(name).is_some_and(|shape| shape.len() == 2));
        Ok(Self {
            source,
            settings: Settings { commit, tie: Some(tied_groups), ..settings.clone() },
            seed,
            shapes,
            ties,
            adapters: None,
            adapter_dropout: 0.0,
            starting_adapter: None,
            trained_whole: BTreeSet::new(),
            quantized,
            vocabulary: Vocabulary::default(),
            contents,
            output: OutputSettings::default(),
        })
    }

    /// The job's `[model]` table, with the hub's commit, the ties and the new tokens filled in.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn signature(&self) -> Signature {
        self.source.signature(None)
    }

    /// As [`Model::signature`], with only the inputs that `output` depends on.
    pub fn signature_for(&self, output: &str) -> Signature {
        self.source.signature(Some(output))
    }

    /// The files that say what the model computes: its graph or its config, then its weights.
    pub fn files(&self) -> Vec<PathBuf> {
        self.source.files()
    }

    /// Has the saved model carry these facts about its data, if its format has a place for them.
    pub fn set_metadata(&mut self, facts: BTreeMap<String, String>) {
        if let Source::Onnx(model) = &mut self.source {
            model.set_metadata(facts);
        }
    }

    /// The bytes of each of [`Model::files`], as they were when it was opened.
    pub fn contents(&self) -> &[Bytes] {
        &self.contents
    }

    /// Fails if one of the model's files has been written to. Call it after reading weights from
    /// them.
    pub fn require_unchanged(&self) -> Result<(), ModelError> {
        Ok(require_unchanged(&self.contents)?)
    }

    /// Takes what has been read of the model's files out of the process's resident memory.
    pub fn release_pages(&self) {
        release_files(&self.contents);
    }

    pub fn adapters(&self) -> Option<&Adapters> {
        self.adapters.as_ref()
    }

    /// The model's name on the hub, or its path.
    pub fn name(&self) -> String {
        let path = || self.settings.path.as_deref().unwrap_or(Path::new("")).display().to_string();
        self.settings.hub.clone().unwrap_or_else(path)
    }

    /// The seed of the weights, if no file holds them.
    pub fn random_seed(&self) -> Option<u64> {
        (self.settings.init == Init::Random).then_some(self.seed)
    }

    /// How the job makes the model differ from its files, in words. Empty if it does not.
    pub fn alterations(&self) -> String {
        let Settings { classes, tie, new_tokens, .. } = &self.settings;
        let classes = classes.iter().map(|count| format!(", with {count} classes"));
        classes
            .chain(tie.iter().flatten().map(|group| format!(", with {} tied", group.join(" and "))))
            .chain(new_tokens.iter().map(|token| format!(", with the token {token:?}")))
            .collect()
    }

    /// Each matrix and its transposed copy, where the exporter stored both and they train apart.
    pub fn untied(&self) -> Vec<(String, String)> {
        let mut pairs = self.source.as_onnx().map(onnx::OnnxModel::untied).unwrap_or_default();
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
        if self.adapters.as_ref().is_some_and(|adapters| adapters.derives(name)) {
            return false;
        }
        let unfreeze = &self.settings.unfreeze;
        let is_implied = match &self.source {
            Source::Onnx(model) => model.fresh_weights().contains(name),
            Source::Folder(model) => {
                model.is_tied() && name == model.embedding() && any_matches(unfreeze, &model.head())
            }
        };
        is_implied || any_matches(unfreeze, name) || self.trained_whole.contains(name)
    }

    /// A weight's first value. It is mapped from its file, or else made anew by each call. That of a
    /// quantised weight is what its codes stand for.
    pub fn weight(&self, name: &str) -> Stored {
        if let Some(format) = self.quantized.get(name) {
            return format.unpack(&self.packed_weight(name));
        }
        let given = self.starting_adapter.as_ref().and_then(|adapter| adapter.tensor(name));
        let adapters = self.adapters.as_ref().filter(|adapters| adapters.owns(name));
        if let Some(rows) = adapters.map(|adapters| &adapters.tokens)
            && let Some(table) = rows.table_of(name)
        {
            return rows.initial(table, &self.weight(table), given);
        }
        let of_dora = || self.adapters.as_ref()?.dora_vector(name, |base| self.weight(base));
        match given.cloned().or_else(of_dora) {
            Some(values) => values,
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
