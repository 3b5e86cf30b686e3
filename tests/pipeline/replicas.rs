//! Copies of the pipeline on shares of the batch give the answer of one.

use serde_json::Value;

use crate::net::{Net, floats, integers};
use crate::project::Project;
use troupe::plan::UpdateAction;

/// Its weights are several granules each, so shards end inside them. The head is tied to the first.
fn wide() -> Project {
    let block = |net: Net, n| {
        let nodes = format!(
            "h = MatMul x up{n}:96x200; h = Tanh h; h = Dropout h 0.1; h = MatMul h down{n}:200x96; x = Add x h"
        );
        net.layer(&format!("h.{n}"), &nodes)
    };
    let net = (0..4).fold(Net::new(&[("x", "0.")]), block).layer("head", "x = MatMul x up0:96x200");
    let columns =
        |name, rows| [("x", floats(name, &[rows, 96])), ("labels", integers(name, &[rows], 200))];
    let project = Project::new(&net.file(), &columns("train", 30));
    project.write_columns("eval.safetensors", &columns("eval", 13));
    project.with(&[
        "loss.kind=cross_entropy",
        "data.eval=eval.safetensors",
        "train.batch_size=7",
        "train.micro_batch_size=2",
        "optimizer.momentum=0.9",
        "optimizer.clip_norm=0.5",
    ])
}

fn layout(stages: usize, replicas: usize) -> [String; 2] {
    [format!("pipeline.stages={stages}"), format!("pipeline.replicas={replicas}")]
}

#[test]
fn a_batch_need_not_divide_evenly_or_reach_every_replica() {
    let project = wide();
    let whole = project.learn(&[]);
    for (stages, replicas) in [(1, 2), (1, 3), (2, 2), (3, 3), (2, 5), (1, 40)] {
        let [stages, replicas] = layout(stages, replicas);
        project.learn(&[&stages, &replicas]).assert_same_as(&whole);
    }
}

#[test]
fn every_schedule_takes_replicas() {
    let (project, [stages, replicas]) = (wide(), layout(2, 3));
    for schedule in ["gpipe", "interleaved", "zero_bubble", "zbv", "async"] {
        let schedule = format!("pipeline.schedule='{schedule}'");
        project
            .learn(&[&schedule, &stages, &replicas])
            .assert_same_as(&project.learn(&[&schedule]));
    }
}

#[test]
fn every_optimizer_is_sharded_and_resumes_on_other_shards() {
    for kind in ["adamw", "lamb", "muon"] {
        // With a small `eps`, Adam would make a whole step of the rounding in a gradient near zero.
        let project = wide().with(&["optimizer.lr=0.01", "optimizer.eps=1e-3", "train.steps=4"]);
        let job = project.read("job.toml").replace("momentum = 0.9\n", "");
        project.write("job.toml", job.replace("\"sgd\"", &format!("{kind:?}")));
        for (step, replicas) in (1..).zip([3, 2, 4, 1]) {
            let [stages, replicas] = layout(1, replicas);
            project.troupe(
                &format!("train job.toml --out run --stop-after {step}"),
                &[&stages, &replicas],
            );
        }
        project.troupe("train job.toml --out whole", &[]);
        let (got, want) = (project.checkpoint("run"), project.checkpoint("whole"));
        assert!(got.keys().eq(want.keys()), "{kind}");
        for (name, want) in want {
            let (got, want) = (got[&name].floats(), want.floats());
            let [gap, size] = [&(got - &want), &want].map(|x| x.pow2().sum().sqrt());
            assert!(gap <= 1e-4 * size, "{kind}: `{name}` is {gap} from {size}");
        }
    }
}

#[test]
fn optimizer_memory_falls_in_proportion() {
    let project = wide().with(&["train.batch_size=16"]);
    let bytes = |replicas| {
        let [stages, replicas] = layout(1, replicas);
        project.plan(&[&stages, &replicas])["stages"][0]["memory"]["optimizer"].as_f64().unwrap()
    };
    // A shard ends on a granule of 16 KiB.
    for replicas in [2, 3, 8] {
        let share = bytes(1) / replicas as f64;
        assert!((bytes(replicas) - share).abs() < 18e3, "{} for {share}", bytes(replicas));
    }
}

#[test]
fn gradients_may_travel_in_bf16_which_a_resumed_run_keeps_to() {
    let project = wide().with(&["pipeline.replicas=3"]);
    let norms = |run: &str, settings| {
        project.troupe(&format!("train job.toml --out {run} --stop-after 2"), settings);
        let log = project.log(&format!("{run}/metrics.jsonl"));
        Vec::from_iter(log.iter().map(|line| line["grad_norm"].as_f64().unwrap()))
    };
    for (exact, rounded) in
        norms("a", &[]).into_iter().zip(norms("b", &["pipeline.reduce_in=bf16"]))
    {
        assert!(exact != rounded && (exact / rounded - 1.0).abs() < 2e-3, "{exact} and {rounded}");
    }
    project.attempt("train job.toml --out b", &[]).assert_refusal(&["pipeline.reduce_in", "bf16"]);
}

#[test]
fn a_large_stage_goes_round_its_ring_in_pieces() {
    let net = Net::new(&[("x", "0.")])
        .layer("wide", "x = MatMul x up:8x2048; x = MatMul x square:2048x2048");
    let columns = [("x", floats("x", &[6, 8])), ("labels", integers("labels", &[6], 9))];
    let project = Project::new(&net.file(), &columns).with(&[
        "loss.kind=cross_entropy",
        "train.batch_size=6",
        "train.micro_batch_size=1",
        "train.steps=2",
    ]);
    let (whole, split) = (project.learn(&[]), project.learn(&["pipeline.replicas=3"]));
    let actions = split.setup.plan.stages[0].step_end.reduce.iter();
    let transfers = actions.filter(|x| !matches!(x, UpdateAction::Run(_)));
    let sends = Vec::from_iter(transfers.map(|x| matches!(x, UpdateAction::Send { .. })));
    assert_eq!(sends, [true, true, false, true, false, true, false, false]);
    split.assert_same_as(&whole);
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_routines_of_replicas() {
    let settings = ["pipeline.replicas=3", "pipeline.reduce_in=bf16", "train.precision=bf16"];
    let plan = wide().setup(&settings).unwrap().plan;
    let routines = Vec::from_iter(plan.stages[1].routines.values().map(|routine| &routine.forward));
    troupe::device::cuda::check_kernels(&routines, 90).unwrap();
}

#[test]
fn whichever_of_stages_and_replicas_is_open_uses_up_the_devices() {
    let shape = |settings: &[&str]| {
        let project = wide().with(&["train.batch_size=64"]);
        let plan = project.troupe("plan job.toml --json --devices 8x80GiB", settings).json();
        (plan["stages"].as_array().unwrap().len(), plan["replicas"].as_u64().unwrap())
    };
    assert_eq!(shape(&["pipeline.stages=2"]), (2, 4));
    assert_eq!(shape(&["pipeline.replicas=2"]), (4, 2));
    assert_eq!(shape(&["pipeline.stages=2", "pipeline.replicas=3"]), (2, 3));
    assert_eq!(shape(&["pipeline.stages=1", "train.batch_size=6"]), (1, 3));
}

#[test]
fn a_small_model_on_many_gpus_is_copied_and_one_that_does_not_fit_is_cut() {
    // The batch is large enough to outweigh the latency of a ring through four machines.
    let project = wide().with(&["train.batch_size=1048576", "train.micro_batch_size=1024"]);
    // NCCL's buffers for links between machines would outweigh all that a cut saves of this model.
    let project = project.with(&["pipeline.peer_copy=false"]);
    let plan =
        |gpus: &str| project.troupe(&format!("plan job.toml --json --devices {gpus}"), &[]).json();
    let stages = |plan: &Value| plan["stages"].as_array().unwrap().len() as u64;
    let roomy = plan("32x80GiB");
    assert!(stages(&roomy) <= 2 && roomy["replicas"] == 32 / stages(&roomy), "{roomy}");

    let needed = roomy["stages"][0]["memory_bytes"].as_u64().unwrap();
    let limit = format!("pipeline.memory_limit={}", needed - 1_000_000);
    let line = "plan job.toml --json --devices 32x80GiB";
    let tight = project
        .troupe(line, &[&limit, "pipeline.recompute=never", "pipeline.offload=never"])
        .json();
    assert!(stages(&tight) > stages(&roomy), "{tight}");
}

#[test]
fn whichever_is_less_of_activations_and_gradients_crosses_between_machines() {
    let ranks = |batch_size: &str| {
        let line = "plan job.toml --json --devices 16x80GiB";
        let plan =
            wide().troupe(line, &["pipeline.stages=2", "pipeline.replicas=8", batch_size]).json();
        let sites = plan["stages"][0]["sites"].as_array().unwrap();
        Vec::from_iter(sites.iter().map(|site| site["rank"].as_u64().unwrap()))
    };
    assert_eq!(ranks("train.batch_size=16"), [0; 8]);
    assert_eq!(ranks("train.batch_size=16384"), [0, 0, 0, 0, 1, 1, 1, 1]);
}
