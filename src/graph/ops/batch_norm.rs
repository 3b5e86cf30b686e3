//! What a graph records of each batch norm. The arithmetic is in `nn/batch_norm.rs`.

use std::sync::Arc;

/// The statistics of one batch norm, by their weights' names.
#[derive(Clone, Debug, PartialEq)]
pub struct Running {
    pub mean: Arc<str>,
    pub variance: Arc<str>,
    /// The share of the old values that a step keeps.
    pub momentum: f64,
    /// How many values of each channel the layer sees in one micro-batch.
    pub count: usize,
}

impl Running {
    pub fn holds(&self, weight: &str) -> bool {
        *self.mean == *weight || *self.variance == *weight
    }
}
