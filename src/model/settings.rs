//! The job file's `[model]` table, and the source that it names.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, de};

use super::error::{ModelError, unfit};
use super::folder::{self, FolderError};
use super::kept::Kept;
use crate::hub::Hub;
use crate::tensor::{Quantization, QuantizedWeight};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// An ONNX file or a Hugging Face folder.
    pub path: Option<PathBuf>,
    /// A name on the Hugging Face hub, in place of `path`.
    pub hub: Option<String>,
    pub revision: Option<String>,
    /// What `revision` stood for when the run began.
    pub commit: Option<String>,
    #[serde(default)]
    pub init: Init,
    /// Globs over whole weight names, in which `*` also matches dots.
    #[serde(default)]
    pub freeze: Vec<String>,
    /// Globs over the tensors to train that would otherwise stay constant.
    #[serde(default)]
    pub unfreeze: Vec<String>,
    /// How the frozen weights of linear layers are held, but for the output head and tied weights.
    #[serde(default, deserialize_with = "quantization", skip_serializing_if = "Option::is_none")]
    pub quantize: Option<Quantization>,
    /// Groups of weights that train as one, from the values of the first. By default, the groups
    /// that an exporter untied.
    pub tie: Option<Vec<Vec<String>>>,
    /// Whether the blocks that PyTorch's exporter traced apart ran under `torch.no_grad()`.
    pub no_grad: Option<bool>,
    /// The size of a fresh output layer.
    pub classes: Option<NonZeroUsize>,
    /// Tokens to add to a Hugging Face model's tokenizer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub new_tokens: Vec<String>,
    /// Keys of config.json that troupe does not know, and that do not change the result.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore_config: Vec<String>,
    /// What the job's run has kept of the files that it began with.
    #[serde(skip)]
    pub kept: Kept,
    /// For a job that only reads a checkpoint, the weights that were quantised as it was trained.
    /// Such a job freezes every weight or has no data, so it could not choose them again.
    #[serde(skip)]
    pub quantized_in_checkpoint: Option<BTreeMap<String, QuantizedWeight>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Init {
    #[default]
    Pretrained,
    Random,
}

/// Where a model's files lie on this machine.
#[derive(Debug)]
pub(super) struct Location {
    /// An ONNX file or a Hugging Face folder.
    pub path: PathBuf,
    /// The hub's commit, for a model that came from there.
    pub commit: Option<String>,
}

impl Settings {
    /// Takes the commit of the `earlier` job, so that a run goes on with the model that it began
    /// with, though the hub has a newer one.
    pub fn keep_commit_of(&mut self, earlier: &Self) {
        if (&self.hub, &self.revision) == (&earlier.hub, &earlier.revision) {
            self.commit = self.commit.take().or(earlier.commit.clone());
        }
    }

    /// Finds the model, and downloads it if need be.
    pub(super) fn locate(&self) -> Result<Location, ModelError> {
        let local = |path: &Path| Ok(Location { path: path.into(), commit: self.commit.clone() });
        if let Some(kept) = &self.kept.weights {
            return local(kept);
        }
        match (&self.path, &self.hub) {
            (Some(_), None) if self.revision.is_some() || self.commit.is_some() => {
                Err(unfit("`model.revision` belongs to `model.hub`", "remove it"))
            }
            (Some(path), None) if path.try_exists().is_ok_and(|exists| !exists) => Err(unfit(
                format!(
                    "`model.path` names {}, but there is no such file or folder",
                    path.display()
                ),
                "paths are relative to the job file; a name on the Hugging Face hub goes in `model.hub`",
            )),
            (Some(path), None) if is_part_of_model(path) => Err(unfit(
                format!("`model.path` names {}, which is only part of a model", path.display()),
                "name the folder that holds config.json and the safetensors weights",
            )),
            (Some(path), None) => local(path),
            (None, Some(name)) => {
                let revision =
                    self.commit.as_deref().or(self.revision.as_deref()).unwrap_or("main");
                let hub = Hub::from_env();
                let snapshot = match self.init {
                    Init::Pretrained => folder::fetch(&hub, name, revision)?,
                    Init::Random => hub.snapshot(name, revision).map_err(FolderError::from)?,
                };
                Ok(Location { path: snapshot.folder, commit: Some(snapshot.commit) })
            }
            _ => Err(unfit(
                "it is not clear which model to train",
                "set exactly one of `model.path`, to an ONNX file or a Hugging Face folder, and \
                 `model.hub`, to a name such as \"openai-community/gpt2\"",
            )),
        }
    }
}

/// Reads `model.quantize`. FP4 is no choice: it is as large as NF4 and less exact.
fn quantization<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Quantization>, D::Error> {
    match Option::<String>::deserialize(value)?.as_deref() {
        None => Ok(None),
        Some("nf4") => Ok(Some(Quantization::Nf4)),
        Some("int8") => Ok(Some(Quantization::Int8)),
        Some(other) => Err(de::Error::unknown_variant(other, &["nf4", "int8"])),
    }
}

fn is_part_of_model(path: &Path) -> bool {
    let is_part = |end: &OsStr| ["safetensors", "json", "gguf"].iter().any(|x| end == *x);
    path.is_file() && path.extension().is_some_and(is_part)
}

#[cfg(test)]
mod tests {
    use miette::Diagnostic;

    use super::*;

    #[test]
    fn a_path_that_is_no_model_gets_advice_on_hugging_face_models() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("model.safetensors"), "").unwrap();
        for (name, advice) in [("owner/name", "`model.hub`"), ("model.safetensors", "the folder")] {
            let table = format!("path = '{}'", folder.path().join(name).display());
            let error = toml::from_str::<Settings>(&table).unwrap().locate().unwrap_err();
            assert!(error.help().unwrap().to_string().contains(advice), "{name}: {error}");
        }
    }
}
