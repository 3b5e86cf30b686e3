//! What can be wrong with a model, or with what a job asks of it.

use std::io;
use std::path::{Path, PathBuf};

use miette::Diagnostic;
use thiserror::Error;

use super::{folder, onnx};
use crate::data;
use crate::names::Unmatched;
use crate::tensor::FileChanged;
use crate::tensor::file::FileError;

#[derive(Debug, Error, Diagnostic)]
pub enum ModelError {
    /// The job asks for something that this model cannot do.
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

pub(super) fn unfit(what: impl Into<String>, advice: impl Into<String>) -> ModelError {
    ModelError::Unfit { what: what.into(), advice: advice.into() }
}

pub(super) fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> ModelError {
    move |cause| ModelError::Unwritable { path: path.into(), cause }
}
