//! The one error of the library and the commands, and the exit status that it leads to.

use std::fmt;

use miette::Report;

use crate::cluster::{ClusterError, Ending};
use crate::format::printable;
use crate::runtime::TrainError;
use crate::train::Outcome;

/// The result of everything that can fail here.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the words that the `troupe` command would use.
pub struct Error(Report);

impl Error {
    /// What to do about it, if that is known.
    pub fn help(&self) -> Option<String> {
        self.0.help().map(printable)
    }

    /// Whether nothing is wrong with the job, and the same call may succeed later, as when the hub
    /// is busy. Such errors have the diagnostic code `transient`.
    pub fn is_transient(&self) -> bool {
        self.0.code().is_some_and(|code| code.to_string() == "transient")
    }
}

#[doc(hidden)]
impl<E: Into<Report>> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

/// The error, and then those of its causes that it does not already state.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let causes = self.0.chain().map(printable);
        let add = |text: String, cause| {
            if text.contains(&cause) { text } else { format!("{text}: {cause}") }
        };
        f.write_str(&causes.reduce(add).unwrap_or_default())
    }
}

/// The error and its help. The text is not wrapped or boxed, so that names and paths can be searched
/// for and copied.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self}")?;
        self.help().map_or(Ok(()), |help| write!(f, "\n  help: {help}"))
    }
}

impl std::error::Error for Error {}

/// An error, and whether the job is to blame for it.
#[derive(Debug)]
pub enum Failure {
    /// The job, the model or the data cannot be used. Any error is this, unless it is marked.
    Unusable(Error),
    /// Something went wrong after the work began, or may go right on another try.
    Failed(Error),
}

/// Marks an error as one that does not show the job to be unusable.
pub fn failed(error: impl Into<Error>) -> Failure {
    Failure::Failed(error.into())
}

impl Failure {
    pub fn error(&self) -> &Error {
        let (Self::Unusable(error) | Self::Failed(error)) = self;
        error
    }

    /// A process that is late or out of reach does not make the job unusable.
    pub(super) fn to_meet(error: ClusterError) -> Self {
        if error.may_pass() { failed(error) } else { error.into() }
    }

    /// Stages that cannot start mostly show a job that is of no use on these devices.
    pub(super) fn to_start(error: TrainError) -> Self {
        match error {
            TrainError::Panicked { .. } | TrainError::Stalled { .. } => failed(error),
            TrainError::Cluster(error) => Self::to_meet(error),
            unusable => unusable.into(),
        }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        if error.is_transient() { Self::Failed(error) } else { Self::Unusable(error) }
    }
}

/// The exit status and the last message of a process whose work came to `result`.
pub fn ending_of(result: Result<Outcome, Failure>) -> Ending {
    let status = match &result {
        Ok(Outcome::Finished | Outcome::Stopped) => 0,
        Ok(Outcome::Signalled(signal)) => 128 + signal,
        Err(Failure::Failed(_)) => 1,
        Err(Failure::Unusable(_)) => 2,
    };
    Ending { status, failure: result.err().map(|failure| format!("{:?}", failure.error())) }
}
