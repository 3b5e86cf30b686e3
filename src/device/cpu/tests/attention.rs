use super::{Memory, assert_close};
use crate::compile::{AttentionGradients, AttentionWork, Work};
use crate::graph::{Attention, Bias, Dropout, random};
use crate::tensor::{DType, View};

const PLAIN: Attention = Attention::plain(0.3);
const DROPOUT: Option<Dropout> = Some(Dropout { rate: crate::tensor::Scalar::Float(0.25) });
const KEY: i64 = 0x1234_5678_9abc;
const EARLIER_SEQUENCES: usize = 5;

/// `[batch, queries, keys, heads, kv_heads, size]`.
type Sizes = [usize; 6];

/// Runs both directions. `edit` may change the bias.
fn check(settings: Attention, sizes: Sizes, bias: [usize; 3], dtype: DType, edit: fn(&mut [f64])) {
    let [batch, queries, keys, heads, kv_heads, size] = sizes;
    let mut memory = Memory::default();
    let mut tokens = |count, heads| {
        memory
            .noise(dtype, View::contiguous(&[batch, count, heads + 1, size]).slice(2, 1, 1, heads))
    };
    let [q, out, d_out, dq] = [(); 4].map(|()| tokens(queries, heads));
    let [k, v, dk, dv] = [(); 4].map(|()| tokens(keys, kv_heads));
    let [bias, d_bias] =
        [(); 2].map(|()| memory.noise(dtype, View::contiguous(&[bias[0], bias[1], bias[2], keys])));
    edit(&mut memory.values[bias.argument]);
    let seed =
        [KEY as f64, EARLIER_SEQUENCES as f64].map(|x| memory.operand(DType::I64, &[], &[x]));
    let statistics = memory.noise(DType::F32, View::contiguous(&[batch, heads, queries]));
    let mut work = AttentionWork {
        settings,
        q,
        k,
        v,
        bias: (settings.bias != Bias::None).then_some(bias),
        sinks: None,
        positions: None,
        seed: settings.dropout.map(|_| seed),
        out: out.clone(),
        statistics,
        gradients: None,
    };
    let expected = reference(&memory, &work, sizes, &memory.read(&d_out));

    let memory = memory.after(&Work::Attention(Box::new(work.clone())));
    let d_bias = (settings.bias == Bias::Learned).then_some(d_bias);
    let results = [out, dq.clone(), dk.clone(), dv.clone()].into_iter().chain(d_bias.clone());
    work.gradients = Some(AttentionGradients { out: d_out, q: dq, k: dk, v: dv, bias: d_bias });
    let memory = memory.after(&Work::Attention(Box::new(work)));
    for (index, (result, expected)) in results.zip(&expected).enumerate() {
        assert_close(&memory.read(&result), expected, dtype, (index, settings, sizes));
    }
}

/// The output, and the gradients of `q`, `k`, `v` and the bias.
fn reference(memory: &Memory, work: &AttentionWork, sizes: Sizes, d_out: &[f64]) -> [Vec<f64>; 5] {
    let ([batch, queries, keys, heads, kv_heads, size], settings) = (sizes, work.settings);
    let [q, k, v] = [&work.q, &work.k, &work.v].map(|x| memory.read(x));
    let bias = work.bias.as_ref().map_or(vec![0.0], |bias| memory.read(bias));
    let bias_view = work.bias.as_ref().map_or(View::contiguous(&[1; 4]), |bias| bias.view.clone());
    let bias_view = bias_view.expand(&[batch, heads, queries, keys]);
    let [mut out, mut dq, mut dk, mut dv, mut d_bias] =
        [&q, &q, &k, &v, &bias].map(|x| vec![0.0; x.len()]);
    let dot = |a: &[f64], b: &[f64]| a[..size].iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let add = |to: &mut [f64], x: &[f64], factor: f64| {
        to[..size].iter_mut().zip(x).for_each(|(to, x)| *to += x * factor);
    };
    let scale = settings.scale.as_f64();
    for row in 0..batch * heads * queries {
        let (sequence, head, query) = (row / queries / heads, row / queries % heads, row % queries);
        let own = ((sequence * queries + query) * heads + head) * size;
        let at = |key| ((sequence * keys + key) * kv_heads + head * kv_heads / heads) * size;
        let bias_at = |key| bias_view.position(row * keys + key);
        let seen = 0..if settings.causal { query + 1 } else { keys };
        let score = |key| dot(&q[own..], &k[at(key)..]) * scale + bias[bias_at(key)];
        let peak = seen.clone().map(score).fold(f64::NEG_INFINITY, f64::max);
        if peak == f64::NEG_INFINITY {
            continue;
        }
        let total: f64 = seen.clone().map(|key| (score(key) - peak).exp()).sum();
        let weight = |key| (score(key) - peak).exp() / total;
        let gain = |key| {
            let index = ((EARLIER_SEQUENCES * heads * queries + row) * keys + key) as i64;
            settings.dropout.map_or(1.0, |dropout| {
                let draw = f64::from(random(KEY, index));
                if draw >= dropout.rate.as_f64() { dropout.gain() } else { 0.0 }
            })
        };
        let d_weight = |key| dot(&d_out[own..], &v[at(key)..]) * gain(key);
        let mean: f64 = seen.clone().map(|key| weight(key) * d_weight(key)).sum();
        for key in seen {
            let (kept, d_score) = (weight(key) * gain(key), weight(key) * (d_weight(key) - mean));
            add(&mut out[own..], &v[at(key)..], kept);
            add(&mut dv[at(key)..], &d_out[own..], kept);
            add(&mut dq[own..], &k[at(key)..], d_score * scale);
            add(&mut dk[at(key)..], &q[own..], d_score * scale);
            d_bias[bias_at(key)] += d_score;
        }
    }
    [out, dq, dk, dv, d_bias]
}

#[test]
fn both_directions_are_right_with_every_setting() {
    for dtype in [DType::F32, DType::Bf16] {
        for (causal, dropout) in [(false, None), (false, DROPOUT), (true, None), (true, DROPOUT)] {
            let sizes = [2, 37, if causal { 37 } else { 21 }, 4, 2, 20];
            let with = |bias| Attention { causal, dropout, bias, ..PLAIN };
            check(with(Bias::None), sizes, [1; 3], dtype, |_| ());
            check(with(Bias::Fixed), sizes, [2, 1, 1], dtype, |_| ());
            check(with(Bias::Learned), sizes, [1, 4, 37], dtype, |_| ());
            check(with(Bias::Learned), sizes, [2, 4, 37], dtype, |_| ());
        }
    }
}

#[test]
fn one_token_and_hundreds_both_work() {
    for tokens in [1, 290] {
        let sizes = [1, tokens, tokens, 1, 1, 8];
        check(Attention { causal: true, ..PLAIN }, sizes, [1; 3], DType::F32, |_| ());
    }
}

#[test]
fn a_query_with_every_key_masked_stays_finite() {
    let (settings, sizes) = (Attention { bias: Bias::Fixed, ..PLAIN }, [2, 5, 5, 1, 1, 8]);
    check(settings, sizes, [2, 1, 1], DType::F32, |bias| bias[..7].fill(f64::NEG_INFINITY));
    check(settings, sizes, [2, 1, 1], DType::F32, |bias| bias[..7].fill(-3e38));
}
