//! Packs one shard's documents into rows of one length.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use serde::Serialize;

use super::cache::{self, CacheEntry, TokenCache};
use super::extremes::IdExtremes;
use super::shard::TokenShard;
use crate::data::error::DataError;
use crate::data::settings::TooLong;
use crate::tensor::FileChanged;

/// How documents become rows. The fields' names and values are part of the cache's key.
#[derive(Clone, Copy, Serialize)]
pub struct PackingRules {
    pub length: usize,
    /// Whether a row may hold more than one document.
    pub pack: bool,
    /// What happens to a document that is longer than a row. By default a text is split, and a
    /// document with a prompt is dropped.
    pub too_long: Option<TooLong>,
}

/// One shard's rows, in the cache. Its first array has where each row's pieces end, and its second
/// has the pieces.
pub struct Packing(CacheEntry<PackingCounts>);

/// A document, or as much of one as a row takes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    start: u64,
    length: u64,
}

impl Piece {
    /// The piece's positions in the shard.
    pub fn tokens(&self) -> Range<usize> {
        self.start as usize..self.start.saturating_add(self.length) as usize
    }
}

/// What became of the documents.
#[derive(Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct PackingCounts {
    pub with_prompts: u64,
    pub dropped: u64,
    pub split: u64,
    pub truncated: u64,
    pub without_targets: u64,
    pub tokens: u64,
    pub targets: u64,
    /// The most pieces in a row, where padding counts as one.
    pub most_pieces: u64,
    /// The least and the greatest id, each with the first row that holds it.
    pub extremes: Option<IdExtremes>,
    /// The index of the first document that was dropped.
    pub first_dropped: Option<u64>,
}

impl Packing {
    pub fn new(
        shard: &TokenShard,
        rules: PackingRules,
        cache: &TokenCache,
    ) -> Result<Self, DataError> {
        let key = cache::key((shard.summary().digest, shard.summary().examples, rules));
        if let Some(entry) = cache.get(key) {
            return Ok(Self(entry));
        }
        let mut counts = PackingCounts::default();
        let pieces = cut(shard, rules, &mut counts);
        let rows = match rules.pack {
            true => best_fit(&pieces, rules.length as u64),
            false => pieces.iter().map(|&piece| vec![piece]).collect(),
        };
        for (number, row) in (0..).zip(&rows) {
            let tokens: u64 = row.iter().map(|piece| piece.length).sum();
            let padding = u64::from(tokens < rules.length as u64);
            counts.tokens += tokens;
            counts.most_pieces = counts.most_pieces.max(row.len() as u64 + padding);
            let ids = row
                .iter()
                .flat_map(Piece::tokens)
                .map(|at| IdExtremes::single(shard.token(at).id, number));
            counts.extremes = counts.extremes.into_iter().chain(ids).reduce(IdExtremes::merge);
        }
        let ends = rows.iter().scan(0, |end, row| {
            *end += row.len() as u64;
            Some(*end)
        });
        let ends = Vec::from_iter(ends);
        let pieces = rows.concat();
        cache
            .put(key, &counts, [bytemuck::cast_slice(&ends), bytemuck::cast_slice(&pieces)])
            .map(Self)
    }

    pub fn counts(&self) -> &PackingCounts {
        &self.0.summary
    }

    pub fn rows(&self) -> usize {
        self.0.array::<u64>(0).len()
    }

    /// The pieces of `row`. They may be used only once [`Packing::require_unchanged`] has passed.
    pub fn row(&self, row: usize) -> &[Piece] {
        let ends = self.0.array::<u64>(0);
        let start = row.checked_sub(1).map_or(0, |before| ends[before]);
        self.0.array(1).get(start as usize..ends[row] as usize).unwrap_or_default()
    }

    pub fn require_unchanged(&self) -> Result<(), FileChanged> {
        self.0.require_unchanged()
    }
}

/// Cuts the documents into pieces that fit a row, and keeps those that have a target. A piece's
/// first token is no target, since nothing comes before it to predict it from.
fn cut(
    shard: &TokenShard,
    PackingRules { length, too_long, .. }: PackingRules,
    counts: &mut PackingCounts,
) -> Vec<Piece> {
    let targets = |piece: &Piece| {
        piece.tokens().skip(1).filter(|&at| shard.token(at).is_target).count() as u64
    };
    let length = length as u64;
    let mut pieces = Vec::new();
    for (index, document) in shard.documents().iter().enumerate() {
        let whole = Piece { start: document.start, length: document.length.into() };
        let count = u64::from(!document.is_continued());
        if targets(&whole) == 0 {
            counts.without_targets += count;
            continue;
        }
        counts.with_prompts += u64::from(document.has_prompt());
        let usual = if document.has_prompt() { TooLong::Drop } else { TooLong::Split };
        let kept = match too_long.unwrap_or(usual) {
            _ if whole.length <= length && !document.is_continued() => whole.length,
            TooLong::Split => {
                counts.split += count;
                whole.length
            }
            TooLong::Truncate => {
                counts.truncated += count;
                whole.length.min(length) * count
            }
            TooLong::Drop | TooLong::Error => {
                counts.dropped += count;
                counts.first_dropped.get_or_insert(index as u64);
                continue;
            }
        };
        let before = pieces.len();
        for offset in (0..kept).step_by(length as usize) {
            let piece = Piece { start: whole.start + offset, length: length.min(kept - offset) };
            let targets = targets(&piece);
            counts.targets += targets;
            pieces.extend((targets > 0).then_some(piece));
        }
        counts.without_targets += if pieces.len() == before { count } else { 0 };
    }
    pieces
}

/// Best fit decreasing: each piece, longest first, goes to the fullest row that has room for it.
/// Rows and their pieces are then put as near to the files' order as they can be.
fn best_fit(pieces: &[Piece], length: u64) -> Vec<Vec<Piece>> {
    let mut pieces = pieces.to_vec();
    pieces.sort_by_key(|piece| Reverse(piece.length));
    let mut rows = Vec::<Vec<_>>::new();
    let mut rooms = BTreeSet::new();
    for piece in pieces {
        let fullest = rooms.range((piece.length, 0)..).next().copied();
        let (room, row) = fullest.unwrap_or((length, rows.len()));
        rooms.remove(&(room, row));
        rooms.insert((room - piece.length, row));
        rows.resize_with(rows.len().max(row + 1), Vec::new);
        rows[row].push(piece);
    }
    rows.iter_mut().for_each(|row| row.sort_by_key(|piece| piece.start));
    rows.sort_by_key(|row| row[0].start);
    rows
}
