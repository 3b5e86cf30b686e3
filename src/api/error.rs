//! The one error of the library.

use std::fmt;

use miette::Report;

use crate::format::printable;

/// The result of everything that can fail here.
pub type Result<T> = std::result::Result<T, Error>;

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

/// With its help, and not wrapped or boxed, so that names and paths can be searched for and copied.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self}")?;
        self.help().map_or(Ok(()), |help| write!(f, "\n  help: {help}"))
    }
}

impl std::error::Error for Error {}
