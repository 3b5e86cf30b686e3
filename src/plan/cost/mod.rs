//! Estimates of time and memory, from which the search chooses.

mod layers;
mod rates;

pub use layers::{LayerCosts, Load, WholeModel};
pub use rates::{CostModel, Processor, Reach};
