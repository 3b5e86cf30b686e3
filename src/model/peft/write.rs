//! Writes an adapter that peft loads to the loss that it had here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use serde_json::json;

use super::names::{CONFIG, PREFIX, TENSORS, UNDER_LORA, UNDER_TOKENS, module_of};
use crate::model::folder::ModelFolder;
use crate::model::lora::Adapters;
use crate::tensor::Stored;
use crate::tensor::file::{self, Tensors};

/// What goes into an adapter's folder.
pub struct AdapterContents<'a> {
    pub base: &'a ModelFolder,
    /// The base's name on the hub, or its path.
    pub base_name: String,
    pub base_commit: Option<&'a str>,
    pub adapters: &'a Adapters,
    pub dropout: f64,
    /// The adapters' weights, and those of the base that differ from its files.
    pub names: Vec<&'a str>,
    pub values: &'a dyn Fn(&str) -> Stored,
}

impl AdapterContents<'_> {
    /// Writes the config and the tensors into the empty folder `to`.
    pub fn write(&self, to: &Path) -> io::Result<()> {
        let Self { base, adapters, values, .. } = *self;
        let base_weights = base.weight_shapes();
        let mut tensors = Tensors::new();
        let mut modules_to_save = BTreeSet::new();
        for &name in &self.names {
            let module = module_of(name);
            let under = |wrapper| format!("{module}{wrapper}{}", &name[module.len() + 1..]);
            if adapters.owns(name) {
                tensors.insert(name.into(), values(name));
            } else if adapters.tokens.0.contains_key(name) {
                tensors.insert(under(UNDER_TOKENS), values(name));
            } else if adapters.adapts_layer(module) {
                tensors.insert(under(UNDER_LORA), values(name));
            } else if modules_to_save.insert(module.to_owned()) {
                // peft loads a module whole.
                let weights = base_weights.keys().filter(|other| module_of(other) == module);
                tensors.extend(weights.map(|name| (name.clone(), values(name))));
            }
        }
        let tied = tensors.get(&base.embedding()).filter(|_| base.is_tied()).cloned();
        if let Some(embedding) = &tied {
            tensors.insert(base.head(), embedding.clone());
            modules_to_save.insert(module_of(&base.head()).into());
        }
        let named = tensors.into_iter().map(|(name, values)| (format!("{PREFIX}{name}"), values));
        file::write(&to.join(TENSORS), &named.collect())?;

        let layers = || adapters.layers.values();
        let alpha = adapters.alpha;
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base_name,
            "revision": self.base_commit,
            "r": adapters.rank,
            "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) },
            "lora_dropout": self.dropout,
            "bias": "none",
            "fan_in_fan_out": layers().any(|layer| layer.is_transposed),
            "target_modules": Vec::from_iter(layers().map(|layer| &layer.name)),
        });
        // Older readers refuse keys that they do not know, so these are there only if needed.
        if adapters.rslora {
            config["use_rslora"] = json!(true);
        }
        if adapters.dora {
            config["use_dora"] = json!(true);
        }
        if !modules_to_save.is_empty() {
            config["modules_to_save"] = json!(modules_to_save);
        }
        if tied.is_some() {
            config["ensure_weight_tying"] = json!(true);
        }
        if !adapters.tokens.is_empty() {
            let rows = adapters.tokens.0.iter().map(|(table, ids)| (module_of(table), ids));
            config["trainable_token_indices"] = json!(BTreeMap::from_iter(rows));
        }
        let mut file = File::create_new(to.join(CONFIG))?;
        file.write_all(&serde_json::to_vec_pretty(&config)?)?;
        file.sync_all()
    }
}
