//! A row as every format gives it, and the columns that a reader is asked for.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use minijinja::Value;

use super::cell::canonical;
use super::text_columns::ColumnNames;
use crate::data::error::DataError;

/// Takes a row and the line that it starts on, and says whether to go on.
pub type RowSink<'a> = &'a mut dyn FnMut(u64, Row) -> Result<ControlFlow<()>, DataError>;

/// A cell for each of some named columns.
pub struct Row<'a> {
    pub names: &'a [String],
    pub cells: Vec<Value>,
    /// Whether semicolons separate the cells, as they do where the decimal mark is a comma.
    pub has_semicolons: bool,
}

/// The columns to look for, by their canonical names. They let a reader tell a header from a title,
/// and skip decoding the other columns.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// The columns that make an example of text.
    Examples(&'a ColumnNames),
    /// Every column. The names are only a hint: a header is likely to have one of them.
    All(&'a BTreeSet<String>),
    /// Exactly these columns.
    Only(&'a BTreeSet<String>),
}

impl Wanted<'_> {
    pub(super) fn includes(self, column: &str) -> bool {
        match self {
            Self::Examples(known) => known.meaning(column).is_some(),
            Self::All(_) => true,
            Self::Only(names) => names.contains(&canonical(column)),
        }
    }

    /// Whether a header with these `columns` has what is wanted.
    pub(super) fn is_among<'a>(self, columns: impl IntoIterator<Item = &'a str>) -> bool {
        let known = |columns: &mut dyn Iterator<Item = &str>| {
            BTreeSet::from_iter(columns.map(canonical).filter(|name| !name.is_empty()))
        };
        match self {
            Self::Examples(known) => !known.layouts_of(columns).is_empty(),
            Self::All(names) => {
                let known = known(&mut columns.into_iter());
                known.len() > 1 && !names.is_disjoint(&known)
            }
            Self::Only(names) => names.is_subset(&known(&mut columns.into_iter())),
        }
    }
}
