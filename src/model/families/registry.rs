//! The table of model families, and the checks that every config must pass.

use super::architecture::Architecture;
use super::config::Config;
use super::error::Result;
use super::{gpt2, llama};

type Reader = fn(&Config) -> Result<Architecture>;

/// Each family's `model_type`, and the function that reads its config.
const FAMILIES: &[(&str, Reader)] = &[
    ("gpt2", gpt2::gpt2),
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("qwen2", llama::qwen2),
    ("qwen3", llama::qwen3),
];

/// The key that says how a model's weights have been quantised.
pub const QUANTIZATION: &str = "quantization_config";

/// Keys that would change the mathematics of any family, and what to do about each.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("compression_config", "start from the uncompressed model"),
    ("transformers_weights", "save the model again, with its weights under their usual names"),
    ("add_cross_attention", "troupe trains decoders that have no encoder"),
    ("is_encoder_decoder", "troupe trains decoders that have no encoder"),
    ("pruned_heads", "start from the unpruned model, or export this one to ONNX"),
    ("per_layer_config", "its layers must be alike; otherwise export the model to ONNX"),
];

/// Reads a config as the family that its `model_type` names.
pub fn architecture(config: &Config) -> Result<Architecture> {
    let read = config.choice("model_type", FAMILIES)?;
    let read = read.ok_or_else(|| config.wrong("model_type", "a family, such as `llama`"))?;
    if let Some((key, help)) = UNSUPPORTED.iter().find(|(key, _)| config.is_set(key)) {
        return Err(config.unsupported(key, help));
    }
    require_readable_weights(config)?;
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

/// Fails if the weights have been quantised in any way but to bitsandbytes' 4 bits.
fn require_readable_weights(config: &Config) -> Result<()> {
    if !config.is_set(QUANTIZATION) {
        return Ok(());
    }
    let help = "it reads bitsandbytes' 4-bit models; otherwise start from the unquantised model, and \
                set `model.quantize`";
    let quantization = config.table(QUANTIZATION)?;
    // Early configs of bitsandbytes name no method.
    if quantization.text("quant_method")?.is_some_and(|method| method != "bitsandbytes") {
        Err(quantization.unsupported("quant_method", help))
    } else if quantization.flag("load_in_8bit", false)? {
        Err(quantization.unsupported("load_in_8bit", help))
    } else if !quantization.flag("load_in_4bit", false)? {
        Err(config.unsupported(QUANTIZATION, help))
    } else {
        Ok(())
    }
}
