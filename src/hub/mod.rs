//! Hugging Face language models: fetching one from the hub, building its [`Graph`] from
//! `config.json`, and writing trained weights back as a folder that `from_pretrained` opens.
//!
//! Config keys and file names stop here. A folder is untrusted: whatever it could get wrong is
//! checked when it is opened, so building a graph cannot fail. Weights stay in their mapped files.

mod blob;
mod blocks;
mod cache;
mod client;
mod config;
mod download;
mod error;
mod family;
mod gpt2;
mod llama;
mod proxy;
mod random;
mod rotary;
mod token;
mod variables;
mod weights;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blocks::{Module, Parameter};
use config::Config;
pub use download::{Hub, Snapshot, fetch};
pub use error::{HubError, Refusal};
use family::Architecture;
use weights::Weights;

use crate::graph::{Graph, Mode};
use crate::tensor::{Encoding, Shape, Stored};

/// The names of a graph's inputs and output, which are transformers' own.
pub const INPUT_IDS: &str = "input_ids";
pub const ATTENTION_MASK: &str = "attention_mask";
pub const POSITION_IDS: &str = "position_ids";
pub const LOGITS: &str = "logits";

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// The files that go with a model's config and weights, if it has them.
const COMPANIONS: [&str; 10] = [
    GENERATION_CONFIG,
    TOKENIZER,
    "tokenizer_config.json",
    TEMPLATE,
    TOOL_TEMPLATE,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
];

/// A folder as `save_pretrained` writes it.
pub struct Model {
    folder: PathBuf,
    architecture: Architecture,
    parameters: BTreeMap<String, Parameter>,
    values: Values,
    end_tokens: Vec<u32>,
    /// What is copied beside its weights when it is written, by the copy's name.
    copies: BTreeMap<&'static str, PathBuf>,
}

/// Where the weights start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Init {
    Pretrained,
    /// Needs no weight files.
    Random {
        seed: u64,
    },
}

enum Values {
    Pretrained(Weights),
    Random { seed: u64, saved_as: Encoding },
}

/// The shape of a micro-batch. Each input is `[rows, length]`, of integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tokens {
    pub rows: usize,
    pub length: usize,
    pub layout: Layout,
}

/// What comes with [`INPUT_IDS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Plain,
    /// [`ATTENTION_MASK`], which hides the tokens where it is 0. As in transformers, positions
    /// count those too.
    Padded,
    /// [`POSITION_IDS`], which restart at 0 for each of at most so many documents in a row.
    Packed {
        documents: usize,
    },
}

impl Model {
    pub fn open(folder: &Path, init: Init) -> Result<Self, HubError> {
        if !folder.join(CONFIG).exists() {
            return Err(HubError::NoConfig { model: folder.display().to_string() });
        }
        let config = Config::read(&folder.join(CONFIG))?;
        let architecture = Architecture::read(&config)?;
        let parameters = architecture.parameters();
        let values = match init {
            Init::Pretrained => {
                Values::Pretrained(Weights::open(folder, &architecture, &parameters)?)
            }
            Init::Random { seed } => Values::Random { seed, saved_as: config.encoding()? },
        };

        let mut end_tokens = config.token_ids("eos_token_id")?;
        if folder.join(GENERATION_CONFIG).exists() {
            let more = Config::read(&folder.join(GENERATION_CONFIG))?.token_ids("eos_token_id")?;
            end_tokens.retain(|id| !more.contains(id));
            end_tokens.splice(..0, more);
        }
        let copies = companions_in(folder).chain([(CONFIG, folder.join(CONFIG))]).collect();
        Ok(Self { folder: folder.into(), architecture, parameters, values, end_tokens, copies })
    }

    /// It will be written with this tokenizer, and the files beside that, in place of its own.
    pub fn set_tokenizer(&mut self, file: &Path) {
        self.copies.retain(|name, _| [CONFIG, GENERATION_CONFIG].contains(name));
        let beside = file.parent().into_iter().flat_map(companions_in);
        self.copies.extend(beside.filter(|&(name, _)| name != GENERATION_CONFIG));
        self.copies.insert(TOKENIZER, file.into());
    }

    /// It will be written with this chat template in place of its own.
    pub fn set_template(&mut self, file: &Path) {
        self.copies.remove(TOOL_TEMPLATE);
        self.copies.insert(TEMPLATE, file.into());
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The config, then the weight files that were read.
    pub fn files(&self) -> Vec<PathBuf> {
        let weights = match &self.values {
            Values::Pretrained(weights) => &weights.files[..],
            Values::Random { .. } => &[],
        };
        [&[self.folder.join(CONFIG)], weights].concat()
    }

    /// The longest document that the model is made for.
    pub fn position_limit(&self) -> usize {
        self.architecture.position_limit
    }

    pub fn vocabulary(&self) -> usize {
        self.architecture.vocabulary
    }

    /// The tokens that end a generated text: the generation config's, then the config's.
    pub fn end_tokens(&self) -> Vec<u32> {
        self.end_tokens.clone()
    }

    /// By their names in transformers' state dict. A tied head is there once, as the embedding.
    pub fn weight_shapes(&self) -> BTreeMap<String, Shape> {
        self.parameters.iter().map(|(name, x)| (name.clone(), x.shape.clone())).collect()
    }

    /// The starting value of one of [`Model::weight_shapes`]: mapped and in its file's type, or
    /// drawn in f32.
    pub fn weight(&self, name: &str) -> Stored {
        match &self.values {
            Values::Pretrained(weights) => weights.tensors[name].clone(),
            Values::Random { seed, .. } => random::draw(*seed, name, &self.parameters[name]),
        }
    }

    /// Builds the model in an empty `graph`, with the output [`LOGITS`]: `[rows, length,
    /// vocabulary]`. Unless rows are packed, they must not be longer than the position limit.
    pub fn graph(&self, graph: Graph, tokens: Tokens, mode: Mode) -> Graph {
        Module::build(&graph, tokens, mode, |root| self.architecture.logits(root));
        graph
    }

    /// Writes the folder `to`: this model with the values that `weight` gives, each as f32 or in
    /// the source's type. They are asked for one at a time.
    pub fn write(
        &self,
        weight: &(dyn Fn(&str) -> Stored + Sync),
        to: &Path,
    ) -> Result<(), HubError> {
        write::write(self, weight, to, write::SHARD_BYTES)
    }

    /// The type in which a weight is saved.
    fn encoding(&self, name: &str) -> Encoding {
        match &self.values {
            Values::Pretrained(weights) => weights.tensors[name].encoding(),
            Values::Random { saved_as, .. } => *saved_as,
        }
    }
}

fn companions_in(folder: &Path) -> impl Iterator<Item = (&'static str, PathBuf)> {
    COMPANIONS.into_iter().map(|name| (name, folder.join(name))).filter(|(_, path)| path.exists())
}
