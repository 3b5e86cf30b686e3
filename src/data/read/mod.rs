//! Files to rows or examples, one at a time, so that no file need fit in memory.

mod compressed;
mod json;
mod parquet;
mod plain;
mod table;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::ControlFlow;
use std::path::Path;

use minijinja::Value;
pub use plain::passages;
use tokenizers::Tokenizer;

use super::example::{ColumnNames, Example, Flaw, Remarks, canonical};
use super::format::{Compression, Format};
use super::{DataError, Place};

/// The most that one row of a file may take.
pub const ROW_LIMIT_BYTES: u64 = 16 << 20;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Takes an example and the line that it starts on.
pub type Sink<'a> = &'a mut dyn FnMut(u64, Example) -> Result<(), DataError>;

/// Takes a row and the line that it starts on, and says whether to go on.
pub type RowSink<'a> = &'a mut dyn FnMut(u64, Row) -> Result<ControlFlow<()>, DataError>;

/// A cell for each of some named columns.
pub struct Row<'a> {
    pub names: &'a [String],
    pub cells: Vec<Value>,
    /// Whether semicolons part the cells, as they do where the decimal mark is a comma.
    pub has_semicolons: bool,
}

/// The columns to look for, by their canonical names. They tell a header from a title, and spare
/// the decoding of the others.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// Those that make an [`Example`].
    Examples(&'a ColumnNames),
    /// Every column, of which some may be called so.
    All(&'a BTreeSet<String>),
    Only(&'a BTreeSet<String>),
}

impl Wanted<'_> {
    fn includes(self, column: &str) -> bool {
        match self {
            Self::Examples(known) => known.meaning(column).is_some(),
            Self::All(_) => true,
            Self::Only(names) => names.contains(&canonical(column)),
        }
    }

    fn is_among<'a>(self, columns: impl IntoIterator<Item = &'a str>) -> bool {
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

/// Gives `sink` each example of a file, and says what else the file holds. The tokenizer says where
/// a long text may be cut.
pub fn examples(
    path: &Path,
    known: &ColumnNames,
    tokenizer: &Tokenizer,
    sink: Sink,
) -> Result<Remarks, DataError> {
    let mut remarks = Remarks::default();
    if Format::of(path) == Some(Format::Plain) {
        passages(path, input(path)?, tokenizer, plain::PASSAGE_BYTES, sink)?;
        return Ok(remarks);
    }
    rows(path, Wanted::Examples(known), &mut |line, Row { names, cells, .. }| {
        let example = Example::new(names, cells, known, &mut remarks);
        let example = example.map_err(|flaw| broken(path, line, flaw))?;
        example.map_or(Ok(()), |example| sink(line, example)).map(ControlFlow::Continue)
    })?;
    Ok(remarks)
}

/// Gives `sink` each row of a file, with at least those of the `wanted` columns that it has.
pub fn rows(path: &Path, wanted: Wanted, sink: RowSink) -> Result<(), DataError> {
    match Format::of(path) {
        Some(Format::Json) => json::read(path, input(path)?, sink),
        Some(Format::Table(separator)) => table::read(path, input(path)?, separator, wanted, sink),
        Some(Format::Parquet) => parquet::read(path, wanted, sink),
        other => unreachable!("{other:?} holds no rows"),
    }
}

fn input(path: &Path) -> Result<Input, DataError> {
    open(path).map_err(|cause| DataError::Unreadable { path: path.into(), cause })
}

type Input = BufReader<Box<dyn io::Read>>;

fn open(path: &Path) -> io::Result<Input> {
    let file = File::open(path)?;
    let mut input: Input = BufReader::new(match Compression::of(path) {
        Some(compression) => compressed::decompressed(file, compression)?,
        None => Box::new(file),
    });
    if input.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        input.consume(BYTE_ORDER_MARK.len());
    }
    Ok(input)
}

fn breaks(text: &[u8]) -> u64 {
    text.iter().filter(|&&byte| byte == b'\n').count() as u64
}

fn broken(path: &Path, line: u64, flaw: Flaw) -> DataError {
    flaw.at(Place::in_file(path, line))
}

fn too_large() -> Flaw {
    Flaw::new(
        format!("the row is past the limit of {} MiB", ROW_LIMIT_BYTES >> 20),
        "look for a quote that is never closed; a long text can go in a .txt file, of any size",
    )
}

fn unreadable(cause: impl std::fmt::Display) -> Flaw {
    Flaw::new(cause.to_string(), "the file must be whole, and its text UTF-8: save it again so")
}
