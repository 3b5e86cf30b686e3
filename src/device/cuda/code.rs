//! CUDA source with the launches that run it, and the sizes for each kernel in `kernels/`.
//!
//! Nothing here touches a GPU, so every kernel can be compiled on a machine that has none.

use std::ffi::CStr;
use std::fmt::Write as _;

use crate::compile::{Decode, Fp8Transpose, Operand, PoolWork};
use crate::device::nvidia::tensor_map::TensorMapLayout;
use crate::graph::{Pooling, Slide};
use crate::tensor::{DType, Quantization};

/// CUDA source, and the launches that run it. Each launch is passed the operands' addresses, the
/// workspace's, and its own index in the list. Before those, the first has the tensor maps of any matrices.
pub struct Code {
    pub source: String,
    pub matrices: Vec<TiledMatrix>,
    pub operands: Vec<ArgumentOffset>,
    pub launches: Vec<KernelLaunch>,
    pub workspace_bytes: usize,
}

/// Where something starts within one of a task's arguments.
#[derive(Clone, Copy)]
pub struct ArgumentOffset {
    pub argument: usize,
    pub offset_bytes: usize,
}

/// A row-major matrix that a kernel reaches through the TMA.
#[derive(Clone, Copy)]
pub struct TiledMatrix {
    pub start: ArgumentOffset,
    pub tiling: TensorMapLayout,
}

#[derive(Clone, Copy)]
pub struct KernelLaunch {
    pub function: &'static CStr,
    pub blocks: usize,
    pub threads: usize,
    /// What each block gets beside the shared memory that the source declares with a size.
    pub shared_bytes: usize,
}

/// The GPU that code is made for.
#[derive(Clone, Copy)]
pub struct GpuTarget {
    /// The compute capability as one number: 90 for `sm_90`.
    pub architecture: u32,
    pub multiprocessors: usize,
}

impl GpuTarget {
    /// The most shared memory that a block can have, from sm_80 on.
    pub fn shared_bytes(self) -> usize {
        match self.architecture {
            80 | 87 => 163 << 10,
            90 | 100..120 => 227 << 10,
            _ => 99 << 10,
        }
    }
}

pub const THREADS: usize = 256;

impl Code {
    /// Code that needs no tensor map and no workspace.
    pub fn new(source: String, operands: Vec<ArgumentOffset>, launches: Vec<KernelLaunch>) -> Self {
        Self { source, matrices: Vec::new(), operands, launches, workspace_bytes: 0 }
    }

    pub fn gather(table: &Operand, indices: &Operand, out: &Operand) -> Self {
        let rows = table.view.axes[0].size;
        let count = indices.view.elements();
        let (width, chunks) = chunked(table, 16 / table.dtype.bytes());
        // These bits are NaN as an f32, and as each of two narrow floats.
        let missing = if table.dtype.is_float() { 0x7fc0_7fc0 } else { 0 };
        let sizes = [
            ("ROWS", rows),
            ("COUNT", count),
            ("CHUNKS", chunks),
            ("WIDTH", width),
            ("MISSING", missing),
            ("THREADS", THREADS),
        ];
        Self::new(
            source(table.dtype, &sizes, include_str!("../../../kernels/gather.cu")),
            [table, indices, out].map(ArgumentOffset::of).into(),
            vec![KernelLaunch::covering(c"gather", count * chunks)],
        )
    }

    pub fn scatter_add(table: &Operand, indices: &Operand, updates: &Operand) -> Self {
        let rows = table.view.axes[0].size;
        let count = indices.view.elements();
        assert!(rows.max(count) < 1 << 31, "a row and a position must share a 64-bit key");
        let (width, chunks) = chunked(table, 16 / table.dtype.bytes());
        // Merging many runs at once saves launches, but searches each of them for each key.
        let ways: usize = 1 << ((1 << 18) / count.max(1)).clamp(4, 32).ilog2();
        let merges = (0..).take_while(|&merges| THREADS * ways.pow(merges) < count).count();
        let slab = (count.isqrt() / 2).max(16);
        let keys_stride = count.next_multiple_of(2);
        let sizes = [
            ("ROWS", rows),
            ("COUNT", count),
            ("CHUNKS", chunks),
            ("WIDTH", width),
            ("SLAB", slab),
            ("WAYS", ways),
            ("MERGES", merges),
            ("KEYS_STRIDE", keys_stride),
            ("SEARCH_LIMIT", count.next_power_of_two()),
            ("THREADS", THREADS),
        ];
        let mut launches = vec![KernelLaunch::covering(c"sort_runs", count)];
        launches.extend(vec![KernelLaunch::covering(c"merge_runs", count * ways); merges]);
        launches.push(KernelLaunch::covering(c"sum_slabs", count.div_ceil(slab) * chunks));
        launches.push(KernelLaunch::covering(c"add_rows", count * chunks));
        let sums_bytes = count.div_ceil(slab) * chunks * width * table.dtype.bytes();
        Self {
            workspace_bytes: 2 * keys_stride * size_of::<u64>() + sums_bytes,
            ..Self::new(
                source(updates.dtype, &sizes, include_str!("../../../kernels/scatter_add.cu")),
                [table, indices, updates].map(ArgumentOffset::of).into(),
                launches,
            )
        }
    }

    pub fn decode(&Decode { quantization, elements, dtype }: &Decode) -> Self {
        const DEPTH: usize = 4;
        let count = elements / 8;
        let sizes = [
            ("COUNT", count),
            ("BITS", quantization.bits()),
            ("BLOCK", Quantization::BLOCK),
            ("DEPTH", DEPTH),
            ("THREADS", THREADS),
        ];
        let entries = quantization.codebook().into_iter().flatten();
        let codebook = String::from_iter(entries.map(|entry| format!("{entry:e}f, ")));
        let text = format!(
            "__constant__ float CODEBOOK[16] = {{{codebook}}};\n{}",
            include_str!("../../../kernels/decode.cu")
        );
        Self::new(
            source(dtype, &sizes, &text),
            ArgumentOffset::whole_arguments(3),
            vec![KernelLaunch::covering(c"decode", count.div_ceil(DEPTH))],
        )
    }

    pub fn fp8_transpose(Fp8Transpose { matrix, factors, out }: &Fp8Transpose) -> Self {
        const SIDE: usize = 8;
        let [columns, padded_rows] = [0, 1].map(|axis| out.view.axes[axis].size);
        let sizes = [
            ("ROWS", matrix.view.axes[0].size),
            ("PADDED_ROWS", padded_rows),
            ("COLUMNS", columns),
            ("SIDE", SIDE),
            ("HAS_FACTORS", usize::from(factors.is_some())),
            ("FACTOR_STRIDE", factors.as_ref().map_or(0, |x| x.view.axes[0].stride as usize)),
        ];
        let text = format!(
            "typedef {} Out;\n{}",
            type_name(out.dtype),
            include_str!("../../../kernels/fp8_transpose.cu")
        );
        let blocks = columns.div_ceil(16 * SIDE) * padded_rows.div_ceil(16 * SIDE);
        let factors = factors.as_ref().unwrap_or(matrix);
        Self::new(
            prelude([matrix.dtype, out.dtype]) + &sized(matrix.dtype, &sizes, &text),
            [matrix, factors, out].map(ArgumentOffset::of).into(),
            vec![KernelLaunch::new(c"fp8_transpose", blocks, 256)],
        )
    }

    pub fn cumulative_sum(input: &Operand, out: &Operand) -> Self {
        let [rows, columns] = [0, 1].map(|axis| input.view.axes[axis].size);
        let threads = columns.next_multiple_of(32).clamp(32, 512);
        let sizes = [("COLUMNS", columns), ("THREADS", threads)];
        Self::new(
            source(input.dtype, &sizes, include_str!("../../../kernels/cumulative_sum.cu")),
            [input, out].map(ArgumentOffset::of).into(),
            vec![KernelLaunch::new(c"cumulative_sum", rows, threads)],
        )
    }

    pub fn pool(PoolWork { settings, input, winners, out }: &PoolWork) -> Self {
        let (width, chunks) = chunked(input, 16 / input.dtype.bytes());
        let count = out.view.elements() / width;
        let sizes = [
            ("COUNT", count),
            ("WIDTH", width),
            ("THREADS", THREADS),
            ("COMPETES", usize::from(settings.kind == Pooling::Winner)),
            ("SPREADS", usize::from(settings.kind == Pooling::Spread)),
            ("PICKS", usize::from(winners.is_some())),
        ];
        let slide = |&Slide { positions, places, taps, stride, dilation, padding }: &Slide| {
            format!("Slide<{positions}, {places}, {taps}, {stride}, {dilation}, {padding}>")
        };
        let slides = Vec::from_iter(settings.windows.widened(3).0.iter().map(slide)).join(", ");
        let winners = winners.as_ref().unwrap_or(input);
        let [winner, result] = [winners, out].map(|operand| type_name(operand.dtype));
        let index = if u32::try_from(count).is_ok() { "u32" } else { "u64" };
        let text = format!(
            "typedef {winner} Winner;\ntypedef {result} Out;\ntypedef {index} Index;\n\
             constexpr Index CHUNKS = {chunks};\n#define SLIDES {slides}\n{}",
            include_str!("../../../kernels/pool.cu")
        );
        Self::new(
            prelude([input, winners, out].map(|x| x.dtype)) + &sized(input.dtype, &sizes, &text),
            [input, winners, out].map(ArgumentOffset::of).into(),
            vec![KernelLaunch::covering(c"pool", count)],
        )
    }

    /// The kernel that writes cuDNN's dropout seed at the start of the workspace, and its offset 16
    /// bytes on. `heads` counts the heads of all the sequences that cuDNN sees in one row.
    pub fn attention_seed([key, first]: &[Operand; 2], heads: usize) -> Self {
        let sizes = [("HEADS", heads)];
        Self {
            workspace_bytes: 3 * size_of::<u64>(),
            ..Self::new(
                source(DType::I64, &sizes, include_str!("../../../kernels/attention_seed.cu")),
                [key, first].map(ArgumentOffset::of).into(),
                vec![KernelLaunch::new(c"attention_seed", 1, 1)],
            )
        }
    }

    /// The kernel that fills memory with random numbers, for timing. Its two arguments are an
    /// address and a number of 32-bit words.
    pub fn noise() -> Self {
        let text = include_str!("../../../kernels/noise.cu");
        Self::new(
            source(DType::F32, &[("THREADS", THREADS)], text),
            ArgumentOffset::whole_arguments(2),
            vec![KernelLaunch::new(c"noise", 1024, THREADS)],
        )
    }
}

impl ArgumentOffset {
    pub fn of(operand: &Operand) -> Self {
        Self {
            argument: operand.argument,
            offset_bytes: operand.view.offset * operand.dtype.bytes(),
        }
    }

    pub fn whole_arguments(count: usize) -> Vec<Self> {
        (0..count).map(|argument| Self { argument, offset_bytes: 0 }).collect()
    }

    pub fn address(self, arguments: &[u64]) -> u64 {
        arguments[self.argument] + self.offset_bytes as u64
    }
}

impl KernelLaunch {
    pub fn new(function: &'static CStr, blocks: usize, threads: usize) -> Self {
        Self { function, blocks, threads, shared_bytes: 0 }
    }

    pub fn covering(function: &'static CStr, threads: usize) -> Self {
        Self::new(function, threads.div_ceil(THREADS), THREADS)
    }
}

/// The text that a kernel with these types starts with.
pub fn prelude(dtypes: impl IntoIterator<Item = DType>) -> String {
    let dtypes = Vec::from_iter(dtypes);
    let mut text = String::from(include_str!("../../../kernels/prelude.cuh"));
    if dtypes.contains(&DType::F16) {
        text += include_str!("../../../kernels/f16.cuh");
    }
    if dtypes.iter().any(|dtype| dtype.is_fp8()) {
        text += include_str!("../../../kernels/fp8.cuh");
    }
    text
}

/// The name of a type in the [`prelude`].
pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::Bf16 => "bf16",
        DType::F16 => "f16",
        DType::I8 => "i8",
        DType::E4m3 => "e4m3",
        DType::E5m2 => "e5m2",
        DType::I64 => "i64",
        DType::Bool => "bool",
    }
}

/// The whole source of a kernel that uses no float type but `dtype` and f32.
pub fn source(dtype: DType, sizes: &[(&str, usize)], text: &str) -> String {
    prelude([dtype]) + &sized(dtype, sizes, text)
}

/// A kernel's text, with its type `T` and its sizes as constants.
pub fn sized(dtype: DType, sizes: &[(&str, usize)], text: &str) -> String {
    let mut source = format!("\ntypedef {} T;\n", type_name(dtype));
    for (name, size) in sizes {
        let _ = writeln!(source, "constexpr u64 {name} = {size};");
    }
    source + text
}

/// Constants for a kernel whose arithmetic is signed.
pub fn integers(sizes: &[(&str, usize)]) -> String {
    sizes.iter().map(|(name, size)| format!("constexpr int {name} = {size};\n")).collect()
}

/// A matrix's rows as equal chunks: their width, a power of two up to `widest`, and their number.
fn chunked(matrix: &Operand, widest: usize) -> (usize, usize) {
    let columns = matrix.view.axes[1].size;
    let width = 1 << (columns | widest).trailing_zeros();
    (width, columns / width)
}
