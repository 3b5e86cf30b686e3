//! What a model takes and gives, in terms that no model format and no data format owns.

use crate::tensor::DType;

/// The names of a language model's inputs and output, which are transformers' own.
pub const INPUT_IDS: &str = "input_ids";
pub const ATTENTION_MASK: &str = "attention_mask";
pub const POSITION_IDS: &str = "position_ids";
pub const LOGITS: &str = "logits";

/// A tensor that the data must supply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    pub name: String,
    pub dtype: DType,
    /// `None` if the file does not even give the rank.
    pub axes: Option<Vec<Dimension>>,
}

/// What a file says of the size of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    Fixed(usize),
    Named(String),
    Unknown,
}
