//! GPT-2: learned positions, layer norms, and linear layers that are stored transposed.

use super::architecture::{Architecture, Decoder, LAYER_LIMIT, deviation};
use super::blocks::{ACTIVATIONS, Activation, Module, TANH_GELU, split_heads};
use super::config::{Config, SIZE_LIMIT};
use super::error::Result;
use crate::graph::Value;

const EMBEDDING: &str = "wte";

struct Gpt2 {
    vocabulary: usize,
    positions: usize,
    width: usize,
    inner_width: usize,
    head_size: usize,
    /// What each layer multiplies its attention scores by.
    scales: Vec<f64>,
    activation: Activation,
    epsilon: f64,
    embedding_dropout: f64,
    attention_dropout: f64,
    residual_dropout: f64,
    deviation: f64,
}

pub fn gpt2(config: &Config) -> Result<Architecture> {
    // transformers also takes the names that other families use, and prefers them.
    let either = |common, own| if config.is_set(common) { common } else { own };
    let width = config.size(either("hidden_size", "n_embd"), 768)?;
    let heads_key = either("num_attention_heads", "n_head");
    let heads = config.size(heads_key, 12)?;
    if !width.is_multiple_of(heads) {
        return Err(config.wrong(heads_key, &format!("a divisor of the width, {width}")));
    }
    let layers = config.count(either("num_hidden_layers", "n_layer"), LAYER_LIMIT)?.unwrap_or(12);
    let by_size = config.flag("scale_attn_weights", true)?;
    let by_depth = config.flag("scale_attn_by_inverse_layer_idx", false)?;
    let scale = if by_size { ((width / heads) as f64).powf(-0.5) } else { 1.0 };
    let model = Gpt2 {
        vocabulary: config.size("vocab_size", 50257)?,
        positions: config.size(either("max_position_embeddings", "n_positions"), 1024)?,
        width,
        inner_width: config.count("n_inner", SIZE_LIMIT)?.unwrap_or(4 * width),
        head_size: width / heads,
        scales: (1..=layers)
            .map(|depth| if by_depth { scale / depth as f64 } else { scale })
            .collect(),
        activation: config.choice("activation_function", ACTIVATIONS)?.unwrap_or(TANH_GELU),
        epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5),
        embedding_dropout: config.rate("embd_pdrop", 0.1)?,
        attention_dropout: config.rate("attn_pdrop", 0.1)?,
        residual_dropout: config.rate("resid_pdrop", 0.1)?,
        deviation: deviation(config)?,
    };
    Ok(Architecture {
        prefix: "transformer",
        embedding: EMBEDDING,
        is_tied: config.flag("tie_word_embeddings", true)?,
        vocabulary: model.vocabulary,
        position_limit: model.positions,
        deviation: model.deviation,
        decoder: Box::new(model),
    })
}

impl Decoder for Gpt2 {
    fn features<'g>(&self, model: &Module<'_, 'g>) -> Value<'g> {
        let Self { vocabulary, positions, width, deviation, epsilon, .. } = *self;
        let tokens = model.child(EMBEDDING).embed_tokens([vocabulary, width], None, deviation);
        let x = tokens + model.child("wpe").embed_positions([positions, width], deviation);
        let mut x = model.child("drop").dropout(x, self.embedding_dropout);
        for (index, &scale) in self.scales.iter().enumerate() {
            let layer = model.child("h").child(index);
            let normed = layer.child("ln_1").layer_norm(x, epsilon);
            x = layer.add("add_attn", x, self.attention(&layer.child("attn"), normed, scale));
            let normed = layer.child("ln_2").layer_norm(x, epsilon);
            x = layer.add("add_mlp", x, self.mlp(&layer.child("mlp"), normed));
        }
        model.child("ln_f").layer_norm(x, epsilon)
    }
}

impl Gpt2 {
    fn attention<'g>(&self, module: &Module<'_, 'g>, x: Value<'g>, scale: f64) -> Value<'g> {
        let width = self.width;
        let all = module.child("c_attn").transposed_linear(x, 3 * width, self.deviation);
        let part = |i: usize| split_heads(all.slice(2, i * width..(i + 1) * width), self.head_size);
        let heads = module.attention([0, 1, 2].map(part), scale, None, self.attention_dropout);
        module.child("resid_dropout").dropout(self.project(module, heads), self.residual_dropout)
    }

    fn mlp<'g>(&self, module: &Module<'_, 'g>, x: Value<'g>) -> Value<'g> {
        let inner = module.child("c_fc").transposed_linear(x, self.inner_width, self.deviation);
        let inner = module.child("act").activation(inner, self.activation);
        module.child("dropout").dropout(self.project(module, inner), self.residual_dropout)
    }

    /// A branch's last layer starts smaller, so that the sum of all branches keeps its variance.
    fn project<'g>(&self, module: &Module<'_, 'g>, x: Value<'g>) -> Value<'g> {
        let branches = 2.0 * self.scales.len() as f64;
        module.child("c_proj").transposed_linear(x, self.width, self.deviation / branches.sqrt())
    }
}
