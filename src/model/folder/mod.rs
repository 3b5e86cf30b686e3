//! A Hugging Face model's folder: fetching one, opening it, and writing trained weights back as a
//! folder that `from_pretrained` opens.
//!
//! A folder is untrusted: whatever it could get wrong is checked when it is opened. Weights stay
//! in their mapped files. The mathematics is in [`super::families`].

mod bitsandbytes;
mod error;
mod fetch;
mod side_files;
mod weights;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bitsandbytes::PackedMatrix;
pub use error::FolderError;
pub use fetch::fetch;
use ndarray::Axis;
pub use side_files::SideFiles;
use tokenizers::AddedToken;
use weights::WeightFiles;
pub use weights::is_weights_file;

use super::families::{self, Architecture, Config, HEAD, Module, Parameter, TokenBatch};
use crate::graph::{Graph, Mode};
use crate::hub::{CONFIG, GENERATION_CONFIG, NoConfig};
use crate::tensor::{Encoding, Quantization, Quantized, QuantizedWeight, Shape, Stored, Tensor};

/// A model in a folder, as `save_pretrained` writes it.
pub struct ModelFolder {
    /// The folder that the side files were read from.
    folder: PathBuf,
    config: Config,
    architecture: Architecture,
    parameters: BTreeMap<String, Parameter>,
    values: WeightSource,
    end_tokens: Vec<u32>,
    /// The side files as they were read, without the tokens that the job adds.
    side_files: SideFiles,
    /// All the tokenizer's added tokens, if the job adds any.
    added_tokens: Option<BTreeMap<u32, AddedToken>>,
    /// The tokens that the saved model must stop at, beside its own end tokens.
    stop_tokens: Vec<u32>,
}

/// Where the weights start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightInit {
    Pretrained,
    /// Freshly drawn, so the folder needs no weight files.
    Random {
        seed: u64,
    },
}

enum WeightSource {
    Pretrained(WeightFiles),
    Random { seed: u64 },
}

impl ModelFolder {
    pub fn open(folder: &Path, init: WeightInit) -> Result<Self, FolderError> {
        Self::open_apart(folder, folder, init)
    }

    /// Opens a model whose side files lie in `folder`, and its weights in `weights_folder`.
    pub fn open_apart(
        folder: &Path,
        weights_folder: &Path,
        init: WeightInit,
    ) -> Result<Self, FolderError> {
        if !folder.join(CONFIG).exists() {
            return Err(NoConfig { model: folder.display().to_string() }.into());
        }
        let side_files = SideFiles::read(folder)?;
        let config = side_files.config(CONFIG)?.expect("it was read");
        let architecture = families::architecture(&config)?;
        let parameters = architecture.parameters();
        let values = match init {
            WeightInit::Pretrained => WeightSource::Pretrained(WeightFiles::open(
                weights_folder,
                &architecture,
                &parameters,
            )?),
            WeightInit::Random { seed } => WeightSource::Random { seed },
        };

        let mut end_tokens = config.token_ids("eos_token_id")?;
        if let Some(generation) = side_files.config(GENERATION_CONFIG)? {
            let more = generation.token_ids("eos_token_id")?;
            end_tokens.retain(|id| !more.contains(id));
            end_tokens.splice(..0, more);
        }
        Ok(Self {
            folder: folder.into(),
            config,
            architecture,
            parameters,
            values,
            end_tokens,
            side_files,
            added_tokens: None,
            stop_tokens: Vec::new(),
        })
    }

    /// Fails if the config has a setting that troupe does not know, other than the `ignored`.
    pub fn require_known_keys(&self, ignored: &[String]) -> Result<(), FolderError> {
        Ok(families::require_known(&self.config, ignored)?)
    }

    /// Has the model saved with this tokenizer, and the files beside that, in place of its own.
    pub fn set_tokenizer(&mut self, file: &Path) -> Result<(), FolderError> {
        self.side_files.set_tokenizer(file)
    }

    /// Has the model saved with this chat template in place of its own.
    pub fn set_template(&mut self, file: &Path) -> Result<(), FolderError> {
        self.side_files.set_template(file)
    }

    /// Has the saved model stop at these tokens too.
    pub fn set_stop_tokens(&mut self, tokens: &[u32]) {
        let known = tokens.iter().filter(|&&id| (id as usize) < self.vocabulary());
        self.stop_tokens = known.copied().collect();
    }

    /// Has the tokenizer saved with these added tokens, and grows the vocabulary to hold them.
    pub fn set_added_tokens(
        &mut self,
        tokens: BTreeMap<u32, AddedToken>,
    ) -> Result<(), FolderError> {
        let needed = tokens.last_key_value().map_or(0, |(&id, _)| id as usize + 1);
        if needed > self.vocabulary() {
            let mut grown = self.side_files.clone();
            grown.set_vocabulary(needed)?;
            self.architecture =
                families::architecture(&grown.config(CONFIG)?.expect("it was read"))?;
            self.parameters = self.architecture.parameters();
        }
        self.added_tokens = Some(tokens);
        Ok(())
    }

    /// The text of the added tokens in the order of their ids, if the job adds any.
    pub fn added_tokens(&self) -> Vec<String> {
        self.added_tokens.iter().flatten().map(|(_, token)| token.content.clone()).collect()
    }

    pub fn side_files(&self) -> &SideFiles {
        &self.side_files
    }

    /// The weight that embeds tokens.
    pub fn embedding(&self) -> String {
        self.architecture.embedding_weight()
    }

    /// The name of the head's weight. If the head is tied, no weight has it.
    pub fn head(&self) -> String {
        format!("{HEAD}.weight")
    }

    /// The weights of the norm before the head: the only vectors that lie in no numbered layer.
    pub fn final_norm(&self) -> Vec<String> {
        let is_in_layer = |name: &str| name.split('.').any(|part| part.parse::<usize>().is_ok());
        let vectors = self.parameters.iter().filter(|(_, parameter)| parameter.shape.len() == 1);
        vectors.map(|(name, _)| name.clone()).filter(|name| !is_in_layer(name)).collect()
    }

    pub fn is_tied(&self) -> bool {
        self.architecture.is_tied
    }

    /// The types of the tensors in the weight files, but for those that are quantised.
    pub fn stored_encodings(&self) -> Vec<Encoding> {
        let WeightSource::Pretrained(weights) = &self.values else { return Vec::new() };
        weights.tensors.values().map(Stored::encoding).collect()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The config, then the weight files that were read.
    pub fn files(&self) -> Vec<PathBuf> {
        let weights = match &self.values {
            WeightSource::Pretrained(weights) => &weights.files[..],
            WeightSource::Random { .. } => &[],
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

    /// The weights' shapes, by their names in transformers' state dict. A tied head is there once,
    /// as the embedding.
    pub fn weight_shapes(&self) -> BTreeMap<String, Shape> {
        self.parameters.iter().map(|(name, x)| (name.clone(), x.shape.clone())).collect()
    }

    /// The starting value of one of [`ModelFolder::weight_shapes`]: mapped and in its file's type,
    /// or else drawn or dequantised, in f32.
    pub fn weight(&self, name: &str) -> Stored {
        let parameter = &self.parameters[name];
        match &self.values {
            WeightSource::Pretrained(weights) => grown(&weights.values(name), parameter.shape[0]),
            WeightSource::Random { seed } => families::draw(*seed, name, parameter),
        }
    }

    /// The format of the weights that the files hold quantised, if there are any.
    pub fn quantization(&self) -> Option<Quantization> {
        let WeightSource::Pretrained(weights) = &self.values else { return None };
        Some(weights.packed.values().next()?.format.quantization)
    }

    /// How the files hold a weight, if they hold all of it quantised.
    pub fn quantized(&self, name: &str) -> Option<QuantizedWeight> {
        Some(self.packed(name)?.format)
    }

    /// The codes that the files hold for such a weight, as `[out, in]`.
    pub fn packed_weight(&self, name: &str) -> Option<Quantized> {
        Some(self.packed(name)?.quantized())
    }

    fn packed(&self, name: &str) -> Option<&PackedMatrix> {
        let WeightSource::Pretrained(weights) = &self.values else { return None };
        // A head that has grown has rows for which the files have no codes.
        weights.packed.get(name).filter(|matrix| self.parameters[name].shape == matrix.shape())
    }

    /// Builds the model in an empty `graph`, with the output `logits`: `[rows, length,
    /// vocabulary]`. Unless rows are packed, they must not be longer than the position limit.
    pub fn graph(&self, graph: Graph, tokens: TokenBatch, mode: Mode) -> Graph {
        Module::build(&graph, tokens, mode, |root| self.architecture.logits(root));
        graph
    }

    /// Fills the empty folder `to`: this model in `encoding`, with the values that `weight` gives.
    /// The values are asked for one at a time, so that they need not all be in memory.
    pub fn write(
        &self,
        weight: &(dyn Fn(&str) -> Stored + Sync),
        encoding: Encoding,
        to: &Path,
    ) -> Result<(), FolderError> {
        write::weights(&self.parameters, weight, encoding, to, write::SHARD_BYTES)?;
        let mut files = self.served_files()?;
        files.set_encoding(encoding)?;
        files.set_unquantized()?;
        files.iter().try_for_each(|(name, file)| write::file(&to.join(name), &file.bytes))
    }

    /// Writes the tokenizer, the templates and the generation config into the folder `to`.
    pub fn write_companions(&self, to: &Path) -> Result<(), FolderError> {
        let files = self.served_files()?;
        let mut companions = files.iter().filter(|(name, _)| *name != CONFIG);
        companions.try_for_each(|(name, file)| write::file(&to.join(name), &file.bytes))
    }

    /// The side files to save, with the tokens that the job adds.
    fn served_files(&self) -> Result<SideFiles, FolderError> {
        let mut files = self.side_files.clone();
        if let Some(tokens) = &self.added_tokens {
            files.add_tokens(tokens)?;
            files.set_vocabulary(self.vocabulary())?;
        }
        files.add_stop_tokens(&self.stop_tokens)?;
        Ok(files)
    }
}

/// Extends `table` to `rows` rows. Each new row is the mean of the old ones, so that a new token
/// takes little probability from the others (Hewitt, 2021).
fn grown(table: &Stored, rows: usize) -> Stored {
    if table.shape()[0] == rows {
        return table.clone();
    }
    let mut values = table.floats();
    let mean = values.mean_axis(Axis(0)).expect("no tensor is empty");
    for _ in table.shape()[0]..rows {
        values.push(Axis(0), mean.view()).expect("it is as wide as a row");
    }
    Stored::encode(&Tensor::F32(values))
}
