//! A collective as a task, and the blocks in which its result passes between ranks.

use std::ops::Range;

use super::kernel::{Access, Extent, Instruction, Kernel, Store, Write};
use crate::graph::{Collective, CollectiveKind, Reduction};
use crate::tensor::DType;

/// The blocks of an all-reduce start at a multiple of so many elements, for vector loads.
const ALIGNED_ELEMENTS: usize = 64;

/// As `Op::Collective` defines it. The arguments are the input and the result, each contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CollectiveWork {
    pub settings: Collective,
    pub dtype: DType,
    /// Of the input.
    pub elements: usize,
    /// `None` if it is one task. Otherwise it may run beside the tasks between its two phases, which
    /// have the same arguments.
    pub phase: Option<Phase>,
}

/// One end of work that runs beside other tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Start,
    Finish,
}

impl CollectiveWork {
    /// The larger of the input and the result has a block for each rank. The first is the largest, and
    /// the last may be empty.
    pub fn block_bytes(self, index: usize) -> Range<usize> {
        let Range { start, end } = self.block(index);
        start * self.dtype.bytes()..end * self.dtype.bytes()
    }

    /// How many blocks each rank sends, one after another.
    pub fn hops(self) -> usize {
        let Collective { kind, ranks, .. } = self.settings;
        let laps = if matches!(kind, CollectiveKind::AllReduce(_)) { 2 } else { 1 };
        laps * (ranks - 1)
    }

    /// About what each rank sends, and receives.
    pub fn sent_bytes(self) -> usize {
        self.hops() * self.block_bytes(0).len()
    }

    /// The contribution to each block, but for the empty ones at the end.
    pub fn contributions(self) -> impl Iterator<Item = Kernel> {
        (0..self.settings.ranks).map_while(move |block| self.contribution(block))
    }

    /// The kernel that brings a rank's input for one block into its result: a copy, or else a
    /// reduction with what is there. Its arguments are the input, and the result twice.
    fn contribution(self, index: usize) -> Option<Kernel> {
        let block = Some(self.block(index)).filter(|block| !block.is_empty())?;
        let at = |offset| Access::vector(offset, block.len());
        let reduce = |reduction: Reduction, to| {
            let operands = [Instruction::Load(0, at(block.start)), Instruction::Load(1, at(to))];
            ([&operands[..], &[Instruction::Binary(reduction.binary(), 0, 1)]].concat(), to)
        };
        let (instructions, to) = match self.settings.kind {
            CollectiveKind::AllGather => (vec![Instruction::Load(0, at(0))], block.start),
            CollectiveKind::AllReduce(reduction) => reduce(reduction, block.start),
            CollectiveKind::ReduceScatter => reduce(Reduction::Sum, 0),
        };
        let store = Store {
            value: instructions.len() - 1,
            argument: 2,
            access: at(to),
            extent: Extent::Element,
            write: Write::Overwrite,
        };
        let arguments = vec![self.dtype; 3];
        Some(Kernel { rows: 1, columns: block.len(), arguments, instructions, stores: vec![store] })
    }

    fn block(self, index: usize) -> Range<usize> {
        let Self { settings: Collective { kind, ranks, .. }, elements, .. } = self;
        let (size, all) = match kind {
            CollectiveKind::AllGather => (elements, ranks * elements),
            CollectiveKind::ReduceScatter => (elements / ranks, elements),
            CollectiveKind::AllReduce(_) => {
                (elements.div_ceil(ranks).next_multiple_of(ALIGNED_ELEMENTS), elements)
            }
        };
        (index * size).min(all)..((index + 1) * size).min(all)
    }
}
