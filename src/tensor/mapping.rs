//! Mapped files, which other programs may write to, truncate, replace or delete at any time.
//!
//! Reading a mapping never kills the process: once its file has been truncated, it reads as zeros.
//! So a reader first copies what it needs, then asks whether the file is unchanged, and only then
//! uses the copy. A file that is deleted or replaced by a rename has not changed, since the mapping
//! keeps its content.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use bytes::Bytes;
use memmap2::Mmap;
use miette::Diagnostic;
use thiserror::Error;

use super::stamp::FileStamp;

/// The most mapped files that keep a descriptor, of the 1,024 that a process may usually have.
const MOST_DESCRIPTORS: usize = 128;

/// The most files that extents keep mapped, of the 65,530 mappings that Linux usually allows.
const MOST_MAPPINGS: usize = 50_000;

/// Every live mapping, by its first address. No mapped byte is read while this is locked.
static MAPPINGS: RwLock<BTreeMap<usize, Arc<MappedFile>>> = RwLock::new(BTreeMap::new());

#[derive(Clone, Debug, Error, Diagnostic)]
#[error("{} has changed since troupe opened it", path.display())]
#[diagnostic(help(
    "nothing that was read from it since has been used: put the file back as it was, and run the \
     same command again"
))]
pub struct FileChanged {
    pub path: PathBuf,
}

/// Maps a whole file read-only. Pages are read when touched, so size costs nothing. What is read
/// from the mapping may be used only once [`require_unchanged`] has passed.
pub fn map_file(path: &Path) -> io::Result<Bytes> {
    Mapping::new(path).map(Bytes::from_owner)
}

/// Fails if any of these `slices` lies in a mapped file that has been written to since it was
/// mapped. Call it after reading them, even if that failed. It costs one `stat` for each file.
pub fn require_unchanged<'a>(
    slices: impl IntoIterator<Item = &'a Bytes>,
) -> Result<(), FileChanged> {
    let files = slices.into_iter().filter_map(|slice| file_at(slice.as_ptr().addr()));
    let files = BTreeMap::from_iter(files.map(|file| (file.addresses.start, file)));
    files.values().try_for_each(|file| file.require_unchanged())
}

/// If `bytes` lie in a mapped file, takes their pages out of the process's resident memory. They
/// stay in the system's cache, and come back if they are read again.
pub fn release_pages(bytes: &Bytes) {
    /// Reading one page maps its neighbours too, up to a huge page.
    const UNIT: usize = 2 << 20;
    let range = bytes.as_ptr_range();
    let Some(file) = file_at(range.start.addr()) else { return };
    let start = (range.start.addr() / UNIT * UNIT).max(file.addresses.start);
    let end = range.end.addr().next_multiple_of(UNIT).min(file.addresses.end);
    // SAFETY: `bytes` keeps the whole file mapped.
    unsafe { release(start..end) };
}

/// `bytes` in blocks, each released once the next is asked for, so that reading through a large
/// file never makes all of it resident.
pub fn released_blocks(bytes: &Bytes) -> impl Iterator<Item = &[u8]> {
    const BLOCK_BYTES: usize = 8 << 20;
    let (mut blocks, mut last) = (bytes.chunks(BLOCK_BYTES), None);
    std::iter::from_fn(move || {
        if let Some(block) = last {
            release_pages(&bytes.slice_ref(block));
        }
        last = blocks.next();
        last
    })
}

/// Like [`release_pages`], for the whole of each file that these `slices` lie in, and in every
/// mapping of it: a file may have been opened more than once.
pub fn release_files<'a>(slices: impl IntoIterator<Item = &'a Bytes>) {
    let files = Vec::from_iter(slices.into_iter().filter_map(|x| file_at(x.as_ptr().addr())));
    let paths = HashSet::<_>::from_iter(files.iter().map(|file| file.path.as_os_str()));
    let mappings = mappings();
    for file in mappings.values().filter(|file| paths.contains(file.path.as_os_str())) {
        // SAFETY: a mapping leaves the table before it is unmapped, and the table is locked.
        unsafe { release(file.addresses.clone()) };
    }
}

/// # Safety
/// The `addresses` must lie in a read-only mapping of a file, which has no changes to lose.
unsafe fn release(addresses: Range<usize>) {
    // SAFETY: as the caller promises.
    #[cfg(unix)]
    unsafe {
        let start = std::ptr::without_provenance_mut(addresses.start);
        libc::madvise(start, addresses.len(), libc::MADV_DONTNEED)
    };
}

/// A range of a file, or of memory, that is read again and again. A process may hold any number of
/// extents: if too many files are mapped already, an extent's file is mapped only during each read,
/// and so must keep its name.
#[derive(Clone)]
pub struct Extent {
    /// The bytes, or `None` if the file is mapped only during reads.
    bytes: Option<Bytes>,
    /// The file that the bytes lie in, or `None` for bytes in memory.
    file: Option<Arc<MappedFile>>,
    /// Where the bytes lie within the file.
    range: Range<usize>,
}

impl Extent {
    pub fn new(bytes: Bytes) -> Self {
        let is_kept = mappings().len() <= MOST_MAPPINGS;
        Self::keeping(bytes, is_kept)
    }

    fn keeping(bytes: Bytes, is_kept: bool) -> Self {
        let address = bytes.as_ptr().addr();
        let file = file_at(address);
        let start = file.as_ref().map_or(0, |file| address - file.addresses.start);
        let range = start..start + bytes.len();
        Self { bytes: (is_kept || file.is_none()).then_some(bytes), file, range }
    }

    pub fn size_bytes(&self) -> usize {
        self.range.len()
    }

    /// What `read` makes of the bytes, if they are still those that the file had when it was
    /// opened.
    pub fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T, FileChanged> {
        let Some(bytes) = &self.bytes else { return self.read_unmapped(read) };
        let result = read(bytes);
        self.file.as_deref().map_or(Ok(()), MappedFile::require_unchanged)?;
        Ok(result)
    }

    fn read_unmapped<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T, FileChanged> {
        let file = self.file.as_deref().expect("bytes in memory are kept");
        let again = Mapping::new(&file.path).map_err(|_| file.changed())?;
        let result = read(again.map.get(self.range.clone()).ok_or_else(|| file.changed())?);
        if !again.file.stamp().is_same_file(&file.stamp()) {
            return Err(file.changed());
        }
        again.file.require_unchanged()?;
        file.require_unchanged()?;
        Ok(result)
    }
}

/// Owns a mapping, and its entry in [`MAPPINGS`].
struct Mapping {
    map: Mmap,
    file: Arc<MappedFile>,
}

impl Mapping {
    fn new(path: &Path) -> io::Result<Self> {
        #[cfg(unix)]
        truncation::survive();
        let descriptor = File::open(path)?;
        let stamp = FileStamp::new(&descriptor.metadata()?);
        // SAFETY: another program may change these bytes, which troupe only copies and parses with
        // bounds checks, and then discards unless the file is unchanged. Pages that a truncation
        // takes away are replaced by zeros.
        let map = unsafe { Mmap::map(&descriptor) }?;
        let start = map.as_ptr().addr();
        let path = std::path::absolute(path)?;

        let mut mappings = MAPPINGS.write().unwrap_or_else(PoisonError::into_inner);
        let file = Arc::new(MappedFile {
            path,
            addresses: start..start + map.len(),
            descriptor: (mappings.len() < MOST_DESCRIPTORS).then_some(descriptor),
            stamp: Mutex::new(stamp),
            has_changed: AtomicBool::new(false),
        });
        mappings.insert(start, file.clone());
        Ok(Self { map, file })
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.write().unwrap_or_else(PoisonError::into_inner).remove(&self.file.addresses.start);
    }
}

struct MappedFile {
    path: PathBuf,
    addresses: Range<usize>,
    /// An open descriptor, by which the file can still be checked once it has lost its name.
    descriptor: Option<File>,
    /// The file's stamp as of the last check that passed.
    stamp: Mutex<FileStamp>,
    has_changed: AtomicBool,
}

impl MappedFile {
    fn require_unchanged(&self) -> Result<(), FileChanged> {
        let earlier = self.stamp();
        let named = fs::metadata(&self.path).ok().map(|metadata| FileStamp::new(&metadata));
        let is_written = match named.filter(|now| now.is_same_file(&earlier)) {
            Some(now) if now.is_written_since(&earlier) => true,
            Some(now) => {
                *self.stamp.lock().unwrap_or_else(PoisonError::into_inner) = now;
                false
            }
            None => {
                let metadata = self.descriptor.as_ref().and_then(|file| file.metadata().ok());
                metadata
                    .is_some_and(|metadata| FileStamp::new(&metadata).is_modified_since(&earlier))
            }
        };
        let was_written = self.has_changed.fetch_or(is_written, Ordering::SeqCst);
        if is_written || was_written { Err(self.changed()) } else { Ok(()) }
    }

    fn stamp(&self) -> FileStamp {
        *self.stamp.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn changed(&self) -> FileChanged {
        FileChanged { path: self.path.clone() }
    }
}

fn mappings() -> RwLockReadGuard<'static, BTreeMap<usize, Arc<MappedFile>>> {
    MAPPINGS.read().unwrap_or_else(PoisonError::into_inner)
}

fn file_at(address: usize) -> Option<Arc<MappedFile>> {
    let mappings = mappings();
    let (_, file) = mappings.range(..=address).next_back()?;
    file.addresses.contains(&address).then(|| file.clone())
}

/// Unix raises SIGBUS when a page past the end of a mapped file is read. Windows refuses to
/// truncate a mapped file.
#[cfg(unix)]
mod truncation {
    use std::ffi::{c_int, c_void};
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering;
    use std::{mem, ptr};

    /// The action that SIGBUS had before.
    static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

    /// Installs the handler, once, that makes a truncated mapping read as zeros.
    pub fn survive() {
        // SAFETY: zeros are a valid `sigaction`, and the handler has the form that SA_SIGINFO
        // needs.
        PREVIOUS.get_or_init(|| unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            let mut previous = mem::zeroed();
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        });
    }

    /// Handles SIGBUS. On return the faulting read is repeated: it finds zeros if it lay in one of
    /// troupe's mappings, and otherwise meets the previous action.
    extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `siginfo_t`, which for this code holds an address.
        let address = unsafe { ((*info).si_code == libc::BUS_ADRERR).then(|| (*info).si_addr()) };
        // The lookup allocates nothing, and a thread that is reading a mapping cannot hold its
        // lock.
        if let Some(file) = address.and_then(|address| super::file_at(address.addr())) {
            file.has_changed.store(true, Ordering::SeqCst);
            let start = ptr::without_provenance_mut(file.addresses.start);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: this replaces exactly that mapping, which the interrupted reader keeps alive.
            let zeros =
                unsafe { libc::mmap(start, file.addresses.len(), libc::PROT_READ, flags, -1, 0) };
            if zeros != libc::MAP_FAILED {
                return;
            }
        }
        if let Some(previous) = PREVIOUS.get() {
            // SAFETY: it is an action that the kernel gave.
            unsafe { libc::sigaction(signal, previous, ptr::null_mut()) };
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::time::SystemTime;

    use super::*;

    const LENGTH: usize = 1 << 16;

    fn writable(path: &Path) -> File {
        File::options().write(true).open(path).unwrap()
    }

    fn backdate(path: &Path) {
        writable(path).set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }

    /// The sum of a file of ones, as an extent reads it after the `change`.
    fn sum_after(is_kept: bool, change: impl Fn(&Path)) -> Result<usize, FileChanged> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ones");
        fs::write(&path, [1; LENGTH]).unwrap();
        backdate(&path);
        let extent = Extent::keeping(map_file(&path).unwrap().slice(1..), is_kept);
        change(&path);
        extent.read(|bytes| 1 + bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>())
    }

    #[test]
    fn a_file_that_is_written_to_or_truncated_is_named() {
        let changes: [fn(&Path); 4] = [
            |path| writable(path).set_len(0).unwrap(),
            |path| writable(path).set_len(LENGTH as u64 - 1).unwrap(),
            |path| fs::write(path, [2; LENGTH]).unwrap(),
            |path| {
                fs::rename(path, path.with_extension("old")).unwrap();
                writable(&path.with_extension("old")).set_len(0).unwrap();
            },
        ];
        for (change, is_kept) in changes.into_iter().flat_map(|x| [(x, true), (x, false)]) {
            assert!(sum_after(is_kept, change).unwrap_err().path.ends_with("ones"));
        }
    }

    #[test]
    fn a_write_is_seen_though_the_time_of_modification_is_put_back() {
        let changed = |path: &Path| FileStamp::new(&path.metadata().unwrap());
        let rewrite = |path: &Path| {
            let before = changed(path);
            // The clock of a file's times may tick only every few milliseconds.
            while changed(path) == before {
                fs::write(path, [2; LENGTH]).unwrap();
                backdate(path);
            }
        };
        assert!(sum_after(true, rewrite).is_err());
    }

    #[test]
    fn a_mapped_file_may_be_replaced_deleted_linked_or_protected() {
        let changes: [fn(&Path); 4] = [
            |path| {
                fs::write(path.with_extension("new"), [2; 3]).unwrap();
                fs::rename(path.with_extension("new"), path).unwrap();
            },
            |path| fs::remove_file(path).unwrap(),
            |path| fs::hard_link(path, path.with_extension("link")).unwrap(),
            |path| fs::set_permissions(path, fs::Permissions::from_mode(0o400)).unwrap(),
        ];
        for change in changes {
            assert_eq!(sum_after(true, change).unwrap(), LENGTH);
        }
        assert_eq!(sum_after(false, |_| ()).unwrap(), LENGTH);
        assert!(changes[..2].iter().all(|change| sum_after(false, change).is_err()));
    }

    #[test]
    fn a_slice_is_traced_to_its_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, [1; LENGTH]).unwrap();
        let slices = [Bytes::from_static(b"memory"), map_file(file.path()).unwrap().slice(9000..)];
        require_unchanged(&slices).unwrap();
        file.as_file().set_len(10).unwrap();
        assert!(slices[1].iter().all(|&byte| byte == 0));
        assert_eq!(require_unchanged(&slices).unwrap_err().path, file.path());
        require_unchanged(&slices[..1]).unwrap();
    }
}
