//! What a run keeps of the files that it began with, since they may be edited or replaced before
//! it is resumed or exported:
//!
//! ```text
//! source/files/     a Hugging Face model's configs, tokenizer and templates
//! source/adapter/   the adapter of `lora.from`
//! source/weights/   the model's weights, only if another run will replace them when it is extended
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::{Model, ModelError, unwritable};
use crate::hub;
use crate::tensor::map_file;

const SIDE_FILES: &str = "source/files";
const ADAPTER: &str = "source/adapter";
const WEIGHTS: &str = "source/weights";

/// The copies to read in place of the files that a job names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kept {
    /// Whether the run has a checkpoint. Its configs are then not judged again.
    pub has_begun: bool,
    pub side_files: Option<PathBuf>,
    pub adapter: Option<PathBuf>,
    /// An ONNX file, or a folder.
    pub weights: Option<PathBuf>,
}

/// A file to keep.
struct Entry {
    name: PathBuf,
    bytes: Bytes,
    /// A file that had these bytes, and that troupe never writes in place.
    link_to: Option<PathBuf>,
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

impl Model {
    /// Has the folder `run` keep its side files and the adapter that it starts from, and its weights
    /// too if they are `another_runs`.
    pub fn keep_in(&self, run: &Path, is_another_runs: bool) -> Result<(), ModelError> {
        let copy = |name: &str, bytes: Bytes| Entry { name: name.into(), bytes, link_to: None };
        let side_files = self.source.as_folder().map(|model| {
            model.side_files().iter().map(|(name, file)| copy(name, file.bytes.clone())).collect()
        });
        let adapter =
            self.given.as_ref().map(|x| x.files().map(|(name, bytes)| copy(name, bytes)).into());
        let weights =
            (is_another_runs || self.settings.kept.weights.is_some()).then(|| self.weight_files());
        for (name, entries) in [(SIDE_FILES, side_files), (ADAPTER, adapter), (WEIGHTS, weights)] {
            let folder = run.join(name);
            replace(run, &folder, entries).map_err(unwritable(&folder))?;
        }
        self.require_unchanged()
    }

    /// Its side files that are not as the folder `run` has kept them.
    pub fn edited_files(&self, run: &Path) -> Vec<PathBuf> {
        let folder = run.join(SIDE_FILES);
        let Some(model) = self.source.as_folder().filter(|_| folder.is_dir()) else {
            return Vec::new();
        };
        let edited = hub::COMPANIONS.into_iter().filter_map(|name| {
            let file = model.side_files().get(name);
            let is_same = fs::read(folder.join(name)).ok().as_deref() == file.map(|x| &*x.bytes);
            (!is_same).then(|| file.map_or_else(|| model.folder().join(name), |x| x.path.clone()))
        });
        edited.collect()
    }

    fn weight_files(&self) -> Vec<Entry> {
        let files = self.source.files().into_iter().zip(&self.contents);
        // A Hugging Face model's first file is its config.
        let files = Vec::from_iter(files.skip(usize::from(self.source.as_folder().is_some())));
        let folder = files.first().map(|(path, _)| path.with_file_name("")).unwrap_or_default();
        let entry = |(path, bytes): (PathBuf, &Bytes)| Entry {
            name: path.strip_prefix(&folder).expect("they lie beside the first").into(),
            bytes: bytes.clone(),
            link_to: path.canonicalize().ok(),
        };
        files.into_iter().map(entry).collect()
    }
}

/// Makes `folder` hold just these entries, or removes it. It is never seen with only some.
fn replace(run: &Path, folder: &Path, entries: Option<Vec<Entry>>) -> io::Result<()> {
    let is_current = match &entries {
        None => !folder.exists(),
        Some(entries) => {
            let is_wanted = |name: &str| entries.iter().any(|entry| entry.name == Path::new(name));
            folder.exists()
                && entries.iter().all(|entry| entry.is_at(&folder.join(&entry.name)))
                && hub::COMPANIONS.iter().all(|name| is_wanted(name) || !folder.join(name).exists())
        }
    };
    if is_current {
        return Ok(());
    }
    // A run folder sweeps away what has this prefix, should a kill leave it there.
    let workspace = tempfile::Builder::new().prefix(".partial-").tempdir_in(run)?;
    let draft = workspace.path().join("draft");
    fs::create_dir(&draft)?;
    entries.iter().flatten().try_for_each(|entry| entry.put_at(&draft.join(&entry.name)))?;
    if folder.exists() {
        fs::rename(folder, workspace.path().join("replaced"))?;
    }
    if entries.is_some() {
        fs::create_dir_all(folder.with_file_name(""))?;
        fs::rename(draft, folder)?;
    }
    Ok(())
}

impl Entry {
    fn is_at(&self, path: &Path) -> bool {
        map_file(path).is_ok_and(|bytes| bytes == self.bytes)
    }

    /// A hard link takes no room, but cannot cross disks, and its file may have been replaced.
    fn put_at(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path.with_file_name(""))?;
        if self.link_to.as_ref().is_some_and(|original| fs::hard_link(original, path).is_ok()) {
            if self.is_at(path) {
                return Ok(());
            }
            fs::remove_file(path)?;
        }
        let mut file = File::create_new(path)?;
        file.write_all(&self.bytes)?;
        file.sync_all()
    }
}
