//! Differentiating and compiling a model like GPT-2, at two depths: `cargo bench --bench compile`.
//!
//! Blocks a second should not fall with depth. A device prepares each different work once, so the
//! count of those, which is printed, should not grow.

use std::collections::HashSet;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use troupe::compile::{Compiled, Pass, PortBinding, PortBindings, compile};
use troupe::graph::{Graph, Op, Value, gradients};
use troupe::tensor::DType;

const ROWS: usize = 8;
const TOKENS: usize = 1024;
const WIDTH: usize = 768;
const HEADS: usize = 12;
const VOCABULARY: usize = 50_304;
const DROPOUT: f64 = 0.1;

criterion_group!(name = benches; config = Criterion::default().sample_size(10); targets = depths);
criterion_main!(benches);

fn depths(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("differentiate and compile");
    group.sampling_mode(SamplingMode::Flat);
    for blocks in [12, 120] {
        let model = model(blocks);
        let Compiled { forward, backward, .. } = with_backward_pass(&model);
        let tasks = || forward.tasks.iter().chain(&backward.tasks);
        let works: HashSet<_> = tasks().map(|task| &task.work).collect();
        println!("{blocks} blocks: {} tasks, {} different works", tasks().count(), works.len());
        group.throughput(Throughput::Elements(blocks.into()));
        group.bench_function(format!("{blocks} blocks"), |bencher| {
            bencher.iter(|| with_backward_pass(&model));
        });
    }
}

fn with_backward_pass(model: &Graph) -> Compiled {
    let (graph, mut ports) = (model.clone(), PortBindings::new());
    let seed = (graph.output("loss"), graph.scalar(1.0));
    for (weight, gradient) in gradients(&[seed], |x| matches!(x.op(), Op::Weight(_))) {
        let Op::Weight(weight) = weight.op() else { unreachable!("only weights are wanted") };
        let port = weight.port.gradient();
        graph.set_output(port.clone(), gradient);
        ports.insert(port, PortBinding { pass: Pass::Backward, ..PortBinding::default() });
    }
    compile(&graph, &ports)
}

/// After the rewrites that training in bf16 makes.
fn model(blocks: u32) -> Graph {
    let graph = Graph::new();
    let [ids, labels] = ["ids", "labels"].map(|x| graph.input(x, &[ROWS, TOKENS], DType::I64));
    let table = graph.weight("tokens", &[VOCABULARY, WIDTH]);
    let embedded = table.gather(0, ids) + graph.weight("positions", &[TOKENS, WIDTH]);
    let x = (0..blocks).fold(embedded.dropout(DROPOUT, 3 * blocks), block);
    let logits = norm(x, "norm").matmul(table.transpose());
    graph.set_output("loss", logits.cross_entropy(labels, None).total());
    let keyed = graph.with_keyed_dropout(ROWS, || None);
    keyed.optimized().in_precision(DType::Bf16)
}

fn block(x: Value, index: u32) -> Value {
    let name = |part| format!("{index}.{part}");
    let drop = |x, site| Value::dropout(x, DROPOUT, 3 * index + site);
    let projected = linear(norm(x, &name("norm_1")), &name("qkv"), 3 * WIDTH);
    let [q, k, v] = [0, 1, 2].map(|i| {
        let part = projected.slice(2, i * WIDTH..(i + 1) * WIDTH);
        part.reshape(&[ROWS, TOKENS, HEADS, WIDTH / HEADS]).permute(&[0, 2, 1, 3])
    });
    let scores = q.matmul(k.transpose()) * 0.125;
    let seen = scores.index_along(3).less_or_equal(scores.index_along(2));
    let weights = (scores + seen.select(0.0, f64::NEG_INFINITY)).softmax(3);
    let mixed = drop(weights, 0).matmul(v).permute(&[0, 2, 1, 3]).reshape(&x.shape());
    let x = x + drop(linear(mixed, &name("out"), WIDTH), 1);

    let h = linear(norm(x, &name("norm_2")), &name("up"), 4 * WIDTH);
    let gelu = 0.5 * h * (1.0 + ((h + 0.044715 * h.pow(3.0)) * 0.797885).tanh());
    x + drop(linear(gelu, &name("down"), WIDTH), 2)
}

fn linear<'g>(x: Value<'g>, name: &str, width: usize) -> Value<'g> {
    let weight = |part, shape: &[usize]| x.graph().weight(&format!("{name}.{part}"), shape);
    x.matmul(weight("weight", &[x.size(2), width])) + weight("bias", &[width])
}

fn norm<'g>(x: Value<'g>, name: &str) -> Value<'g> {
    let weight = |part| x.graph().weight(&format!("{name}.{part}"), &[WIDTH]);
    x.standardise(&[2], 1e-5) * weight("gain") + weight("shift")
}
