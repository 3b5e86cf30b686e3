//! A job's `[loss]` table.

use serde::{Deserialize, Serialize};

use super::kinds::Kind;

/// What is left out is worked out from the model and the data.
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
