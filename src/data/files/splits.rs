//! Keeps the files that are for evaluation out of those that are trained on.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::xxh3_64;

use super::entries::Files;
use super::format::{Format, is_image};
use super::listing::bare_name;
use crate::data::error::DataError;
use crate::tensor::{map_file, released_blocks};

const TRAINING_WORDS: &[&str] = &["train", "training", "trainset"];

const EVALUATION_WORDS: &[&str] = &[
    "dev",
    "eval",
    "evaluation",
    "heldout",
    "holdout",
    "test",
    "testing",
    "testset",
    "val",
    "valid",
    "validation",
];

/// How much of a file is hashed to find the files that it may be a copy of.
const SAMPLED_BYTES: u64 = 1 << 14;

/// Training and evaluation files that have none in common, unless the job asks for that.
pub struct Separated {
    pub train: Files,
    pub eval: Files,
    /// The files that `train` lost.
    pub held_out: Vec<PathBuf>,
    /// Whether the job names the same set of files for both.
    pub is_overlap_asked: bool,
}

/// Takes out of `train` the files that `eval` has, under any name or as copies. A file that is
/// named only for training, and that a folder or a glob in `eval` takes in, leaves `eval` instead.
pub fn separate(train: &Files, eval: &Files) -> Separated {
    let evaluated = FxHashSet::from_iter(eval.iter().map(real));
    let trained = FxHashSet::from_iter(train.iter().map(real));
    let named_in = |files: &Files| {
        FxHashSet::from_iter(files.iter().filter(|file| files.names(file)).map(real))
    };
    let named_to_train = named_in(train);
    let named_to_evaluate = named_in(eval);
    if trained == evaluated {
        let train = train.clone();
        let eval = eval.clone();
        return Separated { train, eval, held_out: Vec::new(), is_overlap_asked: true };
    }

    let claimed = if trained.is_subset(&evaluated) { &trained } else { &named_to_train };
    let named_in_both = &named_to_train & &named_to_evaluate;
    let claimed = claimed - &named_in_both;
    let eval = unless_empty(eval.filtered(|file| !claimed.contains(&real(file))), eval);
    let copies = Copies::of(&eval);
    let evaluated = FxHashSet::from_iter(eval.iter().map(real));
    let is_held_out = |file: &&PathBuf| evaluated.contains(&real(file)) || copies.include(file);
    let held_out = BTreeSet::from_iter(train.iter().filter(is_held_out));
    let rest = unless_empty(train.filtered(|file| !held_out.contains(file)), train);
    let held_out = held_out.into_iter().filter(|_| rest.len() < train.len()).cloned().collect();
    Separated { train: rest, eval, held_out, is_overlap_asked: false }
}

/// Whether two sets of files are one, under whatever names.
pub fn are_same(train: &Files, eval: &Files) -> bool {
    let real_paths = |files: &Files| FxHashSet::from_iter(files.iter().map(real));
    real_paths(train) == real_paths(eval)
}

fn real(file: &PathBuf) -> PathBuf {
    fs::canonicalize(file).unwrap_or_else(|_| file.clone())
}

/// `rest`, or `all` if no file would be left. The comparison of rows then decides what overlaps.
fn unless_empty(rest: Files, all: &Files) -> Files {
    if rest.is_empty() { all.clone() } else { rest }
}

/// Finds copies of some files, which it indexes by length and then by a hash of their first bytes.
struct Copies<'a>(FxHashMap<u64, FxHashMap<u64, Vec<&'a Path>>>);

impl<'a> Copies<'a> {
    fn of(files: &'a [PathBuf]) -> Self {
        let mut copies = Self(FxHashMap::default());
        // Two .npy files of labels may well be equal, and each is only a part of its rows.
        for file in files.iter().filter(|file| Format::by_name(file) != Some(Format::Npy)) {
            if let Some((length, start)) = length(file).zip(hash_of_start(file)) {
                copies.0.entry(length).or_default().entry(start).or_default().push(file);
            }
        }
        copies
    }

    /// Whether `file` has the same bytes as one of the indexed files.
    fn include(&self, file: &Path) -> bool {
        let alike = || self.0.get(&length(file)?)?.get(&hash_of_start(file)?);
        let is_same = |other: &Path| match (map_file(file), map_file(other)) {
            (Ok(file), Ok(other)) => released_blocks(&file).eq(released_blocks(&other)),
            _ => false,
        };
        alike().is_some_and(|alike| alike.iter().any(|other| is_same(other)))
    }
}

fn length(file: &Path) -> Option<u64> {
    Some(file.metadata().ok()?.len())
}

fn hash_of_start(file: &Path) -> Option<u64> {
    let mut start = Vec::new();
    File::open(file).ok()?.take(SAMPLED_BYTES).read_to_end(&mut start).ok()?;
    Some(xxh3_64(&start))
}

/// Refuses a folder or a glob that takes in files whose names say that they are for evaluation,
/// beside others.
pub fn require_one_split(train: &Files) -> Result<(), DataError> {
    for found in train.found() {
        let Some(first) = found.first() else { continue };
        let is_above_all = |folder: &&Path| found.iter().all(|file| file.starts_with(folder));
        let top = first.ancestors().find(is_above_all).unwrap_or(Path::new(""));
        let name = |file| FileWords::new(file, top);
        let (suspects, others): (Vec<_>, Vec<_>) =
            found.iter().map(|file| name(file)).partition(|name| name.has_any(EVALUATION_WORDS));
        let has_training = others.iter().any(|name| name.has_any(TRAINING_WORDS));
        let other_words = BTreeSet::from_iter(others.iter().map(|name| name.words.clone()));
        // `unit_test_questions.jsonl` is a topic, unless `train.jsonl` lies beside it.
        let is_split = |name: &&FileWords| {
            let rest = name.without(EVALUATION_WORDS);
            has_training || name.is_only_a_split || other_words.contains(&rest)
        };
        let mut splits = suspects.iter().filter(is_split);
        if let Some(split) = splits.find(|name| !others.is_empty() && !train.names(name.file)) {
            return Err(mixed_splits(split.file));
        }
    }
    Ok(())
}

fn mixed_splits(path: &Path) -> DataError {
    DataError::at(
        path.display(),
        "`data.train` takes it in, but by its name it is a split of the data to evaluate on",
        "name only the training data in `data.train`, as `data/train*` does, and this in \
         `data.eval`; to train on it too, add it to `data.train` as an entry of its own",
    )
}

/// Whether a word is what a part of a data set is usually called.
pub fn is_split_word(word: &str) -> bool {
    is_evaluation_word(word) || TRAINING_WORDS.iter().any(|x| word.eq_ignore_ascii_case(x))
}

fn is_evaluation_word(word: &str) -> bool {
    EVALUATION_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known))
}

/// The words that tell a file from the others of its folder or glob.
struct FileWords<'a> {
    file: &'a Path,
    words: Vec<String>,
    /// Whether the file, or one of its folders, is named by nothing but a word for evaluation.
    is_only_a_split: bool,
}

impl<'a> FileWords<'a> {
    fn new(file: &'a Path, top: &Path) -> Self {
        let below = file.strip_prefix(top).unwrap_or(file);
        let mut parts = Vec::from_iter(below.iter().map(|part| words(&part.to_string_lossy())));
        if is_image(file) {
            // An image's own name and its class say nothing of a split.
            parts.truncate(parts.len().saturating_sub(2));
        }
        let is_only_a_split = parts.iter().any(|x| matches!(&x[..], [x] if is_evaluation_word(x)));
        Self { file, words: parts.concat(), is_only_a_split }
    }

    fn has_any(&self, words: &[&str]) -> bool {
        self.words.iter().any(|word| words.contains(&word.as_str()))
    }

    fn without(&self, words: &[&str]) -> Vec<String> {
        self.words.iter().filter(|word| !words.contains(&word.as_str())).cloned().collect()
    }
}

/// The words of a file's name, in lower case, and without extensions or the numbers of shards:
/// `testData-01-of-04.csv.gz` has `test` and `data`.
fn words(name: &str) -> Vec<String> {
    let letters = Vec::from_iter(bare_name(name.as_ref()).to_string_lossy().chars());
    let is_one_word = |a: &char, b: &char| {
        a.is_alphabetic() && b.is_alphabetic() && !(a.is_lowercase() && b.is_uppercase())
    };
    let words = letters.chunk_by(is_one_word).filter(|word| word[0].is_alphabetic());
    words.map(|word| String::from_iter(word).to_lowercase()).filter(|word| word != "of").collect()
}
