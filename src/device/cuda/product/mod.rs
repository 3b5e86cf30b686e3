//! The sizes and tensor maps for `kernels/product.cu`, and the products that it can compute.

mod epilogue;

use std::fmt::Write as _;

use epilogue::TileEpilogue;

use super::code::{
    ArgumentOffset, Code, GpuTarget, KernelLaunch, TiledMatrix, prelude, sized, type_name,
};
use super::fused;
use crate::compile::{MatMul, Operand};
use crate::device::nvidia::tensor_map::TensorMapLayout;
use crate::tensor::DType;

const TILE_ROWS: usize = 128;
/// How many pairs of tiles make a band. The clusters of an H100 then cover 8 by 8 of them.
const BAND: usize = 8;
/// From this depth on, three warps finish a wide tile's epilogue before the next tile is multiplied.
const DEEP: usize = 1536;
/// What `kernels/product_plain.cuh` writes a tile through.
const OUT_BOXES_BYTES: usize = 32 << 10;
const BARRIER_PAIR_BYTES: usize = 2 * size_of::<u64>();
/// Two warpgroups that multiply, and a warp that fetches.
const PRODUCT_THREADS: usize = 2 * 128 + 32;

/// Whether the kernel computes `work`, which has no epilogue. It takes only products with updates, since
/// cuBLASLt is as fast at the others. On Hopper cuBLASLt rounds a product before it adds it, which loses
/// small updates.
pub fn takes(work: &MatMul, target: GpuTarget) -> bool {
    !work.updates.is_empty() && can_multiply(work, target)
}

fn can_multiply(work: &MatMul, target: GpuTarget) -> bool {
    target.architecture == 90
        && work.out.dtype.is_narrow()
        && work.out.is_row_major()
        && is_aligned(&work.out)
        && work.terms().all(|term| {
            // A box that starts before an update's first column must be aligned too.
            [&term.a, &term.b, &term.out]
                .into_iter()
                .all(|x| is_aligned(x) && x.dtype != DType::E5m2)
                && term.a.is_row_major()
        })
}

/// The forms of the kernel that are worth timing for `work`, the likeliest first.
pub fn candidates(work: &MatMul, target: GpuTarget) -> Vec<Code> {
    // A wide tile loads less for each FLOP, and a narrow one leaves fewer multiprocessors idle.
    let suits_wide = 4 * pairs(work, 256) > target.multiprocessors;
    let Some(epilogue) = &work.epilogue else {
        let widths = if suits_wide { [256, 128] } else { [128, 256] };
        let widths = widths.into_iter().filter(|_| takes(work, target));
        return widths.map(|columns| code(work, columns, None, target)).collect();
    };
    // A narrow tile also leaves registers for more of the epilogue's warps, which a shallow product needs.
    let columns = if suits_wide && work.a.view.axes[2].size >= DEEP { 256 } else { 128 };
    // With fewer tiles, a kernel of its own spreads the epilogue over more multiprocessors.
    let fills_gpu = 2 * pairs(work, columns) >= target.multiprocessors;
    let epilogue = TileEpilogue::new(work, epilogue, columns, target)
        .filter(|_| fills_gpu && can_multiply(work, target));
    Vec::from_iter(epilogue.map(|epilogue| code(work, columns, Some(epilogue), target)))
}

/// How many pairs of tiles cover the result.
fn pairs(work: &MatMul, tile_columns: usize) -> usize {
    let [rows, columns] = [1, 2].map(|axis| work.out.view.axes[axis].size);
    rows.div_ceil(2 * TILE_ROWS) * columns.div_ceil(tile_columns)
}

fn code(
    work: &MatMul,
    tile_columns: usize,
    epilogue: Option<TileEpilogue>,
    target: GpuTarget,
) -> Code {
    let [rows, columns] = [1, 2].map(|axis| work.out.view.axes[axis].size);
    let (out_bytes, static_bytes) = epilogue.as_ref().map_or((OUT_BOXES_BYTES, 0), |x| {
        (TILE_ROWS * x.pitch * work.out.dtype.bytes(), x.static_bytes())
    });
    let stage_bytes =
        (TILE_ROWS + tile_columns) * TensorMapLayout::BOX_ROW_BYTES + BARRIER_PAIR_BYTES;
    let out_bytes = out_bytes + BARRIER_PAIR_BYTES;
    let stages = (target.shared_bytes() - static_bytes - out_bytes) / stage_bytes;
    let shared_bytes = stages * stage_bytes + out_bytes;
    let mut matrices = vec![tiled(&work.out, 16)];
    let mut terms = Vec::new();
    for term @ MatMul { a, b, .. } in work.terms() {
        let runs_along_depth = !b.is_row_major();
        let b_rows = if runs_along_depth { tile_columns / 2 } else { 64 };
        matrices.extend([tiled(a, TILE_ROWS), tiled(b, b_rows)]);
        let first = work.columns_of(term).start;
        let [depth, width] = [1, 2].map(|axis| b.view.axes[axis].size);
        let is_fp8 = a.dtype.is_fp8();
        terms.push(format!("Term<{first}, {width}, {depth}, {is_fp8}, {runs_along_depth}>"));
    }
    let sizes = [
        ("ROWS", rows),
        ("COLUMNS", columns),
        ("TILE_COLUMNS", tile_columns),
        ("PARTS", epilogue.as_ref().map_or(1, |x| x.parts)),
        ("PITCH", epilogue.as_ref().map_or(0, |x| x.pitch)),
        ("BAND", BAND),
        ("STAGES", stages),
        ("SHARED_BYTES", shared_bytes),
        ("TERM_COUNT", terms.len()),
        ("IS_SCALED", usize::from(work.scale.is_some())),
    ];

    // The preprocessor cannot count, so the operands of an instruction's sums are listed here.
    let each_sum = |text: fn(usize) -> String| Vec::from_iter((0..tile_columns / 2).map(text));
    let arguments =
        epilogue.as_ref().map_or(Vec::new(), |x| Vec::from_iter(1..x.kernel.arguments.len()));
    let each_argument = |text: &dyn Fn(usize) -> String| {
        String::from_iter(arguments.iter().map(|&x| text(x) + ", "))
    };
    let declare = |x| {
        epilogue
            .as_ref()
            .map_or(String::new(), |e| format!("{} p{x}", fused::pointer_type(&e.kernel, x)))
    };
    let mut text = String::new();
    for (name, value) in [
        ("TERMS", terms.join(", ")),
        ("SHAPE", format!("\"m64n{tile_columns}\"")),
        ("NARROW", format!("{:?}", type_name(work.out.dtype))),
        ("SUM_NUMBERS", format!("{:?}", each_sum(|i| format!("%{}", i + 3)).join(", "))),
        ("SUM_OPERANDS", each_sum(|i| format!("\"+f\"(sums[{i}])")).join(", ")),
        ("EPILOGUE_PARAMETERS", each_argument(&declare) + "float* partials"),
        ("EPILOGUE_ARGUMENTS", each_argument(&|x| format!("p{x}")) + "partials"),
    ] {
        let _ = writeln!(text, "#define {name} {value}");
    }
    text += include_str!("../../../../kernels/hopper.cuh");
    text += include_str!("../../../../kernels/product.cuh");

    let blocks = 2 * pairs(work, tile_columns).min(target.multiprocessors / 2);
    let threads = PRODUCT_THREADS + epilogue.as_ref().map_or(0, |x| x.threads);
    let launch = KernelLaunch { shared_bytes, ..KernelLaunch::new(c"product", blocks, threads) };
    let mut operands = vec![ArgumentOffset::of(work.scale.as_ref().unwrap_or(&work.out))];
    operands.extend(ArgumentOffset::whole_arguments(arguments.len()));
    let mut code =
        Code { matrices, ..Code::new(prelude([work.out.dtype]), operands, vec![launch]) };
    if let Some(TileEpilogue { kernel, code: own, .. }) = epilogue {
        code.source = fused::prelude_of(&kernel);
        code.launches.extend(own.launches);
        code.workspace_bytes = own.workspace_bytes;
        let _ = writeln!(text, "namespace epilogue {{\n{}}}", own.source);
        text += include_str!("../../../../kernels/product_epilogue.cuh");
    } else {
        text += include_str!("../../../../kernels/product_plain.cuh");
    }
    text += include_str!("../../../../kernels/product.cu");
    code.source += &sized(work.out.dtype, &sizes, &text);
    code
}

/// The matrix as it lies in memory, where a column-major one is its transpose.
fn tiled(operand: &Operand, box_rows: usize) -> TiledMatrix {
    let [outer, inner] = operand.outer_and_inner();
    let tiling = TensorMapLayout {
        element_bytes: operand.dtype.bytes(),
        rows: outer.size,
        columns: inner.size,
        row_stride: outer.stride as usize,
        box_rows,
    };
    TiledMatrix { start: ArgumentOffset::of(operand), tiling }
}

fn is_aligned(operand: &Operand) -> bool {
    let [outer, _] = operand.outer_and_inner();
    let steps = operand.view.offset | outer.stride as usize;
    (steps * operand.dtype.bytes()).is_multiple_of(16)
}
