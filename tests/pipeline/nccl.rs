//! Real NCCL between processes that share one GPU, and the plan's side of its collectives.

use std::collections::BTreeSet;
use std::process::{Child, Output};
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use troupe::compile::{Pass, Place};
use troupe::job::JobSource;
use troupe::plan::{BucketUse, Content, EntryId, Placement, ShardPart, UpdateAction, bucket_uses};

use crate::project::Project;
use crate::tensor::mesh;
use crate::zoo::{assert_follows_pytorch, project};

const GPU: &str = "pipeline.devices=['cuda:0']";
const SHARDED: &str = "pipeline.shard=weights";
const BF16: &str = "train.precision=bf16";
const TRAIN: &str = "train job.toml --out run --trace";

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_reduce_gradients_beside_their_backward_passes() {
    let events = follow_pytorch("gpt2", [1, 1, 2], &[], &["reduce", "broadcast"]);
    let spans = |name: &str| {
        let of_first = events.iter().filter(|x| x["name"] == name);
        let of_first = of_first.filter(|x| [2, 1_000_000].contains(&x["tid"].as_u64().unwrap()));
        let span = |x: &Value| ["ts", "dur"].map(|key| x[key].as_u64().unwrap());
        Vec::from_iter(of_first.map(span).map(|[start, length]| start..start + length))
    };
    let beside = |operation, pass| {
        let (all, passes) = (spans(operation), spans(pass));
        let overlaps =
            all.iter().filter(|x| passes.iter().any(|y| x.start < y.end && y.start < x.end));
        let count = overlaps.count();
        println!("{count} of {} spans of `{operation}` overlap a {pass} pass", all.len());
        count
    };
    let counts = [beside("reduce", "backward"), beside("broadcast", "forward")];
    assert!(counts.iter().all(|&count| count > 0), "{counts:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_in_a_tensor_group_follow_pytorch() {
    follow_pytorch("llama", [1, 2, 1], &[BF16], &["all_reduce"]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_with_links_and_rounded_gradients_follow_pytorch() {
    let settings = [BF16, "pipeline.reduce_in=bf16", "pipeline.schedule=zbv"];
    follow_pytorch("gpt2", [2, 1, 2], &settings, &["send", "receive", "reduce", "broadcast"]);
}

/// NCCL then works on the host's memory.
#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_with_offloaded_gradients_follow_pytorch() {
    follow_pytorch("gpt2", [1, 1, 2], &["pipeline.offload=always"], &["reduce", "broadcast"]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_in_a_deterministic_ring_follow_pytorch() {
    follow_pytorch("gpt2", [1, 1, 2], &["train.deterministic=true"], &["send", "receive"]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_processes_with_sharded_weights_and_tensor_groups_survive_a_kill() {
    let project = survive_a_kill(GPU);
    assert_ran(&trace(&project), &["all_gather", "reduce_scatter", "all_reduce"]);
}

#[test]
fn four_processes_with_sharded_weights_and_tensor_groups_survive_a_kill() {
    survive_a_kill("pipeline.devices=['cpu']");
}

fn survive_a_kill(devices: &str) -> Project {
    let project = project("gpt2").with(&["metrics.listen=off", "checkpoint.every=1"]);
    let [stages, tensor, replicas] = mesh([1, 2, 2]);
    let mut command = project.command(TRAIN, &[devices, SHARDED, &stages, &tensor, &replicas]);
    // Only a debug build waits. On a shared GPU the steps are slow enough without that.
    let mut first =
        Project::start_ranks(command.env("TROUPE_FAULT", "2s:0:the update of step 3"), 4);
    while !project.path("run/checkpoints/step-00000001").exists()
        && first.iter_mut().all(|process| process.try_wait().unwrap().is_none())
    {
        sleep(Duration::from_millis(1));
    }
    first[3].kill().unwrap();
    let said = |process: Child| {
        let Output { status, stderr, .. } = process.wait_with_output().unwrap();
        (status.success(), String::from_utf8(stderr).unwrap())
    };
    let ended = Vec::from_iter(first.into_iter().map(said));
    assert!(ended.iter().all(|x| !x.0) && ended[0].1.contains("has died"), "{ended:#?}");

    let again = Project::start_ranks(command.env_remove("TROUPE_FAULT"), 4);
    let ended = Vec::from_iter(again.into_iter().map(said));
    assert!(ended.iter().all(|x| x.0) && ended[0].1.contains("resuming run"), "{ended:#?}");
    assert_follows_pytorch("gpt2", &project, false);
    project
}

/// Trains with a process for each stage, tensor rank and replica, and returns the trace's events.
fn follow_pytorch(case: &str, sizes: [usize; 3], more: &[&str], operations: &[&str]) -> Vec<Value> {
    let (project, [stages, tensor, replicas]) = (project(case), mesh(sizes));
    let settings = [&[GPU, "metrics.listen=off", &stages, &tensor, &replicas], more].concat();
    project.troupe_in(sizes.iter().product(), TRAIN, &settings);
    assert_follows_pytorch(case, &project, more.contains(&BF16));
    let events = trace(&project);
    assert_ran(&events, operations);
    events
}

fn trace(project: &Project) -> Vec<Value> {
    let trace: Value = project.read("run/trace.json").parse().unwrap();
    trace["traceEvents"].as_array().unwrap().clone()
}

fn assert_ran(events: &[Value], operations: &[&str]) {
    let names = BTreeSet::from_iter(events.iter().filter_map(|x| x["name"].as_str()));
    assert!(operations.iter().all(|x| names.contains(x)), "{names:?}");
}

/// GPT-2's embedding is tied to its head, so it is lent between stages, or shared by two chunks.
#[test]
fn each_gradient_is_reduced_once_to_its_shard_and_each_weight_sent_once_from_there() {
    for schedule in ["1f1b", "zbv"] {
        let [stages, _, replicas] = mesh([2, 1, 3]);
        let project = project("gpt2").with(&[BF16, &stages, &replicas]);
        let project = project.with(&[&format!("pipeline.schedule='{schedule}'")]);
        let job = JobSource::file(project.path("job.toml")).load().unwrap();
        let gpus = Placement::hypothetical(&job.pipeline, &[], "6xH100".parse().unwrap()).unwrap();
        let plan = job.resolve().unwrap().plan(&gpus).unwrap().setup.plan;
        for (index, stage) in plan.pipeline().iter().enumerate() {
            let (mut reduced, mut sent) = (Vec::<ShardPart>::new(), Vec::<ShardPart>::new());
            for action in stage.step_end.reduce.iter().chain(&stage.step_end.apply) {
                match action {
                    UpdateAction::Reduce(parts, _) => reduced.extend(parts),
                    UpdateAction::Broadcast(parts) => sent.extend(parts),
                    _ => {}
                }
            }
            assert_eq!(reduced.is_empty(), index > 0);
            reduced.extend(stage.buckets.iter().flat_map(|bucket| &bucket.gradients));
            sent.extend(stage.buckets.iter().flat_map(|bucket| &bucket.weights));
            for replica in 0..3 {
                let store = &plan.stages[2 * replica + index].store;
                assert!(!store.shard.is_empty());
                for (content, parts) in [(Content::Gradient, &reduced), (Content::Master, &sent)] {
                    let own = parts.iter().filter(|x| x.replica == replica).map(|x| x.place);
                    assert_eq!(bytes_of(own), bytes_of(store.places(content, &store.shard)));
                }
            }
        }

        // Buckets are reduced within the last pass, and awaited within the first.
        let last = plan.schedule.kind.last_pass();
        let (buckets, compiled) = (&plan.stages[0].buckets, plan.chunk(0).compiled(EntryId::MAIN));
        let uses = |pass| bucket_uses(buckets, 0, compiled.program(pass), pass, last);
        let tasks = compiled.program(last).tasks.len();
        assert!(uses(last).iter().any(|x| matches!(x, (at, BucketUse::Reduce(_)) if *at < tasks)));
        assert!(uses(Pass::Forward).iter().any(|x| matches!(x, (1.., BucketUse::Await(_)))));
    }
}

/// The offset of each 256th byte, in order.
fn bytes_of(places: impl IntoIterator<Item = Place>) -> Vec<usize> {
    let offsets = |place: Place| (place.offset_bytes..place.end()).step_by(256);
    let mut all = Vec::from_iter(places.into_iter().flat_map(offsets));
    all.sort_unstable();
    all
}
