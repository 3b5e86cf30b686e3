//! A file's bytes as the readers take them, and the errors that the readers share.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use super::compressed;
use crate::data::error::{DataError, Flaw};
use crate::data::files::{Compression, Place};

/// The most that one row of a file may take.
pub const ROW_LIMIT_BYTES: u64 = 16 << 20;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A file's content, decompressed if need be, and without its byte order mark.
pub type FileInput = BufReader<Box<dyn io::Read>>;

pub fn input(path: &Path) -> Result<FileInput, DataError> {
    open(path).map_err(DataError::unreadable(path))
}

fn open(path: &Path) -> io::Result<FileInput> {
    let file = File::open(path)?;
    let mut input: FileInput = BufReader::new(match Compression::of(path) {
        Some(compression) => compressed::decompressed(file, compression)?,
        None => Box::new(file),
    });
    if input.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        input.consume(BYTE_ORDER_MARK.len());
    }
    Ok(input)
}

pub fn line_breaks(text: &[u8]) -> u64 {
    text.iter().filter(|&&byte| byte == b'\n').count() as u64
}

/// The error for a `flaw` at this line of a file.
pub fn error_at(path: &Path, line: u64, flaw: Flaw) -> DataError {
    flaw.at(Place::in_file(path, line))
}

pub fn too_large() -> Flaw {
    Flaw::new(
        format!("the row is past the limit of {} MiB", ROW_LIMIT_BYTES >> 20),
        "look for a quote that is never closed; a long text can go in a .txt file, of any size",
    )
}

/// For an error of a [`FileInput`], which may be the limit on how far a compressed file expands.
pub fn read_failure(cause: &io::Error) -> Flaw {
    match cause.kind() {
        io::ErrorKind::FileTooLarge => {
            Flaw::new(cause.to_string(), "if the file is sound, decompress it first")
        }
        _ => unreadable(cause),
    }
}

pub fn unreadable(cause: impl std::fmt::Display) -> Flaw {
    Flaw::new(cause.to_string(), "the file must be whole, and its text UTF-8: save it again so")
}
