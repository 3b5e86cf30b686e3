//! The columns that mean something in a row of text, and what a job's files call them.

use std::collections::{BTreeMap, BTreeSet};

use super::cell::canonical;
use crate::data::error::Flaw;
use crate::data::phrases::quoted;
use crate::names::listed;

/// A set of columns in which a row can give its text.
#[derive(Clone, Copy, PartialEq)]
pub enum TextLayout {
    Tokens,
    Messages,
    ShareGpt,
    Completion,
    Alpaca,
    Text,
}

impl TextLayout {
    /// The layouts in order of preference, since data sets often carry a `prompt` or a rendered
    /// `text` beside their conversations.
    const ALL: [Self; 6] =
        [Self::Tokens, Self::Messages, Self::ShareGpt, Self::Completion, Self::Alpaca, Self::Text];

    /// The columns that this layout requires.
    pub fn columns(self) -> &'static [&'static str] {
        match self {
            Self::Tokens => &["input_ids"],
            Self::Messages => &["messages"],
            Self::ShareGpt => &["conversations"],
            Self::Completion => &["prompt", "completion"],
            Self::Alpaca => &["instruction", "output"],
            Self::Text => &["text"],
        }
    }
}

/// The columns that a conversation may have beside its turns.
const CONTEXT: &[&str] =
    &["input", "system", "history", "tools", "functions", "documents", "chat_template_kwargs"];

/// The columns that have a 1 for each token to train on.
pub const MASKS: &[&str] = &["completion_mask", "assistant_masks", "assistant_mask", "loss_mask"];

/// The columns other than [`MASKS`] that describe `input_ids`.
pub const ABOUT_TOKENS: &[&str] = &["labels", "attention_mask", "position_ids", "seq_lengths"];

/// The columns that say whether to train on a row.
pub const SWITCHES: &[&str] = &["train", "loss", "weight"];

/// The columns that say whether an answer is a good one, as in data for KTO.
pub const QUALITY_LABELS: &[&str] = &["label", "kto_tag"];

pub const PREFERENCES: &[&str] = &["chosen", "rejected"];

pub const MEDIA: &[&str] = &["image", "images", "video", "videos", "audio", "audios"];

fn known() -> impl Iterator<Item = &'static str> {
    let optional = [CONTEXT, MASKS, ABOUT_TOKENS, SWITCHES, QUALITY_LABELS, PREFERENCES, MEDIA];
    TextLayout::ALL.map(TextLayout::columns).into_iter().chain(optional).flatten().copied()
}

/// A job's `data.columns`.
#[derive(Debug, serde::Serialize)]
pub struct ColumnNames {
    /// troupe's name for each column that the job renames, by its canonical name in the files.
    renamed: BTreeMap<String, &'static str>,
    /// The known columns that the job gives no meaning.
    ignored: BTreeSet<&'static str>,
}

impl ColumnNames {
    pub const USUAL: Self = Self { renamed: BTreeMap::new(), ignored: BTreeSet::new() };

    /// `table` maps troupe's name for a column to the files' name, or to an empty string to ignore
    /// it.
    pub fn new(table: &BTreeMap<String, String>) -> Result<Self, Flaw> {
        let mut names = Self::USUAL;
        for (ours, theirs) in table {
            let ours = known().find(|&name| name == canonical(ours)).ok_or_else(|| {
                Flaw::new(
                    format!("troupe reads no column called `{}`", quoted(ours)),
                    "write troupe's name first, as in `{ prompt = \"question\" }`; the usual ones are \
                     `text`, `messages`, `prompt`, `completion`, `instruction`, `input`, `output`, \
                     `system` and `tools`",
                )
            })?;
            if theirs.trim().is_empty() {
                names.ignored.insert(ours);
            } else if let Some(other) = names.renamed.insert(canonical(theirs), ours) {
                let what = format!("`{}` is both `{other}` and `{ours}`", quoted(theirs));
                return Err(Flaw::new(what, "give each column one meaning"));
            }
        }
        Ok(names)
    }

    /// troupe's name for a file's column, if it means something.
    pub fn meaning(&self, column: &str) -> Option<&'static str> {
        let column = canonical(column);
        let own = || known().find(|&name| name == column && !self.ignored.contains(name));
        self.renamed.get(&column).copied().or_else(own)
    }

    /// Whether the job names this column of a file.
    pub fn renames(&self, column: &str) -> bool {
        !self.renamed.is_empty() && self.renamed.contains_key(&canonical(column))
    }

    /// The layouts that a row allows, best first, where `has` tells which of troupe's columns it
    /// has. Layouts whose columns the job names come before the others.
    pub fn layouts(&self, has: impl Fn(&str) -> bool) -> Vec<TextLayout> {
        let is_named = |name: &&str| self.renamed.values().any(|ours| ours == name);
        let mut layouts = TextLayout::ALL.to_vec();
        layouts.retain(|layout| layout.columns().iter().all(|name| has(name)));
        layouts.sort_by_key(|layout| !layout.columns().iter().any(is_named));
        layouts
    }

    /// The layouts that a file with these columns allows.
    pub fn layouts_of<'a>(&self, columns: impl IntoIterator<Item = &'a str>) -> Vec<TextLayout> {
        let meanings = BTreeSet::from_iter(columns.into_iter().filter_map(|x| self.meaning(x)));
        self.layouts(|name| meanings.contains(name))
    }
}

/// Whether rows with these columns hold text for a language model.
pub fn hold_text<'a>(columns: impl IntoIterator<Item = &'a str>) -> bool {
    ColumnNames::USUAL.layouts_of(columns).iter().any(|&layout| layout != TextLayout::Tokens)
}

pub fn unknown_columns(names: impl IntoIterator<Item = impl AsRef<str>>) -> Flaw {
    let what = match listed(names.into_iter().map(|name| quoted(name.as_ref()))) {
        names if names.is_empty() => "there are no columns".into(),
        names => format!("there is nothing to train on in the columns {names}"),
    };
    Flaw::new(
        what,
        "a row needs `text`; or `messages`; or `conversations`; or `prompt` and `completion`; or \
         `instruction` and `output`; or `input_ids`. Rename the columns, or say which is which, as \
         in `data.columns = { prompt = \"question\", completion = \"answer\" }`",
    )
}

pub fn duplicate_column(column: &str) -> Flaw {
    let what = format!("two columns are called `{}`", quoted(column));
    Flaw::new(what, "rename or remove the one that is not meant")
}
