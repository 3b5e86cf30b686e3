//! Training itself: a coordinator actor, an actor for each stage, and the links between them.
//!
//! ```text
//!            ┌──────────── Coordinator ────────────┐     actix mailboxes: what to do next
//!   batches  │  update decisions ▼            ▲ events     │
//!            Stage 0  ⇄  Stage 1  ⇄  …  ⇄  Stage p−1     crossbeam channels: transfer buffers of tensors
//! ```
//!
//! A [`Problem`] joins a model to its data and loss. A [`Setup`] adds the plan for running it, and an
//! [`Engine`] is that plan running. Actors share nothing that changes. In a job of several
//! processes, the first has the engine, and each of the others runs its stages through [`follow`].

mod batch_validator;
mod batches;
mod coordinator;
mod diagnose;
mod engine;
mod error;
mod follower;
mod planning;
mod recorder;
mod settings;
mod setup;

pub use batch_validator::BatchValidator;
pub use coordinator::Outcome;
pub use diagnose::{Timing, profile};
pub use engine::Engine;
pub use error::SetupError;
pub use follower::follow;
pub use recorder::{Recorder, StepObserver};
pub use settings::{Precision, Settings, check_figure};
pub use setup::Setup;

pub use crate::panics::{catch_panic, quieten_caught_panics};
