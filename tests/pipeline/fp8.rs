//! Training with the large products in FP8.

use serde_json::json;
use troupe::compile::{Pass, Work};
use troupe::plan::EntryId;

use crate::learn::Learned;
use crate::memory::{llama, savings, train_saving};
use crate::project::Project;
use crate::tolerance::for_all;

const FP8: &str = "train.precision=fp8";
const GPU: &str = "pipeline.devices=['cuda:0']";
const CPU: &str = "pipeline.devices=['cpu']";
const LORA: [&str; 2] = ["lora.rank=4", "lora.alpha=4"];

/// The smallest Llama whose MLPs are in FP8. Its attention's projections are not.
fn small_llama(layers: usize) -> Project {
    let config = json!({
        "vocab_size": 2048, "hidden_size": 512, "intermediate_size": 2048, "attention_bias": true,
        "num_hidden_layers": layers, "num_attention_heads": 8, "num_key_value_heads": 2,
    });
    llama(config, [4, 11]).with(&[FP8, "optimizer.lr=0.01", "pipeline.stages=1"])
}

/// How far apart two runs moved the weights, as a share of the second's move.
fn gap(got: &Learned, want: &Learned) -> f64 {
    let [got, want] = [got, want].map(|run| run.updates().into_values().flatten());
    let (gap, size) =
        got.zip(want).fold((0.0, 0.0), |(gap, size), (a, b)| (gap + (a - b).powi(2), size + b * b));
    f64::sqrt(gap / size)
}

#[test]
fn fp8_follows_bf16() {
    follows_bf16(CPU);
}

#[test]
#[ignore = "needs a GPU with FP8"]
fn gpu_fp8_follows_bf16() {
    follows_bf16(GPU);
}

/// One product is off by about 6% in FP8, and a gradient passes through several.
fn follows_bf16(device: &str) {
    let variants: [&[&str]; 3] = [&[], &LORA, &[LORA[0], LORA[1], "model.quantize=nf4"]];
    for_all(&variants, |settings| {
        let project = small_llama(2).with(&[device]).with(settings);
        let (fp8, bf16) = (project.learn(&[]), project.learn(&["train.precision=bf16"]));
        for (a, b) in fp8.steps.iter().zip(&bf16.steps) {
            assert!((a.loss / b.loss - 1.0).abs() < 0.01, "{} and {}", a.loss, b.loss);
        }
        let gap = gap(&fp8, &bf16);
        assert!((0.02..0.2).contains(&gap), "{gap}");
    });
}

#[test]
fn the_split_and_the_micro_batch_do_not_change_the_codes() {
    let project = small_llama(2).with(&[CPU, "train.steps=1", "train.micro_batch_size=4"]);
    let whole = project.learn(&[]);
    let variants: [&[&str]; 5] = [
        &["train.micro_batch_size=1"],
        &["train.micro_batch_size=2", "pipeline.replicas=2", "pipeline.shard=weights"],
        &["train.micro_batch_size=3", "pipeline.offload=always"],
        &["train.micro_batch_size=2", "pipeline.replicas=2"],
        &["pipeline.recompute=always"],
    ];
    for settings in variants {
        let gap = gap(&project.learn(settings), &whole);
        assert!(gap < 1e-4, "{settings:?}: {gap}");
    }
}

#[test]
fn verify_passes_across_splits() {
    verifies(CPU);
}

#[test]
#[ignore = "needs a GPU with FP8"]
fn gpu_verify_passes_across_splits() {
    verifies(GPU);
}

fn verifies(device: &str) {
    let variants: [&[&str]; 2] = [
        &["pipeline.stages=3", "train.micro_batch_size=1"],
        &["pipeline.stages=2", "pipeline.schedule=zero_bubble", "optimizer={lr=1e-4}"],
    ];
    for_all(&variants, |settings| {
        small_llama(2).with(&[device]).troupe("verify job.toml", settings);
    });
}

#[test]
fn a_model_too_small_to_gain_is_told_so() {
    let config = json!({
        "vocab_size": 64, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 2,
    });
    let is_told = |project: Project| {
        project.troupe("plan job.toml --json", &[CPU, FP8]).stderr.contains("all are in bf16")
    };
    assert!(is_told(llama(config, [2, 8])) && !is_told(small_llama(1)));
}

#[test]
fn tiles_keep_their_products_in_fp8() {
    let project = small_llama(1).with(&[CPU, "pipeline.recompute=always"]);
    project.troupe("train job.toml --out whole", &[]);
    train_saving(&project, "tiled", &["train.micro_batch_size=4"], &savings(1, [0; 6]));
    let [whole, tiled] = ["whole", "tiled"].map(|run| project.log(&format!("{run}/metrics.jsonl")));
    for figure in ["loss", "grad_norm"] {
        let [a, b] = [&whole, &tiled].map(|log| log[1][figure].as_f64().unwrap());
        assert!((a / b - 1.0).abs() < 1e-4, "{figure}: {a} and {b}");
    }
}

#[test]
fn a_resumed_run_has_the_same_bits_and_evaluates_as_its_saved_model() {
    let project = small_llama(1).with(&[CPU, "data.eval='rows.safetensors'", "data.overlap=keep"]);
    project.troupe("train job.toml --out whole", &[]);
    project.troupe("train job.toml --out resumed --stop-after 1", &[]);
    project.troupe("train job.toml --out resumed", &[]);
    assert!(project.checkpoint("resumed") == project.checkpoint("whole"));

    let plan = project.setup(&[] as &[&str]).unwrap().plan;
    let evaluation = plan.stages[0].chunks[&0].compiled(EntryId(1)).program(Pass::Forward);
    assert!(
        !evaluation.tasks.iter().any(|x| matches!(&x.work, Work::MatMul(x) if x.scale.is_some()))
    );
}

#[test]
fn a_block_writes_its_operands_in_the_kernels_that_make_them() {
    let config = json!({
        "vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 3072,
        "num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 4,
    });
    let project = llama(config, [2, 64]).with(&[FP8, CPU, "pipeline.stages=1"]);
    let plan = project.setup(&["train.micro_batch_size=2"]).unwrap().plan;
    let compiled = plan.stages[0].chunks[&0].compiled(EntryId::MAIN);
    insta::assert_snapshot!(format!("{}\n{}", compiled.forward, compiled.backward));
}
