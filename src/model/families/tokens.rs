//! The inputs that a family's graph is built for.

/// The shape of a micro-batch. Each input is `[rows, length]`, of integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tokens {
    pub rows: usize,
    pub length: usize,
    pub layout: Layout,
}

/// What comes with `input_ids`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Plain,
    /// `attention_mask`, which hides the tokens where it is 0. As in transformers, positions
    /// count those too.
    Padded,
    /// `position_ids`, which restart at 0 for each of at most so many documents in a row.
    Packed {
        documents: usize,
    },
}
