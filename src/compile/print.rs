//! Programs as text, for snapshots and for people.

use std::fmt;

use super::{
    Direction, Extent, Instruction, Kernel, MatMul, Phase, Program, Transfer, Work, Write,
};
use crate::graph::{CollectiveKind, Pooling, Side};

/// A line for each task.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.tasks.iter().try_for_each(|task| writeln!(f, "{}", task.work))
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Kernel(kernel) => kernel.fmt(f),
            Self::MatMul(MatMul { a, b, bias, write, updates, epilogue, .. }) => {
                write!(f, "matmul {:?}·{:?}", a.view.shape(), b.view.shape())?;
                f.write_str(if a.dtype.is_fp8() { " in fp8" } else { "" })?;
                f.write_str(if bias.is_some() { " + bias" } else { "" })?;
                for MatMul { b, .. } in updates {
                    write!(f, " + rank {}", b.view.axes[1].size)?;
                }
                f.write_str(if *write == Write::Add { ", added" } else { "" })?;
                epilogue.iter().try_for_each(|epilogue| write!(f, ", then {}", epilogue.kernel))
            }
            Self::Convolution(work) => {
                let [x, filter, _] = work.sides.each_ref().map(|side| side.view.shape());
                let what = ["transposed convolution", "filter gradient", "convolution"];
                write!(f, "{} {x:?}∗{filter:?}", what[work.settings.result as usize])
            }
            Self::Pool(work) => {
                let what = match (work.settings.kind, &work.winners) {
                    (Pooling::Winner, _) => "pool's winners",
                    (Pooling::Sum, Some(_)) => "max pool",
                    (Pooling::Sum, None) => "sum pool",
                    (Pooling::Spread, _) => "pool gradient",
                };
                write!(
                    f,
                    "{what} {:?} by {:?}",
                    work.out.view.shape(),
                    work.settings.windows.sizes(Side::Filter)
                )
            }
            Self::Gather { out, .. } => write!(f, "gather {:?}", out.view.shape()),
            Self::ScatterAdd { updates, .. } => write!(f, "scatter {:?}", updates.view.shape()),
            Self::CumulativeSum { out, .. } => write!(f, "cumulative sum {:?}", out.view.shape()),
            Self::Fp8Transpose(work) => {
                write!(f, "transpose {:?} to fp8", work.matrix.view.shape())
            }
            Self::Collective(work) => {
                let phase = work.phase.map_or("", |x| ["start ", "finish "][x as usize]);
                let name = match work.settings.kind {
                    CollectiveKind::AllReduce(_) => "all-reduce",
                    CollectiveKind::ReduceScatter => "reduce-scatter",
                    CollectiveKind::AllGather => "all-gather",
                };
                write!(f, "{phase}{name} [{}]", work.elements)
            }
            Self::Decode(work) => write!(f, "decode [{}]", work.elements),
            &Self::Transfer(Transfer { direction, phase, bytes }) => {
                let phase = if phase == Phase::Start { "start" } else { "finish" };
                let direction = if direction == Direction::Fetch { "fetching" } else { "evicting" };
                write!(f, "{phase} {direction} {bytes} bytes")
            }
            Self::Attention(work) => {
                let direction = if work.gradients.is_some() { " gradient" } else { "" };
                write!(f, "attention{direction} {:?}", work.q.view.shape())
            }
        }
    }
}

/// A kernel's grid, and what passes through memory at full size.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (mut loads, mut reductions) = (0, 0);
        for (instruction, varies) in self.instructions.iter().zip(self.variation()) {
            let everywhere =
                (varies.by_row || self.rows == 1) && (varies.by_column || self.columns == 1);
            loads += usize::from(matches!(instruction, Instruction::Load(..)) && everywhere);
            reductions += usize::from(matches!(instruction, Instruction::Reduce(..)));
        }
        let stores = |extent| self.stores.iter().filter(|store| store.extent == extent).count();
        write!(
            f,
            "kernel {}×{}: {loads} in, {} out",
            self.rows,
            self.columns,
            stores(Extent::Element)
        )?;
        for (count, what) in
            [(reductions, "row reduction"), (stores(Extent::ColumnSum), "column sum")]
        {
            if count > 0 {
                write!(f, ", {count} {what}{}", if count > 1 { "s" } else { "" })?;
            }
        }
        Ok(())
    }
}
