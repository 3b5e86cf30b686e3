//! What can go wrong with a run folder.

use std::io;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use miette::Diagnostic;
use thiserror::Error;

pub type Result<T, E = RunError> = std::result::Result<T, E>;

#[derive(Debug, Error, Diagnostic)]
pub enum RunError {
    #[error("cannot {action} {path}: {cause}")]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
        #[help]
        advice: Option<&'static str>,
    },

    #[error("{0} already exists, and is neither a run nor an empty folder")]
    #[diagnostic(help("troupe overwrites nothing but its own files: choose another with `--out`"))]
    NotARun(PathBuf),

    #[error("{path} is in use by {owner}")]
    #[diagnostic(help("stop that trainer first, or start another run with `--out`"))]
    InUse { path: PathBuf, owner: String },

    #[error("this trainer no longer holds the lock on {0}")]
    #[diagnostic(help(
        "the folder was removed, or another trainer took over while this one stalled"
    ))]
    LockLost(PathBuf),

    #[error("{path} needs {} of disk, but {} is free", HumanBytes(*needed), HumanBytes(*free))]
    #[diagnostic(help(
        "free some space, lower `checkpoint.keep` or `checkpoint.milestones`, or use another disk with `--out`"
    ))]
    NoRoom { path: PathBuf, needed: u64, free: u64 },

    #[error("{0} holds no checkpoint")]
    #[diagnostic(help(
        "name the folder that `troupe train` wrote, once it has saved a checkpoint"
    ))]
    NoCheckpoint(PathBuf),

    #[error("{path} has no checkpoint at step {step}")]
    #[diagnostic(help("it has checkpoints at the steps {kept:?}"))]
    NoSuchStep { path: PathBuf, step: u64, kept: Vec<u64> },

    #[error("the checkpoint {path} has no tensor named `{name}`")]
    #[diagnostic(help("it was written for another model or optimizer"))]
    NoSuchTensor { path: PathBuf, name: String },

    #[error(transparent)]
    #[diagnostic(help("`RUN@STEP` names an earlier one, and `troupe train` resumes from one"))]
    Damaged(#[from] Damage),

    #[error("no checkpoint in {path} is sound{}", list(damaged))]
    #[diagnostic(help("all are left as they are: restore one, or start another run with `--out`"))]
    NoneSound { path: PathBuf, damaged: Vec<Damage> },

    #[error("the checkpoint {path} has format {format}, and this troupe reads up to {supported}")]
    #[diagnostic(help("install a newer troupe"))]
    NewerFormat { path: PathBuf, format: u64, supported: u64 },

    #[error("the checkpoint {path} holds a state that this troupe cannot use: {cause}")]
    #[diagnostic(help("use the version of troupe that wrote it"))]
    State { path: PathBuf, cause: serde_json::Error },

    #[error("the checkpoint of step {step} was not saved, because share {share} was not written")]
    Incomplete { step: u64, share: usize },

    #[error("the checkpoint of step {step} was not saved: a manifest cannot list {count} tensors")]
    #[diagnostic(help("train fewer tensors, with `model.freeze`"))]
    TooManyTensors { step: u64, count: usize },
}

/// A checkpoint whose files are no longer as they were written.
#[derive(Clone, Debug, Error)]
#[error("the checkpoint {path} is damaged: {why}")]
pub struct Damage {
    pub path: PathBuf,
    pub why: String,
}

fn list(damaged: &[Damage]) -> String {
    damaged.iter().map(|damage| format!("\n{damage}")).collect()
}

/// For `map_err`: says what was being done to which file.
pub(super) fn cannot(action: &'static str, path: &Path) -> impl Fn(io::Error) -> RunError {
    use io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    move |cause| {
        let advice = match cause.kind() {
            StorageFull | QuotaExceeded => Some("free some space, then run the same command"),
            PermissionDenied | ReadOnlyFilesystem => Some("check the folder's permissions"),
            _ => None,
        };
        RunError::Io { action, path: path.into(), cause, advice }
    }
}
