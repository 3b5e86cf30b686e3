//! What is wrong with a row.

use std::fmt::Display;

use crate::data::DataError;

/// What is wrong with a row, told by code that does not know where the row is.
#[derive(Debug)]
pub struct Flaw {
    what: String,
    advice: &'static str,
}

impl Flaw {
    pub fn new(what: impl Into<String>, advice: &'static str) -> Self {
        Self { what: what.into(), advice }
    }

    /// For one that reads as the end of a sentence about a column.
    pub fn about(self, column: String) -> Self {
        Self { what: format!("`{column}` {}", self.what), ..self }
    }

    pub fn within(self, part: String) -> Self {
        Self { what: format!("{part}: {}", self.what), ..self }
    }

    pub fn at(self, place: impl Display) -> DataError {
        DataError::at(place, self.what, self.advice)
    }
}

/// The start of a word from a file, fit for a message.
pub fn quoted(word: &str) -> String {
    word[..word.floor_char_boundary(40)].escape_debug().to_string()
}
