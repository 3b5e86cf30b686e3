//! Memory for batches, used again. A step's images can be hundreds of megabytes, and paging that much
//! in and out would take longer than a GPU needs for the step.

use crossbeam::channel::{Receiver, Sender, unbounded};

/// The allocator keeps smaller blocks by itself.
const WORTH_KEEPING_BYTES: usize = 1 << 20;

/// Holds no more buffers than have been in use at once.
pub struct Spare(Sender<Vec<u8>>, Receiver<Vec<u8>>);

impl Spare {
    pub fn new() -> Self {
        let (home, waiting) = unbounded();
        Self(home, waiting)
    }

    /// So many `bytes`, which may hold what was written to them before.
    pub fn buffer(&self, bytes: usize) -> Loan {
        let home = (bytes >= WORTH_KEEPING_BYTES).then(|| self.0.clone());
        let mut buffer = home.as_ref().and_then(|_| self.1.try_recv().ok()).unwrap_or_default();
        buffer.reserve_exact(bytes.saturating_sub(buffer.len()));
        buffer.resize(bytes, 0);
        Loan { bytes: buffer, home }
    }
}

pub struct Loan {
    bytes: Vec<u8>,
    home: Option<Sender<Vec<u8>>>,
}

impl AsMut<[u8]> for Loan {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // Once the data has gone, this is freed.
        if let Some(home) = &self.home {
            _ = home.send(std::mem::take(&mut self.bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_once_it_is_dropped() {
        let spare = Spare::new();
        let first = spare.buffer(2 * WORTH_KEEPING_BYTES);
        let address = first.as_ref().as_ptr();
        let second = spare.buffer(WORTH_KEEPING_BYTES);
        assert_ne!(second.as_ref().as_ptr(), address);
        drop(first);
        let third = spare.buffer(WORTH_KEEPING_BYTES);
        assert_eq!(third.as_ref().as_ptr(), address);
        assert_eq!(third.as_ref().len(), WORTH_KEEPING_BYTES);
    }
}
