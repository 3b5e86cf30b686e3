//! The names of the files that lie beside a model's weights, on the hub and in a local folder.

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// The files that go with a model's config and weights, if it has them.
pub const COMPANIONS: [&str; 10] = [
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TEMPLATE,
    TOOL_TEMPLATE,
    "special_tokens_map.json",
    ADDED_TOKENS,
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
];
