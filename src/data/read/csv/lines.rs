//! The lines of a CSV file, whichever way they end.

use std::io::{self, BufRead, Read};

use crate::data::error::Flaw;
use crate::data::read::input::{
    FileInput, ROW_LIMIT_BYTES, line_breaks, read_failure, too_large, unreadable,
};

/// The separators that are tried, starting with those that cells seldom hold.
pub const SEPARATORS: &[u8] = b"\t;|,";

/// How long a line at the top of a file may grow by line breaks within quotes.
const QUOTED_LINE_BYTES: usize = 1 << 16;

/// The first lines of a file, among which is its header.
pub struct TopLines<'a> {
    input: &'a mut FileInput,
    pub lines: Vec<CsvLine>,
    /// Whether a line has ended in CR alone, as they do from Excel for Mac.
    pub ends_in_cr: bool,
}

/// A row's text, which has LF for every line break, within quotes and at its end.
pub struct CsvLine {
    pub text: String,
    /// The number of the file's line on which the row ends.
    pub number: u64,
}

impl<'a> TopLines<'a> {
    pub fn new(input: &'a mut FileInput) -> Self {
        Self { input, lines: Vec::new(), ends_in_cr: false }
    }

    pub fn last_number(&self) -> u64 {
        self.lines.last().map_or(0, |line| line.number)
    }

    /// All that has been read past the line with this `number`.
    pub fn below(&self, number: u64) -> String {
        let below = self.lines.iter().filter(|line| line.number > number);
        let text = String::from_iter(below.map(|line| &*line.text));
        if self.ends_in_cr { text.replace('\r', "\n") } else { text }
    }

    pub fn read_line(&mut self) -> Result<(), Flaw> {
        let mut bytes = Vec::new();
        let mut is_quoted = false;
        while let Some(mut byte) = self.next_if(|_| true)? {
            if bytes.len() as u64 == ROW_LIMIT_BYTES {
                return Err(too_large());
            }
            // Which separator the file has is not known yet, so a cell may start after any.
            let may_open = |before: &u8| SEPARATORS.contains(before) || *before == b'"';
            is_quoted ^= byte == b'"' && (is_quoted || bytes.last().is_none_or(may_open));
            let ends_here = !is_quoted || bytes.len() > QUOTED_LINE_BYTES;
            if byte == b'\r' {
                // Python on Windows writes CR CR LF, unless it is told not to.
                while !is_quoted && self.next_if(|next| next == b'\r')?.is_some() {}
                let is_alone = self.next_if(|next| next == b'\n')?.is_none();
                self.ends_in_cr |= is_alone && !is_quoted;
                byte = if is_alone && is_quoted { byte } else { b'\n' };
            }
            bytes.push(byte);
            if byte == b'\n' && ends_here {
                break;
            }
        }
        let number = self.last_number() + line_breaks(&bytes).max(1);
        let text = String::from_utf8(bytes).map_err(|error| unreadable(error.utf8_error()))?;
        self.lines.push(CsvLine { text, number });
        Ok(())
    }

    fn next_if(&mut self, is_wanted: impl Fn(u8) -> bool) -> Result<Option<u8>, Flaw> {
        let next = self.input.fill_buf().map_err(|cause| read_failure(&cause))?.first().copied();
        Ok(next.filter(|&byte| is_wanted(byte)).inspect(|_| self.input.consume(1)))
    }
}

/// Input in which CR, with or without an LF after it, reads as LF.
pub struct CrAsLf {
    input: FileInput,
    follows_cr: bool,
}

impl CrAsLf {
    pub fn new(input: FileInput) -> Self {
        Self { input, follows_cr: false }
    }
}

impl Read for CrAsLf {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.input.read(buffer)?;
            let mut kept = 0;
            for at in 0..read {
                let byte = buffer[at];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(byte != b'\n' || !self.follows_cr);
                self.follows_cr = byte == b'\r';
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}
