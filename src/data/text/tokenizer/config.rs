//! What the files beside a tokenizer.json add to it, read as transformers 5 reads them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::{Map, Value};
use tokenizers::{AddedToken, Encoding, Tokenizer};

use super::class::TokenizerClass;
use crate::data::error::DataError;
use crate::data::text::chat;

/// The files beside a tokenizer.json. A missing file counts as empty.
pub struct TokenizerConfig {
    /// tokenizer_config.json, with what special_tokens_map.json overrides.
    pub keys: Map<String, Value>,
    /// The ids in added_tokens.json, by token.
    added_ids: Map<String, Value>,
    pub class: Option<TokenizerClass>,
    /// The `eos_token_id` in the model's config.json.
    model_end: Option<u32>,
}

impl TokenizerConfig {
    pub const FILE_NAME: &str = "tokenizer_config.json";

    pub fn read(file: &Path, tokenizer: &Tokenizer) -> Result<Self, DataError> {
        let beside = |name| read_object(&file.with_file_name(name));
        let mut keys = beside(Self::FILE_NAME)?;
        let mut added_ids = Map::new();
        // The older files count only where the config does not list the added tokens itself.
        if !keys.contains_key("added_tokens_decoder") {
            keys.extend(beside("special_tokens_map.json")?);
            added_ids = beside("added_tokens.json")?;
        }
        let model = beside("config.json")?;
        let end = model.get("eos_token_id").and_then(|id| id.get(0).unwrap_or(id).as_u64());
        let class = TokenizerClass::of(tokenizer, &keys, &model);
        Ok(Self { keys, added_ids, class, model_end: end.and_then(|id| id.try_into().ok()) })
    }

    pub fn impose_class(&self, tokenizer: &mut Tokenizer) {
        if let Some(class) = self.class {
            class.impose(tokenizer, &self.keys);
        }
    }

    /// Gives the tokenizer the config's added and special tokens, which are never split. Returns
    /// the special ones by name, such as `eos_token`.
    pub fn add_tokens(&self, tokenizer: &mut Tokenizer) -> BTreeMap<String, String> {
        let names = self.names(tokenizer);
        let extra = ["additional_special_tokens", "extra_special_tokens"];
        let extra = extra.iter().filter_map(|key| self.keys.get(*key)?.as_array()).flatten();
        // An unknown token gets the next id, so the order is that of transformers.
        let order = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
        let usual = order.iter().filter_map(|name| names.get(&format!("{name}_token")));
        let named = usual.chain(names.values()).map(String::as_str);
        let special = Vec::from_iter(named.chain(extra.filter_map(content)));

        let known = tokenizer.get_added_tokens_decoder();
        let older = self.added_ids.iter().filter_map(|(token, id)| {
            let id = id.as_u64().filter(|&id| !known.contains_key(&(id as u32)))?;
            Some((id, AddedToken::from(token, special.contains(&&**token))))
        });
        let listed = self.keys.get("added_tokens_decoder").and_then(Value::as_object);
        let listed = listed.into_iter().flatten().filter_map(|(id, token)| {
            Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?))
        });
        let by_id = BTreeMap::<u64, AddedToken>::from_iter(older.chain(listed));
        tokenizer.add_tokens(&Vec::from_iter(by_id.into_values()));

        let added = tokenizer.get_added_vocabulary().get_vocab();
        let missing = special.into_iter().filter(|token| !added.contains_key(*token));
        let missing = Vec::from_iter(missing.map(|token| AddedToken::from(token, true)));
        tokenizer.add_special_tokens(&missing);
        let splits = self.keys.get("split_special_tokens").and_then(Value::as_bool);
        tokenizer.set_encode_special_tokens(splits == Some(true));
        names
    }

    /// The special tokens by name. The config overrides the class's defaults, which override the
    /// end token that the model names.
    fn names(&self, tokenizer: &Tokenizer) -> BTreeMap<String, String> {
        let end = self.model_end.and_then(|id| tokenizer.id_to_token(id));
        let mut names = BTreeMap::from_iter(end.map(|token| ("eos_token".to_owned(), token)));
        let defaults = self.class.iter().flat_map(|class| class.default_tokens());
        let defaults = defaults.filter(|(_, token)| tokenizer.token_to_id(token).is_some());
        names.extend(defaults.map(|&(name, token)| (name.into(), token.into())));

        let own = self.keys.get("extra_special_tokens").and_then(Value::as_object);
        let usual = self.keys.iter().filter(|(key, _)| key.ends_with("_token"));
        for (name, token) in usual.chain(own.into_iter().flatten()) {
            match content(token) {
                Some(token) => names.insert(name.clone(), token.into()),
                None => names.remove(name),
            };
        }
        names
    }
}

/// A token's text, whether it is given alone or with its options.
fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// Returns the tokens that the post-processor puts before a text, and removes the post-processor,
/// since it also trims the white space from tokens' offsets.
pub fn take_start(tokenizer: &mut Tokenizer) -> tokenizers::Result<Vec<u32>> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![tokenizers::Token::new(TEXT, "a".into(), (0, 1))], 0);
    let framed = tokenizer.post_process(text, None, true)?;
    tokenizer.with_post_processor(None::<tokenizers::PostProcessorWrapper>);
    Ok(framed.get_ids().iter().copied().take_while(|&id| id != TEXT).collect())
}

/// The chat templates by name: the one `chosen`, or else those in files, or else in the config.
pub fn templates(
    chosen: Option<&Path>,
    file: &Path,
    config: &Map<String, Value>,
) -> Result<BTreeMap<String, String>, DataError> {
    let usual = [
        (chat::DEFAULT, file.with_file_name("chat_template.jinja")),
        (chat::WITH_TOOLS, file.with_file_name("additional_chat_templates/tool_use.jinja")),
    ];
    let files = match chosen {
        Some(path) => vec![(chat::DEFAULT, path.into())],
        None => usual.into_iter().filter(|(_, path)| path.exists()).collect(),
    };
    let read = |(name, path): (&str, PathBuf)| match read_text(&path) {
        Ok(source) => Ok((name.into(), source)),
        Err(cause) => Err(DataError::Unreadable { path, cause }),
    };
    let named = |it: &Value| Some((it["name"].as_str()?.into(), it["template"].as_str()?.into()));
    match config.get("chat_template").filter(|_| files.is_empty()) {
        Some(Value::String(source)) => Ok([(chat::DEFAULT.into(), source.clone())].into()),
        Some(Value::Array(list)) => Ok(list.iter().filter_map(named).collect()),
        Some(Value::Object(named)) => Ok(named
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.as_str()?.into())))
            .collect()),
        _ => files.into_iter().map(read).collect(),
    }
}

pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(fs::read_to_string(path)?.trim_start_matches('\u{feff}').into())
}

/// The JSON object in a file, or an empty one if there is no such file.
fn read_object(path: &Path) -> Result<Map<String, Value>, DataError> {
    match read_text(path) {
        Ok(json) => serde_json::from_str(&json).map_err(|cause| unusable(path, cause)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Map::new()),
        Err(cause) => Err(unusable(path, cause)),
    }
}

pub fn unusable(path: &Path, cause: impl ToString) -> DataError {
    DataError::Tokenizer { path: path.into(), cause: cause.to_string() }
}
