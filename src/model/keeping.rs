//! Copies the files that a run began with into its folder. `kept.rs` shows the layout.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::Model;
use super::error::{ModelError, unwritable};
use super::kept::{ADAPTER, SIDE_FILES, WEIGHTS};
use crate::hub;
use crate::tensor::{map_file, released_blocks};

/// A file to keep.
struct KeptFile {
    name: PathBuf,
    bytes: Bytes,
    /// A file that had these bytes, and that troupe never writes in place.
    link_to: Option<PathBuf>,
}

impl Model {
    /// Copies the model's side files and the adapter that it starts from into the folder `run`. Its
    /// weights are kept too if they are another run's output, which that run may replace.
    pub fn keep_in(&self, run: &Path, is_another_runs: bool) -> Result<(), ModelError> {
        let copy = |name: &str, bytes: Bytes| KeptFile { name: name.into(), bytes, link_to: None };
        let side_files = self.source.as_folder().map(|model| {
            model.side_files().iter().map(|(name, file)| copy(name, file.bytes.clone())).collect()
        });
        let adapter = self
            .starting_adapter
            .as_ref()
            .map(|x| x.files().map(|(name, bytes)| copy(name, bytes)).into());
        let weights =
            (is_another_runs || self.settings.kept.weights.is_some()).then(|| self.weight_files());
        for (name, entries) in [(SIDE_FILES, side_files), (ADAPTER, adapter), (WEIGHTS, weights)] {
            let folder = run.join(name);
            replace(run, &folder, entries).map_err(unwritable(&folder))?;
        }
        self.require_unchanged()
    }

    /// The model's side files that are not as the folder `run` has kept them.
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

    fn weight_files(&self) -> Vec<KeptFile> {
        let files = self.source.files().into_iter().zip(&self.contents);
        // A Hugging Face model's first file is its config.
        let files = Vec::from_iter(files.skip(usize::from(self.source.as_folder().is_some())));
        let folder = files.first().map(|(path, _)| path.with_file_name("")).unwrap_or_default();
        let entry = |(path, bytes): (PathBuf, &Bytes)| KeptFile {
            name: path.strip_prefix(&folder).expect("they lie beside the first").into(),
            bytes: bytes.clone(),
            link_to: path.canonicalize().ok(),
        };
        files.into_iter().map(entry).collect()
    }
}

/// Makes `folder` hold just these entries, or removes it. No reader ever sees only some of them.
fn replace(run: &Path, folder: &Path, entries: Option<Vec<KeptFile>>) -> io::Result<()> {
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

impl KeptFile {
    fn is_at(&self, path: &Path) -> bool {
        map_file(path).is_ok_and(|bytes| released_blocks(&bytes).eq(released_blocks(&self.bytes)))
    }

    /// Writes the file at `path`. A hard link takes no room and is tried first, but it cannot cross
    /// disks, and its original may have been replaced.
    fn put_at(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path.with_file_name(""))?;
        if self.link_to.as_ref().is_some_and(|original| fs::hard_link(original, path).is_ok()) {
            if self.is_at(path) {
                return Ok(());
            }
            fs::remove_file(path)?;
        }
        let mut file = File::create_new(path)?;
        released_blocks(&self.bytes).try_for_each(|block| file.write_all(block))?;
        file.sync_all()
    }
}
