//! The tokens of some files, before the length of a row is chosen.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cache::TokenCache;
use super::codec::Codec;
use super::example::Remarks;
use super::prepare;
use super::shard::TokenShard;
use crate::data::error::DataError;
use crate::data::files::{Files, Format, Place};
use crate::data::hash::digest;
use crate::data::phrases::quoted;
use crate::data::read::canonical;
use crate::data::settings::{Settings, TooLong};
use crate::signature::Language;

/// The length of a row when the documents suggest none.
const USUAL_LENGTH: usize = 1024;

/// Text whose documents are longer than this is split, rather than given rows that fit them.
const LONGEST_TEXT: usize = 4096;

/// Default lengths are multiples of this, which suits the kernels' tiles.
const LENGTH_STEP: usize = 64;

/// The tokenised documents of some files, in shards.
#[derive(Clone)]
pub struct Corpus {
    pub(crate) files: Arc<Files>,
    pub(crate) shards: Arc<[TokenShard]>,
    /// For each shard, the index in `files` that its documents' file numbers count from. No shard
    /// spans two weighted parts.
    pub(crate) first_files: Arc<[usize]>,
    pub(crate) remarks: Arc<Remarks>,
    pub(crate) cache: TokenCache,
    /// Whether documents are packed. `None` if rows are windows of one stream, which ignore the
    /// bounds of documents.
    pub(crate) pack: Option<bool>,
    pub(crate) too_long: Option<TooLong>,
}

impl Corpus {
    /// Tokenises `files`, unless the cache has them. Only flat token files need no `codec`.
    pub fn open(
        files: &Files,
        settings: &Settings,
        codec: Option<&Codec>,
        language: Option<&Language>,
    ) -> Result<Self, DataError> {
        let cache = TokenCache::new(settings.cache.as_deref())?;
        let is_flat = Format::shared_by(files)? == Format::Tokens;
        let mut remarks = Remarks::default();
        let mut shards = Vec::new();
        let mut first_files = Vec::new();
        if is_flat {
            let token_type =
                settings.token_type.ok_or_else(|| DataError::NoTokenType(files[0].clone()))?;
            for (index, path) in files.iter().enumerate() {
                shards.push(TokenShard::flat(path, token_type, &cache)?);
                first_files.push(index);
            }
        } else {
            let codec = codec.ok_or_else(|| DataError::NoTokenizer(files[0].clone()))?;
            for part in files.parts() {
                let own = &files[part.files.clone()];
                let tokenised = prepare::shards(own, codec, &cache, prepare::SHARD_BYTES)?;
                remarks.add(&tokenised.remarks);
                shards.extend(tokenised.shards);
                first_files.resize(shards.len(), part.files.start);
            }
        }
        let pack = match language {
            _ if is_flat => None,
            Some(_) => settings.pack.or(Some(true)),
            None if shards.iter().any(|shard| shard.summary().has_prompts) => Some(false),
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

    /// Refuses a name in `data.columns` that none of the files has, since that must be a mistake.
    pub fn require_columns(corpora: &[Self], settings: &Settings) -> Result<(), DataError> {
        let is_found = |name| corpora.iter().any(|it| it.remarks.renamed_columns.contains(&name));
        let mut names = settings.columns.iter().flatten().map(|(_, name)| name);
        let missing = names.find(|name| !name.trim().is_empty() && !is_found(canonical(name)));
        missing.map_or(Ok(()), |name| {
            let what = format!("no row has a column called `{}`", quoted(name));
            Err(DataError::at("`data.columns`", what, "write troupe's name first, then the file's"))
        })
    }

    /// Whether the rows are consecutive windows of one stream of tokens.
    pub fn is_stream(&self) -> bool {
        self.pack.is_none()
    }

    pub fn has_prompts(&self) -> bool {
        self.shards.iter().any(|shard| shard.summary().has_prompts)
    }

    /// The length of row that suits the documents, if the model sets no limit.
    pub fn wanted_length(&self) -> usize {
        if self.is_stream() {
            return self
                .shards
                .iter()
                .map(TokenShard::tokens)
                .sum::<usize>()
                .clamp(2, USUAL_LENGTH);
        }
        let most = self.length_for(0.99);
        let all = self.length_for(1.0);
        let limit = if self.has_prompts() { usize::MAX } else { LONGEST_TEXT };
        // The longest 1% of the documents are worth somewhat longer rows, but an outlier is not.
        let fitting = [all, most].into_iter().find(|&length| length <= limit.min(2 * most));
        fitting.unwrap_or(USUAL_LENGTH).max(1).next_multiple_of(LENGTH_STEP)
    }

    /// A hash of the tokens, which is the same however and wherever the files were saved.
    pub(crate) fn fingerprint(&self) -> u128 {
        digest(self.shards.iter().map(|shard| shard.summary().digest))
    }

    /// Where a shard's token came from.
    pub(crate) fn place(&self, shard: usize, position: usize) -> Place<'_> {
        let documents = self.shards[shard].documents();
        let files = &self.files[self.first_files[shard]..];
        match documents[..documents.partition_point(|it| it.start <= position as u64)].last() {
            Some(document) => Place::in_file(&files[document.file as usize], document.line),
            None => Place::in_file(&files[0], position as u64),
        }
    }

    /// The least length that fits this share of the documents.
    pub(crate) fn length_for(&self, share: f64) -> usize {
        let mut counts = BTreeMap::<_, u64>::new();
        for &(length, count) in self.shards.iter().flat_map(|shard| &shard.summary().lengths) {
            *counts.entry(length as usize).or_default() += count;
        }
        let mut left = share * counts.values().sum::<u64>() as f64;
        let is_enough = |(_, count): &(usize, u64)| {
            left -= *count as f64;
            left <= 0.0
        };
        counts.into_iter().find(is_enough).map_or(0, |(length, _)| length)
    }
}
