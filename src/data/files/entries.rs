//! The files that `data.train` or `data.eval` names, and the weights with which they are mixed.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::format::Format;
use super::listing::{self, Lister};
use crate::data::error::DataError;

/// Files, folders and globs; once resolved, only files and folders of images. In a job file, a
/// string, or a list of strings and of tables such as `{ path = "a.jsonl", weight = 3 }`.
#[derive(Clone, Debug, Default)]
pub struct Files {
    paths: Vec<PathBuf>,
    /// The weighted parts, which cover `paths` in order. Empty unless the job gives a weight.
    weighted: Vec<WeightedFiles>,
    /// For each folder and glob, the files that it stood for.
    found: Vec<Vec<PathBuf>>,
    /// The files that an entry names directly, and not through a folder or a glob.
    named: BTreeSet<PathBuf>,
    /// The files that lie in the named folders, but are not read.
    skipped: Vec<PathBuf>,
}

/// Some consecutive files, from which a fixed share of the rows is drawn.
#[derive(Clone, Debug, PartialEq)]
pub struct WeightedFiles {
    pub files: Range<usize>,
    pub weight: f64,
}

impl Files {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, ..Self::default() }
    }

    /// The files that these entries name, as absolute paths and without repeats. They are sorted,
    /// or with weights sorted within each entry. Errors name the job's `key`.
    pub fn resolve(&self, key: &'static str, base: &Path) -> Result<Self, DataError> {
        self.resolve_with(&Lister { key, base, cache: None })
    }

    pub(crate) fn resolve_with(&self, lister: &Lister) -> Result<Self, DataError> {
        let mut resolved = Self { skipped: self.skipped.clone(), ..Self::default() };
        let mut listings = Vec::new();
        for entry in &self.paths {
            let listing = lister.list(entry)?;
            match listing.is_named {
                true => resolved.named.extend(listing.files.iter().cloned()),
                false => resolved.found.push(listing.files.clone()),
            }
            resolved.skipped.extend(listing.skipped.iter().cloned());
            listings.push(listing);
        }
        let mut seen = BTreeSet::new();
        for WeightedFiles { files, weight } in self.parts() {
            // A file that is named by itself has that entry's weight, and not its folder's.
            let own = listings[files.clone()].iter().flat_map(|listing| {
                listing.files.iter().filter(|&x| listing.is_named || !resolved.named.contains(x))
            });
            let own = BTreeSet::from_iter(own.filter(|&file| seen.insert(file)).cloned());
            if own.is_empty() {
                return Err(match self.paths.get(files.start) {
                    Some(entry) => DataError::at(
                        format_args!("`{}`", lister.key),
                        format!("other entries name every file of {}", entry.display()),
                        "name each file once, with its weight",
                    ),
                    None => DataError::EmptyList { key: lister.key },
                });
            }
            resolved.push(own, self.is_weighted().then_some(weight));
        }
        Format::shared_by(&resolved.paths)?;
        Ok(resolved)
    }

    fn push(&mut self, paths: impl IntoIterator<Item = PathBuf>, weight: Option<f64>) {
        let start = self.paths.len();
        self.paths.extend(paths);
        let files = start..self.paths.len();
        if let Some(weight) = weight.filter(|_| !files.is_empty()) {
            self.weighted.push(WeightedFiles { files, weight });
        }
    }

    /// These files, less those that `is_kept` refuses. A weight that is left with no file is
    /// dropped.
    pub(crate) fn filtered(&self, is_kept: impl Fn(&PathBuf) -> bool) -> Self {
        let mut kept = Self { paths: Vec::new(), weighted: Vec::new(), ..self.clone() };
        for WeightedFiles { files, weight } in self.parts() {
            let paths = self.paths[files].iter().filter(|path| is_kept(path));
            kept.push(paths.cloned(), self.is_weighted().then_some(weight));
        }
        kept.found.iter_mut().for_each(|found| found.retain(&is_kept));
        kept
    }

    pub fn is_weighted(&self) -> bool {
        !self.weighted.is_empty()
    }

    /// The weighted parts, each of which is sampled separately. Without weights there is one part.
    pub fn parts(&self) -> Vec<WeightedFiles> {
        match self.is_weighted() {
            true => self.weighted.clone(),
            false => vec![WeightedFiles { files: 0..self.paths.len(), weight: 1.0 }],
        }
    }

    /// Whether an entry is this very file, and not a folder or a glob that holds it.
    pub(crate) fn names(&self, file: &Path) -> bool {
        self.named.contains(file)
    }

    /// For each folder and glob, the files that it stood for.
    pub(crate) fn found(&self) -> &[Vec<PathBuf>] {
        &self.found
    }

    /// The files that lie in the named folders, but are in none of the `read` lists. Those that
    /// look like data come first.
    pub fn skipped(&self, read: &[Self]) -> Vec<PathBuf> {
        let mut skipped = BTreeSet::from_iter(&self.skipped);
        for file in read.iter().flat_map(|files| files.iter()) {
            skipped.remove(file);
        }
        let mut skipped = Vec::from_iter(skipped.into_iter().cloned());
        skipped.sort_by_key(|file| !listing::looks_like_data(file));
        skipped
    }

    /// Whether resolved files are safetensors or NumPy's.
    pub fn hold_arrays(&self) -> bool {
        Format::of(&self[0]).is_some_and(Format::has_arrays)
    }

    pub fn hold_images(&self) -> bool {
        Format::of(&self[0]) == Some(Format::Images)
    }

    /// Whether the files hold rows of named cells, as CSV, JSON and Parquet do.
    pub fn hold_rows(&self) -> bool {
        self.iter().all(|file| Format::of(file).is_some_and(Format::has_rows))
    }

    pub fn need_tokenizer(&self) -> bool {
        Format::of(&self[0]).is_some_and(Format::needs_tokenizer)
    }
}

impl Deref for Files {
    type Target = [PathBuf];

    fn deref(&self) -> &[PathBuf] {
        &self.paths
    }
}

/// How the files were found is no part of a job.
impl PartialEq for Files {
    fn eq(&self, other: &Self) -> bool {
        self.paths == other.paths && self.weighted == other.weighted
    }
}

/// An entry that the job file writes as a table, with `path` and `weight`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WeightedEntry {
    path: Files,
    weight: Option<f64>,
}

impl Serialize for Files {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |WeightedFiles { files, weight }| WeightedEntry {
            path: Self::new(self.paths[files].into()),
            weight: Some(weight),
        };
        match self.is_weighted() {
            true => serializer.collect_seq(self.parts().into_iter().map(entry)),
            false => self.paths.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Files {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FilesVisitor)
    }
}

struct FilesVisitor;

impl<'de> Visitor<'de> for FilesVisitor {
    type Value = Files;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a file, a folder, a glob or a list of them")
    }

    fn visit_str<E: de::Error>(self, entry: &str) -> Result<Files, E> {
        Ok(Files::new(vec![entry.into()]))
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Files, A::Error> {
        let WeightedEntry { path, weight } =
            WeightedEntry::deserialize(MapAccessDeserializer::new(table))?;
        if path.is_empty() || path.is_weighted() {
            return Err(de::Error::custom("`path` is a file, a folder, a glob or a list of them"));
        }
        if weight.is_some_and(|weight| !(weight > 0.0 && weight.is_finite())) {
            return Err(de::Error::custom("a `weight` is a number above 0"));
        }
        let mut files = Files::default();
        files.push(path.paths, weight);
        Ok(files)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Files, A::Error> {
        let mut entries = Vec::<Files>::new();
        while let Some(entry) = list.next_element()? {
            entries.push(entry);
        }
        let is_weighted = entries.iter().any(Files::is_weighted);
        let mut files = Files::default();
        for entry in entries {
            for WeightedFiles { files: own, weight } in entry.parts() {
                files.push(entry.paths[own].iter().cloned(), is_weighted.then_some(weight));
            }
        }
        Ok(files)
    }
}
