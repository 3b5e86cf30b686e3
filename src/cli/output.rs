//! What a command gives back: text on stdout, or a failure.

use std::fmt::Display;
use std::io::{self, Write};

use miette::miette;

use crate::format::printable;
use crate::runner::{Failure, failed};

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// Prints a line of a command's result, made [`printable`].
pub fn print(result: impl Display) -> Result {
    has_reader(writeln!(io::stdout(), "{}", printable(result))).map(drop)
}

/// Whether stdout still has a reader, given how a write to it ended. A reader that has gone, such as
/// `head`, is not an error.
pub fn has_reader(written: io::Result<()>) -> Result<bool> {
    match written {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(failed(miette!("cannot write to stdout: {error}"))),
    }
}
