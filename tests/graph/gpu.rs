//! The CUDA device against the evaluator and, at sizes that the evaluator is too slow for, the CPU.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};
use std::{iter, thread};

use troupe::compile::{Arena, PortBindings, Program, Residence, Work, compile};
use troupe::device::DeviceId::{self, Cpu};
use troupe::device::{Arenas, Device, Region, Route, TransferBuffer, cuda};
use troupe::graph::{Array, Binary, Graph, Moments, Op, Unary, Value, evaluate};
use troupe::tensor::DType::{Bf16, Bool, F32, I64};
use troupe::tensor::Scalar;

use crate::attention::{Mask, PLAIN, VARIANTS, Variant};
use crate::fusion::{classifier, feed_forward};
use crate::harness::{
    Precision, assert_agrees, compile_with_gradients, relative_error, run, with_gradients,
};
use crate::operators::larger_samples;
use crate::packing::PACKED;
use crate::random::{self, Dice, LARGE, Recipe, SMALL};
use crate::windows::narrowed;

pub const GPU: DeviceId = DeviceId::Cuda(0);
const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::Bf16, Precision::F16];
const SMOOTH: Recipe = Recipe { maxima: false, operations: 8, ..SMALL };

/// Checks the cases on many threads at once, as stages share a GPU, and names all that fail.
pub fn check_all<T: Sync + std::fmt::Debug>(
    cases: impl IntoIterator<Item = T>,
    check: impl Fn(&T) + Sync,
) {
    let cases: Vec<T> = cases.into_iter().collect();
    let queue = Mutex::new(cases.iter());
    let fails = |case: &&T| catch_unwind(AssertUnwindSafe(|| check(case))).is_err();
    let work = || iter::from_fn(|| queue.lock().unwrap().next()).filter(fails).collect::<Vec<_>>();
    let failures: Vec<_> = thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(work)).into_iter().flat_map(|x| x.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{} of {} failed: {failures:?}", failures.len(), cases.len());
}

#[test]
#[ignore = "needs a GPU"]
fn random_programs_agree_with_the_evaluator() {
    let kinds = [(SMALL, Precision::F32), (LARGE, Precision::F32), (SMOOTH, Precision::Bf16)];
    check_all((0..40).flat_map(|seed| [(seed, 0), (seed, 1), (seed, 2)]), |&(seed, kind)| {
        let (recipe, precision) = kinds[kind];
        assert_agrees(GPU, &random::graph(seed, recipe), precision);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn f16_programs_agree_with_the_evaluator() {
    check_all(0..40, |&seed| assert_agrees(GPU, &random::graph(seed, SMOOTH), Precision::F16));
}

/// Layers at sizes that reach each way of dealing a kernel to threads.
#[derive(Clone, Copy, Debug)]
enum Layer {
    FeedForward(usize, usize),
    Classifier(usize, usize),
    Norm(usize, usize),
    Activation(usize, usize),
    /// Reads all but the last few columns of aligned rows.
    Cropped(usize, usize),
    /// Column sums of rows too long to hold, in a kernel that also reduces them.
    WideSums,
    Transposed(usize, usize),
    Rotary,
    /// Sums over the pixels of each image: their number, and the channels.
    GroupNorm(usize, usize),
    /// Tokens, and how many different ones.
    Embedding(usize, usize),
    RunningTotals(usize, usize),
    /// A batch of products whose operands start at odd offsets.
    Products(usize),
}

const LAYERS: [Layer; 29] = [
    Layer::FeedForward(4400, 128),
    Layer::Classifier(140, 50304),
    Layer::Classifier(9, 50257),
    Layer::Classifier(5, 128_256),
    Layer::Norm(4401, 768),
    Layer::Norm(900, 4096),
    Layer::Norm(300, 8191),
    Layer::Norm(70_001, 24),
    Layer::Activation(1203, 3072),
    Layer::Activation(3, 700_001),
    Layer::Activation(500_000, 3),
    Layer::Cropped(1500, 1027),
    Layer::Cropped(150, 20_005),
    Layer::WideSums,
    Layer::Cropped(1, 2_000_003),
    Layer::Transposed(1032, 2056),
    Layer::Transposed(333, 77),
    Layer::Rotary,
    Layer::GroupNorm(3137, 24),
    Layer::GroupNorm(2, 4104),
    Layer::Embedding(8192, 1000),
    Layer::Embedding(8192, 1),
    Layer::Embedding(20_001, 3),
    Layer::Embedding(257, 40),
    Layer::RunningTotals(3, 5000),
    Layer::RunningTotals(700, 33),
    Layer::Products(1),
    Layer::Products(6),
    Layer::Products(70_000),
];

impl Layer {
    fn graph(self) -> Graph {
        let graph = Graph::new();
        // Gathering puts the values in memory, and in bf16 if the graph is, as a product would.
        let stored = |name: &str, shape: &[usize]| {
            graph.weight(name, shape).gather(0, graph.iota(shape[0]).flip(0))
        };
        let y = match self {
            Self::FeedForward(rows, width) => return feed_forward(rows, width),
            Self::Classifier(rows, classes) => return classifier(rows, 8, classes),
            Self::Norm(rows, width) => {
                let [gain, shift] = ["gain", "shift"].map(|name| graph.weight(name, &[width]));
                let x = stored("x", &[rows, width]) + stored("skip", &[rows, width]);
                x.standardise(&[1], 1e-5) * gain + shift
            }
            Self::Activation(rows, width) => {
                let x = stored("x", &[rows, width]) + graph.weight("bias", &[width]);
                x * x.sigmoid() / (2.0 + x.tanh())
            }
            Self::Cropped(rows, width) => {
                let x = stored("x", &[rows, width.next_multiple_of(8)]).slice(1, 0..width);
                graph.set_output("peaks", x.detach().largest(&[1]));
                (x * x).mean(&[0]) + x.log_sum_exp(&[1]).mean(&[0])
            }
            Self::WideSums => {
                let x = stored("x", &[200, 8190]) * stored("y", &[200, 8190]);
                let gains = ["a", "b", "c", "d", "e"].map(|name| graph.weight(name, &[8190]));
                gains.into_iter().fold(x, |x, gain| (x + gain).tanh()).rms_normalise(&[1], 1e-5)
            }
            Self::Transposed(rows, width) => stored("x", &[rows, width]).transpose().tanh(),
            Self::Rotary => {
                let x = stored("x", &[2, 300, 12, 64]).slice(2, 0..8);
                let angle = graph.input("angle", &[300, 1, 64], F32) * 100.0;
                let turned = Value::concat(&[-x.slice(3, 32..64), x.slice(3, 0..32)], 3);
                x * angle.unary(Unary::Cos) + turned * angle.unary(Unary::Sin)
            }
            Self::GroupNorm(pixels, channels) => {
                let x = stored("x", &[5, pixels, channels]);
                let affine = ["gain", "shift"].map(|name| graph.weight(name, &[channels]));
                Moments::along(x, &[1]).pooled(4).normalise(x, affine, 1e-5).tanh()
            }
            Self::Embedding(tokens, kinds) => {
                let ids = graph.input("ids", &[tokens], I64) % kinds as i64 - 1;
                graph.weight("table", &[1000, 72]).gather(0, ids)
            }
            Self::RunningTotals(rows, width) => stored("x", &[rows, width]).cumulative_sum(1),
            Self::Products(batch) => {
                let a = stored("a", &[batch, 3, 9]).slice(2, 1..8);
                a.matmul(stored("b", &[batch, 5, 10]).slice(2, 3..10).transpose())
            }
        };
        graph.set_output("y", y);
        graph
    }
}

#[test]
#[ignore = "needs a GPU"]
fn large_layers_agree_with_the_cpu() {
    assert_agree_with_the_cpu(&LAYERS);
}

/// One band of rows to a block, and several. Small enough to run under compute-sanitizer.
#[test]
#[ignore = "needs a GPU"]
fn column_sums_of_rows_that_do_not_fill_a_block_agree_with_the_cpu() {
    let sizes = [(17, 768), (31, 256), (2001, 63), (1075, 127), (301, 24)];
    assert_agree_with_the_cpu(&sizes.map(|(rows, width)| Layer::Norm(rows, width)));
}

fn assert_agree_with_the_cpu(layers: &[Layer]) {
    let cases = layers.iter().flat_map(|&layer| PRECISIONS.map(|precision| (layer, precision)));
    check_all(cases, |&(layer, precision)| {
        let graph = layer.graph();
        let leaves = Dice::new(1).leaves(&with_gradients(&graph));
        let [got, want] = [GPU, Cpu].map(|device| run(device, &graph, precision, &leaves));
        let tolerance = if precision == Precision::F32 { 2e-5 } else { 1e-2 };
        for (name, want) in want {
            let error = relative_error(&got[&name], &want);
            assert!(error < tolerance, "{layer:?}: {name} is off by {error:.1e} in {precision:?}");
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn sums_repeat_bit_for_bit() {
    check_all([Layer::Norm(4401, 768), Layer::Embedding(20_001, 3)], |layer| {
        let graph = layer.graph();
        let leaves = Dice::new(1).leaves(&with_gradients(&graph));
        let [first, second] = [(); 2].map(|()| run(GPU, &graph, Precision::F32, &leaves));
        assert!(first == second);
    });
}

/// Each operation on every pair of awkward numbers.
fn edge_cases() -> (Graph, BTreeMap<String, Array>) {
    use Binary::*;
    let floats = [0.0, 1.0, -2.5, 3.5, 1e30f32, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let integers = [0, 1, -1, 7, -3, 1 << 40, i64::MAX, i64::MIN];
    let (graph, mut leaves) = (Graph::new(), BTreeMap::new());
    let mut pair = |values: [Scalar; 8]| {
        [[8, 1], [1, 8]].map(|shape| {
            let name = format!("x{}", leaves.len());
            leaves.insert(name.clone(), Array::from_shape_vec(&shape[..], values.into()).unwrap());
            graph.input(&name, &shape, values[0].dtype()).expand(&[8, 8])
        })
    };
    let [x, y] = pair(floats.map(|x| Scalar::Float(x.into())));
    let [m, n] = pair(integers.map(Scalar::Int));
    let shared = [Add, Sub, Mul, Div, Rem, Pow, Max, Min, Less, LessOrEqual, Equal];
    let mut results = Vec::from(shared.map(|op| x.binary(op, y)));
    results.extend(shared.into_iter().chain([And, Or, Xor, Random]).map(|op| m.binary(op, n)));
    results.extend([x.cast(I64), x.cast(Bool), m.cast(F32), m.cast(Bool), m.abs(), -m]);
    results.extend([x.unary(Unary::Round), x.sigmoid(), x.tanh(), x.log(), y.largest(&[1])]);
    results.extend([m.index_along(1).less(m), m.less_or_equal(m.index_along(1)), n.largest(&[1])]);
    results.extend([x.gather(0, n.slice(0, 0..1)), m.gather(0, n.slice(0, 0..1))]);
    results.push(m.scatter_add(m.slice(1, 0..1).squeeze(1), 3));
    for (index, result) in results.into_iter().enumerate() {
        graph.set_output(format!("{index}: {:?}", result.op()), result.detach());
    }
    (graph, leaves)
}

#[test]
#[ignore = "needs a GPU"]
fn edge_cases_mean_what_the_evaluator_says() {
    let (graph, mut leaves) = edge_cases();
    let wanted = evaluate(&graph, &leaves);
    for (name, array) in Dice::new(1).leaves(&with_gradients(&graph)) {
        leaves.entry(name).or_insert(array);
    }
    let got = run(GPU, &graph, Precision::F32, &leaves);
    let same = |got: &Scalar, want: &Scalar| match (*got, *want) {
        (Scalar::Float(got), Scalar::Float(want)) => {
            let (got, want) = (got as f32, want as f32);
            got == want || (got.is_nan() && want.is_nan()) || (got / want - 1.0).abs() < 1e-6
        }
        _ => got == want,
    };
    check_all(wanted.keys(), |&name| {
        let (got, want) = (&got[name], &wanted[name]);
        assert!(got.iter().zip(want).all(|(a, b)| same(a, b)), "{name}:\n{got}\nis not\n{want}");
    });
}

fn refusal(graph: &Graph) -> Option<String> {
    let attention = graph.live().into_iter().find(|value| matches!(value.op(), Op::Attention(_)));
    GPU.refuses_attention(attention.unwrap())
}

#[test]
fn attention_that_cannot_be_fused_is_refused_with_the_reason() {
    let reason = |variant: Variant| refusal(&variant.graph().in_precision(Bf16));
    assert_eq!(reason(PLAIN), None);
    assert!(refusal(&PLAIN.graph()).unwrap().contains("f32"));
    assert!(reason(Variant { size: 12, ..PLAIN }).unwrap().contains("this layer's is 12"));
    assert!(reason(Variant { size: 520, ..PLAIN }).unwrap().contains("up to 512"));
}

/// Short rows, large heads and a bias for each head go to our own kernels, and the rest to cuDNN.
fn fused_variants() -> impl Iterator<Item = Variant> {
    const ONE: Variant = Variant { batch: 1, heads: 2, kv_heads: 1, ..PLAIN };
    let more = [
        Variant { queries: 2, keys: 2, batch: 1, heads: 1, kv_heads: 1, ..PLAIN },
        Variant { queries: 1, keys: 140, ..PLAIN },
        Variant { queries: 70, keys: 70, size: 128, kv_heads: 2, causal: true, ..PLAIN },
        Variant { queries: 130, keys: 67, size: 40, mask: Mask::LearnedByHead, ..PLAIN },
        Variant { queries: 128, keys: 128, size: 64, mask: Mask::Keys, ..PLAIN },
        Variant { kv_heads: 2, mask: Mask::LearnedByRow, ..PLAIN },
        Variant { batch: 19, queries: 49, keys: 49, size: 32, mask: Mask::LearnedByHead, ..ONE },
        Variant { queries: 75, keys: 75, size: 256, causal: true, ..ONE },
        Variant { queries: 20, keys: 70, size: 136, mask: Mask::Keys, ..ONE },
        Variant { queries: 67, keys: 67, size: 512, causal: true, ..ONE },
        Variant { queries: 131, keys: 131, size: 128, causal: true, mask: Mask::Keys, ..ONE },
        Variant { queries: 140, keys: 13, mask: Mask::Pairs, ..PLAIN },
        // The most keys that one block can own, and one more.
        Variant { queries: 70, keys: 256, size: 64, mask: Mask::LearnedByHead, ..ONE },
        Variant { queries: 70, keys: 257, size: 64, mask: Mask::LearnedByHead, ..ONE },
    ];
    // cuDNN draws other masks than the expansion does.
    let is_comparable = |x: &Variant| x.size.is_multiple_of(8) && (!x.dropout || x.keys <= 128);
    VARIANTS.into_iter().chain(more).filter(is_comparable)
}

#[test]
#[ignore = "needs a GPU"]
fn fused_attention_agrees_with_its_expansion() {
    check_all(fused_variants(), |variant| {
        assert_agrees(GPU, &variant.graph(), Precision::Bf16);
        assert_agrees(GPU, &variant.graph(), Precision::F16);
    });
}

/// Hopper's backward kernel reads past the last key at some lengths, unless it is told them.
#[test]
#[ignore = "needs a GPU"]
fn attention_whose_scores_are_all_very_low_has_finite_gradients() {
    let low = Variant { offset: -120.0, heads: 2, kv_heads: 2, size: 64, ..PLAIN };
    let masks = [Mask::None, Mask::Keys, Mask::Pairs, Mask::LearnedByHead];
    let mut variants = Vec::new();
    for (keys, mask) in [64, 100, 192].into_iter().flat_map(|keys| masks.map(|mask| (keys, mask))) {
        variants.push(Variant { queries: keys, keys, mask, ..low });
    }
    variants.extend(masks.map(|mask| Variant { queries: 64, keys: 64, causal: true, mask, ..low }));
    variants.push(Variant { queries: 130, keys: 64, mask: Mask::Keys, kv_heads: 1, ..low });
    variants.push(Variant { queries: 64, keys: 128, mask: Mask::Keys, ..low });
    variants.push(Variant { queries: 2, keys: 128, ..low });
    check_all(variants, |variant| assert_agrees(GPU, &variant.graph(), Precision::Bf16));
}

/// cuDNN draws its own masks. With the identity for values, the output shows which it drew.
#[test]
#[ignore = "needs a GPU"]
fn attention_dropout_keeps_its_masks_across_passes_and_micro_batches() {
    use troupe::graph::{Attention, Dropout};
    const SIZE: usize = 32;
    const QUERIES: usize = 136;
    let model = |batch, fused: bool| {
        let graph = Graph::new();
        let [q, k, v] = [("q", QUERIES), ("k", SIZE), ("v", SIZE)]
            .map(|(name, tokens)| graph.weight(name, &[batch, tokens, 3, SIZE]));
        let [key, first] = ["key", "first"].map(|name| graph.input(name, &[], I64));
        let dropout = Some(Dropout { rate: 0.25.into() });
        let settings = Attention { dropout, ..Attention::plain(0.5) };
        let y = if fused {
            graph.apply(Op::Attention(settings), &[q, k, v, key, first]).then(Op::Part(0))
        } else {
            let [q, k, v, kept] =
                [q, k, v, graph.input("kept", &q.shape(), Bool)].map(|x| x.permute(&[0, 2, 1, 3]));
            let weights = (q.matmul(k.transpose()) * 0.5).softmax(3);
            kept.select(weights / 0.75, 0.0).matmul(v).permute(&[0, 2, 1, 3])
        };
        graph.set_output("y", y);
        graph
    };
    let leaves = |batch, key: i64, first: i64| {
        let mut leaves = Dice::new(1).leaves(&with_gradients(&model(batch, true)));
        for (name, x) in [("key", key), ("first", first)] {
            leaves.insert(name.into(), Array::from_elem(&[][..], x.into()));
        }
        leaves
    };
    let mask = |batch, key, first| {
        let mut leaves = leaves(batch, key, first);
        let identity = leaves.get_mut("v").unwrap().indexed_iter_mut();
        identity.for_each(|(at, x)| *x = Scalar::Float((at[1] == at[3]).into()));
        let results = run(GPU, &model(batch, true), Precision::Bf16, &leaves);
        results["y"].iter().map(|x| x.cast(Bool)).collect::<Vec<_>>()
    };
    let whole = mask(2, 5, 0);
    let kept = whole.iter().filter(|x| x.as_bool()).count() as f64 / whole.len() as f64;
    assert!((kept - 0.75).abs() < 0.02, "{kept} of the weights were kept");
    assert!([mask(1, 5, 0), mask(1, 5, 1)].concat() == whole);
    assert!(mask(2, 5 ^ (1 << 40), 0) != whole && mask(2, 6, 0) != whole);

    let mut leaves = leaves(2, 5, 0);
    leaves.insert("kept".into(), Array::from_shape_vec(leaves["q"].shape(), whole).unwrap());
    let got = run(GPU, &model(2, true), Precision::Bf16, &leaves);
    let reference = with_gradients(&model(2, false).rewrite(|value| value.expansion()));
    for (name, want) in evaluate(&reference, &leaves) {
        let error = relative_error(&got[&name], &want);
        assert!(error < 2e-2, "{name} is off by {error:.1e}");
    }
}

fn allocate(device: &mut dyn Device, bytes: usize) -> Region {
    Region { buffer: device.allocate(bytes).unwrap(), offset_bytes: 0, bytes }
}

fn read(device: &mut dyn Device, region: Region) -> Vec<u8> {
    let mut bytes = vec![0; region.bytes];
    device.download(region, &mut bytes).unwrap();
    bytes
}

fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    (0..bytes).map(|i| ((i + seed).wrapping_mul(0x9e37_79b9) >> 24) as u8).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn copies_of_any_size_survive_the_staging_ring() {
    let mut device = GPU.open(1).unwrap();
    let sizes = [0, 1, 5_000_001, 100_000_007, 300, 9_000_000].repeat(2);
    let regions: Vec<_> = sizes.iter().map(|&bytes| allocate(&mut *device, bytes)).collect();
    assert!(read(&mut *device, regions[2]).iter().all(|&byte| byte == 0));
    let patterns: Vec<_> = sizes.iter().enumerate().map(|(i, &bytes)| pattern(i, bytes)).collect();
    for (&region, bytes) in regions.iter().zip(&patterns) {
        device.upload(bytes, region).unwrap();
    }
    for (&region, bytes) in regions.iter().zip(&patterns).rev() {
        assert!(read(&mut *device, region) == *bytes);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_transfer_buffer_is_refilled_only_once_it_has_been_emptied() {
    const BYTES: usize = 6_000_001;
    const TRIPS: usize = 12;
    let halves = |whole: Region| {
        [Region { bytes: 77, ..whole }, Region { offset_bytes: 77, bytes: BYTES - 77, ..whole }]
    };
    for (from, to) in [(GPU, GPU), (Cpu, GPU), (GPU, Cpu)] {
        for &route in Route::between(from, to) {
            let ((send, receive), (give_back, take_back)) = (mpsc::channel(), mpsc::channel());
            give_back.send(TransferBuffer::new(route, from, to, BYTES).unwrap()).unwrap();
            let sender = thread::spawn(move || {
                let mut device = from.open(1).unwrap();
                let regions = [(); TRIPS].map(|()| allocate(&mut *device, BYTES));
                for (trip, &region) in regions.iter().enumerate() {
                    device.upload(&pattern(trip, BYTES), region).unwrap();
                }
                for (region, mut transfer_buffer) in regions.into_iter().zip(&take_back) {
                    device.pack(&halves(region), &mut transfer_buffer).unwrap();
                    send.send(transfer_buffer).unwrap();
                }
                take_back
            });
            let mut device = to.open(1).unwrap();
            let regions = [(); TRIPS].map(|()| allocate(&mut *device, BYTES));
            for (region, mut transfer_buffer) in regions.into_iter().zip(receive) {
                device.unpack(&mut transfer_buffer, &[region]).unwrap();
                give_back.send(transfer_buffer).unwrap();
            }
            for (trip, region) in regions.into_iter().enumerate() {
                let arrived = read(&mut *device, region) == pattern(trip, BYTES);
                assert!(arrived, "trip {trip} from {from} to {to} by {route:?}");
            }
            sender.join().unwrap();
        }
    }
}

/// Sums 2³¹ and more elements, so positions need 64 bits.
fn vast_sum() -> (Graph, [usize; 2]) {
    let (graph, shape) = (Graph::new(), [(1 << 19) + 8, 4096]);
    graph.set_output("y", graph.input("x", &shape, Bf16).sum(&[1]));
    (graph, shape)
}

#[test]
#[ignore = "needs a GPU"]
fn a_run_reaches_past_32_bits_and_is_timed() {
    let (graph, [rows, columns]) = vast_sum();
    let compiled = compile(&graph, &PortBindings::new());
    let mut device = GPU.open(1).unwrap();
    let mut arenas = Arenas::default();
    for arena in [Arena::Slot, Arena::Scratch] {
        arenas[(arena, Residence::Device)] =
            Some(device.allocate(compiled.bytes_used(arena, Residence::Device)).unwrap());
    }
    let tail = |name: &str, total: usize, bytes| {
        arenas.region(compiled.places[&name.into()].part(total - bytes, bytes))
    };
    let programs = device.load(&[&compiled.forward, &Program::default()]).unwrap();
    let bound = [0, 1].map(|index| device.bind(programs[index], &arenas).unwrap());
    device
        .upload(&half::bf16::from_f32(3.0).to_le_bytes(), tail("x", 2 * rows * columns, 2))
        .unwrap();
    device.run(bound[1]).unwrap();
    device.run(bound[0]).unwrap();
    assert_eq!(read(&mut *device, tail("y", 4 * rows, 4)), 3f32.to_le_bytes());
    let intervals = Vec::from_iter(device.take_intervals().unwrap());
    let [empty, sum] = &intervals[..] else { panic!("{intervals:?}") };
    assert!(empty.end <= sum.start && sum.start < sum.end, "{intervals:?}");
    assert_eq!(device.take_intervals().unwrap().len(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn running_out_of_memory_says_how_much_was_asked_for_and_is_free() {
    let mut device = GPU.open(1).unwrap();
    let error = device.allocate(1 << 42).unwrap_err().to_string();
    assert!(error.contains("4.00 TiB more is needed") && error.contains("is free"), "{error}");
    assert!(device.allocate(1).is_ok());
}

#[test]
fn a_gpu_that_does_not_exist_is_an_error() {
    assert!(DeviceId::Cuda(4096).open(1).is_err());
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kind_of_kernel() {
    let layers = LAYERS.into_iter().zip(PRECISIONS.into_iter().cycle());
    let mut cases: Vec<_> = layers.map(|(layer, precision)| (layer.graph(), precision)).collect();
    cases.extend((0..6).map(|seed| (random::graph(seed, LARGE), PRECISIONS[seed as usize % 3])));
    cases.push((Variant { dropout: true, keys: 64, ..PLAIN }.graph(), Precision::Bf16));
    cases.extend(larger_samples().map(|sample| sample.graph).zip(PRECISIONS.into_iter().cycle()));
    cases.extend([Precision::Bf16, Precision::F16].map(|precision| (PACKED.graph(), precision)));
    cases.extend(
        crate::windows::pools()
            .step_by(5)
            .zip(PRECISIONS.into_iter().cycle())
            .map(|(case, precision)| (narrowed(&case.graph(), precision), precision)),
    );
    cases.extend([edge_cases().0, vast_sum().0].map(|graph| (graph, Precision::F32)));
    let compiled: Vec<_> = cases
        .iter()
        .map(|(graph, precision)| compile_with_gradients(graph, *precision).2)
        .collect();
    let programs: Vec<_> = compiled.iter().flat_map(|x| [&x.forward, &x.backward]).collect();
    for architecture in [75, 80, 90] {
        cuda::check_kernels(&programs, architecture).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_our_attention_and_depthwise_convolutions_for_each_architecture() {
    let attention = fused_variants().step_by(3).map(Variant::graph).chain([PACKED.graph()]);
    let graphs = attention.chain(crate::windows::DEPTHWISE.iter().take(2).map(|case| case.graph()));
    let narrow = [Precision::Bf16, Precision::F16].into_iter().cycle();
    let mut own = Program::default();
    for (graph, precision) in graphs.zip(narrow) {
        let compiled = compile_with_gradients(&graph, precision).2;
        own.tasks.extend(compiled.forward.tasks.into_iter().chain(compiled.backward.tasks));
    }
    own.tasks.retain(|task| matches!(task.work, Work::Attention(_) | Work::Convolution(_)));
    for architecture in [80, 89, 90, 100, 120] {
        cuda::check_kernels(&[&own], architecture).unwrap_or_else(|error| panic!("{error}"));
    }
}
