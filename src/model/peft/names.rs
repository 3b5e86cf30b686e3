//! The names that peft gives to an adapter's files and tensors.

pub const CONFIG: &str = "adapter_config.json";
pub const TENSORS: &str = "adapter_model.safetensors";

/// What peft puts before the name of each tensor.
pub const PREFIX: &str = "base_model.model.";

/// Where peft keeps a module's own weights once it has wrapped it in trainable tokens, or in LoRA.
pub const UNDER_TOKENS: &str = ".token_adapter.base_layer.";
pub const UNDER_LORA: &str = ".base_layer.";

/// The module that holds a weight.
pub fn module_of(weight: &str) -> &str {
    weight.rsplit_once('.').map_or("", |(module, _)| module)
}
