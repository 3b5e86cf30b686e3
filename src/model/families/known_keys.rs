//! The keys of a config.json that no family reads, and that cannot change a loss.
//!
//! The keys that troupe implements are those that reading a config asks for. Any other number or
//! flag is refused unless it is listed here.

use serde_json::Value as Json;

use super::config::Config;
use super::error::Result;
use crate::names::any_matches;

/// The keys that transformers' `generate` reads.
pub const GENERATION_KEYS: &[&str] = &[
    "bad_words_ids",
    "begin_suppress_tokens",
    "bos_token_id",
    "diversity_penalty",
    "do_sample",
    "early_stopping",
    "encoder_no_repeat_ngram_size",
    "eos_token_id",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "min_length",
    "no_repeat_ngram_size",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "pad_token_id",
    "remove_invalid_values",
    "repetition_penalty",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
    "use_cache",
];

/// Globs over the other keys that cannot change a loss.
const INERT_KEYS: &[&str] = &[
    // Records of where the model came from.
    "_*",
    "*_version",
    "unsloth_*",
    "is_llama_config",
    "n_ctx",
    "n_special",
    "max_sequence_length",
    "max_seq_len",
    "model_max_length",
    "seq_length",
    "pad_vocab_size_multiple",
    // The names of tokens, and other heads than the language model's.
    "*_token_id",
    "*_token_ids",
    "num_labels",
    "classifier_dropout",
    "summary_*",
    "predict_special_tokens",
    // How the result is computed or returned.
    "chunk_size_feed_forward",
    "gradient_checkpointing",
    "is_decoder",
    "output_attentions",
    "output_hidden_states",
    "output_past",
    "output_scores",
    "pretraining_tp",
    "reorder_and_upcast_attn",
    "return_dict*",
    "tf_legacy_loss",
    "torchscript",
    "use_bfloat16",
    "use_flash_att*",
    // How the weights were quantised, which their own tensors say too.
    "quantization_config.*",
    // What a family reads only in some cases, and transformers ignores in the same others.
    "attention_bias",
    "mlp_bias",
    "max_window_layers",
    "sliding_window",
    "use_sliding_window",
    "n_embd",
    "n_head",
    "n_layer",
    "n_positions",
    "rope_theta",
    "original_max_position_embeddings",
    "rope_*.factor",
    "rope_*.finetuned",
    "rope_*.original_max_position_embeddings",
];

/// Fails if a key that nothing has read could change the result, unless it is among the `ignored`.
pub fn require_known(config: &Config, ignored: &[String]) -> Result<()> {
    let is_known = |key: &str| {
        GENERATION_KEYS.contains(&key) || any_matches(INERT_KEYS, key) || any_matches(ignored, key)
    };
    config.refuse_unread(&|key, value| is_setting(value) && !is_known(key))
}

/// Whether a value could switch something on. Strings and tables do not count: tools leave notes in
/// them, and those that transformers acts on are all read by name.
fn is_setting(value: &Json) -> bool {
    match value {
        Json::Bool(is_on) => *is_on,
        Json::Number(number) => number.as_f64() != Some(0.0),
        Json::Array(items) => items.iter().any(|item| item.is_number() || is_setting(item)),
        Json::Null | Json::String(_) | Json::Object(_) => false,
    }
}
