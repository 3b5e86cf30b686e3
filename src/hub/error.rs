//! What can be wrong with a Hugging Face model, or with getting it.

use std::io;
use std::path::{Path, PathBuf};

use miette::Diagnostic;
use thiserror::Error;

use crate::names::listed;
use crate::tensor::Shape;
use crate::tensor::file::FileError;

pub(super) type Result<T, E = HubError> = std::result::Result<T, E>;

#[derive(Debug, Error, Diagnostic)]
pub enum HubError {
    #[error("`{0}` is not the name of a model on the Hugging Face hub")]
    #[diagnostic(help(
        "a name looks like `openai-community/gpt2`; for a folder, set `model.path` instead"
    ))]
    Name(String),

    #[error("`{0}` is not the name of a revision")]
    #[diagnostic(help("`model.revision` is a branch, a tag or a commit's hash"))]
    Revision(String),

    #[error("cannot fetch {file} of `{model}` at `{revision}`: {refusal}")]
    #[diagnostic(forward(refusal))]
    Fetch { model: String, revision: String, file: String, refusal: Refusal },

    #[error("cannot write {path} in the hub's cache: {cause}")]
    #[diagnostic(help("make room there, or point `HF_HUB_CACHE` at another folder"))]
    Cache { path: PathBuf, cause: io::Error },

    #[error("{model} has no config.json")]
    #[diagnostic(help(
        "troupe needs a whole model as `save_pretrained` writes it, not a GGUF file or an adapter"
    ))]
    NoConfig { model: String },

    #[error("cannot read {path}: {cause}")]
    #[diagnostic(help("if it is missing, cut short or damaged, copy or download it again"))]
    Read { path: PathBuf, cause: String },

    #[error("{path}: `{key}` is {found}, but must be {needed}")]
    #[diagnostic(help("correct it, or copy the file again from the original model"))]
    Key { path: PathBuf, key: String, found: String, needed: String },

    #[error("{path}: `{key}` is {found}, which troupe does not implement")]
    #[diagnostic(help("{help}"))]
    Unsupported { path: PathBuf, key: String, found: String, help: String },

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
    #[diagnostic(help("config.json and the weights must come from the same unquantised model"))]
    Misshapen { folder: PathBuf, name: String, found: String, needed: Shape },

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

/// Why the hub did not give a file.
#[derive(Clone, Debug, PartialEq, Eq, Error, Diagnostic)]
pub enum Refusal {
    #[error("the model is gated")]
    #[diagnostic(help(
        "accept its terms on its page on the hub, and set `HF_TOKEN` to a token of that account"
    ))]
    Gated,

    #[error("the hub has no such model, or it is private")]
    #[diagnostic(help(
        "check the name; a private model needs a valid token in `HF_TOKEN`, or `hf auth login`"
    ))]
    NoModel,

    #[error("the model has no such revision")]
    #[diagnostic(help("`model.revision` is one of its branches, tags or commits"))]
    NoRevision,

    #[error("the model has no such file")]
    #[diagnostic(help("check its list of files on the hub"))]
    NoFile,

    /// Mirrors do not say what it is that they lack.
    #[error("the hub has no such model, revision or file")]
    #[diagnostic(help("check the name and `model.revision`; a private model needs `HF_TOKEN`"))]
    NotFound,

    #[error("the cache lacks it, and `HF_HUB_OFFLINE` or `TRANSFORMERS_OFFLINE` is set")]
    #[diagnostic(help("unset it for one run, or point `HF_HUB_CACHE` at a cache that has it"))]
    Offline,

    #[error("`HF_ENDPOINT` is `{0}`, which is not a URL")]
    #[diagnostic(help("write it as in `https://huggingface.co`"))]
    Endpoint(String),

    #[error("`{0}` does not name a proxy that troupe can use")]
    #[diagnostic(help(
        "it takes `http://` and `socks5://`; `NO_PROXY` lists the hosts that need none"
    ))]
    Proxy(&'static str),

    #[error("it arrived twice with another size or hash than the hub lists")]
    #[diagnostic(
        code(transient),
        help("nothing was kept; check any proxy, or the mirror in `HF_ENDPOINT`")
    )]
    Damaged,

    #[error("{0}")]
    #[diagnostic(
        code(transient),
        help(
            "check the network, and `HF_ENDPOINT` if you use a mirror; the same command carries on \
         from what has arrived"
        )
    )]
    Network(String),
}

fn instead(spare: &[String]) -> String {
    if spare.is_empty() { String::new() } else { format!(", and hold {} instead", listed(spare)) }
}

pub(super) fn unreadable<E: ToString>(path: &Path) -> impl FnOnce(E) -> HubError {
    move |cause| HubError::Read { path: path.into(), cause: cause.to_string() }
}
