//! What became of the rows of some text files.

use std::fmt;

use crate::data::phrases::counted;

/// What became of the rows of some files, and the rows that training gets from them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Report {
    /// How many rows were read. A text file counts as one, and a flat token file as none.
    pub read: u64,
    pub dropped: u64,
    pub split: u64,
    pub truncated: u64,
    pub without_targets: u64,
    pub rows: u64,
    pub length: u64,
    /// How many of the rows' tokens are not padding.
    pub tokens: u64,
    pub targets: u64,
    /// The tokens that follow the last whole window.
    pub leftover: u64,
}

impl Report {
    /// A clause that counts the rows that were read, dropped, cut, or left without targets.
    pub(crate) fn row_counts(&self) -> String {
        let cut = [(self.split, "split"), (self.truncated, "truncated")];
        let cut = cut.iter().filter(|(count, _)| *count > 0);
        let cut: String = cut.map(|(count, how)| format!("{count} {how}, ")).collect();
        let Self { dropped, without_targets, .. } = self;
        let read = counted(self.read, "row");
        let dropped = format!("{dropped} dropped as too long");
        format!("{read} read, {dropped}, {cut}{without_targets} left without targets")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.read > 0 {
            write!(f, "{}; ", self.row_counts())?;
        }
        let full = 100.0 * self.tokens as f64 / (self.rows * self.length) as f64;
        let rows = counted(self.rows, "row");
        let length = self.length;
        let targets = self.targets;
        write!(f, "{rows} of {length} tokens, {full:.1}% full, with {targets} targets")?;
        match self.leftover {
            0 => Ok(()),
            count => write!(f, "; the last {count} tokens fill no window, and are left out"),
        }
    }
}
