//! A JSON file of settings, whose accessors check each value and name the key in their errors.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::{Map, Value as Json};

use super::error::{ConfigError, Result, unreadable};
use crate::names::listed;
use crate::tensor::Encoding;

/// The largest size of an axis: far above any real one, and low enough that a product of three
/// cannot overflow.
pub const SIZE_LIMIT: usize = 1 << 20;

/// PyTorch's names for the types of weights.
pub const DTYPES: &[(&str, Encoding)] = &[
    ("float32", Encoding::F32),
    ("bfloat16", Encoding::Bf16),
    ("float16", Encoding::F16),
    ("float64", Encoding::F64),
];

/// A JSON object of settings. A null reads as an absent key, except through [`Config::is_null`].
pub struct Config {
    path: PathBuf,
    /// The keys that lead to this object, each with its dot.
    prefix: String,
    keys: Map<String, Json>,
    /// The keys of the whole file that have been read, each with its prefix.
    asked: Arc<Mutex<BTreeSet<String>>>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &fs::read(path).map_err(unreadable(path))?)
    }

    /// Parses `bytes`, which are the content of the file at `path`.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let keys = serde_json::from_slice(json).map_err(unreadable(path))?;
        Ok(Self { path: path.into(), prefix: String::new(), keys, asked: Arc::default() })
    }

    pub fn to_map(&self) -> Map<String, Json> {
        self.keys.clone()
    }

    /// Fails on the first key that nothing has asked for and that `matters`. The keys of a table
    /// count once any of them has been asked for.
    pub fn refuse_unread(&self, matters: &dyn Fn(&str, &Json) -> bool) -> Result<()> {
        for (key, value) in &self.keys {
            let name = format!("{}{key}", self.prefix);
            if !self.asked().contains(&name) && matters(&name, value) {
                let help = format!(
                    "if it does not change what the model computes, set `model.ignore_config = \
                     [{name:?}]`; otherwise export the model to ONNX"
                );
                return Err(self.unsupported(key, &help));
            }
            let inner = format!("{name}.");
            if value.is_object() && self.asked().iter().any(|asked| asked.starts_with(&inner)) {
                self.table(key)?.refuse_unread(matters)?;
            }
        }
        Ok(())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.keys.keys().map(String::as_str)
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.keys.get(key) == Some(&Json::Null)
    }

    /// Whether Python would take the value for true.
    pub fn is_set(&self, key: &str) -> bool {
        match self.ask(key) {
            None | Some(Json::Null | Json::Bool(false)) => false,
            Some(Json::Array(items)) => !items.is_empty(),
            Some(Json::Object(keys)) => !keys.is_empty(),
            Some(_) => true,
        }
    }

    /// The value of `key`, converted by `read`. `needed` says what `read` accepts, for the error.
    pub fn get<'a, T>(
        &'a self,
        key: &str,
        needed: &str,
        read: impl FnOnce(&'a Json) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = self.ask(key).filter(|value| !value.is_null());
        value.map(|value| read(value).ok_or_else(|| self.wrong(key, needed))).transpose()
    }

    /// The object under `key`, which is empty if there is none.
    pub fn table(&self, key: &str) -> Result<Self> {
        let keys = self.get(key, "an object", Json::as_object)?.cloned().unwrap_or_default();
        let prefix = format!("{}{key}.", self.prefix);
        Ok(Self { path: self.path.clone(), prefix, keys, asked: self.asked.clone() })
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.get(key, "true or false", Json::as_bool)?.unwrap_or(default))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "a string", Json::as_str)
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.get(key, "a list of strings", |x| x.as_array()?.iter().map(Json::as_str).collect())
    }

    /// A whole number from 1 to `limit`.
    pub fn count(&self, key: &str, limit: usize) -> Result<Option<usize>> {
        let read = |x: &Json| x.as_u64()?.try_into().ok().filter(|n| (1..=limit).contains(n));
        self.get(key, &format!("a whole number from 1 to {limit}"), read)
    }

    /// The size of some axis of a weight.
    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.count(key, SIZE_LIMIT)?.unwrap_or(default))
    }

    /// A number of positions.
    pub fn length(&self, key: &str) -> Result<Option<usize>> {
        self.count(key, i32::MAX as usize)
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a positive number", |x| x.as_f64().filter(|&x| x > 0.0))
    }

    pub fn rate(&self, key: &str, default: f64) -> Result<f64> {
        let read = |x: &Json| x.as_f64().filter(|x| (0.0..1.0).contains(x));
        Ok(self.get(key, "from 0 to below 1", read)?.unwrap_or(default))
    }

    /// A token id or a list of them, as a list.
    pub fn token_ids(&self, key: &str) -> Result<Vec<u32>> {
        let id = |x: &Json| x.as_u64()?.try_into().ok();
        let read = |x: &Json| {
            x.as_array().map_or(std::slice::from_ref(x), |ids| ids).iter().map(id).collect()
        };
        Ok(self.get(key, "a token id or a list of them", read)?.unwrap_or_default())
    }

    /// The row of `table` that the value names.
    pub fn choice<T: Copy>(&self, key: &str, table: &[(&str, T)]) -> Result<Option<T>> {
        let Some(name) = self.text(key)? else { return Ok(None) };
        let known = || format!("it implements {}", listed(table.iter().map(|row| row.0)));
        let row = table.iter().find(|row| row.0 == name);
        Ok(Some(row.ok_or_else(|| self.unsupported(key, &known()))?.1))
    }

    pub fn wrong(&self, key: &str, needed: &str) -> ConfigError {
        let (path, key, found) = self.describe(key);
        ConfigError::Key { path, key, found, needed: needed.into() }
    }

    pub fn unsupported(&self, key: &str, help: &str) -> ConfigError {
        let (path, key, found) = self.describe(key);
        ConfigError::Unsupported { path, key, found, help: help.into() }
    }

    fn ask(&self, key: &str) -> Option<&Json> {
        let value = self.keys.get(key)?;
        self.asked().insert(format!("{}{key}", self.prefix));
        Some(value)
    }

    fn asked(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.asked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn describe(&self, key: &str) -> (PathBuf, String, String) {
        const SHOWN_BYTES: usize = 80;
        let mut found = self.keys.get(key).map_or("missing".into(), Json::to_string);
        if found.len() > SHOWN_BYTES {
            found.replace_range(found.floor_char_boundary(SHOWN_BYTES).., "…");
        }
        (self.path.clone(), format!("{}{key}", self.prefix), found)
    }
}
