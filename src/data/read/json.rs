//! JSON objects, one after another or in an array, however they are spread over lines.

use std::io::{self, BufRead, Read};
use std::path::Path;

use minijinja::Value;
use serde::Deserialize;

use super::cell::entries;
use super::input::{
    BYTE_ORDER_MARK, FileInput, ROW_LIMIT_BYTES, error_at, line_breaks, read_failure, too_large,
};
use super::row::{Row, RowSink};
use crate::data::error::{DataError, Flaw};

const ADVICE: &str = "the file must be UTF-8, with a JSON object on each line or an array of them; \
    JSON has no `NaN`, comments or single quotes";

pub fn read(path: &Path, input: FileInput, sink: RowSink) -> Result<(), DataError> {
    let mut rows = JsonRows { input, line: 1, is_in_array: false };
    while rows.advance().map_err(|flaw| error_at(path, rows.line, flaw))? {
        let line = rows.line;
        let object = rows.parse().map_err(|flaw| error_at(path, line, flaw))?;
        let (names, cells): (Vec<_>, _) = entries(&object).unzip();
        if sink(line, Row { names: &names, cells, has_semicolons: false })?.is_break() {
            break;
        }
    }
    Ok(())
}

struct JsonRows {
    input: FileInput,
    line: u64,
    is_in_array: bool,
}

impl JsonRows {
    /// Moves to the start of the next row, if there is one.
    fn advance(&mut self) -> Result<bool, Flaw> {
        for _ in 0..ROW_LIMIT_BYTES {
            let next =
                self.input.fill_buf().map_err(|cause| read_failure(&cause))?.first().copied();
            match (next, self.is_in_array) {
                (None, false) => return Ok(false),
                (None, true) => return Err(Flaw::new("the file ends within its array", ADVICE)),
                (Some(b'{'), _) => return Ok(true),
                (Some(b'['), false) | (Some(b']'), true) => self.is_in_array ^= true,
                (Some(b'\n'), _) => self.line += 1,
                (Some(b' ' | b'\t' | b'\r' | b','), _) => {}
                // Files that were concatenated keep their byte order marks.
                (Some(byte), _) if BYTE_ORDER_MARK.contains(&byte) => {}
                (Some(byte), _) => {
                    let what = format!("a row starts with `{}`, not `{{`", byte.escape_ascii());
                    return Err(Flaw::new(what, ADVICE));
                }
            }
            self.input.consume(1);
        }
        Err(too_large())
    }

    /// Parses one row. The parser reads nothing past the object's closing brace.
    fn parse(&mut self) -> Result<Value, Flaw> {
        let mut row = self.take(ROW_LIMIT_BYTES);
        let parsed = Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut row));
        parsed.map_err(|error| {
            // The parser counts lines from the row's first.
            let message = error.to_string();
            let (cause, _) = message.rsplit_once(" at line ").unwrap_or((&message, ""));
            let column = error.column();
            let what = match error.line() {
                _ if row.limit() == 0 => return too_large(),
                _ if error.is_io() => return read_failure(&error.into()),
                _ if error.is_eof() => "the file ends within this row".into(),
                1 => format!("the row is not valid JSON: {cause}, at its byte {column}"),
                line => format!("the row is not valid JSON: {cause}, {} line(s) on", line - 1),
            };
            Flaw::new(what, ADVICE)
        })
    }
}

impl Read for JsonRows {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.line += line_breaks(&buffer[..count]);
        Ok(count)
    }
}
