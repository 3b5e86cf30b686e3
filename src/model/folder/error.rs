//! What can be wrong with a model's folder, or with fetching or writing one.

use std::io;
use std::path::PathBuf;

use miette::Diagnostic;
use thiserror::Error;

use crate::hub::{HubError, NoConfig};
use crate::model::families::ConfigError;
use crate::names::listed;
use crate::tensor::Shape;
use crate::tensor::file::FileError;

pub(super) type Result<T, E = FolderError> = std::result::Result<T, E>;

#[derive(Debug, Error, Diagnostic)]
pub enum FolderError {
    #[error(transparent)]
    #[diagnostic(transparent)]
    Hub(#[from] HubError),

    #[error(transparent)]
    #[diagnostic(transparent)]
    NoConfig(#[from] NoConfig),

    #[error(transparent)]
    #[diagnostic(transparent)]
    Config(#[from] ConfigError),

    #[error("{model} has no model.safetensors or model.safetensors.index.json")]
    #[diagnostic(help("to train it from scratch, set `model.init = \"random\"`"))]
    NoWeights { model: String },

    #[error("{model} has its weights only as a pickle, {file}, which troupe does not read")]
    #[diagnostic(help(
        "convert it once with transformers, and set `model.path` to the result: \
         `AutoModelForCausalLM.from_pretrained(\"{model}\").save_pretrained(\"converted\")`; \
         save its tokenizer there too"
    ))]
    Pickle { model: String, file: &'static str },

    #[error("{index} names `{file}`, which is not a safetensors file in the model's folder")]
    #[diagnostic(help("save the model again, with its shards beside the index"))]
    Escapes { index: PathBuf, file: String },

    #[error(transparent)]
    #[diagnostic(transparent)]
    File(#[from] FileError),

    #[error("the weights in {folder} lack {}{}", listed(names), instead(spare))]
    #[diagnostic(help("config.json and the weights must come from the same model"))]
    Missing { folder: PathBuf, names: Vec<String>, spare: Vec<String> },

    #[error("the weights in {folder} hold {}, for which the config has no place", listed(names))]
    #[diagnostic(help("config.json and the weights must come from the same language model"))]
    Spare { folder: PathBuf, names: Vec<String> },

    #[error("the weights in {folder} hold `{name}` twice")]
    #[diagnostic(help("save the model again, into an empty folder"))]
    Twice { folder: PathBuf, name: String },

    #[error("`{name}` in {folder} is {found}, but the config needs floats of shape {needed:?}")]
    #[diagnostic(help("config.json and the weights must come from the same model"))]
    Misshapen { folder: PathBuf, name: String, found: String, needed: Shape },

    #[error("cannot read the 4-bit weight `{name}` in {folder}: {problem}")]
    #[diagnostic(help("download the model again, or set `model.quantize` on the unquantised one"))]
    Packed { folder: PathBuf, name: String, problem: String },

    #[error("the config in {folder} ties `lm_head.weight` to `{embedding}`, but the two differ")]
    #[diagnostic(help("to train them apart, set `tie_word_embeddings` to false in config.json"))]
    Untied { folder: PathBuf, embedding: String },

    #[error("cannot store `{name}` in {path}: it is {found}, where {needed:?} is needed")]
    #[diagnostic(help("the weights must come from a run of this same model"))]
    Trained { path: PathBuf, name: String, found: String, needed: Shape },

    #[error("cannot write {path}: {cause}")]
    #[diagnostic(help("check that its folder exists, is writable and has room"))]
    Write { path: PathBuf, cause: io::Error },
}

fn instead(spare: &[String]) -> String {
    if spare.is_empty() { String::new() } else { format!(", and hold {} instead", listed(spare)) }
}
