//! Training: the plan for a problem, and the coordinator that drives it from step to step.
//!
//! A [`Setup`] is a problem with its plan, and an [`Engine`] is that plan running. In a job of
//! several processes the first has the engine, and each of the others runs its stages through
//! [`follow`]. Start at `coordinator::step`, which has one step from its batch to its update.

mod batch_validator;
mod batches;
mod checkpoint_writer;
mod coordinator;
mod engine;
mod entries;
mod error;
mod follower;
mod inspection;
mod nan_search;
mod planning;
mod recorder;
mod settings;
mod setup;

pub use batch_validator::BatchValidator;
pub use checkpoint_writer::CheckpointWriter;
pub use engine::Engine;
pub use error::SetupError;
pub use follower::follow;
pub use recorder::{Recorder, StepObserver};
pub use settings::{Precision, Settings, check_figure};
pub use setup::{DeviceCounts, Setup};

pub use crate::panics::{catch_panic, quieten_caught_panics};
pub use crate::runtime::{Outcome, Timing};
