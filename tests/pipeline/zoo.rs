//! Real architectures against PyTorch's float64 runs. `tests/zoo/README.md` lists the cases.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use prost::Message;
use serde_json::Value;
use troupe::tensor::file;

use crate::project::Project;
use crate::tolerance::{Shares, Tolerance, assert_within, distance, for_all, pairs};

pub const CASES: [&str; 14] = [
    "mlp",
    "gpt2",
    "gpt2_legacy",
    "gpt2_default",
    "llama",
    "llama_opset23",
    "bert",
    "bert_frozen",
    "vit",
    "resnet",
    "unet",
    "t5",
    "own_loss",
    "lstm",
];
/// The cases with attention whose heads are not of size 8, and so do not suit cuDNN.
const ODD_HEADS: [&str; 3] = ["gpt2_default", "vit", "own_loss"];

const CPU: &str = "pipeline.devices=['cpu']";
const GPU: &str = "pipeline.devices=['cuda:0']";
const BF16: &str = "train.precision=bf16";

#[test]
fn one_stage_follows_pytorch() {
    all_follow_pytorch(&[&[CPU, "pipeline.stages=1"]]);
}

#[test]
fn two_stages_follow_pytorch() {
    all_follow_pytorch(&[&[CPU, "pipeline.stages=2"]]);
}

#[test]
fn three_stages_follow_pytorch() {
    all_follow_pytorch(&[&[CPU, "pipeline.stages=3"]]);
}

#[test]
fn four_stages_follow_pytorch() {
    all_follow_pytorch(&[&[CPU, "pipeline.stages=4"]]);
}

#[test]
fn bf16_follows_pytorch() {
    all_follow_pytorch(&[&[CPU, BF16, "pipeline.stages=3"]]);
}

#[test]
fn replicas_follow_pytorch() {
    all_follow_pytorch(&[
        &[CPU, "pipeline.stages=1", "pipeline.replicas=3"],
        &[CPU, BF16, "pipeline.stages=2", "pipeline.replicas=2", "pipeline.reduce_in=bf16"],
    ]);
}

#[test]
fn tensor_groups_follow_pytorch() {
    tensor_groups_follow_pytorch_on(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tensor_groups_follow_pytorch() {
    tensor_groups_follow_pytorch_on(GPU);
}

fn tensor_groups_follow_pytorch_on(device: &str) {
    let alone = [device, "pipeline.tensor=2", "pipeline.stages=1", "pipeline.replicas=1"];
    let mesh = [device, "pipeline.tensor=2", "pipeline.stages=2", "pipeline.replicas=2"];
    all_follow_pytorch(&[&alone, &mesh, &[&mesh[..], &[BF16]].concat()]);
    // Between two processes, the first layout sends its collectives, and the second its gradients.
    follow_pytorch(&["gpt2", "llama", "t5"], &[&alone, &mesh], 2);
}

#[test]
fn sharded_weights_follow_pytorch() {
    sharded_weights_follow_pytorch_on(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_sharded_weights_follow_pytorch() {
    sharded_weights_follow_pytorch_on(GPU);
}

fn sharded_weights_follow_pytorch_on(device: &str) {
    let sharded = [device, "pipeline.shard=weights"];
    let alone = [&sharded[..], &["pipeline.stages=1", "pipeline.replicas=3"]].concat();
    let mesh = ["pipeline.tensor=2", "pipeline.stages=2", "pipeline.replicas=2"];
    let mesh = [&sharded[..], &mesh].concat();
    all_follow_pytorch(&[&alone, &mesh, &[&mesh[..], &[BF16]].concat()]);
    follow_pytorch(&["gpt2", "t5", "unet"], &[&alone, &mesh], 2);
}

#[test]
fn every_transformers_layers_are_divided_whichever_exporter_wrote_them() {
    let cases = ["gpt2", "gpt2_legacy", "gpt2_default", "llama", "llama_opset23", "bert", "vit"];
    for_all(&cases, |case| {
        let settings = [CPU, "pipeline.tensor=2", "pipeline.stages=1"];
        let plan = project(case).setup(&settings).unwrap().plan;
        let matrices = plan.stages[0].store.weights.iter().filter(|x| x.shape.len() == 2);
        let (divided, whole): (Vec<_>, Vec<_>) = matrices.partition(|x| x.division.is_some());
        // At most the head and the tables, since the vocabulary is small and odd.
        assert!(divided.len() >= 8 && whole.len() <= 3, "{whole:?}");
    });
}

#[test]
fn three_heads_with_a_learned_bias_follow_pytorch_on_three_ranks() {
    let settings = [CPU, "pipeline.tensor=3", "pipeline.stages=2"];
    let repeated = project("t5").plan(&settings)["repeated"].to_string();
    assert!(!repeated.contains("Attention"), "{repeated}");
    follow_pytorch(&["t5"], &[&settings], 1);
}

#[test]
fn offloading_follows_pytorch() {
    offloading_follows_pytorch_on(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_offloading_follows_pytorch() {
    offloading_follows_pytorch_on(GPU);
}

fn offloading_follows_pytorch_on(device: &str) {
    let always = "pipeline.offload=always";
    all_follow_pytorch(&[
        &[device, always, "pipeline.stages=1"],
        &[device, always, BF16, "pipeline.stages=3", "pipeline.recompute=always"],
    ]);
    follow_pytorch(&["gpt2"], &[&[device, always, "pipeline.stages=2", "pipeline.replicas=2"]], 2);
}

#[test]
fn two_processes_follow_pytorch() {
    follow_pytorch(&CASES, &[&[CPU, "pipeline.stages=2", "pipeline.replicas=2"]], 2);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replicas_follow_pytorch() {
    all_follow_pytorch(&[
        &[GPU, "pipeline.stages=1", "pipeline.replicas=3"],
        &[GPU, BF16, "pipeline.stages=2", "pipeline.replicas=2", "pipeline.reduce_in=bf16"],
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_with_a_stage_each_follow_pytorch_through_nccl() {
    follow_pytorch_through_nccl(2, 1);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_with_a_replica_each_follow_pytorch_through_nccl() {
    follow_pytorch_through_nccl(1, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_with_stages_and_replicas_follow_pytorch_through_nccl() {
    follow_pytorch_through_nccl(2, 2);
}

fn follow_pytorch_through_nccl(stages: usize, replicas: usize) {
    let layout = [format!("pipeline.stages={stages}"), format!("pipeline.replicas={replicas}")];
    let schedules = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"];
    let schedules = schedules.map(|schedule| format!("pipeline.schedule='{schedule}'"));
    let variants = schedules.each_ref().map(|schedule| [GPU, &layout[0], &layout[1], schedule]);
    follow_pytorch(
        &["gpt2", "t5", "unet"],
        &variants.each_ref().map(|x| &x[..]),
        stages * replicas,
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_follow_pytorch_through_tcp() {
    let settings = [GPU, "pipeline.peer_copy=false", "pipeline.stages=2", "pipeline.replicas=2"];
    follow_pytorch(&["gpt2", "t5", "unet"], &[&settings], 2);
}

#[test]
fn every_schedule_follows_pytorch() {
    every_schedule_follows_pytorch_with(&[CPU]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_schedules_follow_pytorch() {
    every_schedule_follows_pytorch_with(&[GPU, BF16]);
}

/// At two and at four stages; `1f1b` with recomputation, since other tests have it without.
fn every_schedule_follows_pytorch_with(settings: &[&str]) {
    let variants = [
        "pipeline.schedule=gpipe",
        "pipeline.schedule=interleaved",
        "pipeline.schedule=zero_bubble",
        "pipeline.schedule=zbv",
        "pipeline.recompute=always",
    ];
    let at = |stages| variants.map(|variant| [settings, &[variant, stages]].concat());
    let all = ["pipeline.stages=2", "pipeline.stages=4"].map(at).concat();
    all_follow_pytorch(&Vec::from_iter(all.iter().map(Vec::as_slice)));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_f32_follows_pytorch() {
    all_follow_pytorch(&[
        &[GPU, "pipeline.stages=1"],
        &[GPU, "pipeline.stages=2"],
        &[GPU, "pipeline.stages=3"],
        &[GPU, "pipeline.stages=4"],
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_bf16_follows_pytorch() {
    all_follow_pytorch(&[
        &[GPU, BF16, "pipeline.stages=1"],
        &[GPU, BF16, "pipeline.stages=2"],
        &[GPU, BF16, "pipeline.stages=3"],
        &[GPU, BF16, "pipeline.stages=4"],
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_links_through_pinned_memory_follow_pytorch() {
    all_follow_pytorch(&[
        &[GPU, "pipeline.peer_copy=false", "pipeline.stages=4"],
        &[GPU, "pipeline.peer_copy=false", "pipeline.stages=3", BF16],
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn cpu_stages_beside_gpu_stages_follow_pytorch() {
    all_follow_pytorch(&[
        &["pipeline.devices=['cpu', 'cuda:0']", "pipeline.stages=2"],
        &["pipeline.devices=['cuda:0', 'cpu']", "pipeline.stages=3", BF16],
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_attention_is_fused_or_the_plan_says_why_not() {
    for_all(&CASES, |case| {
        let plan = project(case).plan(&[GPU, BF16]);
        let unfused = plan["unfused"].as_array().unwrap();
        assert_eq!(!unfused.is_empty(), ODD_HEADS.contains(case), "{unfused:?}");
        for entry in unfused {
            assert!(entry["why"].as_str().unwrap().contains("head size"), "{entry}");
        }
    });
}

#[test]
fn the_plan_trains_what_pytorch_trains() {
    for_all(&CASES, |case| {
        assert_eq!(project(case).plan(&[CPU])["trained"], expected(case)["trained"]);
    });
}

fn all_follow_pytorch(variants: &[&[&str]]) {
    follow_pytorch(&CASES, variants, 1);
}

fn follow_pytorch(cases: &[&str], variants: &[&[&str]], processes: usize) {
    let check = |&(case, settings): &(&str, &[&str])| {
        let project = project(case).with(&["metrics.listen=off"]);
        project.troupe_in(processes, "train job.toml --out run", settings);
        assert_follows_pytorch(case, &project, settings.contains(&BF16));
    };
    // A GPU refuses a few dozen processes.
    let at_once = if processes > 2 { 2 } else { usize::MAX };
    pairs(cases, variants).chunks(at_once).for_each(|pairs| for_all(pairs, check));
}

/// Checks the steps and the weights in the folder `run`.
pub fn assert_follows_pytorch(case: &str, project: &Project, is_bf16: bool) {
    let tolerance = Tolerance::of(project, is_bf16);
    let steps = tolerance.of_steps(project, &expected(case));
    assert_within([steps, weight_shares(&tolerance, case, project)].concat());
}

fn fixture(case: &str, name: &str) -> PathBuf {
    Path::new("tests/zoo").join(case).join(name)
}

pub fn project(case: &str) -> Project {
    let project = Project::empty();
    for name in ["job.toml", "model.onnx", "train.safetensors"] {
        fs::copy(fixture(case, name), project.path(name)).unwrap();
    }
    project
}

fn expected(case: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(case, "expected.json")).unwrap()).unwrap()
}

fn weight_shares(tolerance: &Tolerance, case: &str, project: &Project) -> Shares {
    let trained = file::read(&fixture(case, "expected.safetensors")).unwrap();
    let [before, after] = ["model.onnx", "run/model.onnx"].map(|x| Graph::read(&project.path(x)));
    assert!(before.wiring() == after.wiring(), "the model's nodes changed");
    let (before, after) = (before.by_name(), after.by_name());
    assert!(before.keys().eq(after.keys()), "the model lost or gained an initializer");

    let mut shares = Vec::new();
    for (old, new) in before.values().zip(after.values()) {
        let name = &old.name;
        assert_eq!((&old.dims, old.data_type), (&new.dims, new.data_type), "{name}");
        let Some(want) = trained.get(name).map(|x| x.bytes()) else {
            assert!(old == new, "`{name}` must not change");
            continue;
        };
        let [old, want, new] = [&old.raw_data[..], want, &new.raw_data].map(floats);
        shares.push((name.clone(), distance(&want, &new) / tolerance.of_tensor(&old, &want)));
    }
    assert_eq!(shares.len(), trained.len());
    shares
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect()
}

// As much of ONNX as a update decision needs, so that troupe's own reader is not its own judge.

#[derive(Message)]
struct Model {
    #[prost(message, tag = 7)]
    graph: Option<Graph>,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = 1)]
    nodes: Vec<Node>,
    #[prost(message, repeated, tag = 5)]
    initializers: Vec<Initializer>,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = 1)]
    inputs: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    outputs: Vec<String>,
    #[prost(string, tag = 4)]
    operator: String,
}

#[derive(Message, PartialEq)]
struct Initializer {
    #[prost(int64, repeated, tag = 1)]
    dims: Vec<i64>,
    #[prost(int32, tag = 2)]
    data_type: i32,
    #[prost(string, tag = 8)]
    name: String,
    #[prost(bytes = "vec", tag = 9)]
    raw_data: Vec<u8>,
}

impl Graph {
    fn read(path: &Path) -> Self {
        Model::decode(&*fs::read(path).unwrap()).unwrap().graph.unwrap()
    }

    /// Switching a model to inference may change constants and optional slots.
    fn wiring(&self) -> Vec<[Option<&String>; 3]> {
        let nodes = self.nodes.iter().filter(|node| node.operator != "Constant");
        nodes.map(|x| [Some(&x.operator), x.inputs.first(), x.outputs.first()]).collect()
    }

    fn by_name(&self) -> BTreeMap<&str, &Initializer> {
        self.initializers.iter().map(|tensor| (&*tensor.name, tensor)).collect()
    }
}
