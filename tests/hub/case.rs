//! The committed cases, and ways to look at and damage a copy of one.

use std::fs;
use std::path::{Path, PathBuf};

use miette::Diagnostic;
use serde_json::Value;
use troupe::model::folder::{FolderError, ModelFolder, WeightInit};
use troupe::tensor::file::{self, Tensors};
use troupe::tensor::{Stored, Tensor};

use crate::project::Project;

pub const FAMILIES: [&str; 10] = [
    "llama2",
    "llama3",
    "llama3_v5",
    "llama_biased",
    "mistral",
    "mistral_mixed",
    "qwen2",
    "qwen3",
    "gpt2",
    "gpt2_scaled",
];
pub const ADAPTED: [&str; 8] = [
    "lora_llama",
    "lora_qwen2",
    "lora_gpt2",
    "dora_qwen2",
    "nf4_llama",
    "nf4_dora_gpt2",
    "saved_nf4_llama",
    "saved_fp4_gpt2",
];

pub fn folder(case: &str) -> PathBuf {
    Path::new("tests/hub/cases").join(case)
}

pub fn copy(case: &str) -> Project {
    let (project, folder) = (Project::empty(), folder(case));
    let files = glob::glob(&format!("{}/**/*.*", folder.display())).unwrap();
    for path in files.map(Result::unwrap) {
        project
            .write(path.strip_prefix(&folder).unwrap().to_str().unwrap(), fs::read(&path).unwrap());
    }
    project.with(&["metrics.listen=off", "pipeline.devices=['cpu']"])
}

/// A copy whose config has these keys in place of its own.
pub fn configured(case: &str, keys: Value) -> Project {
    let project = copy(case);
    let mut config: Value = project.read("model/config.json").parse().unwrap();
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    project.write("model/config.json", config.to_string());
    project
}

pub fn open(project: &Project) -> Result<ModelFolder, FolderError> {
    ModelFolder::open(&project.path("model"), WeightInit::Pretrained)
}

/// What all the safetensors files of a folder hold.
pub fn tensors(folder: &Path) -> Tensors {
    let files = glob::glob(&format!("{}/*.safetensors", folder.display())).unwrap();
    files.flat_map(|path| file::read(&path.unwrap()).unwrap()).collect()
}

pub fn floats(stored: &Stored) -> Vec<f32> {
    let Tensor::F32(array) = stored.decode() else { panic!("{stored:?} holds no floats") };
    array.into_iter().collect()
}

/// `result` must be an error whose message and help hold all of `words`.
#[track_caller]
pub fn assert_says<T>(result: Result<T, impl Diagnostic>, words: &[&str]) {
    let Err(error) = result else { panic!("there was no error to say {words:?}") };
    let message = format!("{error}\n{}", error.help().expect("every error says what to do"));
    assert!(words.iter().all(|word| message.contains(word)), "{message}\nshould say {words:?}");
}
