//! Conversations to text, through a model's chat template, as transformers renders them.

mod answers;
mod checks;
mod coverage;
mod forms;
mod python;
mod render;
mod values;

use std::collections::BTreeMap;
use std::sync::OnceLock;

pub use answers::Answer;
use answers::Ending;
use coverage::{Coverage, ItemKind, TemplateFaults};
pub use forms::parts_joined;
use jiff::civil::Date;
use minijinja::Value;
pub use render::{DEFAULT, WITH_TOOLS};
use render::{RenderRequest, Renderer, TemplateEngine};

use super::example::messages::{REASONING, is_result, is_switch};
use super::example::{Chat, Remarks};
use crate::data::error::Flaw;
use crate::data::read::{entries, is_blank, items, parsed};

/// The most messages in a conversation. Finding each answer takes a rendering of all of them.
const MOST_MESSAGES: usize = 2048;

/// The arguments of `apply_chat_template` that change its result, and are not variables.
const RESERVED: [&str; 4] =
    ["messages", "chat_template", "add_generation_prompt", "continue_final_message"];

/// A model's chat templates, with what the job says about them.
pub struct Template {
    engine: TemplateEngine,
    /// The job's variables, which a row's own override.
    variables: Vec<(String, Value)>,
    accepts_dropped_answers: bool,
    ending: OnceLock<Ending>,
}

/// What a job says about its chat template.
pub struct TemplateOptions {
    pub variables: Vec<(String, Value)>,
    /// The day that `strftime_now` sees.
    pub date: Date,
    pub accepts_dropped_answers: bool,
}

/// A conversation as a template writes it.
pub struct Transcript {
    pub text: String,
    pub answers: Vec<Answer>,
}

impl Template {
    /// `sources` has the templates' text by name. The special `tokens` become variables, such as
    /// `bos_token`.
    pub fn new(
        sources: BTreeMap<String, String>,
        tokens: &BTreeMap<String, String>,
        options: TemplateOptions,
    ) -> Self {
        let tokens = tokens.iter().map(|(name, token)| (name.clone(), token.into())).collect();
        Self {
            engine: TemplateEngine::new(sources, &tokens, options.date),
            variables: options.variables,
            accepts_dropped_answers: options.accepts_dropped_answers,
            ending: OnceLock::new(),
        }
    }

    /// All that decides what the template writes or refuses, except the special tokens and the
    /// date.
    pub fn key(&self) -> impl serde::Serialize {
        (&self.engine.sources, &self.variables, self.accepts_dropped_answers)
    }

    pub fn reads_date(&self) -> bool {
        self.engine.sources.values().any(|source| source.contains("strftime_now"))
    }

    /// Renders a user's message, followed by the generation prompt.
    pub fn prompt(&self, text: &str) -> Result<String, Flaw> {
        let asked = Chat { messages: vec![Chat::message("user", text)], ..Chat::default() };
        let chat = self.with_variables(&asked)?;
        self.engine
            .renderer(&chat)?
            .render(RenderRequest { awaits_answer: true, ..RenderRequest::whole(&chat) })
    }

    /// What the template writes after a last answer, and the first line of that, since some
    /// follow the end of the turn with the end of the text.
    pub fn endings(&self) -> [&str; 2] {
        self.ending().forms()
    }

    /// What the template writes after the arguments of a turn's last tool call, if it writes those.
    pub fn call_ending(&self) -> Option<String> {
        // Some templates end the turn only if it has several calls, and others refuse a second one.
        [2, 1].into_iter().find_map(|calls| {
            let chat = self.with_variables(&answers::call_probe(calls)).ok()?;
            let renderer = self.engine.renderer(&chat).ok()?;
            let text = renderer.whole(&best_form(&renderer, chat).0).ok()?;
            Some(text.rsplit_once(answers::CALL_MARK)?.1.into())
        })
    }

    /// Renders `chat`, and finds its answers. Adds what the template leaves out to `remarks`.
    pub fn transcript(&self, chat: &Chat, remarks: &mut Remarks) -> Result<Transcript, Flaw> {
        if chat.messages.len() > MOST_MESSAGES {
            let what = format!("the conversation is past the limit of {MOST_MESSAGES} messages");
            return Err(Flaw::new(what, "split it into several rows"));
        }
        let chat = self.with_variables(chat)?;
        let renderer = self.engine.renderer(&chat)?;
        name_unused(renderer.source, &chat, remarks);
        let (mut chat, coverage) = best_form(&renderer, chat);
        let text = renderer.whole(&chat)?;

        for item in &coverage.omitted {
            let is_answer = matches!(item.kind, ItemKind::Answer | ItemKind::Call);
            let trained = item.turn.filter(|turn| is_answer && chat.answers.contains(turn));
            if let Some(turn) = trained.filter(|_| !self.accepts_dropped_answers) {
                let noun = item.kind.noun();
                return Err(Flaw::new(
                    format!("the chat template leaves out the {noun} in message {}", turn + 1),
                    "name a template that writes it in `data.chat_template`, or set \
                     `data.accept_dropped_answers = true` to train on the rest",
                ));
            }
            *remarks.omitted.entry(item.kind.noun()).or_default() += 1;
        }
        // A turn whose words are all left out would teach the model to say nothing.
        chat.answers.retain(|&turn| !coverage.loses(turn));
        let answers = answers::find(&renderer, &chat, &text, self.ending())?;
        Ok(Transcript { text, answers })
    }

    /// The conversation with the job's variables added. A variable named `tools`, the job's or the
    /// row's, gives the conversation's tools.
    fn with_variables(&self, chat: &Chat) -> Result<Chat, Flaw> {
        let shared = self.variables.iter().filter(|(x, _)| x != "tools" || chat.tools.is_none());
        let mut merged = Chat { variables: Vec::new(), ..chat.clone() };
        for (name, value) in BTreeMap::from_iter(shared.chain(&chat.variables).cloned()) {
            if RESERVED.contains(&&*name) && value.is_true() {
                return Err(Flaw::new(
                    format!("`{name}` cannot be set as a variable of the chat template"),
                    "remove it from `data.template_variables` or the row's `chat_template_kwargs`",
                ));
            }
            match &*name {
                "tools" => merged.tools = items(&parsed(&value)),
                _ => merged.variables.push((name, value)),
            }
        }
        Ok(merged)
    }

    fn ending(&self) -> &Ending {
        let probe = || {
            let chat = self.with_variables(&Ending::probe()).ok()?;
            self.engine.renderer(&chat).ok()?.whole(&chat).ok()
        };
        self.ending.get_or_init(|| Ending::after_probe(&probe().unwrap_or_default()))
    }
}

/// The conversation as it is, if the template writes all of that, or else with the fewest changes
/// of form at which the template loses least.
fn best_form(renderer: &Renderer, chat: Chat) -> (Chat, Coverage) {
    let mut best: Option<(Chat, Coverage)> = None;
    for form in forms::all(&chat) {
        let Ok(coverage) = Coverage::of(renderer, &form) else { continue };
        let faults = coverage.faults();
        if best.as_ref().is_none_or(|(_, least)| faults < least.faults()) {
            best = Some((form, coverage));
        }
        if faults == TemplateFaults::default() {
            break;
        }
    }
    // If the template refuses every form, rendering the first says why.
    best.unwrap_or((chat, Coverage::default()))
}

/// Names the variables and the keys of messages that a template's source does not mention.
fn name_unused(source: &str, chat: &Chat, remarks: &mut Remarks) {
    // For these keys, either the rendered text shows whether they are written, or nothing is lost.
    const ACCOUNTED: [&str; 5] = ["role", "content", "tool_calls", "tool_call_id", "documents"];
    let is_unused = |(name, value): &(String, Value)| {
        let is_accounted = ACCOUNTED.iter().chain(&REASONING).any(|known| known == name);
        !(is_accounted || is_blank(value) || mentions(source, name))
    };
    for (name, _) in chat.variables.iter().filter(|variable| is_unused(variable)) {
        remarks.unused_variables.insert(name);
    }
    for message in &chat.messages {
        // A result's name only repeats that of its call.
        let is_settled = |key: &str| is_switch(key) || key == "name" && is_result(message);
        for (key, _) in entries(message).filter(|entry| !is_settled(&entry.0) && is_unused(entry)) {
            remarks.unused_keys.insert(&key);
        }
    }
}

/// Whether `name` occurs as a word of its own.
fn mentions(source: &str, name: &str) -> bool {
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    source.match_indices(name).any(|(at, _)| {
        !source[..at].ends_with(is_in_name) && !source[at + name.len()..].starts_with(is_in_name)
    })
}
