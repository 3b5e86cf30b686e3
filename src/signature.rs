//! What a model takes and gives, in terms that no model format and no data format owns.

use crate::tensor::DType;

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
