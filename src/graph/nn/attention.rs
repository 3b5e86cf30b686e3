//! Attention, and the expansion of every composite into primitives.
//!
//! A composite (attention, softmax or dropout) is defined by its expansion. A device's attention
//! kernel is only a faster way to the same answer.

use crate::graph::{Attention, Bias, Dropout, MaskedRow, Op, Value};
use crate::tensor::DType;

/// How [`Value::attend`] weighs and hides keys.
#[derive(Clone, Copy, Debug)]
pub struct Attend<'g> {
    pub scale: f64,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    pub documents: Option<PackedDocuments<'g>>,
    /// `[rows, length]`: 0 for a key that may be seen, and −∞ for one that may not.
    pub key_bias: Option<Value<'g>>,
    pub dropout: Option<DropoutSite>,
}

/// The documents that share each row. Every token is in one, padding too.
#[derive(Clone, Copy, Debug)]
pub struct PackedDocuments<'g> {
    /// Each token's position in its document, `[rows, length]`. Each row starts with position 0.
    pub positions: Value<'g>,
    pub most_per_row: usize,
}

/// One dropout of a model, as [`Value::dropout`] takes it.
#[derive(Clone, Copy, Debug)]
pub struct DropoutSite {
    pub rate: f64,
    pub site: u32,
}

impl Attention {
    /// Attention's output, built from primitives.
    pub fn expand<'g>(self, inputs: &[Value<'g>]) -> Value<'g> {
        let [q, k, v] = [0, 1, 2].map(|i| inputs[i].permute(&[0, 2, 1, 3]));
        let per_query_head = |x: Value<'g>| {
            let [batch, kv_heads, keys, size] = [0, 1, 2, 3].map(|axis| x.size(axis));
            let repeated =
                x.unsqueeze(2).expand(&[batch, kv_heads, q.size(1) / kv_heads, keys, size]);
            repeated.reshape(&[batch, q.size(1), keys, size])
        };
        let mut scores = q.matmul(per_query_head(k).transpose()).cast(DType::F32) * self.scale;
        if let Some(cap) = self.cap {
            scores = (scores / cap).tanh() * cap;
        }
        if self.bias != Bias::None {
            scores = scores + inputs[3].cast(DType::F32);
        }
        if self.causal {
            let (query, key) = (scores.index_along(2), scores.index_along(3));
            let mut seen = key.less_or_equal(query);
            if let Some(window) = self.window {
                seen = seen & (query - key).less(window as i64);
            }
            if self.documents.is_some() {
                let positions = inputs[self.tensor_count() - 1].unsqueeze(1).unsqueeze(3);
                seen = seen & (query - key).less_or_equal(positions);
            }
            scores = seen.select(scores, f64::NEG_INFINITY);
        }
        let keys = scores.size(3);
        if let Some(input) = self.sinks_input() {
            let sinks = inputs[input].cast(DType::F32).unsqueeze(2).unsqueeze(3);
            let sinks = sinks.expand(&scores.slice(3, 0..1).shape());
            scores = Value::concat(&[scores, sinks], 3);
        }
        let mut weights = softmax(scores, MaskedRow::Zeros).slice(3, 0..keys);
        if let Some(dropout) = self.dropout {
            let &[key, first] = &inputs[self.tensor_count()..] else {
                panic!("dropout has no key")
            };
            let per_sequence = (weights.elements() / weights.size(0)) as i64;
            weights = dropout.expand(weights, key, first * per_sequence + weights.flat_index());
        }
        weights.matmul(per_query_head(v)).permute(&[0, 2, 1, 3])
    }
}

impl<'g> Value<'g> {
    /// Causal attention by these queries, `[rows, length, heads, size]`. Each head of `k` and `v`
    /// serves as many neighbouring heads of the queries.
    pub fn attend(self, k: Self, v: Self, how: Attend<'g>) -> Self {
        let [rows, length] = [0, 1].map(|axis| self.size(axis));
        let fits = |x: Self| x.shape()[..3] == [rows, length, k.size(2)];
        assert!(fits(k) && fits(v) && self.size(2).is_multiple_of(k.size(2)), "{self:?} of {k:?}");
        assert_ne!(how.window, Some(0), "a query sees its own key");
        let documents = how.documents.filter(|x| x.most_per_row.min(length) > 1);
        let dropout = how.dropout.filter(|x| x.rate > 0.0);
        let settings = Attention {
            causal: true,
            window: how.window.filter(|&window| window < length),
            documents: documents.map(|x| x.most_per_row.min(length)),
            bias: if how.key_bias.is_some() { Bias::Fixed } else { Bias::None },
            dropout: dropout.map(|x| Dropout { rate: x.rate.into() }),
            ..Attention::plain(how.scale)
        };
        let per_token = |x: Self| x.expand(&[rows, length]);
        let mut inputs = vec![self, k, v];
        inputs.extend(how.key_bias.map(|bias| per_token(bias).reshape(&[rows, 1, 1, length])));
        inputs.extend(documents.map(|x| per_token(x.positions)));
        inputs.extend(dropout.map(|x| self.graph().scalar(i64::from(x.site))));
        self.graph().apply(Op::Attention(settings), &inputs).then(Op::Part(0))
    }

    /// The same value from primitives alone, if this is a composite.
    pub fn expansion(self) -> Option<Self> {
        match self.op() {
            Op::Softmax(masked_row) => Some(softmax(self.input(0), masked_row)),
            Op::Dropout(dropout) => {
                let &[x, key, first] = &self.inputs()[..] else { panic!("dropout has no key") };
                Some(dropout.expand(x, key, first + x.flat_index()))
            }
            Op::Part(0) => {
                let Op::Attention(attention) = self.input(0).op() else { return None };
                Some(attention.expand(&self.input(0).inputs()))
            }
            _ => None,
        }
    }
}

fn softmax(x: Value, masked_row: MaskedRow) -> Value {
    let last = [x.rank() - 1];
    let exponentials = (x - x.finite_peak(&last)).exp();
    let sum = exponentials.sum(&last);
    match masked_row {
        MaskedRow::Nan => exponentials * (1.0 / sum),
        MaskedRow::Zeros => exponentials * (1.0 / sum.equal(0.0).select(1.0, sum)),
    }
}
