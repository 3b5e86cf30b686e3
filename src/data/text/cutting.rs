//! Cuts a corpus into a dataset of rows, and gives that dataset the methods that only text has.

use std::any::Any;

use rayon::prelude::*;

use super::corpus::Corpus;
use super::packing::{Packing, PackingRules};
use super::report::Report;
use super::rows::{RowLayout, Text};
use super::shard::TokenShard;
use crate::data::dataset::Dataset;
use crate::data::error::DataError;
use crate::data::settings::TooLong;
use crate::data::starts::Starts;

/// The largest share of the conversations that may be dropped, unless the job asks for more.
const MOST_DROPPED: f64 = 0.05;

impl Corpus {
    /// A placeholder dataset to try a model on: one row of `length` padding tokens.
    pub fn blank(&self, length: usize) -> Dataset {
        self.dataset(length, RowLayout::Blank)
    }

    /// Cuts the corpus into rows of `length` tokens. Fails if that drops too many documents.
    pub fn rows(&self, length: usize) -> Result<Dataset, DataError> {
        self.cut(length, |packings| self.check_dropped(packings, length))
    }

    /// Cuts the corpus into rows of `length` tokens, if `check` accepts what became of the
    /// documents.
    pub(crate) fn cut(
        &self,
        length: usize,
        check: impl FnOnce(&[Packing]) -> Result<(), DataError>,
    ) -> Result<Dataset, DataError> {
        let Some(pack) = self.pack else {
            let starts = Starts::new(self.shards.iter().map(TokenShard::tokens));
            if starts.total() < length {
                return Err(DataError::ShortText {
                    files: self.name(),
                    tokens: starts.total(),
                    length,
                });
            }
            return Ok(self.dataset(length, RowLayout::Windows(starts)));
        };
        let rules = PackingRules { length, pack, too_long: self.too_long };
        let packings = self.shards.par_iter().map(|shard| Packing::new(shard, rules, &self.cache));
        let packings = packings.collect::<Result<Vec<_>, _>>()?;
        check(&packings)?;
        let starts = Starts::new(packings.iter().map(Packing::rows));
        let is_empty = starts.total() == 0;
        let dataset = self.dataset(length, RowLayout::Documents { packings, starts, pack });
        if is_empty {
            let counts = dataset.report().map(|report| report.row_counts()).into_iter();
            let summary = Vec::from_iter(counts.chain(self.remarks.clauses())).join("; ");
            return Err(DataError::NoTargets { files: self.name(), summary });
        }
        Ok(dataset)
    }

    fn dataset(&self, length: usize, layout: RowLayout) -> Dataset {
        let text = Text { corpus: self.clone(), length, layout };
        Dataset::new(&self.files, text)
    }

    fn check_dropped(&self, packings: &[Packing], length: usize) -> Result<(), DataError> {
        let all_counts = || packings.iter().map(Packing::counts);
        let first =
            all_counts().enumerate().find_map(|(shard, it)| Some((shard, it.first_dropped?)));
        let Some((shard, index)) = first else { return Ok(()) };
        let dropped: u64 = all_counts().map(|counts| counts.dropped).sum();
        let total: u64 = all_counts().map(|counts| counts.with_prompts).sum();
        let document = self.shards[shard].documents()[index as usize];
        let place = self.place(shard, document.start as usize).to_string();
        let [most, all] = [1.0 - MOST_DROPPED, 1.0].map(|share| self.length_for(share));
        match self.too_long {
            Some(TooLong::Error) => Err(DataError::TooLong { place, dropped, length, all }),
            None if dropped as f64 > MOST_DROPPED * total as f64 => {
                Err(DataError::ManyTooLong { place, dropped, total, length, most, all })
            }
            _ => Ok(()),
        }
    }

    /// The corpus's files, as an error names them.
    fn name(&self) -> String {
        match self.files.len() - 1 {
            0 => self.files[0].display().to_string(),
            others => format!("{} and {others} more", self.files[0].display()),
        }
    }
}

impl Dataset {
    /// Whether the data is text for a language model, which labelled text is not.
    pub fn is_text(&self) -> bool {
        self.text().is_some()
    }

    /// If rows are packed, the most documents in any of them, where padding counts as one.
    pub fn documents(&self) -> Option<usize> {
        self.text()?.documents()
    }

    /// For text, what became of the files' rows.
    pub fn report(&self) -> Option<Report> {
        self.text().map(Text::report)
    }

    pub(crate) fn text(&self) -> Option<&Text> {
        let content: &dyn Any = &*self.content;
        content.downcast_ref()
    }
}
