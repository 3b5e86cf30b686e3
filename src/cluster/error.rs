//! What can keep a job's processes from working together.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use humantime::format_duration;
use miette::Diagnostic;
use thiserror::Error;

pub type Result<T> = std::result::Result<T, ClusterError>;

const SHARED_FOLDER: &str = "every process must be given the same run folder, on a file system \
    that all the machines share; see also what the other processes said";

#[derive(Debug, Error, Diagnostic)]
pub enum ClusterError {
    #[error("the launcher's variable {name} is {value}, but must be {wanted}")]
    #[diagnostic(help("start troupe with `torchrun --no-python` or `srun`, or else unset it"))]
    Variable { name: &'static str, value: String, wanted: String },
    #[error("cannot start the thread that talks to the other processes: {0}")]
    Start(io::Error),
    #[error(
        "cannot listen for the other processes of a job whose first machine is {host}: {cause}"
    )]
    Listen { host: String, cause: io::Error },
    #[error("cannot meet the other processes in {}: {cause}", path.display())]
    Folder { path: PathBuf, cause: io::Error },
    #[error("rank {ranks} did not join within {}", format_duration(*waited))]
    #[diagnostic(help("{SHARED_FOLDER}"))]
    Absent { ranks: String, waited: Duration },
    #[error("rank 0 did not answer in {} within {}: {cause}", path.display(), format_duration(*waited))]
    #[diagnostic(help("{SHARED_FOLDER}"))]
    Unanswered { path: PathBuf, waited: Duration, cause: io::Error },
    #[error("cannot reach {member} at {address}: {cause}")]
    #[diagnostic(help("the machines must be able to connect to each other on any port"))]
    Unreachable { member: String, address: String, cause: io::Error },
    #[error("{member} {mismatch}")]
    #[diagnostic(help("start the same troupe everywhere, with one launcher and one command"))]
    Mismatch { member: String, mismatch: String },
    #[error("{member} did not connect its stages within {}", format_duration(*waited))]
    Unlinked { member: String, waited: Duration },
    #[error("rank {0} sent a malformed message")]
    #[diagnostic(help("start the same build of troupe everywhere"))]
    Malformed(usize),
    /// The job's [`Ending`](super::Ending) says why.
    #[error("the job ended before the other processes had done their part")]
    Ended,
}

impl ClusterError {
    /// Whether the same command may well work next time.
    pub fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::Absent { .. }
                | Self::Unanswered { .. }
                | Self::Unreachable { .. }
                | Self::Unlinked { .. }
        )
    }
}
