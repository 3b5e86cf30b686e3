//! A folder's safetensors files, checked against the weights that its config calls for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::error::{FolderError, Result};
use crate::model::families::{Architecture, Config, HEAD, Parameter};
use crate::names::any_matches;
use crate::tensor::file::{self, Tensors};
use crate::tensor::{DType, Stored};

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

/// Masks and frequencies that old checkpoints store, and that follow from the config.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];

pub struct WeightFiles {
    /// The index, if there is one, and then the safetensors files.
    pub files: Vec<PathBuf>,
    /// A tensor for each parameter, under the parameter's name.
    pub tensors: Tensors,
}

impl WeightFiles {
    pub fn open(
        folder: &Path,
        architecture: &Architecture,
        parameters: &BTreeMap<String, Parameter>,
    ) -> Result<Self> {
        let (index, shards) = find(folder)?;
        let mut tensors = Tensors::new();
        for shard in &shards {
            for (stored_as, tensor) in file::read(shard)? {
                let prefixed = format!("{}.{stored_as}", architecture.prefix);
                let name = if parameters.contains_key(&prefixed) { prefixed } else { stored_as };
                let is_buffer = BUFFERS.iter().any(|end| name.ends_with(end));
                if !is_buffer && tensors.insert(name.clone(), tensor).is_some() {
                    return Err(FolderError::Twice { folder: folder.into(), name });
                }
            }
        }
        // A tied pair may be stored under either name, or under both.
        if architecture.is_tied
            && let Some(head) = tensors.remove(&format!("{HEAD}.weight"))
        {
            let embedding = architecture.embedding_weight();
            if !are_equal(tensors.entry(embedding.clone()).or_insert(head.clone()), &head) {
                return Err(FolderError::Untied { folder: folder.into(), embedding });
            }
        }
        check(folder.into(), &tensors, parameters)?;
        Ok(Self { files: index.into_iter().chain(shards).collect(), tensors })
    }
}

/// Whether `save_pretrained` gives this name to a file of weights, or to their index.
pub fn is_weights_file(name: &str) -> bool {
    [SINGLE, INDEX].contains(&name) || any_matches(&["model-?????-of-?????.safetensors"], name)
}

/// The index, if there is one, and the files of tensors. Like transformers, prefers a single file.
fn find(folder: &Path) -> Result<(Option<PathBuf>, Vec<PathBuf>)> {
    let single = folder.join(SINGLE);
    let index = folder.join(INDEX);
    if single.exists() {
        return Ok((None, vec![single]));
    }
    if index.exists() {
        let shards = shards(&index)?.iter().map(|name| folder.join(name)).collect();
        return Ok((Some(index), shards));
    }
    let model = folder.display().to_string();
    Err(match PICKLES.into_iter().find(|name| folder.join(name).exists()) {
        Some(file) => FolderError::Pickle { model, file },
        None => FolderError::NoWeights { model },
    })
}

/// The names of the files that an index lists, which all lie beside it.
pub fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let places = Config::read(index)?.table("weight_map")?;
    let shard = |tensor| {
        let file = places.text(tensor)?.unwrap_or_default().to_owned();
        match file.ends_with(".safetensors") && !file.contains(['/', '\\', ':']) {
            true => Ok(file),
            false => Err(FolderError::Escapes { index: index.into(), file }),
        }
    };
    places.keys().map(shard).collect()
}

fn are_equal(a: &Stored, b: &Stored) -> bool {
    if a.encoding() == b.encoding() { a == b } else { a.decode() == b.decode() }
}

/// Fails unless the `tensors` are exactly the `parameters`, as floats of the right shapes.
fn check(
    folder: PathBuf,
    tensors: &Tensors,
    parameters: &BTreeMap<String, Parameter>,
) -> Result<()> {
    let spare = Vec::from_iter(tensors.keys().filter(|x| !parameters.contains_key(*x)).cloned());
    let names = Vec::from_iter(parameters.keys().filter(|x| !tensors.contains_key(*x)).cloned());
    if !names.is_empty() {
        return Err(FolderError::Missing { folder, names, spare });
    } else if !spare.is_empty() {
        return Err(FolderError::Spare { folder, names: spare });
    }
    for (name, Parameter { shape, .. }) in parameters {
        let tensor = &tensors[name];
        if tensor.shape() != shape || tensor.encoding().dtype() != DType::F32 {
            return Err(FolderError::Misshapen {
                folder,
                name: name.clone(),
                found: format!("{tensor:?}"),
                needed: shape.clone(),
            });
        }
    }
    Ok(())
}
