//! inspect.jsonl: what the layers and the weights held at some steps.

use serde::{Deserialize, Serialize};

use crate::tensor::Shape;

/// A line of inspect.jsonl. `None` stands for a number that is not finite or does not exist.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub step: u64,
    /// The layers, in the order in which they end in the forward pass.
    pub layers: Vec<LayerRecord>,
    /// The trained weights, sorted by name.
    pub weights: Vec<WeightRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerRecord {
    pub layer: String,
    /// The shape of the layer's output, for one micro-batch.
    pub shape: Shape,
    pub dtype: String,
    pub output: Statistics,
    /// The gradient of the step's loss with respect to the output, if any reaches the layer.
    pub gradient: Option<Statistics>,
}

/// A tensor's statistics over the whole batch. `min`, `max`, `mean` and `std` cover only the finite
/// elements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statistics {
    pub size: u64,
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub mean: Option<f64>,
    /// The standard deviation, with `n − 1` in the denominator.
    pub std: Option<f64>,
    pub nan: u64,
    pub infinite: u64,
    pub negative: u64,
    pub positive: u64,
    pub zero: u64,
    pub first: Vec<Option<f32>>,
}

/// The L2 norms of one weight, its gradient and its update.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightRecord {
    pub name: String,
    /// The weight's norm before the update.
    pub norm: Option<f64>,
    /// The gradient's norm before clipping.
    pub grad_norm: Option<f64>,
    pub update_norm: Option<f64>,
    /// `update_norm / norm`.
    pub update_ratio: Option<f64>,
}
