//! The files beside a model's weights: its configs, its tokenizer and its chat templates.
//!
//! They are read whole when the model is opened, so a later edit never reaches what is saved.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde_json::{Map, Value as Json, json};
use tokenizers::AddedToken;

use super::error::Result;
use crate::hub::{
    ADDED_TOKENS, COMPANIONS, CONFIG, GENERATION_CONFIG, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG,
    TOOL_TEMPLATE,
};
use crate::model::families::{Config, DTYPES, GENERATION_KEYS, QUANTIZATION, unreadable};
use crate::tensor::Encoding;

/// A model's side files, by their names in its folder.
#[derive(Clone)]
pub struct SideFiles(BTreeMap<&'static str, SideFile>);

#[derive(Clone)]
pub struct SideFile {
    /// Where the file was read from.
    pub path: PathBuf,
    pub bytes: Bytes,
}

impl SideFiles {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut files = Self(BTreeMap::new());
        files.add(CONFIG, &folder.join(CONFIG))?;
        files.add_existing(folder, &COMPANIONS)?;
        Ok(files)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &SideFile)> {
        self.0.iter().map(|(&name, file)| (name, file))
    }

    pub fn get(&self, name: &str) -> Option<&SideFile> {
        self.0.get(name)
    }

    /// Takes this tokenizer, and the files beside it, in place of the model's own.
    pub(super) fn set_tokenizer(&mut self, file: &Path) -> Result<()> {
        self.0.retain(|name, _| [CONFIG, GENERATION_CONFIG].contains(name));
        let beside = COMPANIONS.into_iter().filter(|name| *name != GENERATION_CONFIG);
        self.add_existing(&file.with_file_name(""), &Vec::from_iter(beside))?;
        self.add(TOKENIZER, file)
    }

    /// Takes this chat template in place of the model's own.
    pub(super) fn set_template(&mut self, file: &Path) -> Result<()> {
        self.0.remove(TOOL_TEMPLATE);
        self.add(TEMPLATE, file)
    }

    pub(super) fn config(&self, name: &str) -> Result<Option<Config>> {
        Ok(self.get(name).map(|file| Config::parse(&file.path, &file.bytes)).transpose()?)
    }

    /// Has config.json state the type of the weights, which `from_pretrained` converts them to.
    pub(super) fn set_encoding(&mut self, encoding: Encoding) -> Result<()> {
        const KEYS: [&str; 2] = ["dtype", "torch_dtype"];
        let row = DTYPES.iter().find(|(_, known)| *known == encoding);
        let name = json!(row.expect("weights are floats").0);
        self.edit(CONFIG, |config| {
            let is_stated = KEYS.iter().any(|key| config.contains_key(*key));
            for key in KEYS {
                if config.contains_key(key) || (!is_stated && encoding != Encoding::F32) {
                    config.insert(key.into(), name.clone());
                }
            }
        })
    }

    /// Has config.json say nothing of quantisation, since saved weights are floats.
    pub(super) fn set_unquantized(&mut self) -> Result<()> {
        self.edit(CONFIG, |config| config.retain(|key, x| key != QUANTIZATION || x.is_null()))
    }

    pub(super) fn set_vocabulary(&mut self, size: usize) -> Result<()> {
        self.edit(CONFIG, |config| _ = config.insert("vocab_size".into(), json!(size)))
    }

    /// Has `generate` stop at these tokens too.
    pub(super) fn add_stop_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        const KEY: &str = "eos_token_id";
        let config = self.config(CONFIG)?.expect("every model has a config");
        let generation = self.config(GENERATION_CONFIG)?;
        let mut stops = generation.as_ref().unwrap_or(&config).token_ids(KEY)?;
        if tokens.iter().all(|token| stops.contains(token)) {
            return Ok(());
        }
        for &token in tokens {
            if !stops.contains(&token) {
                stops.push(token);
            }
        }
        if generation.is_none() {
            // transformers reads these from config.json only while there is no generation config.
            let mut keys = config.to_map();
            keys.retain(|key, value| GENERATION_KEYS.contains(&&**key) && !value.is_null());
            let path = self.0[CONFIG].path.with_file_name(GENERATION_CONFIG);
            self.0.insert(GENERATION_CONFIG, SideFile { path, bytes: pretty(keys) });
        }
        self.edit(GENERATION_CONFIG, |generation| {
            generation.remove("_from_model_config");
            generation.insert(KEY.into(), json!(stops));
        })
    }

    /// Lists these added tokens in each file that has such a list.
    pub(super) fn add_tokens(&mut self, tokens: &BTreeMap<u32, AddedToken>) -> Result<()> {
        self.edit(TOKENIZER, |tokenizer| {
            let entry = |(id, token): (&u32, &AddedToken)| {
                let mut entry = json!(token);
                entry["id"] = json!(id);
                entry
            };
            tokenizer.insert("added_tokens".into(), tokens.iter().map(entry).collect());
        })?;
        self.edit(TOKENIZER_CONFIG, |config| {
            if let Some(listed) = config.get_mut("added_tokens_decoder") {
                *listed = json!(tokens);
            }
        })?;
        self.edit(ADDED_TOKENS, |ids| {
            ids.extend(tokens.iter().map(|(id, token)| (token.content.clone(), json!(id))));
        })
    }

    /// Changes a JSON file, if the model has it. One that stays equal keeps its bytes.
    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Map<String, Json>)) -> Result<()> {
        let Some(file) = self.0.get_mut(name) else { return Ok(()) };
        let before = Config::parse(&file.path, &file.bytes)?.to_map();
        let mut after = before.clone();
        change(&mut after);
        if after != before {
            file.bytes = pretty(after);
        }
        Ok(())
    }

    fn add_existing(&mut self, folder: &Path, names: &[&'static str]) -> Result<()> {
        let mut present = names.iter().filter(|name| folder.join(name).exists());
        present.try_for_each(|name| self.add(name, &folder.join(name)))
    }

    fn add(&mut self, name: &'static str, path: &Path) -> Result<()> {
        let bytes = fs::read(path).map_err(unreadable(path))?.into();
        self.0.insert(name, SideFile { path: path.into(), bytes });
        Ok(())
    }
}

fn pretty(keys: Map<String, Json>) -> Bytes {
    format!("{:#}\n", Json::Object(keys)).into()
}
