//! Model folders: what is refused when one is opened, and what is written.

use std::fs;

use serde_json::{Value, json};
use troupe::tensor::file::{self, Tensors};
use troupe::tensor::{Encoding, Stored};

use crate::case::{assert_says, configured, copy, open, tensors};
use crate::project::Project;

const NORM: &str = "model.norm.weight";
const INDEX: &str = "model/model.safetensors.index.json";

fn edited(case: &str, edit: impl FnOnce(&mut Tensors)) -> Project {
    let project = copy(case);
    let mut weights = tensors(&project.path("model"));
    edit(&mut weights);
    file::write(&project.path("model/model.safetensors"), &weights).unwrap();
    project
}

fn zeros(encoding: Encoding, size: usize) -> Stored {
    Stored::new(encoding, vec![size], vec![0; size * encoding.bytes()].into()).unwrap()
}

fn listing(project: &Project, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(project.path(folder)).unwrap();
    let mut names = Vec::from_iter(entries.map(|x| x.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn a_config_that_cannot_be_followed_is_refused_by_key() {
    let table = [
        ("llama2", json!({"model_type": "gemma"}), "`model_type` is \"gemma\""),
        ("llama2", json!({"model_type": null}), "`model_type`"),
        ("llama2", json!({"architectures": ["LlamaForSequenceClassification"]}), "`architectures`"),
        ("llama2", json!({"quantization_config": {"bits": 4}}), "`quantization_config`"),
        ("llama2", json!({"auto_map": {"AutoModelForCausalLM": "own.Model"}}), "`auto_map`"),
        ("llama2", json!({"is_causal": false}), "`is_causal`"),
        (
            "llama2",
            json!({"rope_scaling": {"type": "dynamic"}}),
            "`rope_scaling.type` is \"dynamic\"",
        ),
        ("llama2", json!({"rope_parameters": {"rope_type": "longrope"}}), "longrope"),
        ("llama2", json!({"rope_parameters": {"full_attention": {}}}), "`rope_parameters`"),
        ("llama2", json!({"rope_scaling": {"type": "linear"}}), "`rope_scaling.factor` is missing"),
        ("llama2", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        ("llama2", json!({"rope_theta": 0}), "`rope_theta`"),
        ("llama2", json!({"hidden_act": "xielu"}), "`hidden_act`"),
        ("llama2", json!({"hidden_size": "16"}), "`hidden_size`"),
        ("llama2", json!({"num_attention_heads": 0}), "`num_attention_heads`"),
        ("llama2", json!({"num_attention_heads": 32}), "`head_dim`"),
        ("llama2", json!({"num_key_value_heads": 3}), "`num_key_value_heads`"),
        ("llama2", json!({"num_hidden_layers": 1u64 << 40}), "`num_hidden_layers`"),
        ("llama2", json!({"pad_token_id": 40}), "`pad_token_id`"),
        ("qwen2", json!({"layer_types": ["full_attention"]}), "`layer_types`"),
        ("qwen2", json!({"layer_types": ["full_attention", "linear_attention"]}), "`layer_types`"),
        ("gpt2", json!({"add_cross_attention": true}), "`add_cross_attention`"),
        ("gpt2", json!({"n_head": 3}), "`n_head`"),
        ("gpt2", json!({"attn_pdrop": 1}), "`attn_pdrop`"),
    ];
    for (case, keys, words) in table {
        assert_says(open(&configured(case, keys)), &["config.json", words]);
    }
}

#[test]
fn no_value_of_any_key_causes_a_panic() {
    let values =
        json!([null, true, -1, 0, 1, 3, 1 << 20, u64::MAX, 1e300, "x", [], [-1], {"a": 1}]);
    for case in ["llama3", "qwen2", "qwen3", "gpt2_scaled"] {
        let project = copy(case);
        let config: Value = project.read("model/config.json").parse().unwrap();
        let pointers = config.as_object().unwrap().iter().flat_map(|(key, value)| {
            let inner = value.as_object().into_iter().flat_map(|keys| keys.keys());
            inner.map(move |inner| format!("/{key}/{inner}")).chain([format!("/{key}")])
        });
        for pointer in pointers {
            for value in values.as_array().unwrap() {
                let mut config = config.clone();
                *config.pointer_mut(&pointer).unwrap() = value.clone();
                project.write("model/config.json", config.to_string());
                _ = open(&project);
            }
        }
    }
}

#[test]
fn weights_that_do_not_fit_the_config_are_refused_by_name() {
    let with = |name: &str, tensor| edited("mistral", |all| _ = all.insert(name.into(), tensor));
    assert_says(open(&edited("mistral", |all| _ = all.remove(NORM))), &["lack", NORM]);
    assert_says(open(&with(NORM, zeros(Encoding::F32, 15))), &[NORM, "f32[15]", "[16]"]);
    assert_says(open(&with(NORM, zeros(Encoding::I8, 16))), &[NORM, "i8[16]"]);
    assert_says(open(&with("score.weight", zeros(Encoding::F32, 2))), &["score.weight"]);
    assert_says(open(&with("norm.weight", zeros(Encoding::F32, 16))), &[NORM, "twice"]);
    let changed = |case, keys| open(&configured(case, keys));
    assert_says(changed("llama_biased", json!({"mlp_bias": false})), &["up_proj.bias"]);
    assert_says(
        changed("qwen3", json!({"tie_word_embeddings": false})),
        &["lack `lm_head.weight`"],
    );
    assert_says(changed("mistral", json!({"tie_word_embeddings": true})), &["the two differ"]);
}

#[test]
fn a_tied_pair_may_be_stored_under_the_name_of_the_head() {
    let model = open(&edited("gpt2", |all| _ = all.remove("wte.weight"))).unwrap();
    assert!(!model.weight_shapes().contains_key("lm_head.weight"));
    assert_eq!(model.weight("transformer.wte.weight").shape(), [40, 16]);
}

#[test]
fn a_folder_that_lacks_a_file_says_what_to_do() {
    let project = copy("llama3");
    let shard = open(&project).unwrap().files().pop().unwrap();
    fs::remove_file(&shard).unwrap();
    assert_says(open(&project), &[shard.to_str().unwrap()]);
    fs::remove_file(project.path(INDEX)).unwrap();
    assert_says(open(&project), &["no model.safetensors", "random"]);
    project.write("model/pytorch_model.bin", "");
    assert_says(open(&project), &["pickle", "save_pretrained"]);
    project.write("model/config.json", "{\n\"a\": }");
    assert_says(open(&project), &["config.json", "line 2"]);
    fs::remove_file(project.path("model/config.json")).unwrap();
    assert_says(open(&project), &["no config.json"]);
}

#[test]
fn an_index_cannot_name_a_file_outside_the_folder() {
    let project = copy("llama3");
    let absolute = project.path("expected.safetensors");
    for file in ["../expected.safetensors", absolute.to_str().unwrap()] {
        project.write(INDEX, json!({"weight_map": {NORM: file}}).to_string());
        assert_says(open(&project), &[file, "in the model's folder"]);
    }
}

#[test]
fn end_tokens_come_from_both_configs() {
    let project = configured("mistral", json!({"eos_token_id": [2, 5]}));
    project.write("model/generation_config.json", "\u{feff}{\"eos_token_id\": [7, 2]}\r\n");
    assert_eq!(open(&project).unwrap().end_tokens(), [7, 2, 5]);
}

#[test]
fn an_output_has_copies_of_the_other_files() {
    let project = copy("llama3");
    project.write("blob", "{{ messages }}\r\n");
    #[cfg(unix)]
    std::os::unix::fs::symlink("../blob", project.path("model/chat_template.jinja")).unwrap();
    #[cfg(not(unix))]
    fs::copy(project.path("blob"), project.path("model/chat_template.jinja")).unwrap();
    let model = open(&project).unwrap();
    fs::create_dir(project.path("out")).unwrap();
    model.write(&|name| model.weight(name), Encoding::Bf16, &project.path("out")).unwrap();

    assert_eq!(
        listing(&project, "out"),
        ["chat_template.jinja", "config.json", "model.safetensors"]
    );
    assert_eq!(tensors(&project.path("out")), tensors(&project.path("model")));
    assert_eq!(project.read("out/chat_template.jinja"), project.read("blob"));
    assert!(!project.path("out/chat_template.jinja").is_symlink());
}
