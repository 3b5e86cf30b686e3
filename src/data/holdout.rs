//! Keeps the rows that are evaluated on out of those that are trained on.
//!
//! Rows are compared by a hash of their values, so equal rows are one row wherever they lie. For a
//! language model, documents are compared, before they are packed into rows.

use std::collections::BTreeSet;

use rayon::prelude::*;
use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::order::{Order, mix};
use super::selection::Selection;
use super::{DataError, Dataset, Overlap, Starts, counted};
use crate::tensor::Stored;

/// The share of the training data that may be left out unless the job asks for that.
const MOST_LEFT_OUT: f64 = 0.5;

/// The two parts of a job's data.
pub struct Split {
    pub training: Dataset,
    pub evaluation: Dataset,
}

impl Dataset {
    /// The rows to train on, and the `share` that `seed` holds out. Each gets at least one.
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

    /// The same, less the rows that `evaluation` has too.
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
        let (own, theirs) = (self.columns(), evaluation.columns());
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
    fn row_keys(&self, columns: &BTreeSet<String>) -> Result<Vec<u64>, DataError> {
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

/// The items to hold out, sorted: about a `share` of them, as `seed` picks, or none if that cannot
/// be done. Items with equal `keys` go together, and each of the `parts` keeps at least one.
///
/// Saved runs depend on the choice.
pub(super) fn choose(
    parts: &Starts,
    keys: Option<&[u64]>,
    is_eligible: impl Fn(usize) -> bool,
    share: f64,
    seed: u64,
) -> Vec<usize> {
    let total = parts.total();
    if total < 2 {
        return Vec::new();
    }
    let wanted = ((share * total as f64).round() as usize).clamp(1, total - 1);
    let key = |item: usize| keys.map(|keys| keys[item]);
    let mut by_key = Vec::from_iter(0..keys.map_or(0, <[u64]>::len));
    by_key.par_sort_unstable_by_key(|&item| (key(item), item));
    let copies_of = |item: usize| {
        let start = by_key.partition_point(|&other| key(other) < key(item));
        &by_key[start..by_key.partition_point(|&other| key(other) <= key(item))]
    };
    let mut left = Vec::from_iter(parts.lengths());
    let mut is_held = vec![false; total];
    let mut held = Vec::new();
    // Under the seed itself, these would be the items that the first epoch starts with.
    let order = Order::new(total, mix(!seed), true);
    // The second pass takes one set of copies, however large, if the first has taken none.
    for is_last_resort in [false, true] {
        let wanted = if is_last_resort { 1 } else { wanted };
        for item in (0..total as u64).map(|position| order.row(position)) {
            if held.len() >= wanted {
                break;
            }
            let copies = if keys.is_some() { copies_of(item) } else { &[item] };
            let comes_closer = copies.len() <= 2 * (wanted - held.len());
            if is_held[item] || !is_eligible(item) || !(comes_closer || is_last_resort) {
                continue;
            }
            let part = |item: &usize| parts.locate(*item).0;
            let mut by_part = copies.chunk_by(|a, b| part(a) == part(b));
            if by_part.all(|copies| copies.len() < left[part(&copies[0])]) {
                for copy in copies {
                    left[part(copy)] -= 1;
                    is_held[*copy] = true;
                }
                held.extend(copies);
            }
        }
    }
    held.sort_unstable();
    held
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(parts: &[usize], copies: usize, share: f64, seed: u64) -> Vec<usize> {
        let parts = Starts::new(parts.iter().copied());
        let keys = Vec::from_iter((0..parts.total()).map(|row| (row / copies) as u64));
        choose(&parts, Some(&keys), |_| true, share, seed)
    }

    #[test]
    fn distinct_rows_are_the_first_of_a_seeded_order() {
        for seed in 0..4 {
            let mut first = Order::new(100, mix(!seed), true).rows(0..10);
            first.sort_unstable();
            assert_eq!(held(&[100], 1, 0.1, seed), first);
        }
    }

    #[test]
    fn copies_go_together_and_every_part_keeps_a_row() {
        for seed in 0..20 {
            let copied = held(&[60], 3, 0.2, seed);
            assert_eq!(copied.len(), 12);
            assert!(copied.chunks(3).all(|x| x[0] % 3 == 0 && x[2] == x[0] + 2));
            assert_eq!(held(&[20], 10, 0.1, seed).len(), 10);
            assert!(!held(&[1, 9], 1, 0.8, seed).contains(&0));
            assert!(held(&[5], 5, 0.5, seed).is_empty());
        }
    }
}
