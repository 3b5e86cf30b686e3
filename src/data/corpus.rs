//! The tokens of some files, before the length of a row is chosen.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::cache::Cache;
use super::example::{Remarks, canonical, quoted};
use super::format::Format;
use super::packing::{Packing, Rules};
use super::shard::{Shard, digest};
use super::text::{Layout, Text};
use super::{
    Codec, DataError, Dataset, Files, Language, Place, Settings, Starts, TooLong, tokenise,
};

/// The length of rows that text is cut into, where its documents suggest none.
const USUAL_LENGTH: usize = 1024;

/// Text whose documents are longer than this is split, rather than given rows that fit them.
const LONGEST_TEXT: usize = 4096;

/// Default lengths are multiples of this, which suits the kernels' tiles.
const LENGTH_STEP: usize = 64;

/// The share of the conversations that may be dropped unless the job asks for that.
const MOST_DROPPED: f64 = 0.05;

#[derive(Clone)]
pub struct Corpus {
    pub(super) files: Arc<Files>,
    pub(super) shards: Arc<[Shard]>,
    /// For each shard, the file that its documents count theirs from. No shard has two weights.
    pub(super) first_files: Arc<[usize]>,
    pub(super) remarks: Arc<Remarks>,
    pub(super) cache: Cache,
    /// Whether documents are packed. `None` if rows are windows, which know of no documents.
    pub(super) pack: Option<bool>,
    pub(super) too_long: Option<TooLong>,
}

impl Corpus {
    /// Tokenises `files`, unless the cache has them. Only flat token files need no `codec`.
    pub fn open(
        files: &Files,
        settings: &Settings,
        codec: Option<&Codec>,
        language: Option<&Language>,
    ) -> Result<Self, DataError> {
        let cache = Cache::new(settings.cache.as_deref())?;
        let is_flat = Format::shared_by(files)? == Format::Tokens;
        let mut remarks = Remarks::default();
        let (mut shards, mut first_files) = (Vec::new(), Vec::new());
        if is_flat {
            let token_type =
                settings.token_type.ok_or_else(|| DataError::NoTokenType(files[0].clone()))?;
            for (index, path) in files.iter().enumerate() {
                shards.push(Shard::flat(path, token_type, &cache)?);
                first_files.push(index);
            }
        } else {
            let codec = codec.ok_or_else(|| DataError::NoTokenizer(files[0].clone()))?;
            for part in files.parts() {
                let own = &files[part.files.clone()];
                let tokenised = tokenise::shards(own, codec, &cache, tokenise::SHARD_BYTES)?;
                remarks.add(&tokenised.remarks);
                shards.extend(tokenised.shards);
                first_files.resize(shards.len(), part.files.start);
            }
        }
        let pack = match language {
            _ if is_flat => None,
            Some(_) => settings.pack.or(Some(true)),
            None if shards.iter().any(|shard| shard.census().has_prompts) => Some(false),
            None => settings.pack,
        };
        Ok(Self {
            files: Arc::new(files.clone()),
            shards: shards.into(),
            first_files: first_files.into(),
            remarks: Arc::new(remarks),
            cache,
            pack,
            too_long: settings.too_long,
        })
    }

    /// Refuses a name in `data.columns` that none of the files has, as that is a slip.
    pub fn require_columns(corpora: &[Self], settings: &Settings) -> Result<(), DataError> {
        let is_found = |name| corpora.iter().any(|it| it.remarks.renamed_columns.contains(&name));
        let mut names = settings.columns.iter().flatten().map(|(_, name)| name);
        let missing = names.find(|name| !name.trim().is_empty() && !is_found(canonical(name)));
        missing.map_or(Ok(()), |name| {
            let what = format!("no row has a column called `{}`", quoted(name));
            Err(DataError::at("`data.columns`", what, "write troupe's name first, then the file's"))
        })
    }

    /// Whether its rows are consecutive windows of one stream of tokens.
    pub fn is_stream(&self) -> bool {
        self.pack.is_none()
    }

    pub fn has_prompts(&self) -> bool {
        self.shards.iter().any(|shard| shard.census().has_prompts)
    }

    /// The length of row that suits it, for a model with no limit.
    pub fn wanted_length(&self) -> usize {
        if self.is_stream() {
            return self.shards.iter().map(Shard::tokens).sum::<usize>().clamp(2, USUAL_LENGTH);
        }
        let (most, all) = (self.length_for(0.99), self.length_for(1.0));
        let limit = if self.has_prompts() { usize::MAX } else { LONGEST_TEXT };
        // The last few are worth rows that are somewhat longer, but an outlier is not.
        let fitting = [all, most].into_iter().find(|&length| length <= limit.min(2 * most));
        fitting.unwrap_or(USUAL_LENGTH).max(1).next_multiple_of(LENGTH_STEP)
    }

    /// One row of `length` tokens that mean nothing, to try a model on.
    pub fn blank(&self, length: usize) -> Dataset {
        self.dataset(length, Layout::Blank)
    }

    pub fn rows(&self, length: usize) -> Result<Dataset, DataError> {
        self.cut(length, |packings| self.check_dropped(packings, length))
    }

    /// Its rows, if `check` passes what became of the documents.
    pub(super) fn cut(
        &self,
        length: usize,
        check: impl FnOnce(&[Packing]) -> Result<(), DataError>,
    ) -> Result<Dataset, DataError> {
        let Some(pack) = self.pack else {
            let starts = Starts::new(self.shards.iter().map(Shard::tokens));
            if starts.total() < length {
                return Err(DataError::ShortText {
                    files: self.name(),
                    tokens: starts.total(),
                    length,
                });
            }
            return Ok(self.dataset(length, Layout::Windows(starts)));
        };
        let rules = Rules { length, pack, too_long: self.too_long };
        let packings = self.shards.par_iter().map(|shard| Packing::new(shard, rules, &self.cache));
        let packings = packings.collect::<Result<Vec<_>, _>>()?;
        check(&packings)?;
        let starts = Starts::new(packings.iter().map(Packing::rows));
        let is_empty = starts.total() == 0;
        let dataset = self.dataset(length, Layout::Documents { packings, starts, pack });
        if is_empty {
            let census = dataset.report().map(|it| it.census()).into_iter();
            let census = Vec::from_iter(census.chain(self.remarks.clauses())).join("; ");
            return Err(DataError::NoTargets { files: self.name(), census });
        }
        Ok(dataset)
    }

    /// A hash of the tokens, which is the same however and wherever the files were saved.
    pub(super) fn fingerprint(&self) -> u128 {
        digest(self.shards.iter().map(|shard| shard.census().digest))
    }

    /// Where a shard's token came from.
    pub(super) fn place(&self, shard: usize, position: usize) -> Place<'_> {
        let documents = self.shards[shard].documents();
        let files = &self.files[self.first_files[shard]..];
        match documents[..documents.partition_point(|it| it.start <= position as u64)].last() {
            Some(document) => Place::in_file(&files[document.file as usize], document.line),
            None => Place::in_file(&files[0], position as u64),
        }
    }

    fn dataset(&self, length: usize, layout: Layout) -> Dataset {
        let text = Text { corpus: self.clone(), length, layout };
        Dataset::new(&self.files, text)
    }

    fn check_dropped(&self, packings: &[Packing], length: usize) -> Result<(), DataError> {
        let tallies = || packings.iter().map(Packing::tally);
        let first = tallies().enumerate().find_map(|(shard, it)| Some((shard, it.first_dropped?)));
        let Some((shard, index)) = first else { return Ok(()) };
        let dropped: u64 = tallies().map(|tally| tally.dropped).sum();
        let total: u64 = tallies().map(|tally| tally.with_prompts).sum();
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

    /// The least length that fits this share of the documents.
    fn length_for(&self, share: f64) -> usize {
        let mut counts = BTreeMap::<_, u64>::new();
        for &(length, count) in self.shards.iter().flat_map(|shard| &shard.census().lengths) {
            *counts.entry(length as usize).or_default() += count;
        }
        let mut left = share * counts.values().sum::<u64>() as f64;
        let is_enough = |(_, count): &(usize, u64)| {
            left -= *count as f64;
            left <= 0.0
        };
        counts.into_iter().find(is_enough).map_or(0, |(length, _)| length)
    }

    fn name(&self) -> String {
        match self.files.len() - 1 {
            0 => self.files[0].display().to_string(),
            others => format!("{} and {others} more", self.files[0].display()),
        }
    }
}
