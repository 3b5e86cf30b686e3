//! Adapters in the folder format of Hugging Face's `peft`.

mod config;
mod read;
mod write;

pub(super) use read::{Adapter, added_tokens};
pub(super) use write::Contents;

pub const CONFIG: &str = "adapter_config.json";
pub(super) const TENSORS: &str = "adapter_model.safetensors";

/// What peft puts before the name of each tensor.
const PREFIX: &str = "base_model.model.";

/// Where peft keeps a module's own weights once it has wrapped it in trainable tokens, or in LoRA.
const UNDER_TOKENS: &str = ".token_adapter.base_layer.";
const UNDER_LORA: &str = ".base_layer.";

/// The module that holds a weight.
fn module_of(weight: &str) -> &str {
    weight.rsplit_once('.').map_or("", |(module, _)| module)
}
