//! Hashes of a job's files, by which a resumed run notices that its model or data has changed.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::error::{Result, cannot};
use crate::tensor::release_pages;

/// Files are hashed in blocks of this size. Checkpoints hold fingerprints, so it is part of their
/// format.
const BLOCK_BYTES: u64 = 4 << 20;

/// 32 hex digits that depend on the files' contents and order, and not on their names.
pub fn fingerprint(files: &[PathBuf]) -> Result<String> {
    // Blocks are read, and not mapped, so that a large file takes none of the process's memory.
    let of_block = |path: &Path, index: u64, block: &mut Vec<u8>| {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(index * BLOCK_BYTES))?;
        block.clear();
        file.take(BLOCK_BYTES).read_to_end(block)?;
        Ok(xxh3_128(block))
    };
    let of_file = |path: &PathBuf| {
        let blocks = path.metadata().map_err(cannot("read", path))?.len().div_ceil(BLOCK_BYTES);
        let hash = |block: &mut Vec<u8>, index| of_block(path, index, block);
        let hashes: io::Result<_> = (0..blocks).into_par_iter().map_init(Vec::new, hash).collect();
        Ok(combine(hashes.map_err(cannot("read", path))?))
    };
    let hashes: Vec<_> = files.par_iter().map(of_file).collect();
    Ok(format!("{:032x}", combine(hashes.into_iter().collect::<Result<_>>()?)))
}

/// The [`fingerprint`] of files with these contents.
pub fn fingerprint_of(contents: &[Bytes]) -> String {
    let of_block = |content: &Bytes, block: &[u8]| {
        let hash = xxh3_128(block);
        release_pages(&content.slice_ref(block));
        hash
    };
    let of_file = |content: &Bytes| {
        combine(content.par_chunks(BLOCK_BYTES as usize).map(|x| of_block(content, x)).collect())
    };
    format!("{:032x}", combine(contents.par_iter().map(of_file).collect()))
}

fn combine(hashes: Vec<u128>) -> u128 {
    let mut hasher = Xxh3::new();
    hashes.iter().for_each(|hash| hasher.update(&hash.to_le_bytes()));
    hasher.digest128()
}
