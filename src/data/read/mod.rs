//! Files to rows or examples, one at a time, so that no file need fit in memory.

mod cell;
mod compressed;
mod csv;
mod expansion;
mod input;
mod json;
mod notation;
mod parquet;
mod row;
mod text_columns;

use std::path::Path;

use super::error::DataError;
use super::files::Format;
pub use cell::{
    boolean, canonical, entries, field, flag, is_blank, items, parsed, text, with_field,
    without_field,
};
pub use expansion::{Allowance, FREE_ARRAY_BYTES, FREE_TABLE_BYTES, VALUE_BYTES, check_row_size};
pub use input::{Input, ROW_LIMIT_BYTES, breaks, broken, input, unreadable};
pub use notation::{Mark, Misread, Notation, is_number, truth};
use row::RowSink;
pub use row::{Row, Wanted};
pub use text_columns::{
    ABOUT_TOKENS, ColumnNames, Layout, MASKS, MEDIA, PREFERENCES, SWITCHES, VERDICTS, suffice,
    twice, unknown_columns,
};

/// Gives `sink` each row of a file, with at least those of the `wanted` columns that it has.
pub fn rows(path: &Path, wanted: Wanted, sink: RowSink) -> Result<(), DataError> {
    match Format::of(path) {
        Some(Format::Json) => json::read(path, input(path)?, sink),
        Some(Format::Table(separator)) => csv::read(path, input(path)?, separator, wanted, sink),
        Some(Format::Parquet) => parquet::read(path, wanted, sink),
        other => unreachable!("{other:?} holds no rows"),
    }
}
