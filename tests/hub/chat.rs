//! The tiny chat model as a base model: its turns end in a token that it does not stop at.

use std::fs;

use ndarray::{Axis, Slice};
use serde_json::{Value, json};
use troupe::tensor::file::{self, Tensors};
use troupe::tensor::{Encoding, Stored, Tensor};

use crate::case::tensors;
use crate::project::Project;

pub const TRAIN: &str = "train job.toml --out run";
pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";
pub const TEXT_END: u32 = 257;
pub const TURN_END: u32 = 260;

const JOB: &str = "
model.path = 'model'
data = { train = 'chats.jsonl', eval = 'held.jsonl', shuffle = false, pack = false, cache = 'cache' }
train = { steps = 4, batch_size = 1 }
optimizer.lr = 0.01
pipeline.devices = ['cpu']
metrics.listen = 'off'
";

pub fn base() -> Project {
    let project = Project::empty();
    for entry in fs::read_dir("tests/fixtures/chat-model").unwrap().map(Result::unwrap) {
        let name = format!("model/{}", entry.file_name().display());
        project.write(&name, fs::read(entry.path()).unwrap());
    }
    edit_json(&project, "model/tokenizer.json", |tokenizer| {
        let tokens = tokenizer["added_tokens"].as_array_mut().unwrap();
        tokens.push(tokens[4].clone());
        tokens[1]["content"] = json!("</s>");
        tokens[4]["content"] = json!("<|end|>");
        tokens[5]["id"] = json!(261);
    });
    edit_json(&project, "model/tokenizer_config.json", |config| {
        config["eos_token"] = json!("</s>");
        config["pad_token"] = json!("</s>");
    });
    write_chats(&project, "At six.");
    project.write("job.toml", JOB);
    project
}

/// One conversation to train on, and one like it to evaluate on.
pub fn write_chats(project: &Project, answer: &str) {
    for (file, question) in [("chats.jsonl", "When?"), ("held.jsonl", "When!")] {
        let turns = [("user", question), ("assistant", answer)];
        let messages = turns.map(|(role, text)| json!({"role": role, "content": text}));
        project.write(file, json!({"messages": messages}).to_string());
    }
}

pub fn read_json(project: &Project, name: &str) -> Value {
    project.read(name).parse().unwrap()
}

pub fn edit_json(project: &Project, name: &str, edit: impl FnOnce(&mut Value)) {
    let mut value = read_json(project, name);
    edit(&mut value);
    project.write(name, value.to_string());
}

/// Gives the model other weights, in a new file.
pub fn edit_weights(project: &Project, edit: impl FnOnce(&mut Tensors)) {
    let mut weights = tensors(&project.path("model"));
    edit(&mut weights);
    file::write(&project.path("model/model.safetensors"), &weights).unwrap();
}

pub fn store_in_bf16(project: &Project) {
    edit_weights(project, |all| all.values_mut().for_each(|x| *x = x.converted(Encoding::Bf16)));
    edit_json(project, "model/config.json", |config| config["torch_dtype"] = json!("bfloat16"));
}

pub fn tie_head(project: &Project) {
    edit_weights(project, |all| _ = all.remove(HEAD));
    edit_json(project, "model/config.json", |config| config["tie_word_embeddings"] = json!(true));
}

/// Leaves the vocabulary no spare rows.
pub fn trim_vocabulary(project: &Project) {
    const TOKENS: usize = 262;
    edit_weights(project, |all| {
        for (_, table) in all.iter_mut().filter(|(name, _)| [EMBEDDING, HEAD].contains(&&***name)) {
            let rows = table.floats().slice_axis(Axis(0), Slice::from(..TOKENS)).to_owned();
            *table = Stored::encode(&Tensor::F32(rows));
        }
    });
    edit_json(project, "model/config.json", |config| config["vocab_size"] = json!(TOKENS));
}

/// The last evaluation loss that the run printed.
pub fn reported_loss(project: &Project) -> f64 {
    project.log("run/eval.jsonl").last().unwrap()["loss"].as_f64().unwrap()
}

/// The evaluation loss of a model as its files have it, under these settings of a bare job.
pub fn loss_of(project: &Project, settings: &[&str]) -> f64 {
    _ = fs::remove_dir_all(project.path("scored"));
    project.write("score.toml", JOB);
    let still = [settings, &["train.steps=1", "optimizer.lr=0"]].concat();
    project.troupe("train score.toml --out scored", &still);
    project.log("scored/eval.jsonl")[0]["loss"].as_f64().unwrap()
}

#[track_caller]
pub fn assert_same_loss(a: f64, b: f64) {
    assert!((a - b).abs() < 1e-4, "{a} is not {b}");
}
