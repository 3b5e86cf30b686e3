//! What the planner chooses, and what it says when nothing fits.

use serde_json::Value;
use troupe::job::JobSource;
use troupe::plan::Placement;

use crate::learn::cut_at;
use crate::memory::llama;
use crate::net::{Net, floats, integers};
use crate::project::Project;

/// Eight blocks whose activations outweigh their weights, and a head of so many classes.
fn deep(classes: usize) -> Project {
    let block = |net: Net, n| {
        let nodes = format!(
            "h = MatMul x up{n}:8x64; h = Tanh h; h = Dropout h 0.1; h = MatMul h down{n}:64x8; x = Add x h"
        );
        net.layer(&format!("h.{n}"), &nodes)
    };
    let net = (0..8)
        .fold(Net::new(&[("x", "0.")]), block)
        .layer("head", &format!("x = MatMul x head:8x{classes}"));
    let columns = [("x", floats("x", &[16, 64, 8])), ("labels", integers("labels", &[16, 64], 3))];
    Project::new(&net.file(), &columns).with(&[
        "loss.kind=cross_entropy",
        "train.batch_size=16",
        "train.steps=2",
    ])
}

fn memory(plan: &Value) -> u64 {
    plan["stages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|stage| stage["memory_bytes"].as_u64().unwrap())
        .sum()
}

fn recomputed(plan: &Value) -> usize {
    plan["stages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|stage| stage["recomputed"].as_array().unwrap().len())
        .sum()
}

fn limit(bytes: u64) -> String {
    format!("pipeline.memory_limit={bytes}")
}

#[test]
fn only_as_much_is_recomputed_as_it_takes_to_fit() {
    let project = deep(3).with(&["pipeline.stages=2", "train.micro_batch_size=8"]);
    let [never, always] =
        ["never", "always"].map(|x| project.plan(&[&format!("pipeline.recompute={x}")]));
    assert_eq!((recomputed(&project.plan(&[])), recomputed(&never)), (0, 0));
    let between = (memory(&never) + memory(&always)) / 2;
    let plan = project.plan(&[&limit(between)]);
    assert!(
        memory(&plan) <= between && (1..recomputed(&always)).contains(&recomputed(&plan)),
        "{plan}"
    );
    project.learn(&[&limit(between)]).assert_same_as(&project.learn(&[]));

    let words = [
        "needs",
        "on cpu",
        "may use",
        "pipeline.recompute = \"auto\"",
        "train.micro_batch_size = ",
    ];
    project.assert_refused(&[&limit(between), "pipeline.recompute=never"], &words);
}

#[test]
fn an_open_micro_batch_size_shrinks_to_fit() {
    let project = deep(3).with(&["pipeline.stages=1", "pipeline.recompute=never"]);
    let tight = memory(&project.plan(&["train.micro_batch_size=2"]));
    let plan = project.plan(&[&limit(tight)]);
    assert!(memory(&plan) <= tight && plan["micro_batch_size"].as_u64() <= Some(2), "{plan}");
    project.assert_refused(&["pipeline.memory_limit='10 KiB'"], &["10.00 KiB"]);
}

#[test]
fn the_stage_with_a_large_head_gets_fewer_layers() {
    let layers = |classes| {
        deep(classes).plan(&["pipeline.stages=2"])["stages"][1]["weights"].as_array().unwrap().len()
    };
    assert!(layers(3) >= 7 && layers(2048) <= 3, "{} and {}", layers(3), layers(2048));
}

#[test]
fn the_printed_tables_give_the_same_split() {
    for schedule in ["1f1b", "zbv", "interleaved"] {
        let project =
            deep(3).with(&[&format!("pipeline.schedule='{schedule}'"), "train.micro_batch_size=2"]);
        let automatic = project.plan(&["pipeline.stages=3"]);
        let text = project.troupe("plan job.toml", &["pipeline.stages=3"]).stdout;
        for words in ["zero_bubble", "async", "s in all", "of disk", "FFF"] {
            assert!(text.contains(words), "{text}");
        }
        let mut job: toml::Table = project.read("job.toml").parse().unwrap();
        job["pipeline"].as_table_mut().unwrap().retain(|key, _| key == "schedule");
        project.write("job.toml", format!("{job}\n{}", &text[text.find("[[stage]]").unwrap()..]));
        assert_eq!(project.plan(&[])["stages"], automatic["stages"]);
    }
}

#[test]
fn times_are_printed_in_units_that_suit_them() {
    let text = |steps| deep(3).troupe("plan job.toml", &[steps]).stdout;
    let (short, long) = (text("train.steps=2"), text("train.steps=1000000000"));
    assert!(short.contains(" ms in all") && !short.contains("0.000"), "{short}");
    assert!(long.contains(" hours in all"), "{long}");
}

#[test]
fn gpus_that_are_not_here_keep_cuts_made_by_hand_if_there_are_enough() {
    let (project, [pipeline, stages]) = (deep(3), cut_at("cpu", &["h.7"]));
    let plan = |count: usize| {
        let line = format!("plan job.toml --json --devices {count}x80GiB");
        project.troupe(&line, &[&pipeline, &stages]).json()
    };
    let second = &plan(2)["stages"][1];
    assert_eq!([&second["device"], &second["starts_at"]], ["cuda:1", "h.7"]);
    assert_eq!(plan(4)["stages"][1]["starts_at"], "h.7");
    assert_eq!(plan(1)["stages"].as_array().unwrap().len(), 1);
}

#[test]
fn a_limit_gives_gpus_that_are_not_here_no_more_memory_than_they_have() {
    let refused =
        deep(3).attempt("plan job.toml --devices 2x16MiB", &["pipeline.memory_limit='70 GiB'"]);
    refused.assert_refusal(&["may use 16.00 MiB"]);
}

#[test]
fn gpus_that_are_not_here_can_be_planned_for() {
    let plan = deep(3)
        .troupe(
            "plan job.toml --json --devices 4x80GiB",
            &["train.precision=auto", "pipeline.replicas=1"],
        )
        .json();
    assert_eq!(
        (&plan["precision"], &plan["stages"][3]["device"]),
        (&"bf16".into(), &"cuda:3".into())
    );
}

#[test]
fn a_resumed_run_keeps_its_plan_until_the_job_changes() {
    let project = deep(3).with(&["pipeline.stages=2", "pipeline.measure=true", "train.steps=3"]);
    let plan = || serde_json::from_str::<Value>(&project.read("run/plan.json")).unwrap();
    project.troupe("train job.toml --out run --stop-after 1", &[]);
    let (mut edited, lopsided) =
        (plan(), project.plan(&["pipeline.stages=8", "pipeline.measure=false"]));
    edited["choice"]["starts"][1] = lopsided["choice"]["starts"][1].clone();
    project.write("run/plan.json", edited.to_string());
    project.troupe("train job.toml --out run --stop-after 2", &[]);
    assert_eq!(plan()["choice"], edited["choice"]);
    project.troupe("train job.toml --out run", &["pipeline.measure=false"]);
    assert_ne!(plan()["choice"], edited["choice"]);
}

#[test]
fn settings_that_would_be_ignored_are_refused() {
    let project = deep(3);
    project.assert_refused(&["pipeline.chunks_per_stage=3"], &["chunks_per_stage", "interleaved"]);
    project.assert_refused(
        &["pipeline.schedule=zbv", "pipeline.stages=30"],
        &["30 stages of 2 chunks"],
    );
    project.assert_refused(&["pipeline.memory_limit=plenty"], &["pipeline.memory_limit"]);
}

/// Llama 3 8B's architecture, on rows of 32,768 tokens with LoRA.
fn large() -> Project {
    let project = Project::empty();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        let bytes = std::fs::read(format!("tests/fixtures/chat-model/{name}")).unwrap();
        project.write(&format!("model/{name}"), bytes);
    }
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "dtype": "bfloat16",
        "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "max_position_embeddings": 131072, "tie_word_embeddings": false,
    });
    project.write("model/config.json", config.to_string());
    project.write("data.jsonl", r#"{"prompt": "When?", "completion": "At six."}"#);
    project.write(
        "job.toml",
        "model = { path = 'model', init = 'random' }\nlora = {}\noptimizer.lr = 0.1\n\
         data = { train = 'data.jsonl', sequence_length = 32768 }\n\
         train = { steps = 1, batch_size = 16 }",
    );
    project
}

#[test]
fn a_card_has_its_own_memory_speed_and_number_formats() {
    let project = large().with(&["data.sequence_length=1024", "model.quantize=nf4"]);
    let seconds = |devices: &str| {
        let plan = project.troupe(&format!("plan job.toml --json --devices {devices}"), &[]);
        assert_eq!(plan.stderr.contains("assumes the speed"), devices.ends_with("GiB"));
        plan.json()["step_seconds"].as_f64().unwrap()
    };
    let slower = seconds("1xrtx-4090") / seconds("1x24GiB");
    assert!((4.0..6.0).contains(&slower), "{slower}");
    project
        .attempt("plan job.toml --devices 1xA100", &["train.precision=fp8"])
        .assert_refusal(&["A100"]);
    project.attempt("plan job.toml --devices 1xRTX9", &[]).assert_refusal(&["RTX4090, RTX5090"]);
}

#[test]
fn a_lone_row_is_divided_by_tensor_parallelism_only_over_nvlink_and_if_the_job_allows() {
    let project = large().with(&["data.sequence_length=4096", "train.batch_size=1"]);
    let tensor = |devices: &str, settings: &[&str]| {
        let plan = project.troupe(&format!("plan job.toml --json --devices {devices}"), settings);
        plan.json()["tensor"].as_u64().unwrap()
    };
    assert_eq!(tensor("4xH100", &[]), 4);
    assert_eq!(tensor("4xH100-PCIe", &[]), 1);
    for setting in ["pipeline.tensor=1", "pipeline.stages=2", "train.precision=fp8"] {
        assert_eq!(tensor("4xH100", &[setting]), 1, "{setting}");
    }
    let config = project.read("model/config.json").replacen('{', r#"{"attention_dropout":0.1,"#, 1);
    project.write("model/config.json", config);
    assert_eq!(tensor("4xH100", &[]), 1);
}

#[test]
fn a_stored_plan_that_no_longer_fits_gives_way_to_a_larger_tensor_group() {
    // No cut can divide its embedding.
    let config = serde_json::json!({
        "vocab_size": 1 << 19, "hidden_size": 2048, "intermediate_size": 64, "num_hidden_layers": 1,
        "num_attention_heads": 16, "tie_word_embeddings": true,
    });
    let project =
        llama(config, [4, 16]).with(&["pipeline.offload=never", "pipeline.shard=optimizer"]);
    let plan = |setting: &str, kept| {
        let source = JobSource::file(project.path("job.toml")).with([setting.parse().unwrap()]);
        let job = source.load().unwrap();
        let gpus = "4xH100".parse().unwrap();
        let mut placement = Placement::hypothetical(&job.pipeline, &[], gpus).unwrap();
        placement.kept = kept;
        job.resolve().unwrap().plan(&placement).unwrap().setup.plan
    };
    let stored = plan("pipeline.tensor=1", None).choice.clone();
    assert_eq!(plan("pipeline.memory_limit='70 GiB'", Some(stored.clone())).choice, stored);
    assert!(plan("pipeline.memory_limit='8 GiB'", Some(stored)).tensor() > 1);
}

#[test]
fn weights_are_sharded_where_that_is_faster_and_the_job_leaves_its_layout_open() {
    let config = serde_json::json!({
        "vocab_size": 8192, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4,
        "num_attention_heads": 16,
    });
    // With one row each, replicas that held all the weights would spend long on their update.
    let project = llama(config, [128, 2048]).with(&["optimizer.kind=adamw"]);
    let plan = |settings: &[&str]| {
        project.troupe("plan job.toml --json --devices 128xH100", settings).json()
    };
    let [open, unsharded] = [plan(&[]), plan(&["pipeline.shard=optimizer"])];
    assert_eq!([&open["shard"], &unsharded["shard"]], ["weights", "optimizer"]);
    assert!(open["step_seconds"].as_f64() < unsharded["step_seconds"].as_f64());
    assert_eq!(plan(&["pipeline.stages=1"])["shard"], "optimizer");
}

#[test]
fn every_change_that_is_offered_fits() {
    let project = large();
    project.plan_on("2x24GiB", &[]);

    let project = project.with(&["pipeline.offload=never"]);
    let refusal = project.attempt("plan job.toml --devices 2x24GiB", &[]);
    refusal.assert_refusal(&["`data.sequence_length = ", "memory_limit", "GPUs", "offload"]);
    for change in refusal.stderr.lines().skip_while(|x| !x.contains("would fit")).skip(1) {
        match change.trim().split_once(" GPUs") {
            Some((count, _)) => project.plan_on(&format!("{count}x24GiB"), &[]),
            None => {
                let setting = change.split('`').nth(1).unwrap().replace(" = ", "=");
                let devices = if change.contains("memory_limit") { "2x80GiB" } else { "2x24GiB" };
                project.plan_on(devices, &[&setting]);
            }
        }
    }
}

impl Project {
    #[track_caller]
    fn plan_on(&self, devices: &str, settings: &[&str]) {
        self.troupe(&format!("plan job.toml --json --devices {devices}"), settings);
    }
}
