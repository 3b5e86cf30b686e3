//! Estimates of time and memory, from which the search chooses.

mod layers;
mod rates;

pub use layers::Outline;
pub use rates::{Clock, Processor, Reach};
