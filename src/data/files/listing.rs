//! Finds the files that a path, a folder or a glob stands for.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use glob::Pattern;
use rustc_hash::FxHashMap;

use super::format::{Format, is_image};
use crate::data::error::DataError;

/// The extensions of data files that troupe does not read.
const UNREAD_FORMATS: &[&str] = &[
    "arrow",
    "avro",
    "feather",
    "h5",
    "hdf5",
    "jsonlines",
    "ods",
    "orc",
    "pq",
    "tfrecord",
    "xls",
    "xlsx",
];

/// The extensions of compressed files, which hold data if the extension before them says so.
const COMPRESSIONS: &[&str] =
    &["7z", "br", "bz2", "gz", "gzip", "lz4", "lzma", "snappy", "xz", "zip", "zst", "zstd"];

/// A folder that has all the files of any one set is a run or a saved model, and not data.
const OUTPUT_MARKS: &[&[&str]] = &[
    &["troupe.lock"],
    &["plan.json", "metrics.jsonl", "checkpoints"],
    &["config.json", "model.safetensors"],
    &["config.json", "model.safetensors.index.json"],
    &["adapter_config.json"],
];

/// How many levels of subfolders are searched for data that a folder leaves out, so that the user
/// can be told of it.
const SEARCHED_DEPTH: usize = 4;

/// Expands the entries of one key, such as `data.train`, into files.
pub struct Lister<'a> {
    /// The job's key, which errors name.
    pub key: &'static str,
    /// The folder that entries are relative to.
    pub base: &'a Path,
    /// The token cache's folder, whose files are not data.
    pub cache: Option<&'a Path>,
}

/// What one entry stands for. Its paths are absolute.
pub struct EntryListing {
    /// The files, of which there is at least one. A folder of image classes stands for itself.
    pub files: Vec<PathBuf>,
    /// Whether the entry names its one file directly.
    pub is_named: bool,
    /// The other files that lie beside or below them, and are not read.
    pub skipped: Vec<PathBuf>,
}

/// A folder's files and subfolders, sorted, and without hidden ones. A link counts as its target.
#[derive(Default)]
pub struct FolderContents {
    pub files: Vec<PathBuf>,
    /// The subfolders, other than runs and saved models.
    pub folders: Vec<PathBuf>,
}

impl Lister<'_> {
    /// The files that `entry` stands for. A path that exists is never read as a glob.
    pub fn list(&self, entry: &Path) -> Result<EntryListing, DataError> {
        let key = self.key;
        let path = self.base.join(entry);
        if path.is_file() {
            Ok(EntryListing { files: vec![absolute(&path)?], is_named: true, skipped: Vec::new() })
        } else if path.is_dir() {
            self.list_folder(path)
        } else if is_pattern(entry.as_os_str()) {
            self.list_matches(entry)
        } else {
            Err(DataError::Missing { key, path })
        }
    }

    fn list_folder(&self, path: PathBuf) -> Result<EntryListing, DataError> {
        let real = fs::canonicalize(&path);
        let real = real.map_err(DataError::unreadable(&path))?;
        let contents = FolderContents::of(&real)?;
        let is_data = data_among(&contents.files);
        let (files, mut skipped): (Vec<_>, Vec<_>) =
            contents.files.iter().cloned().partition(|file| is_data(file));
        // A licence or a list of labels often lies beside the classes' folders.
        let classes = contents.folders.iter().filter(|folder| holds_images(folder, 2)).take(2);
        if classes.count() > usize::from(!files.is_empty()) {
            return Ok(EntryListing { files: vec![real], is_named: true, skipped: contents.files });
        }
        if files.is_empty() {
            return Err(match skipped.into_iter().find(|file| is_unread_data(file)) {
                Some(file) => DataError::Format(file),
                None => DataError::EmptyFolder { key: self.key, path },
            });
        }
        skipped.extend(hidden_data(&real));
        contents.folders.iter().for_each(|inner| find_data(inner, SEARCHED_DEPTH, &mut skipped));
        let files = files.into_iter().map(require_unicode).collect::<Result<_, _>>()?;
        Ok(EntryListing { files, is_named: false, skipped })
    }

    /// The files that a glob matches. As in a shell, a hidden name matches only a part of the
    /// pattern that starts with a dot. Folders are left out, but a broken link is kept, so that it
    /// gets reported.
    fn list_matches(&self, entry: &Path) -> Result<EntryListing, DataError> {
        let key = self.key;
        let base = PathBuf::from(Pattern::escape(&self.base.to_string_lossy()));
        let pattern = base.join(with_extension_in_any_case(entry));
        let found = glob::glob(&pattern.to_string_lossy());
        let found = found.map_err(|error| DataError::BadGlob { key, cause: error.msg })?;
        let found = found.collect::<Result<Vec<_>, _>>().map_err(|error| {
            DataError::Unreadable { path: error.path().into(), cause: error.into() }
        })?;

        // The glob crate's option for hidden names panics on any neighbour whose name is not UTF-8.
        let dotted = Vec::from_iter(hidden_names(&pattern).filter_map(|x| Pattern::new(x).ok()));
        let is_asked_for = |name| dotted.iter().any(|part: &Pattern| part.matches(name));
        let mut outputs = OutputFolders::below_start_of(entry, self);
        let mut files = Vec::new();
        let mut skipped = Vec::new();
        for path in &found {
            if !hidden_names(path).all(is_asked_for) || outputs.hold(path) {
                continue;
            } else if !path.is_dir() {
                files.push(absolute(path)?);
            } else if !is_output(path) && !entry.iter().any(|part| part == "**") {
                find_data(&absolute(path)?, SEARCHED_DEPTH, &mut skipped);
            }
        }
        match files.is_empty() {
            true => Err(DataError::NoMatch { key, path: self.base.join(entry) }),
            false => Ok(EntryListing { files, is_named: false, skipped }),
        }
    }
}

/// Tells which of a glob's matches lie in troupe's own output: a run, a saved model or the token
/// cache. Only folders that a wildcard leads into count, since one that is spelled out is meant.
struct OutputFolders {
    /// The real path of the glob's folders before its first wildcard.
    start: PathBuf,
    cache: Option<PathBuf>,
    /// For each folder met so far, whether it is or lies in an output folder.
    known: FxHashMap<PathBuf, bool>,
}

impl OutputFolders {
    fn below_start_of(glob: &Path, lister: &Lister) -> Self {
        let start = PathBuf::from_iter(glob.iter().take_while(|part| !is_pattern(part)));
        Self {
            start: lister.base.join(start).canonicalize().unwrap_or_default(),
            cache: lister.cache.and_then(|cache| cache.canonicalize().ok()),
            known: FxHashMap::default(),
        }
    }

    /// Whether `path` lies in an output folder.
    fn hold(&mut self, path: &Path) -> bool {
        *self.known.entry(path.with_file_name(".")).or_insert_with_key(|folder| {
            let real = folder.canonicalize().unwrap_or_default();
            let mut entered = real.ancestors().take_while(|above| !self.start.starts_with(above));
            entered.any(|above| is_output(above) || Some(above) == self.cache.as_deref())
        })
    }
}

fn is_output(folder: &Path) -> bool {
    OUTPUT_MARKS.iter().any(|names| names.iter().all(|name| folder.join(name).exists()))
}

impl FolderContents {
    pub fn of(folder: &Path) -> Result<Self, DataError> {
        let unreadable = DataError::unreadable(folder);
        let mut contents = Self::default();
        for entry in fs::read_dir(folder).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let path = entry.path();
            let kind = entry.file_type().map_err(unreadable)?;
            let is_folder = kind.is_dir() || (kind.is_symlink() && path.is_dir());
            if !is_folder {
                contents.files.push(path);
            } else if !is_output(&path) {
                contents.folders.push(path);
            }
        }
        contents.files.sort();
        contents.folders.sort();
        Ok(contents)
    }
}

/// A test of whether one of a folder's `files` is data, and neither an image nor metadata.
fn data_among(files: &[PathBuf]) -> impl Fn(&Path) -> bool + use<> {
    let holds = |format| files.iter().any(|path| Format::by_name(path) == Some(format));
    let mixes_with_none =
        [Format::Safetensors, Format::Npy, Format::Npz, Format::Tokens].into_iter().any(holds);
    let has_parquet = holds(Format::Parquet);
    move |path| match Format::by_name(path) {
        None | Some(Format::Images) => false,
        Some(Format::Json | Format::Table(_)) if mixes_with_none => false,
        // Parquet mixes with rows in other formats, so beside it only a `.json` file is metadata.
        _ => !(has_parquet && has_extension(path, &["json"])),
    }
}

/// The hidden files of `folder` that troupe could read. macOS's `._*` files hold only attributes.
fn hidden_data(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let hidden = entries.filter(|entry| {
        let name = entry.file_name().into_encoded_bytes();
        name.starts_with(b".") && !name.starts_with(b"._")
    });
    let paths = hidden.map(|entry| entry.path());
    paths.filter(|path| Format::by_name(path).is_some() && path.is_file())
}

fn holds_images(folder: &Path, depth: usize) -> bool {
    let FolderContents { files, folders } = FolderContents::of(folder).unwrap_or_default();
    files.iter().any(|file| is_image(file))
        || (depth > 0 && folders.iter().any(|inner| holds_images(inner, depth - 1)))
}

/// Adds to `found` the files that look like data, in `folder` and up to `depth` levels below it.
fn find_data(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    let real = folder.canonicalize().unwrap_or_default();
    let FolderContents { files, folders } = FolderContents::of(&real).unwrap_or_default();
    found.extend(files.into_iter().filter(|file| looks_like_data(file)));
    if depth > 0 {
        folders.iter().for_each(|inner| find_data(inner, depth - 1, found));
    }
}

/// Refuses a `skipped` file that holds data in a form that troupe does not read, if it lies beside
/// the files that are `read`, and none of those is a copy of it by its name.
pub fn require_all_read(read: &[PathBuf], skipped: &[PathBuf]) -> Result<(), DataError> {
    let is_missed = |file: &&PathBuf| {
        let mut beside = read.iter().filter(|other| other.parent() == file.parent()).peekable();
        beside.peek().is_some() && beside.all(|other| bare_name(other) != bare_name(file))
    };
    let Some(file) = skipped.iter().filter(|file| is_unread_data(file)).find(is_missed) else {
        return Ok(());
    };
    Err(DataError::at(
        file.display(),
        "it lies among the data, but is not in a format that troupe reads",
        "save it as JSON, CSV or Parquet, plain or with gzip or Zstandard; to go without it, name \
         the other files in `data.train` or `data.eval`, with a glob such as `data/*.jsonl`",
    ))
}

/// The name of `file`, without the extensions of its format and its compression.
pub fn bare_name(file: &Path) -> PathBuf {
    let mut name = PathBuf::from(file.file_name().unwrap_or_default());
    while looks_like_data(&name) {
        name.set_extension("");
    }
    name
}

pub fn looks_like_data(file: &Path) -> bool {
    Format::by_name(file).is_some() || is_unread_data(file)
}

/// Whether the name of `file` says that it holds data, in a form that troupe does not read.
fn is_unread_data(file: &Path) -> bool {
    let is_compressed_data =
        || has_extension(file, COMPRESSIONS) && looks_like_data(&file.with_extension(""));
    Format::by_name(file).is_none() && (has_extension(file, UNREAD_FORMATS) || is_compressed_data())
}

pub fn has_extension(file: &Path, extensions: &[&str]) -> bool {
    let own = file.extension().unwrap_or_default();
    extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension))
}

fn is_pattern(text: &OsStr) -> bool {
    text.to_string_lossy().contains(['*', '?', '['])
}

fn hidden_names(path: &Path) -> impl Iterator<Item = &str> {
    path.iter().filter_map(|name| name.to_str()).filter(|name| name.starts_with('.'))
}

/// `*.txt.gz` becomes `*.[tT][xX][tT].[gG][zZ]`.
fn with_extension_in_any_case(pattern: &Path) -> PathBuf {
    let Some(extension) = pattern.extension().filter(|_| Format::by_name(pattern).is_some()) else {
        return pattern.into();
    };
    let letters = extension.to_string_lossy().to_lowercase();
    let classes = letters.chars().map(|letter| format!("[{letter}{}]", letter.to_uppercase()));
    with_extension_in_any_case(&pattern.with_extension(""))
        .with_added_extension(classes.collect::<String>())
}

/// The absolute path of `file`. Links in its folder's path are followed, but its own name is kept,
/// since that tells its format.
pub fn absolute(file: &Path) -> Result<PathBuf, DataError> {
    let name = file.file_name().expect("a file has a name");
    let folder = fs::canonicalize(file.with_file_name("."));
    let folder = folder.map_err(DataError::unreadable(file))?;
    require_unicode(folder.join(name))
}

fn require_unicode(path: PathBuf) -> Result<PathBuf, DataError> {
    if path.to_str().is_some() { Ok(path) } else { Err(DataError::PathNotUnicode(path)) }
}
