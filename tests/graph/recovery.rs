//! Rewrites for speed against the graph as it was written.

use troupe::device::DeviceId::Cpu;
use troupe::graph::{Array, Binary, Graph, Mode, Op, Unary, Value, evaluate};
use troupe::model::onnx::OnnxModel;
use troupe::signature::Dimension;
use troupe::tensor::{DType, Scalar};

use crate::harness::{Precision, relative_error, run, with_gradients};
use crate::random::Dice;

const LEAST: f64 = f32::MIN as f64;
const TOKENS: usize = 5;

/// Scores, and which of them each kind of mask lets through.
struct Layer<'g> {
    scores: Value<'g>,
    past: Value<'g>,
    real_key: Value<'g>,
    real_query: Value<'g>,
}

type Weights = for<'g> fn(Layer<'g>) -> Value<'g>;

fn attention(weights: Weights) -> Graph {
    let graph = Graph::new();
    let [q, k, v] = ["q", "k", "v"].map(|name| {
        graph.weight(name, &[3, 2, TOKENS, 4]) * graph.input("x", &[3, 2, TOKENS, 4], DType::F32)
    });
    let scores = q.matmul(k.transpose());
    let real_key = graph.input("real", &[3, 1, 1, TOKENS], DType::Bool);
    let past = scores.index_along(3).less_or_equal(scores.index_along(2));
    let layer = Layer { scores, past, real_key, real_query: real_key.transpose() };
    graph.set_output("y", weights(layer).matmul(v));
    graph
}

fn is_fused(graph: &Graph) -> bool {
    let recovered = graph.with_attention_recovered();
    let fused = recovered.live().iter().any(|x| matches!(x.op(), Op::Attention(_)));
    assert_eq!(recovered.live().iter().any(|x| x.is_unrecoverable_attention()), !fused);
    fused
}

/// Compares outputs and gradients on a full sequence, one padded on the left, and an empty one.
fn assert_exact(graph: &Graph) {
    let reference = with_gradients(&graph.rewrite(|value| value.expansion()));
    let mut leaves = Dice::new(1).leaves(&reference);
    let real = Array::from_shape_fn(vec![3, 1, 1, TOKENS], |at| {
        Scalar::Bool(at[3] >= [0, 2, TOKENS][at[0]])
    });
    leaves.insert("real".into(), real);
    let got = run(Cpu, &graph.with_attention_recovered(), Precision::F32, &leaves);
    for (name, want) in evaluate(&reference, &leaves) {
        let error = relative_error(&got[&name], &want);
        assert!(error < 1e-4, "{name} is off by {error:.1e}:\n{graph}");
    }
}

#[test]
fn a_finite_mask_that_can_hide_a_whole_row_is_computed_as_written() {
    let forms: [Weights; 6] = [
        |x| (x.past & x.real_key).select(x.scores, LEAST).softmax(3),
        |x| (x.scores + (x.past & x.real_key).select(0.0, LEAST)).softmax(3),
        |x| (x.real_query & x.real_key).select(x.scores, LEAST).softmax(3),
        |x| (x.scores + (1.0 - (x.past & x.real_key).cast(DType::F32)) * LEAST).softmax(3),
        |x| x.past.select(x.real_key.select(x.scores, LEAST), f64::NEG_INFINITY).softmax(3),
        |x| x.past.select(LEAST, x.scores).softmax(3),
    ];
    for graph in forms.map(attention) {
        assert!(!is_fused(&graph), "{graph}");
        assert_exact(&graph);
    }
}

#[test]
fn padding_alone_or_a_constant_mask_that_leaves_a_key_is_fused_and_exact() {
    let forms: [Weights; 4] = [
        |x| (x.scores + x.real_key.select(0.0, LEAST)).softmax(3),
        |x| x.real_key.select(x.scores, LEAST).softmax(3),
        |x| x.past.select(x.scores, LEAST).softmax(3),
        |x| x.past.transpose().select(x.scores, LEAST).softmax(3),
    ];
    for graph in forms.map(attention) {
        assert!(is_fused(&graph), "{graph}");
        assert_exact(&graph);
    }
}

#[test]
fn guarded_softmaxes_and_infinite_masks_are_fused() {
    assert!(is_fused(&attention(|x| {
        let p = (x.scores + (x.past & x.real_key).select(0.0, LEAST)).softmax(3);
        p.is_nan().select(0.0, p)
    })));
    assert!(is_fused(&attention(|x| {
        (x.past & x.real_key).select(x.scores, f64::NEG_INFINITY).softmax(3)
    })));
}

#[test]
fn soft_capping_and_sinks_are_fused_and_exact() {
    fn with_sinks(scores: Value, is_shifted: bool) -> Value {
        let sinks = scores.graph().weight("sinks", &[2]).reshape(&[1, 2, 1, 1]);
        let all = Value::concat(&[scores, sinks.expand(&[3, 2, TOKENS, 1])], 3);
        let all = if is_shifted { all - all.largest(&[3]) } else { all };
        all.softmax(3).slice(3, 0..TOKENS)
    }
    let forms: [Weights; 4] = [
        |x| x.past.select((x.scores * 0.5 / 0.3).tanh() * 0.3, LEAST).softmax(3),
        |x| ((x.scores.tanh() + x.real_key.select(0.0, LEAST)) * 0.5).softmax(3),
        |x| with_sinks(x.scores + (x.past & x.real_key).select(0.0, LEAST), true),
        |x| with_sinks(x.real_key.select(x.scores.tanh(), LEAST), false),
    ];
    for graph in forms.map(attention) {
        assert!(is_fused(&graph), "{graph}");
        assert_exact(&graph);
    }
}

#[test]
fn a_quotient_that_decides_a_step_stays_a_division() {
    let divides = |reader: fn(Value) -> Value| {
        let graph = Graph::new();
        let quotient = graph.weight("w", &[2, 3]) / 41.0;
        graph.set_output("y", reader((quotient + 1.0).transpose()));
        let cheaper = graph.with_cheaper_arithmetic();
        cheaper.live().iter().any(|x| x.op() == Op::Binary(Binary::Div))
    };
    assert!(divides(|x| x.unary(Unary::Floor)));
    assert!(divides(|x| x.unary(Unary::Round)));
    assert!(divides(|x| x.binary(Binary::Rem, 2.0)));
    assert!(divides(|x| x.cast(DType::I64)));
    assert!(divides(|x| x.equal(2.0)));
    assert!(divides(|x| Value::concat(&[x, x], 0).less_or_equal(2.0)));
    assert!(!divides(|x| x.exp()));
}

#[test]
fn every_softmax_of_the_exported_transformers_becomes_attention() {
    for case in ["t5", "gpt2_legacy", "bert", "llama_opset23"] {
        let path = format!("{}/tests/zoo/{case}/model.onnx", env!("CARGO_MANIFEST_DIR"));
        let model = OnnxModel::open(path.as_ref()).unwrap();
        let shapes = model.inputs().iter().map(|input| {
            let size = |axis: &Dimension| if let Dimension::Fixed(n) = *axis { n } else { 6 };
            (input.name.clone(), input.axes.iter().flatten().map(size).collect())
        });
        let graph = model.graph(&shapes.collect(), &model.outputs()[0], Mode::Evaluation).unwrap();
        let recovered = graph.with_attention_recovered();
        let has = |wanted: fn(Op) -> bool| recovered.live().iter().any(|x| wanted(x.op()));
        assert!(has(|op| matches!(op, Op::Attention(_))), "{case}");
        assert!(!has(|op| matches!(op, Op::Softmax(_))), "{case}");
    }
}
