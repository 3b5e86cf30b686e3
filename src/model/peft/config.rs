//! The keys of an adapter_config.json. peft adds one for each variant of LoRA, so any that is set
//! and is not listed here is refused.

use serde_json::{Map, Value};

/// The keys that are followed, or checked against the tensors.
const IMPLEMENTED: &[&str] = &[
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "bias",
    "modules_to_save",
    "modules_to_tie",
    "trainable_token_indices",
    "ensure_weight_tying",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
];

/// The keys that say where an adapter came from, or that only a refused variant reads.
const INERT: &[&str] = &[
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "megatron_core",
    "merge_weights",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];

/// The keys of which only some values are implemented. The other ways to initialise an adapter
/// also change the weights under it, or what it computes.
const CHOICES: &[(&str, &[&str])] =
    &[("peft_type", &["LORA"]), ("init_lora_weights", &["gaussian", "eva", "orthogonal"])];

/// The first key whose value asks for something that troupe does not implement.
pub fn unimplemented(config: &Map<String, Value>) -> Option<(&String, &Value)> {
    config.iter().find(|(key, value)| match CHOICES.iter().find(|(name, _)| name == key) {
        Some((_, known)) => value.as_str().is_some_and(|choice| !known.contains(&choice)),
        None => is_set(value) && !IMPLEMENTED.contains(&&***key) && !INERT.contains(&&***key),
    })
}

/// The key by which peft would leave this layer without an adapter, if there is one.
pub fn excluding(config: &Map<String, Value>, layer: &str) -> Option<&'static str> {
    let list = |key: &str| config.get(key).and_then(Value::as_array);
    let lists_it =
        |names: &Vec<Value>| names.iter().filter_map(Value::as_str).any(|x| ends_in(layer, x));
    let index = layer.split('.').find_map(|part| part.parse::<u64>().ok());
    let indices = config.get("layers_to_transform").filter(|indices| is_set(indices));
    let has_index = |indices: &Value| {
        indices
            .as_array()
            .map_or(std::slice::from_ref(indices), |x| x)
            .iter()
            .any(|x| x.as_u64() == index)
    };
    if list("target_modules").is_some_and(|names| !lists_it(names)) {
        Some("target_modules")
    } else if list("exclude_modules").is_some_and(lists_it) {
        Some("exclude_modules")
    } else {
        indices.filter(|x| index.is_some() && !has_index(x)).map(|_| "layers_to_transform")
    }
}

/// Whether peft takes `ending` for a name of this module.
pub fn ends_in(module: &str, ending: &str) -> bool {
    module.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether a value switches something on.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}
