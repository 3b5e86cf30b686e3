//! How much arithmetic and memory traffic a task's work is, for cost estimates and profiles.

use super::{Access, Decode, Instruction, Kernel, MatMul, Operand, Work, Write};
use crate::graph::Side;
use crate::tensor::{DType, Format};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Effort {
    /// The FLOPs of matrix products and convolutions only, less what attention's masks skip.
    pub flops: usize,
    /// The type that those products read.
    pub dtype: DType,
    /// A kernel's instructions, counted for each element that they vary over, or a pool's taps.
    pub operations: usize,
    /// The least that must pass to or from memory.
    pub bytes: usize,
}

impl Work {
    pub fn effort(&self) -> Effort {
        let bytes = |operand: &Operand| operand.view.elements() * operand.dtype.bytes();
        let (flops, dtype, bytes) = match self {
            Self::Kernel(_) => (0, DType::F32, 0),
            Self::MatMul(work) => {
                let factors: usize = work.terms().map(|x| bytes(&x.a) + bytes(&x.b)).sum();
                let flops = work.terms().map(MatMul::flops).sum();
                (flops, work.a.dtype, factors + work.write.passes() * bytes(&work.out))
            }
            Self::Attention(work) => {
                let flops = work.settings.flops(work.q.view.elements(), work.k.view.axes[1].size);
                let bytes = [&work.q, &work.k, &work.v, &work.out].map(bytes).iter().sum();
                // The backward direction has five products, where the forward one has two.
                let (flops, bytes) = if work.gradients.is_some() {
                    (flops * 5 / 2, 2 * bytes)
                } else {
                    (flops, bytes)
                };
                (flops, work.q.dtype, bytes)
            }
            Self::Convolution(work) => {
                let [_, filter, y] = &work.sides;
                let terms = filter.view.elements() / filter.view.axes[0].size;
                (2 * y.view.elements() * terms, y.dtype, work.sides.iter().map(bytes).sum())
            }
            Self::Pool(work) => {
                let operands = [&work.input, &work.out].into_iter().chain(&work.winners);
                (0, work.out.dtype, operands.map(bytes).sum())
            }
            Self::Gather { out, .. } | Self::CumulativeSum { out, .. } => {
                (0, out.dtype, 2 * bytes(out))
            }
            Self::Fp8Transpose(work) => (0, work.out.dtype, bytes(&work.matrix) + bytes(&work.out)),
            &Self::Decode(Decode { quantization, elements, dtype }) => (
                0,
                dtype,
                Format::Quantized(quantization).bytes(elements) + elements * dtype.bytes(),
            ),
            // A transfer runs beside the other tasks.
            Self::Transfer(_) => (0, DType::F32, 0),
            Self::Collective(work) => (0, work.dtype, 2 * work.sent_bytes()),
            Self::ScatterAdd { table, updates, .. } => {
                (0, table.dtype, bytes(updates) + 2 * updates.view.elements() * table.dtype.bytes())
            }
        };
        let operations = match self {
            Self::Pool(work) => {
                let places = work.input.view.elements().min(work.out.view.elements());
                places * work.settings.windows.count(Side::Filter)
            }
            _ => self.kernel().map_or(0, Kernel::operations),
        };
        let bytes = bytes + self.kernel().map_or(0, Kernel::traffic_bytes);
        Effort { flops, dtype, operations, bytes }
    }
}

impl Kernel {
    fn operations(&self) -> usize {
        let size = |varies: bool, size: usize| if varies { size } else { 1 };
        let each = self
            .variation()
            .into_iter()
            .map(|x| size(x.by_row, self.rows) * size(x.by_column, self.columns));
        each.sum::<usize>() + self.stores.len() * self.rows * self.columns
    }

    pub fn traffic_bytes(&self) -> usize {
        let bytes = |argument: usize, access: &Access| {
            let distinct =
                access.rows.iter().chain(&access.columns).filter(|axis| axis.stride != 0);
            distinct.map(|axis| axis.size).product::<usize>() * self.arguments[argument].bytes()
        };
        let loads = self.instructions.iter().map(|instruction| match instruction {
            Instruction::Load(argument, access) => bytes(*argument, access),
            _ => 0,
        });
        let stores = self
            .stores
            .iter()
            .map(|store| store.write.passes() * bytes(store.argument, &store.access));
        loads.chain(stores).sum()
    }
}

impl Write {
    fn passes(self) -> usize {
        if self == Self::Add { 2 } else { 1 }
    }
}
