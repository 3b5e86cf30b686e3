//! Finds a tokenizer's file, on disk or on the hub, and parses it.

use std::path::{Path, PathBuf};

use tokenizers::{ModelWrapper, Tokenizer};

use crate::data::error::DataError;
use crate::data::settings::TOKENIZER_FILE;
use crate::hub::Hub;

/// The file behind the `tokenizer` of resolved settings: an absolute path, or else a name on the
/// Hugging Face hub, which is downloaded unless the cache has it.
pub fn tokenizer_file(name: &str) -> Result<PathBuf, DataError> {
    if Path::new(name).is_absolute() {
        return Ok(name.into());
    }
    let file = Hub::from_env().file(name, TOKENIZER_FILE);
    file.map_err(|error| DataError::Hub { name: name.into(), cause: error.into() })
}

/// As [`tokenizer_file`], with the config and the templates that go with it downloaded beside it.
pub fn whole_tokenizer(name: &str) -> Result<PathBuf, DataError> {
    if Path::new(name).is_absolute() {
        return Ok(name.into());
    }
    let snapshot = Hub::from_env().snapshot(name, "main");
    let file = snapshot.map(|snapshot| snapshot.folder.join(TOKENIZER_FILE));
    file.map_err(|error| DataError::Hub { name: name.into(), cause: error.into() })
}

/// The tokenizer, less the stored options that would cut, pad or randomise a text.
pub fn parse(json: &str) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer: Tokenizer = json.parse()?;
    tokenizer.with_padding(None).with_truncation(None)?;
    if let ModelWrapper::BPE(model) = tokenizer.get_model()
        && model.dropout.is_some()
    {
        let mut model = model.clone();
        model.dropout = None;
        tokenizer.with_model(model);
    }
    Ok(tokenizer)
}
