//! Pieces of the messages and summaries that describe data.

use std::path::{Path, PathBuf};

use crate::names::listed;

/// The start of a word from a file, fit for a message.
pub fn quoted(word: &str) -> String {
    word[..word.floor_char_boundary(40)].escape_debug().to_string()
}

/// Each by its name and that of its folder, and cut short if there are many.
pub fn listed_files(files: &[PathBuf]) -> String {
    listed(files.iter().map(|file| {
        let top = file.ancestors().nth(2).unwrap_or(Path::new(""));
        file.strip_prefix(top).unwrap_or(file).to_string_lossy()
    }))
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
