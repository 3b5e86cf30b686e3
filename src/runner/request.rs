//! What a runner is asked to train, and where.

use super::origin::RunOrigin;
use crate::job::JobSource;
use crate::run::RunFolder;

/// A job and its run folder, with the options of `troupe train`.
#[derive(Clone, Debug)]
pub struct RunRequest {
    pub job: JobSource,
    pub folder: RunFolder,
    /// Another run's checkpoint to start from, while the folder has none of its own.
    pub origin: Option<RunOrigin>,
    /// Whether to carry the run on although its job or its data has changed.
    pub accepts_changes: bool,
    /// Whether to write what each stage does when to trace.json.
    pub traces: bool,
}

impl RunRequest {
    /// Trains `job` in `folder`, from that folder's newest checkpoint if it has one.
    pub fn new(job: JobSource, folder: RunFolder) -> Self {
        Self { job, folder, origin: None, accepts_changes: false, traces: false }
    }
}
