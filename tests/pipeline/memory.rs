//! Tiling, offloading and heads for few targets change memory and speed, and no result.

use std::process::Stdio;

use serde_json::{Value, json};
use troupe::compile::{Pass, Work};
use troupe::tensor::{Stored, Tensor};

use crate::learn::{assert_same_weights, cut_at, weights};
use crate::net::{Net, classified, floats, integers, tangle};
use crate::project::Project;
use crate::tolerance::for_all;
use crate::zoo;

const ALWAYS: &str = "pipeline.offload=always";
const GPU: &str = "pipeline.devices=['cuda:0']";
const CPU: &str = "pipeline.devices=['cpu']";
const ADAMW: [&str; 2] = ["optimizer.kind=adamw", "optimizer.lr=0.01"];
const COMPACT: [&str; 2] = ["optimizer.state='8bit'", "optimizer.master=bf16"];

const LENGTH: usize = 128;
const VOCABULARY: usize = 301;

/// A language model of gated MLPs with dropout, whose head is tied, biased and padded. Each row's
/// targets are its last `targets(row)` tokens.
fn language_model(targets: impl Fn(usize) -> usize) -> Project {
    let mlp = "g = MatMul x gate:16x96; g = Add g b:96; g = Sigmoid g; u = MatMul x up:16x96
               h = Mul g u; h = Dropout h 0.1; h = MatMul h down:96x16; x = Add x h
               m = ReduceMean x [1]; x = Sub x m";
    let embed = format!("x = Gather table:{VOCABULARY}x16 input_ids");
    let head = format!("t = Transpose table; x = MatMul x t; x = Add x b:{VOCABULARY}");
    let net = Net::new(&[("input_ids", "0")]).layer("embed", &embed);
    let net = (0..4).fold(net, |net, n| net.layer(&format!("h.{n}"), mlp)).layer("head", &head);
    let Tensor::I64(mut labels) = integers("labels", &[24, LENGTH], VOCABULARY as u64).decode()
    else {
        unreachable!()
    };
    for (index, label) in labels.indexed_iter_mut() {
        if index[1] < LENGTH - targets(index[0]) {
            *label = -100;
        }
    }
    let columns = [
        ("input_ids", integers("input_ids", &[24, LENGTH], VOCABULARY as u64)),
        ("labels", Stored::encode(&Tensor::I64(labels))),
    ];
    Project::new(&net.file(), &columns).with(&[
        "loss.kind=cross_entropy",
        "train.batch_size=6",
        "train.micro_batch_size=3",
        "train.steps=4",
        "metrics.listen=off",
    ])
}

fn dense() -> Project {
    language_model(|_| LENGTH)
}

fn stage_bytes(plan: &Value) -> u64 {
    plan["stages"][0]["memory_bytes"].as_u64().unwrap()
}

/// `offloaded` has the parts of the tables, activations, optimizer, weights, gradients, and the
/// largest weight.
pub fn savings(tile_halvings: u32, offloaded: [u8; 6]) -> Value {
    json!({"tile_halvings": tile_halvings, "saved": "nothing", "offloaded": offloaded})
}

/// Trains one step, and the rest with these savings on each stage, by way of the run's stored plan.
pub fn train_saving(project: &Project, run: &str, settings: &[&str], savings: &Value) {
    project.troupe(&format!("train job.toml --out {run} --stop-after 1"), settings);
    let file = format!("{run}/plan.json");
    let mut plan: Value = project.read(&file).parse().unwrap();
    plan["choice"]["savings"].as_array_mut().unwrap().fill(savings.clone());
    project.write(&file, plan.to_string());
    project.troupe(&format!("train job.toml --out {run}"), settings);
    let plan: Value = project.read(&file).parse().unwrap();
    assert_eq!(&plan["choice"]["savings"][0], savings);
}

#[test]
fn offloading_everything_changes_no_bit() {
    offloading_changes_no_bit("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_offloading_changes_no_bit() {
    offloading_changes_no_bit("cuda:0");
}

/// Wholly and in part, for each way in which a step can end.
fn offloading_changes_no_bit(device: &str) {
    let devices = format!("pipeline.devices=['{device}']");
    // Offloading can move the planner's cut, and with it the shards by which replicas round.
    let [by_hand, cut] = cut_at(device, &["h.2"]);
    let variants: [&[&str]; 8] = [
        &["pipeline.stages=1"],
        &["pipeline.stages=3", "pipeline.schedule=async", "train.precision=bf16"],
        &["pipeline.stages=2", "pipeline.schedule=zbv", "pipeline.recompute=always"],
        &[&by_hand, &cut, "pipeline.replicas=2", "pipeline.reduce_in=bf16"],
        &[&by_hand, &cut, "pipeline.replicas=2", COMPACT[0], COMPACT[1]],
        &["pipeline.stages=2", "optimizer.kind=muon", "train.precision=bf16"],
        &["pipeline.stages=1", "optimizer.kind=lamb", COMPACT[0], COMPACT[1]],
        &["pipeline.stages=1", "train.precision=f16", "metrics.inspect_every=2"],
    ];
    for_all(&variants, |settings| {
        let project = dense().with(&ADAMW).with(&[&devices, "train.deterministic=true"]);
        project.troupe("train job.toml --out resident", settings);
        let whole = [settings, &[ALWAYS, "checkpoint.every=1"][..]].concat();
        project.troupe("train job.toml --out whole", &whole);
        let some = savings(0, [1, 7, 5, 9, 12, 0]);
        train_saving(&project, "part", settings, &some);
        for run in ["whole", "part"] {
            assert!(project.checkpoint(run) == project.checkpoint("resident"), "{run}");
        }
    });
}

#[test]
fn the_plan_says_what_is_offloaded() {
    let project = dense().with(&ADAMW).with(&["pipeline.stages=1"]);
    let [resident, offloaded] = [&[][..], &[ALWAYS]].map(|settings| project.plan(settings));
    assert_eq!(resident["stages"][0]["offloaded"], json!([]));
    let everything = json!(["weights", "gradients", "optimizer", "activations"]);
    assert_eq!(offloaded["stages"][0]["offloaded"], everything);
    let memory = &offloaded["stages"][0]["memory"];
    assert_eq!([&memory["weights"], &memory["gradients"]], [0, 0]);
    let text = project.troupe("plan job.toml", &[ALWAYS]).stdout;
    assert!(text.contains("of weights, gradients, optimizer, activations"), "{text}");
}

#[test]
fn weights_that_the_library_took_stay_as_they_were_while_training_goes_on() {
    use troupe::observe::Metrics;
    use troupe::runtime::Start;
    use troupe::train::Engine;

    let project = Project::new(&tangle().file(), &classified(8)).with(&["train.steps=4"]);
    let setup = project.setup(&[ALWAYS]).unwrap();
    let metrics = Metrics::unobserved(&setup.plan).unwrap();
    let trainer = Engine::start(setup, Start::default(), &metrics).unwrap();
    trainer.steps(2).unwrap();
    let early = trainer.with_weights(weights).unwrap();
    trainer.steps(2).unwrap();
    assert_eq!(early, project.learn(&["train.steps=2"]).weights);
}

#[test]
fn tiles_give_the_result_of_whole_rows() {
    tiles_agree(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_give_the_result_of_whole_rows() {
    tiles_agree(GPU);
}

fn tiles_agree(device: &str) {
    let variants: [&[&str]; 4] = [
        &["pipeline.stages=1"],
        &["pipeline.stages=1", "pipeline.recompute=always", "loss.label_smoothing=0.1"],
        &["pipeline.stages=2", "pipeline.recompute=always", "pipeline.schedule=zero_bubble"],
        &["pipeline.stages=2", "pipeline.recompute=always", "lora.alpha=2", "lora.dropout=0.1"],
    ];
    for_all(&variants, |settings| {
        let project = dense().with(&[device, "train.precision=f32"]).with(settings);
        project.troupe("train job.toml --out whole", &[]);
        train_saving(&project, "tiled", &[], &savings(4, [1, 16, 0, 8, 8, 1]));
        let [whole, tiled] = ["whole", "tiled"].map(|run| weights(&project.checkpoint(run)));
        assert_same_weights(&tiled, &whole);
    });
}

#[test]
fn what_a_recomputed_block_saves_changes_no_result() {
    let cases = [("llama", "lora.rank=2"), ("llama", "train.seed=0"), ("gpt2", "lora.rank=2")];
    for_all(&cases, |&(case, setting)| {
        let settings = [CPU, "pipeline.stages=1", "metrics.listen=off", setting];
        let project = zoo::project(case).with(&settings);
        project.troupe("train job.toml --out whole", &[]);
        for saved in ["attention", "projections"] {
            let mut savings = savings(2, [1, 16, 0, 0, 0, 0]);
            savings["saved"] = saved.into();
            train_saving(&project, saved, &["pipeline.recompute=always"], &savings);
            let [whole, saving] = ["whole", saved].map(|run| weights(&project.checkpoint(run)));
            assert_same_weights(&saving, &whole);
        }
    });
}

#[test]
fn tiles_of_every_zoo_case_give_the_result_of_whole_rows() {
    for_all(&zoo::CASES, |case| {
        let settings =
            [CPU, "pipeline.stages=2", "pipeline.recompute=always", "metrics.listen=off"];
        let project = zoo::project(case).with(&settings);
        project.troupe("train job.toml --out whole", &[]);
        train_saving(&project, "tiled", &[], &savings(6, [0; 6]));
        let [whole, tiled] =
            ["whole", "tiled"].map(|run| project.log(&format!("{run}/metrics.jsonl")));
        for (a, b) in whole.iter().zip(&tiled) {
            for figure in ["loss", "grad_norm"] {
                let [a, b] = [a, b].map(|step| step[figure].as_f64().unwrap());
                assert!((a / b - 1.0).abs() < 1e-4, "{figure}: {a} and {b}");
            }
        }
    });
}

#[test]
fn a_tight_limit_tiles_the_head_and_the_mlps() {
    let project = dense().with(&["pipeline.stages=1", "train.micro_batch_size=6"]);
    let untiled = project.plan(&["pipeline.recompute=always"]);
    let limit = format!("pipeline.memory_limit={}", stage_bytes(&untiled) * 3 / 4);
    let tiled = project.learn(&[&limit]);
    tiled.assert_same_as(&project.learn(&[]));

    let stage = &tiled.setup.plan.stages[0];
    let programs = Pass::ALL.map(|pass| stage.chunks[&0].entries[0].program(pass));
    for task in programs.into_iter().flat_map(|program| &program.tasks) {
        if let Work::MatMul(product) = &task.work {
            assert!(product.out.view.elements() < 6 * LENGTH * VOCABULARY, "{}", task.work);
        }
    }
}

#[test]
fn a_head_does_no_work_for_tokens_without_a_target() {
    few_targets_agree(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_heads_for_few_targets_give_the_result_of_whole_ones() {
    few_targets_agree(GPU);
}

fn few_targets_agree(device: &str) {
    // Some micro-batches have no target, and some too many for any capacity.
    let targets = |row: usize| [0, 0, 0, 9, 20, 14, 70, 50, 60, 10, 3, 128][row % 12];
    let project =
        language_model(targets).with(&[device, "train.precision=f32", "data.shuffle=false"]);
    for settings in
        [&["pipeline.stages=1"][..], &["pipeline.stages=3", "pipeline.recompute=always"]]
    {
        let few = project.learn(settings);
        // An inspected step scores every token.
        few.assert_same_as(&project.learn(&[settings, &["metrics.inspect_every=1"]].concat()));
        let all = dense().with(&[device]).setup(settings).unwrap();
        assert!(few.setup.plan.step_flops() < 0.9 * all.plan.step_flops());
    }
    let mesh = ["pipeline.tensor=2", "pipeline.replicas=3", "pipeline.shard=weights"];
    project.learn(&mesh).assert_same_as(&project.learn(&[]));
}

/// A Llama of these sizes, as a config alone, and one batch of `rows × length` tokens.
pub fn llama(mut config: Value, [rows, length]: [usize; 2]) -> Project {
    let project = Project::empty();
    config["model_type"] = "llama".into();
    config["max_position_embeddings"] = length.into();
    project.write("model/config.json", config.to_string());
    let job = format!(
        "model = {{ path = 'model', init = 'random' }}\ndata.train = 'rows.safetensors'\n\
         optimizer = {{ kind = 'sgd', lr = 0.1 }}\ntrain = {{ steps = 2, batch_size = {rows} }}\n\
         metrics.listen = 'off'"
    );
    project.write("job.toml", job);
    project
        .write_columns("rows.safetensors", &[("input_ids", integers("ids", &[rows, length], 64))]);
    project
}

fn llama_8b(settings: &[&str]) -> Project {
    let config = json!({
        "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    });
    llama(config, [8, 2048]).with(&ADAMW).with(settings)
}

#[test]
fn a_job_that_streams_is_no_slower_for_leaving_its_tensor_groups_open() {
    let project = llama_8b(&["train.batch_size=16"]);
    let [open, whole] = [&[][..], &["pipeline.tensor=1"]].map(|settings| {
        let plan = project.troupe("plan job.toml --json --devices 2x24GiB", settings).json();
        plan["step_seconds"].as_f64().unwrap()
    });
    assert!(open <= whole, "{open} against {whole}");
}

#[test]
fn attention_over_long_rows_is_not_recomputed() {
    let config = json!({
        "vocab_size": 64, "hidden_size": 16, "intermediate_size": 128,
        "num_hidden_layers": 4, "num_attention_heads": 1,
    });
    let project = llama(config, [1, 8192]).with(&[CPU, "pipeline.stages=1"]);
    let limit = format!("pipeline.memory_limit={}", stage_bytes(&project.plan(&[])) * 2 / 3);
    let plan = project.setup(&[&limit]).unwrap().plan;
    let chunk = &plan.stages[0].chunks[&0];
    assert!(!chunk.recomputed.is_empty());
    for task in &chunk.entries[0].program(Pass::Backward).tasks {
        assert!(!matches!(&task.work, Work::Attention(x) if x.gradients.is_none()));
    }

    project.troupe("train job.toml --out saved", &[]);
    project.troupe("train job.toml --out recomputed", &[&limit]);
    let [saved, recomputed] = ["saved", "recomputed"].map(|run| weights(&project.checkpoint(run)));
    assert_same_weights(&recomputed, &saved);
}

#[test]
fn an_8b_model_is_planned_in_full_on_one_small_gpu_with_no_setting() {
    let plan = llama_8b(&[]).troupe("plan job.toml --json --devices 1x24GiB", &[]).json();
    assert!(stage_bytes(&plan) < 24 << 30);
    assert!(plan["stages"][0]["offloaded"].as_array().unwrap().contains(&json!("optimizer")));
    let state = 8_030_000_000u64 * 18;
    assert!(
        (state - (24 << 30)..state + (24 << 30))
            .contains(&plan["host_memory_bytes"].as_u64().unwrap())
    );
}

#[test]
fn compact_state_adapters_and_quantising_are_offered_where_they_fit() {
    let project = llama_8b(&["pipeline.offload=never"]);
    let cases: [(&str, &[&[&str]], &str); 2] = [
        ("1x80GiB", &[&COMPACT, &["lora={}"]], "`optimizer.state = \"8bit\"` with"),
        ("1x12GiB", &[&["lora={}", "model.quantize=nf4"]], "a `[lora]` table with `model.quantize"),
    ];
    for (devices, changes, words) in cases {
        let line = format!("plan job.toml --json --devices {devices}");
        project.attempt(&line, &[]).assert_refusal(&[words, "`[lora]`", "pipeline.offload"]);
        changes.iter().for_each(|change| _ = project.troupe(&line, change));
    }
}

#[test]
fn a_host_that_is_too_small_is_named_with_its_key() {
    let limit = "pipeline.host_memory_limit='1 GiB'";
    let refused = dense().attempt("plan job.toml --devices 1x24GiB", &[limit]);
    refused.assert_refusal(&["in the host's memory", "pipeline.host_memory_limit = "]);
}

#[test]
fn a_cpu_stage_that_the_hosts_limit_bounds_is_offered_that_key() {
    let project = dense().with(&["pipeline.devices=['cpu']"]);
    let refused = project.attempt("plan job.toml", &["pipeline.host_memory_limit='1 KiB'"]);
    refused.assert_refusal(&["in the host's memory"]);
    let mut quoted = refused.stderr.split('`');
    project.plan(&[quoted.find(|x| x.starts_with("pipeline.host_memory_limit = ")).unwrap()]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_limit_bounds_the_whole_process_on_the_cpu_through_its_checkpoints() {
    let layer = |net: Net, n| net.layer(&format!("h.{n}"), "x = MatMul x w:1024x1024; x = Tanh x");
    let net = (0..16).fold(Net::of_x().layer("in", "x = MatMul x w:4x1024"), layer);
    let columns = [("x", floats("x", &[8, 4])), ("labels", integers("labels", &[8], 4))];
    let project = Project::new(&net.file(), &columns).with(&ADAMW);
    assert_keeps_to_its_plan(project.with(&["train.steps=3", "checkpoint.every=1"]));
}

#[test]
#[cfg(target_os = "linux")]
fn a_limit_bounds_the_whole_process_while_it_saves_the_model() {
    let sized = |vocabulary: usize, layers: usize| {
        let config = json!({
            "vocab_size": vocabulary, "hidden_size": 1024, "intermediate_size": 4096,
            "num_hidden_layers": layers, "num_attention_heads": 4,
        });
        llama(config, [1, 4]).with(&["train.steps=1"])
    };
    assert_keeps_to_its_plan(sized(512, 4));
    // Here one weight, in floats, is most of what the stage holds.
    let quantized = ["lora.rank=4", "model.quantize=nf4", "train.precision=bf16"];
    assert_keeps_to_its_plan(sized(48000, 1).with(&quantized));
}

#[test]
#[cfg(target_os = "linux")]
fn the_files_of_a_base_that_is_quantised_do_not_stay_resident() {
    let config = json!({
        "vocab_size": 64, "hidden_size": 512, "intermediate_size": 2048,
        "num_hidden_layers": 16, "num_attention_heads": 4,
    });
    let quantized = ["lora.rank=4", "model.quantize=nf4", "train.steps=1", "pipeline.stages=1"];
    let project = llama(config, [1, 4]).with(&quantized).with(&[CPU]);
    let drawn = peak_bytes(&project, "train job.toml --out drawn", &[]);
    let saved = ["model.path='drawn/model'", "model.init=pretrained"];
    let read = peak_bytes(&project, "train job.toml --out read", &saved);
    let file = project.path("drawn/model/model.safetensors").metadata().unwrap().len();
    assert!(read < drawn + file / 4, "{read} bytes, against {drawn} with no file of {file}");
}

/// Trains in one stage, limited to the memory that the job is planned to take.
#[cfg(target_os = "linux")]
fn assert_keeps_to_its_plan(project: Project) {
    let project = project.with(&["pipeline.stages=1", "pipeline.devices=['cpu']"]);
    let limit = stage_bytes(&project.plan(&[]));
    let peak = peak_bytes(&project, "train job.toml", &[&format!("pipeline.memory_limit={limit}")]);
    assert!((limit / 2..=limit).contains(&peak), "{peak} of {limit} bytes");
}

/// The most memory that a command has resident.
#[cfg(target_os = "linux")]
fn peak_bytes(project: &Project, line: &str, settings: &[&str]) -> u64 {
    let mut command = project.command(line, settings);
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    let mut peak_kib = 0;
    while child.try_wait().unwrap().is_none() {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        peak_kib = line.map_or(peak_kib, |number| number.trim().parse::<u64>().unwrap());
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    assert!(child.wait().unwrap().success());
    peak_kib << 10
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_kernels_of_every_format() {
    let variants: [&[&str]; 4] = [
        &[COMPACT[0], COMPACT[1], ALWAYS, "train.precision=bf16"],
        &[COMPACT[0], COMPACT[1], "optimizer.kind=muon"],
        &["lora={}", "model.quantize=nf4", "train.precision=bf16"],
        &["lora={}", "model.quantize=int8"],
    ];
    let project = language_model(|_| 9).with(&ADAMW).with(&["pipeline.stages=1"]);
    let setups = variants.map(|settings| project.setup(settings).unwrap());
    let programs = Vec::from_iter(setups.iter().flat_map(|x| x.plan.stages[0].programs()));
    let tasks = programs.iter().flat_map(|program| &program.tasks);
    assert!(tasks.into_iter().any(|task| matches!(task.work, Work::Decode(_))));
    for architecture in [75, 90] {
        troupe::device::cuda::check_kernels(&programs, architecture)
            .unwrap_or_else(|x| panic!("{x}"));
    }
}
