//! A product's [`Epilogue`] as a kernel that reads each tile in shared memory.

use super::super::code::{Code, GpuTarget};
use super::super::fused::{self, ThreadLayout};
use super::{PRODUCT_THREADS, TILE_ROWS};
use crate::compile::{
    Access, Epilogue, Extent, Instruction, Kernel, MatMul, Register, Store, Write,
};
use crate::graph::Binary;
use crate::tensor::Axis;

/// An epilogue for tiles of one width.
pub struct TileEpilogue {
    /// Its first argument is the tile, and the task's follow.
    pub kernel: Kernel,
    /// How many runs of the product's columns it reads side by side.
    pub parts: usize,
    /// The elements from one row of a tile to the next, which so starts in other banks.
    pub pitch: usize,
    pub threads: usize,
    pub code: Code,
}

impl TileEpilogue {
    /// `None` if the kernel cannot run beside the product.
    pub fn new(
        work: &MatMul,
        epilogue: &Epilogue,
        tile_columns: usize,
        target: GpuTarget,
    ) -> Option<Self> {
        let width = epilogue.kernel.columns;
        let (parts, pitch) = (work.out.view.axes[2].size / width, tile_columns + 8);
        let kernel = reading_tiles(work, epilogue, tile_columns / parts, pitch);
        // All of a block's threads get as many registers as those that hold a tile's sums.
        let (warpgroups, registers) = if tile_columns > 128 { (3, 168) } else { (4, 128) };
        let threads = warpgroups * 128 - PRODUCT_THREADS;
        let tile = [TILE_ROWS, tile_columns / parts];
        let layout = ThreadLayout::of_epilogue(&kernel, tile, [threads, registers], target)
            .filter(|layout| width.is_multiple_of(layout.width))?;
        let code = fused::generate_epilogue(&kernel, layout, PRODUCT_THREADS, TILE_ROWS);
        Some(Self { kernel, parts, pitch, threads, code })
    }

    /// The shared memory in which the kernel's threads add their column sums.
    pub fn static_bytes(&self) -> usize {
        self.threads * 8 * size_of::<f32>()
    }
}

/// The epilogue's kernel, after instructions that make each part of the product from a tile's columns:
/// they add its bias, and store it if it is kept.
fn reading_tiles(work: &MatMul, epilogue: &Epilogue, part_columns: usize, pitch: usize) -> Kernel {
    let mut old = epilogue.kernel.clone();
    old.accesses_mut().for_each(|(argument, _)| *argument += 1);
    let (out, dtype) = (work.out.argument + 1, work.out.dtype);
    let Kernel { rows, columns, .. } = old;
    let all_columns = work.out.view.axes[2].size;
    let at = |offset, row_stride: usize| Access {
        offset,
        rows: vec![Axis { size: rows, stride: row_stride as isize }],
        columns: vec![Axis { size: columns, stride: 1 }],
    };

    let (mut instructions, mut stores) = (Vec::new(), Vec::new());
    let mut push = |instruction| -> Register {
        instructions.push(instruction);
        instructions.len() - 1
    };
    let mut parts = Vec::new();
    for part in 0..all_columns / columns {
        let mut value = push(Instruction::Load(0, at(part * part_columns, pitch)));
        if let Some(bias) = &work.bias {
            let access = at(bias.view.offset + part * columns, 0);
            let bias = push(Instruction::Load(bias.argument + 1, access));
            let sum = push(Instruction::Binary(Binary::Add, value, bias));
            value = push(Instruction::Cast(dtype, sum));
        }
        let (access, extent) = (at(part * columns, all_columns), Extent::Element);
        let store = Store { value, argument: out, access, extent, write: Write::Overwrite };
        stores.extend(epilogue.keeps_product.then_some(store));
        parts.push(value);
    }
    let mut renamed: Vec<Register> = Vec::new();
    for instruction in old.instructions {
        renamed.push(match instruction {
            Instruction::Load(from, access) if from == out => parts[access.offset / columns],
            other => push(other.with_operands(|x| renamed[x])),
        });
    }
    stores.extend(old.stores.into_iter().map(|x| Store { value: renamed[x.value], ..x }));
    Kernel {
        rows,
        columns,
        arguments: [&[dtype], &old.arguments[..]].concat(),
        instructions,
        stores,
    }
}
