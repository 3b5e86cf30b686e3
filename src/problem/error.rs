//! What can be wrong with a model, its data and its loss together.

use miette::Diagnostic;
use thiserror::Error;

use crate::data::DataError;
use crate::model::ModelError;
use crate::names::Unmatched;

#[derive(Debug, Error, Diagnostic)]
pub enum ProblemError {
    /// The job, the model and the data are each sound, but do not fit together.
    #[error("{what}")]
    Unfit {
        what: String,
        #[help]
        advice: String,
    },
    #[error(transparent)]
    #[diagnostic(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Glob(#[from] Unmatched),
}

pub fn unfit(what: impl Into<String>, advice: impl Into<String>) -> ProblemError {
    ProblemError::Unfit { what: what.into(), advice: advice.into() }
}
