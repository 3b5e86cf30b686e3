//! Losses, as formulas appended to a model's graph.
//!
//! A graph never divides by the number of targets. It gives the *sum* of their losses and their
//! *count*, the coordinator adds those over the whole batch, and the optimizer divides once. So the
//! mean is the whole batch's, however the batch was split.

mod figures;
mod interval;
mod own;
mod probabilities;

use std::fmt;

pub use figures::{ACCURACY, Figures, LOSS, Mean};
pub use own::{Reading, attach_own};
use probabilities::log_odds;
pub use probabilities::logits;
use serde::{Deserialize, Serialize};

use crate::graph::{Graph, Mode, Origin, Rows, StepInput, Value};
use crate::tensor::{DType, Shape};

/// The label that stands for no target.
pub const IGNORED: i64 = -100;

/// `[loss]`. What is left out is worked out from the model and the data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub kind: Option<Kind>,
    pub output: Option<String>,
    pub target: Option<String>,
    /// The share of each target that is spread over all the classes, in training.
    #[serde(default)]
    pub label_smoothing: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    CrossEntropy,
    /// Cross-entropy of each position against the next one's label.
    CausalLm,
    Mse,
    BceWithLogits,
    /// The model computes its own loss.
    Output,
}

impl Kind {
    pub fn has_accuracy(self) -> bool {
        matches!(self, Self::CrossEntropy | Self::BceWithLogits)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// Makes the loss's figures the outputs of the graph of `output`, whose rows are `rows`. The error says
/// what the loss needs of an output and a target.
pub fn attach<'g>(
    kind: Kind,
    smoothing: f64,
    output: Value<'g>,
    target: Value<'g>,
    rows: &Rows<'g>,
    mode: Mode,
) -> Result<(), &'static str> {
    enter(output.graph());
    if !output.dtype().is_float() {
        return Err("the output must be floating point: use the model's scores, not its argmax");
    }
    let pair = Pair::new(output, target, rows);
    let totals = match kind {
        Kind::CrossEntropy | Kind::CausalLm => {
            // Evaluation's loss stays comparable between runs, and its perplexity true.
            pair.classify(kind, if mode == Mode::Training { smoothing } else { 0.0 })
        }
        _ => pair.compare(kind),
    };
    totals.map(|totals| totals.publish(mode))
}

/// The classes' scores in `output`, a row for each element of `target`, if it has such scores.
pub fn scores_by_target<'g>(
    output: Value<'g>,
    target: Value<'g>,
    rows: &Rows<'g>,
) -> Option<Value<'g>> {
    let pair = output.dtype().is_float().then(|| Pair::new(output, target, rows))?;
    let scores = pair.class_scores().ok()?;
    Some(scores.reshape(&[target.elements(), scores.size(scores.rank() - 1)]))
}

fn enter(graph: &Graph) {
    graph.enter(Origin { layer: "loss".into(), node: "loss".into() });
}

/// Each is summed over all its elements.
struct Totals<'g> {
    loss: Value<'g>,
    targets: Value<'g>,
    correct: Option<Value<'g>>,
}

impl Totals<'_> {
    fn publish(self, mode: Mode) {
        figures::publish(LOSS, self.loss, self.targets);
        if let Some(correct) = self.correct.filter(|_| mode == Mode::Evaluation) {
            figures::publish(ACCURACY, correct, self.targets);
        }
    }
}

/// What a loss compares. Only the target is sure to have an axis of rows, its first.
#[derive(Clone, Copy)]
struct Pair<'g> {
    output: Value<'g>,
    target: Value<'g>,
    /// Whether the output is known to be its rows, one after another.
    has_rows: bool,
}

impl<'g> Pair<'g> {
    fn new(output: Value<'g>, target: Value<'g>, rows: &Rows<'g>) -> Self {
        Self { output: rows.moved_first(output), target, has_rows: rows.has(output) }
    }

    fn compare(self, kind: Kind) -> Result<Totals<'g>, &'static str> {
        if !self.lines_up(&self.output.shape()) {
            return Err("both must have the same shape");
        }
        let (x, y) = (self.output.reshape(&self.target.shape()), self.target.cast(DType::F32));
        let is_real = self.is_real();
        let (losses, correct) = if kind == Kind::Mse {
            ((x - y) * (x - y), None)
        } else {
            let x = log_odds(x);
            (x.softplus() - x * y, Some(x.greater(0.0).equal(y.greater(0.5)) & is_real))
        };
        Ok(Totals { loss: is_real.select(losses, 0.0), targets: is_real, correct })
    }

    fn classify(self, kind: Kind, smoothing: f64) -> Result<Totals<'g>, &'static str> {
        if self.target.dtype().is_float() {
            return Err("the target must hold class numbers, as integers");
        }
        let logits = self.class_scores()?;
        let last = logits.rank() - 1;
        let labels = self.target.cast(DType::I64);
        let labels = if kind == Kind::CausalLm { shifted(labels)? } else { labels };
        let labels = self.is_real().select(labels, IGNORED).reshape(&logits.shape()[..last]);
        let correct =
            (kind == Kind::CrossEntropy).then(|| logits.argmax(last).squeeze(last).equal(labels));
        let targets = labels.is_counted(Some(IGNORED));
        let loss = logits.smoothed_cross_entropy(labels, Some(IGNORED), smoothing);
        Ok(Totals { loss, targets, correct })
    }

    /// The output's scores, with the classes on the last axis.
    fn class_scores(self) -> Result<Value<'g>, &'static str> {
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
    fn is_real(self) -> Value<'g> {
        self.target.index_along(0).less(real_rows(self.target.graph())).expand(&self.target.shape())
    }
}

/// Each position's next label.
fn shifted(labels: Value) -> Result<Value, &'static str> {
    let positions = (1..labels.rank()).rfind(|&axis| labels.size(axis) > 1);
    let axis = positions.ok_or("the target must be [rows, positions], with several positions")?;
    Ok(labels.slice(axis, 1..labels.size(axis)).pad(axis, 0, 1, IGNORED))
}

fn real_rows(graph: &Graph) -> Value<'_> {
    graph.step_input(StepInput::RealRows)
}

fn long_axes(shape: &[usize]) -> Shape {
    shape.iter().copied().filter(|&size| size != 1).collect()
}
