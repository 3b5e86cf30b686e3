//! Low-rank adapters on ONNX models. `tests/hub` compares those of Hugging Face models with peft's.

use crate::learn::{assert_close, weights};
use crate::net::{Layout, Net, classified, tokens, tower, transformer};
use crate::project::Project;

/// With dropout, a tied head, and weights that are stored in both orientations.
fn language() -> Project {
    let project = Project::new(&transformer(11, Layout::BatchFirst).file(), &tokens(9, 11));
    project.with(&[
        "loss.kind=causal_lm",
        "data.eval=train.safetensors",
        "lora.rank=3",
        "lora.alpha=5",
    ])
}

#[test]
fn adapters_start_by_changing_nothing_and_are_all_that_trains_without_the_head() {
    let project = Project::new(&tower(3).file(), &classified(8));
    let (full, adapted) =
        (project.learn(&[]), project.learn(&["lora.rank=2", "lora.train_head=false"]));
    assert_close(adapted.steps[0].loss, full.steps[0].loss);
    let names =
        ["h.0.lora_A.weight", "h.0.lora_B.weight", "h.1.lora_A.weight", "h.1.lora_B.weight"];
    assert_eq!(Vec::from_iter(adapted.weights.keys()), names);
    let with_head = project.plan(&[
        "lora.targets=['h.1']",
        "lora.train_head=false",
        "model.unfreeze=['h.2.w']",
    ]);
    assert_eq!(with_head["trained"], serde_json::json!([names[2], names[3], "h.2.w"]));
}

#[test]
fn a_classifiers_fresh_head_trains_beside_the_adapters() {
    let project = Project::empty();
    for name in ["job.toml", "model.onnx", "train.safetensors"] {
        project
            .write(name, std::fs::read(format!("tests/fixtures/lora-frozen-head/{name}")).unwrap());
    }
    let project = project.with(&["metrics.listen=off", "pipeline.devices=['cpu']"]);
    project.troupe("train job.toml --out run", &[]);
    let last = project.log("run/metrics.jsonl").pop().unwrap();
    assert!(last["loss"].as_f64().unwrap() < 0.1, "{last}");
    let trained = project.plan(&[])["trained"].as_array().unwrap().clone();
    let whole = trained.iter().filter_map(|x| x.as_str()).filter(|name| !name.contains(".lora_"));
    let head =
        ["classifier.bias", "classifier.weight", "pre_classifier.bias", "pre_classifier.weight"];
    assert_eq!(Vec::from_iter(whole), head);
}

#[test]
fn a_head_that_scores_tokens_or_is_frozen_by_name_stays() {
    let classifier = Project::new(&tower(3).file(), &classified(8));
    for project in [language(), classifier.with(&["lora.rank=2", "model.freeze=['h.2.*']"])] {
        let trained = project.plan(&[])["trained"].as_array().unwrap().clone();
        assert!(
            trained.iter().all(|name| name.as_str().unwrap().contains(".lora_")),
            "{trained:?}"
        );
    }
}

#[test]
fn adapters_with_dropout_do_not_depend_on_the_split() {
    let project = language().with(&["lora.dropout=0.3"]);
    let whole = project.learn(&["train.micro_batch_size=4"]);
    for settings in [
        ["pipeline.stages=4", "train.micro_batch_size=1", "pipeline.recompute=always"],
        ["pipeline.stages=2", "train.micro_batch_size=3", "pipeline.schedule=zbv"],
    ] {
        project.learn(&settings).assert_same_as(&whole);
    }
    assert_ne!(whole.weights, project.learn(&["lora.dropout=0.0"]).weights);
}

#[test]
fn the_merged_model_has_the_loss_of_the_adapted_one() {
    let project = language().with(&["train.steps=6", "optimizer.lr=0.5"]);
    project.troupe("train job.toml --out run", &[]);
    std::fs::remove_file(project.path("train.safetensors")).unwrap();
    project.troupe("export run --to merged.onnx", &[]);
    let [before, after] = ["model.onnx", "merged.onnx"].map(|x| weights(&project.weights(x)));
    assert_eq!(after, weights(&project.weights("run/model.onnx")));
    assert_eq!(after["embed.table"], before["embed.table"]);
    assert!(["h.0.attn.wq", "h.1.mlp.up"].iter().all(|name| after[*name] != before[*name]));

    project.write_columns("train.safetensors", &tokens(9, 11));
    let adapted = project.troupe("eval run", &[]).json()["loss"].as_f64().unwrap();
    let merged = project.learn(&["model.path=merged.onnx", "optimizer.lr=0"]);
    assert_close(merged.evaluation.unwrap().loss, adapted);
}

#[test]
fn a_loss_of_the_models_own_is_still_read_row_by_row() {
    let net = Net::new(&[("x", "0.")]).layer("a", "x = MatMul x w:4x4; x = Tanh x");
    let net = net.layer("b", "x = MatMul x w:4x1; x = Mul x x; x = ReduceSum x keepdims=0");
    let project = Project::new(&net.file(), &classified(8)[..1]).with(&["lora.rank=2"]);
    let [one, four] =
        [1, 4].map(|rows| project.learn(&[&format!("train.micro_batch_size={rows}")]));
    one.assert_same_as(&four);
}

#[test]
fn every_target_must_name_a_layer_that_can_be_merged() {
    let project = language();
    project.assert_refused(
        &["lora.targets=['wq', 'wv_']"],
        &["`wv_` matches no linear layer", "`wv`"],
    );
    project.assert_refused(&["lora.targets=['head']"], &["`head` shares `embed.table`"]);
    project.assert_refused(&["lora.dropout=1"], &["`lora.dropout` must be"]);
    project.assert_refused(&["lora.from=nowhere"], &["nowhere", "adapter_config.json"]);
}

#[test]
fn a_run_never_goes_on_with_other_adapters() {
    let project = language();
    project.troupe("train job.toml --out run --stop-after 1", &[]);
    for change in ["lora.alpha=6", "lora.rank=2", "lora.targets=['wq']"] {
        let attempt = project.attempt("train job.toml --out run --accept-changes", &[change]);
        attempt.assert_refusal(&["`[lora]` does not give the rank, alpha and layers"]);
    }
}
