//! Estimates of time and memory, from which the search chooses.

mod layers;
mod links;
mod rates;

pub use layers::{LayerCosts, Load, WholeModel};
pub use links::{LinkCost, Reach, nccl_rounds};
pub use rates::{Beside, CostModel, NCCL_SHARE, Processor};
