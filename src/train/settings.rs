//! The job file's `[train]` table.

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};

use serde::{Deserialize, Serialize};

use crate::objective::Kind;
use crate::plan::Placement;
use crate::problem::{Problem, ProblemError, unfit};
use crate::run::Figure;
use crate::tensor::DType;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Exactly one of `steps`, `epochs` and `tokens` sets the length of the run.
    pub steps: Option<NonZeroU64>,
    pub epochs: Option<f64>,
    pub tokens: Option<f64>,
    pub batch_size: NonZeroUsize,
    pub micro_batch_size: Option<NonZeroUsize>,
    #[serde(default)]
    pub precision: Precision,
    #[serde(default)]
    pub seed: u64,
    /// Picks the rows that a share in `data.eval` holds out, in place of `seed`.
    pub holdout_seed: Option<u64>,
    /// Bit-for-bit repeats on a GPU too, at some cost. The CPU always has them.
    #[serde(default)]
    pub deterministic: bool,
    pub eval_every: Option<NonZeroU64>,
    /// So many evaluations in a row with no gain end the run.
    pub patience: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// bf16 if every device is a GPU that has it, else f32.
    #[default]
    Auto,
    F32,
    Bf16,
    /// With dynamic loss scaling.
    F16,
    /// bf16, with the large products of training in 8 bits.
    Fp8,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Precision {
    /// The type of the activations, once it is not `Auto`.
    pub fn dtype(self) -> DType {
        match self {
            Self::Auto | Self::F32 => DType::F32,
            Self::Bf16 | Self::Fp8 => DType::Bf16,
            Self::F16 => DType::F16,
        }
    }

    /// The precision that it stands for on these devices: never `Auto`.
    pub(crate) fn on(self, placement: &Placement) -> Result<Self, ProblemError> {
        if let (Self::Fp8, Some(gpu)) = (self, placement.without_fp8()) {
            return Err(unfit(
                format!("`train.precision` is fp8, which the {gpu} does not have"),
                "use auto; fp8 needs compute capability 8.9, as in an RTX 4090, an L4 or an H100",
            ));
        }
        match (self, placement.without_bf16()) {
            (Self::Bf16, Some(gpu)) => Err(unfit(
                format!("`train.precision` is bf16, which the {gpu} does not have"),
                "use f16, f32 or auto",
            )),
            (Self::Auto, _) if placement.prefers_bf16() => Ok(Self::Bf16),
            (Self::Auto, _) => Ok(Self::F32),
            (chosen, _) => Ok(chosen),
        }
    }
}

impl Settings {
    /// The seed that picks the held-out rows.
    pub fn seed_for_holdout(&self) -> u64 {
        self.holdout_seed.unwrap_or(self.seed)
    }

    /// The number of steps in the run.
    pub fn steps(&self, problem: &Problem) -> Result<u64, ProblemError> {
        let batch = self.batch_size.get() as f64;
        let (key, steps) = match (self.steps, self.epochs, self.tokens) {
            (Some(steps), None, None) => return Ok(steps.get()),
            (None, Some(epochs), None) => {
                ("epochs", epochs * problem.training.rows() as f64 / batch)
            }
            (None, None, Some(tokens)) => {
                let length = problem.tokens_per_row.ok_or_else(|| {
                    unfit(
                        "`train.tokens` is set, but the rows are not sequences of tokens",
                        "set `train.steps` or `train.epochs`",
                    )
                })?;
                ("tokens", tokens / length as f64 / batch)
            }
            _ => {
                return Err(unfit(
                    "the length of the run is not clear",
                    "set exactly one of `train.steps`, `train.epochs` and `train.tokens`",
                ));
            }
        };
        match steps.is_finite() && steps > 0.0 {
            // 1.1 × 100 is slightly over 110.
            true => Ok((steps * (1.0 - 4.0 * f64::EPSILON)).ceil() as u64),
            false => Err(unfit(
                format!("`train.{key}` must be a positive number"),
                "it sets the length of the run",
            )),
        }
    }
}

/// Fails unless the problem's evaluations give the figure that `checkpoint.best` names.
pub fn check_figure(problem: &Problem, figure: Figure) -> Result<(), ProblemError> {
    let is_given = match figure {
        Figure::Loss => true,
        Figure::Accuracy => problem.kind.has_accuracy(),
        Figure::Perplexity => problem.kind == Kind::CausalLm,
    };
    match problem.evaluation {
        None => Err(unfit(
            "`checkpoint.best` is set, but there is nothing to evaluate on",
            "set `data.eval`",
        )),
        Some(_) if !is_given => Err(unfit(
            format!("`checkpoint.best` is the {figure}, which `{}` does not give", problem.kind),
            match problem.kind {
                Kind::CausalLm => "use \"loss\" or \"perplexity\"",
                kind if kind.has_accuracy() => "use \"loss\" or \"accuracy\"",
                _ => "use \"loss\"",
            },
        )),
        Some(_) => Ok(()),
    }
}
