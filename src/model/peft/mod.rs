//! Adapters in the folder format of Hugging Face's `peft`.

mod config;
mod names;
mod read;
mod write;

pub use names::CONFIG;
pub(super) use names::TENSORS;
pub(super) use read::{PeftAdapter, added_tokens};
pub(super) use write::AdapterContents;
