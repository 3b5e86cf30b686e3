//! Files that are decompressed as they are read, within a limit on how far they expand.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::rc::Rc;

use flate2::read::MultiGzDecoder;

use crate::data::files::Compression;

/// The most that a file may expand by. Text shrinks about fivefold, and repetitive logs fiftyfold.
/// A small file that expands much further would fill the memory or the disk. What is kept in memory
/// has a tighter limit, [`Allowance`](super::Allowance).
const MOST_EXPANSION: u64 = 500;

/// The size that any file may expand to, however small it is.
const FREE_BYTES: u64 = 24 << 20;

pub fn decompressed(file: File, compression: Compression) -> io::Result<Box<dyn Read>> {
    let stored_bytes = Rc::new(Cell::new(0));
    let stored = Counted { file, bytes: stored_bytes.clone() };
    let decoder: Box<dyn Read> = match compression {
        Compression::Gzip => Box::new(MultiGzDecoder::new(stored)),
        Compression::Zstandard => Box::new(zstd::Decoder::new(stored)?),
    };
    Ok(Box::new(Limited { decoder, stored_bytes, expanded_bytes: 0 }))
}

pub fn check_expansion(stored_bytes: u64, expanded_bytes: u64) -> io::Result<()> {
    if expanded_bytes <= FREE_BYTES.max(stored_bytes.saturating_mul(MOST_EXPANSION)) {
        return Ok(());
    }
    let what = format!(
        "the file expands to over {MOST_EXPANSION} times its size, which is past the limit"
    );
    Err(io::Error::new(io::ErrorKind::FileTooLarge, what))
}

/// A compressed file that counts the bytes read from it.
struct Counted {
    file: File,
    bytes: Rc<Cell<u64>>,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Reads are short, since every byte that a decoder reads ahead raises its limit.
        const STEP_BYTES: u64 = 1 << 14;
        let count = (&self.file).take(STEP_BYTES).read(buffer)?;
        self.bytes.update(|bytes| bytes + count as u64);
        Ok(count)
    }
}

/// A decoder that fails once it has given too many bytes for those that it has read.
struct Limited {
    decoder: Box<dyn Read>,
    stored_bytes: Rc<Cell<u64>>,
    expanded_bytes: u64,
}

impl Read for Limited {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.expanded_bytes += count as u64;
        check_expansion(self.stored_bytes.get(), self.expanded_bytes).map(|()| count)
    }
}
