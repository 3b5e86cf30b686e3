//! A file on its way into the cache, which it enters only once its size and hash are right.
//!
//! On some network file systems every process gets the lock, so two may download one file at once.
//! Each writes a byte only at its own offset, which makes that harmless.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

use super::client::FileMetadata;

pub struct PartialBlob {
    pub path: PathBuf,
    file: File,
}

impl PartialBlob {
    /// Opens the partial file for `blob`, with whatever an earlier attempt left in it. Its name
    /// differs from `HASH.incomplete`, which other clients append to.
    pub fn open(blob: &Path) -> io::Result<Self> {
        let path = blob.with_added_extension("partial.incomplete");
        let file = File::options().create(true).truncate(false).write(true).open(&path)?;
        Ok(Self { path, file })
    }

    pub fn bytes(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(offset))?;
        file.write_all(bytes)
    }

    /// Moves the file to `blob` if it matches `metadata`, and otherwise deletes it. Returns whether
    /// a matching blob now exists, which another process may have published.
    pub fn publish(self, blob: &Path, metadata: &FileMetadata) -> io::Result<bool> {
        self.file.sync_all()?;
        // Under a name of its own, the file that is checked is the file that is published.
        let folder = blob.with_file_name("");
        let own = tempfile::Builder::new().suffix(".incomplete").tempfile_in(folder)?;
        let own = own.into_temp_path();
        match fs::rename(&self.path, &own) {
            Ok(()) if is_described(&own, metadata)? => own.persist(blob)?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        Ok(has_size(blob, metadata))
    }
}

/// Whether `path` exists and has the size that `metadata` states.
pub fn has_size(path: &Path, metadata: &FileMetadata) -> bool {
    path.metadata().is_ok_and(|file| metadata.bytes.is_none_or(|bytes| bytes == file.len()))
}

/// The hub's ETag is the SHA-256 of a large file, and Git's SHA-1 of a small one. A mirror's ETag
/// of any other form leaves only the size to check.
fn is_described(path: &Path, metadata: &FileMetadata) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let is_hexadecimal = metadata.etag.bytes().all(|x| x.is_ascii_hexdigit());
    let mut hash = match metadata.etag.len() {
        64 if is_hexadecimal => Context::new(&SHA256),
        40 if is_hexadecimal => {
            let mut hash = Context::new(&SHA1);
            hash.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
            hash
        }
        _ => return Ok(has_size(path, metadata)),
    };
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    let found: String = hash.finish().as_ref().iter().map(|x| format!("{x:02x}")).collect();
    Ok(found.eq_ignore_ascii_case(&metadata.etag))
}
