//! Work that brings a pass its weights: decoding, and transfers.

use super::copy::copy;
use super::grid::piece;
use super::memory::{ByteSpan, bytes_for};
use super::runnable::Runnable;
use super::workers::{Worker, WorkspaceSize};
use crate::compile::{Decode, Direction, Phase, Transfer, Write};
use crate::tensor::{DType, Quantization};

const BLOCK: usize = Quantization::BLOCK;
const JOB_BLOCKS: usize = 128;
const JOB_BYTES: usize = 1 << 18;

impl Runnable for Decode {
    fn workspace(&self) -> WorkspaceSize {
        WorkspaceSize { scratch_bytes: bytes_for([JOB_BLOCKS, BLOCK]), ..WorkspaceSize::default() }
    }

    fn cycles(&self) -> usize {
        self.elements
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        let count = self.elements / BLOCK;
        let block_bytes = BLOCK * self.quantization.bits() / 8;
        let scales = arguments[1].grid(DType::F32, 0, [count, 1], [1, 0]);
        let out = arguments[2].grid(self.dtype, 0, [count, BLOCK], [BLOCK as isize, 1]);
        worker.run_jobs(count.div_ceil(JOB_BLOCKS), |job, memory| {
            let blocks = piece(count, JOB_BLOCKS, job);
            let decoded = memory.scratch.span().take([blocks.len(), BLOCK]);
            let mut codes = [0; BLOCK];
            let codes = &mut codes[..block_bytes];
            for (row, block) in blocks.clone().enumerate() {
                arguments[0].part(block * block_bytes, block_bytes).read_into(codes);
                let mut values = [0.0; BLOCK];
                self.quantization.decode_block(codes, scales.get(block, 0), &mut values);
                values.iter().enumerate().for_each(|(column, &x)| decoded.set(row, column, x));
            }
            copy(decoded, out.rows(blocks), Write::Overwrite);
        });
    }
}

/// A CPU copies at one moment, and takes the one that is hardest on a memory plan: it overwrites a
/// window as early as a GPU might, and reads one as late.
impl Runnable for Transfer {
    fn workspace(&self) -> WorkspaceSize {
        WorkspaceSize::default()
    }

    fn cycles(&self) -> usize {
        self.bytes / 16
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        if (self.direction == Direction::Fetch) != (self.phase == Phase::Start) {
            return;
        }
        worker.run_jobs(self.bytes.div_ceil(JOB_BYTES), |job, _| {
            let bytes = piece(self.bytes, JOB_BYTES, job);
            let [from, to] = [0, 1].map(|index| arguments[index].part(bytes.start, bytes.len()));
            from.copy_to(to);
        });
    }
}
