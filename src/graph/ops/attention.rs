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
/// | with sinks: their scores | `[1, heads]` |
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
    /// Soft-capping: each `x = q·kᵀ·scale` becomes `cap·tanh(x / cap)`, before the bias.
    pub cap: Option<Scalar>,
    pub bias: Bias,
    /// Each head has one more key, which every query sees. Its score is given, and its value is zero.
    /// The statistic of a query is then defined: the log₂ of its softmax's denominator, or +∞ where
    /// the sink's score gets no gradient.
    pub has_sinks: bool,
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
            cap: None,
            bias: Bias::None,
            has_sinks: false,
            dropout: None,
        }
    }

    /// Which input has the sinks' scores, if any does.
    pub fn sinks_input(self) -> Option<usize> {
        self.has_sinks.then(|| 3 + usize::from(self.bias != Bias::None))
    }

    /// How many inputs come before dropout's.
    pub(in crate::graph) fn tensor_count(self) -> usize {
        let optional = [self.bias != Bias::None, self.has_sinks, self.documents.is_some()];
        3 + optional.map(usize::from).iter().sum::<usize>()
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
