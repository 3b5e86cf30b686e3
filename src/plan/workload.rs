//! What a plan is made for.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use crate::graph::Graph;
use crate::optimizer::Optimizer;
use crate::tensor::{DType, Shape};

/// An input of a graph whose loss is scaled. It is an integer, since those are ready before any
/// activation: so the loss and its gradient stay one kernel.
pub const LOSS_SCALE: &str = "troupe/loss_scale";

/// What is to be trained.
pub struct Workload<'a> {
    /// The graph of a micro-batch of `rows`, whose outputs are the loss's totals.
    pub training: &'a Graph,
    /// The same for shorter rows, longest first, each with the share of the steps that it could run.
    pub shorter: &'a [(Graph, f64)],
    pub evaluation: Option<&'a Graph>,
    pub rows: usize,
    pub batch_rows: usize,
    /// Every weight's shape, as the model has it.
    pub weights: &'a BTreeMap<String, Shape>,
    pub frozen: &'a BTreeSet<String>,
    pub optimizer: &'a Optimizer,
    /// The type that the graphs store activations in.
    pub dtype: DType,
    /// If the loss is scaled: what to divide [`LOSS_SCALE`] by, to get the loss's own gradient.
    pub scale_divisor: Option<f64>,
    pub deterministic: bool,
    /// Whether to add [`Probes`].
    pub probed: bool,
    /// The steps between those that run with [`Taps`].
    pub inspect_every: Option<NonZeroU64>,
}

/// The forms in which a chunk is compiled. Each has its own memory layout, and so its own links.
/// A number is that of the rows' length: 0 for the longest, and then [`Workload::shorter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Variant {
    Training(usize),
    Evaluation,
    /// Training, with [`Taps`].
    Inspection(usize),
}

impl Workload<'_> {
    /// In the whole batch.
    pub(crate) fn micro_batches(&self) -> usize {
        self.batch_rows.div_ceil(self.rows)
    }
}
