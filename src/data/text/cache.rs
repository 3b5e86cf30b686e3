//! The token cache: a folder of results, each in a file that is named by a hash of its inputs.
//!
//! A file appears whole, by renaming, and equal names mean equal contents. So any number of
//! processes may share the folder with no lock, and a killed one leaves only finished work.
//!
//! Tokens give the text away, so only their owner may read the files.

use std::array;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use bytemuck::Pod;
use bytes::Bytes;
use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::archive::Archivable;
use crate::data::error::DataError;
use crate::environment::cache_root;
use crate::tensor::{FileChanged, map_file, require_unchanged};

/// Part of every key. Raise it whenever the same input would give another file.
const VERSION: u32 = 3;

/// A file holds a checksum of the rest, the lengths of its three parts, and the parts: a summary
/// and two arrays. Each of these starts at a multiple of this many bytes.
const ALIGNMENT: usize = 16;
const PARTS: usize = 3;
const HEADER_BYTES: usize = ALIGNMENT * (1 + PARTS);

/// How the name of a file starts while it is written.
const PARTIAL: &str = ".partial";

/// A hash of everything that a result depends on.
pub fn key(inputs: impl Serialize) -> u128 {
    let inputs = (VERSION, env!("CARGO_PKG_VERSION"), cfg!(target_endian = "little"), inputs);
    xxh3_128(&serde_json::to_vec(&inputs).expect("the inputs are plain data"))
}

#[derive(Clone)]
pub struct TokenCache {
    folder: PathBuf,
}

/// A result: a summary that is read at once, and two arrays that stay in the mapped file.
#[derive(Clone)]
pub struct CacheEntry<S> {
    pub summary: S,
    arrays: [Bytes; 2],
    /// The [`stamp`] of the entry's file, which changes if the file does.
    pub stamp: u128,
}

impl<S> CacheEntry<S> {
    /// A result that is not worth a file.
    pub fn unsaved(summary: S) -> Self {
        Self { summary, arrays: [no_bytes(), no_bytes()], stamp: 0 }
    }

    pub fn bytes(&self, array: usize) -> &Bytes {
        &self.arrays[array]
    }

    pub fn array<T: Pod>(&self, array: usize) -> &[T] {
        bytemuck::cast_slice(&self.arrays[array])
    }

    /// Fails if the file has changed, in which case what was read of the arrays must be discarded.
    pub fn require_unchanged(&self) -> Result<(), FileChanged> {
        require_unchanged(&self.arrays)
    }
}

impl TokenCache {
    /// The cache in the `chosen` folder, or else under the root of troupe's caches.
    pub fn new(chosen: Option<&Path>) -> Result<Self, DataError> {
        let folder = chosen.map(PathBuf::from).or_else(|| Some(cache_root()?.join("tokens")));
        let cache = Self { folder: folder.ok_or(DataError::NoCache)? };
        #[cfg(unix)]
        cache.make_files_private();
        Ok(cache)
    }

    /// Narrows the permissions of cache files that others may read. Other users' files stay as they
    /// are.
    #[cfg(unix)]
    fn make_files_private(&self) {
        use std::os::unix::fs::PermissionsExt;
        let is_own_name = |name: &str| {
            name.starts_with(PARTIAL)
                || (name.len() == 32 && u128::from_str_radix(name, 16).is_ok())
        };
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let is_open =
                |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o77 != 0;
            if entry.file_name().to_str().is_some_and(is_own_name)
                && entry.metadata().is_ok_and(is_open)
            {
                _ = fs::set_permissions(entry.path(), fs::Permissions::from_mode(0o600));
            }
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The entry for `key`, unless it is missing or damaged. The whole file is read, to verify its
    /// checksum.
    pub fn get<S: Archivable>(&self, key: u128) -> Option<CacheEntry<S>> {
        self.open(key, |file, _| file[..ALIGNMENT] == xxh3_128(&file[ALIGNMENT..]).to_le_bytes())
    }

    /// The entry for `key`, if its file still has this `stamp`. Only the summary is read.
    pub fn get_untouched<S: Archivable>(&self, key: u128, stamp: u128) -> Option<CacheEntry<S>> {
        self.open(key, |_, found| found == stamp)
    }

    pub fn put<S: Archivable>(
        &self,
        key: u128,
        summary: &S,
        [first, second]: [&[u8]; 2],
    ) -> Result<CacheEntry<S>, DataError> {
        let written = self.write(key, [&summary.encode(), first, second]).and_then(|()| {
            self.open(key, |_, _| true).ok_or_else(|| io::Error::other("it cannot be mapped"))
        });
        written.map_err(|cause| DataError::Cache { path: self.path(key), cause })
    }

    fn path(&self, key: u128) -> PathBuf {
        self.folder.join(format!("{key:032x}"))
    }

    fn open<S: Archivable>(
        &self,
        key: u128,
        is_sound: impl Fn(&[u8], u128) -> bool,
    ) -> Option<CacheEntry<S>> {
        let path = self.path(key);
        let stamp = stamp(&path).ok()?;
        let file = map_file(&path).ok()?;
        if file.len() < HEADER_BYTES || !is_sound(&file, stamp) {
            return None;
        }
        let mut start = HEADER_BYTES;
        let [summary, first, second] = array::from_fn::<_, PARTS, _>(|part| {
            let length = u128::from_le_bytes(file.as_chunks().0[1 + part]).try_into().ok()?;
            let range = start..start.checked_add(length).filter(|&end| end <= file.len())?;
            start = range.end.next_multiple_of(ALIGNMENT);
            // An empty slice would lose the mapping's alignment.
            Some(if range.is_empty() { no_bytes() } else { file.slice(range) })
        });
        Some(CacheEntry { summary: S::decode(&summary?)?, arrays: [first?, second?], stamp })
    }

    fn write(&self, key: u128, parts: [&[u8]; PARTS]) -> io::Result<()> {
        let lengths = parts.map(|part| (part.len() as u128).to_le_bytes());
        let padding = |part: &[u8]| &[0; ALIGNMENT][..part.len().wrapping_neg() % ALIGNMENT];
        let padded = parts.iter().flat_map(|&part| [part, padding(part)]);
        let pieces: Vec<_> = [lengths.as_flattened()].into_iter().chain(padded).collect();
        let mut checksum = Xxh3::new();
        pieces.iter().for_each(|piece| checksum.update(piece));

        let mut folder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
        folder.recursive(true).create(&self.folder)?;
        // A temporary file is private, whatever the umask.
        let mut file = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(&self.folder)?;
        file.write_all(&checksum.digest128().to_le_bytes())?;
        pieces.iter().try_for_each(|piece| file.write_all(piece))?;
        file.as_file().sync_all()?;
        file.persist(self.path(key))?;
        Ok(())
    }
}

fn no_bytes() -> Bytes {
    Bytes::from_static(bytemuck::cast_slice::<u128, u8>(&[]))
}

/// A hash of a file's metadata, which tells without reading the file whether it has changed. It
/// includes the time of the last change of status, since programs such as `cp -p` can put the time
/// of modification back.
pub fn stamp(path: &Path) -> io::Result<u128> {
    let status = fs::metadata(path)?;
    let modified = status.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    #[cfg(unix)]
    let modified = {
        use std::os::unix::fs::MetadataExt;
        (modified, status.ctime(), status.ctime_nsec())
    };
    Ok(key((status.len(), modified)))
}
