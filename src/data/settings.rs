//! The job file's `[data]` table, and the files that it names.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, de};

use super::error::DataError;
use super::files::{self, Compression, Files, Format, Lister, Separated, absolute};
use crate::tensor::file::Tensors;

pub const TOKENIZER_FILE: &str = "tokenizer.json";

/// The job file's `[data]` table. A key that is left out is worked out from the data or the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub train: Files,
    /// Columns that a program gave in place of files. `train` is then only their name.
    #[serde(skip)]
    pub arrays: Option<Tensors>,
    pub eval: Option<Evaluation>,
    /// What happens to training data that is evaluated on too. Every run records it.
    pub overlap: Option<Overlap>,
    /// Whether `overlap` comes from an earlier run, and not from the job itself.
    #[serde(skip)]
    pub is_overlap_inherited: bool,
    /// Whether a run has already begun on these files. If so, they are not refused for looking like
    /// a mistake.
    #[serde(skip)]
    pub is_settled: bool,
    #[serde(default = "shuffle_by_default")]
    pub shuffle: bool,
    /// The columns of a table that make up the model's input, or those that hold labelled text.
    pub features: Option<Vec<String>>,
    /// The classes' names in the order of their numbers, or none if the labels are numbers. A run
    /// keeps the classes that it began with.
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
    /// Maps troupe's name for a column of text to the name that the files use.
    pub columns: Option<BTreeMap<String, String>>,
    /// The date that a chat template sees as today's. A run keeps the one that it began with.
    #[serde(default, deserialize_with = "date_or_string")]
    pub date: Option<String>,
    /// How many tokens a row has.
    pub sequence_length: Option<NonZeroUsize>,
    /// Whether documents share rows.
    pub pack: Option<bool>,
    pub too_long: Option<TooLong>,
    /// How a flat file holds its tokens.
    pub token_type: Option<TokenType>,
    /// The token cache's folder.
    pub cache: Option<PathBuf>,
}

/// `data.eval`: what to evaluate on.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Evaluation {
    Files(Files),
    /// A share of the training rows, which is then not trained on.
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

/// What happens to training data that is evaluated on too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Overlap {
    /// The overlap is left out of training. If it is most of the training data, that is an error.
    #[default]
    Auto,
    Drop,
    /// Nothing is compared. A held-out share is then drawn from rows, and not from documents.
    Keep,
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

/// The type of the ids in a flat token file, which are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenType {
    U16,
    U32,
}

impl TokenType {
    pub(crate) fn bytes(self) -> usize {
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
    /// absolute file or a hub name. `base` is the job file's folder. Resolving twice changes
    /// nothing.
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
        let cache = self.cache.as_ref().map(cache).transpose()?;
        let lister = |key| Lister { key, base, cache: cache.as_deref() };
        let train = match self.arrays {
            Some(_) => self.train.clone(),
            None => self.train.resolve_with(&lister("data.train"))?,
        };
        let eval = match &self.eval {
            Some(Evaluation::Files(files)) if files.is_weighted() => {
                let advice = "remove them: an evaluation counts each row once";
                return Err(DataError::at("`data.eval`", "its files have weights", advice));
            }
            Some(Evaluation::Files(files)) => {
                Some(Evaluation::Files(files.resolve_with(&lister("data.eval"))?))
            }
            share => share.clone(),
        };
        Ok(Self {
            train,
            eval,
            tokenizer: tokenizer.transpose()?,
            chat_template: self.chat_template.as_ref().map(template).transpose()?,
            cache,
            ..self.clone()
        })
    }

    /// Marks these as the settings that a run has stored. A run that records no `overlap` was begun
    /// by troupe 0.1.0, which neither compared the evaluation data nor refused suspect files.
    pub fn settle(&mut self) {
        self.overlap.get_or_insert(Overlap::Keep);
        self.is_settled = true;
    }

    /// Adjusts these settings to give the same rows as the run that stored the `earlier` ones, if
    /// the data is the same.
    pub fn keep_rows_of(&mut self, earlier: &Self) {
        // A run with another `overlap` has passed the checks that these settings are about to meet.
        if earlier.overlap != Some(Overlap::Keep) {
            return;
        }
        let mut same = Self { is_settled: true, ..self.clone() };
        same.train = without_new_formats(&self.train, &earlier.train);
        if let (Some(Evaluation::Files(own)), Some(Evaluation::Files(theirs))) =
            (&mut same.eval, &earlier.eval)
        {
            *own = without_new_formats(own, theirs);
        }
        let has_share = |settings: &Self| matches!(settings.eval, Some(Evaluation::Share(_)));
        if same.file_names() == earlier.file_names() {
            *self = same;
        } else if !(has_share(self) && has_share(earlier)) {
            return;
        }
        self.is_overlap_inherited = self.overlap.is_none();
        self.overlap.get_or_insert(Overlap::Keep);
    }

    /// Whether the job asks to evaluate on rows that are trained on.
    pub fn asks_for_overlap(&self) -> bool {
        let keeps = self.overlap == Some(Overlap::Keep);
        match &self.eval {
            Some(Evaluation::Files(eval)) => keeps || files::are_same(&self.train, eval),
            // A share inherits the value only so that it is drawn as before.
            _ => keeps && !self.is_overlap_inherited,
        }
    }

    /// The names of the files, without their folders, which may have moved.
    fn file_names(&self) -> Vec<Vec<Option<&OsStr>>> {
        self.files().map(|files| files.iter().map(|file| file.file_name()).collect()).collect()
    }

    /// Takes the evaluation files out of the resolved training files, and refuses a folder or a
    /// glob that does not seem to give the data that was meant.
    pub fn separate_files(&mut self) -> Result<Separation, DataError> {
        let mut separation =
            Separation { overlap: *self.overlap.get_or_insert_default(), held_out: Vec::new() };
        if let Some(Evaluation::Files(files)) = &mut self.eval
            && separation.overlap != Overlap::Keep
        {
            let Separated { train, eval, held_out, is_overlap_asked } =
                files::separate(&self.train, files);
            (self.train, *files) = (train, eval);
            separation.held_out = held_out;
            if is_overlap_asked {
                separation.overlap = Overlap::Keep;
            }
        }
        if !self.is_settled {
            files::require_one_split(&self.train)?;
            let read = Vec::from_iter(self.files().cloned());
            read.iter()
                .try_for_each(|files| files::require_all_read(files, &files.skipped(&read)))?;
        }
        Ok(separation)
    }

    /// The training files, and then any for evaluation.
    pub fn files(&self) -> impl Iterator<Item = &Files> {
        let eval = if let Some(Evaluation::Files(files)) = &self.eval { Some(files) } else { None };
        [&self.train].into_iter().chain(eval)
    }

    /// What a user needs to feed the trained model and to read its answers, as JSON by key. Call it
    /// once the data has filled these settings in.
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
    pub(crate) fn is_one_stream(&self) -> bool {
        let mut files = self.files().flat_map(|files| files.iter());
        self.pack.is_none() && files.all(|file| Format::of(file) == Some(Format::Plain))
    }
}

/// The outcome of taking the evaluation files out of the training files.
pub struct Separation {
    /// What is to happen to the rows that both still have.
    pub overlap: Overlap,
    /// The files that `data.train` has lost.
    pub held_out: Vec<PathBuf>,
}

/// `files`, less the Zstandard files that a folder or a glob gave, unless the `earlier` run read
/// some. troupe 0.1.0 passed over them, so a run that it began must resume without them.
fn without_new_formats(files: &Files, earlier: &Files) -> Files {
    let is_new = |file: &PathBuf| Compression::of(file) == Some(Compression::Zstandard);
    files.filtered(|file| !is_new(file) || files.names(file) || earlier.iter().any(is_new))
}

fn resolve_tokenizer(name: &str, base: &Path) -> Result<String, DataError> {
    let mut path = base.join(name);
    if !path.exists() && is_hub_name(name) {
        return Ok(name.into());
    }
    if path.is_dir() {
        path.push(TOKENIZER_FILE);
    }
    if !path.is_file() {
        return Err(DataError::Missing { key: "data.tokenizer", path });
    }
    Ok(absolute(&path)?.to_string_lossy().into())
}

/// Whether `name` could be a hub name, such as `gpt2` or `openai-community/gpt2`, and not only a
/// mistyped path.
fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.splitn(2, '/').all(is_word) && !name.to_lowercase().ends_with(".json")
}

/// The job file's `data.image`. A key that is left out is worked out from the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageSettings {
    pub size: Option<ImageSize>,
    /// One value for grey images, or three for colour, on a scale of 0 to 1.
    pub mean: Option<Vec<f64>>,
    pub std: Option<Vec<f64>>,
    /// Whether training sees a random part of an image, and evaluation its middle.
    pub crop: bool,
    /// Whether training sees half of the images mirrored.
    pub flip: bool,
    pub channels_last: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a number of pixels, or a height and a width such as [224, 320]")]
pub enum ImageSize {
    Square(usize),
    HeightAndWidth([usize; 2]),
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    /// A project's folder with these empty `files`. Its name looks like a glob, and it lies in a
    /// hidden folder.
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
            assert_eq!(*resolved.train, expected, "{train}");
            let saved = toml::to_string(&resolved).unwrap();
            assert_eq!(resolve(&saved, Path::new("elsewhere")).unwrap(), resolved);
        }
    }

    #[test]
    fn a_folders_metadata_is_left_out_but_not_its_rows() {
        let (_temporary, base) =
            project(&["p/a.parquet", "p/b.jsonl", "p/info.json", "t/a.bin", "t/index.csv"]);
        let found = |folder| resolve(&format!("train = '{folder}'"), &base).unwrap().train.to_vec();
        assert_eq!(found("p"), ["p/a.parquet", "p/b.jsonl"].map(|file| base.join(file)));
        assert_eq!(found("t"), [base.join("t/a.bin")]);
    }

    #[test]
    fn every_entry_must_name_usable_files() {
        let (_temporary, base) = project(&["a.txt", "b.safetensors", "other/c.xlsx", "notes/d.md"]);
        for (table, expected) in [
            ("train = ['a.txt', 'x*.txt']", "x*.txt, which matches no file"),
            ("train = 'a.txt'\neval = 'b.txt'", "`data.eval` names"),
            ("train = 'other'", "c.xlsx is not in a format"),
            ("train = 'notes'", "holds no data file"),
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
