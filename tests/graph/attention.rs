//! Each variant of fused attention against its expansion.

use troupe::device::DeviceId::Cpu;
use troupe::graph::{Attention, Bias, Dropout, Graph, Op, Value};
use troupe::tensor::DType;

use crate::harness::{Precision, assert_agrees};

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    pub causal: bool,
    pub mask: Mask,
    pub dropout: bool,
    pub capped: bool,
    pub sinks: bool,
    /// About what is added to every score, which changes nothing but the log-sum-exp.
    pub offset: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mask {
    None,
    /// Hides random keys, so that some causal queries see none.
    Keys,
    Pairs,
    LearnedByHead,
    LearnedByRow,
}

pub const PLAIN: Variant = Variant {
    batch: 2,
    heads: 4,
    kv_heads: 4,
    queries: 12,
    keys: 12,
    size: 8,
    causal: false,
    mask: Mask::None,
    dropout: false,
    capped: false,
    sinks: false,
    offset: 0.0,
};
const LONG: Variant = Variant { queries: 150, keys: 150, heads: 2, kv_heads: 2, size: 16, ..PLAIN };

pub const VARIANTS: [Variant; 21] = [
    PLAIN,
    Variant { causal: true, ..PLAIN },
    Variant { causal: true, kv_heads: 2, mask: Mask::Keys, ..PLAIN },
    Variant { mask: Mask::Keys, ..PLAIN },
    Variant { mask: Mask::Pairs, batch: 1, ..PLAIN },
    Variant { queries: 9, keys: 13, mask: Mask::Keys, ..PLAIN },
    Variant { mask: Mask::LearnedByHead, causal: true, queries: 9, keys: 9, ..PLAIN },
    Variant { mask: Mask::LearnedByRow, heads: 3, kv_heads: 3, ..PLAIN },
    Variant { heads: 1, kv_heads: 1, size: 5, ..PLAIN },
    Variant { dropout: true, mask: Mask::Keys, ..PLAIN },
    Variant { size: 64, ..LONG },
    Variant { queries: 64, keys: 64, mask: Mask::Keys, dropout: true, ..PLAIN },
    Variant { causal: true, kv_heads: 1, ..LONG },
    Variant { causal: true, mask: Mask::LearnedByHead, ..LONG },
    Variant { causal: true, dropout: true, ..LONG },
    Variant {
        capped: true,
        sinks: true,
        causal: true,
        queries: 270,
        keys: 270,
        kv_heads: 1,
        ..LONG
    },
    Variant { capped: true, mask: Mask::LearnedByHead, ..PLAIN },
    Variant { capped: true, mask: Mask::LearnedByHead, queries: 9, keys: 261, ..PLAIN },
    Variant { sinks: true, causal: true, kv_heads: 2, mask: Mask::Keys, ..PLAIN },
    Variant { sinks: true, queries: 64, keys: 64, dropout: true, ..PLAIN },
    Variant { sinks: true, size: 64, ..LONG },
];

impl Variant {
    /// Self-attention reads one packed projection, as most models' does.
    pub fn graph(self) -> Graph {
        let Self { batch, heads, kv_heads, queries, keys, size, .. } = self;
        let graph = Graph::new();
        let packed = |name: &str, tokens| {
            let shape = [batch, tokens, heads + 2 * kv_heads, size];
            let projection = graph.weight(&format!("{name}.weight"), &[3, shape[2] * size]);
            graph.input(name, &[batch, tokens, 3], DType::F32).matmul(projection).reshape(&shape)
        };
        let own = packed("own", queries);
        let context = if queries == keys { own } else { packed("context", keys) };
        let [k, v] =
            [heads, heads + kv_heads].map(|first| context.slice(2, first..first + kv_heads));
        let mut inputs = vec![own.slice(2, 0..heads), k, v];
        let scale = 4.0 / (size as f64).sqrt();
        if self.offset != 0.0 {
            let is_first = graph.iota(size).less(1i64);
            inputs[0] = is_first.select(8.0, inputs[0]);
            inputs[1] = is_first.select(self.offset / (8.0 * scale), inputs[1]);
        }

        let hiding = |shape: &[usize]| {
            graph.input("seen", shape, DType::Bool).select(0.0, f64::NEG_INFINITY)
        };
        let bias: Option<Value> = match self.mask {
            Mask::None => None,
            Mask::Keys => Some(hiding(&[batch, 1, 1, keys])),
            Mask::Pairs => Some(hiding(&[batch, 1, queries, keys])),
            Mask::LearnedByHead => Some(graph.weight("bias", &[1, heads, queries, keys])),
            Mask::LearnedByRow => Some(graph.weight("bias", &[batch, heads, queries, keys])),
        };
        inputs.extend(bias);
        inputs.extend(self.sinks.then(|| graph.weight("sinks", &[1, heads]) * 2.0 + 2.0));
        if self.dropout {
            inputs.extend(["key", "first"].map(|name| graph.input(name, &[], DType::I64)));
        }
        let settings = Attention {
            causal: self.causal,
            cap: self.capped.then(|| 1.5.into()),
            has_sinks: self.sinks,
            bias: bias
                .map_or(Bias::None, |x| if x.reads_weight() { Bias::Learned } else { Bias::Fixed }),
            dropout: self.dropout.then_some(Dropout { rate: 0.25.into() }),
            ..Attention::plain(scale)
        };
        graph.set_output("y", graph.apply(Op::Attention(settings), &inputs).then(Op::Part(0)));
        graph
    }
}

#[test]
fn cpu_attention_agrees_with_its_expansion() {
    for variant in VARIANTS {
        println!("{variant:?}");
        assert_agrees(Cpu, &variant.graph(), Precision::F32);
        assert_agrees(Cpu, &variant.graph(), Precision::Bf16);
        assert_agrees(Cpu, &variant.graph(), Precision::F16);
    }
}
