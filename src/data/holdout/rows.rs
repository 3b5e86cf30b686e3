//! Splits a dataset, or takes the evaluation rows out of it.

use std::collections::BTreeSet;

use rayon::prelude::*;
use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::choice::{Split, choose};
use crate::data::dataset::Dataset;
use crate::data::error::DataError;
use crate::data::phrases::counted;
use crate::data::selection::Selection;
use crate::data::settings::Overlap;
use crate::tensor::Stored;

/// The largest share of the training data that may be left out, unless the job asks for more.
const MOST_LEFT_OUT: f64 = 0.5;

impl Dataset {
    /// Splits the rows into those to train on and the `share` that `seed` holds out. Each side gets
    /// at least one row.
    pub fn split(&self, share: f64, seed: u64, overlap: Overlap) -> Result<Split, DataError> {
        let mut whole = self.clone();
        if let Some(text) = self.text().filter(|_| overlap != Overlap::Keep) {
            if let Some(split) = text.corpus.split(share, seed, text.length)? {
                return Ok(split);
            }
            whole = text.corpus.without_repeats(text.length)?.unwrap_or(whole);
        }
        let keys = match overlap == Overlap::Keep || whole.is_text() {
            true => None,
            false => Some(whole.row_keys(&whole.columns().into_keys().collect())?),
        };
        let held = choose(&whole.part_starts(), keys.as_deref(), |_| true, share, seed);
        if held.is_empty() {
            return Err(DataError::NothingToShare(self.files[0].clone()));
        }
        let [rest, held] = Selection::split(held);
        let training = Self { selection: rest, ..whole.clone() };
        Ok(Split { training, evaluation: Self { selection: held, ..whole }.held_out() })
    }

    /// This dataset, less the rows or documents that `evaluation` has too.
    pub fn without(&self, evaluation: &Self, overlap: Overlap) -> Result<Self, DataError> {
        let refuse_most = |shared: usize, total: usize, noun| {
            let is_too_many =
                overlap == Overlap::Auto && shared as f64 > MOST_LEFT_OUT * total as f64;
            match is_too_many || shared == total {
                true => Err(self.mostly_evaluated(shared, total, noun)),
                false => Ok(format!("{} of `data.eval` left out", counted(shared as u64, noun))),
            }
        };
        if overlap == Overlap::Keep || self.is_text() != evaluation.is_text() {
            return Ok(self.clone());
        }
        if let Some((text, other)) = self.text().zip(evaluation.text()) {
            let shared = text.corpus.shared_with(&other.corpus)?;
            if shared.count == 0 {
                return Ok(self.clone());
            }
            let note = refuse_most(shared.count, shared.total, "document")?;
            let rest = text.corpus.select(&shared.others, text.length)?;
            return Ok(rest.noting(note));
        }
        let own = self.columns();
        let theirs = evaluation.columns();
        let common = own.keys().filter(|&name| own.get(name) == theirs.get(name));
        let common = BTreeSet::from_iter(common.cloned());
        // Data that lacks the input or the target is refused when it is bound to the model.
        if common.len() < own.len().min(2) {
            return Ok(self.clone());
        }
        let evaluated = FxHashSet::from_iter(evaluation.row_keys(&common)?);
        let keys = self.row_keys(&common)?;
        let shared = Vec::from_iter((0..keys.len()).filter(|&row| evaluated.contains(&keys[row])));
        if shared.is_empty() {
            return Ok(self.clone());
        }
        let note = refuse_most(shared.len(), keys.len(), "row")?;
        let [selection, _] = Selection::split(shared);
        Ok(Self { selection, ..self.clone() }.noting(note))
    }

    fn mostly_evaluated(&self, shared: usize, total: usize, noun: &str) -> DataError {
        DataError::at(
            self.files[0].display(),
            format!("`data.eval` has {shared} of the {} to train on", counted(total as u64, noun)),
            "evaluate on other data, or on a share such as `data.eval = 0.1`; or set \
             `data.overlap` to \"keep\" to train on them all, or to \"drop\" to train on the rest",
        )
    }

    /// A hash of each row's values in these `columns`.
    pub(super) fn row_keys(&self, columns: &BTreeSet<String>) -> Result<Vec<u64>, DataError> {
        if let Some(keys) = self.content.row_keys() {
            return Ok(keys);
        }
        let mut keys = vec![0; self.rows()];
        for column in columns {
            let block_rows = self.block_rows(column);
            keys.par_chunks_mut(block_rows).enumerate().try_for_each(|(block, keys)| {
                let rows = Vec::from_iter((block * block_rows..).take(keys.len()));
                let values = Stored::encode(&self.gather(column, &rows, None)?);
                let rows = values.bytes().chunks(values.bytes().len() / keys.len());
                keys.iter_mut().zip(rows).for_each(|(key, x)| *key = xxh3_64_with_seed(x, *key));
                Ok::<_, DataError>(())
            })?;
        }
        Ok(keys)
    }
}
