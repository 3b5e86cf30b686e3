//! An adapter to start from. It is read whole, so a later change to its files is harmless.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::{ends_in, excluding, is_set, unimplemented};
use super::names::{CONFIG, PREFIX, TENSORS, UNDER_LORA, UNDER_TOKENS, module_of};
use crate::hub;
use crate::model::error::{ModelError, unfit};
use crate::model::folder::ModelFolder;
use crate::model::lora::{Adapters, Settings};
use crate::model::token_rows::{ROWS, TokenRows, rows_name};
use crate::tensor::file::{self, Tensors};
use crate::tensor::{Shape, Stored, require_unchanged};

/// Parts of the names of tensors that peft saves with a grown vocabulary, and that repeat others.
const REPEATS: [&str; 3] = [".original_module.", ".modules_to_save.", ".trainable_tokens_original"];

pub struct PeftAdapter {
    path: PathBuf,
    config: Map<String, Value>,
    /// The tensors, as the file holds them.
    stored: Tensors,
    /// The tensors, by troupe's names.
    tensors: Tensors,
    token_rows: TokenRows,
    /// The embedding and the head, unless the adapter trains them whole. Its file may hold them all
    /// the same.
    frozen_tables: Vec<String>,
}

impl PeftAdapter {
    /// Reads the adapter in the folder `path`. `model` is the model that it adapts, unless that is
    /// an ONNX file.
    pub fn read(path: &Path, model: Option<&ModelFolder>) -> Result<Self, ModelError> {
        let config = read_json(&path.join(CONFIG))?;
        let mapped = file::read(&path.join(TENSORS))?;
        let stored = Tensors::from_iter(mapped.iter().map(|(name, x)| (name.clone(), copied(x))));
        require_unchanged(mapped.values().map(Stored::bytes))?;

        let own = stored.iter().filter(|(name, _)| !REPEATS.iter().any(|part| name.contains(part)));
        let tensors = own.map(|(name, values)| {
            let name = name.trim_start_matches(PREFIX).replace(UNDER_TOKENS, ".");
            (name.replace(UNDER_LORA, "."), values.clone())
        });
        let mut adapter = Self {
            path: path.into(),
            config,
            tensors: tensors.collect(),
            stored,
            token_rows: TokenRows::default(),
            frozen_tables: Vec::new(),
        };
        model.map(|model| adapter.read_tables(model)).transpose()?;
        Ok(adapter)
    }

    /// Fails if peft would compute something else from the adapter's tensors than troupe does.
    pub fn require_implemented(&self) -> Result<(), ModelError> {
        if let Some((key, value)) = unimplemented(&self.config) {
            let problem = format!("it sets `{key}` to {value}, which troupe does not implement");
            return Err(self.misfit(problem));
        }
        match self.layers().find_map(|layer| Some((layer, excluding(&self.config, layer)?))) {
            Some((layer, key)) => {
                Err(self
                    .misfit(format!("it has tensors for `{layer}`, which its `{key}` leaves out")))
            }
            None => Ok(()),
        }
    }

    /// Gives `settings` this adapter's rank, alpha, variant, dropout and layers. Fails if they state
    /// another rank, alpha or variant.
    pub fn complete(&self, mut settings: Settings) -> Result<Settings, ModelError> {
        let number = |key| self.config.get(key).and_then(Value::as_f64);
        let rank = number("r").and_then(|rank| NonZeroUsize::new(rank as usize));
        let (rank, alpha) = rank
            .zip(number("lora_alpha"))
            .ok_or_else(|| self.misfit("it lacks `r` or `lora_alpha`".into()))?;
        if *settings.rank.get_or_insert(rank) != rank
            || *settings.alpha.get_or_insert(alpha) != alpha
        {
            let problem = format!("it has rank {rank} and alpha {alpha}, unlike `[lora]`");
            return Err(self.misfit(problem));
        }
        for (key, setting) in [("rslora", &mut settings.rslora), ("dora", &mut settings.dora)] {
            let is_on = self.config.get(&format!("use_{key}")).is_some_and(is_set);
            if *setting.get_or_insert(is_on) != is_on {
                return Err(self.misfit(format!("its `use_{key}` is {is_on}, unlike `lora.{key}`")));
            }
        }
        settings.dropout = settings.dropout.or(number("lora_dropout"));
        settings.targets.get_or_insert_with(|| self.layers().map(String::from).collect());
        Ok(settings)
    }

    /// Fails unless the adapter has every weight of all the `adapters`, and only floats of the
    /// model's `shapes`.
    pub fn require_fit(
        &self,
        adapters: &Adapters,
        shapes: &BTreeMap<String, Shape>,
    ) -> Result<(), ModelError> {
        for (name, values) in &self.tensors {
            let Some(mut shape) = shapes.get(name).filter(|_| !adapters.derives(name)).cloned()
            else {
                return Err(
                    self.misfit(format!("its `{name}` belongs to no layer that is adapted"))
                );
            };
            if let Some(table) = self.token_rows.table_of(name) {
                shape[0] = self.token_rows.0[table].len();
            }
            if values.shape() != shape || !values.encoding().dtype().is_float() {
                let needs = format!("the model needs floats of {shape:?}");
                return Err(self.misfit(format!("its `{name}` is {values:?}, but {needs}")));
            }
        }
        let mut factors = shapes.keys().filter(|name| adapters.owns(name) && !name.ends_with(ROWS));
        match factors.find(|name| !self.tensors.contains_key(*name)) {
            Some(name) => Err(self.misfit(format!("it has no `{name}`"))),
            None => Ok(()),
        }
    }

    pub fn tensor(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }

    pub fn token_rows(&self) -> TokenRows {
        self.token_rows.clone()
    }

    /// The weights that the adapter trains.
    pub fn trained_whole(&self) -> BTreeSet<String> {
        self.tensors.keys().filter(|name| !self.frozen_tables.contains(name)).cloned().collect()
    }

    /// The files of a folder that reads as this one does, by name.
    pub fn files(&self) -> [(&'static str, Bytes); 2] {
        let mut tensors = Vec::new();
        file::write_to(&mut tensors, &self.stored).expect("they came from a file");
        let config = Value::Object(self.config.clone()).to_string();
        [(CONFIG, config.into()), (TENSORS, tensors.into())]
    }

    fn layers(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().filter_map(|name| name.strip_suffix(".lora_A.weight"))
    }

    /// Reads what the adapter does with the model's embedding and head.
    fn read_tables(&mut self, model: &ModelFolder) -> Result<(), ModelError> {
        let embedding = model.embedding();
        let mut tables = vec![embedding.clone(), model.head()];
        let is_tied_whole = model.is_tied() && tables.iter().any(|table| self.saves_whole(table));
        if model.is_tied() {
            let head = self.tensors.remove(&model.head());
            self.tensors.remove(&rows_name(&model.head()));
            let may_differ = is_tied_whole || head.is_some();
            if may_differ && head.as_ref() != self.tensors.get(&embedding) {
                let problem = "its `modules_to_save` unties the head from the embedding, which \
                               troupe does not implement";
                return Err(self.misfit(problem.into()));
            }
        }
        for table in &tables {
            let ids = self.trained_ids(table, *table == embedding, model.vocabulary())?;
            if model.is_tied() && *table != embedding {
                if !ids.is_empty() && self.token_rows.0.get(&embedding) != Some(&ids) {
                    let problem =
                        "its `trainable_token_indices` unties the head from the embedding";
                    return Err(self.misfit(problem.into()));
                }
            } else if !ids.is_empty() && !self.tensors.contains_key(&rows_name(table)) {
                return Err(self.misfit(format!("it has no `{}`", rows_name(table))));
            } else {
                self.token_rows.add(table, &ids);
            }
        }
        tables.retain(|table| !is_tied_whole && !self.saves_whole(table));
        self.frozen_tables = tables;
        Ok(())
    }

    fn saves_whole(&self, weight: &str) -> bool {
        let modules = self.config.get("modules_to_save").and_then(Value::as_array);
        let mut modules = modules.into_iter().flatten().filter_map(Value::as_str);
        modules.any(|ending| ends_in(module_of(weight), ending))
    }

    /// The rows of a table that the adapter trains. A bare list in its config is for the embedding.
    fn trained_ids(
        &self,
        table: &str,
        is_embedding: bool,
        vocabulary: usize,
    ) -> Result<Vec<u32>, ModelError> {
        let listed = match self.config.get("trainable_token_indices") {
            Some(Value::Object(modules)) => {
                modules.iter().find(|(ending, _)| ends_in(module_of(table), ending)).map(|x| x.1)
            }
            other => other.filter(|ids| is_embedding && !ids.is_null()),
        };
        let ids = listed.map_or(Ok(Vec::new()), Vec::<u32>::deserialize).ok();
        ids.filter(|ids| ids.iter().all(|&id| (id as usize) < vocabulary)).ok_or_else(|| {
            self.misfit(format!(
                "its `trainable_token_indices` are not ids below {vocabulary}; list any tokens that \
                 it adds in `model.new_tokens`"
            ))
        })
    }

    fn misfit(&self, problem: String) -> ModelError {
        unfit(
            format!("`lora.from`: cannot start from {}: {problem}", self.path.display()),
            "it must be a LoRA, rsLoRA or DoRA adapter for this model; leave `rank`, `alpha`, \
             `rslora`, `dora` and `targets` out to take its own, or else merge it with peft and \
             train the merged model",
        )
    }
}

/// The added tokens of the tokenizer that was saved beside an adapter, if one was.
pub fn added_tokens(folder: &Path) -> Result<Vec<String>, ModelError> {
    let path = folder.join(hub::TOKENIZER);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let tokenizer = read_json(&path)?;
    let tokens = tokenizer.get("added_tokens").and_then(Value::as_array).into_iter().flatten();
    Ok(tokens.filter_map(|token| Some(token["content"].as_str()?.into())).collect())
}

fn read_json(path: &Path) -> Result<Map<String, Value>, ModelError> {
    let keys = fs::read(path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    keys.map_err(|cause| {
        let advice = format!("`lora.from` names a folder with {CONFIG} and {TENSORS}");
        unfit(format!("cannot read {}: {cause}", path.display()), advice)
    })
}

fn copied(tensor: &Stored) -> Stored {
    let bytes = Bytes::copy_from_slice(tensor.bytes());
    Stored::new(tensor.encoding(), tensor.shape().into(), bytes).expect("the sizes are the same")
}
