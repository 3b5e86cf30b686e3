//! Holds out whole documents of a corpus, and finds those that are repeated or shared with another.

use std::iter;

use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::choice::{Split, choose};
use crate::data::dataset::Dataset;
use crate::data::error::DataError;
use crate::data::hash::mix;
use crate::data::phrases::counted;
use crate::data::settings::TooLong;
use crate::data::starts::Starts;
use crate::data::text::{Corpus, DocumentKeys, NO_TARGET, TokenShard};

/// One row of a file, all of a text file, or all of a flat file of tokens.
#[derive(Clone, Copy)]
struct WholeDocument {
    /// A hash of the document's tokens.
    key: u64,
    tokens: usize,
    shard: usize,
    has_prompt: bool,
}

/// Which of one corpus's documents another corpus has too.
pub struct SharedDocuments {
    /// How many of the documents the other corpus has too.
    pub count: usize,
    pub total: usize,
    /// For each document, whether the other corpus lacks it.
    pub others: Vec<bool>,
}

impl Corpus {
    /// Holds out a `share` of the documents, and cuts each side into rows of `length` tokens.
    /// `None` if the documents are too few, or too long, to make up that share.
    pub(crate) fn split(
        &self,
        share: f64,
        seed: u64,
        length: usize,
    ) -> Result<Option<Split>, DataError> {
        let keys = self.document_keys()?;
        let documents = || self.whole_documents(&keys);
        let drops_long = |document: &WholeDocument| match self.too_long {
            _ if self.is_stream() => false,
            Some(rule) => rule == TooLong::Drop,
            None => document.has_prompt,
        };
        let gives_rows = |document: &WholeDocument| {
            document.key != NO_TARGET && (document.tokens <= length || !drops_long(document))
        };
        let candidates = || documents().filter(gives_rows);
        let tokens: usize = candidates().map(|document| document.tokens).sum();
        let longest = length.max((2.0 * share * tokens as f64) as usize);
        let is_eligible = Vec::from_iter(candidates().map(|document| {
            !self.shards[document.shard].is_flat()
                && (document.has_prompt || document.tokens <= longest)
        }));
        let parts = self.files.parts();
        let mut sizes = vec![0; parts.len()];
        for document in candidates() {
            let file = self.first_files[document.shard];
            sizes[parts.partition_point(|part| part.files.end <= file)] += 1;
        }
        let candidate_keys = Vec::from_iter(candidates().map(|document| document.key));
        let held =
            choose(&Starts::new(sizes), Some(&candidate_keys), |x| is_eligible[x], share, seed);

        let held_keys = FxHashSet::from_iter(held.iter().map(|&index| candidate_keys[index]));
        let is_held = Vec::from_iter(documents().map(|x| held_keys.contains(&x.key)));
        let held_tokens: usize =
            documents().filter(|x| held_keys.contains(&x.key)).map(|x| x.tokens).sum();
        let fills_windows = held_tokens.min(tokens.saturating_sub(held_tokens)) >= length;
        let is_a_share = 2.0 * held.len() as f64 >= share * candidate_keys.len() as f64;
        let is_made_up = is_a_share || (!held.is_empty() && is_eligible.iter().all(|&x| x));
        if held.is_empty() || !is_made_up || (self.is_stream() && !fills_windows) {
            return Ok(None);
        }
        let is_trained = Vec::from_iter(is_held.iter().map(|is_held| !is_held));
        let note = format!("{} held out", counted(held.len() as u64, "document"));
        Ok(Some(Split {
            training: self.select(&is_trained, length)?.mixed_as(&self.files)?.noting(note),
            evaluation: self.select(&is_held, length)?.held_out(),
        }))
    }

    /// The corpus's rows, without the documents that repeat an earlier one. `None` if none does.
    pub(crate) fn without_repeats(&self, length: usize) -> Result<Option<Dataset>, DataError> {
        let keys = self.document_keys()?;
        let mut seen = FxHashSet::default();
        let is_first = |key| key == NO_TARGET || seen.insert(key);
        let is_kept = Vec::from_iter(self.whole_documents(&keys).map(|x| x.key).map(is_first));
        let repeats = is_kept.iter().filter(|&is_kept| !is_kept).count() as u64;
        let note = format!("{} left out", counted(repeats, "repeated document"));
        (repeats > 0)
            .then(|| Ok(self.select(&is_kept, length)?.mixed_as(&self.files)?.noting(note)))
            .transpose()
    }

    pub(crate) fn shared_with(&self, other: &Self) -> Result<SharedDocuments, DataError> {
        let own_keys = self.document_keys()?;
        let other_keys = other.document_keys()?;
        let mut theirs = FxHashSet::from_iter(other.whole_documents(&other_keys).map(|x| x.key));
        theirs.remove(&NO_TARGET);
        let others = self.whole_documents(&own_keys).map(|x| !theirs.contains(&x.key));
        let others = Vec::from_iter(others);
        let count = others.iter().filter(|&is_other| !is_other).count();
        Ok(SharedDocuments { count, total: others.len(), others })
    }

    /// Rows of `length` tokens, from the documents for which `is_kept` holds.
    pub(crate) fn select(&self, is_kept: &[bool], length: usize) -> Result<Dataset, DataError> {
        let mut decisions = is_kept.iter();
        let mut is_document_kept = true;
        let mut next = |is_continued: bool| {
            if !is_continued {
                is_document_kept = decisions.next().is_some_and(|&is_kept| is_kept);
            }
            is_document_kept
        };
        let mut shards = Vec::new();
        let mut first_files = Vec::new();
        for (shard, &first_file) in self.shards.iter().zip(self.first_files.iter()) {
            if shard.is_flat() {
                shards.extend(next(false).then(|| shard.clone()));
            } else {
                let kept = Vec::from_iter(shard.documents().iter().map(|x| next(x.is_continued())));
                shards.push(shard.subset(&kept, self.is_stream(), &self.cache)?);
            }
            first_files.resize(shards.len(), first_file);
        }
        // The whole corpus has already passed the check on how many documents are too long.
        let subset =
            Self { shards: shards.into(), first_files: first_files.into(), ..self.clone() };
        let rows = subset.cut(length, |_| Ok(()))?;
        Ok(Dataset { source: Some(self.fingerprint()), ..rows })
    }

    /// Gives `visit` the hash of each document that has something to train on.
    pub(super) fn visit_keys(&self, visit: impl FnMut(u64)) -> Result<(), DataError> {
        let keys = self.document_keys()?;
        let keys = self.whole_documents(&keys).map(|document| document.key);
        keys.filter(|&key| key != NO_TARGET).for_each(visit);
        Ok(())
    }

    fn document_keys(&self) -> Result<Vec<DocumentKeys>, DataError> {
        self.shards.par_iter().map(|shard| shard.document_keys(&self.cache)).collect()
    }

    /// The documents in the files' order, with the passages of a long text file joined again.
    fn whole_documents(&self, keys: &[DocumentKeys]) -> impl Iterator<Item = WholeDocument> {
        let passages = self.shards.iter().zip(keys).enumerate();
        let mut passages =
            passages.flat_map(|(index, (shard, keys))| passages_of(shard, index, keys)).peekable();
        iter::from_fn(move || {
            let mut whole = passages.next()?.document;
            while let Some(ShardPassage { document, .. }) =
                passages.next_if(|next| next.is_continued)
            {
                whole.key = mix(whole.key) ^ document.key;
                whole.tokens += document.tokens;
            }
            Some(whole)
        })
    }
}

/// A document as a shard holds it, which may be only one passage of a long text file.
struct ShardPassage {
    document: WholeDocument,
    is_continued: bool,
}

fn passages_of(
    shard: &TokenShard,
    index: usize,
    keys: &DocumentKeys,
) -> impl Iterator<Item = ShardPassage> {
    let file = WholeDocument {
        key: shard.summary().digest as u64,
        tokens: shard.tokens(),
        shard: index,
        has_prompt: false,
    };
    let documents =
        shard.documents().iter().zip(keys.as_slice()).map(move |(own, &key)| ShardPassage {
            document: WholeDocument {
                key,
                tokens: own.length as usize,
                has_prompt: own.has_prompt(),
                ..file
            },
            is_continued: own.is_continued(),
        });
    documents.chain(shard.is_flat().then_some(ShardPassage { document: file, is_continued: false }))
}
