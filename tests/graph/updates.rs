//! Layers with low-rank updates, which are one piece of work in each direction.

use insta::assert_snapshot;
use troupe::compile::Work;
use troupe::device::DeviceId::{self, Cpu};
use troupe::device::cuda;
use troupe::graph::{Graph, Value};
use troupe::tensor::DType;

use crate::gpu::{GPU, check_all};
use crate::harness::{
    Precision, assert_agrees, assert_close, compile_with_gradients, run, run_on, with_gradients,
};
use crate::random::Dice;

/// Three layers that share a product, of which the first and the last have adapters.
#[derive(Clone, Copy, Debug)]
struct Adapted {
    rows: usize,
    inputs: usize,
    widths: [usize; 3],
    rank: usize,
}

const SMALL: Adapted = Adapted { rows: 5, inputs: 16, widths: [16, 8, 8], rank: 2 };
const FP8: Adapted = Adapted { rows: 137, inputs: 784, widths: [528, 144, 176], rank: 16 };
/// Sizes that end within a tile, a stage and an instruction; and a rank of more than one stage.
const AWKWARD: [Adapted; 6] = [
    Adapted { rows: 2, inputs: 32, widths: [16, 8, 8], rank: 8 },
    Adapted { rows: 333, inputs: 200, widths: [264, 8, 248], rank: 24 },
    Adapted { rows: 129, inputs: 328, widths: [256, 256, 72], rank: 136 },
    Adapted { rows: 18_001, inputs: 136, widths: [200, 40, 280], rank: 16 },
    Adapted { rows: 70, inputs: 64, widths: [64, 16, 16], rank: 4 },
    // No row of this one's input is aligned, so it takes a product for each term.
    Adapted { rows: 70, inputs: 60, widths: [64, 16, 16], rank: 8 },
];

fn adapter<'g>(x: Value<'g>, name: &str, rank: usize, width: usize) -> Value<'g> {
    let a = x.graph().weight(&format!("{name}.a"), &[rank, x.size(1)]);
    let b = x.graph().weight(&format!("{name}.b"), &[width, rank]);
    (x.matmul(a.transpose()) * 0.5).matmul(b.transpose())
}

impl Adapted {
    fn graph(self) -> Graph {
        let graph = Graph::new();
        let x = graph.input("x", &[self.rows, self.inputs], DType::F32);
        let whole =
            x.matmul(graph.weight("w", &[self.widths.iter().sum(), self.inputs]).transpose());
        let mut end = 0;
        for (name, width) in ["q", "k", "v"].into_iter().zip(self.widths) {
            end += width;
            let y = whole.slice(1, end - width..end);
            graph.set_output(
                name,
                if name == "k" { y } else { y + adapter(x, name, self.rank, width) },
            );
        }
        graph
    }
}

/// The products that have updates, in both passes.
fn updated(graph: &Graph, precision: Precision) -> String {
    let (_, _, compiled) = compile_with_gradients(graph, precision);
    let works = compiled.forward.tasks.iter().chain(&compiled.backward.tasks).map(|x| &x.work);
    let updated = works.filter(|work| matches!(work, Work::MatMul(x) if !x.updates.is_empty()));
    updated.map(|work| format!("{work}\n")).collect()
}

#[test]
fn adapters_join_their_layers_product_in_both_directions() {
    assert_snapshot!(updated(&SMALL.graph(), Precision::Bf16), @r"
    matmul [1, 5, 16]·[1, 16, 32] + rank 8 + rank 8, then kernel 5×16: 1 in, 1 out
    matmul [1, 5, 32]·[1, 32, 16] + rank 8 + rank 8
    ");
    for precision in [Precision::F32, Precision::Bf16, Precision::F16] {
        assert_agrees(Cpu, &SMALL.graph(), precision);
    }
}

#[test]
fn the_gradients_of_merged_layers_are_written_once() {
    let graph = Graph::new();
    let x = graph.input("x", &[5, 16], DType::F32);
    let whole = x.matmul(graph.weight("w", &[16, 24]));
    let [gate, up] = [("gate", 0..12), ("up", 12..24)]
        .map(|(name, columns)| whole.slice(1, columns) + adapter(x, name, 2, 12));
    graph.set_output("y", gate.sigmoid() * up);
    let backward = compile_with_gradients(&graph, Precision::Bf16).2.backward.to_string();
    assert!(backward.contains("kernel 5×12: 3 in, 2 out"), "{backward}");
    assert_agrees(Cpu, &graph, Precision::Bf16);
}

#[test]
fn a_product_that_is_also_read_without_its_update_keeps_its_own_value() {
    let readers: [fn(Value) -> Value; 3] = [|x| x, |x| x.slice(1, 4..12), |x| x.slice(0, 0..2)];
    for read in readers {
        let graph = Graph::new();
        let x = graph.input("x", &[5, 16], DType::F32);
        let whole = x.matmul(graph.weight("w", &[16, 16]));
        graph.set_output("y", whole.slice(1, 0..8) + adapter(x, "y", 2, 8));
        graph.set_output("base", read(whole).tanh());
        assert_agrees(Cpu, &graph, Precision::F32);
    }
}

#[test]
fn an_update_may_be_computed_from_other_columns_of_its_product() {
    let graph = Graph::new();
    let whole = graph.input("x", &[5, 16], DType::F32).matmul(graph.weight("w", &[16, 16]));
    graph.set_output("y", whole.slice(1, 0..8) + adapter(whole.slice(1, 8..16), "y", 2, 8));
    assert_agrees(Cpu, &graph, Precision::F32);
}

/// With a base of zeros, FP8's rounding is gone, and only a wrong scale could change the result.
#[test]
fn an_update_beside_an_fp8_product_keeps_the_precision_of_bf16() {
    let graph = FP8.graph();
    assert_snapshot!(updated(&graph, Precision::Fp8), @"matmul [1, 137, 784]·[1, 784, 848] in fp8 + rank 16 + rank 16");
    let mut leaves = Dice::new(1).leaves(&with_gradients(&graph));
    leaves.get_mut("w").unwrap().fill(0.0.into());
    let [got, mut wanted] = [Precision::Fp8, Precision::Bf16].map(|x| run(Cpu, &graph, x, &leaves));
    wanted.remove("∂w");
    assert_close(&got, &wanted, 5e-3);
}

#[test]
fn updates_below_the_rounding_of_their_layer_still_count() {
    assert_small_updates_count(Cpu, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_updates_below_the_rounding_of_their_layer_still_count() {
    check_all([8, 4], |&rank| assert_small_updates_count(GPU, rank));
}

/// A young adapter is far below the spacing of bf16, and must move the result by as much on average.
fn assert_small_updates_count(device: DeviceId, rank: usize) {
    let graph = Adapted { rows: 256, inputs: 64, widths: [256, 8, 8], rank }.graph();
    let mut leaves = Dice::new(1).leaves(&with_gradients(&graph));
    let b = leaves["q.b"].clone();
    let mut result = |precision, factor: f64| {
        leaves.insert("q.b".into(), b.mapv(|x| (x.as_f64() * factor).into()));
        run(device, &graph, precision, &leaves)["q"].mapv(|x| x.as_f64())
    };
    let [got, wanted] = [Precision::Bf16, Precision::F32].map(|x| result(x, 2e-4) - result(x, 0.0));
    let share = (&got * &wanted).sum() / (&wanted * &wanted).sum();
    assert!((share - 1.0).abs() < 0.1, "{share} of the update is left");
}

fn kernel_cases() -> impl Iterator<Item = (Adapted, Precision)> {
    let narrow = AWKWARD.into_iter().flat_map(|x| [(x, Precision::Bf16), (x, Precision::F16)]);
    narrow.chain([(FP8, Precision::Fp8)])
}

#[test]
#[ignore = "needs a GPU with FP8"]
fn gpu_updated_products_agree_with_the_evaluator_and_the_cpu() {
    check_all(kernel_cases(), |&(layer, precision)| {
        let graph = layer.graph();
        if layer.rows < 1000 && precision != Precision::Fp8 {
            return assert_agrees(GPU, &graph, precision);
        }
        let leaves = Dice::new(1).leaves(&with_gradients(&graph));
        // Untimed, our own kernel is the choice.
        let mut gpu = GPU.open(1).unwrap();
        gpu.require_determinism();
        let got = run_on(gpu, &graph, precision, &leaves);
        let wanted = run(Cpu, &graph, precision, &leaves);
        assert_close(&got, &wanted, 1e-2);
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_updated_products() {
    let compiled = Vec::from_iter(
        kernel_cases().map(|(x, precision)| compile_with_gradients(&x.graph(), precision).2),
    );
    let programs = Vec::from_iter(compiled.iter().flat_map(|x| [&x.forward, &x.backward]));
    cuda::check_kernels(&programs, 90).unwrap_or_else(|error| panic!("{error}"));
}
