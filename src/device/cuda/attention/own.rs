//! The sizes for our own attention, which `kernels/attention.cuh` describes.

use std::fmt::Write as _;

use super::masking::sizes;
use crate::compile::{AttentionWork, Operand};
use crate::device::cuda::code::{
    ArgumentOffset, Code, GpuTarget, KernelLaunch, integers, source, type_name,
};
use crate::tensor::Scalar;

/// How many columns of sums a warp can hold. For a key there are two results.
const WIDEST_PART: usize = 256;
const MOST_ROWS: usize = 64;
/// The most keys, times their head's size, whose gradients one block's registers hold.
const MOST_OWNED_ELEMENTS: usize = 256 * 64;
const SUMMING_WARPS: usize = 16;

/// How the work is divided, and what a block holds in shared memory.
#[derive(Clone, Copy)]
struct Tiles {
    padded_size: usize,
    query_parts: usize,
    key_parts: usize,
    rows: usize,
    tile: usize,
    stages: usize,
    own_matrices: usize,
    /// Whether one block has all of a head's keys, and so can finish its queries' gradients too.
    owns_all_keys: bool,
}

impl Tiles {
    fn of(work: &AttentionWork, target: GpuTarget) -> Self {
        let [_, queries, _, size] = sizes(work);
        let length = queries.max(work.k.view.axes[1].size);
        let [query_parts, key_parts] = [1, 2].map(|results| (results * size).div_ceil(WIDEST_PART));
        let padded_size = size.next_multiple_of(16 * query_parts * key_parts);
        let own_matrices = if work.gradients.is_some() { 2 } else { 1 };
        // A tile's scores share the registers with the sums.
        let longest_tile = if own_matrices * size <= 128 { 64 } else { 32 };
        let enough = length.next_power_of_two().max(16);
        let has_one_tile = length <= longest_tile && work.k.view.axes[2].size == sizes(work)[2];
        let with = |(rows, tile, stages): (usize, usize, usize)| Self {
            padded_size,
            query_parts,
            key_parts,
            rows: rows.min(enough),
            tile: tile.min(enough),
            stages: if has_one_tile { 1 } else { stages },
            own_matrices,
            owns_all_keys: false,
        };
        let rows = work.k.view.axes[1].size.next_multiple_of(16);
        let whole = Self { rows, owns_all_keys: true, stages: 2, ..with((rows, 32, 2)) };
        let is_short = key_parts == 1 && rows * padded_size.max(64) <= MOST_OWNED_ELEMENTS;
        let whole = (work.gradients.is_some() && is_short).then_some(whole);
        let choices = [
            (MOST_ROWS, longest_tile, 2),
            (MOST_ROWS, 16, 2),
            (MOST_ROWS, 16, 1),
            (32, 16, 1),
            (16, 16, 1),
        ];
        let mut choices = whole.into_iter().chain(choices.map(with));
        choices
            .find(|x| x.shared_bytes() <= target.shared_bytes())
            .expect("the head is not too large")
    }

    fn shared_bytes(self) -> usize {
        let tokens = self.own_matrices * self.rows + 2 * self.stages * self.tile;
        let scores = if self.owns_all_keys { self.rows * (self.tile + 8) } else { 0 };
        (tokens * (self.padded_size + 8) + scores) * 2
    }

    /// How many blocks should fit on a multiprocessor, so that one's loads overlap another's products.
    fn residents(self) -> usize {
        let is_light = self.owns_all_keys && self.padded_size <= 64;
        if is_light { (256 / self.rows).max(1) } else { 1 }
    }
}

pub fn code(work: &AttentionWork, target: GpuTarget) -> Code {
    let tiles = Tiles::of(work, target);
    let [batch, queries, heads, _] = sizes(work);
    let [keys, kv_heads] = [1, 2].map(|axis| work.k.view.axes[axis].size);
    let launch = |function, tokens: usize, heads, parts| KernelLaunch {
        shared_bytes: tiles.shared_bytes(),
        ..KernelLaunch::new(
            function,
            batch * heads * tokens.div_ceil(tiles.rows) * parts,
            2 * tiles.rows,
        )
    };
    let [key, first] = work.seed.as_ref().map_or([None; 2], |seed| seed.each_ref().map(Some));
    let mut operands = Vec::from([&work.q, &work.k, &work.v].map(Some));
    operands.extend([work.bias.as_ref(), work.sinks.as_ref(), work.positions.as_ref(), key, first]);
    operands.extend([&work.out, &work.statistics].map(Some));

    let mut text = constants(work, tiles);
    text += include_str!("../../../../kernels/scalar.cuh");
    text += include_str!("../../../../kernels/mma.cuh");
    text += include_str!("../../../../kernels/attention.cuh");
    let mut launches = Vec::new();
    if let Some(gradients) = &work.gradients {
        text += include_str!("../../../../kernels/attention_backward.cu");
        operands.extend([&gradients.out, &gradients.q, &gradients.k, &gradients.v].map(Some));
        operands.push(gradients.bias.as_ref());
        if !tiles.owns_all_keys {
            launches.push(launch(c"query_gradients", queries, heads, tiles.query_parts));
        }
        launches.push(launch(c"key_gradients", keys, kv_heads, tiles.key_parts));
        if shares_bias(work) {
            let blocks = (heads * queries * keys).div_ceil(32);
            launches.push(KernelLaunch::new(c"sum_bias_gradients", blocks, 32 * SUMMING_WARPS));
        }
    } else {
        text += include_str!("../../../../kernels/attention_forward.cu");
        launches.push(launch(c"attend", queries, heads, tiles.query_parts));
    }
    let operands = operands.into_iter().map(|x| ArgumentOffset::of(x.unwrap_or(&work.q))).collect();
    let code = Code::new(source(work.q.dtype, &[], &text), operands, launches);
    Code { workspace_bytes: workspace_bytes(work), ..code }
}

pub fn workspace_bytes(work: &AttentionWork) -> usize {
    let [batch, queries, heads, _] = sizes(work);
    let sums = work.gradients.as_ref().map_or(0, |_| queries.next_multiple_of(MOST_ROWS));
    let scores = if shares_bias(work) { queries * work.k.view.axes[1].size } else { 0 };
    batch * heads * (sums * size_of::<[f32; 2]>() + scores * work.q.dtype.bytes())
}

/// Whether the gradient of a learned bias is a sum over several sequences.
fn shares_bias(work: &AttentionWork) -> bool {
    let bias = work.gradients.as_ref().and_then(|gradients| gradients.bias.as_ref());
    bias.is_some_and(|bias| bias.view.axes[0].size < sizes(work)[0])
}

fn constants(work: &AttentionWork, tiles: Tiles) -> String {
    let [batch, queries, heads, size] = sizes(work);
    let [keys, kv_heads] = [1, 2].map(|axis| work.k.view.axes[axis].size);
    let settings = work.settings;
    let gradients = work.gradients.as_ref();
    let mut text = integers(&[
        ("BATCH", batch),
        ("QUERIES", queries),
        ("PADDED_QUERIES", queries.next_multiple_of(MOST_ROWS)),
        ("KEYS", keys),
        ("HEADS", heads),
        ("KV_HEADS", kv_heads),
        ("SIZE", size),
        ("PADDED_SIZE", tiles.padded_size),
        ("QUERY_PARTS", tiles.query_parts),
        ("KEY_PARTS", tiles.key_parts),
        ("ROWS", tiles.rows),
        ("TILE", tiles.tile),
        ("STAGES", tiles.stages),
        ("RESIDENTS", tiles.residents()),
        ("SUMMING_WARPS", SUMMING_WARPS),
        ("IS_CAUSAL", settings.causal.into()),
        ("WINDOW", settings.window.map_or(keys, |window| window.min(keys))),
        ("HAS_DOCUMENTS", work.positions.is_some().into()),
        ("HAS_DROPOUT", settings.dropout.is_some().into()),
        ("HAS_BIAS", work.bias.is_some().into()),
        ("HAS_SINKS", work.sinks.is_some().into()),
        ("HAS_BIAS_GRADIENT", gradients.is_some_and(|x| x.bias.is_some()).into()),
        ("SHARES_BIAS", shares_bias(work).into()),
    ]);
    for (axis, name) in ["SEQUENCE", "HEAD", "QUERY"].into_iter().enumerate() {
        let axis = work.bias.as_ref().map(|bias| bias.view.axes[axis]).filter(|axis| axis.size > 1);
        let _ =
            writeln!(text, "constexpr i64 BIAS_{name}_STRIDE = {};", axis.map_or(0, |x| x.stride));
    }
    let [rate, gain] = settings.dropout.map_or([0.0, 1.0], |x| [x.rate.as_f64(), x.gain()]);
    let cap = settings.cap.map_or(0.0, Scalar::as_f64);
    for (name, value) in
        [("SCALE", settings.scale.as_f64()), ("CAP", cap), ("RATE", rate), ("GAIN", gain)]
    {
        let _ = writeln!(text, "constexpr float {name} = {:e}f;", value as f32);
    }
    let _ = writeln!(text, "#define OWNS_ALL_KEYS {}", u8::from(tiles.owns_all_keys));
    let _ = writeln!(text, "#define NARROW {:?}", type_name(work.q.dtype));
    text += "template <int, i64, i64, i64> struct Heads;\n";
    let mut tensors = vec![("Q", &work.q), ("K", &work.k), ("V", &work.v), ("Out", &work.out)];
    tensors.extend(
        gradients
            .into_iter()
            .flat_map(|x| [("DOut", &x.out), ("DQ", &x.q), ("DK", &x.k), ("DV", &x.v)]),
    );
    for (name, Operand { view, .. }) in tensors {
        let [sequence, token, head] = [0, 1, 2].map(|axis| view.axes[axis].stride);
        let length = view.axes[1].size;
        let _ = writeln!(text, "typedef Heads<{length}, {sequence}, {token}, {head}> {name};");
    }
    text
}
