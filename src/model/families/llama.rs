//! Llama and its relatives: RMS norms, rotary positions, grouped heads and a gated MLP.

use serde_json::Value as Json;

use super::architecture::{Architecture, Decoder, LAYER_LIMIT, deviation};
use super::blocks::{ACTIVATIONS, Activation, Module, SILU, split_heads};
use super::config::Config;
use super::error::Result;
use super::rotary::{Rotary, Rotations};
use crate::graph::Value;

const EMBEDDING: &str = "embed_tokens";

pub fn llama(config: &Config) -> Result<Architecture> {
    let bias = config.flag("attention_bias", false)?;
    let mlp_bias = config.flag("mlp_bias", false)?;
    Llama::read(config, LlamaVariant { qkv_bias: bias, output_bias: bias, mlp_bias, ..LLAMA })
}

pub fn mistral(config: &Config) -> Result<Architecture> {
    let variant = LlamaVariant {
        inner_width: 14336,
        positions: 131_072,
        kv_heads: Some(8),
        windows_from: Some(0),
        ..LLAMA
    };
    Llama::read(config, variant)
}

pub fn qwen2(config: &Config) -> Result<Architecture> {
    Llama::read(config, LlamaVariant { qkv_bias: true, ..qwen(config)? })
}

pub fn qwen3(config: &Config) -> Result<Architecture> {
    let bias = config.flag("attention_bias", false)?;
    let variant = LlamaVariant { head_size: Some(128), norms_heads: true, ..qwen(config)? };
    Llama::read(config, LlamaVariant { qkv_bias: bias, output_bias: bias, ..variant })
}

fn qwen(config: &Config) -> Result<LlamaVariant> {
    let first = config.get("max_window_layers", "a whole number", Json::as_u64)?.unwrap_or(28);
    let windows_from = config.flag("use_sliding_window", false)?.then_some(first as usize);
    Ok(LlamaVariant {
        vocabulary: 151_936,
        inner_width: 22016,
        positions: 32768,
        kv_heads: Some(32),
        windows_from,
        ..LLAMA
    })
}

/// How Llama's relatives differ: in their layers, and in the defaults of some sizes.
#[derive(Clone, Copy)]
struct LlamaVariant {
    qkv_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    /// Whether each head of the queries and keys has an RMS norm.
    norms_heads: bool,
    /// The first layer with a sliding window, unless `layer_types` says otherwise.
    windows_from: Option<usize>,
    vocabulary: usize,
    inner_width: usize,
    positions: usize,
    kv_heads: Option<usize>,
    head_size: Option<usize>,
}

const LLAMA: LlamaVariant = LlamaVariant {
    qkv_bias: false,
    output_bias: false,
    mlp_bias: false,
    norms_heads: false,
    windows_from: None,
    vocabulary: 32000,
    inner_width: 11008,
    positions: 2048,
    kv_heads: None,
    head_size: None,
};

struct Llama {
    variant: LlamaVariant,
    vocabulary: usize,
    padding_token: Option<usize>,
    width: usize,
    inner_width: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    /// Each layer's sliding window.
    windows: Vec<Option<usize>>,
    rotary: Rotary,
    activation: Activation,
    epsilon: f64,
    attention_dropout: f64,
    deviation: f64,
}

impl Llama {
    fn read(config: &Config, variant: LlamaVariant) -> Result<Architecture> {
        const KV_HEADS: &str = "num_key_value_heads";
        let vocabulary = config.size("vocab_size", variant.vocabulary)?;
        let width = config.size("hidden_size", 4096)?;
        let heads = config.size("num_attention_heads", 32)?;
        let usual_kv_heads = variant.kv_heads.filter(|_| !config.is_null(KV_HEADS));
        let kv_heads = config.size(KV_HEADS, usual_kv_heads.unwrap_or(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(config.wrong(KV_HEADS, &format!("a divisor of the {heads} heads")));
        }
        let head_size = config.size("head_dim", variant.head_size.unwrap_or(width / heads))?;
        if head_size == 0 || !head_size.is_multiple_of(2) {
            let needed = "even; its default is `hidden_size / num_attention_heads`";
            return Err(config.wrong("head_dim", needed));
        }
        let positions = config.length("max_position_embeddings")?.unwrap_or(variant.positions);
        let model = Self {
            variant,
            vocabulary,
            padding_token: padding_token(config, vocabulary as i64)?,
            width,
            inner_width: config.size("intermediate_size", variant.inner_width)?,
            heads,
            kv_heads,
            head_size,
            windows: windows(config, variant.windows_from)?,
            rotary: Rotary::read(config, head_size, positions)?,
            activation: config.choice("hidden_act", ACTIVATIONS)?.unwrap_or(SILU),
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
            attention_dropout: config.rate("attention_dropout", 0.0)?,
            deviation: deviation(config)?,
        };
        Ok(Architecture {
            prefix: "model",
            embedding: EMBEDDING,
            is_tied: config.flag("tie_word_embeddings", false)?,
            vocabulary,
            position_limit: model.rotary.position_limit,
            deviation: model.deviation,
            decoder: Box::new(model),
        })
    }

    fn attention<'g>(
        &self,
        module: &Module<'_, 'g>,
        x: Value<'g>,
        rotations: Rotations<'g>,
        window: Option<usize>,
    ) -> Value<'g> {
        let Self { variant, head_size, deviation, .. } = *self;
        let project = |name, heads| {
            let all = module.child(name).linear(x, heads * head_size, variant.qkv_bias, deviation);
            split_heads(all, head_size)
        };
        let mut q = project("q_proj", self.heads);
        let mut k = project("k_proj", self.kv_heads);
        let v = project("v_proj", self.kv_heads);
        if variant.norms_heads {
            q = module.child("q_norm").rms_norm(q, self.epsilon);
            k = module.child("k_norm").rms_norm(k, self.epsilon);
        }
        module.enter_at("rotary");
        let qkv = [rotations.apply(q), rotations.apply(k), v];
        let scale = (head_size as f64).powf(-0.5);
        let heads = module.attention(qkv, scale, window, self.attention_dropout);
        module.child("o_proj").linear(heads, self.width, variant.output_bias, deviation)
    }

    fn mlp<'g>(&self, module: &Module<'_, 'g>, x: Value<'g>) -> Value<'g> {
        let linear = |name, x, width| {
            module.child(name).linear(x, width, self.variant.mlp_bias, self.deviation)
        };
        let [gate, up] = ["gate_proj", "up_proj"].map(|name| linear(name, x, self.inner_width));
        linear(
            "down_proj",
            module.child("act_fn").activation(gate, self.activation) * up,
            self.width,
        )
    }
}

impl Decoder for Llama {
    fn features<'g>(&self, model: &Module<'_, 'g>) -> Value<'g> {
        let table = [self.vocabulary, self.width];
        let mut x = model.child(EMBEDDING).embed_tokens(table, self.padding_token, self.deviation);
        model.child("rotary_emb").enter();
        let rotations = self.rotary.at(model.positions());
        for (index, &window) in self.windows.iter().enumerate() {
            let layer = model.child("layers").child(index);
            let normed = layer.child("input_layernorm").rms_norm(x, self.epsilon);
            let attended = self.attention(&layer.child("self_attn"), normed, rotations, window);
            x = layer.add("add_attn", x, attended);
            let normed = layer.child("post_attention_layernorm").rms_norm(x, self.epsilon);
            x = layer.add("add_mlp", x, self.mlp(&layer.child("mlp"), normed));
        }
        model.child("norm").rms_norm(x, self.epsilon)
    }
}

/// The padding token's id. A negative id counts from the end, as it does for `nn.Embedding`.
fn padding_token(config: &Config, vocabulary: i64) -> Result<Option<usize>> {
    let read = |x: &Json| x.as_i64().filter(|id| (-vocabulary..vocabulary).contains(id));
    let id = config.get("pad_token_id", &format!("a token id below {vocabulary}"), read)?;
    Ok(id.map(|id| id.rem_euclid(vocabulary) as usize))
}

/// Each layer's sliding window. `from` is the first layer that has one by default.
fn windows(config: &Config, from: Option<usize>) -> Result<Vec<Option<usize>>> {
    let layers = config.count("num_hidden_layers", LAYER_LIMIT)?.unwrap_or(32);
    let window = match from {
        Some(_) if !config.is_null("sliding_window") => {
            config.length("sliding_window")?.or(Some(4096))
        }
        _ => None,
    };
    let Some(types) = config.texts("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| Some(layer) >= from)).collect());
    };
    if types.len() != layers {
        return Err(config.wrong("layer_types", &format!("a list of {layers}, one for each layer")));
    }
    let known = "it implements `full_attention`, and `sliding_attention` where a window is in use";
    let window_of = |kind| match (kind, window) {
        ("full_attention", _) => Ok(None),
        ("sliding_attention", Some(_)) => Ok(window),
        _ => Err(config.unsupported("layer_types", known)),
    };
    types.into_iter().map(window_of).collect()
}
