//! The settings of attention, and of the softmax within it.

use super::Dropout;
use crate::tensor::Scalar;

/// `softmax(q·kᵀ·scale + bias)·v`, with tokens before heads, as projections lay them out:
///
/// | input | shape |
/// | --- | --- |
/// | `q` | `[batch, queries, heads, size]` |
/// | `k`, `v` | `[batch, keys, kv_heads, size]`; each serves `heads / kv_heads` neighbours |
/// | bias, unless [`Bias::None`] | `[batch or 1, heads or 1, queries or 1, keys]` |
/// | with documents: positions | integers, `[batch, queries]`, that count from 0 in each document |
/// | with dropout: key, first | integers with no axes; `first` sequences precede this batch |
///
/// Until dropout is keyed, its site stands in place of the last two. A window or documents need
/// `causal`, and allow only a fixed bias of `[batch, 1, 1, keys]`.
///
/// A query whose scores are all −∞ gives zeros, and adds to no gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub scale: Scalar,
    /// Query `i` sees only the keys up to `i`. There are as many keys as queries.
    pub causal: bool,
    /// A query sees at most this many keys, its own included.
    pub window: Option<usize>,
    /// A query sees only its own document. A sequence holds at most this many, and starts one.
    pub documents: Option<usize>,
    pub bias: Bias,
    pub dropout: Option<Dropout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bias {
    None,
    Fixed,
    /// Needs a gradient, and is `[batch or 1, heads, queries, keys]`.
    Learned,
}

/// What a softmax gives for a row that is −∞ throughout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MaskedRow {
    Nan,
    Zeros,
}

impl Attention {
    /// Attention in which every query sees every key.
    pub const fn plain(scale: f64) -> Self {
        let scale = Scalar::Float(scale);
        Self {
            scale,
            causal: false,
            window: None,
            documents: None,
            bias: Bias::None,
            dropout: None,
        }
    }

    /// How many inputs come before dropout's.
    pub(in crate::graph) fn tensor_count(self) -> usize {
        3 + usize::from(self.bias != Bias::None) + usize::from(self.documents.is_some())
    }

    /// The FLOPs of the forward direction's two products, less what masks skip. Only the data knows
    /// how long documents are, so each sequence counts as two documents.
    pub fn flops(self, query_elements: usize, keys: usize) -> usize {
        let span = if self.documents.is_some() { keys.div_ceil(2) } else { keys };
        let reach = self.window.map_or(span, |window| window.min(span));
        // A query sees `reach` keys, but for the triangle at the start of each span.
        query_elements * if self.causal { 4 * reach - 2 * reach * reach / span } else { 4 * keys }
    }
}
