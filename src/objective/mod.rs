//! Objectives. Each calls a model, adds a formula to its graph, and names the figures that come out.
//!
//! A graph never divides by the number of targets. It gives the *sum* of their losses and their
//! *count*, the coordinator adds those over the whole batch, and the optimizer divides once. So the
//! mean is the whole batch's, however the batch was split.

mod build;
mod figures;
mod interval;
mod kinds;
mod own;
mod pair;
mod probabilities;
mod settings;
mod targets_only;

pub use build::{BuildError, Built, Objective};
pub use figures::{ACCURACY, Figures, LOSS, Mean, enter_loss};
pub use kinds::{Kind, Target};
pub use pair::{IGNORED, scores_by_target};
pub use probabilities::logits;
pub use settings::Settings;
