//! A shard: tokens on disk, which are either some documents in the cache or a whole flat file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use rayon::prelude::*;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::cache::{self, CacheEntry, TokenCache};
use super::example::{Encoded, Example, Remarks};
use super::extremes::IdExtremes;
use crate::data::error::DataError;
use crate::data::hash::digest;
use crate::data::settings::TokenType;
use crate::tensor::{Extent, FileChanged, map_file, require_unchanged};

/// The bit that is set in a cached token that is not trained on.
const NOT_A_TARGET: u32 = 1 << 31;

/// The key of a document that has nothing to train on.
pub const NO_TARGET: u64 = 0;

/// How much of a flat file is hashed at once. A file within one block is not worth caching.
const BLOCK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct TokenShard {
    /// The summary, and the documents as its first array.
    entry: CacheEntry<ShardSummary>,
    tokens: Extent,
    /// The same tokens, if they lie in the cache.
    cached_tokens: Option<Bytes>,
    token_type: TokenType,
}

/// A hash of the ids of each of a shard's documents, or else [`NO_TARGET`].
pub struct DocumentKeys(CacheEntry<u64>);

impl DocumentKeys {
    pub fn as_slice(&self) -> &[u64] {
        self.0.array(0)
    }
}

/// All that must be known of a shard before training, so that its tokens need not be read.
#[derive(Clone, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct ShardSummary {
    /// A hash of the tokens, of which are targets, and of the documents' lengths.
    pub digest: u128,
    /// The least and the greatest id, each with the first position that holds it.
    pub extremes: Option<IdExtremes>,
    /// How many of the files' rows the shard holds.
    pub examples: u64,
    /// How many of those rows have no tokens.
    pub empty: u64,
    /// Pairs of a length and the number of documents that have it, among those with a target.
    pub lengths: Vec<(u32, u64)>,
    pub has_prompts: bool,
    /// What the chat template left out of the shard's examples.
    pub remarks: Remarks,
}

/// Where a document lies in its shard and in the files, as the cache stores it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Document {
    pub start: u64,
    pub line: u64,
    pub length: u32,
    pub file: u32,
    has_prompt: u32,
    is_continued: u32,
}

impl Document {
    /// The positions of the document's tokens in the shard.
    fn positions(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.length as usize
    }

    /// Whether only the document's answers are trained on. They make no sense without their
    /// prompts.
    pub fn has_prompt(&self) -> bool {
        self.has_prompt != 0
    }

    /// Whether the document is a later passage of a long text file.
    pub fn is_continued(&self) -> bool {
        self.is_continued != 0
    }
}

/// An example, with the index of its file and the line that it starts on.
pub struct SourcedExample {
    pub file: u32,
    pub line: u64,
    pub example: Example,
}

/// One token of a shard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShardToken {
    pub id: u32,
    /// Whether the token is trained on.
    pub is_target: bool,
}

impl TokenShard {
    pub fn cached(entry: CacheEntry<ShardSummary>) -> Self {
        let tokens = entry.bytes(1).clone();
        Self {
            entry,
            tokens: Extent::new(tokens.clone()),
            cached_tokens: Some(tokens),
            token_type: TokenType::U32,
        }
    }

    /// Stores the `encoded` tokens of `examples` in the cache under `key`.
    pub fn write(
        cache: &TokenCache,
        key: u128,
        examples: &[SourcedExample],
        encoded: Vec<Encoded>,
        remarks: Remarks,
    ) -> Result<Self, DataError> {
        let mut summary = ShardSummary { remarks, ..ShardSummary::default() };
        let mut lengths = BTreeMap::new();
        let mut documents = Vec::new();
        let mut tokens = Vec::new();
        for (sourced, Encoded { ids, targets }) in examples.iter().zip(encoded) {
            let &SourcedExample { file, line, ref example } = sourced;
            let is_continued = matches!(example, Example::Passage(passage) if !passage.is_first);
            summary.examples += u64::from(!is_continued);
            if ids.is_empty() {
                summary.empty += u64::from(!is_continued);
                continue;
            }
            let start = tokens.len();
            let length = ids.len() as u32;
            let is_target = |at: usize| targets.as_ref().is_none_or(|targets| targets[at]);
            let role = |at| if is_target(at) { 0 } else { NOT_A_TARGET };
            tokens.extend(ids.iter().enumerate().map(|(at, id)| (id | role(at)).to_le()));
            if (1..ids.len()).any(is_target) {
                *lengths.entry(length).or_default() += 1;
            }
            summary.has_prompts |= targets.is_some();
            let [has_prompt, is_continued] = [targets.is_some(), is_continued].map(u32::from);
            documents.push(Document {
                start: start as u64,
                line,
                length,
                file,
                has_prompt,
                is_continued,
            });
        }
        let arrays = [bytemuck::cast_slice(&documents), bytemuck::cast_slice(&tokens)];
        let shapes: Vec<_> =
            documents.iter().map(|it| [it.length, it.has_prompt, it.is_continued]).collect();
        summary.digest = digest([bytemuck::cast_slice(&shapes), arrays[1]].map(xxh3_128));
        summary.extremes = IdExtremes::of(&tokens, |&token| u32::from_le(token) & !NOT_A_TARGET);
        summary.lengths = lengths.into_iter().collect();
        // Another process may have been quicker, and would notice its file being replaced.
        cache.get(key).map_or_else(|| cache.put(key, &summary, arrays), Ok).map(Self::cached)
    }

    /// Maps a flat file of ids where it lies. The file is read once, for its summary.
    pub fn flat(path: &Path, token_type: TokenType, cache: &TokenCache) -> Result<Self, DataError> {
        let unreadable = DataError::unreadable(path);
        let key = cache::key((path, cache::stamp(path).map_err(unreadable)?, token_type));
        let tokens = map_file(path).map_err(unreadable)?;
        let width = token_type.bytes();
        if !tokens.len().is_multiple_of(width) {
            return Err(DataError::PartialToken { path: path.into(), bytes: tokens.len(), width });
        }
        let summarise = || {
            let blocks = tokens.par_chunks(BLOCK_BYTES).enumerate().map(|(index, block)| {
                let found = match token_type {
                    TokenType::U16 => {
                        IdExtremes::of(block.as_chunks().0, |&x| u16::from_le_bytes(x).into())
                    }
                    TokenType::U32 => {
                        IdExtremes::of(block.as_chunks().0, |&x| u32::from_le_bytes(x))
                    }
                };
                let start = (index * BLOCK_BYTES / width) as u64;
                (xxh3_128(block), found.map(|found| found.map_at(|at| start + at)))
            });
            let (hashes, found): (Vec<_>, Vec<_>) = blocks.unzip();
            let extremes = found.into_iter().flatten().reduce(IdExtremes::merge);
            require_unchanged([&tokens])?;
            Ok::<_, DataError>(ShardSummary {
                digest: digest(hashes),
                extremes,
                ..ShardSummary::default()
            })
        };
        let entry = match tokens.len() <= BLOCK_BYTES {
            true => CacheEntry::unsaved(summarise()?),
            false => {
                cache.get(key).map_or_else(|| cache.put(key, &summarise()?, [&[], &[]]), Ok)?
            }
        };
        Ok(Self { entry, tokens: Extent::new(tokens), cached_tokens: None, token_type })
    }

    /// A shard of the documents for which `is_kept` holds. Their tokens are copied only if they are
    /// to make one `stream`.
    pub fn subset(
        &self,
        is_kept: &[bool],
        stream: bool,
        cache: &TokenCache,
    ) -> Result<Self, DataError> {
        if is_kept.iter().all(|&is_kept| is_kept) {
            return Ok(self.clone());
        }
        let digest = digest([self.summary().digest, xxh3_128(bytemuck::cast_slice(is_kept))]);
        let key = cache::key((digest, self.stamp(), stream));
        let write = || {
            let kept = self.documents().iter().zip(is_kept).filter(|(_, is_kept)| **is_kept);
            let mut documents = Vec::from_iter(kept.map(|(document, _)| *document));
            let mut tokens = Vec::<u32>::new();
            for document in documents.iter_mut().filter(|_| stream) {
                let own = &self.entry.array::<u32>(1)[document.positions()];
                document.start = tokens.len() as u64;
                tokens.extend(own);
            }
            let extremes = IdExtremes::of(&tokens, |&token| u32::from_le(token) & !NOT_A_TARGET);
            let summary = ShardSummary { digest, extremes, ..self.summary().clone() };
            self.entry.require_unchanged()?;
            let arrays = [bytemuck::cast_slice(&documents), bytemuck::cast_slice(&tokens)];
            cache.put(key, &summary, arrays)
        };
        let entry = cache.get(key).map_or_else(write, Ok)?;
        Ok(if stream { Self::cached(entry) } else { Self { entry, ..self.clone() } })
    }

    pub fn document_keys(&self, cache: &TokenCache) -> Result<DocumentKeys, DataError> {
        if self.is_flat() {
            return Ok(DocumentKeys(CacheEntry::unsaved(0)));
        }
        let document_key = |document: &Document| {
            let ids = Vec::from_iter(document.positions().map(|at| self.token(at).id.to_le()));
            let has_target = document.positions().skip(1).any(|at| self.token(at).is_target);
            if has_target { xxh3_64(bytemuck::cast_slice(&ids)) } else { NO_TARGET }
        };
        let key = cache::key((self.summary().digest, "document keys"));
        let write = || {
            let keys: Vec<_> = self.documents().par_iter().map(document_key).collect();
            self.entry.require_unchanged()?;
            cache.put(key, &(keys.len() as u64), [bytemuck::cast_slice(&keys), &[]])
        };
        cache.get(key).map_or_else(write, Ok).map(DocumentKeys)
    }

    /// Whether the shard is a flat file of ids, and not a part of the cache.
    pub fn is_flat(&self) -> bool {
        self.cached_tokens.is_none()
    }

    pub fn summary(&self) -> &ShardSummary {
        &self.entry.summary
    }

    pub fn stamp(&self) -> u128 {
        self.entry.stamp
    }

    /// The documents, in the order of their tokens. A flat file has none.
    pub fn documents(&self) -> &[Document] {
        self.entry.array(0)
    }

    pub fn tokens(&self) -> usize {
        self.tokens.size_bytes() / self.token_type.bytes()
    }

    /// The token at a position of a cached shard.
    pub fn token(&self, position: usize) -> ShardToken {
        self.token_in(self.cached_tokens.as_deref().expect("the shard is cached"), position)
    }

    /// The tokens at some `positions` of any shard, unless its file has changed.
    pub fn read(
        &self,
        positions: impl Iterator<Item = usize>,
    ) -> Result<Vec<ShardToken>, FileChanged> {
        self.tokens.read(|bytes| positions.map(|at| self.token_in(bytes, at)).collect())
    }

    /// The token at `position` in `bytes`. A position that was read from a changed file may be out
    /// of range, and then gives the id 0.
    fn token_in(&self, bytes: &[u8], position: usize) -> ShardToken {
        let token = match self.token_type {
            TokenType::U16 => {
                bytes.as_chunks().0.get(position).map(|&x| u16::from_le_bytes(x).into())
            }
            TokenType::U32 => bytes.as_chunks().0.get(position).map(|&x| u32::from_le_bytes(x)),
        };
        let token = token.unwrap_or(0);
        if self.summary().has_prompts {
            ShardToken { id: token & !NOT_A_TARGET, is_target: token & NOT_A_TARGET == 0 }
        } else {
            ShardToken { id: token, is_target: true }
        }
    }
}
