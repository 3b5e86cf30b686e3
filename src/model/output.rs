//! The job file's `[output]` table. It changes what is saved, and never what is trained.

use serde::{Deserialize, Serialize};

use crate::tensor::Encoding;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub dtype: Dtype,
    /// Whether a run with `[lora]` writes the merged model, and not only its adapter.
    pub merge: bool,
}

/// The type of the saved weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// A type in which the saved model gives the losses that the run reported.
    Auto,
    F32,
    Bf16,
    F16,
}

impl Default for Settings {
    fn default() -> Self {
        Self { dtype: Dtype::Auto, merge: true }
    }
}

impl Dtype {
    /// `None` for [`Dtype::Auto`].
    pub(super) fn encoding(self) -> Option<Encoding> {
        match self {
            Self::Auto => None,
            Self::F32 => Some(Encoding::F32),
            Self::Bf16 => Some(Encoding::Bf16),
            Self::F16 => Some(Encoding::F16),
        }
    }
}
