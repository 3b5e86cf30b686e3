//! Finding out why a run is slow, or where its numbers go wrong.

mod nan_search;
mod profile;

pub use nan_search::find;
pub use profile::{Timing, measure, profile};
