//! A Hugging Face model's tokens: those that a job adds, those that it must stop at, and those that
//! it has never learned.

use std::collections::BTreeSet;
use std::path::Path;

use ndarray::{Array2, ArrayView1, Ix2};

use super::folder::ModelFolder;
use super::token_rows::select_rows;
use super::{Model, ModelError, Source, peft, unfit};
use crate::data::{self, Codec, Dataset};
use crate::signature::{INPUT_IDS, Language};
use crate::tensor::{Stored, Tensor};

/// The most tokens of the data that are searched for added ones, in rows from all over it.
const SEARCHED_TOKENS: usize = 1 << 24;

/// The most ordinary rows that show how long a trained row is.
const SAMPLED_ROWS: usize = 256;

/// Rows that no token selects get equal gradients or none, so they end near each other or near
/// zero. Trained rows lie about their own length apart; these are within this share of it.
const UNTRAINED_DISTANCE: f32 = 0.1;

/// What the tokenizer says of a model's tokens, as ids. Empty if there is no tokenizer.
#[derive(Default)]
pub(super) struct Vocabulary {
    /// The tokens that are never split.
    added: BTreeSet<u32>,
    /// Those that the job names, and any others that the model's files have no rows for.
    pub new: Vec<u32>,
    /// The tokens that end a text or a turn, but that the model's files do not stop at.
    unknown_stops: Vec<u32>,
}

impl Model {
    /// Has it served as it is trained: with the tokenizer and the template that `data` names, with
    /// `model.new_tokens`, and stopping where its texts end. An adapter to start `from`
    /// brings the new tokens that it was trained with.
    pub fn serve_with(
        &mut self,
        data: &data::Settings,
        from: Option<&Path>,
    ) -> Result<(), ModelError> {
        self.set_metadata(data.metadata());
        let language = self.signature().language;
        let settings = &mut self.settings;
        let (Source::Folder(model), Some(language)) = (&mut self.source, language) else {
            let advice = "add the tokens and their rows before exporting the model to ONNX";
            let refusal = unfit("`model.new_tokens` is for Hugging Face models", advice);
            return if settings.new_tokens.is_empty() { Ok(()) } else { Err(refusal) };
        };
        if let Some(name) = &data.tokenizer {
            model.set_tokenizer(&data::whole_tokenizer(name).map_err(Box::new)?)?;
        }
        if let Some(file) = &data.chat_template {
            model.set_template(file)?;
        }
        if settings.new_tokens.iter().any(String::is_empty) {
            return Err(unfit("`model.new_tokens` has an empty string", "remove it"));
        }
        let open = |new_tokens: &[String]| {
            Codec::open(data, Some(&Language { new_tokens: new_tokens.into(), ..language.clone() }))
        };
        if let Some(from) = from.filter(|_| !settings.kept.has_begun)
            && let Ok(codec) = open(&[])
        {
            let known = BTreeSet::from_iter(codec.added_tokens().into_values().map(|x| x.content));
            let mut tokens = peft::added_tokens(from)?;
            tokens.retain(|token| !known.contains(token));
            settings.new_tokens.retain(|token| !tokens.contains(token));
            settings.new_tokens.splice(..0, tokens);
        }
        let codec = match open(&settings.new_tokens) {
            Ok(codec) => codec,
            // Columns of token ids need no tokenizer, and text fails where it is read.
            Err(_) if settings.new_tokens.is_empty() => return Ok(()),
            Err(error) => return Err(Box::new(error).into()),
        };
        self.vocabulary = Vocabulary::give(model, &codec, &settings.new_tokens)?;
        self.shapes.extend(model.weight_shapes());
        self.shapes.retain(|name, _| self.ties.owner(name) == name);
        Ok(())
    }

    /// The weights that have a row for each token.
    pub(super) fn token_tables(&self) -> Vec<String> {
        let names = self.source.as_folder().into_iter().flat_map(|x| [x.embedding(), x.head()]);
        names.filter(|name| self.shapes.contains_key(name)).collect()
    }

    /// The added tokens in the `data` that the model has never learned to read or to write.
    pub(super) fn untrained_tokens(&self, data: &Dataset) -> Result<Vec<u32>, ModelError> {
        let Some(model) = self.source.as_folder() else { return Ok(Vec::new()) };
        let added = self.vocabulary.added.range(..model.vocabulary() as u32).copied();
        let added = Vec::from_iter(added);
        let used = occurring(&added, data).map_err(Box::new)?;
        let mut untrained = BTreeSet::from_iter(self.vocabulary.unknown_stops.iter().copied());
        for table in self.token_tables() {
            untrained.extend(untrained_rows(&self.weight(&table), &used, &added));
        }
        Ok(used.into_iter().filter(|id| untrained.contains(id)).collect())
    }
}

impl Vocabulary {
    /// Gives the model the codec's added tokens, if any are `new`, and its stop tokens.
    fn give(model: &mut ModelFolder, codec: &Codec, new: &[String]) -> Result<Self, ModelError> {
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

/// Those of the sorted `ids` that the data holds.
fn occurring(ids: &[u32], data: &Dataset) -> Result<Vec<u32>, data::DataError> {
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

/// Those of the `ids` whose rows of a `table` lie near zero, near the row of another `added` token,
/// or near its last row, which is spare in a table that is padded.
fn untrained_rows(table: &Stored, ids: &[u32], added: &[u32]) -> Vec<u32> {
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
