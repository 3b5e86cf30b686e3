//! Reads a file of any text format as examples.

use std::ops::ControlFlow;
use std::path::Path;

use tokenizers::Tokenizer;

use super::example::{Example, Remarks};
use super::passages::{ExampleSink, PASSAGE_BYTES, passages};
use crate::data::error::DataError;
use crate::data::files::Format;
use crate::data::read::{ColumnNames, Row, Wanted, error_at, input, rows};

/// Gives `sink` each example of a file, and says what else the file holds. The tokenizer says where
/// a long text may be cut.
pub fn examples(
    path: &Path,
    known: &ColumnNames,
    tokenizer: &Tokenizer,
    sink: ExampleSink,
) -> Result<Remarks, DataError> {
    let mut remarks = Remarks::default();
    if Format::of(path) == Some(Format::Plain) {
        passages(path, input(path)?, tokenizer, PASSAGE_BYTES, sink)?;
        return Ok(remarks);
    }
    rows(path, Wanted::Examples(known), &mut |line, Row { names, cells, .. }| {
        let example = Example::new(names, cells, known, &mut remarks);
        let example = example.map_err(|flaw| error_at(path, line, flaw))?;
        example.map_or(Ok(()), |example| sink(line, example)).map(ControlFlow::Continue)
    })?;
    Ok(remarks)
}
