//! Finds what a template leaves out of a conversation, or writes in the wrong form.
//!
//! Searching the text for a turn's words fails when they occur twice, or are trimmed or escaped. So
//! each item of the conversation gets a tag of its own, and the tagged conversation is rendered
//! once. Tags are digits, which no filter changes.

use std::collections::BTreeMap;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::forms::{as_object, with_function_field};
use super::render::Renderer;
use crate::data::error::Flaw;
use crate::data::read::{entries, field, is_blank, items, with_field};
use crate::data::text::example::Chat;
use crate::data::text::example::messages::{ContentPart, REASONING, calls, function, has_role};

/// A tag is this prefix and then its item's number.
const TAG_PREFIX: &str = "90817263549";
const NUMBER_DIGITS: usize = 8;

/// What ends the reasoning that some data sets write at the start of an answer.
const END_OF_REASONING: &str = "</think>";

/// One item of a conversation that a template could leave out, such as an answer or a tool.
#[derive(Clone, Debug)]
pub struct ChatItem {
    pub kind: ItemKind,
    /// The index of the item's message, if it is in one.
    pub turn: Option<usize>,
    /// The characters that follow the item's tag if the template wrote it as source code, with its
    /// quotes, and not as text.
    signs_of_source: &'static [&'static str],
    /// A call's arguments as Python prints them, if they are an object.
    printed: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ItemKind {
    Answer,
    Call,
    TextBesideCall,
    Reasoning,
    /// The content of a turn that has this role.
    Turn(String),
    Tool,
    Document,
}

impl ItemKind {
    pub fn noun(&self) -> String {
        match self {
            Self::Answer => "answer".into(),
            Self::Call => "tool call".into(),
            Self::TextBesideCall => "tool call preamble".into(),
            Self::Reasoning => "reasoning part".into(),
            Self::Turn(role) => format!("`{role}` turn"),
            Self::Tool => "tool definition".into(),
            Self::Document => "document".into(),
        }
    }
}

/// How much of a conversation a template writes.
#[derive(Default)]
pub struct Coverage {
    pub omitted: Vec<ChatItem>,
    written: Vec<ChatItem>,
    /// How many items come out as Python prints them, or as JSON within a JSON string.
    garbled: usize,
    /// How many calls have their arguments in a string. Even a template that takes one has its
    /// own way to write an object, and that is what a served model sees.
    unparsed: usize,
}

/// What a template gets wrong about one form of a conversation. Forms are ranked by these counts,
/// of which each outweighs all that follow it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TemplateFaults {
    /// Answers and tool calls that are left out.
    answers: usize,
    garbled: usize,
    /// Items of any kind but reasoning that are left out.
    not_reasoning: usize,
    unparsed: usize,
}

impl Coverage {
    pub fn of(renderer: &Renderer, chat: &Chat) -> Result<Self, Flaw> {
        let mut tagger = Tagger::default();
        let text = renderer.whole(&tagger.chat(chat))?;
        let tag_at = |(start, _): (usize, &str)| {
            let (number, rest) =
                text[start + TAG_PREFIX.len()..].split_at_checked(NUMBER_DIGITS)?;
            Some((number.parse::<usize>().ok()?, rest))
        };
        let found = BTreeMap::from_iter(text.match_indices(TAG_PREFIX).filter_map(tag_at));
        let mut coverage = Self { unparsed: tagger.unparsed, ..Self::default() };
        for (number, item) in tagger.tagged_items.into_iter().enumerate() {
            let Some(rest) = found.get(&number) else {
                coverage.omitted.push(item);
                continue;
            };
            let is_garbled = item.signs_of_source.iter().any(|sign| rest.starts_with(sign))
                || item.printed.as_ref().is_some_and(|printed| text.contains(printed));
            coverage.garbled += usize::from(is_garbled);
            coverage.written.push(item);
        }
        Ok(coverage)
    }

    /// How much the template loses or garbles.
    pub fn faults(&self) -> TemplateFaults {
        let count = |is_counted: fn(&ItemKind) -> bool| {
            self.omitted.iter().filter(|item| is_counted(&item.kind)).count()
        };
        let answers = count(|kind| matches!(kind, ItemKind::Answer | ItemKind::Call));
        // Most templates drop earlier turns' reasoning on purpose, and in any form.
        let others = count(|kind| *kind != ItemKind::Reasoning);
        TemplateFaults {
            answers,
            garbled: self.garbled,
            not_reasoning: others,
            unparsed: self.unparsed,
        }
    }

    /// Whether the template leaves out everything that `turn` holds.
    pub fn loses(&self, turn: usize) -> bool {
        let has_any = |some: &[ChatItem]| some.iter().any(|item| item.turn == Some(turn));
        has_any(&self.omitted) && !has_any(&self.written)
    }
}

/// A call whose arguments hold `tag` and are of the same type, or else whose name ends in it.
pub fn tagged_call(call: &Value, tag: &str) -> Value {
    let own = function(call);
    let key = if field(&own, "parameters").is_some() { "parameters" } else { "arguments" };
    let arguments = field(&own, key).unwrap_or_default();
    if as_object(&arguments).is_some() {
        with_function_field(call, key, format!("{{\"tag\": \"{tag}\"}}"))
    } else if is_blank(&arguments) {
        with_function_field(call, "name", tagged(&field(&own, "name").unwrap_or_default(), tag))
    } else {
        with_function_field(call, key, tagged(&arguments, tag))
    }
}

/// A value of the same type that holds `tag`. An object gets the tag at the end of each of its
/// strings.
fn tagged(value: &Value, tag: &str) -> Value {
    let is_text = |value: &Value| value.kind() == ValueKind::String;
    match value.kind() {
        ValueKind::Map if entries(value).any(|(_, item)| is_text(&item)) => {
            let tag_text = |item: Value| if is_text(&item) { tagged(&item, tag) } else { item };
            Value::from_pairs(entries(value).map(|(key, item)| (key, tag_text(item))))
        }
        ValueKind::Map => with_field(value, "tag", tag),
        ValueKind::Seq => items(value).iter().flatten().map(|item| tagged(item, tag)).collect(),
        _ => format!("{value}{tag}").into(),
    }
}

/// Puts a numbered tag in each item of a conversation.
#[derive(Default)]
struct Tagger {
    tagged_items: Vec<ChatItem>,
    turn: Option<usize>,
    unparsed: usize,
}

impl Tagger {
    fn chat(&mut self, chat: &Chat) -> Chat {
        let mut chat = chat.clone();
        for tool in chat.tools.iter_mut().flatten() {
            let name = field(&function(tool), "name").unwrap_or_default();
            *tool =
                with_function_field(tool, "name", tagged(&name, &self.tag(ItemKind::Tool, &[])));
        }
        for (_, value) in chat.variables.iter_mut().filter(|(name, _)| name == "documents") {
            if let Some(documents) = items(value) {
                *value = documents
                    .iter()
                    .map(|x| tagged(x, &self.tag(ItemKind::Document, &[])))
                    .collect();
            }
        }
        for (turn, message) in chat.messages.iter_mut().enumerate() {
            self.turn = Some(turn);
            *message = self.message(message);
        }
        chat
    }

    fn message(&mut self, message: &Value) -> Value {
        let calls = calls(message);
        let kind = match has_role(message, "assistant") {
            true if calls.is_empty() => ItemKind::Answer,
            true => ItemKind::TextBesideCall,
            false => ItemKind::Turn(field(message, "role").unwrap_or_default().to_string()),
        };
        let mut reasoning_tag = None;
        let mut tag_field = |key: &str, value: Value| match key {
            _ if is_blank(&value) => value,
            "content" => self.content(&value, &kind),
            "tool_calls" => calls.iter().map(|call| self.call(call)).collect(),
            _ if REASONING.contains(&key) => tagged(
                &value,
                reasoning_tag.get_or_insert_with(|| self.tag(ItemKind::Reasoning, &[])),
            ),
            _ => value,
        };
        Value::from_pairs(entries(message).map(|(key, value)| {
            let value = tag_field(&key, value);
            (key, value)
        }))
    }

    fn content(&mut self, content: &Value, kind: &ItemKind) -> Value {
        if let Some(text) = content.as_str() {
            return self.text(text, kind, &[]).into();
        }
        let parts =
            items(content).filter(|parts| parts.iter().all(|x| ContentPart::of(x).is_some()));
        let Some(parts) = parts else { return tagged(content, &self.tag(kind.clone(), &[])) };
        let tag_part = |part: &Value| {
            let ContentPart { key, text, is_reasoning } =
                ContentPart::of(part).expect("every part was checked");
            let kind = if is_reasoning { &ItemKind::Reasoning } else { kind };
            with_field(part, key, self.text(&text.to_string(), kind, &["'", "\""]))
        };
        parts.iter().map(tag_part).collect()
    }

    fn text(&mut self, text: &str, kind: &ItemKind, signs: &'static [&'static str]) -> String {
        let is_assistants = matches!(kind, ItemKind::Answer | ItemKind::TextBesideCall);
        match text.split_once(END_OF_REASONING).filter(|_| is_assistants) {
            _ if text.trim().is_empty() => text.into(),
            Some((reasoning, rest)) if !["", "<think>"].contains(&reasoning.trim()) => {
                let reasoning_tag = self.tag(ItemKind::Reasoning, &[]);
                let tag = self.tag(kind.clone(), signs);
                format!("{reasoning}{reasoning_tag}{END_OF_REASONING}{rest}{tag}")
            }
            _ => format!("{text}{}", self.tag(kind.clone(), signs)),
        }
    }

    fn call(&mut self, call: &Value) -> Value {
        let call = tagged_call(call, &self.tag(ItemKind::Call, &["\\\""]));
        let arguments = field(&function(&call), "arguments").unwrap_or_default();
        self.unparsed += usize::from(as_object(&arguments).is_some());
        if arguments.kind() == ValueKind::Map && !is_blank(&arguments) {
            self.tagged_items.last_mut().expect("it was just tagged").printed =
                Some(arguments.to_string());
        }
        call
    }

    fn tag(&mut self, kind: ItemKind, signs_of_source: &'static [&'static str]) -> String {
        self.tagged_items.push(ChatItem { kind, turn: self.turn, signs_of_source, printed: None });
        format!("{TAG_PREFIX}{:0NUMBER_DIGITS$}", self.tagged_items.len() - 1)
    }
}
