//! Runs a template as transformers does, within limits that suit one conversation.

use std::collections::BTreeMap;

use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, State, Value};

use super::checks::with_checks;
use super::python::{self, invalid};
use super::values::{self, MOST_BYTES};
use crate::data::error::Flaw;
use crate::data::text::example::Chat;

/// The name that transformers gives a model's usual template.
pub const DEFAULT: &str = "default";
/// The name of the optional template for conversations that have tools.
pub const WITH_TOOLS: &str = "tool_use";

/// The variable that holds what to put on both sides of each `generation` block.
const MARK: &str = "generation_mark";

/// A conversation's text, and each list or object on the way, may take this many bytes plus
/// [`MOST_GROWTH`] times the conversation's own size. The limit matters since tokenising takes over a
/// hundred bytes of memory for each byte.
const SPARE_TEXT_BYTES: usize = 1 << 20;
const MOST_GROWTH: usize = 4;

/// A model's templates, with the variables that every conversation shares.
pub struct TemplateEngine {
    environment: Environment<'static>,
    pub sources: BTreeMap<String, String>,
}

/// An engine that is set up for one conversation and for variations on it.
pub struct Renderer<'a> {
    environment: Environment<'static>,
    name: &'static str,
    pub source: &'a str,
    most_text_bytes: usize,
}

/// The arguments of one rendering.
#[derive(Clone, Copy)]
pub struct RenderRequest<'a> {
    /// The conversation whose tools and variables are used.
    pub chat: &'a Chat,
    pub messages: &'a [Value],
    /// Whether to add the generation prompt, which begins the assistant's next turn.
    pub awaits_answer: bool,
    /// A character to put on both sides of each `generation` block.
    pub mark: Option<char>,
}

impl<'a> RenderRequest<'a> {
    pub fn whole(chat: &'a Chat) -> Self {
        Self { chat, messages: &chat.messages, awaits_answer: false, mark: None }
    }
}

impl TemplateEngine {
    /// `sources` has the templates' text by name, and each is compiled when first used. `date` is
    /// what `strftime_now` sees.
    pub fn new(
        sources: BTreeMap<String, String>,
        variables: &BTreeMap<String, Value>,
        date: Date,
    ) -> Self {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let syntax = syntax.expect("the delimiters are the usual ones");
        environment.set_syntax(syntax.clone());
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        python::imitate(&mut environment);
        values::add_checks(&mut environment);
        environment
            .add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(invalid)
        });
        environment.add_filter("generation", |state: &State, text: String| {
            let mark = state.lookup(MARK).unwrap_or_default();
            format!("{mark}{text}{mark}")
        });
        environment.add_global("documents", ());
        for (name, value) in variables {
            environment.add_global(name.clone(), value.clone());
        }
        let loaded = sources.clone();
        environment.set_loader(move |name| {
            let source = loaded.get(name).map(|source| with_blocks_as_filters(source));
            source.map(|source| with_checks(&source, name, &syntax)).transpose()
        });
        Self { environment, sources }
    }

    pub fn renderer(&self, chat: &Chat) -> Result<Renderer<'_>, Flaw> {
        let has_own = chat.tools.is_some() && self.sources.contains_key(WITH_TOOLS);
        let name = if has_own { WITH_TOOLS } else { DEFAULT };
        let source = self.sources.get(name).ok_or_else(|| {
            Flaw::new(
                "none of the tokenizer's chat templates is named `default`",
                "save the one to use as a file, and name that in `data.chat_template`",
            )
        })?;
        // Compiled here, a template is shared by every copy of the environment.
        self.environment.get_template(name).map_err(stopped)?;
        let bytes = serde_json::to_vec(chat).expect("a conversation is plain data").len();
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel(bytes, chat.messages.len())));
        let most_text_bytes = SPARE_TEXT_BYTES + source.len() + MOST_GROWTH * bytes;
        Ok(Renderer { environment, name, source, most_text_bytes })
    }
}

impl Renderer<'_> {
    pub fn whole(&self, chat: &Chat) -> Result<String, Flaw> {
        self.render(RenderRequest::whole(chat))
    }

    pub fn render(&self, request: RenderRequest) -> Result<String, Flaw> {
        let own = request.chat.variables.iter().map(|(name, value)| (&**name, value.clone()));
        let variables = Value::from_pairs(own.chain([
            ("messages", request.messages.into()),
            ("tools", request.chat.tools.as_deref().into()),
            ("add_generation_prompt", request.awaits_answer.into()),
            (MOST_BYTES, self.most_text_bytes.into()),
            (MARK, String::from_iter(request.mark).into()),
        ]));
        let template = self.environment.get_template(self.name).map_err(stopped)?;
        let text = template.render(variables).map_err(stopped)?;
        if text.len() > self.most_text_bytes {
            return Err(runaway());
        }
        Ok(text)
    }
}

/// The work that one rendering may do. A unit of fuel pays for an instruction or for 64 bytes of
/// data, so it bounds both time and memory.
fn fuel(bytes: usize, messages: usize) -> u64 {
    const LEAST: usize = 1 << 19;
    const MOST: usize = 1 << 24;
    // Some templates look through all the messages for each of them.
    (LEAST + 4 * bytes + 16 * messages * messages).min(MOST) as u64
}

fn stopped(error: minijinja::Error) -> Flaw {
    if error.kind() == ErrorKind::OutOfFuel {
        return runaway();
    }
    let cause = error.detail().map_or_else(|| error.kind().to_string(), String::from);
    let cause = &cause[..cause.floor_char_boundary(1000)];
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    Flaw::new(
        format!("the chat template stopped{line}: {cause}"),
        "change the conversation to suit it, or name another in `data.chat_template`",
    )
}

fn runaway() -> Flaw {
    Flaw::new(
        "the chat template passed its limit of work or text for a conversation of this size",
        "look for a loop or a recursion that runs away, and name a mended copy of the template in \
         `data.chat_template`",
    )
}

/// Rewrites `{% generation %}`, which is transformers' own tag, as a filter block. That keeps its
/// rules for white space.
fn with_blocks_as_filters(source: &str) -> String {
    let source = source.replace("\r\n", "\n");
    let is_padding = |c: char| c.is_whitespace() || "+-".contains(c);
    let rewrite = |tag: &str| match tag.split_once("%}").map(|(x, _)| x.trim_matches(is_padding)) {
        Some("generation") => tag.replacen("generation", "filter generation", 1),
        Some("endgeneration") => tag.replacen("endgeneration", "endfilter", 1),
        _ => tag.into(),
    };
    Vec::from_iter(source.split("{%").map(rewrite)).join("{%")
}
