//! A conversation's turns, in any dialect, as the messages that transformers gives a template.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::data::error::Flaw;
use crate::data::phrases::quoted;
use crate::data::read::{
    canonical, entries, field, flag, is_blank, items, parsed, text, with_field,
};

const ADVICE: &str = "a message is an object with `role` and `content`, or `from` and `value`";

/// The keys that say whether to train on a message, each with the value that means yes.
const SWITCHES: [(&str, bool); 12] = [
    ("weight", true),
    ("train", true),
    ("training", true),
    ("trainable", true),
    ("loss", true),
    ("loss_mask", true),
    ("loss_scale", true),
    ("loss_weight", true),
    ("step_loss_mask", true),
    ("label", true),
    ("mask", false),
    ("masked", false),
];

/// The keys of a message that ask for what troupe does not do.
const REFUSED: [&str; 7] =
    ["train_detail", "training_detail", "image", "images", "audio", "video", "videos"];

/// What templates call a message's reasoning.
pub const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The role that a turn has while its text is a tool call that has not been parsed.
const CALL: &str = "function_call";

/// The `turns` as transformers' messages. Each has a `role` and no nulls. Tool calls are in
/// `tool_calls`, and each call's result is a message of its own.
pub fn read(turns: &[Value]) -> Result<Vec<Value>, Flaw> {
    let mut messages = Vec::<Value>::new();
    for turn in turns {
        let message = renamed(&parsed(turn))?;
        if !has_role(&message, CALL) {
            messages.extend(with_parts_sorted(&message)?);
            continue;
        }
        // Calls that follow the assistant's words, or each other, belong to one turn.
        let message = from_call_turn(&message)?;
        let is_alike = |last: &mut Value| {
            has_role(last, "assistant")
                && is_trained(last).ok() == is_trained(&message).ok()
                && field(&message, "content").is_none_or(|content| is_blank(&content))
                && REASONING.iter().all(|key| field(&message, key).is_none())
        };
        let merged = messages
            .pop_if(is_alike)
            .map(|last| with_field(&last, "tool_calls", [calls(&last), calls(&message)].concat()));
        messages.push(merged.unwrap_or(message));
    }
    messages.iter().map(completed).collect()
}

pub fn has_role(message: &Value, role: &str) -> bool {
    field(message, "role").is_some_and(|own| own.as_str() == Some(role))
}

pub fn is_result(message: &Value) -> bool {
    ["tool", "function", "ipython"].iter().any(|role| has_role(message, role))
}

pub fn calls(message: &Value) -> Vec<Value> {
    field(message, "tool_calls").and_then(|calls| items(&calls)).unwrap_or_default()
}

/// Whether a key of a message says if it is trained on.
pub fn is_switch(key: &str) -> bool {
    SWITCHES.iter().any(|(name, _)| key.trim().eq_ignore_ascii_case(name))
}

/// Whether to train on `message`: it is the assistant's, and none of its keys says not to.
pub fn is_trained(message: &Value) -> Result<bool, Flaw> {
    let is_answer = has_role(message, "assistant");
    let mut is_trained = is_answer;
    for (key, is_on) in switches(message)? {
        // A weight of 1 changes nothing, and some data sets give it to every turn.
        if is_on && !is_answer && key != "weight" {
            return Err(Flaw::new(
                format!("`{key}` asks to train on a turn that is not the assistant's"),
                "remove the key; to train on every token, give the conversation as `text`",
            ));
        }
        is_trained &= is_on;
    }
    Ok(is_trained)
}

/// The [`SWITCHES`] that a message or a part has, each with whether it asks for training.
fn switches(object: &Value) -> Result<Vec<(&'static str, bool)>, Flaw> {
    let switch = |(key, value): (String, Value)| {
        let &(key, yes) =
            SWITCHES.iter().find(|(name, _)| key.trim().eq_ignore_ascii_case(name))?;
        let switch = flag(&value).map(|value| (key, value == yes)).ok_or_else(|| {
            Flaw::new(
                format!("a message's `{key}` is `{}`", quoted(&value.to_string())),
                "a turn is trained on in full or not at all: write true or false, or 1 or 0",
            )
        });
        Some(switch)
    };
    entries(object).filter(|(_, value)| !is_blank(value)).filter_map(switch).collect()
}

/// The object that holds a call's or a tool's name.
pub fn function(call: &Value) -> Value {
    field(call, "function").unwrap_or_else(|| call.clone())
}

/// A tool or a tool call, wrapped as `{"type": "function", "function": …}` unless it is already.
pub fn as_function(bare: &Value) -> Value {
    match field(bare, "function") {
        Some(_) => bare.clone(),
        None => Value::from_pairs([("type", "function".into()), ("function", bare.clone())]),
    }
}

/// `message` with this `reasoning`. Templates differ in what they call it, so it gets two keys, as
/// in transformers.
pub fn with_reasoning(message: &Value, reasoning: Value) -> Value {
    let first = ("thinking".to_owned(), reasoning.clone());
    let last = ("reasoning_content".to_owned(), reasoning);
    Value::from_pairs([first].into_iter().chain(entries(message)).chain([last]))
}

/// What a part of a message's content says.
pub struct ContentPart {
    /// The key that holds the text.
    pub key: &'static str,
    pub text: Value,
    pub is_reasoning: bool,
}

impl ContentPart {
    /// `None` if `part` is neither text nor reasoning.
    pub fn of(part: &Value) -> Option<Self> {
        let kind = field(part, "type").map(|kind| kind.to_string()).unwrap_or_default();
        let keys: &[_] = match &*kind {
            "" => &["text"],
            "text" | "input_text" | "output_text" => &["text", "value", "content"],
            "refusal" => &["refusal"],
            "thinking" | "reasoning" => &["thinking", "reasoning", "text", "value"],
            _ => return None,
        };
        let is_reasoning = keys[0] == "thinking";
        let (key, text) = keys.iter().find_map(|&key| Some((key, field(part, key)?)))?;
        (text.as_str().is_some() || text.is_number()).then_some(Self { key, text, is_reasoning })
    }
}

/// The turn with transformers' names for its keys and its role, and without nulls.
fn renamed(turn: &Value) -> Result<Value, Flaw> {
    let mut fields = Vec::new();
    for (key, value) in entries(turn).filter(|(_, value)| !value.is_none()) {
        fields.push(match &*canonical(&key) {
            "role" | "from" => ("role".into(), role(&text("role", &value)?)?.into()),
            "content" | "value" => ("content".into(), value),
            "tool_calls" | "function_call" if value.as_str() == Some("") => continue,
            "tool_calls" => ("tool_calls".into(), call_list(&value)?.into()),
            "function_call" if field(turn, "tool_calls").is_none() => {
                ("tool_calls".into(), call_list(&value)?.iter().map(as_function).collect())
            }
            name if REFUSED.contains(&name) && !is_blank(&value) => {
                let advice = "remove it: troupe trains on text, and on whole turns";
                return Err(Flaw::new(format!("a message has the key `{name}`"), advice));
            }
            _ => (key, value),
        });
    }
    let message = Value::from_pairs(fields);
    match field(&message, "role") {
        Some(_) => Ok(message),
        None => Err(Flaw::new("a message has no `role`", ADVICE)),
    }
}

/// transformers' name for a role. An unknown one is refused, since templates pass over such a turn
/// and it would be lost.
fn role(name: &str) -> Result<String, Flaw> {
    match &*canonical(name) {
        "user" | "human" => Ok("user".into()),
        "assistant" | "gpt" | "chatgpt" | "bard" | "bing" | "model" => Ok("assistant".into()),
        "function_call" | "tool_call" => Ok(CALL.into()),
        "tool" | "observation" | "tool_response" | "function_response" => Ok("tool".into()),
        role @ ("system" | "developer" | "function" | "ipython") => Ok(role.into()),
        _ => Err(Flaw::new(
            format!("a message has the role `{}`", quoted(name)),
            "the roles are `system`, `developer`, `user`, `assistant` and `tool`",
        )),
    }
}

/// The tool calls in `value`, which is one call or a list of them, perhaps as a string of JSON.
fn call_list(value: &Value) -> Result<Vec<Value>, Flaw> {
    let value = parsed(value);
    let calls = Vec::from_iter(items(&value).unwrap_or(vec![value]).iter().map(parsed));
    if calls.iter().any(|call| field(&function(call), "name").is_none()) {
        return Err(Flaw::new(
            "a tool call is not a JSON object with a `name`",
            "write it as `{\"name\": \"tide\", \"arguments\": {\"port\": \"Brest\"}}`",
        ));
    }
    // A template would quote malformed arguments as one string, and the model would learn to write
    // calls that way.
    let is_malformed = |call: &Value| {
        let arguments = field(&function(call), "arguments").map(|given| parsed(&given));
        arguments.is_some_and(|x| x.as_str().is_some_and(|text| text.trim_start().starts_with('{')))
    };
    if calls.iter().any(is_malformed) {
        let advice = "mend them, or remove the row; JSON has its strings in double quotes";
        return Err(Flaw::new("a tool call's `arguments` are not valid JSON", advice));
    }
    Ok(calls)
}

/// ShareGPT's `function_call` turn, whose text is the calls as JSON, after any reasoning.
fn from_call_turn(turn: &Value) -> Result<Value, Flaw> {
    let mut message = with_field(turn, "role", "assistant");
    if !calls(turn).is_empty() {
        return Ok(message);
    }
    let mut said = field(turn, "content").unwrap_or_default();
    let thought = said.as_str().and_then(|text| text.trim_start().strip_prefix("<think>"));
    if let Some((reasoning, rest)) = thought.and_then(|text| text.split_once("</think>")) {
        message = with_field(&message, REASONING[0], reasoning.trim());
        said = rest.into();
    }
    let calls: Value = call_list(&said)?.iter().map(as_function).collect();
    Ok(with_field(&with_field(&message, "content", ""), "tool_calls", calls))
}

/// The message with only text and reasoning in its content. Parts that are calls, as Anthropic
/// writes them, go to `tool_calls`, and results to messages before it.
fn with_parts_sorted(message: &Value) -> Result<Vec<Value>, Flaw> {
    let Some(content) = field(message, "content") else { return Ok(vec![message.clone()]) };
    let is_result = is_result(message);
    let Some(parts) = items(&content) else {
        return Ok(vec![match content.kind() {
            ValueKind::String => message.clone(),
            ValueKind::Map | ValueKind::Bool if is_result => message.clone(),
            _ => with_field(message, "content", text("content", &content)?),
        }]);
    };
    let mut messages = Vec::new();
    let mut kept = Vec::new();
    let mut all_calls = calls(message);
    for part in &parts {
        let get = |key| field(part, key).unwrap_or(Value::from(""));
        if has_role(message, "assistant") && switches(part)?.iter().any(|&(_, is_on)| !is_on) {
            let advice = "a turn is trained on in full or not at all: put the key on the message";
            return Err(Flaw::new("a part of a message says not to train on it", advice));
        }
        match get("type").as_str().unwrap_or_default() {
            _ if part.as_str().is_some() => {
                kept.push(Value::from_pairs([("type", "text".into()), ("text", part.clone())]));
            }
            _ if ContentPart::of(part).is_some() => kept.push(part.clone()),
            "tool_use" => {
                let call = Value::from_pairs([("name", get("name")), ("arguments", get("input"))]);
                all_calls.push(with_field(&as_function(&call), "id", get("id")));
            }
            "tool_result" => messages.extend(with_parts_sorted(&Value::from_pairs([
                ("role", "tool".into()),
                ("tool_call_id", get("tool_use_id")),
                ("content", get("content")),
            ]))?),
            // A result may be any JSON, such as a list of records.
            kind if is_result && !["image", "audio", "video"].iter().any(|x| kind.contains(x)) => {
                return Ok(vec![message.clone()]);
            }
            _ => {
                let advice = "remove images and other media";
                return Err(Flaw::new("a message has a part that is not text", advice));
            }
        }
    }
    if messages.is_empty() || !kept.is_empty() {
        let content = if kept.is_empty() { Value::from("") } else { kept.into() };
        let message = with_field(message, "content", content);
        messages.push(match all_calls.is_empty() {
            true => message,
            false => with_field(&message, "tool_calls", all_calls),
        });
    }
    Ok(messages)
}

/// Refuses a message that says nothing, and names its reasoning as transformers does.
fn completed(message: &Value) -> Result<Value, Flaw> {
    if let Some(reasoning) = REASONING.iter().find_map(|key| field(message, key)) {
        return Ok(with_reasoning(message, reasoning));
    }
    match field(message, "content").or(field(message, "tool_calls")) {
        Some(_) => Ok(message.clone()),
        None => Err(Flaw::new("a message has no `content`", ADVICE)),
    }
}
