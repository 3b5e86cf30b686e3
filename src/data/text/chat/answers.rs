//! Finds the assistant's turns in a rendered conversation.
//!
//! Searching for an answer's text fails when it repeats the question, and rendering the
//! conversation turn by turn fails when a template writes the last turn differently. So the whole
//! conversation is rendered again with a mark in place of one answer, which is then what differs.
//! A turn also takes in whatever lies between the generation prompt and that place, since a served
//! model has to write it.

use std::ops::Range;

use minijinja::Value;
use serde_json::json;

use super::coverage::tagged_call;
use super::render::{RenderRequest, Renderer};
use crate::data::error::Flaw;
use crate::data::read::{parsed, with_field};
use crate::data::text::example::Chat;
use crate::data::text::example::messages::{calls, has_role};

/// The characters that may mark an answer. Unicode keeps them for a program's own use.
const MARKS: std::ops::RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

/// The mark for a call's arguments. It is digits, since a template may escape all but ASCII there.
pub const CALL_MARK: &str = "71928304655647382910";

/// The most that the markers around an answer may take, such as those around its reasoning.
const MARKER_BYTES: usize = 64;

/// Where an answer lies in the text, in bytes.
#[derive(Debug, PartialEq)]
pub struct Answer {
    pub text: Range<usize>,
    /// How many of the bytes after the answer may be the end of its turn.
    pub ending: usize,
}

/// What a template writes after a last answer.
pub struct Ending(String);

impl Ending {
    /// A conversation whose text shows the ending.
    pub fn probe() -> Chat {
        let answer = Chat::message("assistant", &MARKS.start().to_string());
        Chat { messages: vec![Chat::message("user", "?"), answer], ..Chat::default() }
    }

    pub fn after_probe(text: &str) -> Self {
        Self(text.split_once(*MARKS.start()).map_or("", |(_, ending)| ending.trim_end()).into())
    }

    /// The whole ending, and its first line alone.
    pub fn forms(&self) -> [&str; 2] {
        let later_lines = self.0.trim_start().split_once('\n').map(|(_, rest)| rest.len() + 1);
        [&self.0, &self.0[..self.0.len() - later_lines.unwrap_or(0)]]
    }

    fn stripped_from<'t>(&self, said: &'t str) -> &'t str {
        said.trim_end().strip_suffix(&self.0).unwrap_or(said.trim_end())
    }
}

/// A conversation that ends in `count` tool calls, whose arguments hold [`CALL_MARK`].
pub fn call_probe(count: usize) -> Chat {
    let function = json!({"name": "probe", "arguments": {"mark": CALL_MARK}});
    let call = |n| json!({"id": format!("call{n:05}"), "type": "function", "function": function});
    let calls = serde_json::Value::from_iter((0..count).map(call));
    let turn = with_field(
        &Chat::message("assistant", ""),
        "tool_calls",
        parsed(&calls.to_string().into()),
    );
    Chat { messages: vec![Chat::message("user", "?"), turn], ..Chat::default() }
}

/// The turns to train on in `text`, which is the whole of `chat`.
pub fn find(
    renderer: &Renderer,
    chat: &Chat,
    text: &str,
    ending: &Ending,
) -> Result<Vec<Answer>, Flaw> {
    let mark = MARKS.clone().find(|&mark| !text.contains(mark)).ok_or_else(|| {
        Flaw::new("the text holds every noncharacter from U+FDD0 to U+FDEF", "remove them")
    })?;
    let search = AnswerSearch { renderer, request: RenderRequest::whole(chat), text, ending, mark };
    let blocks = search.blocks().unwrap_or_default();
    let is_assistants = |&turn: &usize| has_role(&chat.messages[turn], "assistant");
    let all = Vec::from_iter((0..chat.messages.len()).filter(is_assistants));

    let mut found = Vec::<Range<usize>>::new();
    if !blocks.is_empty() && blocks.len() != all.len() && all == chat.answers {
        found = blocks;
    } else {
        let has_block_each = blocks.len() == all.len();
        for (index, &turn) in all.iter().enumerate().filter(|(_, x)| chat.answers.contains(x)) {
            let prompt = search.opening(turn, true);
            let said = match has_block_each {
                true => Some(blocks[index].clone()),
                false => search.turn(turn, prompt.as_deref())?,
            };
            let Some(said) = said else { continue };
            let earlier = found.last().map_or(0, |earlier| earlier.end);
            let asked = prompt.and_then(|it| search.prompt_end(turn, &it, earlier..said.start));
            found.push(asked.unwrap_or(said.start)..said.end);
        }
    }
    let with_ending = |said: Range<usize>| {
        let ending = ending.forms().into_iter().find(|it| text[said.end..].starts_with(it));
        Answer { text: said, ending: ending.map_or(0, str::len) }
    };
    Ok(found.into_iter().map(with_ending).collect())
}

struct AnswerSearch<'a> {
    renderer: &'a Renderer<'a>,
    request: RenderRequest<'a>,
    text: &'a str,
    ending: &'a Ending,
    /// A character that the text lacks.
    mark: char,
}

impl AnswerSearch<'_> {
    /// Where the template's own `generation` blocks lie in the text.
    fn blocks(&self) -> Option<Vec<Range<usize>>> {
        let Self { renderer, request, text, mark, .. } = *self;
        if !renderer.source.contains("endgeneration") {
            return None;
        }
        let marked = renderer.render(RenderRequest { mark: Some(mark), ..request }).ok()?;
        let parts: Vec<_> = marked.split(mark).collect();
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.len();
            Some(*end - part.len()..*end)
        });
        (parts.concat() == text).then(|| ends.skip(1).step_by(2).collect())
    }

    /// Where a turn's generation prompt ends in the text, if that is in the `gap` before its words.
    fn prompt_end(&self, turn: usize, prompt: &str, gap: Range<usize>) -> Option<usize> {
        let before = self.text.get(gap.clone())?;
        if !self.renderer.source.contains("add_generation_prompt") {
            // Such a template cannot say where its heading of a turn ends, unless it has none.
            let is_plain = self.text.starts_with(prompt)
                && self.text.get(prompt.len()..gap.end)?.trim().is_empty();
            return is_plain.then_some(prompt.len());
        }
        if self.text.starts_with(prompt) {
            return (prompt.len() <= gap.end).then_some(prompt.len());
        }
        // Earlier turns are written differently once more follow, so only the prompt's own end is
        // looked for.
        let history = self.opening(turn, false)?;
        let cue = &prompt[before_tag(prompt, shared_start(prompt, &history))..];
        let end = before.rfind(cue).filter(|_| !cue.trim().is_empty())? + cue.len();
        (before.len() - end <= MARKER_BYTES).then_some(gap.start + end)
    }

    /// Where a turn's words lie in the text. `None` if the template leaves out a turn that says
    /// nothing.
    fn turn(&self, turn: usize, prompt: Option<&str>) -> Result<Option<Range<usize>>, Flaw> {
        if calls(&self.request.messages[turn]).is_empty() {
            return self.by_difference(turn);
        }
        // Later turns may read a call, so it is better found without replacing it.
        let found = prompt.and_then(|prompt| {
            self.by_prefixes(turn, prompt).or_else(|| self.by_last_call(turn, prompt))
        });
        found.map_or_else(|| self.by_difference(turn), |found| Ok(Some(found)))
    }

    /// Places a turn that is written as it would be if the conversation ended with it.
    fn by_prefixes(&self, turn: usize, prompt: &str) -> Option<Range<usize>> {
        let as_last = self.opening(turn + 1, false)?;
        let said = self.ending.stripped_from(as_last.strip_prefix(prompt)?);
        self.text.starts_with(&as_last).then(|| prompt.len()..prompt.len() + said.len())
    }

    /// Places a turn by a mark in its last call. It reaches as far to each side of the mark as the
    /// text agrees with that of a conversation that ends with it.
    fn by_last_call(&self, turn: usize, prompt: &str) -> Option<Range<usize>> {
        let mut calls = calls(&self.request.messages[turn]);
        let last = calls.pop()?;
        calls.push(tagged_call(&last, CALL_MARK));
        let messages =
            self.replaced(turn, with_field(&self.request.messages[turn], "tool_calls", calls));
        let render =
            |messages| self.renderer.render(RenderRequest { messages, ..self.request }).ok();
        let whole = render(&messages)?;
        let as_last = render(&messages[..=turn])?;
        let (before, _) = whole.split_once(CALL_MARK)?;
        let (head, tail) = as_last.split_once(CALL_MARK)?;
        let after = &whole[before.len() + CALL_MARK.len()..];

        let start = match self.text.starts_with(prompt) {
            true => prompt.len(),
            false => {
                let head = &head[before_tag(head, shared_start(head, prompt))..];
                let said = &before[before.len() - shared_end(before, head)..];
                // If the template leaves out the turn's start, what it keeps may begin with
                // characters that only happen to match the end of the turn's heading.
                let is_spare = |c: char| said.len() < head.len() && (c.is_whitespace() || c == '>');
                before.len() - said.trim_start_matches(is_spare).len()
            }
        };
        // A mark may stand more than once, in the turn and in the name of its result.
        let tail = self.ending.stripped_from(tail);
        let rest = &after[before_tag(after, shared_start(after, tail))..];
        let rest = rest.replace(CALL_MARK, "");
        let end = self.text.strip_suffix(&rest)?.len();
        (self.text.get(..start) == before.get(..start) && start < end).then_some(start..end)
    }

    /// Places a turn by what differs when a mark replaces it.
    fn by_difference(&self, turn: usize) -> Result<Option<Range<usize>>, Flaw> {
        let messages = self.replaced(turn, Chat::message("assistant", &self.mark.to_string()));
        let marked = self.renderer.render(RenderRequest { messages: &messages, ..self.request })?;
        let Some((before, after)) = marked.split_once(self.mark) else { return Ok(None) };
        let start = shared_start(before, self.text);
        let rest = shared_end(after, &self.text[start..]);
        if before.len() - start > MARKER_BYTES || after.len() - rest > MARKER_BYTES {
            return Err(Flaw::new(
                format!("it is not clear where the chat template puts message {}", turn + 1),
                "put `{% generation %}` and `{% endgeneration %}` around the assistant's turns in a \
                 copy of the template, and name that in `data.chat_template`",
            ));
        }
        Ok(Some(start..self.text.len() - rest))
    }

    /// The text of the first `count` messages by themselves.
    fn opening(&self, count: usize, awaits_answer: bool) -> Option<String> {
        let messages = &self.request.messages[..count];
        self.renderer.render(RenderRequest { messages, awaits_answer, ..self.request }).ok()
    }

    fn replaced(&self, turn: usize, message: Value) -> Vec<Value> {
        let mut messages = self.request.messages.to_vec();
        messages[turn] = message;
        messages
    }
}

/// `at`, or the start of the tag that it lies within: `<think>` and `<tool_call>` differ from their
/// first byte, though they begin alike.
fn before_tag(text: &str, at: usize) -> usize {
    let open = text[..at].rfind(|c: char| "<>".contains(c) || c.is_whitespace());
    open.filter(|&open| text[open..].starts_with('<') && at - open < MARKER_BYTES).unwrap_or(at)
}

/// The bytes in which two texts agree, up to their first difference.
fn shared_start(one: &str, other: &str) -> usize {
    shared(one.chars(), other.chars())
}

/// The bytes in which two texts agree, after their last difference.
fn shared_end(one: &str, other: &str) -> usize {
    shared(one.chars().rev(), other.chars().rev())
}

fn shared(one: impl Iterator<Item = char>, other: impl Iterator<Item = char>) -> usize {
    one.zip(other).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}
