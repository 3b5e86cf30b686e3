//! Rows of tokens, and the columns that a language model reads them as.

use std::collections::BTreeMap;

use ndarray::Array2;

use super::corpus::Corpus;
use super::extremes::IdExtremes;
use super::packing::{Packing, PackingCounts, Piece};
use super::report::Report;
use crate::data::content::{AugmentationSeed, Column, Content, Occurrence};
use crate::data::error::DataError;
use crate::data::files::Place;
use crate::data::starts::Starts;
use crate::objective::IGNORED;
use crate::tensor::{DType, FileChanged, Tensor};

/// The id of padding, which every vocabulary has. Padding is known by its position, so it does not
/// matter which token this is.
const PADDING: u32 = 0;

/// One position of a row.
#[derive(Clone, Copy)]
struct TokenSlot {
    id: u32,
    /// The index within its document. The padding at a row's end counts as a document of its own.
    position: usize,
    is_target: bool,
    is_real: bool,
}

/// Where a real token of a row comes from.
#[derive(Clone, Copy)]
struct TokenSource {
    shard: usize,
    in_shard: usize,
    /// The token's index in its piece of a document, or in its window.
    position: usize,
}

/// A column's value at one position of a row.
type ColumnFormula = fn(TokenSlot) -> i64;

/// The columns of text. Packed rows have only the first three, since a mask cannot keep their
/// documents apart.
const COLUMNS: [(&str, ColumnFormula); 5] = [
    ("input_ids", |slot| slot.id.into()),
    // The loss shifts the labels, as it does in transformers.
    ("labels", |slot| if slot.is_target { slot.id.into() } else { IGNORED }),
    ("position_ids", |slot| slot.position as i64),
    ("attention_mask", |slot| slot.is_real.into()),
    ("token_type_ids", |_| 0),
];

/// A corpus as rows of `length` tokens.
pub struct Text {
    pub corpus: Corpus,
    pub length: usize,
    pub layout: RowLayout,
}

/// How a corpus's tokens make up rows.
pub enum RowLayout {
    /// One row of padding.
    Blank,
    /// Consecutive windows of the shards' tokens end to end, with the token at which each shard
    /// starts.
    Windows(Starts),
    /// Each shard's packed rows, with the row at which each shard starts.
    Documents { packings: Vec<Packing>, starts: Starts, pack: bool },
}

impl Content for Text {
    fn rows(&self) -> usize {
        match &self.layout {
            RowLayout::Blank => 1,
            RowLayout::Windows(starts) => starts.total() / self.length,
            RowLayout::Documents { starts, .. } => starts.total(),
        }
    }

    /// A window that two files share counts as the earlier one's.
    fn rows_before(&self, file: usize) -> usize {
        let shard = self.corpus.first_files.partition_point(|&first| first < file);
        match &self.layout {
            RowLayout::Blank => 0,
            RowLayout::Windows(starts) => starts.of(shard).div_ceil(self.length).min(self.rows()),
            RowLayout::Documents { starts, .. } => starts.of(shard),
        }
    }

    fn schema(&self) -> BTreeMap<String, Column> {
        let column = Column { dtype: DType::I64, row_shape: vec![self.length] };
        let columns = &COLUMNS[..if self.documents().is_some() { 3 } else { COLUMNS.len() }];
        columns.iter().map(|&(name, _)| (name.into(), column.clone())).collect()
    }

    fn gather(
        &self,
        column: &str,
        rows: &[usize],
        _: Option<AugmentationSeed>,
    ) -> Result<Tensor, DataError> {
        let known = COLUMNS.iter().find(|(name, _)| *name == column);
        let (_, formula) = known.unwrap_or_else(|| panic!("text has no column `{column}`"));
        let mut values = Vec::with_capacity(rows.len() * self.length);
        for &row in rows {
            values.extend(self.slots(row)?.map(formula));
        }
        let values = Array2::from_shape_vec((rows.len(), self.length), values);
        Ok(Tensor::I64(values.expect("every row is filled up").into_dyn()))
    }

    fn real_tokens(&self, row: usize) -> Option<usize> {
        Some(match &self.layout {
            RowLayout::Blank => 0,
            RowLayout::Windows(_) => self.length,
            RowLayout::Documents { packings, starts, .. } => {
                let (shard, row) = starts.locate(row);
                packings[shard].row(row).iter().map(|piece| piece.tokens().len()).sum()
            }
        })
    }

    /// Where the token at `offset` came from; for padding, the row's last token.
    fn place(&self, row: usize, offset: usize) -> Place<'_> {
        let sources = self.sources(row);
        let last = sources[..sources.len().min(offset + 1)].last();
        let source = last.expect("a row starts with a token");
        self.corpus.place(source.shard, source.in_shard)
    }

    fn fingerprint(&self) -> Option<u128> {
        Some(self.corpus.fingerprint())
    }

    fn summary(&self) -> Option<String> {
        Some([vec![self.report().to_string()], self.corpus.remarks.clauses()].concat().join("; "))
    }

    fn bounds(&self, column: &str, ignored: Option<i64>) -> Option<[Occurrence; 2]> {
        Some(self.extremes(column, ignored))
    }
}

impl Text {
    pub fn documents(&self) -> Option<usize> {
        let RowLayout::Documents { packings, pack: true, .. } = &self.layout else { return None };
        packings.iter().map(|packing| packing.counts().most_pieces as usize).max()
    }

    /// Bounds on a column's values, from the shards' summaries alone. A bound on the ids comes with
    /// the row that holds it, or with the last row if its token fills no window.
    fn extremes(&self, column: &str, ignored: Option<i64>) -> [Occurrence; 2] {
        let from = |extremes: Option<IdExtremes>, start: usize, per_row: usize| {
            let row = |at: u64| ((start + at as usize) / per_row).min(self.rows() - 1) as u64;
            Some(extremes?.map_at(row))
        };
        let ids = (0..self.corpus.shards.len()).filter_map(|shard| match &self.layout {
            RowLayout::Blank => None,
            RowLayout::Windows(starts) => {
                from(self.corpus.shards[shard].summary().extremes, starts.of(shard), self.length)
            }
            RowLayout::Documents { packings, starts, .. } => {
                from(packings[shard].counts().extremes, starts.of(shard), 1)
            }
        });
        let ids = ids.reduce(IdExtremes::merge).unwrap_or(IdExtremes::single(PADDING, 0));
        let ids = [ids.least, ids.greatest]
            .map(|first| Occurrence { value: first.id.into(), row: first.at as usize });
        let anywhere = |value| Occurrence { value, row: 0 };
        match column {
            "labels" if ignored != Some(IGNORED) => [anywhere(IGNORED), ids[1]],
            "input_ids" | "labels" => ids,
            "position_ids" => [0, self.length as i64 - 1].map(anywhere),
            "attention_mask" => [0, 1].map(anywhere),
            _ => [0, 0].map(anywhere),
        }
    }

    pub fn report(&self) -> Report {
        let censuses = || self.corpus.shards.iter().map(|shard| shard.summary());
        let rows = self.rows() as u64;
        let length = self.length as u64;
        let read = censuses().map(|summary| summary.examples).sum();
        let without_targets = censuses().map(|summary| summary.empty).sum();
        let report = Report { read, without_targets, rows, length, ..Report::default() };
        match &self.layout {
            RowLayout::Blank => report,
            RowLayout::Windows(starts) => Report {
                tokens: rows * length,
                targets: rows * (length - 1),
                leftover: starts.total() as u64 % length,
                ..report
            },
            RowLayout::Documents { packings, .. } => {
                let sum = |count: fn(&PackingCounts) -> u64| {
                    packings.iter().map(|it| count(it.counts())).sum()
                };
                Report {
                    dropped: sum(|counts| counts.dropped),
                    split: sum(|counts| counts.split),
                    truncated: sum(|counts| counts.truncated),
                    without_targets: without_targets + sum(|counts| counts.without_targets),
                    tokens: sum(|counts| counts.tokens),
                    targets: sum(|counts| counts.targets),
                    ..report
                }
            }
        }
    }

    fn slots(&self, row: usize) -> Result<impl Iterator<Item = TokenSlot>, FileChanged> {
        let sources = self.sources(row);
        if let RowLayout::Documents { packings, starts, .. } = &self.layout {
            packings[starts.locate(row).0].require_unchanged()?;
        }
        let mut tokens = Vec::with_capacity(sources.len());
        for run in sources.chunk_by(|a, b| a.shard == b.shard) {
            let shard = &self.corpus.shards[run[0].shard];
            tokens.extend(shard.read(run.iter().map(|source| source.in_shard))?);
        }
        let is_window = matches!(self.layout, RowLayout::Windows(_));
        let real = sources.into_iter().zip(tokens).map(move |(source, token)| {
            let position = source.position;
            // A document's first token is no target, or the end of one document would be trained to
            // predict the start of the next.
            let is_target = token.is_target && (position > 0 || is_window);
            TokenSlot { id: token.id, position, is_target, is_real: true }
        });
        let padding =
            |position| TokenSlot { id: PADDING, position, is_target: false, is_real: false };
        Ok(real.chain((0..).map(padding)).take(self.length))
    }

    /// Where each token of `row` comes from, padding aside.
    fn sources(&self, row: usize) -> Vec<TokenSource> {
        assert!(row < self.rows(), "there is no row {row}");
        match &self.layout {
            RowLayout::Blank => Vec::new(),
            RowLayout::Windows(starts) => {
                let source = |position| {
                    let (shard, in_shard) = starts.locate(row * self.length + position);
                    TokenSource { shard, in_shard, position }
                };
                (0..self.length).map(source).collect()
            }
            RowLayout::Documents { packings, starts, .. } => {
                let (shard, row) = starts.locate(row);
                let tokens = |piece: &Piece| piece.tokens().enumerate();
                let tokens = packings[shard].row(row).iter().flat_map(tokens);
                tokens
                    .take(self.length)
                    .map(|(position, in_shard)| TokenSource { shard, in_shard, position })
                    .collect()
            }
        }
    }
}
