//! Dropout, whose masks are a function of a key and of each element's index in the whole batch.

use crate::graph::{Binary, Dropout, Op, Value};
use crate::tensor::Scalar;

impl<'g> Value<'g> {
    /// Dropout at `rate`. `site` must be the same for this place in the model whatever the shapes,
    /// and unique to it.
    pub fn dropout(self, rate: f64, site: u32) -> Self {
        let site = self.graph().scalar(i64::from(site));
        self.graph().apply(Op::Dropout(Dropout { rate: rate.into() }), &[self, site])
    }

    /// The site of this value's dropout, if it is or holds one that has not been keyed.
    pub fn dropout_site(self) -> Option<i64> {
        let tensors = match self.op() {
            Op::Dropout(_) => 1,
            Op::Attention(attention) => attention.tensor_count(),
            _ => return None,
        };
        let &[site] = &self.inputs()[tensors..] else { return None };
        site.as_scalar().map(Scalar::as_i64)
    }
}

impl Dropout {
    /// `x` after dropout, where `index` is each element's row-major index in the whole batch.
    /// An element is kept if `random(key, index) >= rate`, in f32.
    pub fn expand<'g>(self, x: Value<'g>, key: Value<'g>, index: Value<'g>) -> Value<'g> {
        let rate = self.rate.as_f64();
        let draw = key.binary(Binary::Random, index);
        draw.greater_or_equal(f64::from(rate as f32)).select(x * self.gain(), 0.0)
    }
}
