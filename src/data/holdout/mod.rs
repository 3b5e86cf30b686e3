//! Keeps the rows that are evaluated on out of those that are trained on.
//!
//! Rows are compared by a hash of their values, so equal rows count as one wherever they lie. For a
//! language model, whole documents are compared, before they are packed into rows.

mod choice;
mod documents;
mod rows;
mod sample;

pub use choice::Split;
pub use sample::{RowSample, SharedRows};
