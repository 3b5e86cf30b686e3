//! Five steps of each case, against transformers' and peft's float64 runs.

use half::{bf16, f16};
use serde_json::{Value, json};
use troupe::tensor::Encoding;
use troupe::tensor::file::{self, Tensors};

use crate::case::{ADAPTED, FAMILIES, configured, copy, floats, open, tensors};
use crate::project::Project;
use crate::tolerance::{Shares, Tolerance, assert_within, distance, for_all, pairs};

const GPU: &str = "pipeline.devices=['cuda:0']";
const BF16: &str = "train.precision=bf16";
const UNSPLIT: &str = "pipeline.stages=1";
const SPLIT: &str = "pipeline.stages=3";
const TENSOR: &str = "pipeline.tensor=2";
const TRAIN: &str = "train job.toml --out run";

#[test]
fn one_stage_follows_transformers() {
    all_follow(&FAMILIES, &[&[UNSPLIT]]);
}

#[test]
fn three_stages_follow_transformers() {
    all_follow(&FAMILIES, &[&[SPLIT]]);
}

#[test]
fn bf16_with_recomputation_follows_transformers() {
    all_follow(&FAMILIES, &[&[BF16, "pipeline.stages=2", "pipeline.recompute=always"]]);
}

#[test]
fn lora_follows_peft() {
    all_follow(&ADAPTED, &[&[UNSPLIT], &[SPLIT], &[SPLIT, BF16]]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_follows_transformers_and_peft() {
    let cases = [&FAMILIES[..], &ADAPTED].concat();
    all_follow(&cases, &[&[GPU, SPLIT], &[GPU, UNSPLIT, BF16], &[GPU, SPLIT, BF16]]);
}

#[test]
fn tensor_groups_follow_transformers_and_peft() {
    let cases = [&FAMILIES[..], &ADAPTED].concat();
    let mesh = [TENSOR, "pipeline.stages=2", "pipeline.replicas=2"];
    all_follow(
        &cases,
        &[&[TENSOR, UNSPLIT], &mesh, &[TENSOR, SPLIT, BF16, "pipeline.recompute=always"]],
    );
}

#[test]
fn sharded_weights_follow_transformers_and_peft() {
    let cases = [&FAMILIES[..], &ADAPTED].concat();
    let sharded = "pipeline.shard=weights";
    let alone = [sharded, UNSPLIT, "pipeline.replicas=3"];
    let mesh = [sharded, TENSOR, "pipeline.stages=2", "pipeline.replicas=2"];
    all_follow(
        &cases,
        &[&alone, &mesh, &[&alone[..], &[BF16, "pipeline.offload=always"]].concat()],
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_follow_transformers_and_peft_through_nccl() {
    let common = [GPU, UNSPLIT, "metrics.listen=off"];
    let meshes = [TENSOR, "pipeline.shard=weights"].map(|mesh| [&common[..], &[mesh]].concat());
    all_follow_in(2, &["lora_gpt2", "nf4_llama"], &meshes.each_ref().map(Vec::as_slice));
}

#[test]
fn a_tensor_group_repeats_only_norms_biases_positions_adapters_and_a_lone_head_of_keys() {
    for_all(&[&FAMILIES[..], &ADAPTED].concat(), |case| {
        let project = copy(case);
        let config: Value = project.read("model/config.json").parse().unwrap();
        let mut allowed = vec!["norm", "ln_", "bias", "wpe", "lora_"];
        allowed.extend(["k_proj", "v_proj"].iter().filter(|_| config["num_key_value_heads"] == 1));
        for name in project.plan(&[TENSOR])["repeated"].as_array().unwrap() {
            assert!(allowed.iter().any(|x| name.as_str().unwrap().contains(x)), "{name}");
        }
    });
}

#[test]
fn offloading_follows_transformers_and_peft() {
    offloading_follows_on("pipeline.devices=['cpu']");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_offloading_follows_transformers_and_peft() {
    offloading_follows_on(GPU);
}

fn offloading_follows_on(device: &str) {
    let cases = [&FAMILIES[..], &ADAPTED].concat();
    let always = "pipeline.offload=always";
    all_follow(&cases, &[&[device, always, UNSPLIT], &[device, always, SPLIT, BF16]]);
}

#[test]
fn the_merged_model_the_adapter_and_eval_agree_with_peft_on_the_loss() {
    for_all(&ADAPTED, |case| {
        let project = copy(case);
        project.troupe(TRAIN, &[SPLIT]);
        let want = expected(&project)["final_loss"].as_f64().unwrap();
        let gap = |loss: &Value| (loss.as_f64().unwrap() / want - 1.0).abs();
        let evaluated = project.troupe("eval run --data train.safetensors", &[]).json();
        assert!(gap(&evaluated["loss"]) < 1e-4, "{evaluated}");

        // A first step's loss precedes its update.
        let all_rows = ["train.steps=1", "train.batch_size=40"];
        project.troupe(
            "train job.toml --out adapted",
            &[&all_rows[..], &["lora.from=run/adapter"]].concat(),
        );
        let job = project.read("job.toml").replace("[lora]\nfrom = \"adapter\"\n", "");
        project.write("merged.toml", job.replace("quantize = \"nf4\"\n", ""));
        project.troupe(
            "train merged.toml --out merged",
            &[&all_rows[..], &["model.path=run/model"]].concat(),
        );

        for run in ["adapted", "merged"] {
            let step = &project.log(&format!("{run}/metrics.jsonl"))[0];
            assert!(gap(&step["loss"]) < 1e-4, "{run}: {step}");
        }
    });
}

#[test]
fn each_dropout_of_a_config_applies_and_the_split_does_not_change_it() {
    let rates = [
        ("gpt2", "embd_pdrop"),
        ("gpt2", "attn_pdrop"),
        ("gpt2", "resid_pdrop"),
        ("mistral", "attention_dropout"),
    ];
    for_all(&rates, |&(case, key)| {
        let project = configured(case, json!({key: 0.5}));
        let whole = losses(&project, "whole", &[UNSPLIT, "train.micro_batch_size=8"]);
        assert_close(&whole, &losses(&project, "split", &[SPLIT, "pipeline.recompute=always"]));
        assert_close(&whole, &losses(&project, "shared", &[TENSOR, "pipeline.recompute=always"]));
        assert!((whole[0] - expected(&project)["loss"][0].as_f64().unwrap()).abs() > 1e-3);
    });
}

#[test]
fn a_random_start_needs_no_weights_and_depends_on_the_seed_alone() {
    for_all(&["gpt2", "qwen3"], |case| {
        let project = copy(case).with(&["model.init=random"]);
        std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
        let whole = losses(&project, "whole", &[UNSPLIT]);
        assert_close(&whole, &losses(&project, "split", &["pipeline.stages=4"]));
        assert_ne!(whole[0], losses(&project, "reseeded", &[UNSPLIT, "train.seed=1"])[0]);
        assert!((whole[0] - 40f64.ln()).abs() < 0.05, "a fresh model guesses evenly: {whole:?}");
    });
}

#[test]
fn a_misnamed_tensor_stops_training_before_it_starts() {
    let project = copy("mistral");
    let mut weights = tensors(&project.path("model"));
    let norm = weights.remove("model.norm.weight").unwrap();
    weights.insert("model.norm.gamma".into(), norm);
    file::write(&project.path("model/model.safetensors"), &weights).unwrap();
    project.assert_refused(&[], &["model.norm.weight", "model.norm.gamma"]);
}

#[test]
fn rows_longer_than_the_table_of_positions_are_refused() {
    let project = configured("gpt2", json!({"n_positions": 15}));
    project.assert_refused(&["model.init=random"], &["15", "16"]);
}

fn losses(project: &Project, run: &str, settings: &[&str]) -> Vec<f64> {
    project.troupe(&format!("train job.toml --out {run}"), settings);
    let steps = project.log(&format!("{run}/metrics.jsonl"));
    steps.iter().map(|step| step["loss"].as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_close(a: &[f64], b: &[f64]) {
    assert!(
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4),
        "{a:?} {b:?}"
    );
}

fn expected(project: &Project) -> Value {
    project.read("expected.json").parse().unwrap()
}

fn all_follow(cases: &[&str], variants: &[&[&str]]) {
    all_follow_in(1, cases, variants);
}

fn all_follow_in(processes: usize, cases: &[&str], variants: &[&[&str]]) {
    for_all(&pairs(cases, variants), |(case, settings)| {
        let project = copy(case);
        project.troupe_in(processes, TRAIN, settings);
        let tolerance = Tolerance::of(&project, settings.contains(&BF16));
        let steps = tolerance.of_steps(&project, &expected(&project));
        assert_within([steps, weight_shares(&tolerance, &project)].concat());
        let [mut source, saved] = ["model", "run/model"].map(|folder| {
            let mut config: Value = project.read(&format!("{folder}/config.json")).parse().unwrap();
            config.as_object_mut().unwrap().retain(|key, _| !key.ends_with("dtype"));
            config
        });
        source.as_object_mut().unwrap().remove("quantization_config");
        assert_eq!(saved, source);
    });
}

/// For the model and any adapter. What does not train must keep its values.
fn weight_shares(tolerance: &Tolerance, project: &Project) -> Shares {
    let model = open(project).unwrap();
    let weights = model.weight_shapes().into_keys().map(|name| (name.clone(), model.weight(&name)));
    let before: Tensors = weights.chain(tensors(&project.path("adapter"))).collect();
    let after = ["run/model", "run/adapter"].into_iter().flat_map(|x| tensors(&project.path(x)));
    let after: Tensors = after.collect();
    let shapes =
        |all: &Tensors| Vec::from_iter(all.iter().map(|(k, x)| (k.clone(), x.shape().to_vec())));
    assert_eq!(shapes(&before), shapes(&after));

    let trained = file::read(&project.path("expected.safetensors")).unwrap();
    for name in before.keys().filter(|name| !trained.contains_key(*name)) {
        assert!(before[name].floats() == after[name].floats(), "`{name}` must not change");
    }
    let share = |name: &String| {
        let [old, want, new] = [&before, &trained, &after].map(|all| floats(&all[name]));
        let stored = Vec::from_iter(want.iter().map(|&x| rounded(x, after[name].encoding())));
        let allowed = tolerance.of_tensor(&old, &want) + distance(&want, &stored);
        (name.clone(), distance(&want, &new) / allowed)
    };
    trained.keys().map(share).collect()
}

fn rounded(x: f32, encoding: Encoding) -> f32 {
    match encoding {
        Encoding::Bf16 => bf16::from_f32(x).into(),
        Encoding::F16 => f16::from_f32(x).into(),
        _ => x,
    }
}

#[test]
fn an_adapter_is_never_exported_into_a_models_folder() {
    let project = copy("lora_llama");
    project.troupe(TRAIN, &[]);
    for model in ["model", "run/model"] {
        let refused = project.attempt(&format!("export run --adapter --to {model}"), &[]);
        refused.assert_refusal(&["holds a whole model"]);
        assert!(!project.path(model).join("adapter_config.json").exists());
    }
    project.troupe("export run --adapter --to run/adapter", &[]);
}
