//! How a kernel's grid is divided among threads. `kernels/fused.cuh` draws the picture.
//!
//! The thresholds come from timing a transformer's kernels in many layouts on an H200.

use super::super::code::GpuTarget;
use super::access::{
    inner_stride, is_transposed, is_vector, overwrites_row_loads, streamed_loads, streams,
};
use crate::compile::{Extent, Instruction, Kernel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadLayout {
    /// Neighbouring columns that a thread moves as one vector.
    pub width: usize,
    /// Vectors that a thread loads from a row before it uses any.
    pub chunks: usize,
    /// Rows that a thread loads from before it uses any.
    pub depth: usize,
    /// A block's threads along a row.
    pub lanes: usize,
    /// A block's threads down a column.
    pub height: usize,
    /// Blocks along a row.
    pub tiles: usize,
    /// Blocks down a column.
    pub groups: usize,
    /// Whether a row is too long for its threads' registers, so that each pass reads it again.
    pub rereads: bool,
    /// Blocks that must fit on a multiprocessor at once, which limits their registers.
    pub residents: usize,
}

const REGISTERS_PER_MULTIPROCESSOR: usize = 65536;
/// What a thread needs for addresses and arithmetic, beside the values that it holds.
const WORKING_REGISTERS: usize = 28;
const MOST_THREADS: usize = 1024;
const BLOCK_THREADS: usize = 256;

impl ThreadLayout {
    pub fn choose(kernel: &Kernel, target: GpuTarget) -> Self {
        let demand = KernelDemands::of(kernel, width(kernel), target);
        if needs_whole_rows(kernel) {
            demand.whole_rows()
        } else {
            demand.tiled(streams(kernel).any(|(_, access)| is_transposed(access)))
        }
    }

    /// The layout in which so many `threads`, with so many `registers` each, cover one tile of a product
    /// at a time. `None` if the kernel does not move whole vectors, or needs more registers.
    pub fn of_epilogue(
        kernel: &Kernel,
        [rows, columns]: [usize; 2],
        [threads, registers]: [usize; 2],
        target: GpuTarget,
    ) -> Option<Self> {
        const WIDTH: usize = 8;
        let demand = KernelDemands::of(kernel, WIDTH, target);
        let (lanes, height) = (columns / WIDTH, threads * WIDTH / columns);
        let spare = registers.saturating_sub(WORKING_REGISTERS + 2 * WIDTH + demand.sum_registers);
        let most = (spare / demand.loaded_registers).min(8);
        let is_vectorised = streams(kernel).all(|(_, access)| is_vector(access, WIDTH));
        (is_vectorised && most > 0).then(|| Self {
            depth: rows.div_ceil(height * rows.div_ceil(height * most)),
            lanes,
            height,
            tiles: kernel.columns.div_ceil(columns),
            groups: kernel.rows.div_ceil(rows),
            ..demand.plain()
        })
    }

    /// The lanes and the height of a block that adds the groups' column sums.
    pub fn finishing_block(self, columns: usize) -> [usize; 2] {
        // With few columns there are few blocks, so each thread must add fewer groups.
        let tallest = if self.groups > 256 && columns <= 1024 { 128 } else { 32 };
        let height = self.groups.next_power_of_two().min(tallest);
        [(BLOCK_THREADS / height).max(8), height]
    }

    pub fn threads(self) -> usize {
        self.lanes * self.height
    }
}

/// What a layout is chosen from.
struct KernelDemands {
    rows: usize,
    /// The vectors in each row.
    vectors: usize,
    width: usize,
    /// The registers that one vector's loads take.
    loaded_registers: usize,
    /// The registers that one vector's column sums take.
    sum_registers: usize,
    multiprocessors: usize,
}

impl KernelDemands {
    fn of(kernel: &Kernel, width: usize, target: GpuTarget) -> Self {
        let loads = streamed_loads(kernel).map(|(dtype, access)| {
            if is_vector(access, width) {
                (width * dtype.bytes()).div_ceil(4)
            } else {
                width * dtype.bytes().div_ceil(4)
            }
        });
        let sums = kernel.stores.iter().filter(|store| store.extent == Extent::ColumnSum);
        Self {
            rows: kernel.rows.max(1),
            vectors: kernel.columns.div_ceil(width).max(1),
            width,
            loaded_registers: loads.sum::<usize>().max(1),
            sum_registers: width * sums.count(),
            multiprocessors: target.multiprocessors,
        }
    }

    /// The layout for a kernel whose elements are independent.
    fn tiled(&self, transposes: bool) -> ThreadLayout {
        let lanes = match self.vectors {
            // A warp then covers a patch, and uses whole sectors along both of its sides.
            vectors if transposes && self.rows >= 8 => vectors.min((4 / self.width).max(2)),
            // Narrow tiles need few groups to fill the GPU, and so leave few partial sums to add.
            vectors if self.sum_registers > 0 && self.rows >= 8 => vectors.min(32),
            vectors @ ..=BLOCK_THREADS => vectors,
            vectors => {
                let choices = (128..=BLOCK_THREADS).rev().step_by(32);
                let waste =
                    |lanes: &usize| 16 * (vectors.next_multiple_of(*lanes) - vectors) / vectors;
                choices.min_by_key(waste).expect("there are choices")
            }
        };
        let height = (BLOCK_THREADS / lanes).min(self.rows);
        let in_flight = self.in_flight();
        let is_tall = self.rows >= height * in_flight;
        let (chunks, depth) =
            if is_tall { (1, in_flight) } else { (in_flight.min(self.vectors.div_ceil(lanes)), 1) };
        let tiles = self.vectors.div_ceil(lanes * chunks);
        self.down_the_rows(ThreadLayout { chunks, depth, lanes, height, tiles, ..self.plain() })
    }

    /// The layout for a kernel in which the threads of a row must synchronise.
    fn whole_rows(&self) -> ThreadLayout {
        let per_chunk = self.loaded_registers + self.sum_registers;
        let busy = self.vectors_a_thread();
        // Column sums take few threads, so each must have more in flight and share its row's
        // arithmetic among more elements. Otherwise many light threads hide latency best.
        let wanted_chunks = match self.sum_registers {
            0 => self.vectors.div_ceil(BLOCK_THREADS).max(4 / self.loaded_registers),
            _ => 32 / per_chunk,
        };
        // Two blocks on a multiprocessor take turns at memory, which matters more than reading a
        // row only once: one block that holds 50,304 logits takes a quarter longer.
        // Longer rows than this would no longer be in the L2 cache when they are read again.
        let is_crowded =
            self.sum_registers == 0 && self.rows > self.multiprocessors && self.vectors < 8192;
        let most_lanes = if is_crowded { MOST_THREADS / 2 } else { MOST_THREADS };
        let lanes = match self.vectors.div_ceil(wanted_chunks.clamp(1, 4).min(busy)) {
            lanes @ ..32 => lanes.next_power_of_two(),
            lanes => lanes.next_multiple_of(32).min(most_lanes),
        };
        let chunks = self.vectors.div_ceil(lanes);
        let held_registers = chunks * per_chunk + WORKING_REGISTERS;
        let fits =
            chunks * self.width <= 32 && held_registers * lanes <= REGISTERS_PER_MULTIPROCESSOR;
        if chunks > 1 && !fits {
            let spans = chunks.div_ceil((28 / self.loaded_registers).clamp(1, 8));
            let chunks = chunks.div_ceil(spans);
            let residents = if is_crowded { 2 } else { 1 };
            return self.down_the_rows(ThreadLayout {
                chunks,
                lanes,
                residents,
                rereads: true,
                ..self.plain()
            });
        }
        let height = match lanes {
            // One tall block on each multiprocessor leaves the fewest partial sums to add. Each of
            // its rows that has several warps needs one of the 15 spare barriers.
            _ if self.sum_registers > 0 => {
                let threads = REGISTERS_PER_MULTIPROCESSOR / (held_registers + 16);
                (threads.min(MOST_THREADS) / lanes).clamp(1, if lanes > 32 { 15 } else { 256 })
            }
            ..=32 => 128 / lanes,
            _ => 1,
        };
        self.down_the_rows(ThreadLayout {
            chunks,
            lanes,
            height: height.min(self.rows),
            ..self.plain()
        })
    }

    /// How many vectors a thread should ask for at once: enough to hide the memory's latency, but
    /// not so many that part of the GPU has no threads.
    fn in_flight(&self) -> usize {
        let registers = if self.sum_registers > 0 { 16 } else { 8 };
        1 << (registers / self.loaded_registers).clamp(1, 4).min(self.vectors_a_thread()).ilog2()
    }

    /// How many vectors each thread gets when the grid just fills the GPU.
    fn vectors_a_thread(&self) -> usize {
        (self.rows * self.vectors).div_ceil(self.multiprocessors * MOST_THREADS)
    }

    /// Gives each band of rows a block; or, to sum columns, only as many as run at once.
    fn down_the_rows(&self, layout: ThreadLayout) -> ThreadLayout {
        let bands = self.rows.div_ceil(layout.height * layout.depth);
        if self.sum_registers == 0 {
            return ThreadLayout { groups: bands, ..layout };
        }
        let per_chunk = layout.depth * self.loaded_registers + self.sum_registers;
        let registers = layout.chunks * per_chunk + WORKING_REGISTERS + 8;
        let threads = (REGISTERS_PER_MULTIPROCESSOR / registers).min(MOST_THREADS);
        let residents = (threads / layout.threads()).clamp(1, 8);
        let most = (self.multiprocessors * residents / layout.tiles).max(1);
        // With this many, no block has more bands than with the most.
        ThreadLayout { groups: bands.div_ceil(bands.div_ceil(most)), residents, ..layout }
    }

    fn plain(&self) -> ThreadLayout {
        ThreadLayout {
            width: self.width,
            chunks: 1,
            depth: 1,
            lanes: 1,
            height: 1,
            tiles: 1,
            groups: 1,
            rereads: false,
            residents: 1,
        }
    }
}

/// The elements in a vector: sixteen bytes of the type that most traffic is in, or as much of that
/// as the strides allow.
fn width(kernel: &Kernel) -> usize {
    let runs = || streams(kernel).filter(|(_, access)| inner_stride(&access.columns) == Some(1));
    let traffic = |narrow| -> usize {
        runs().map(|(dtype, _)| dtype.bytes()).filter(|&bytes| (bytes <= 2) == narrow).sum()
    };
    let widest = if traffic(true) > traffic(false) { 8 } else { 4 };
    let fits = |width: &usize| {
        *width <= widest.min(kernel.columns) && runs().all(|(_, access)| is_vector(access, *width))
    };
    [8, 4, 2].into_iter().find(fits).filter(|_| runs().next().is_some()).unwrap_or(1)
}

fn needs_whole_rows(kernel: &Kernel) -> bool {
    let reduces = kernel.instructions.iter().any(|x| matches!(x, Instruction::Reduce(..)));
    reduces || (kernel.columns > 1 && overwrites_row_loads(kernel))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compile::{Access, Store, Write};
    use crate::graph::Reduction;
    use crate::tensor::{DType, View};

    /// Copies a contiguous matrix, and may also sum its rows and its columns.
    fn kernel(rows: usize, columns: usize, dtype: DType, reduces: bool, sums: usize) -> Kernel {
        let (down, across) = View::contiguous(&[rows, columns]).split(columns).unwrap();
        let access = Access { offset: 0, rows: down, columns: across };
        let write = Write::Overwrite;
        let store = |extent| Store { value: 0, argument: 0, access: access.clone(), extent, write };
        let mut instructions = vec![Instruction::Load(0, access.clone())];
        instructions.extend(reduces.then_some(Instruction::Reduce(Reduction::Sum, 0)));
        let mut stores = vec![store(Extent::ColumnSum); sums];
        stores.push(store(Extent::Element));
        Kernel { rows, columns, arguments: vec![dtype], instructions, stores }
    }

    #[test]
    fn every_layout_covers_its_grid_within_the_hardware_limits() {
        let sizes = [1, 2, 3, 7, 24, 33, 130, 768, 1000, 4096, 8191, 50304, 1 << 20];
        let grids = sizes.into_iter().flat_map(|rows| sizes.map(|columns| (rows, columns)));
        let kinds = [(false, 0), (false, 2), (true, 0), (true, 1), (true, 5)];
        for ((rows, columns), (reduces, sums)) in grids.flat_map(|x| kinds.map(|kind| (x, kind))) {
            for (dtype, multiprocessors) in [(DType::F32, 20), (DType::Bf16, 132)] {
                let target = GpuTarget { architecture: 90, multiprocessors };
                let layout =
                    ThreadLayout::choose(&kernel(rows, columns, dtype, reduces, sums), target);
                let ThreadLayout {
                    width,
                    chunks,
                    depth,
                    lanes,
                    height,
                    tiles,
                    groups,
                    rereads,
                    ..
                } = layout;
                let case = format!("{rows}×{columns} of {dtype} with {sums} sums: {layout:?}");
                assert!(layout.threads() * layout.residents <= MOST_THREADS, "{case}");
                assert!(rereads || tiles * lanes * chunks * width >= columns, "{case}");
                assert!(sums > 0 || groups * height * depth >= rows, "{case}");
                assert!(!rereads || height * depth == 1, "{case}");
                let meets = lanes.is_power_of_two() || lanes.is_multiple_of(32);
                assert!(
                    !reduces || (meets && tiles == 1 && (lanes <= 32 || height < 16)),
                    "{case}"
                );
            }
        }
    }
}
