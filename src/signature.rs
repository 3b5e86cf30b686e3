//! What a model takes and gives, in terms that no model format and no data format owns.
//!
//! `model` makes a [`Signature`]. `data` and everything past `model` read it, and never ask which
//! format the model came in.

use std::path::PathBuf;

use crate::tensor::DType;

/// The names of a language model's inputs and output, which are transformers' own.
pub const INPUT_IDS: &str = "input_ids";
pub const ATTENTION_MASK: &str = "attention_mask";
pub const POSITION_IDS: &str = "position_ids";
pub const LOGITS: &str = "logits";

/// A model's inputs and outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// The inputs that every call must supply.
    pub inputs: Vec<Input>,
    /// The inputs that the model uses if they are supplied, such as a padding mask.
    pub optional_inputs: Vec<Input>,
    /// The names of the outputs.
    pub outputs: Vec<String>,
    /// Present if the model declares itself a causal language model. One that does not may still
    /// be trained on text, but its limits and its causality must then be found by trying it.
    pub language: Option<Language>,
}

/// What a causal language model says about the text that it reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Language {
    /// The folder that holds tokenizer.json, tokenizer_config.json, chat_template.jinja and the like.
    pub folder: PathBuf,
    /// The most tokens in one document.
    pub position_limit: usize,
    /// The tokens that end a text or a turn.
    pub end_tokens: Vec<u32>,
    /// The tokens that the job adds to the tokenizer.
    pub new_tokens: Vec<String>,
}

/// A tensor that a model takes. Its first axis is the rows of a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    pub name: String,
    pub dtype: DType,
    /// `None` if the model does not even state the rank.
    pub axes: Option<Vec<Dimension>>,
}

/// What a model says of the size of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    Fixed(usize),
    Named(String),
    Unknown,
}

impl Signature {
    /// The signature of a causal language model that uses transformers' names.
    pub fn of_language_model(language: Language) -> Self {
        let axes = ["rows", "length"].map(|axis| Dimension::Named(axis.into()));
        let per_token =
            |name: &str| Input { name: name.into(), dtype: DType::I64, axes: Some(axes.to_vec()) };
        Self {
            inputs: vec![per_token(INPUT_IDS)],
            optional_inputs: vec![per_token(POSITION_IDS), per_token(ATTENTION_MASK)],
            outputs: vec![LOGITS.into()],
            language: Some(language),
        }
    }

    pub fn is_language_model(&self) -> bool {
        self.language.is_some()
    }

    /// The number of rows that the model was exported for, if it takes no other.
    pub fn fixed_rows(&self) -> Option<usize> {
        self.fixed_size(0)
    }

    /// The length of the rows that the model was exported for, if it takes no other.
    pub fn fixed_length(&self) -> Option<usize> {
        self.fixed_size(1)
    }

    fn fixed_size(&self, axis: usize) -> Option<usize> {
        self.inputs.iter().find_map(|input| match input.axes.as_ref()?.get(axis)? {
            Dimension::Fixed(size) => Some(*size),
            _ => None,
        })
    }
}
