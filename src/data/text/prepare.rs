//! Files to shards of tokens, once.
//!
//! A shard is named for the examples in it, so work that was cut short, or a file that has grown,
//! costs only a second reading. An index, named for the files' stamps, spares even that.

use std::io::{self, Write};
use std::mem;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::{HumanCount, ProgressBar};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::cache::{self, Cache};
use super::chat::parts_joined;
use super::codec::Codec;
use super::example::{Chat, Encoded, Example, Remarks};
use super::reader;
use super::shard::{Shard, Sourced};
use crate::data::error::DataError;
use crate::data::files::Place;

/// The text in a shard. It bounds the memory in use, the work that a kill loses, and the block
/// within which documents are packed, so a change here changes the rows of every large data set.
pub const SHARD_BYTES: usize = 32 << 20;

/// What an example takes in memory, beside its text.
const EXAMPLE_BYTES: usize = 64;

/// Fewer tokens than this take only seconds.
const REPORTED_TOKENS: u64 = 1 << 20;

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Index {
    /// The key and the stamp of each shard.
    shards: Vec<(u128, u128)>,
    remarks: Remarks,
}

pub struct Tokenised {
    pub shards: Vec<Shard>,
    pub remarks: Remarks,
}

pub fn shards(
    files: &[PathBuf],
    codec: &Codec,
    cache: &Cache,
    shard_bytes: usize,
) -> Result<Tokenised, DataError> {
    let stamp = |path: &PathBuf| {
        cache::stamp(path).map_err(|cause| DataError::Unreadable { path: path.clone(), cause })
    };
    let stamps = files.iter().map(stamp).collect::<Result<Vec<_>, _>>()?;
    // Text stays good when the chat template, or the date that it reads, changes.
    let keys =
        [codec.key, codec.chat_key()].map(|it| cache::key((files, &stamps, it, shard_bytes)));
    let indexed = |&key: &u128| {
        let Index { shards, remarks } = cache.get(key)?.summary;
        let shard = |(key, stamp)| cache.get_untouched(key, stamp).map(Shard::cached);
        Some(Tokenised { shards: shards.into_iter().map(shard).collect::<Option<_>>()?, remarks })
    };
    if let Some(tokenised) = keys.iter().find_map(indexed) {
        return Ok(tokenised);
    }

    let bar = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    let mut work = Work {
        files,
        codec,
        cache,
        bar,
        batch: Batch::default(),
        done: Vec::new(),
        remarks: Remarks::default(),
    };
    let mut has_chats = false;
    for (file, path) in (0..).zip(files) {
        let remarks =
            reader::examples(path, &codec.columns, &codec.tokenizer, &mut |line, example| {
                codec.admit(&example)?;
                has_chats |= matches!(example, Example::Chat(_));
                if work.batch.bytes >= shard_bytes {
                    work.finish_shard()?;
                    work.report();
                }
                work.batch.push((file, line, example));
                Ok(())
            })?;
        work.remarks.add(&remarks);
    }
    work.finish_shard()?;
    let shards = work.done.iter().map(|(key, shard)| (*key, shard.stamp())).collect();
    let index = Index { shards, remarks: work.remarks };
    cache.put(keys[usize::from(has_chats)], &index, [&[], &[]])?;
    let shards = work.done.into_iter().map(|(_, shard)| shard).collect();
    Ok(Tokenised { shards, remarks: index.remarks })
}

struct Work<'a> {
    files: &'a [PathBuf],
    codec: &'a Codec,
    cache: &'a Cache,
    bar: ProgressBar,
    batch: Batch,
    done: Vec<(u128, Shard)>,
    remarks: Remarks,
}

/// The examples of the next shard.
#[derive(Default)]
struct Batch {
    examples: Vec<Sourced>,
    hash: Xxh3,
    bytes: usize,
}

impl Batch {
    fn push(&mut self, (file, line, example): Sourced) {
        let content = serde_json::to_vec(&example).expect("an example is plain data");
        for part in [&file.to_le_bytes()[..], &line.to_le_bytes(), &content] {
            self.hash.update(part);
        }
        self.bytes += plain_bytes(&example).unwrap_or(content.len()) + EXAMPLE_BYTES;
        self.examples.push((file, line, example));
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

impl Work<'_> {
    fn finish_shard(&mut self) -> Result<(), DataError> {
        let Batch { examples, hash, .. } = mem::take(&mut self.batch);
        let has_chats = examples.iter().any(|(.., example)| matches!(example, Example::Chat(_)));
        let codec = if has_chats { self.codec.chat_key() } else { self.codec.key };
        let key = cache::key((codec, hash.digest128()));
        let shard = match self.cache.get(key) {
            Some(entry) => Shard::cached(entry),
            None => {
                self.bar.set_message(self.progress());
                let (encoded, remarks) = self.encode(&examples)?;
                Shard::write(self.cache, key, &examples, encoded, remarks)?
            }
        };
        self.remarks.add(&shard.census().remarks);
        self.done.push((key, shard));
        Ok(())
    }

    /// Fails with the error of the first row that has one, which need not be the quickest. No row
    /// is begun after an earlier one has failed, since a template may take long to fail on each.
    fn encode(&self, examples: &[Sourced]) -> Result<(Vec<Encoded>, Remarks), DataError> {
        // Enough chunks to keep every core busy, though the examples differ in length.
        const CHUNKS: usize = 1024;
        let first_failed = AtomicUsize::new(usize::MAX);
        let encode_chunk = |(index, chunk): (usize, &[Sourced])| {
            let mut remarks = Remarks::default();
            let encode = |(file, line, example): &Sourced| {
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

    /// Where there is no terminal, data that takes a while gets ever fewer plain lines.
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
