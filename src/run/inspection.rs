//! inspect.jsonl: what the layers and the weights held at some steps.

use serde::{Deserialize, Serialize};

use crate::tensor::Shape;

/// A line of inspect.jsonl. `None` stands for a number that is not finite, or that there is none of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub step: u64,
    /// In the order in which they end.
    pub layers: Vec<LayerRecord>,
    /// Those that train, by name.
    pub weights: Vec<WeightRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerRecord {
    pub layer: String,
    /// Of its output, for one micro-batch.
    pub shape: Shape,
    pub dtype: String,
    pub output: Statistics,
    /// That of the step's loss with respect to the output, if any reaches it.
    pub gradient: Option<Statistics>,
}

/// Over the whole batch. `min`, `max`, `mean` and `std` are those of the finite elements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statistics {
    pub size: u64,
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub mean: Option<f64>,
    /// With `n − 1` in the denominator.
    pub std: Option<f64>,
    pub nan: u64,
    pub infinite: u64,
    pub negative: u64,
    pub positive: u64,
    pub zero: u64,
    pub first: Vec<Option<f32>>,
}

/// L2 norms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightRecord {
    pub name: String,
    /// Before the update.
    pub norm: Option<f64>,
    /// Before clipping.
    pub grad_norm: Option<f64>,
    pub update_norm: Option<f64>,
    /// `update_norm / norm`.
    pub update_ratio: Option<f64>,
}
