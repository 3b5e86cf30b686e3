//! The table of model families, and what they all share: a vocabulary, and a head on a decoder.

use std::collections::BTreeMap;

use super::blocks::{Module, Parameter};
use super::config::Config;
use super::error::Result;
use super::{Layout, Tokens, gpt2, llama};
use crate::graph::{Graph, Mode, Value};

type Reader = fn(&Config) -> Result<Architecture>;

/// By `model_type`.
const FAMILIES: &[(&str, Reader)] = &[
    ("gpt2", gpt2::gpt2),
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("qwen2", llama::qwen2),
    ("qwen3", llama::qwen3),
];

/// Keys that would change the mathematics of any family, and what to do about each.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("quantization_config", "start from the unquantised model"),
    ("compression_config", "start from the uncompressed model"),
    ("transformers_weights", "save the model again, with its weights under their usual names"),
    ("add_cross_attention", "troupe trains decoders that have no encoder"),
    ("is_encoder_decoder", "troupe trains decoders that have no encoder"),
    ("pruned_heads", "start from the unpruned model, or export this one to ONNX"),
    ("per_layer_config", "its layers must be alike; otherwise export the model to ONNX"),
];

/// Far above any real model's, and few enough to build at once.
pub const LAYER_LIMIT: usize = 1024;

pub const HEAD: &str = "lm_head";

/// All that a config says of the mathematics.
pub struct Architecture {
    pub decoder: Box<dyn Decoder>,
    /// The decoder's module, which a checkpoint that was saved with no head leaves out of its names.
    pub prefix: &'static str,
    /// The decoder's module that embeds tokens.
    pub embedding: &'static str,
    pub is_tied: bool,
    pub vocabulary: usize,
    pub position_limit: usize,
    /// The standard deviation of fresh matrices.
    pub deviation: f64,
}

/// A model without its head.
pub trait Decoder: Send + Sync {
    /// Each token's features, `[rows, length, width]`.
    fn features<'g>(&self, module: &Module<'_, 'g>) -> Value<'g>;
}

impl Architecture {
    pub fn read(config: &Config) -> Result<Self> {
        let read = config.choice("model_type", FAMILIES)?;
        let read = read.ok_or_else(|| config.wrong("model_type", "a family, such as `llama`"))?;
        if let Some((key, help)) = UNSUPPORTED.iter().find(|(key, _)| config.is_set(key)) {
            return Err(config.unsupported(key, help));
        }
        let classes = config.texts("architectures")?.unwrap_or_default();
        if classes.iter().any(|class| class.contains("For") && !class.ends_with("ForCausalLM")) {
            let help = "it trains causal language models; export a model with another head to ONNX";
            return Err(config.unsupported("architectures", help));
        }
        if !config.flag("is_causal", true)? {
            return Err(config.unsupported("is_causal", "export the model to ONNX"));
        }
        config.choice("loss_type", &[("ForCausalLM", ()), ("ForCausalLMLoss", ())])?;
        if config.table("auto_map")?.keys().any(|class| class.starts_with("AutoModel")) {
            let help = "the model brings code of its own; if that computes what transformers' does, \
                        remove the key, and otherwise export the model to ONNX";
            return Err(config.unsupported("auto_map", help));
        }
        read(config)
    }

    pub fn logits<'g>(&self, root: &Module<'_, 'g>) -> Value<'g> {
        let features = self.decoder.features(&root.child(self.prefix));
        let head = root.child(HEAD);
        if !self.is_tied {
            return head.linear(features, self.vocabulary, false, self.deviation);
        }
        head.enter();
        let shape = [self.vocabulary, features.size(2)];
        features.matmul(features.graph().weight(&self.embedding_weight(), &shape).transpose())
    }

    pub fn embedding_weight(&self) -> String {
        format!("{}.{}.weight", self.prefix, self.embedding)
    }

    /// The weights are whatever building the model asks for, so no list of them can disagree.
    pub fn parameters(&self) -> BTreeMap<String, Parameter> {
        let tokens = Tokens { rows: 1, length: 1, layout: Layout::Plain };
        Module::build(&Graph::new(), tokens, Mode::Evaluation, |root| self.logits(root))
    }
}

/// The standard deviation of fresh matrices, for which transformers reads 0 as its default.
pub fn deviation(config: &Config) -> Result<f64> {
    let read = |x: &serde_json::Value| x.as_f64().filter(|&x| x >= 0.0);
    let given = config.get("initializer_range", "a positive number", read)?;
    Ok(given.filter(|&x| x > 0.0).unwrap_or(0.02))
}
