//! Pieces of the messages and summaries that describe data.

use std::path::{Path, PathBuf};

use crate::names::listed;

/// The start of a word from a file, escaped so that a message can show it.
pub fn quoted(word: &str) -> String {
    word[..word.floor_char_boundary(40)].escape_debug().to_string()
}

/// A list of `files` for a message, each by its name and its folder's. A long list is cut short.
pub fn listed_files(files: &[PathBuf]) -> String {
    listed(files.iter().map(|file| {
        let top = file.ancestors().nth(2).unwrap_or(Path::new(""));
        file.strip_prefix(top).unwrap_or(file).to_string_lossy()
    }))
}

/// `1 row`, or `2 rows`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
