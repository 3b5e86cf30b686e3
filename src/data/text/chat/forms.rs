//! The other forms in which a conversation can be put to a template.
//!
//! Templates disagree on how they take parts, calls and results, and given the wrong form most
//! write something wrong rather than fail. No form changes what a conversation says.

use std::iter;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::python::dumps;
use crate::data::read::{entries, field, is_blank, items, parsed, with_field, without_field};
use crate::data::text::example::Chat;
use crate::data::text::example::messages::{
    ContentPart, as_function, calls, function, is_result, with_reasoning,
};

/// Rewrites a conversation, or leaves it as it is if it has nothing to rewrite.
type Rewrite = fn(&mut Chat);

const REWRITES: [Rewrite; 8] = [
    parts_joined,
    |chat| each_message(chat, results_as_text),
    |chat| each_message(chat, |message| map_arguments(message, as_object)),
    |chat| each_message(chat, |message| map_arguments(message, as_json)),
    |chat| each_message(chat, blanks_filled),
    |chat| each_message(chat, null_beside_calls),
    calls_in_full,
    |chat| chat.tools.iter_mut().flatten().for_each(|tool| *tool = as_function(tool)),
];

/// The conversation as it is, and then with each set of rewrites that bear on it, the smallest
/// first.
pub fn all(chat: &Chat) -> impl Iterator<Item = Chat> {
    let rewritten = move |rewrites: &[Rewrite]| {
        let mut chat = chat.clone();
        rewrites.iter().for_each(|rewrite| rewrite(&mut chat));
        chat
    };
    let sets = iter::once_with(move || {
        let mut sets = vec![Vec::new()];
        for rewrite in REWRITES.into_iter().filter(|&rewrite| rewritten(&[rewrite]) != *chat) {
            let larger = Vec::from_iter(sets.iter().map(|set| [&set[..], &[rewrite]].concat()));
            sets.extend(larger);
        }
        sets.sort_by_key(Vec::len);
        sets.into_iter().skip(1)
    });
    iter::once(chat.clone()).chain(sets.flatten().map(move |set| rewritten(&set)))
}

/// Joins each message's parts into one string, and gives any reasoning among them a key of its own.
pub fn parts_joined(chat: &mut Chat) {
    each_message(chat, |message| {
        let parts = items(&field(message, "content")?)?;
        let parts = parts.iter().map(ContentPart::of).collect::<Option<Vec<_>>>()?;
        let joined = |is_reasoning: bool| -> String {
            let wanted = parts.iter().filter(|part| part.is_reasoning == is_reasoning);
            wanted.map(|part| part.text.to_string()).collect()
        };
        let message = with_field(message, "content", joined(false));
        Some(match joined(true) {
            reasoning if reasoning.is_empty() => message,
            reasoning => with_reasoning(&message, reasoning.into()),
        })
    });
}

/// A call or a tool in which the object that holds the name has this value for `key`.
pub fn with_function_field(call: &Value, key: &str, value: impl Into<Value>) -> Value {
    let changed = with_field(&function(call), key, value);
    match field(call, "function") {
        Some(_) => with_field(call, "function", changed),
        None => changed,
    }
}

fn each_message(chat: &mut Chat, rewrite: impl Fn(&Value) -> Option<Value>) {
    for message in &mut chat.messages {
        if let Some(rewritten) = rewrite(message) {
            *message = rewritten;
        }
    }
}

/// Gives a tool's result the role `tool`, and makes it a string even if it was given as an object.
fn results_as_text(message: &Value) -> Option<Value> {
    let content = field(message, "content").filter(|_| is_result(message))?;
    let is_parts =
        items(&content).is_some_and(|all| all.iter().all(|x| ContentPart::of(x).is_some()));
    let content = if is_parts { content } else { as_json(&content).unwrap_or(content) };
    Some(with_field(&with_field(message, "role", "tool"), "content", content))
}

fn map_arguments(message: &Value, convert: fn(&Value) -> Option<Value>) -> Option<Value> {
    let rewrite = |call: &Value| {
        let converted = field(&function(call), "arguments").and_then(|given| convert(&given));
        converted.map_or(call.clone(), |value| with_function_field(call, "arguments", value))
    };
    field(message, "tool_calls")?;
    Some(with_field(message, "tool_calls", Value::from_iter(calls(message).iter().map(rewrite))))
}

/// The object in a string of arguments. A call that has none may have an empty string.
pub fn as_object(arguments: &Value) -> Option<Value> {
    let json = if arguments.as_str()?.trim().is_empty() { &"{}".into() } else { arguments };
    Some(parsed(json)).filter(|object| object.kind() == ValueKind::Map)
}

fn as_json(value: &Value) -> Option<Value> {
    (value.kind() != ValueKind::String).then(|| dumps(value).ok().map(Value::from)).flatten()
}

/// Gives every message a `content`, and removes an empty list of calls.
fn blanks_filled(message: &Value) -> Option<Value> {
    if field(message, "content").is_none() {
        return Some(with_field(message, "content", ""));
    }
    field(message, "tool_calls").filter(is_blank).map(|_| without_field(message, "tool_calls"))
}

/// Makes a blank `content` beside calls null, which is how DeepSeek-R1's templates tell a call.
fn null_beside_calls(message: &Value) -> Option<Value> {
    let is_silent = field(message, "content").is_none_or(|content| is_blank(&content));
    (is_silent && !calls(message).is_empty()).then(|| with_field(message, "content", ()))
}

/// Gives each call all the keys that templates look for, both at its top and in its `function`, and
/// gives each result the id and the name of the call that it answers.
fn calls_in_full(chat: &mut Chat) {
    let mut count = 0;
    let mut unanswered = Vec::new().into_iter();
    for message in &mut chat.messages {
        let in_full = |call: &Value| {
            count += 1;
            let get = |key| field(&function(call), key);
            let no_arguments = || Value::from_pairs::<[(&str, &str); 0], _, _>([]);
            let arguments = get("arguments").or(get("parameters")).unwrap_or_else(no_arguments);
            let name = get("name").unwrap_or_default();
            let function = Value::from_pairs([("name", name), ("arguments", arguments)]);
            // Mistral's templates insist on ids of nine characters.
            let id = ("id".to_owned(), Value::from(format!("call{count:05}")));
            let usual = entries(&as_function(&function)).chain(entries(&function)).chain([id]);
            let own = entries(call).filter(|(key, value)| key != "function" && !value.is_none());
            Value::from_pairs(usual.chain(own))
        };
        let full = Vec::from_iter(calls(message).iter().map(in_full));
        if !full.is_empty() {
            *message = with_field(message, "tool_calls", full.clone());
            unanswered = full.into_iter();
        } else if let Some(call) = is_result(message).then(|| unanswered.next()).flatten() {
            let known = [("tool_call_id", "id"), ("name", "name")];
            let known =
                known.map(|(key, from)| (key.into(), field(&call, from).unwrap_or_default()));
            *message = Value::from_pairs(known.into_iter().chain(entries(message)));
        }
    }
}
