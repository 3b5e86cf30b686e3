//! What a run keeps of the files that it began with, since they may be edited or replaced before
//! it is resumed or exported:
//!
//! ```text
//! source/files/     a Hugging Face model's configs, tokenizer and templates
//! source/adapter/   the adapter of `lora.from`
//! source/weights/   the model's weights, only if another run will replace them when it is extended
//! ```

use std::path::{Path, PathBuf};

pub(super) const SIDE_FILES: &str = "source/files";
pub(super) const ADAPTER: &str = "source/adapter";
pub(super) const WEIGHTS: &str = "source/weights";

/// The copies to read in place of the files that a job names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kept {
    /// Whether the run has a checkpoint. Its configs are then not checked again for unknown keys.
    pub has_begun: bool,
    pub side_files: Option<PathBuf>,
    pub adapter: Option<PathBuf>,
    /// The weights: an ONNX file, or a folder.
    pub weights: Option<PathBuf>,
}

impl Kept {
    /// All that a run with a checkpoint has kept. `model` is the path that its job names.
    pub fn by(run: &Path, model: Option<&Path>) -> Self {
        let existing = |name| Some(run.join(name)).filter(|folder| folder.is_dir());
        let onnx_file =
            |folder: &Path| Some(folder.join(model?.file_name()?)).filter(|x| x.is_file());
        Self {
            has_begun: true,
            side_files: existing(SIDE_FILES),
            adapter: existing(ADAPTER),
            weights: existing(WEIGHTS).map(|folder| onnx_file(&folder).unwrap_or(folder)),
        }
    }
}
