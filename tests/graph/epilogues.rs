//! Products whose first reader is part of their task, and products whose sides are padded.

use insta::assert_snapshot;
use troupe::device::DeviceId::Cpu;
use troupe::device::cuda;
use troupe::graph::{Graph, Unary, Value};
use troupe::tensor::DType;

use crate::gpu::{GPU, check_all};
use crate::harness::{
    Precision, assert_agrees, assert_close, compile_with_gradients, run, run_on, with_gradients,
};
use crate::random::Dice;

/// What lies between two linear layers.
#[derive(Clone, Copy, Debug)]
enum Between {
    /// With the first layer's bias.
    Gelu,
    Gated,
    /// A gate that has an adapter, of which only the second half is read again.
    AdaptedGate,
    /// Each column less its mean, as in a batch norm.
    Centred,
    /// The first layer's input, which its result could overwrite.
    Residual,
}

#[derive(Clone, Copy, Debug)]
struct Mlp {
    between: Between,
    rows: usize,
    inputs: usize,
    width: usize,
}

impl Mlp {
    fn graph(self) -> Graph {
        let Self { between, rows, inputs, width } = self;
        let graph = Graph::new();
        let x = linear(graph.input("x", &[rows, 8], DType::F32), "in", inputs).tanh();
        let halves = |whole| [0, width].map(|first| Value::slice(whole, 1, first..first + width));
        let hidden = match between {
            Between::Gelu => {
                let h = linear(x, "up", width) + graph.weight("bias", &[width]);
                h * 0.5 * ((h * 0.5f64.sqrt()).unary(Unary::Erf) + 1.0)
            }
            Between::Gated => {
                let [gate, up] = halves(linear(x, "up", 2 * width));
                gate * gate.sigmoid() * up
            }
            Between::AdaptedGate => {
                let [gate, up] = halves(linear(x, "up", 2 * width));
                (up + linear(linear(x, "a", 8), "b", width)) * gate.sigmoid()
            }
            Between::Centred => {
                let h = linear(x, "up", width);
                (h - h.sum(&[0]) / rows as f64).tanh()
            }
            Between::Residual => (linear(x, "up", inputs) + x).tanh(),
        };
        graph.set_output("y", linear(hidden, "down", inputs));
        graph
    }
}

/// It keeps its input's scale.
fn linear<'g>(x: Value<'g>, name: &str, outputs: usize) -> Value<'g> {
    let weight = x.graph().weight(name, &[outputs, x.size(1)]) / (x.size(1) as f64).sqrt();
    x.matmul(weight.transpose())
}

const KINDS: [Between; 5] =
    [Between::Gelu, Between::Gated, Between::AdaptedGate, Between::Centred, Between::Residual];

fn small(between: Between) -> Graph {
    Mlp { between, rows: 6, inputs: 16, width: 24 }.graph()
}

#[test]
fn a_products_first_reader_joins_its_task() {
    let mut text = String::new();
    for between in KINDS {
        let compiled = compile_with_gradients(&small(between), Precision::Bf16).2;
        let tasks = format!("{}{}", compiled.forward, compiled.backward);
        let joined = Vec::from_iter(tasks.lines().filter(|line| line.contains("then")));
        text += &format!("{between:?}:\n{}\n\n", joined.join("\n"));
    }
    assert_snapshot!(text);
}

#[test]
fn epilogues_agree_with_the_evaluator() {
    for between in KINDS {
        assert_agrees(Cpu, &small(between), Precision::Bf16);
        assert_agrees(Cpu, &small(between), Precision::F16);
    }
}

/// An epilogue writes while other tiles of its product still read their factors.
#[test]
fn an_epilogue_never_writes_over_a_factor() {
    let graph = Graph::new();
    let x = linear(graph.input("x", &[6, 16], DType::F32), "a", 16).tanh();
    let sum = linear(x, "b", 16) + x;
    graph.set_output("y", linear(sum, "c", 16).detach());
    let compiled = compile_with_gradients(&graph, Precision::Bf16).2;
    let task = compiled.forward.tasks.iter().rfind(|task| task.work.to_string().contains("2 in"));
    let task = task.expect("the sum is an epilogue");
    let [factor, result] = [task.arguments[0], *task.arguments.last().unwrap()];
    assert!(task.work.writes(task.arguments.len() - 1));
    assert!(factor.end() <= result.offset_bytes || result.end() <= factor.offset_bytes);
}

const UNALIGNED: Mlp = Mlp { between: Between::Gelu, rows: 7001, inputs: 196, width: 100 };

#[test]
fn large_products_have_aligned_sides() {
    let graph = UNALIGNED.graph();
    let compiled = compile_with_gradients(&graph, Precision::Bf16).2;
    let tasks = format!("{}{}", compiled.forward, compiled.backward);
    assert!(tasks.contains("matmul [1, 7001, 200]·[1, 200, 104]"), "{tasks}");
    assert!(!tasks.lines().any(|x| x.starts_with("matmul") && x.contains("100")), "{tasks}");
    let leaves = Dice::new(1).leaves(&with_gradients(&graph));
    let [got, wanted] = [Precision::Bf16, Precision::F32].map(|x| run(Cpu, &graph, x, &leaves));
    assert_close(&got, &wanted, 2e-2);
}

/// Enough tiles to fill a GPU, of each width, with sizes that end within a tile and within a band.
fn kernel_cases() -> impl Iterator<Item = (Mlp, Precision)> {
    let sizes = [(9001, 264, 328), (17_131, 72, 56)];
    let layers = KINDS.into_iter().flat_map(move |between| {
        sizes.map(|(rows, inputs, width)| Mlp { between, rows, inputs, width })
    });
    let precisions = [Precision::Bf16, Precision::Bf16, Precision::F16].into_iter().cycle();
    layers.chain([UNALIGNED]).zip(precisions)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_epilogues_agree_with_the_cpu() {
    check_all(kernel_cases(), |&(layer, precision)| {
        let graph = layer.graph();
        let leaves = Dice::new(1).leaves(&with_gradients(&graph));
        // Untimed, our own kernel is the choice.
        let mut gpu = GPU.open(1).unwrap();
        gpu.require_determinism();
        let got = run_on(gpu, &graph, precision, &leaves);
        assert_close(&got, &run(Cpu, &graph, precision, &leaves), 1e-2);
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_epilogues() {
    let compiled = Vec::from_iter(
        kernel_cases().map(|(x, precision)| compile_with_gradients(&x.graph(), precision).2),
    );
    let programs = Vec::from_iter(compiled.iter().flat_map(|x| [&x.forward, &x.backward]));
    cuda::check_kernels(&programs, 90).unwrap_or_else(|error| panic!("{error}"));
}
