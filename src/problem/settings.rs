//! The tables of a job file that say what is to be learned.

use crate::model::{self, LoraSettings};
use crate::{data, objective};

/// The tables that a problem was made from, with all that they left to be worked out filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct ResolvedSettings {
    pub model: model::Settings,
    pub lora: Option<LoraSettings>,
    pub data: data::Settings,
    pub loss: objective::Settings,
}
