//! What can be wrong with a model's config.

use std::path::{Path, PathBuf};

use miette::Diagnostic;
use thiserror::Error;

pub(super) type Result<T, E = ConfigError> = std::result::Result<T, E>;

#[derive(Debug, Error, Diagnostic)]
pub enum ConfigError {
    #[error("cannot read {path}: {cause}")]
    #[diagnostic(help("if it is missing, cut short or damaged, copy or download it again"))]
    Read { path: PathBuf, cause: String },

    #[error("{path}: `{key}` is {found}, but must be {needed}")]
    #[diagnostic(help("correct it, or copy the file again from the original model"))]
    Key { path: PathBuf, key: String, found: String, needed: String },

    #[error("{path}: `{key}` is {found}, which troupe does not implement")]
    #[diagnostic(help("{help}"))]
    Unsupported { path: PathBuf, key: String, found: String, help: String },
}

pub fn unreadable<E: ToString>(path: &Path) -> impl FnOnce(E) -> ConfigError {
    move |cause| ConfigError::Read { path: path.into(), cause: cause.to_string() }
}
