//! Cross-entropy, and picking scores by label.

use crate::graph::{Bounds, Value};
use crate::tensor::DType;

impl<'g> Value<'g> {
    /// The element that `labels` names along the last axis, or 0 where the label is `ignored`.
    /// `labels` and the result have the other axes.
    pub fn pick(self, labels: Self, ignored: Option<i64>) -> Self {
        let last = self.rank() - 1;
        let labels = labels.within(Bounds { count: self.size(last), ignored });
        let scores = self.as_unpadded().unwrap_or(self);
        let chosen = scores.index_along(last).equal(labels.unsqueeze(last));
        let picked = chosen.select(scores, 0.0).sum(&[last]).squeeze(last);
        labels.is_counted(ignored).select(picked, 0.0)
    }

    /// Each label's loss, for logits along the last axis; 0 where the label is `ignored`.
    pub fn cross_entropy(self, labels: Self, ignored: Option<i64>) -> Self {
        self.smoothed_cross_entropy(labels, ignored, 0.0)
    }

    /// As [`Value::cross_entropy`], against targets of which the share `smoothing` is spread over
    /// all the classes.
    pub fn smoothed_cross_entropy(
        self,
        labels: Self,
        ignored: Option<i64>,
        smoothing: f64,
    ) -> Self {
        let last = self.rank() - 1;
        let classes = self.size(self.rank() - 1);
        // Hiding the padding, rather than slicing it off, keeps whole aligned rows in one kernel.
        let padded_with = |fill: f64| {
            let hidden =
                |wide: Self| wide.index_along(last).less(classes as i64).select(wide, fill);
            self.as_unpadded().map_or(self, hidden)
        };
        let normaliser = padded_with(f64::NEG_INFINITY).log_sum_exp(&[last]).squeeze(last);
        let mut expected = self.pick(labels, ignored);
        if smoothing > 0.0 {
            let sum = padded_with(0.0).sum(&[last]).squeeze(last);
            expected = expected * (1.0 - smoothing) + sum * (smoothing / classes as f64);
        }
        let losses = normaliser - expected;
        labels.is_counted(ignored).select(losses, 0.0)
    }

    /// Where these labels differ from `ignored`.
    pub fn is_counted(self, ignored: Option<i64>) -> Self {
        ignored.map_or(self.full_like(1).cast(DType::Bool), |label| !self.equal(label))
    }
}
