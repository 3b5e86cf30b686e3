//! What can go wrong in fetching files from the hub.

use std::io;
use std::path::PathBuf;

use miette::Diagnostic;
use thiserror::Error;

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

    #[error(transparent)]
    #[diagnostic(transparent)]
    NoConfig(#[from] NoConfig),
}

/// A model, on the hub or in a local folder, lacks the one file that every model has.
#[derive(Debug, Error, Diagnostic)]
#[error("{model} has no config.json")]
#[diagnostic(help(
    "troupe needs a whole model as `save_pretrained` writes it, not a GGUF file or an adapter"
))]
pub struct NoConfig {
    pub model: String,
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

    /// A bare 404, as from a mirror, which does not say what is missing.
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
