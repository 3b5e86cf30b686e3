//! What a program sees of troupe: a job that it trains a step at a time. The work is done in
//! [`crate::runner`], as it is for the commands.

mod batch;
mod options;
mod trainer;

pub use batch::{Batch, Element};
pub use options::Options;
pub use trainer::Trainer;

pub use crate::runner::Error;

/// The result of everything that can fail here.
pub type Result<T> = std::result::Result<T, Error>;
