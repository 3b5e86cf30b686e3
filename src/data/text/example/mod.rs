//! Examples: what a row of a file gives to train on, whichever columns it uses for that.
//!
//! A column with a known meaning is honoured or refused. Any other is named in the [`Remarks`].

pub mod messages;
mod remarks;
mod row;
mod tokens;

use minijinja::Value;
use minijinja::value::ValueKind;
pub use remarks::Remarks;
use row::TrackedRow;
use serde::Serialize;
pub use tokens::Encoded;

use crate::data::error::Flaw;
use crate::data::phrases::quoted;
use crate::data::read::{
    ABOUT_TOKENS, ColumnNames, MASKS, MEDIA, PREFERENCES, QUALITY_LABELS, SWITCHES, TextLayout,
    boolean, canonical, entries, field, flag, items, parsed, text, unknown_columns,
};

/// What one row gives to train on. Its JSON is hashed for the token cache's keys.
#[derive(Debug, PartialEq, Serialize)]
pub enum Example {
    Text(String),
    Passage(Passage),
    Completion { prompt: String, completion: String },
    Chat(Chat),
    Tokens(Encoded),
}

/// A part of a text file.
#[derive(Debug, PartialEq, Serialize)]
pub struct Passage {
    pub text: String,
    /// How many of its first tokens belong to the passage before.
    pub context_tokens: usize,
    pub is_first: bool,
    pub is_last: bool,
}

impl Passage {
    pub fn whole(text: String) -> Self {
        Self { text, context_tokens: 0, is_first: true, is_last: true }
    }
}

/// A conversation, with all else that the row gives its chat template.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// The indices of the messages to train on.
    pub answers: Vec<usize>,
    /// The row's own variables for the template, with any `documents`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<(String, Value)>,
}

impl Chat {
    pub fn message(role: &str, content: &str) -> Value {
        Value::from_pairs([("role", role), ("content", content)])
    }
}

impl Example {
    /// The example in a row's `cells`. `None` for a row with nothing in it at all.
    pub fn new(
        names: &[String],
        cells: Vec<Value>,
        known: &ColumnNames,
        remarks: &mut Remarks,
    ) -> Result<Option<Self>, Flaw> {
        let row = TrackedRow::new(names, cells, known)?;
        let renamed = names.iter().filter(|name| known.renames(name));
        remarks.renamed_columns.extend(renamed.map(|name| canonical(name)));

        let layouts = known.layouts(|name| row.peek(name).is_some());
        let is_filled =
            |layout: &&TextLayout| layout.columns().iter().any(|name| row.is_filled(name));
        let null = |layout: &TextLayout| {
            layout.columns().iter().find(|name| row.peek(name).is_some_and(Value::is_none))
        };
        let filled = || layouts.iter().filter(is_filled);
        let Some(&layout) = filled().find(|layout| null(layout).is_none()) else {
            refuse_preferences(&row)?;
            return match filled().find_map(null) {
                Some(name) => {
                    Err(Flaw::new(format!("`{name}` is null"), "fill it in, or remove the row"))
                }
                None if layouts.is_empty() && !row.is_empty() => Err(unknown_columns(names)),
                None => Ok((!row.is_empty()).then(|| Self::Text(String::new()))),
            };
        };

        refuse_other_tasks(&row, layout, known)?;
        let mut example = Self::read(&row, layout)?;
        if let Some(column) = switched_off_by(&row, layout)? {
            *remarks.switched_off.entry(column.into()).or_default() += 1;
            example = match example {
                Self::Chat(_) => Self::Chat(Chat::default()),
                _ => Self::Text(String::new()),
            };
        }
        row.unread().for_each(|name| remarks.unused_columns.insert(name));
        Ok(Some(example))
    }

    fn read(row: &TrackedRow, layout: TextLayout) -> Result<Self, Flaw> {
        let turns = |name| messages::read(&row.list(name)?);
        match layout {
            TextLayout::Tokens => tokens::read(row).map(Self::Tokens),
            TextLayout::Messages => chat(row, turns("messages")?, 0).map(Self::Chat),
            TextLayout::ShareGpt => {
                // ShareGPT lists bare functions as its tools.
                let mut chat = chat(row, turns("conversations")?, 0)?;
                chat.tools
                    .iter_mut()
                    .flatten()
                    .for_each(|tool| *tool = messages::as_function(tool));
                Ok(Self::Chat(chat))
            }
            TextLayout::Completion => completion(row),
            TextLayout::Alpaca => chat(row, alpaca(row)?, 0).map(Self::Chat),
            TextLayout::Text => row.text("text").map(Self::Text),
        }
    }
}

/// Refuses a row whose columns show that it is meant for another kind of training.
fn refuse_other_tasks(
    row: &TrackedRow,
    layout: TextLayout,
    known: &ColumnNames,
) -> Result<(), Flaw> {
    let first_filled = |names: &[&'static str]| names.iter().copied().find(|x| row.is_filled(x));
    if let Some(name) = first_filled(MEDIA) {
        return Err(Flaw::new(
            format!("the row has `{name}`, but the model is given only text"),
            "to train on the text alone, give the column no meaning, as in \
             `data.columns = { images = \"\" }`",
        ));
    }
    // A job that sets `input_ids` aside sets aside what describes them too.
    let expects_ids = known.meaning("input_ids").is_some() && !row.is_filled("input_ids");
    let about_tokens = first_filled(ABOUT_TOKENS).or(first_filled(MASKS));
    if let Some(name) = about_tokens.filter(|_| expects_ids) {
        return Err(Flaw::new(
            format!("the row has `{name}`, but no `input_ids` for that to describe"),
            "add them, or give the column no meaning, as in `data.columns = { labels = \"\" }`",
        ));
    }
    // Data sets that serve both fine-tuning and preference training repeat the chosen answer in the
    // usual columns.
    let is_repeated = layout.columns().iter().any(|name| row.peek(name) == row.peek("chosen"));
    if is_repeated || !row.is_filled("chosen") { Ok(()) } else { refuse_preferences(row) }
}

fn refuse_preferences(row: &TrackedRow) -> Result<(), Flaw> {
    if !PREFERENCES.iter().any(|name| row.is_filled(name)) {
        return Ok(());
    }
    Err(Flaw::new(
        "the row has `chosen` or `rejected`, but no loss here learns from preferences",
        "to train on the chosen answers, set `data.columns = { completion = \"chosen\" }`, or \
         `{ messages = \"chosen\" }` if they are whole conversations; `{ chosen = \"\" }` ignores them",
    ))
}

/// The first column that says not to train on the row.
fn switched_off_by(row: &TrackedRow, layout: TextLayout) -> Result<Option<&'static str>, Flaw> {
    let mut first = None;
    for &name in QUALITY_LABELS.iter().chain(SWITCHES) {
        let Some(value) = row.filled(name) else { continue };
        // A label that is a number, or that a plain document has, is as likely to be a class.
        let is_trained = match layout {
            _ if SWITCHES.contains(&name) => flag(value),
            TextLayout::Text | TextLayout::Tokens => None,
            _ => boolean(value),
        };
        let is_trained = is_trained.ok_or_else(|| {
            Flaw::new(
                format!(
                    "`{name}` is `{}`, and it is not clear how that should bear on training",
                    quoted(&value.to_string())
                ),
                "to train on every row alike, give the column no meaning, as in \
                 `data.columns = { label = \"\" }`; to train only where it is true or 1, set \
                 `data.columns = { train = \"label\" }`",
            )
        })?;
        first = first.or((!is_trained).then_some(name));
    }
    Ok(first)
}

/// A conversation of these `messages`. The assistant's turns are trained on, except those among the
/// first `given` messages.
fn chat(row: &TrackedRow, mut messages: Vec<Value>, mut given: usize) -> Result<Chat, Flaw> {
    let own_system = messages.first().filter(|first| messages::has_role(first, "system"));
    if own_system.is_none() && row.is_filled("system") {
        messages.insert(0, Chat::message("system", &row.text("system")?));
        given += 1;
    }
    let mut answers = Vec::new();
    for (turn, message) in messages.iter().enumerate() {
        if messages::is_trained(message)? && turn >= given {
            answers.push(turn);
        }
    }

    let mut tools = Vec::from_iter(row.list("tools")?.iter().map(parsed));
    if tools.is_empty() {
        tools.extend(row.list("functions")?.iter().map(|x| messages::as_function(&parsed(x))));
    }
    let tools = (!tools.is_empty()).then_some(tools);
    Ok(Chat { messages, tools, answers, variables: variables(row)? })
}

fn variables(row: &TrackedRow) -> Result<Vec<(String, Value)>, Flaw> {
    let mut variables = Vec::new();
    // transformers takes only objects as documents, so another column of that name is not read.
    let documents = row.peek("documents").and_then(|cell| items(&parsed(cell))).unwrap_or_default();
    if documents.first().is_some_and(|first| first.kind() == ValueKind::Map) {
        variables.push(("documents".into(), row.list("documents")?.into()));
    }
    if let Some(given) = row.filled("chat_template_kwargs").map(parsed) {
        if given.kind() != ValueKind::Map && !given.is_none() {
            let advice = "write it as JSON, such as `{\"enable_thinking\": false}`";
            return Err(Flaw::new("`chat_template_kwargs` is not an object", advice));
        }
        variables.extend(entries(&given));
    }
    Ok(variables)
}

fn completion(row: &TrackedRow) -> Result<Example, Flaw> {
    let is_chat = |name: &str| {
        let cell = row.peek(name).expect("the row has this layout");
        let is_message = |item: &Value| {
            field(item, "role").is_some() || field(item, "from").and(field(item, "value")).is_some()
        };
        // pandas writes messages into a cell as Python prints them: refused, not learnt as text.
        let is_printed = |text: &str| text.starts_with("[{'") && text.contains("'role': '");
        cell.kind() == ValueKind::Seq
            || cell.as_str().is_some_and(is_printed)
            || items(&parsed(cell)).is_some_and(|list| list.first().is_some_and(is_message))
    };
    if !is_chat("prompt") && !is_chat("completion") {
        let prompt = row.text("prompt")?;
        return Ok(Example::Completion { prompt, completion: row.text("completion")? });
    }
    let turns = |name, role| match is_chat(name) {
        true => messages::read(&row.list(name)?),
        false => Ok(vec![Chat::message(role, &row.text(name)?)]),
    };
    let prompt = turns("prompt", "user")?;
    let completion = turns("completion", "assistant")?;
    // Some data sets repeat the prompt at the start of the completion.
    let added = completion.strip_prefix(&prompt[..]).unwrap_or(&completion);
    chat(row, [&prompt, added].concat(), prompt.len()).map(Example::Chat)
}

fn alpaca(row: &TrackedRow) -> Result<Vec<Value>, Flaw> {
    let mut messages = Vec::new();
    for exchange in row.list("history")? {
        let pair = items(&exchange).filter(|pair| pair.len() == 2).ok_or_else(|| {
            Flaw::new("`history` is not a list of pairs", "each is a question and its answer")
        })?;
        for (role, content) in ["user", "assistant"].into_iter().zip(&pair) {
            messages.push(Chat::message(role, &text("history", content)?));
        }
    }
    let asked = ["instruction", "input"].into_iter().filter(|name| row.is_filled(name));
    let asked = asked.map(|name| row.text(name)).collect::<Result<Vec<_>, _>>()?;
    messages.push(Chat::message("user", &asked.join("\n\n")));
    messages.push(Chat::message("assistant", &row.text("output")?));
    Ok(messages)
}
