//! A model, its data and an objective, checked against each other, and their rows as batches.
//!
//! It holds all that a job says of *what* is to be learned, and nothing of where or how fast.

mod batches;
mod datasets;
mod definition;
mod error;
mod graphs;
mod inference;
mod inputs;
mod next_token;
mod probe;
mod settings;
mod standalone;
mod validate;

pub use batches::{BatchBuilder, BatchCounts, Capacity, CountGraph, Length, MicroBatch, key};
pub use definition::Problem;
pub use error::{ProblemError, unfit};
pub use graphs::{Narrowing, ObjectiveGraph};
pub use settings::ResolvedSettings;
pub use validate::{check, check_probabilities};
