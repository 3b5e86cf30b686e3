//! What trains beside LoRA, and which adapters and configs are read. `tests/interop` has peft load
//! the same kinds of adapter.

use ndarray::{Axis, Slice};
use serde_json::{Value, json};
use troupe::tensor::{Stored, Tensor};

use crate::case::{configured, copy, tensors};
use crate::chat::{
    self, EMBEDDING, HEAD, TRAIN, assert_same_loss, edit_json, edit_weights, loss_of, read_json,
    reported_loss,
};
use crate::project::Project;
use crate::tolerance::for_all;

const ADAPTER_CONFIG: &str = "run/adapter/adapter_config.json";

/// No row of a token from 258 on has been trained: they are zeros in the embedding, and alike in the head.
fn with_untrained_tokens() -> Project {
    let project = chat::base().with(&["lora.rank=8"]);
    edit_weights(&project, |all| {
        for (name, factor) in [(EMBEDDING, 0.0), (HEAD, 1.0)] {
            let mut table = all[name].floats();
            let row = &table.index_axis(Axis(0), 258) * factor;
            table.slice_axis_mut(Axis(0), Slice::from(258..)).assign(&row);
            all.insert(name.into(), Stored::encode(&Tensor::F32(table)));
        }
    });
    project
}

fn assert_outputs_score_as_reported(project: &Project) {
    project.troupe("export run --to merged", &[]);
    assert_eq!(tensors(&project.path("merged")), tensors(&project.path("run/model")));
    for start in ["model.path=run/model", "lora.from=run/adapter"] {
        assert_same_loss(loss_of(project, &[start]), reported_loss(project));
    }
}

#[test]
fn lora_learns_an_end_of_turn_that_the_base_never_trained() {
    let project = with_untrained_tokens().with(&["train.steps=150"]);
    project.troupe(TRAIN, &[]);
    let last = project.log("run/metrics.jsonl").pop().unwrap();
    assert!(last["loss"].as_f64().unwrap() < 0.1, "{last}");
    assert_eq!(project.troupe("sample run When?", &[]).stdout, "At six.\n");
    let rows = json!({"lm_head": [260, 261], "model.embed_tokens": [260, 261]});
    assert_eq!(read_json(&project, ADAPTER_CONFIG)["trainable_token_indices"], rows);
    assert_outputs_score_as_reported(&project);
}

#[test]
fn a_model_that_knows_its_tokens_gets_a_plain_adapter() {
    let project = chat::base().with(&["lora.rank=2"]);
    project.write("model/generation_config.json", r#"{"eos_token_id": [257, 260]}"#);
    project.troupe(TRAIN, &[]);
    assert!(tensors(&project.path("run/adapter")).keys().all(|name| name.contains(".lora_")));
}

#[test]
fn trained_rows_move_as_they_do_in_a_whole_table_on_any_split() {
    let step = ["optimizer.kind=sgd", "optimizer.clip_norm=1e9", "train.steps=1"];
    for is_tied in [false, true] {
        let project = with_untrained_tokens().with(&step);
        if is_tied {
            chat::tie_head(&project);
        }
        project.troupe("train job.toml --out whole", &["model.unfreeze=['*embed*', 'lm_head.*']"]);
        project.troupe(TRAIN, &["pipeline.stages=3"]);
        let [base, whole, rows] =
            ["model", "whole/model", "run/model"].map(|x| tensors(&project.path(x)));
        for name in [EMBEDDING, HEAD].into_iter().filter(|name| base.contains_key(*name)) {
            let mut expected = base[name].floats();
            let trained = Slice::from(260..262);
            let moved = whole[name].floats();
            expected.slice_axis_mut(Axis(0), trained).assign(&moved.slice_axis(Axis(0), trained));
            assert_ne!(expected, base[name].floats());
            assert!((expected - rows[name].floats()).iter().all(|gap| gap.abs() < 1e-6), "{name}");
        }
    }
}

#[test]
fn a_run_that_began_without_trained_rows_goes_on_without_them() {
    let project = with_untrained_tokens();
    let without = ["lora.train_tokens=[]", "lora.train_head=false"];
    project.troupe("train job.toml --out whole", &without);
    project.troupe(&format!("{TRAIN} --stop-after 2"), &without);
    // The job as troupe 0.1 stored it.
    let stored = project.read("run/job.toml");
    let lines =
        stored.lines().filter(|x| !x.starts_with("train_tokens") && !x.starts_with("train_head"));
    project.write("run/job.toml", Vec::from_iter(lines).join("\n"));
    project.troupe("eval run", &[]);
    project.troupe(TRAIN, &[]);
    assert_eq!(tensors(&project.path("run/model")), tensors(&project.path("whole/model")));
}

#[test]
fn unfrozen_weights_train_beside_adapters_and_are_saved_with_them() {
    let cases = [
        (false, "lm_head.*", HEAD),
        (true, "lm_head.*", EMBEDDING),
        (false, "*norm.weight", "model.norm.weight"),
        (false, "*.q_proj.weight", "model.layers.0.self_attn.q_proj.weight"),
    ];
    for_all(&cases, |&(is_tied, glob, weight)| {
        let project = chat::base().with(&["lora.rank=2", &format!("model.unfreeze=['{glob}']")]);
        if is_tied {
            chat::tie_head(&project);
        }
        project.troupe(TRAIN, &[]);
        assert!(project.checkpoint("run").contains_key(&format!("weights/{weight}")));
        assert_outputs_score_as_reported(&project);
    });
}

#[test]
fn new_tokens_take_spare_rows_or_new_ones_and_are_learned() {
    let cases = [(384, false, true), (264, false, true), (264, true, true), (264, false, false)];
    for_all(&cases, |&(vocabulary, is_tied, has_lora)| {
        let project = chat::base().with(&["model.new_tokens=['<yes>', '<no>']", "train.steps=60"]);
        let project = project.with(if has_lora { &["lora.rank=8"] } else { &[] });
        chat::write_chats(&project, "<no><yes>");
        if vocabulary < 384 {
            chat::trim_vocabulary(&project);
        }
        if is_tied {
            chat::tie_head(&project);
        }
        project.troupe(TRAIN, &[]);
        assert_eq!(project.troupe("sample run When? --max-tokens 3", &[]).stdout, "<no><yes>\n");
        assert_eq!(read_json(&project, "run/model/config.json")["vocab_size"], vocabulary);
        let last = &read_json(&project, "run/model/tokenizer.json")["added_tokens"][7];
        assert_eq!((&last["id"], &last["content"]), (&json!(263), &json!("<no>")));
        if has_lora {
            assert_outputs_score_as_reported(&project);
        } else {
            assert_same_loss(loss_of(&project, &["model.path=run/model"]), reported_loss(&project));
        }
    });
}

fn with_adapter_keys(keys: &Value) -> Project {
    let project = copy("lora_llama");
    edit_json(&project, "adapter/adapter_config.json", |config| {
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    });
    project
}

#[test]
fn an_adapter_that_is_no_plain_lora_is_refused_by_key() {
    let settings = json!({
        "init_lora_weights": "pissa_niter_4",
        "peft_type": "ADALORA",
        "lora_bias": true,
        "rank_pattern": {"q_proj": 4},
        "arrow_config": {"top_k": 2},
        "target_parameters": ["mlp.up_proj.weight"],
        "a_later_variant": 0.5,
        "layers_to_transform": [1],
        "exclude_modules": ["q_proj"],
        "target_modules": ["q_proj"],
    });
    for (key, value) in settings.as_object().unwrap() {
        with_adapter_keys(&json!({key: value})).assert_refused(&[], &[&format!("`{key}`")]);
    }
}

#[test]
fn an_adapter_brings_its_dropout_and_may_have_keys_that_change_nothing() {
    let project = with_adapter_keys(&json!({
        "lora_dropout": 0.25, "enable_lora": null, "merge_weights": false, "a_later_variant": null,
        "init_lora_weights": "gaussian", "auto_mapping": {"parent_library": "transformers"},
    }));
    project.troupe(TRAIN, &[]);
    assert_eq!(read_json(&project, ADAPTER_CONFIG)["lora_dropout"], 0.25);
}

#[test]
fn an_unknown_setting_of_a_model_is_refused_unless_the_job_vouches_for_it() {
    let cases = [
        (json!({"attention_chunk_size": 4}), "attention_chunk_size"),
        (json!({"rope_interleaved": true}), "rope_interleaved"),
        (json!({"no_rope_layers": [1, 0]}), "no_rope_layers"),
        (
            json!({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}),
            "rope_scaling.alpha",
        ),
    ];
    for (keys, name) in cases {
        let project = configured("llama2", keys);
        project.assert_refused(&[], &[&format!("`{name}`"), "model.ignore_config"]);
        project.plan(&[&format!("model.ignore_config=['{name}']")]);
    }
    let project = configured("llama2", json!({"transformers_weights": "other.safetensors"}));
    project.assert_refused(&[], &["`transformers_weights`"]);
}

#[test]
fn the_keys_that_published_models_carry_are_taken() {
    let common = json!({
        "_name_or_path": "a/b", "transformers_version": "4.40.0", "use_cache": true, "is_decoder": true,
        "return_dict": true, "max_length": 20, "top_k": 50, "id2label": {"0": "LABEL_0"}, "_num_labels": 1,
        "unsloth_fixed": true, "transformers.js_config": {"kv_cache_dtype": {}}, "sep_token_id": 3,
    });
    let cases = [
        (
            "llama2",
            json!({"pretraining_tp": 2, "is_llama_config": true, "rope_interleaved": false}),
        ),
        ("mistral", json!({"attention_bias": false, "attn_implementation": "eager"})),
        ("qwen2", json!({"use_mrope": false, "max_window_layers": 1})),
        (
            "qwen3",
            json!({"sliding_window": null, "use_sliding_window": false, "layer_types": null}),
        ),
        (
            "gpt2",
            json!({
                "n_ctx": 1024, "summary_first_dropout": 0.1, "summary_use_proj": true, "n_special": 0,
                "predict_special_tokens": true, "task_specific_params": {"text-generation": {"max_length": 50}},
            }),
        ),
    ];
    for (case, mut keys) in cases {
        keys.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
        configured(case, keys).plan(&[]);
    }
}
