//! The job file's `[data]` table, and the files that it names.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use glob::Pattern;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::format::Format;
use super::images::{self, ImageSettings};
use super::{DataError, tokenizer};
use crate::tensor::file::Tensors;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub train: Files,
    /// Columns that a program gave in place of files. `train` is then only their name.
    #[serde(skip)]
    pub arrays: Option<Tensors>,
    pub eval: Option<Evaluation>,
    #[serde(default = "shuffle_by_default")]
    pub shuffle: bool,
    /// The columns of a table that make up the model's input, or those that hold labelled text.
    pub features: Option<Vec<String>>,
    /// In the order of their numbers, and empty if the labels are numbers. A run keeps its own.
    pub classes: Option<Vec<String>>,
    pub image: Option<ImageSettings>,
    /// A tokenizer.json, a folder that holds one, or a name on the Hugging Face hub.
    pub tokenizer: Option<String>,
    /// A Jinja file to use in place of the tokenizer's own chat template.
    pub chat_template: Option<PathBuf>,
    /// Further variables for the chat template. A row's `chat_template_kwargs` win over them.
    pub template_variables: Option<toml::Table>,
    /// Whether to go on when the chat template leaves out an answer or a tool call.
    pub accept_dropped_answers: Option<bool>,
    /// The columns of text, each by troupe's name for it and then the file's.
    pub columns: Option<BTreeMap<String, String>>,
    /// The day that a chat template is told it is. A run keeps the one that it began with.
    #[serde(default, deserialize_with = "date_or_string")]
    pub date: Option<String>,
    /// The tokens in a row.
    pub sequence_length: Option<NonZeroUsize>,
    /// Whether documents share rows.
    pub pack: Option<bool>,
    pub too_long: Option<TooLong>,
    /// How a flat file holds its tokens.
    pub token_type: Option<TokenType>,
    /// The folder that tokens are kept in.
    pub cache: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Evaluation {
    Files(Files),
    /// Of the training rows, which are then not trained on.
    Share(f64),
}

impl<'de> Deserialize<'de> for Evaluation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::Float(share) if 0.0 < share && share < 1.0 => Ok(Self::Share(share)),
            toml::Value::Float(_) | toml::Value::Integer(_) => Err(de::Error::custom(
                "a share of the training rows lies between 0 and 1, as 0.1 does",
            )),
            files => Files::deserialize(files)
                .map(Self::Files)
                .map_err(|x| de::Error::custom(x.message())),
        }
    }
}

/// What happens to a document that is longer than a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TooLong {
    Drop,
    Split,
    Truncate,
    Error,
}

/// Little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenType {
    U16,
    U32,
}

impl TokenType {
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::U16 => 2,
            Self::U32 => 4,
        }
    }
}

fn date_or_string<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    Ok(Some(value.as_str().map_or_else(|| value.to_string(), String::from)))
}

fn shuffle_by_default() -> bool {
    true
}

impl Settings {
    /// The same settings with sorted lists of absolute files, and with a tokenizer that is an
    /// absolute file or a hub name. `base` is the job file's folder. Resolving twice changes nothing.
    pub fn resolve(&self, base: &Path) -> Result<Self, DataError> {
        let tokenizer = self.tokenizer.as_ref().map(|name| resolve_tokenizer(name, base));
        let template = |name: &PathBuf| match base.join(name) {
            path if path.is_file() => absolute(&path),
            path => Err(DataError::Missing { key: "data.chat_template", path }),
        };
        let cache = |name: &PathBuf| {
            let path = base.join(name);
            std::path::absolute(&path).map_err(|cause| DataError::Unreadable { path, cause })
        };
        let train = match self.arrays {
            Some(_) => self.train.clone(),
            None => self.train.resolve("data.train", base)?,
        };
        let eval = match &self.eval {
            Some(Evaluation::Files(files)) => {
                Some(Evaluation::Files(files.resolve("data.eval", base)?))
            }
            share => share.clone(),
        };
        Ok(Self {
            train,
            eval,
            tokenizer: tokenizer.transpose()?,
            chat_template: self.chat_template.as_ref().map(template).transpose()?,
            cache: self.cache.as_ref().map(cache).transpose()?,
            ..self.clone()
        })
    }

    /// The training files, and then any for evaluation.
    pub fn files(&self) -> impl Iterator<Item = &Files> {
        let eval = if let Some(Evaluation::Files(files)) = &self.eval { Some(files) } else { None };
        [&self.train].into_iter().chain(eval)
    }

    /// What it takes to feed the trained model and to read its answers, as JSON, once the data has
    /// filled these settings in.
    pub fn metadata(&self) -> BTreeMap<String, String> {
        let entries = serde_json::json!({
            "classes": self.classes.as_ref().filter(|classes| !classes.is_empty()),
            "features": self.features,
            "image": self.image,
            "sequence_length": self.features.as_ref().and(self.sequence_length),
        });
        let set = entries.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        set.map(|(key, value)| (key.clone(), value.to_string())).collect()
    }

    /// Whether the data is only text files, which an ONNX model would read with no special tokens.
    pub(super) fn is_one_stream(&self) -> bool {
        let mut files = self.files().flat_map(|files| files.iter());
        self.pack.is_none() && files.all(|file| Format::of(file) == Some(Format::Plain))
    }
}

/// Files, folders and globs; once resolved, only files and folders of images. In a job file, a
/// string or a list of them.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Files(pub Vec<PathBuf>);

impl Files {
    /// The files that these entries name, absolute, sorted and each once. Errors name `key`.
    pub fn resolve(&self, key: &'static str, base: &Path) -> Result<Self, DataError> {
        let mut files = Vec::new();
        for entry in &self.0 {
            for file in expand(key, entry, base)? {
                files.push(absolute(&file)?);
            }
        }
        if files.is_empty() {
            return Err(DataError::EmptyList { key });
        }
        files.sort();
        files.dedup();
        Format::shared_by(&files)?;
        Ok(Self(files))
    }

    /// Whether resolved files are safetensors or NumPy's.
    pub fn hold_arrays(&self) -> bool {
        Format::of(&self[0]).is_some_and(Format::has_arrays)
    }

    pub fn hold_images(&self) -> bool {
        Format::of(&self[0]) == Some(Format::Images)
    }

    /// Whether they hold rows of named cells, as CSV, JSON and Parquet do.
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
        &self.0
    }
}

impl<'de> Deserialize<'de> for Files {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;

        impl<'de> Visitor<'de> for OneOrMany {
            type Value = Vec<PathBuf>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a file, a folder, a glob or a list of them")
            }

            fn visit_str<E: de::Error>(self, entry: &str) -> Result<Self::Value, E> {
                Ok(vec![entry.into()])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, entries: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(entries))
            }
        }

        deserializer.deserialize_any(OneOrMany).map(Self)
    }
}

/// The files that one entry names: at least one. A path that exists is never read as a glob.
fn expand(key: &'static str, entry: &Path, base: &Path) -> Result<Vec<PathBuf>, DataError> {
    let path = base.join(entry);
    let (files, nothing) = if path.is_file() {
        return Ok(vec![path]);
    } else if path.is_dir() {
        let files = data_files_in(&path);
        let files = files.map_err(|cause| DataError::Unreadable { path: path.clone(), cause })?;
        // A licence or a list of labels often lies beside the classes' folders.
        if images::classes_in(&path) > usize::from(!files.is_empty()) {
            let real = fs::canonicalize(&path);
            return Ok(vec![real.map_err(|cause| DataError::Unreadable { path, cause })?]);
        }
        (files, DataError::EmptyFolder { key, path })
    } else if entry.to_string_lossy().contains(['*', '?', '[']) {
        let base = PathBuf::from(Pattern::escape(&base.to_string_lossy()));
        let pattern = base.join(with_extension_in_any_case(entry));
        (matches(key, &pattern)?, DataError::NoMatch { key, path })
    } else {
        (Vec::new(), DataError::Missing { key, path })
    };
    if files.is_empty() { Err(nothing) } else { Ok(files) }
}

fn data_files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        files
            .extend(Some(entry.path()).filter(|path| {
                !is_hidden && Format::of(path).is_some_and(|x| x != Format::Images)
            }));
    }
    let holds = |format| files.iter().any(|path| Format::of(path) == Some(format));
    let mixes_with_none =
        [Format::Safetensors, Format::Npy, Format::Npz, Format::Tokens].into_iter().any(holds);
    let has_parquet = holds(Format::Parquet);
    // Parquet mixes with rows in other formats, so beside it only a `.json` file is metadata.
    let is_metadata = |path: &PathBuf| match Format::of(path) {
        Some(Format::Json | Format::Table(_)) if mixes_with_none => true,
        _ => has_parquet && path.extension().is_some_and(|x| x.eq_ignore_ascii_case("json")),
    };
    files.retain(|path| !is_metadata(path));
    Ok(files)
}

/// As in a shell, a hidden name matches only a part of the pattern that starts with a dot.
/// Folders are left out. A broken link is not, so that it gets reported.
fn matches(key: &'static str, pattern: &Path) -> Result<Vec<PathBuf>, DataError> {
    let found = glob::glob(&pattern.to_string_lossy());
    let found = found.map_err(|error| DataError::BadGlob { key, cause: error.msg })?;
    let found: Result<Vec<_>, _> = found.collect();
    let found = found.map_err(|error| DataError::Unreadable {
        path: error.path().into(),
        cause: error.into(),
    })?;

    // The crate's own option for this panics on any neighbour whose name is not UTF-8.
    let dotted: Vec<_> = hidden_names(pattern).filter_map(|part| Pattern::new(part).ok()).collect();
    let is_asked_for = |name| dotted.iter().any(|part: &Pattern| part.matches(name));
    let wanted = found.iter().filter(|path| !path.is_dir() && hidden_names(path).all(is_asked_for));
    Ok(wanted.cloned().collect())
}

fn hidden_names(path: &Path) -> impl Iterator<Item = &str> {
    path.iter().filter_map(|name| name.to_str()).filter(|name| name.starts_with('.'))
}

/// `*.txt` becomes `*.[tT][xX][tT]`.
fn with_extension_in_any_case(pattern: &Path) -> PathBuf {
    let Some(extension) = pattern.extension().filter(|_| Format::by_name(pattern).is_some()) else {
        return pattern.into();
    };
    let letters = extension.to_string_lossy().to_lowercase();
    let classes = letters.chars().map(|letter| format!("[{letter}{}]", letter.to_uppercase()));
    pattern.with_extension(classes.collect::<String>())
}

/// Follows the links in a file's folder but keeps its own name, which says what format it has.
fn absolute(file: &Path) -> Result<PathBuf, DataError> {
    let name = file.file_name().expect("a file has a name");
    let folder = fs::canonicalize(file.with_file_name("."));
    let path =
        folder.map_err(|cause| DataError::Unreadable { path: file.into(), cause })?.join(name);
    if path.to_str().is_some() { Ok(path) } else { Err(DataError::PathNotUnicode(path)) }
}

fn resolve_tokenizer(name: &str, base: &Path) -> Result<String, DataError> {
    let mut path = base.join(name);
    if !path.exists() && is_hub_name(name) {
        return Ok(name.into());
    }
    if path.is_dir() {
        path.push(tokenizer::FILE_NAME);
    }
    if !path.is_file() {
        return Err(DataError::Missing { key: "data.tokenizer", path });
    }
    Ok(absolute(&path)?.to_string_lossy().into())
}

/// `gpt2` or `openai-community/gpt2`, but not what can only be a mistyped path.
fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.splitn(2, '/').all(is_word) && !name.to_lowercase().ends_with(".json")
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    /// Its own name looks like a glob, and lies in a hidden folder.
    fn project(files: &[&str]) -> (TempDir, PathBuf) {
        let temporary = TempDir::new().unwrap();
        let base = temporary.path().canonicalize().unwrap().join("job [1]");
        for file in files {
            fs::create_dir_all(base.join(file).parent().unwrap()).unwrap();
            fs::write(base.join(file), "").unwrap();
        }
        (temporary, base)
    }

    fn resolve(table: &str, base: &Path) -> Result<Settings, DataError> {
        toml::from_str::<Settings>(table).unwrap().resolve(base)
    }

    #[test]
    fn files_folders_globs_and_lists_become_sorted_absolute_files() {
        let (_temporary, base) = project(&[
            "d/b.TXT",
            "d/a.txt",
            "d/._a.txt",
            "d/notes.md",
            "d/e/c.txt",
            "d/.x/y.txt",
            "[z].txt",
        ]);
        let cases: [(&str, &[&str]); 7] = [
            ("'d/e/../a.txt'", &["d/a.txt"]),
            ("'d'", &["d/a.txt", "d/b.TXT"]),
            ("'./d/*.txt'", &["d/a.txt", "d/b.TXT"]),
            ("'d/**/*.txt'", &["d/a.txt", "d/b.TXT", "d/e/c.txt"]),
            ("'d/.x/*'", &["d/.x/y.txt"]),
            ("'[z].txt'", &["[z].txt"]),
            ("['d/e', 'd/a.txt', 'd/a.*']", &["d/a.txt", "d/e/c.txt"]),
        ];
        for (train, expected) in cases {
            let resolved = resolve(&format!("train = {train}"), &base).unwrap();
            let expected: Vec<_> = expected.iter().map(|file| base.join(file)).collect();
            assert_eq!(resolved.train.0, expected, "{train}");
            let saved = toml::to_string(&resolved).unwrap();
            assert_eq!(resolve(&saved, Path::new("elsewhere")).unwrap(), resolved);
        }
    }

    #[test]
    fn a_folders_metadata_is_left_out_but_not_its_rows() {
        let (_temporary, base) =
            project(&["p/a.parquet", "p/b.jsonl", "p/info.json", "t/a.bin", "t/index.csv"]);
        let found = |folder| resolve(&format!("train = '{folder}'"), &base).unwrap().train.0;
        assert_eq!(found("p"), ["p/a.parquet", "p/b.jsonl"].map(|file| base.join(file)));
        assert_eq!(found("t"), [base.join("t/a.bin")]);
    }

    #[test]
    fn every_entry_must_name_usable_files() {
        let (_temporary, base) = project(&["a.txt", "b.safetensors", "other/c.xlsx"]);
        for (table, expected) in [
            ("train = ['a.txt', 'x*.txt']", "x*.txt, which matches no file"),
            ("train = 'a.txt'\neval = 'b.txt'", "`data.eval` names"),
            ("train = 'other'", "holds no data file"),
            ("train = []", "`data.train` is an empty list"),
            ("train = 'a**.txt'", "malformed glob"),
            ("train = 'other/*'", "c.xlsx is not in a format"),
            ("train = '.'", "are in different formats"),
            ("train = 'a.txt'\ntokenizer = 'tokeniser.json'", "`data.tokenizer` names"),
            ("train = 'a.txt'\ntokenizer = 'other'", "tokenizer.json, but there is no such file"),
        ] {
            let message = resolve(table, &base).unwrap_err().to_string();
            assert!(message.contains(expected), "{table}: {message}");
        }
    }

    #[test]
    fn a_tokenizer_is_a_file_a_folder_or_else_a_hub_name() {
        let (_temporary, base) = project(&["a.txt", "t/tokenizer.json"]);
        let tokenizer = |name| {
            let table = format!("train = 'a.txt'\ntokenizer = '{name}'");
            PathBuf::from(resolve(&table, &base).unwrap().tokenizer.unwrap())
        };
        assert_eq!(tokenizer("t"), base.join("t/tokenizer.json"));
        assert_eq!(tokenizer("t/tokenizer.json"), base.join("t/tokenizer.json"));
        assert_eq!(tokenizer("openai-community/gpt2"), Path::new("openai-community/gpt2"));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_name_that_is_not_utf8_matters_only_if_it_is_a_data_file() {
        use std::ffi::OsStr;
        use std::os::unix::ffi::OsStrExt;

        let (_temporary, base) = project(&["a.txt"]);
        fs::write(base.join(OsStr::from_bytes(b"\xff.dat")), "").unwrap();
        assert_eq!(resolve("train = '*.txt'", &base).unwrap().train.len(), 1);
        fs::write(base.join(OsStr::from_bytes(b"\xff.txt")), "").unwrap();
        assert!(matches!(resolve("train = '.'", &base), Err(DataError::PathNotUnicode(_))));
    }
}
