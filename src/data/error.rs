//! What can be wrong with a job's data.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use miette::Diagnostic;
use thiserror::Error;

use crate::hub::HubError;
use crate::tensor::file::FileError;
use crate::tensor::{FileChanged, Shape};

#[derive(Debug, Error, Diagnostic)]
pub enum DataError {
    #[error("`{key}` names {path}, but there is no such file")]
    #[diagnostic(help("paths in a job file are relative to that file"))]
    Missing { key: &'static str, path: PathBuf },

    #[error("`{key}` is the glob {path}, which matches no file")]
    #[diagnostic(help("globs are relative to the job file, and only `**` crosses folders"))]
    NoMatch { key: &'static str, path: PathBuf },

    #[error("`{key}` names the folder {path}, which holds no data file")]
    #[diagnostic(help(
        "to search the folders within it, write a glob such as `data/**/*.txt`; images need a \
         folder for each class"
    ))]
    EmptyFolder { key: &'static str, path: PathBuf },

    #[error("`{key}` is an empty list")]
    #[diagnostic(help("name at least one file, folder or glob"))]
    EmptyList { key: &'static str },

    #[error("`{key}` holds a malformed glob: {cause}")]
    #[diagnostic(help("globs may use `?`, `*`, `[abc]`, and `**` for any number of folders"))]
    BadGlob { key: &'static str, cause: &'static str },

    #[error("cannot read {path}: {cause}")]
    #[diagnostic(help("check the path, and that you may read it"))]
    Unreadable { path: PathBuf, cause: io::Error },

    #[error("the path {0} is not valid UTF-8")]
    #[diagnostic(help("rename it, since the run's job.toml must be able to list it"))]
    PathNotUnicode(PathBuf),

    #[error("{0} is not in a format that troupe reads")]
    #[diagnostic(help(
        "data files end in .safetensors, .npy, .npz, .parquet or .bin, or in .txt, .json, .jsonl, \
         .ndjson, .csv or .tsv, which may be followed by .gz or .zst; images lie in a folder for each class"
    ))]
    Format(PathBuf),

    #[error("{0} and {1} are in different formats")]
    #[diagnostic(help(
        "only text and tables mix: arrays, images and flat token files go with their own kind"
    ))]
    MixedFormats(PathBuf, PathBuf),

    #[error(transparent)]
    #[diagnostic(transparent)]
    File(#[from] FileError),

    #[error(transparent)]
    #[diagnostic(transparent)]
    Changed(#[from] FileChanged),

    #[error("{0} holds no tensors, and so no rows")]
    #[diagnostic(help("save a tensor for each of the model's inputs, and one for the target"))]
    NoColumns(PathBuf),

    #[error("column `{column}` of {path} has the shape {shape:?}, and so no rows of values")]
    #[diagnostic(help("a column's first axis is its rows, and no axis may be empty"))]
    NoRows { path: PathBuf, column: String, shape: Shape },

    #[error("in {path}, column `{}` has {} rows but `{}` has {}", one.0, one.1, other.0, other.1)]
    #[diagnostic(help("every tensor in a data file is a column, whose first axis is the rows"))]
    UnequalRows { path: PathBuf, one: (String, usize), other: (String, usize) },

    #[error("the data files disagree on column `{column}`: {one}, but {other}")]
    #[diagnostic(help("every file needs the same columns, with the same kind and shape of row"))]
    FilesDisagree { column: String, one: String, other: String },

    #[error("row {row} of {path} holds {value} in column `{column}`")]
    #[diagnostic(help(
        "every value must be finite as an f32: fill it in, or remove the row (rows count from 0)"
    ))]
    NotFinite { path: PathBuf, column: String, row: u64, value: f32 },

    #[error("{0} is text, but the job has no `data.tokenizer`, and the model no tokenizer.json")]
    #[diagnostic(help(
        "set it to a tokenizer.json, or a hub name such as `openai-community/gpt2`; from a model's \
         tokenizer.model or vocab.json, transformers writes one with \
         `AutoTokenizer.from_pretrained(model).save_pretrained(folder)`"
    ))]
    NoTokenizer(PathBuf),

    #[error("`data.tokenizer` is not a local file, and fetching `{name}` failed: {cause}")]
    #[diagnostic(forward(cause))]
    Hub { name: String, cause: Box<HubError> },

    #[error("cannot load the tokenizer in {path}: {cause}")]
    #[diagnostic(help("`data.tokenizer` needs a tokenizer.json, as `save_pretrained` writes it"))]
    Tokenizer { path: PathBuf, cause: String },

    #[error("the data holds conversations, but the tokenizer in {0} has no chat template")]
    #[diagnostic(help(
        "name a Jinja file in `data.chat_template`, or use the model's instruction-tuned version; \
         rows of `text`, or of `prompt` and `completion` strings, need no template"
    ))]
    NoTemplate(PathBuf),

    #[error("no token is known that ends a document")]
    #[diagnostic(help("name it as `eos_token` in {}", .0.display()))]
    NoEnd(PathBuf),

    #[error("`data.date` cannot be `{0}`")]
    #[diagnostic(help("write a day as 2025-12-31"))]
    Date(String),

    #[error("{place}: {what}")]
    Row {
        place: String,
        what: String,
        #[help]
        advice: &'static str,
    },

    #[error("{0} is a flat file of tokens, but the job has no `data.token_type`")]
    #[diagnostic(help("set it to `u16` or `u32`, whichever the file was written in"))]
    NoTokenType(PathBuf),

    #[error("{path} has {bytes} bytes, which is no whole number of {width}-byte tokens")]
    #[diagnostic(help("check `data.token_type`, and that the file is whole"))]
    PartialToken { path: PathBuf, bytes: usize, width: usize },

    #[error("the text in {files} has {tokens} tokens, too few for a row of {length}")]
    #[diagnostic(help("add text, or lower `data.sequence_length`"))]
    ShortText { files: String, tokens: usize, length: usize },

    #[error("{dropped} row(s) have more than {length} tokens; the first is at {place}")]
    #[diagnostic(help(
        "`data.sequence_length = {all}` would fit all, if the model takes that many; or set \
         `data.too_long` to drop, truncate or split"
    ))]
    TooLong { place: String, dropped: u64, length: usize, all: usize },

    #[error(
        "{dropped} of {total} conversations have more than {length} tokens, which is too many to \
         drop unasked; the first is at {place}"
    )]
    #[diagnostic(help(
        "`data.sequence_length = {most}` would fit 95% of them and {all} all, if the model takes \
         that many; or set `data.too_long` to drop, truncate or split"
    ))]
    ManyTooLong { place: String, dropped: u64, total: u64, length: usize, most: usize, all: usize },

    #[error("no row of {files} has a target: {summary}")]
    #[diagnostic(help(
        "a conversation needs an assistant's turn that starts within `data.sequence_length` \
         tokens, and a text needs two tokens"
    ))]
    NoTargets { files: String, summary: String },

    #[error("cannot write the token cache's file {path}: {cause}")]
    #[diagnostic(help(
        "make room there, or name another folder in `data.cache` or `TROUPE_CACHE`"
    ))]
    Cache { path: PathBuf, cause: io::Error },

    #[error("there is no home folder to keep the token cache in")]
    #[diagnostic(help("name a folder in `data.cache` or `TROUPE_CACHE`"))]
    NoCache,

    #[error("`data.eval` is a share of the training rows, but {0} gives no two that differ")]
    #[diagnostic(help("add data, or remove `data.eval`"))]
    NothingToShare(PathBuf),
}

impl DataError {
    /// For `map_err`, on a failure to read `path`.
    pub(crate) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Self + Copy {
        |cause| Self::Unreadable { path: path.into(), cause }
    }

    pub(crate) fn at(place: impl Display, what: impl Into<String>, advice: &'static str) -> Self {
        Self::Row { place: place.to_string(), what: what.into(), advice }
    }
}

/// What is wrong with a row, as code that does not know the row's place reports it. [`Flaw::at`]
/// adds the place, and gives a [`DataError`].
#[derive(Debug)]
pub struct Flaw {
    what: String,
    advice: &'static str,
}

impl Flaw {
    pub fn new(what: impl Into<String>, advice: &'static str) -> Self {
        Self { what: what.into(), advice }
    }

    /// Puts `column` before a flaw that is worded as the rest of a sentence, such as "is empty".
    pub fn about(self, column: String) -> Self {
        Self { what: format!("`{column}` {}", self.what), ..self }
    }

    /// Names the `part` of a file that has the flaw, such as one array of an archive.
    pub fn within(self, part: String) -> Self {
        Self { what: format!("{part}: {}", self.what), ..self }
    }

    pub fn at(self, place: impl Display) -> DataError {
        DataError::at(place, self.what, self.advice)
    }
}
