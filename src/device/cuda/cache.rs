//! Results that are slow to make: compiled kernels and timed choices.
//!
//! Each is made once in a process, however many stages ask, and kept on disk for the next. A file
//! that cannot be written, or fails its checksum, only costs the time to make the result again.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::{fs, io};

use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::device::Result;
use crate::environment::cache_root;

/// What `make` gave for this key, which must hold all that the result depends on.
pub fn cached(key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Arc<[u8]>> {
    static CACHE: LazyLock<Cache> = LazyLock::new(|| Cache {
        folder: cache_root().map(|root| root.join("cuda")),
        entries: Mutex::default(),
    });
    CACHE.get(key, make)
}

struct Cache {
    folder: Option<PathBuf>,
    entries: Mutex<BTreeMap<u128, Arc<CacheEntry>>>,
}

/// Locked while its result is being made, so that others wait for that instead of repeating it.
type CacheEntry = Mutex<Option<Arc<[u8]>>>;

impl Cache {
    fn get(&self, key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Arc<[u8]>> {
        let hash = xxh3_128(key.as_bytes());
        let entry = self
            .entries
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(hash)
            .or_default()
            .clone();
        let mut entry = entry.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bytes) = &*entry {
            return Ok(bytes.clone());
        }
        let name = format!("{hash:032x}");
        let bytes = match self.folder.as_ref().and_then(|folder| read(&folder.join(&name))) {
            Some(bytes) => bytes,
            None => {
                let bytes = make()?;
                let _ = self.folder.as_ref().map(|folder| write(folder, &name, &bytes));
                bytes
            }
        };
        Ok(entry.insert(bytes.into()).clone())
    }
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (checksum, bytes) = file.split_first_chunk()?;
    (u64::from_le_bytes(*checksum) == xxh3_64(bytes)).then(|| bytes.into())
}

fn write(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&xxh3_64(bytes).to_le_bytes())?;
    file.write_all(bytes)?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a fresh process gets for one key, if making the result would give `made`.
    fn ask(folder: &Path, made: u8) -> u8 {
        let cache = Cache { folder: Some(folder.into()), entries: Mutex::default() };
        let first = cache.get("key", || Ok(vec![made])).unwrap();
        assert_eq!(cache.get("key", || panic!("made twice")).unwrap(), first);
        first[0]
    }

    #[test]
    fn a_result_outlives_its_process_unless_its_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!([ask(folder.path(), 1), ask(folder.path(), 2)], [1, 1]);
        let path = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        let mut file = fs::read(&path).unwrap();
        *file.last_mut().unwrap() ^= 8;
        fs::write(path, file).unwrap();
        assert_eq!([ask(folder.path(), 3), ask(folder.path(), 4)], [3, 3]);
    }

    #[test]
    fn a_folder_that_cannot_be_made_only_costs_time() {
        let file = NamedTempFile::new().unwrap();
        assert_eq!([1, 2].map(|made| ask(&file.path().join("cache"), made)), [1, 2]);
    }
}
