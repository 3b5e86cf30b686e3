//! The inputs that a family's graph is built for.

/// The shape of a micro-batch. Each input is `[rows, length]`, of integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenBatch {
    pub rows: usize,
    pub length: usize,
    pub layout: TokenLayout,
}

/// How a row holds its documents, which decides the inputs that come with `input_ids`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenLayout {
    /// One document, and no other input.
    Plain,
    /// One document, with an `attention_mask` that hides the tokens where it is 0. As in
    /// transformers, positions count the hidden tokens too.
    Padded,
    /// Up to `documents` documents, with `position_ids` that restart at 0 for each.
    Packed { documents: usize },
}
