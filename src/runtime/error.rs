//! What can be wrong with a job before its first step, and what can go wrong after.

use std::path::PathBuf;
use std::time::Duration;

use miette::Diagnostic;
use thiserror::Error;

use crate::cluster::ClusterError;
use crate::data::DataError;
use crate::device::DeviceError;
use crate::model::ModelError;
use crate::run::RunError;

const AFTER_BAD_NUMBERS: &str = "those steps changed no checkpoint; try a lower `optimizer.lr` or \
    an `optimizer.clip_norm`, with `--accept-changes` or with `--from RUN@STEP --out NEW_FOLDER`";

#[derive(Debug, Error, Diagnostic)]
pub enum TrainError {
    #[error("{stage} failed during {activity}: {cause}")]
    Stage {
        stage: String,
        activity: String,
        cause: String,
        #[help]
        advice: Option<String>,
    },
    #[error("{stage} panicked during {activity}: {message}")]
    #[diagnostic(help("this is a bug in troupe; the same command resumes"))]
    Panicked { stage: String, activity: String, message: String },
    #[error("no stage has got any further for {}:\n{waits}", humantime::format_duration(*timeout))]
    #[diagnostic(help(
        "the same command resumes; if one pass can take this long, raise `pipeline.timeout`"
    ))]
    Stalled { timeout: Duration, waits: String },
    #[error(
        "signal {signal} arrived, but no checkpoint can be saved, since no stage has got any further for {}:\n{waits}",
        humantime::format_duration(*silence)
    )]
    #[diagnostic(help("the same command resumes from the newest checkpoint"))]
    Unresponsive { signal: i32, silence: Duration, waits: String },
    #[error(
        "the loss or its gradient was not finite for {count} steps in a row, up to step {step}; {cause}"
    )]
    #[diagnostic(help("{AFTER_BAD_NUMBERS}"))]
    Diverged { count: u32, step: u64, cause: String },
    #[error("`{name}` is not finite after step {step}, so that step was not saved")]
    #[diagnostic(help("{AFTER_BAD_NUMBERS}"))]
    Overflowed { step: u64, name: String },
    #[error("{} holds `{name}` as {found}, but the model needs {needed}", checkpoint.display())]
    Misfit { checkpoint: PathBuf, name: String, found: String, needed: String },
    #[error("`model.quantize` would round `{name}`, which the checkpoint has trained")]
    #[diagnostic(help(
        "export that checkpoint with `troupe export`, and name the result in `model.path`"
    ))]
    QuantizesTrained { name: String },
    #[error("the pipeline was stopped by an earlier failure")]
    Cancelled,
    #[error(transparent)]
    #[diagnostic(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Checkpoint(#[from] RunError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Model(#[from] ModelError),
}
