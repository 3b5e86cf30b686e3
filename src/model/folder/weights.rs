//! A folder's safetensors files, checked against the weights that its config calls for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::bitsandbytes::{PackedMatrix, take_packed};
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
    /// The parameters that are stored as floats, by name.
    pub tensors: Tensors,
    /// The others, which are stored in 4 bits.
    pub packed: BTreeMap<String, PackedMatrix>,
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
                let name = full_name(stored_as, architecture.prefix, parameters);
                let is_buffer = BUFFERS.iter().any(|end| name.ends_with(end));
                if !is_buffer && tensors.insert(name.clone(), tensor).is_some() {
                    return Err(FolderError::Twice { folder: folder.into(), name });
                }
            }
        }
        let mut packed = take_packed(&mut tensors, folder)?;
        if !packed.is_empty() {
            let transposed = architecture.transposed_weights();
            for (name, matrix) in &mut packed {
                matrix.format.is_transposed = transposed.contains(name);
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
        let weights = Self { files: index.into_iter().chain(shards).collect(), tensors, packed };
        weights.check(folder.into(), parameters)?;
        Ok(weights)
    }

    /// A parameter's values: mapped, or else dequantised.
    pub fn values(&self, name: &str) -> Stored {
        match self.packed.get(name) {
            Some(matrix) => matrix.format.unpack(&matrix.quantized()),
            None => self.tensors[name].clone(),
        }
    }

    /// Fails unless the weights are exactly the `parameters`, as floats or codes of the right shapes.
    fn check(&self, folder: PathBuf, parameters: &BTreeMap<String, Parameter>) -> Result<()> {
        let held = BTreeSet::from_iter(self.tensors.keys().chain(self.packed.keys()));
        let spare = held.iter().copied().filter(|x| !parameters.contains_key(*x));
        let spare = Vec::from_iter(spare.cloned());
        let names = Vec::from_iter(parameters.keys().filter(|x| !held.contains(x)).cloned());
        if !names.is_empty() {
            return Err(FolderError::Missing { folder, names, spare });
        } else if !spare.is_empty() {
            return Err(FolderError::Spare { folder, names: spare });
        }
        for (name, Parameter { shape, .. }) in parameters {
            let found = match (self.packed.get(name), self.tensors.get(name)) {
                (Some(x), _) if x.shape() != shape[..] => {
                    format!("{}{:?}", x.format.quantization, x.shape())
                }
                (_, Some(x)) if x.shape() != shape || x.encoding().dtype() != DType::F32 => {
                    format!("{x:?}")
                }
                _ => continue,
            };
            let needed = shape.clone();
            return Err(FolderError::Misshapen { folder, name: name.clone(), found, needed });
        }
        Ok(())
    }
}

/// A tensor's name with the decoder's `prefix`, if it is a parameter, or a part of a quantised one,
/// that was saved without.
fn full_name(stored_as: String, prefix: &str, parameters: &BTreeMap<String, Parameter>) -> String {
    let prefixed = format!("{prefix}.{stored_as}");
    let mut ends = prefixed.match_indices('.').map(|(at, _)| at).chain([prefixed.len()]);
    if ends.any(|end| parameters.contains_key(&prefixed[..end])) { prefixed } else { stored_as }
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
