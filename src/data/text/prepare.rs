//! Tokenises files into shards, unless the cache has them.
//!
//! A shard's key is a hash of its examples. So after an interruption, or once a file has grown, the
//! files are read again but only new shards are tokenised. An index, keyed by the files' stamps,
//! spares even the reading while no file has changed.

use std::io::{self, Write};
use std::mem;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::{HumanCount, ProgressBar};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::cache::{self, TokenCache};
use super::chat::parts_joined;
use super::codec::Codec;
use super::example::{Chat, Encoded, Example, Remarks};
use super::reader;
use super::shard::{SourcedExample, TokenShard};
use crate::data::error::DataError;
use crate::data::files::Place;

/// How much text a shard holds. That bounds the memory in use, the work that a kill loses, and the
/// block within which documents are packed, so a change here changes the rows of every large data
/// set.
pub const SHARD_BYTES: usize = 32 << 20;

/// The memory that an example takes, apart from its text.
const EXAMPLE_BYTES: usize = 64;

/// Progress is not printed for fewer tokens than this, which take only seconds.
const REPORTED_TOKENS: u64 = 1 << 20;

/// The cache's record of which shards some files gave.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct ShardIndex {
    /// The key and the stamp of each shard.
    shards: Vec<(u128, u128)>,
    remarks: Remarks,
}

pub struct Tokenised {
    pub shards: Vec<TokenShard>,
    pub remarks: Remarks,
}

/// The tokens of `files`, in shards of about `shard_bytes` of text.
pub fn shards(
    files: &[PathBuf],
    codec: &Codec,
    cache: &TokenCache,
    shard_bytes: usize,
) -> Result<Tokenised, DataError> {
    let stamp = |path: &PathBuf| cache::stamp(path).map_err(DataError::unreadable(path));
    let stamps = files.iter().map(stamp).collect::<Result<Vec<_>, _>>()?;
    // Plain text has a key of its own, so that its tokens stay valid when the chat template, or the
    // date that it reads, changes.
    let keys =
        [codec.key, codec.chat_key()].map(|it| cache::key((files, &stamps, it, shard_bytes)));
    let indexed = |&key: &u128| {
        let ShardIndex { shards, remarks } = cache.get(key)?.summary;
        let shard = |(key, stamp)| cache.get_untouched(key, stamp).map(TokenShard::cached);
        Some(Tokenised { shards: shards.into_iter().map(shard).collect::<Option<_>>()?, remarks })
    };
    if let Some(tokenised) = keys.iter().find_map(indexed) {
        return Ok(tokenised);
    }

    let bar = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    let mut writer = ShardWriter {
        files,
        codec,
        cache,
        bar,
        pending: PendingShard::default(),
        done: Vec::new(),
        remarks: Remarks::default(),
    };
    let mut has_chats = false;
    for (file, path) in (0..).zip(files) {
        let remarks =
            reader::examples(path, &codec.columns, &codec.tokenizer, &mut |line, example| {
                codec.admit(&example)?;
                has_chats |= matches!(example, Example::Chat(_));
                if writer.pending.bytes >= shard_bytes {
                    writer.finish_shard()?;
                    writer.report();
                }
                writer.pending.push(SourcedExample { file, line, example });
                Ok(())
            })?;
        writer.remarks.add(&remarks);
    }
    writer.finish_shard()?;
    let shards = writer.done.iter().map(|(key, shard)| (*key, shard.stamp())).collect();
    let index = ShardIndex { shards, remarks: writer.remarks };
    cache.put(keys[usize::from(has_chats)], &index, [&[], &[]])?;
    let shards = writer.done.into_iter().map(|(_, shard)| shard).collect();
    Ok(Tokenised { shards, remarks: index.remarks })
}

/// Collects examples, and turns them into shards.
struct ShardWriter<'a> {
    files: &'a [PathBuf],
    codec: &'a Codec,
    cache: &'a TokenCache,
    bar: ProgressBar,
    pending: PendingShard,
    done: Vec<(u128, TokenShard)>,
    remarks: Remarks,
}

/// The examples of the next shard.
#[derive(Default)]
struct PendingShard {
    examples: Vec<SourcedExample>,
    hash: Xxh3,
    bytes: usize,
}

impl PendingShard {
    fn push(&mut self, sourced: SourcedExample) {
        let SourcedExample { file, line, example } = &sourced;
        let content = serde_json::to_vec(example).expect("an example is plain data");
        for part in [&file.to_le_bytes()[..], &line.to_le_bytes(), &content] {
            self.hash.update(part);
        }
        self.bytes += plain_bytes(example).unwrap_or(content.len()) + EXAMPLE_BYTES;
        self.examples.push(sourced);
    }
}

/// The size of a conversation without its variables and with its parts joined, if it has either.
/// Shards then end at the same rows however the same words were written.
fn plain_bytes(example: &Example) -> Option<usize> {
    let Example::Chat(chat) = example else { return None };
    let mut plain = Chat { variables: Vec::new(), ..chat.clone() };
    parts_joined(&mut plain);
    let size = |chat| serde_json::to_vec(&Example::Chat(chat)).expect("it is plain data").len();
    (plain != *chat).then(|| size(plain))
}

impl ShardWriter<'_> {
    fn finish_shard(&mut self) -> Result<(), DataError> {
        let PendingShard { examples, hash, .. } = mem::take(&mut self.pending);
        let has_chats = examples.iter().any(|x| matches!(x.example, Example::Chat(_)));
        let codec = if has_chats { self.codec.chat_key() } else { self.codec.key };
        let key = cache::key((codec, hash.digest128()));
        let shard = match self.cache.get(key) {
            Some(entry) => TokenShard::cached(entry),
            None => {
                self.bar.set_message(self.progress());
                let (encoded, remarks) = self.encode(&examples)?;
                TokenShard::write(self.cache, key, &examples, encoded, remarks)?
            }
        };
        self.remarks.add(&shard.summary().remarks);
        self.done.push((key, shard));
        Ok(())
    }

    /// Tokenises `examples` on every core. Fails with the error of the first row that has one,
    /// which need not be the quickest. No row is begun after an earlier one has failed, since a
    /// template may take long to fail on each.
    fn encode(&self, examples: &[SourcedExample]) -> Result<(Vec<Encoded>, Remarks), DataError> {
        // Enough chunks to keep every core busy, though the examples differ in length.
        const CHUNKS: usize = 1024;
        let first_failed = AtomicUsize::new(usize::MAX);
        let encode_chunk = |(index, chunk): (usize, &[SourcedExample])| {
            let mut remarks = Remarks::default();
            let encode = |SourcedExample { file, line, example }: &SourcedExample| {
                self.codec.encode(example, &mut remarks).map_err(|flaw| {
                    first_failed.fetch_min(index, Ordering::Relaxed);
                    flaw.at(Place::in_file(&self.files[*file as usize], *line))
                })
            };
            let wanted = chunk.iter().take_while(|_| index < first_failed.load(Ordering::Relaxed));
            let encoded = wanted.map(encode).collect::<Result<Vec<_>, _>>();
            encoded.map(|encoded| (encoded, remarks))
        };
        let chunks: Vec<_> = examples
            .par_chunks(examples.len() / CHUNKS + 1)
            .enumerate()
            .map(encode_chunk)
            .collect();
        let mut all_encoded = Vec::with_capacity(examples.len());
        let mut all_remarks = Remarks::default();
        for chunk in chunks {
            let (encoded, remarks) = chunk?;
            all_encoded.extend(encoded);
            all_remarks.add(&remarks);
        }
        Ok((all_encoded, all_remarks))
    }

    /// Prints progress as plain lines where there is no terminal, at growing intervals.
    fn report(&self) {
        let shards = self.done.len();
        let is_due = shards.is_power_of_two() || shards.is_multiple_of(64);
        if self.bar.is_hidden() && is_due && self.tokens() >= REPORTED_TOKENS {
            _ = writeln!(io::stderr(), "{}", self.progress());
        }
    }

    fn tokens(&self) -> u64 {
        self.done.iter().map(|(_, shard)| shard.tokens() as u64).sum()
    }

    fn progress(&self) -> String {
        format!(
            "tokenising into {}: {} tokens so far",
            self.cache.folder().display(),
            HumanCount(self.tokens())
        )
    }
}
