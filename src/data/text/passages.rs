//! Reads a plain text file, which is one document, in passages if it is long.

use std::io::{BufRead, Read};
use std::path::Path;

use tokenizers::Tokenizer;

use super::example::{Example, Passage};
use super::tokenizer::TextCut;
use crate::data::error::{DataError, Flaw};
use crate::data::read::{
    FileInput, ROW_LIMIT_BYTES, error_at, line_breaks, read_failure, unreadable,
};

/// About how much of a file is tokenised at once.
pub const PASSAGE_BYTES: usize = 1 << 20;

/// Takes an example and the line that it starts on.
pub type ExampleSink<'a> = &'a mut dyn FnMut(u64, Example) -> Result<(), DataError>;

/// Gives `sink` the text in passages of about `passage_bytes`, cut where that changes no token.
pub fn passages(
    path: &Path,
    mut input: FileInput,
    tokenizer: &Tokenizer,
    passage_bytes: usize,
    sink: ExampleSink,
) -> Result<(), DataError> {
    let mut passage = Passage::whole(String::new());
    let mut line = 1;
    let mut pending = Vec::new();
    loop {
        let at_end = |passage: &Passage| line + line_breaks(passage.text.as_bytes());
        let read = (&mut input).take(passage_bytes as u64).read_to_end(&mut pending);
        let is_last = read.and_then(|_| input.fill_buf().map(<[u8]>::is_empty));
        let is_last =
            is_last.map_err(|cause| error_at(path, at_end(&passage), read_failure(&cause)))?;

        let whole = if is_last { pending.len() } else { last_character(&pending) };
        let text = str::from_utf8(&pending[..whole]).map_err(|error| {
            let line = at_end(&passage) + line_breaks(&pending[..error.valid_up_to()]);
            error_at(path, line, unreadable("the text is not UTF-8"))
        })?;
        passage.text = (passage.text + text).replace("\r\n", "\n");
        pending.drain(..whole);
        if is_last {
            return sink(line, Example::Passage(passage));
        }

        if let Some(cut) = TextCut::near_end(tokenizer, &passage.text) {
            let next = Passage {
                text: passage.text[cut.context_start..].into(),
                context_tokens: cut.context_tokens,
                is_first: false,
                is_last: true,
            };
            let next_line = line + line_breaks(&passage.text.as_bytes()[..cut.context_start]);
            passage.text.truncate(cut.at);
            sink(line, Example::Passage(Passage { is_last: false, ..passage }))?;
            (passage, line) = (next, next_line);
        } else if passage.text.len() as u64 > ROW_LIMIT_BYTES {
            let what = format!("the tokenizer reads {} MiB as one word", ROW_LIMIT_BYTES >> 20);
            return Err(error_at(path, line, Flaw::new(what, "break the text into lines")));
        }
    }
}

/// Where the last character starts. Its remaining bytes may not have been read yet.
fn last_character(text: &[u8]) -> usize {
    let continuing = text.iter().rev().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
    text.len().saturating_sub(continuing + 1)
}
