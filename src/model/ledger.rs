//! The record of the model files that a run has written, so that it removes no others.
//!
//! Each line has a file's hash and its path. A file counts as the run's only while both match, so
//! one that the user has edited, copied or put in its place is the user's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

use crate::tensor::map_file;

const FILE_NAME: &str = "written.txt";

/// A file that is about to be renamed into its place.
pub(super) struct FileMove {
    pub from: PathBuf,
    pub to: PathBuf,
}

pub struct Ledger {
    run: PathBuf,
}

impl Ledger {
    /// The ledger of the run in this folder.
    pub fn of(run: &Path) -> Self {
        Self { run: run.into() }
    }

    pub fn exists(&self) -> bool {
        self.run.join(FILE_NAME).exists()
    }

    /// Whether the run wrote this very file.
    pub(super) fn lists(&self, path: &Path) -> bool {
        let lines = fs::read_to_string(self.run.join(FILE_NAME)).unwrap_or_default();
        let place = format!(" {:?}", self.place(path));
        let hashes = Vec::from_iter(lines.lines().filter_map(|line| line.strip_suffix(&place)));
        !hashes.is_empty() && hash(path).is_ok_and(|hash| hashes.contains(&&*hash))
    }

    /// Records, durably, the content that each of the `moves` is going to put in its place.
    pub(super) fn record(&self, moves: &[FileMove]) -> io::Result<()> {
        let line = |FileMove { from, to }: &FileMove| {
            Ok(format!("{} {:?}\n", hash(from)?, self.place(to)))
        };
        let mut lines = moves.iter().map(line).collect::<io::Result<String>>()?;
        let path = self.run.join(FILE_NAME);
        // A crash may have cut the last line short.
        if fs::read(&path).is_ok_and(|text| text.last().is_some_and(|&last| last != b'\n')) {
            lines.insert(0, '\n');
        }
        let mut file = File::options().create(true).append(true).open(path)?;
        file.write_all(lines.as_bytes())?;
        file.sync_all()
    }

    /// How the ledger names `path`: with no links above it, and relative to the run if it lies
    /// there, since runs move.
    fn place(&self, path: &Path) -> PathBuf {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let real = path.ancestors().skip(1).find_map(|folder| {
            Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?))
        });
        let real = real.unwrap_or(path);
        let within = self.run.canonicalize().ok().and_then(|run| real.strip_prefix(run).ok());
        within.unwrap_or(&real).into()
    }
}

fn hash(path: &Path) -> io::Result<String> {
    Ok(format!("{:032x}", xxh3_128(&map_file(path)?)))
}
