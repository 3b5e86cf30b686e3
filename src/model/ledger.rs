//! The record of the model files that a run has written, so that it removes no others.
//!
//! Each line has a file's hash and its path. A file counts as the run's only while both match, so
//! one that the user has edited, copied or put in its place is the user's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use xxhash_rust::xxh3::Xxh3;

use crate::tensor::{map_file, released_blocks};

const FILE_NAME: &str = "written.txt";

/// A file that is about to be renamed into its place.
pub(super) struct FileMove {
    pub from: PathBuf,
    pub to: PathBuf,
}

/// The default ledger is that of a trainer that has no run folder yet.
#[derive(Default)]
pub struct Ledger {
    run: Option<PathBuf>,
    /// What has been recorded through this value, whether or not a folder has it too.
    recorded: Mutex<Vec<WrittenFile>>,
}

struct WrittenFile {
    hash: String,
    /// Absolute, and with no links above it.
    path: PathBuf,
}

impl Ledger {
    /// The ledger of the run in this folder.
    pub fn of(run: &Path) -> Self {
        Self { run: Some(run.into()), ..Self::default() }
    }

    pub fn exists(&self) -> bool {
        self.file().is_some_and(|file| file.exists())
    }

    /// Goes on as the ledger of the run in this folder, which is given what has been recorded so far.
    pub fn move_to(&mut self, run: &Path) -> io::Result<()> {
        self.run = Some(run.into());
        self.append(&self.recorded())
    }

    /// Whether the run wrote this very file.
    pub(super) fn lists(&self, path: &Path) -> bool {
        let real = real_path(path);
        let lines = self.file().and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        let place = format!(" {:?}", self.place(&real));
        let recorded = self.recorded();
        let remembered = recorded.iter().filter(|file| file.path == real).map(|file| &*file.hash);
        let stored = lines.lines().filter_map(|line| line.strip_suffix(&place));
        let hashes = Vec::from_iter(stored.chain(remembered));
        !hashes.is_empty() && hash(path).is_ok_and(|hash| hashes.contains(&&*hash))
    }

    /// Records, durably, the content that each of the `moves` is going to put in its place.
    pub(super) fn record(&self, moves: &[FileMove]) -> io::Result<()> {
        let written = |FileMove { from, to }: &FileMove| {
            Ok(WrittenFile { hash: hash(from)?, path: real_path(to) })
        };
        let files = moves.iter().map(written).collect::<io::Result<Vec<_>>>()?;
        let appended = self.append(&files);
        self.recorded().extend(files);
        appended
    }

    fn append(&self, files: &[WrittenFile]) -> io::Result<()> {
        let Some(path) = self.file() else { return Ok(()) };
        let line = |file: &WrittenFile| format!("{} {:?}\n", file.hash, self.place(&file.path));
        let mut lines = String::from_iter(files.iter().map(line));
        // A crash may have cut the last line short.
        if fs::read(&path).is_ok_and(|text| text.last().is_some_and(|&last| last != b'\n')) {
            lines.insert(0, '\n');
        }
        let mut file = File::options().create(true).append(true).open(path)?;
        file.write_all(lines.as_bytes())?;
        file.sync_all()
    }

    /// How the ledger names a `real` path: relative to the run if it lies there, since runs move.
    fn place<'a>(&self, real: &'a Path) -> &'a Path {
        let run = self.run.as_ref().and_then(|run| run.canonicalize().ok());
        run.and_then(|run| real.strip_prefix(run).ok()).unwrap_or(real)
    }

    fn file(&self) -> Option<PathBuf> {
        self.run.as_ref().map(|run| run.join(FILE_NAME))
    }

    fn recorded(&self) -> MutexGuard<'_, Vec<WrittenFile>> {
        self.recorded.lock().expect("nothing panics while it holds the lock")
    }
}

/// `path`, absolute and with no links above it.
fn real_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let real = path
        .ancestors()
        .skip(1)
        .find_map(|folder| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?)));
    real.unwrap_or(path)
}

fn hash(path: &Path) -> io::Result<String> {
    let (file, mut hasher) = (map_file(path)?, Xxh3::new());
    released_blocks(&file).for_each(|block| hasher.update(block));
    Ok(format!("{:032x}", hasher.digest128()))
}
