//! Labelled text, for encoders: a text or a pair of them in each row, with one target.

use std::collections::BTreeMap;
use std::mem;
use std::path::PathBuf;

use ndarray::Array2;
use rayon::prelude::*;

use super::tokenizer::{FramedToken, Framer};
use crate::data::content::{AugmentationSeed, Column, Content};
use crate::data::dataset::Dataset;
use crate::data::error::DataError;
use crate::data::files::Place;
use crate::data::inferred::{Inferred, Opened};
use crate::data::needs::Needs;
use crate::data::phrases::counted;
use crate::data::settings::{Settings, TooLong};
use crate::data::table::{Heading, Table, TableScan};
use crate::tensor::{DType, Tensor};

/// The usual names of a column of text, or of a pair of them, the likeliest first.
const TEXT_NAMES: [&[&str]; 8] = [
    &["text", "text_pair"],
    &["text1", "text2"],
    &["sentence1", "sentence2"],
    &["question1", "question2"],
    &["premise", "hypothesis"],
    &["question", "sentence"],
    &["text"],
    &["sentence"],
];

/// How many rows are tokenised at once.
const BLOCK_ROWS: usize = 1 << 12;

/// Default lengths are multiples of this, which suits the kernels' tiles.
const LENGTH_STEP: usize = 16;

/// An input's value at one position, from the token there (`None` for padding) and the position's
/// index. A result of `None` stands for the padding token's id.
type InputFormula = fn(Option<FramedToken>, usize) -> Option<usize>;

const IDS: InputFormula = |token, _| token.map(|token| token.id as usize);

const MASK_NAMES: &[&str] = &["attention_mask", "input_mask", "mask"];

/// The inputs that encoders have beside their ids, by the names that exporters give them.
const OTHER_INPUTS: [(&[&str], InputFormula); 3] = [
    (MASK_NAMES, |token, _| Some(token.is_some().into())),
    (&["token_type_ids", "segment_ids"], |token, _| Some(token.map_or(0, |x| x.segment as usize))),
    (&["position_ids"], |_, position| Some(position)),
];

/// The tokenised texts of some files and their targets, before the length of a row is chosen.
pub struct Labelled {
    files: Vec<PathBuf>,
    targets: Table,
    framer: Framer,
    /// Each row's texts, without special tokens.
    texts: Vec<Vec<Vec<u32>>>,
    inputs: BTreeMap<String, FedInput>,
}

/// How one of the model's inputs is made from a row's tokens.
struct FedInput {
    formula: InputFormula,
    dtype: DType,
}

impl Labelled {
    /// Whether a file has a column that is called what labels usually are.
    pub fn is_likely(files: &[PathBuf], settings: &Settings, needs: &Needs) -> bool {
        Heading::read(&files[0], settings, needs).is_ok_and(|heading| heading.labels(&[]).is_some())
    }

    /// Reads and tokenises `files`. Infers the classes, and the columns of text as the features.
    pub fn read(
        files: &[PathBuf],
        settings: &Settings,
        needs: &mut Needs,
    ) -> Result<Opened<Self>, DataError> {
        let heading = Heading::read(&files[0], settings, needs)?;
        let spelled = |names: &&[&str]| -> Option<Vec<String>> {
            names.iter().map(|name| heading.find(name).map(String::from)).collect()
        };
        let known = settings.features.clone().or_else(|| TEXT_NAMES.iter().find_map(spelled));
        let unclear =
            || heading.unclear("holds the text", "name that column, or a pair, in `data.features`");
        // Beside labels that are numbers, the only column of words is not the target.
        let labels = needs.target.as_ref().map_or(heading.labels(&[]), |name| heading.find(name));
        let textual = heading.textual().filter(|&name| Some(name) != labels);
        let textual = Vec::from_iter(textual.map(String::from));
        let features = known.or((textual.len() == 1).then_some(textual)).ok_or_else(unclear)?;
        let target = heading.target(&features, settings, needs)?;
        if target.is_none() || !(1..=2).contains(&features.len()) {
            return Err(unclear());
        }

        let framer = Framer::open(settings, features.len())?;
        let mut texts = Vec::new();
        let mut block = Vec::new();
        let mut tokenise = |block: Vec<(String, Vec<String>)>| {
            let encode = |(place, texts): &(String, Vec<String>)| {
                texts.iter().map(|text| framer.ids(text).map_err(|flaw| flaw.at(place))).collect()
            };
            // All results are collected first, so that the error is the first row's and not the
            // quickest's.
            let encoded: Vec<Result<_, DataError>> = block.par_iter().map(encode).collect();
            encoded.into_iter().try_for_each(|row| row.map(|row| texts.push(row)))
        };
        let mut sink = |place: Place, row| {
            block.push((place.to_string(), row));
            if block.len() == BLOCK_ROWS { tokenise(mem::take(&mut block)) } else { Ok(()) }
        };
        let scan = TableScan::new(&heading, Vec::new(), &features, target, settings, needs)?;
        let Opened { data: targets, inferred } = scan.run(files, Some(&mut sink))?;
        tokenise(block)?;
        let data = Self { files: files.into(), targets, framer, texts, inputs: inputs(needs) };
        Ok(Opened { data, inferred: Inferred { features: Some(features), ..inferred } })
    }

    /// The length of row that suits the texts, within the limit that the tokenizer states.
    pub fn wanted_length(&self) -> usize {
        let mut lengths = Vec::from_iter((0..self.texts.len()).map(|row| self.length(row)));
        lengths.sort_unstable();
        let [most, all] = [99, 100].map(|share| lengths[(lengths.len() * share).div_ceil(100) - 1]);
        // The longest 1% of the texts are worth somewhat longer rows, but an outlier is not.
        let fitting = if all <= 2 * most { all } else { most };
        fitting.max(1).next_multiple_of(LENGTH_STEP).min(self.framer.limit)
    }

    /// The rows, padded to `length`. Longer ones are truncated, unless `too_long` says otherwise.
    pub fn rows(self, length: usize, too_long: Option<TooLong>) -> Result<Dataset, DataError> {
        let rows = 0..self.texts.len();
        let (fitting, long): (Vec<_>, Vec<_>) =
            rows.clone().partition(|&x| self.length(x) <= length);
        let refusal = |what, advice| Err(DataError::at(self.files[0].display(), what, advice));
        let (kept, fate) = match too_long.unwrap_or(TooLong::Truncate) {
            _ if length < self.framer.shortest() => {
                let what = format!("rows of {length} tokens leave no room for text");
                return refusal(what, "raise `data.sequence_length`");
            }
            TooLong::Split => {
                let what = "a labelled text cannot be split".into();
                return refusal(what, "set `data.too_long` to truncate, drop or error");
            }
            TooLong::Truncate => (rows.collect(), "truncated"),
            TooLong::Drop if !fitting.is_empty() => (fitting, "dropped"),
            _ if long.is_empty() => (fitting, "dropped"),
            _ => {
                let place = self.targets.place(long[0], 0).to_string();
                let all = long.iter().map(|&row| self.length(row)).max().unwrap_or(length);
                return Err(DataError::TooLong { place, dropped: long.len() as u64, length, all });
            }
        };
        let files = self.files.clone();
        let long = format!("{} {fate}", long.len());
        Ok(Dataset::new(&files, PaddedRows { labelled: self, length, kept, long }))
    }

    /// The length of `row` with its special tokens, before any truncation.
    fn length(&self, row: usize) -> usize {
        self.framer.length(&self.texts[row])
    }
}

/// How each of the model's inputs is fed. The ids go to the only input that has no other known
/// meaning, or else to `input_ids`.
fn inputs(needs: &Needs) -> BTreeMap<String, FedInput> {
    let other = |name: &str| OTHER_INPUTS.iter().find(|(names, _)| names.contains(&name));
    let unknown_inputs = needs.inputs.iter().filter(|input| other(&input.name).is_none()).count();
    let fed = needs.inputs.iter().filter_map(|input| {
        let ids = (unknown_inputs == 1 || input.name == "input_ids").then_some(IDS);
        let formula = other(&input.name).map(|&(_, formula)| formula).or(ids)?;
        let dtype = if input.dtype.is_float() { DType::F32 } else { DType::I64 };
        Some((input.name.clone(), FedInput { formula, dtype }))
    });
    fed.collect()
}

struct PaddedRows {
    labelled: Labelled,
    length: usize,
    /// The indices of the rows that were not dropped.
    kept: Vec<usize>,
    /// What became of the rows that were too long.
    long: String,
}

impl Content for PaddedRows {
    fn rows(&self) -> usize {
        self.kept.len()
    }

    fn rows_before(&self, file: usize) -> usize {
        let read_before = self.labelled.targets.rows_before(file);
        self.kept.partition_point(|&row| row < read_before)
    }

    fn schema(&self) -> BTreeMap<String, Column> {
        let inputs = self.labelled.inputs.iter().map(|(name, &FedInput { dtype, .. })| {
            (name.clone(), Column { dtype, row_shape: vec![self.length] })
        });
        inputs.chain(self.labelled.targets.schema()).collect()
    }

    fn gather(
        &self,
        column: &str,
        rows: &[usize],
        _: Option<AugmentationSeed>,
    ) -> Result<Tensor, DataError> {
        let Labelled { targets, framer, texts, inputs, .. } = &self.labelled;
        let rows = Vec::from_iter(rows.iter().map(|&row| self.kept[row]));
        let Some(&FedInput { formula, dtype }) = inputs.get(column) else {
            return targets.gather(column, &rows, None);
        };
        let tokens = Vec::from_iter(rows.iter().map(|&row| framer.frame(&texts[row], self.length)));
        let values = Array2::from_shape_fn((rows.len(), self.length), |(row, at)| {
            formula(tokens[row].get(at).copied(), at).unwrap_or(framer.padding as usize) as i64
        });
        Ok(match dtype {
            DType::F32 => Tensor::F32(values.mapv(|x| x as f32).into_dyn()),
            _ => Tensor::I64(values.into_dyn()),
        })
    }

    fn place(&self, row: usize, offset: usize) -> Place<'_> {
        self.labelled.targets.place(self.kept[row], offset)
    }

    fn real_tokens(&self, row: usize) -> Option<usize> {
        Some(self.labelled.length(self.kept[row]).min(self.length))
    }

    fn masked_length(&self) -> Option<usize> {
        MASK_NAMES
            .iter()
            .any(|&name| self.labelled.inputs.contains_key(name))
            .then_some(self.length)
    }

    fn summary(&self) -> Option<String> {
        let tokens: usize = (0..self.rows()).filter_map(|row| self.real_tokens(row)).sum();
        let full = 100.0 * tokens as f64 / (self.rows() * self.length) as f64;
        let rows = self.labelled.targets.summary()?;
        let length = counted(self.length as u64, "token");
        Some(format!("{rows}; padded to {length}, {full:.1}% full, and {} as too long", self.long))
    }
}
