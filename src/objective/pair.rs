//! A model's output lined up with its target: what every loss but the model's own starts from.

use super::figures::real_rows;
use super::probabilities::logits;
use super::targets_only::targets_only;
use crate::graph::{Rows, Value};
use crate::tensor::{DType, Shape};

/// The label that stands for no target.
pub const IGNORED: i64 = -100;

/// What a loss needs of an output and a target, and they lack.
pub type Requirement = &'static str;

/// Only the target is sure to have an axis of rows, its first.
#[derive(Clone, Copy)]
pub struct Pair<'g> {
    output: Value<'g>,
    target: Value<'g>,
    /// Whether the output is known to be its rows, one after another.
    has_rows: bool,
    /// The most targets that the head must score, if it is to score no other token.
    pub capacity: Option<usize>,
}

/// The classes' scores in `output`, a row for each element of `target`, if it has such scores.
pub fn scores_by_target<'g>(
    output: Value<'g>,
    target: Value<'g>,
    rows: &Rows<'g>,
) -> Option<Value<'g>> {
    let scores = Pair::new(output, target, rows).ok()?.class_scores().ok()?;
    Some(scores.reshape(&[target.elements(), scores.size(scores.rank() - 1)]))
}

impl<'g> Pair<'g> {
    pub fn new(output: Value<'g>, target: Value<'g>, rows: &Rows<'g>) -> Result<Self, Requirement> {
        if !output.dtype().is_float() {
            return Err(
                "the output must be floating point: use the model's scores, not its argmax",
            );
        }
        Ok(Self {
            output: rows.moved_first(output),
            target,
            has_rows: rows.has(output),
            capacity: None,
        })
    }

    /// The output and the target in one shape, for a loss that compares them element by element.
    pub fn elements(self) -> Result<(Value<'g>, Value<'g>), Requirement> {
        if !self.lines_up(&self.output.shape()) {
            return Err("both must have the same shape");
        }
        Ok((self.output.reshape(&self.target.shape()), self.target.cast(DType::F32)))
    }

    /// The scores, with the classes on the last axis, and the label of each row of them. `relabel`
    /// may move the labels first. Rows that only fill up the micro-batch get [`IGNORED`].
    pub fn classes(
        self,
        relabel: fn(Value<'g>) -> Result<Value<'g>, Requirement>,
    ) -> Result<(Value<'g>, Value<'g>), Requirement> {
        if self.target.dtype().is_float() {
            return Err("the target must hold class numbers, as integers");
        }
        let scores = self.class_scores()?;
        let labels = relabel(self.target.cast(DType::I64))?;
        let shape = &scores.shape()[..scores.rank() - 1];
        let labels = self.is_real().select(labels, IGNORED).reshape(shape);
        let Some(capacity) = self.capacity else { return Ok((scores, labels)) };
        targets_only(scores, labels, IGNORED, capacity)
            .ok_or("the scores must come from a wide head")
    }

    /// The output's scores, with the classes on the last axis.
    fn class_scores(self) -> Result<Value<'g>, Requirement> {
        let is_squeezed = self.output.rank() == 1 && self.target.size(0) == 1;
        let logits = logits(if is_squeezed { self.output.unsqueeze(0) } else { self.output });
        let without = |axis: usize| [&logits.shape()[..axis], &logits.shape()[axis + 1..]].concat();
        let fits =
            |&axis: &usize| (1..logits.rank()).contains(&axis) && self.lines_up(&without(axis));
        let last = logits.rank().saturating_sub(1);
        let axis = [last, 1].into_iter().find(fits);
        let axis =
            axis.ok_or("the output must have the target's shape, and one more axis of classes")?;
        if logits.size(axis) < 2 {
            return Err("one score a row is a yes or a no, which is `bce_with_logits`");
        }
        Ok(logits.move_axis(axis, last))
    }

    /// Whether `shape` is the target's, but for axes of size one, or with its first axes merged.
    fn lines_up(self, shape: &[usize]) -> bool {
        let target = self.target.shape();
        let merged = |axes: usize| [&[target[..axes].iter().product()], &target[axes..]].concat();
        let most = if self.has_rows { target.len() } else { 1 };
        (1..=most).any(|axes| long_axes(&merged(axes)) == long_axes(shape))
    }

    /// Which of the target's elements lie in a row that counts.
    pub fn is_real(self) -> Value<'g> {
        self.target.index_along(0).less(real_rows(self.target.graph())).expand(&self.target.shape())
    }
}

fn long_axes(shape: &[usize]) -> Shape {
    shape.iter().copied().filter(|&size| size != 1).collect()
}
