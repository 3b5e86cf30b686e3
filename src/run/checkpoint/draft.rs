//! Writing a checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde::Serialize;
use tempfile::TempDir;

use super::manifest::{self, FORMAT, Manifest, TensorEntry};
use super::reader::read_manifest;
use super::standing::Standing;
use crate::run::crash::crash_point;
use crate::run::disk::{PARTIAL, write_atomically, write_atomically_via};
use crate::run::error::{Result, RunError, cannot};
use crate::run::folder::RunFolder;
use crate::tensor::file::{self, Tensors};

/// A checkpoint that no reader can see yet. Threads share it, by reference or in an `Arc`.
/// Dropping it before a successful commit removes all that was written.
pub struct Draft {
    temporary: TempDir,
    folder: DraftFolder,
    step: u64,
    shares: Vec<OnceLock<BTreeMap<String, TensorEntry>>>,
}

/// Where a draft's shares go. Any process of the job may write there.
pub struct DraftFolder {
    path: PathBuf,
    /// The checkpoint's path once it is committed. Errors name this path, since a draft that fails
    /// is removed.
    destination: PathBuf,
}

/// A share that has been written, and what the manifest will say of it.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Share {
    number: usize,
    entries: BTreeMap<String, TensorEntry>,
}

impl RunFolder {
    /// The folder of the draft that has this [`Draft::name`].
    pub fn draft(&self, name: &str, step: u64) -> DraftFolder {
        DraftFolder { path: self.checkpoints().join(name), destination: self.checkpoint(step) }
    }
}

impl DraftFolder {
    /// Writes and syncs a share, which may be empty. Each share is written once, and no tensor's
    /// name may be in two.
    pub fn write(&self, number: usize, tensors: &Tensors) -> Result<Share> {
        let file = format!("share-{number}.safetensors");
        crash_point();
        if !tensors.is_empty() {
            let written = file::write(&self.path.join(&file), tensors);
            written.map_err(cannot("write", &self.destination.join(&file)))?;
        }
        let entries =
            tensors.iter().map(|(name, tensor)| (name.clone(), TensorEntry::new(&file, tensor)));
        Ok(Share { number, entries: entries.collect() })
    }
}

impl Draft {
    pub(in crate::run) fn new(run: &RunFolder, step: u64, shares: usize) -> Result<Self> {
        let parent = run.checkpoints();
        let temporary = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(&parent);
        let temporary = temporary.map_err(cannot("write in", &parent))?;
        let folder =
            DraftFolder { path: temporary.path().into(), destination: run.checkpoint(step) };
        Ok(Self { temporary, folder, step, shares: vec![OnceLock::new(); shares] })
    }

    /// The name of the draft's folder, by which another process finds it wherever that process has
    /// mounted the run.
    pub fn name(&self) -> String {
        self.temporary.path().file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub fn folder(&self) -> &DraftFolder {
        &self.folder
    }

    /// Records that a share has been written, by this process or another.
    pub fn add(&self, Share { number, entries }: Share) {
        self.shares[number].set(entries).expect("each share is written once");
    }

    pub(in crate::run) fn step(&self) -> u64 {
        self.step
    }

    pub(in crate::run) fn path(&self) -> &Path {
        &self.folder.path
    }

    /// Completes the draft with its manifest, durably. Fails unless every share has been added.
    pub(in crate::run) fn write_manifest(
        &self,
        state: &impl Serialize,
        standing: Standing,
    ) -> Result<()> {
        let step = self.step;
        let mut tensors = BTreeMap::new();
        for (share, entries) in self.shares.iter().enumerate() {
            for (name, entry) in entries.get().ok_or(RunError::Incomplete { step, share })? {
                let earlier = tensors.insert(name.clone(), entry.clone());
                assert!(earlier.is_none(), "`{name}` is in two shares");
            }
        }
        let state = serde_json::to_value(state).expect("the state has a JSON form");
        let standing = Some(standing);
        let manifest =
            Manifest { format: FORMAT, step, state, standing, may_retire: true, tensors };
        let bytes = manifest.to_bytes();
        if bytes.len() > manifest::LIMIT_BYTES {
            return Err(RunError::TooManyTensors { step, count: manifest.tensors.len() });
        }
        // This also syncs the draft's folder, and so the names of the shares.
        write_atomically(&self.folder.path.join(manifest::FILE_NAME), &bytes)
    }
}

/// Replaces the standing in the manifest of the checkpoint of `step`, which has been committed.
pub(in crate::run) fn replace_standing(
    run: &RunFolder,
    step: u64,
    standing: Standing,
) -> Result<()> {
    let checkpoint = run.checkpoint(step);
    let mut manifest = read_manifest(&checkpoint)?;
    manifest.standing = Some(standing);
    let path = checkpoint.join(manifest::FILE_NAME);
    write_atomically_via(&run.checkpoints(), &path, &manifest.to_bytes())
}
