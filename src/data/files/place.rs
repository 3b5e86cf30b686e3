//! Where in a file a row came from.

use std::fmt;
use std::path::Path;

use super::format::Format;

/// A line, a row or a token of a file, whichever its format has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place<'a> {
    pub file: &'a Path,
    /// Lines count from 1, and rows and tokens from 0.
    pub number: u64,
}

impl<'a> Place<'a> {
    pub fn in_file(file: &'a Path, number: u64) -> Self {
        Self { file, number }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let unit = match Format::by_name(self.file) {
            Some(Format::Images) => return self.file.display().fmt(f),
            Some(Format::Safetensors | Format::Npy | Format::Npz | Format::Parquet) | None => "row",
            Some(Format::Tokens) => "token",
            _ => "line",
        };
        write!(f, "{}, {unit} {}", self.file.display(), self.number)
    }
}
