//! A Hugging Face model's tokens: those that a job adds, those that it must stop at, and those that
//! it has never learned.

use std::collections::BTreeSet;

use ndarray::{Array2, ArrayView1, Ix2};

use super::error::ModelError;
use super::folder::ModelFolder;
use super::token_rows::select_rows;
use crate::data::{self, Codec, Dataset};
use crate::signature::INPUT_IDS;
use crate::tensor::{Stored, Tensor};

/// The most tokens of the data that are searched for added ones, in rows from all over it.
const SEARCHED_TOKENS: usize = 1 << 24;

/// The most rows that are sampled to find the typical length of a trained row.
const SAMPLED_ROWS: usize = 256;

/// Rows that no token selects get equal gradients or none, so they end near each other or near
/// zero. Trained rows lie about their own length apart; untrained ones are within this share of
/// that length.
const UNTRAINED_DISTANCE: f32 = 0.1;

/// What the tokenizer says of a model's tokens, as ids. Empty if there is no tokenizer.
#[derive(Default)]
pub(super) struct Vocabulary {
    /// The tokens that are never split.
    pub added: BTreeSet<u32>,
    /// The tokens that the job adds, and any others that the model's files have no rows for.
    pub new: Vec<u32>,
    /// The tokens that end a text or a turn, but that the model's files do not stop at.
    pub unknown_stops: Vec<u32>,
}

impl Vocabulary {
    /// Gives the model the codec's added tokens, if any are `new`, and its stop tokens.
    pub fn give(
        model: &mut ModelFolder,
        codec: &Codec,
        new: &[String],
    ) -> Result<Self, ModelError> {
        let added = codec.added_tokens();
        let rows_before = model.vocabulary() as u32;
        if !new.is_empty() {
            model.set_added_tokens(added.clone())?;
        }
        let mut stops = codec.stop_tokens();
        model.set_stop_tokens(&stops);
        stops.retain(|id| !model.end_tokens().contains(id));
        let named = added.iter().filter(|(_, token)| new.contains(&token.content));
        let new = named.map(|(&id, _)| id).chain(rows_before..model.vocabulary() as u32);
        Ok(Self {
            new: BTreeSet::from_iter(new).into_iter().collect(),
            added: added.into_keys().collect(),
            unknown_stops: stops,
        })
    }
}

/// The tokens among `ids`, which are sorted, that occur in the data.
pub(super) fn occurring(ids: &[u32], data: &Dataset) -> Result<Vec<u32>, data::DataError> {
    let Some(column) = data.columns().remove(INPUT_IDS).filter(|_| !ids.is_empty()) else {
        return Ok(Vec::new());
    };
    let tokens = data.rows() * column.row_shape.iter().product::<usize>();
    let mut found = BTreeSet::new();
    for row in (0..data.rows()).step_by(tokens.div_ceil(SEARCHED_TOKENS).max(1)) {
        let Tensor::I64(row_ids) = data.gather(INPUT_IDS, &[row], None)? else { break };
        let real = row_ids.iter().take(data.real_tokens(&[row]).unwrap_or(usize::MAX));
        found.extend(real.map(|&id| id as u32).filter(|id| ids.binary_search(id).is_ok()));
    }
    Ok(found.into_iter().collect())
}

/// The tokens among `ids` whose rows of `table` lie near zero, near the row of another `added`
/// token, or near the table's last row, which is spare in a table that is padded.
pub(super) fn untrained_rows(table: &Stored, ids: &[u32], added: &[u32]) -> Vec<u32> {
    let rows = |ids: &[u32]| -> Array2<f32> {
        let ids = Vec::from_iter(ids.iter().map(|&id| id as usize));
        select_rows(table, &ids).floats().into_dimensionality::<Ix2>().expect("it is a matrix")
    };
    let length = |row: ArrayView1<f32>| row.dot(&row).sqrt();
    let count = table.shape()[0] as u32;
    let sampled = Vec::from_iter((0..count).step_by((count as usize).div_ceil(SAMPLED_ROWS)));
    let mut lengths = Vec::from_iter(rows(&sampled).outer_iter().map(length));
    lengths.sort_by(f32::total_cmp);
    let limit = UNTRAINED_DISTANCE * lengths[lengths.len() / 2];

    let other_ids = [added, &[count - 1]].concat();
    let others = rows(&other_ids);
    let is_untrained = |id: u32, row: ArrayView1<f32>| {
        let mut others = other_ids.iter().zip(others.outer_iter());
        length(row) <= limit
            || others
                .any(|(&other_id, other)| other_id != id && length((&row - &other).view()) <= limit)
    };
    let own = rows(ids);
    let untrained = ids.iter().zip(own.outer_iter()).filter(|&(&id, row)| is_untrained(id, row));
    untrained.map(|(&id, _)| id).collect()
}
