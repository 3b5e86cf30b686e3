//! What troupe makes of drivers, libraries and links that it must not trust.

use serde_json::Value;

use crate::harness::{Machine, Variables, assert_has, compile, fixture};
use crate::net::{classified, tower};
use crate::project::{Finished, Project};

fn on(project: &Project, machine: &Variables, line: &str, settings: &[&str]) -> Finished {
    Machine::new(machine).run(project, line, settings)
}

fn doctor(machine: &Variables) -> String {
    on(&Project::empty(), machine, "doctor", &[]).stdout
}

/// Why each layer's attention is not fused.
fn unfused(project: &Project, machine: &Variables, settings: &[&str]) -> Vec<Value> {
    let settings = [&["pipeline.devices=['cuda:0']", "train.precision=bf16"], settings].concat();
    let plan = on(project, machine, "plan job.toml --json", &settings).json();
    plan["unfused"].as_array().unwrap().iter().map(|layer| layer["why"].clone()).collect()
}

#[test]
fn the_doctor_names_a_cudnn_whose_gradients_are_not_right() {
    for (architecture, last_unsound, least) in
        [(80, 90100, 91501), (90, 91500, 91501), (100, 91801, 91900), (120, 91800, 91801)]
    {
        let with = |version| doctor(&[("SM", architecture), ("CUDNN", version)]);
        assert_has(&with(last_unsound), &["slower", "wrong gradients", "pip install"]);
        assert!(!with(least).contains("wrong gradients"));
    }
}

#[test]
fn fp8_is_refused_on_a_gpu_that_lacks_it() {
    let project = fixture("zoo/gpt2");
    let settings = ["pipeline.devices=['cuda:0']", "train.precision=fp8"];
    on(&project, &[("SM", 86)], "plan job.toml", &settings).assert_refusal(&["fp8", "8.9"]);
    let plan = on(&project, &[("SM", 89)], "plan job.toml --json", &settings).json();
    assert_eq!(plan["precision"], "fp8");
}

#[test]
fn attention_is_fused_from_ampere_on_whatever_cudnn_lacks() {
    let project = fixture("zoo/gpt2");
    assert!(unfused(&project, &[("SM", 80), ("CUDNN", 90100)], &[]).is_empty());
    assert!(unfused(&project, &[("SM", 120)], &["train.deterministic=true"]).is_empty());
    let why = unfused(&project, &[("SM", 75)], &["train.precision=f16"]);
    assert_has(&why[0].to_string(), &["compute capability 8.0"]);
}

#[test]
fn a_dead_route_is_not_proved_by_an_earlier_proofs_pattern() {
    let links = doctor(&[("GPUS", 3), ("DEAD", 21)]);
    assert_has(&links, &["cuda:2 to cuda:1: pinned host memory", "cuda:2 to cuda:0: peer copy"]);
}

/// The stand-in's kernels compute nothing, so its GPUs are faulty ones.
#[test]
fn the_doctor_times_every_link_and_collective_and_finds_gpus_that_train_to_a_wrong_result() {
    let machine = Machine::new(&[("GPUS", 3)]);
    let Finished { status, stdout, stderr } = machine.run(&Project::empty(), "doctor", &[]);
    let speed = |line: &str| line.strip_suffix(" GB/s")?.rsplit(' ').next()?.parse::<f64>().ok();
    assert_eq!(stdout.lines().filter_map(speed).filter(|x| x.is_finite()).count(), 19, "{stdout}");
    assert_has(
        &stdout,
        &["collectives on 3 GPUs", "all-reduce: ", "reduce-scatter: ", "all-gather: "],
    );
    let split = "2 stages in 2 replicas on cuda:0, cuda:1, cuda:2: loss 1.000, differs";
    assert_has(&stdout, &["unsplit on cuda:0: loss 1.000, differs", split]);
    assert_has(&stderr, &["training unsplit on cuda:0 differs from the CPU's"]);
    assert_eq!(status, Some(1));
    machine.assert_noted("cuda:2 ran the kernel `fused`");
}

#[test]
fn a_proof_that_hangs_ends_the_job_and_names_the_way_round() {
    let project = Project::new(&tower(2).file(), &classified(4));
    let settings =
        ["pipeline.devices=['cuda:0','cuda:1']", "pipeline.stages=2", "pipeline.timeout=1s"];
    let ended = on(&project, &[("GPUS", 2), ("HUNG", 1)], "train job.toml", &settings);
    // The status of a device that is unusable at start-up.
    assert_eq!(ended.status, Some(2), "{}", ended.stderr);
    assert_has(&ended.stderr, &["cuda:0 to cuda:1", "did not end", "pipeline.peer_copy = false"]);
}

#[test]
fn libraries_for_a_cuda_that_the_driver_cannot_run_are_not_used() {
    let found = doctor(&[("DRIVER", 12040)]);
    assert_has(&found, &["libcudnn.so.9 is for CUDA 13", "libnccl.so.2 is for CUDA 13"]);
    assert_has(&found, &["new virtualenv", "nvidia-cudnn-cu12"]);
    assert_has(&doctor(&[("DRIVER", 12040), ("CUDNN_CUDA", 12090)]), &["cuDNN 9.19.0: "]);
    assert_has(&doctor(&[]), &["cuDNN 9.19.0: ", "NCCL 2.28.9: ", "libnvrtc.so.13"]);
}

#[test]
fn a_volta_gets_the_libraries_that_still_support_it() {
    let found = doctor(&[("SM", 70), ("CUDNN_CUDA", 12090)]);
    assert_has(&found, &["/libnvrtc.so.12", "needs a GPU of sm_75", "'nvidia-cudnn-cu12<9.11'"]);
    let older = [("SM", 70), ("CUDNN_CUDA", 12090), ("CUDNN", 91002)];
    assert_has(&doctor(&older), &["cuDNN 9.10.2: "]);
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let (project, machine) = (Project::empty(), Machine::new(&[]));
    let stub = r#"#[unsafe(no_mangle)] extern "C" fn cuDriverGetVersion() -> i32 { 34 }"#;
    project.write("stub.rs", stub);
    compile(&project.path("stub.rs"), &machine.path("libcuda.so"));
    assert_has(&machine.run(&project, "doctor", &[]).stdout, &["cuda:0: Stand-in"]);
}
