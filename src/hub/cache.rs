//! One model's part of the cache that the hub's clients share:
//!
//! ```text
//! models--owner--name/refs/REVISION               the commit that a branch or tag last named
//!                     blobs/HASH                  a file's content; *.incomplete on its way
//!                     snapshots/COMMIT/FILE       a link to a blob
//!                     .no_exist/COMMIT/FILE       empty: the commit has no such file
//! .locks/models--owner--name/HASH.lock            held while a blob is written
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::error::{HubError, Result};

pub struct ModelCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl ModelCache {
    pub fn of(model: &str, root: &Path) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The commit that a branch or tag named when it was last fetched.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit || self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        create(&self.folder.join("refs").join(revision), |path| {
            let mut file =
                tempfile::Builder::new().make_in(&self.folder, |at| File::create_new(at))?;
            file.write_all(commit.as_bytes())?;
            Ok(file.persist(path).map(drop)?)
        })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    /// Records that `commit` has no such file. That only saves a request, so a failure is ignored.
    pub fn note_absent(&self, commit: &str, file: &str) {
        _ = create(&self.absence(commit, file), |path| File::create(path));
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Takes the lock for writing and linking a blob, which is held until the result is dropped.
    /// Calls `waiting` first if another process holds it.
    pub fn lock(&self, etag: &str, waiting: impl FnOnce()) -> Result<File> {
        create(&self.locks.join(format!("{etag}.lock")), |path| {
            let file = File::create(path)?;
            match file.try_lock() {
                Err(fs::TryLockError::WouldBlock) => {
                    waiting();
                    file.lock()?;
                }
                Err(fs::TryLockError::Error(error))
                    if error.kind() != io::ErrorKind::Unsupported =>
                {
                    return Err(error);
                }
                _ => {}
            }
            Ok(file)
        })
    }

    /// Makes a blob a file of a snapshot. Without symbolic links, the blob itself is moved.
    pub fn link(&self, etag: &str, commit: &str, file: &str) -> Result<()> {
        create(&self.snapshot(commit).join(file), |path| {
            // By a rename, since another process's link, or one to a deleted blob, may be there.
            #[cfg(unix)]
            {
                let target = "../".repeat(1 + file.split('/').count()) + "blobs/" + etag;
                let make = |at: &Path| std::os::unix::fs::symlink(&target, at);
                if let Ok(link) = tempfile::Builder::new().make_in(&self.folder, make) {
                    return Ok(link.persist(path)?);
                }
            }
            fs::rename(self.blob(etag), path)
        })
    }
}

/// Makes the folder of `path`, and then calls `make`.
pub fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path));
    made.map_err(|cause| HubError::Cache { path: path.into(), cause })
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
}
