//! Why a job cannot be set up to run.

use miette::Diagnostic;
use thiserror::Error;

use crate::names::Unmatched;
use crate::plan::PlanError;
use crate::problem::ProblemError;
use crate::runtime::TrainError;

#[derive(Debug, Error, Diagnostic)]
pub enum SetupError {
    #[error(transparent)]
    #[diagnostic(transparent)]
    Problem(#[from] ProblemError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Glob(#[from] Unmatched),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Plan(#[from] PlanError),
    #[error("`pipeline.measure` could not time the job: {0}")]
    Unmeasured(#[from] Box<TrainError>),
}
