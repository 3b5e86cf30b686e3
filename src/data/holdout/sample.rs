//! A record of bounded size of which rows a dataset has, to compare with data that is opened later.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::data::dataset::Dataset;
use crate::data::error::DataError;
use crate::tensor::Stored;

/// The most hashes in a sample, which then takes 5 MB as JSON.
const MOST_KEYS: usize = 1 << 18;

/// The hashes of a dataset's rows, or for a language model of its documents. Of large data only the
/// least hashes are kept (a bottom-k sketch), so two samples are of the same rows where they meet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowSample {
    /// Every row whose hash is at most this is among the `keys`.
    ceiling: u64,
    /// Sorted and distinct.
    keys: Vec<u64>,
}

/// What two samples have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedRows {
    pub shared: usize,
    /// How many rows of the one sample the other can answer for.
    pub compared: usize,
}

impl Dataset {
    /// Where a share of text is one of rows, each side's sample has all the documents.
    pub fn sample(&self) -> Result<RowSample, DataError> {
        let mut sample = RowSample::default();
        let mut insert = |key| sample.insert(key);
        if let Some(text) = self.text() {
            text.corpus.visit_keys(insert)?;
        } else if let Some(keys) = self.content.row_keys() {
            (0..self.rows()).for_each(|row| insert(keys[self.selection.row(row)]));
        } else if self.content.real_tokens(0).is_some() {
            self.unpadded_keys()?.into_iter().for_each(insert);
        } else {
            self.row_keys(&self.columns().into_keys().collect())?.into_iter().for_each(insert);
        }
        sample.compact();
        Ok(sample)
    }

    /// A hash of each row of labelled text, which does not depend on the length that it is padded to.
    fn unpadded_keys(&self) -> Result<Vec<u64>, DataError> {
        let columns = self.columns();
        let key = |row| {
            let tokens = self.real_tokens(&[row]).expect("labelled text has tokens");
            columns.iter().try_fold(0, |key, (name, column)| {
                let values = Stored::encode(&self.gather(name, &[row], None)?);
                let length = column.row_shape.first().copied().unwrap_or(1);
                let real_bytes = values.bytes().len() / length * tokens.min(length);
                Ok(xxh3_64_with_seed(&values.bytes()[..real_bytes], key))
            })
        };
        (0..self.rows()).into_par_iter().map(key).collect()
    }
}

impl Default for RowSample {
    fn default() -> Self {
        Self { ceiling: u64::MAX, keys: Vec::new() }
    }
}

impl RowSample {
    /// How many of its rows `other` has too.
    pub fn shared_with(&self, other: &Self) -> SharedRows {
        let compared = &self.keys[..self.keys.partition_point(|&key| key <= other.ceiling)];
        let shared = compared.iter().filter(|key| other.keys.binary_search(key).is_ok()).count();
        SharedRows { shared, compared: compared.len() }
    }

    /// The keys are in order again only after [`Self::compact`].
    fn insert(&mut self, key: u64) {
        if key <= self.ceiling {
            self.keys.push(key);
        }
        if self.keys.len() == 2 * MOST_KEYS {
            self.compact();
        }
    }

    fn compact(&mut self) {
        self.keys.sort_unstable();
        self.keys.dedup();
        if self.keys.len() > MOST_KEYS {
            self.keys.truncate(MOST_KEYS);
            self.ceiling = self.keys[MOST_KEYS - 1];
        }
    }
}
