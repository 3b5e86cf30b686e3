//! Files to rows, and the order in which training reads them.
//!
//! A batch is a function of the seed and of how many rows came before it, so that count is all the
//! state there is to save. All that is known here of a model is the inputs that it declares.
//!
//! Safetensors and NumPy files are columns already, tables and labelled text are read into memory,
//! and images are decoded for each batch. Other text gets there in steps, of which two are cached:
//!
//! ```text
//! files ─read─► Examples ─Codec─► Shards of tokens ─Packing─► rows ─Text─► columns
//! ```

mod cache;
mod chat;
mod classes;
mod codec;
mod columns;
mod corpus;
mod documents;
mod error;
mod example;
mod expansion;
mod files;
mod format;
mod holdout;
mod images;
mod labelled;
mod listing;
mod needs;
mod numpy;
mod order;
mod packing;
mod read;
mod selection;
mod settings;
mod shard;
mod spare;
mod splits;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod tokenise;
mod tokenizer;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use codec::Codec;
use columns::Columns;
pub use corpus::Corpus;
pub use error::DataError;
pub use files::Files;
use files::Weighted;
use format::Format;
pub use holdout::Split;
use images::Images;
pub use images::{ImageSettings, ImageSize};
pub use labelled::Labelled;
pub use needs::Needs;
pub use order::Order;
use rayon::prelude::*;
use selection::Selection;
pub use settings::{Evaluation, Overlap, Separation, Settings, TokenType, TooLong};
use table::Table;
pub use text::Report;
use text::Text;
pub use tokenizer::{tokenizer_file, whole_tokenizer};

use crate::names::listed;
use crate::tensor::file::Tensors;
use crate::tensor::{DType, Shape, Stored, Tensor};

/// At least one row, with a value in each of some named columns. Cloning shares the data.
///
/// Methods panic when given a column or a row that the dataset does not have.
#[derive(Clone)]
pub struct Dataset {
    files: Arc<[PathBuf]>,
    content: Arc<dyn Content>,
    selection: Selection,
    /// The runs of `files` that are mixed by weight, if any are.
    weighted: Vec<Weighted>,
    /// If the content is some documents of a corpus, the fingerprint of all of it.
    source: Option<u128>,
    /// Whether it is a share of the training data.
    is_held_out: bool,
    /// What was left out, for the summary.
    notes: Vec<String>,
}

/// One kind of data. Each method is that of [`Dataset`], for all the rows of the files.
trait Content: Send + Sync {
    fn rows(&self) -> usize;

    /// How many rows come from the files before this one, which is the first with its weight.
    fn rows_before(&self, file: usize) -> usize;

    fn schema(&self) -> BTreeMap<String, Column>;

    fn gather(
        &self,
        column: &str,
        rows: &[usize],
        _: Option<AugmentationSeed>,
    ) -> Result<Tensor, DataError>;

    fn place(&self, row: usize, offset: usize) -> Place<'_>;

    fn copy_floats(&self, _column: &str, _rows: &[usize]) -> Result<Option<Stored>, DataError> {
        Ok(None)
    }

    /// A hash of each row, where there is a quicker one than that of its values.
    fn row_keys(&self) -> Option<Vec<u64>> {
        None
    }

    fn real_tokens(&self, _row: usize) -> Option<usize> {
        None
    }

    fn masked_length(&self) -> Option<usize> {
        None
    }

    fn fingerprint(&self) -> Option<u128> {
        None
    }

    fn summary(&self) -> Option<String> {
        None
    }

    fn is_decoded(&self) -> bool {
        false
    }

    fn as_text(&self) -> Option<&Text> {
        None
    }
}

/// What the random crops and flips of some rows are drawn from. It does not depend on how their
/// batch is split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AugmentationSeed {
    /// The step's.
    pub key: u64,
    /// How many rows of the batch come before these.
    pub first_row: usize,
}

impl AugmentationSeed {
    fn seed(self, index: usize) -> u64 {
        self.key ^ order::mix((self.first_row + index) as u64)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub dtype: DType,
    /// The shape of one row's value: empty for a single number.
    pub row_shape: Shape,
}

/// What a model says about the text that it reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Language {
    /// Holds tokenizer.json, tokenizer_config.json, chat_template.jinja and the like.
    pub folder: PathBuf,
    pub position_limit: usize,
    /// The tokens that end a text or a turn.
    pub end_tokens: Vec<u32>,
    /// The tokens that the job adds to the tokenizer.
    pub new_tokens: Vec<String>,
}

/// A line, a row or a token of a file, whichever its format has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place<'a> {
    pub file: &'a Path,
    /// Lines count from 1, and the others from 0.
    pub number: u64,
}

impl<'a> Place<'a> {
    fn in_file(file: &'a Path, number: u64) -> Self {
        Self { file, number }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let unit = match Format::by_name(self.file) {
            Some(Format::Images) => return self.file.display().fmt(f),
            Some(Format::Safetensors | Format::Npy | Format::Npz | Format::Parquet) | None => "row",
            Some(Format::Tokens) => "token",
            _ => "line",
        };
        write!(f, "{}, {unit} {}", self.file.display(), self.number)
    }
}

/// A value of an integer column, and the first row that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occurrence {
    pub value: i64,
    pub row: usize,
}

impl Dataset {
    /// Maps and checks safetensors files.
    pub fn open(files: &[PathBuf]) -> Result<Self, DataError> {
        Self::new(files, Columns::read(files)?).checked()
    }

    /// Checks columns that are in memory. Messages call them `name`.
    pub fn of_arrays(name: &Path, columns: Tensors) -> Result<Self, DataError> {
        Self::new(&[name.into()], Columns::of_tensors(name, columns)?).checked()
    }

    /// Arrays, images or a table, for a model with these `needs`. Fills in what `settings` leave to
    /// the data. Text takes a [`Corpus`] or [`Labelled`] instead.
    pub fn read(
        files: &Files,
        settings: &mut Settings,
        needs: &mut Needs,
    ) -> Result<Self, DataError> {
        match Format::shared_by(files)? {
            Format::Safetensors => Self::open(files),
            Format::Npy | Format::Npz => {
                Self::new(files, numpy::read(files, &mut settings.classes, needs)?).checked()
            }
            Format::Images => Ok(Self::new(files, Images::open(files, settings, needs)?)),
            _ => Ok(Self::new(files, Table::read(files, settings, needs)?)),
        }
    }

    fn new(files: &[PathBuf], content: impl Content + 'static) -> Self {
        Self {
            files: files.into(),
            content: Arc::new(content),
            selection: Selection::All,
            weighted: Vec::new(),
            source: None,
            is_held_out: false,
            notes: Vec::new(),
        }
    }

    /// The same, with the weights of the `files` that it was read from.
    pub fn mixed_as(self, files: &Files) -> Result<Self, DataError> {
        let weighted = if files.is_weighted() { files.parts() } else { Vec::new() };
        let mixed = Self { weighted, ..self };
        let Some(empty) = mixed.part_starts().lengths().position(|rows| rows == 0) else {
            return Ok(mixed);
        };
        Err(DataError::at(
            files[mixed.weighted[empty].files.start].display(),
            "it has a weight, but gives no row to train on",
            "remove its entry from `data.train`, or add data to it",
        ))
    }

    /// The same, with a clause more in its summary.
    pub fn noting(mut self, note: String) -> Self {
        self.notes.push(note);
        self
    }

    fn held_out(self) -> Self {
        Self { is_held_out: true, weighted: Vec::new(), notes: Vec::new(), ..self }
    }

    /// The order in which training reads its rows.
    pub fn order(&self, seed: u64, shuffle: bool) -> Order {
        if self.weighted.is_empty() {
            return Order::new(self.rows(), seed, shuffle);
        }
        let rows = Vec::from_iter(self.part_starts().lengths());
        let weights = Vec::from_iter(self.weighted.iter().map(|part| part.weight));
        Order::mixing(&rows, &weights, seed, shuffle)
    }

    /// Where the rows with each weight start. Without weights, all are one part.
    fn part_starts(&self) -> Starts {
        let later = self.weighted.iter().skip(1);
        let later = later.map(|x| self.selection.before(self.content.rows_before(x.files.start)));
        Starts([0].into_iter().chain(later).chain([self.rows()]).collect())
    }

    pub fn rows(&self) -> usize {
        self.selection.count(self.content.rows())
    }

    /// Whether it is text for a language model, which labelled text is not.
    pub fn is_text(&self) -> bool {
        self.text().is_some()
    }

    /// If rows are packed, the most documents in any of them, where padding counts as one.
    pub fn documents(&self) -> Option<usize> {
        self.text()?.documents()
    }

    /// For text, how many tokens of these rows are not padding.
    pub fn real_tokens(&self, rows: &[usize]) -> Option<usize> {
        rows.iter().map(|&row| self.content.real_tokens(self.selection.row(row))).sum()
    }

    /// For labelled text with a mask, the length of its rows. Their padding may be cut off.
    pub fn masked_length(&self) -> Option<usize> {
        self.content.masked_length()
    }

    /// For text, what became of the files' rows.
    pub fn report(&self) -> Option<Report> {
        self.text().map(Text::report)
    }

    /// How the files were read, in a line, unless they are arrays that are used as they are.
    pub fn summary(&self) -> Option<String> {
        let rows = counted(self.rows() as u64, "row");
        if self.is_held_out {
            return Some(format!("{rows} of `data.train`, held out"));
        }
        let clauses = Vec::from_iter(self.mixture().into_iter().chain(self.notes.clone()));
        let read = self.content.summary().or((!clauses.is_empty()).then_some(rows))?;
        Some([vec![read], clauses].concat().join("; "))
    }

    /// Which share of the rows is drawn from which files, if they have weights.
    fn mixture(&self) -> Option<String> {
        let total: f64 = self.weighted.iter().map(|part| part.weight).sum();
        let starts = self.part_starts();
        let shares = self.weighted.iter().zip(starts.lengths()).map(|(part, rows)| {
            let percent = 100.0 * part.weight / total;
            let files = listed_files(&self.files[part.files.clone()]);
            format!("{percent:.1}% from the {} of {files}", counted(rows as u64, "row"))
        });
        let shares = Vec::from_iter(shares);
        (!shares.is_empty()).then(|| format!("drawn {}", shares.join(", ")))
    }

    /// Differs whenever its rows or their weights do, given one seed. Up to its first `/` it is a
    /// hash of all that the files hold. `of_files` hashes files that are not read yet.
    pub fn fingerprint<E>(
        &self,
        of_files: impl FnOnce(&[PathBuf]) -> Result<String, E>,
    ) -> Result<String, E> {
        let own = self.content.fingerprint().map(|hash| Ok(format!("{hash:032x}")));
        let mut parts = Vec::from_iter(self.source.map(|hash| format!("{hash:032x}")));
        parts.push(own.unwrap_or_else(|| of_files(&self.files))?);
        if !matches!(self.selection, Selection::All) {
            parts.push(self.rows().to_string());
        }
        let total: f64 = self.weighted.iter().map(|part| part.weight).sum();
        for (part, rows) in self.weighted.iter().zip(self.part_starts().lengths()) {
            parts.push(format!("{rows} at {}", part.weight / total));
        }
        Ok(parts.join("/"))
    }

    /// Whether gathering a row is worth a core of its own.
    pub fn is_decoded(&self) -> bool {
        self.content.is_decoded()
    }

    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    pub fn columns(&self) -> BTreeMap<String, Column> {
        self.content.schema()
    }

    /// The values of `column` in these rows, which make up the result's first axis. With a
    /// `chance`, they vary as they should in training. It fails if a file has changed since it was
    /// opened, or if an image cannot be read.
    pub fn gather(
        &self,
        column: &str,
        rows: &[usize],
        chance: Option<AugmentationSeed>,
    ) -> Result<Tensor, DataError> {
        let rows = Vec::from_iter(rows.iter().map(|&row| self.selection.row(row)));
        self.content.gather(column, &rows, chance)
    }

    /// What [`Dataset::gather`] gives, by one copy, if the files hold those very f32 values.
    pub fn copy_floats(&self, column: &str, rows: &[usize]) -> Result<Option<Stored>, DataError> {
        let rows = Vec::from_iter(rows.iter().map(|&row| self.selection.row(row)));
        self.content.copy_floats(column, &rows)
    }

    /// Where a row came from. For text, that is where its token at `offset` did.
    pub fn place(&self, row: usize, offset: usize) -> Place<'_> {
        assert!(row < self.rows(), "there is no row {row}");
        self.content.place(self.selection.row(row), offset)
    }

    /// The least and the greatest value of an integer column, other than `ignored`.
    /// `None` if it holds no other value. Text is not read for this, and its bounds may be wider.
    pub fn extremes(&self, column: &str, ignored: Option<i64>) -> Option<[Occurrence; 2]> {
        if let Some(text) = self.text() {
            let nearest = |row| self.selection.before(row).min(self.rows() - 1);
            let found = text.extremes(column, ignored);
            return Some(found.map(|found| Occurrence { row: nearest(found.row), ..found }));
        }
        let widen = |[least, greatest]: [Occurrence; 2], [low, high]: [Occurrence; 2]| {
            let least = if low.value < least.value { low } else { least };
            [least, if high.value > greatest.value { high } else { greatest }]
        };
        let in_block = |(rows, block): (Vec<usize>, Tensor)| {
            let Tensor::I64(block) = block else { panic!("`{column}` does not hold integers") };
            let values = block.as_slice().expect("gathered rows are contiguous");
            let found = values.chunks(values.len() / rows.len()).zip(rows);
            found
                .flat_map(|(values, row)| {
                    values.iter().map(move |&value| Occurrence { value, row })
                })
                .filter(|found| Some(found.value) != ignored)
                .map(|found| [found; 2])
                .reduce(widen)
        };
        // A file that has changed is named when a batch is read from it.
        self.blocks(column).filter_map(|block| in_block(block.ok()?)).reduce_with(widen)
    }

    fn text(&self) -> Option<&Text> {
        self.content.as_text()
    }

    /// Refuses a value that is not finite.
    fn checked(self) -> Result<Self, DataError> {
        for (column, _) in self.columns().into_iter().filter(|(_, column)| column.dtype.is_float())
        {
            let check = |block: Result<(Vec<usize>, Tensor), DataError>| {
                let (rows, block) = block?;
                let Tensor::F32(block) = block else { unreachable!("floats decode to f32") };
                let found = block.iter().enumerate().find(|(_, x)| !x.is_finite());
                let Some((index, &value)) = found else { return Ok(()) };
                let Place { file, number: row } =
                    self.place(rows[index / (block.len() / rows.len())], 0);
                Err(DataError::NotFinite { path: file.into(), column: column.clone(), row, value })
            };
            self.blocks(&column).map(check).find_first(Result::is_err).transpose()?;
        }
        Ok(self)
    }

    /// A whole column that is not images, a few rows at a time, so that scanning it takes little memory.
    fn blocks(
        &self,
        column: &str,
    ) -> impl ParallelIterator<Item = Result<(Vec<usize>, Tensor), DataError>> {
        let blocks = (0..self.rows()).into_par_iter().chunks(self.block_rows(column));
        blocks.map(|rows| self.gather(column, &rows, None).map(|block| (rows, block)))
    }

    fn block_rows(&self, column: &str) -> usize {
        const BLOCK_VALUES: usize = 1 << 16;
        BLOCK_VALUES.div_ceil(self.columns()[column].row_shape.iter().product())
    }
}

/// Each by its name and that of its folder, and cut short if there are many.
pub fn listed_files(files: &[PathBuf]) -> String {
    listed(files.iter().map(|file| {
        let top = file.ancestors().nth(2).unwrap_or(Path::new(""));
        file.strip_prefix(top).unwrap_or(file).to_string_lossy()
    }))
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Where each of several parts starts when they are laid end to end, followed by the total.
struct Starts(Vec<usize>);

impl Starts {
    fn new(lengths: impl IntoIterator<Item = usize>) -> Self {
        let mut starts = vec![0];
        for length in lengths {
            starts.push(starts[starts.len() - 1] + length);
        }
        Self(starts)
    }

    fn total(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    fn lengths(&self) -> impl Iterator<Item = usize> {
        self.0.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// The part that holds `position`, and the offset within it.
    fn locate(&self, position: usize) -> (usize, usize) {
        let part = self.0.partition_point(|&start| start <= position) - 1;
        (part, position - self.0[part])
    }
}
