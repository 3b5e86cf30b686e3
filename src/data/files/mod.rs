//! Finds the files that a job names, and keeps those for evaluation apart from those for training.
//!
//! Only names and bytes are looked at here, and no format is parsed.

mod entries;
mod format;
mod listing;
mod place;
mod splits;

pub use entries::{Files, WeightedFiles};
pub use format::{Compression, Format, is_image};
pub use listing::{FolderContents, Lister, absolute, has_extension, require_all_read};
pub use place::Place;
pub use splits::{Separated, are_same, is_split_word, require_one_split, separate};
