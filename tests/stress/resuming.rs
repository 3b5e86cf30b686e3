//! Stopping on purpose, and carrying on: on another split, with another job, or not at all.

use serde_json::{Value, json};
use troupe::tensor::file;

use crate::jobs::{columns, fixture, network, small, training};
use crate::results::{assert_close_losses, distance, values};

#[test]
fn ten_shuffled_rows_stopped_at_each_step_of_three_epochs_follow_the_same_order() {
    let project = small().with(&["train.batch_size=4", "train.steps=8", "train.eval_every=2"]);
    project.write_columns("train.safetensors", &columns(10, 8, 1));
    for step in 0..=8 {
        project.train(&format!("run --stop-after {step}"), &[]);
        assert_eq!(project.saved_steps("run").pop(), Some(step));
    }
    project.results("run").assert_identical(&project.undisturbed(&[]), ());
}

#[test]
fn adamw_stopped_on_four_stages_resumes_on_two_with_the_same_moments() {
    // Stages pad a matrix of this width, and checkpoints must not.
    let project = training(&network(4, 257), 257).with(&["train.steps=6", "optimizer.eps=1e-4"]);
    project.train("run --stop-after 3", &["pipeline.stages=4"]);
    project.train("run", &["pipeline.stages=2", "train.micro_batch_size=3"]);
    let results = project.results("run");
    assert_eq!(results.state["second_moment/w0"].shape(), [257, 257]);
    results.assert_close(&project.undisturbed(&["pipeline.stages=1"]));
}

const TWO_ON_CPU: [&str; 2] = ["pipeline.devices=['cpu']", "pipeline.stages=2"];
const FOUR_ON_CPU: [&str; 2] = ["pipeline.devices=['cpu']", "pipeline.stages=4"];
const FOUR_ON_GPU: [&str; 2] = ["pipeline.devices=['cuda:0']", "pipeline.stages=4"];

#[test]
fn gpt2_stopped_on_four_stages_resumes_on_two() {
    gpt2_follows_pytorch(FOUR_ON_CPU, TWO_ON_CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpt2_stopped_on_four_gpu_stages_resumes_on_two_cpu_stages() {
    gpt2_follows_pytorch(FOUR_ON_GPU, TWO_ON_CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpt2_stopped_on_two_cpu_stages_resumes_on_four_gpu_stages() {
    gpt2_follows_pytorch(TWO_ON_CPU, FOUR_ON_GPU);
}

/// With the f32 tolerances of `tests/zoo/check.py`.
fn gpt2_follows_pytorch(before: [&str; 2], after: [&str; 2]) {
    let project = fixture("tests/zoo/gpt2").with(&["metrics.listen=off", "checkpoint.every=1"]);
    project.train("run --stop-after 2", &before);
    project.train("run", &after).assert(0, &["at step 2"]);

    let expected: Value = serde_json::from_str(&project.read("expected.json")).unwrap();
    let lines = project.log("run/metrics.jsonl");
    assert_eq!(lines.len(), 5);
    for (index, line) in lines.iter().enumerate() {
        for (key, tolerance) in [("loss", 1e-4), ("grad_norm", 1e-3)] {
            let ratio = line[key].as_f64().unwrap() / expected[key][index].as_f64().unwrap();
            assert!((ratio - 1.0).abs() < tolerance, "the {key} is wrong in {line}");
        }
    }
    let (initial, trained) = (project.weights("model.onnx"), project.weights("run/model.onnx"));
    for (name, want) in file::read(&project.path("expected.safetensors")).unwrap() {
        let floor = 1e-6 * (values(&want).len() as f64).sqrt();
        let allowed = 0.01 * distance(&want, &initial[&name]) + floor;
        assert!(distance(&trained[&name], &want) <= allowed, "`{name}` is wrong");
    }
}

#[test]
fn a_finished_job_changes_nothing_not_even_a_time() {
    let project = small();
    project.train("run", &[]);
    let before = project.files("run");
    for line in ["run", "run --accept-changes", "run --stop-after 3"] {
        project.train(line, &["pipeline.stages=3"]).assert(0, &["nothing to do"]);
        assert!(project.files("run") == before, "{line}");
    }
}

#[test]
fn a_longer_run_ends_as_if_it_had_always_been_so_long() {
    let project = small().with(&["train.eval_every=2"]);
    project.train("run", &["train.steps=4"]);
    project.train("run", &[]).assert(0, &["resuming run at step 4"]);
    project.results("run").assert_identical(&project.undisturbed(&[]), ());
}

#[test]
fn a_changed_job_model_or_data_file_is_refused_by_name() {
    let project = small();
    project.train("run --stop-after 4", &[]);
    let before = project.results("run");
    let refused = |line, settings: &[&str], words: &[&str]| {
        project.start(line, settings).end().assert(2, words);
        project.results("run").assert_identical(&before, words);
    };
    refused(
        "run",
        &["optimizer.lr=0.5"],
        &["`optimizer.lr` was 0.003", "--out", "--accept-changes"],
    );
    refused("run", &["train.seed=1"], &["`train.seed`"]);
    refused("run", &["train.steps=9"], &["`train.steps`"]);
    refused("run --from run@4", &[], &["cannot start from itself"]);
    project.write_columns("train.safetensors", &columns(50, 8, 7));
    refused("run", &[], &["`data.train`"]);
    network(3, 8).save(&project.path(""));
    refused("run --accept-changes", &[], &["model.onnx is not the model"]);
}

#[test]
fn an_accepted_rate_is_the_jobs_and_not_the_checkpoints() {
    let project = small();
    project.train("run --stop-after 4", &[]);
    let before = project.checkpoint("run");
    project.train("run --accept-changes", &["optimizer.lr=0"]);
    assert_eq!(project.log("run/metrics.jsonl")[4]["lr"], 0.0);
    assert!(project.checkpoint("run")["weights/w2"] == before["weights/w2"]);
}

#[test]
fn a_run_from_a_kept_checkpoint_carries_on_alike_and_then_needs_it_no_more() {
    let project = small().with(&["checkpoint.every=3", "checkpoint.keep=4"]);
    let mut expected = project.undisturbed(&[]);
    let source = project.files("undisturbed");
    project.train("run --from undisturbed@3 --stop-after 5", &["checkpoint.every=100"]);
    assert_eq!(project.saved_steps("run"), [3, 5]);
    assert!(project.files("undisturbed") == source);
    project.remove("undisturbed");
    project.train("run --from undisturbed@3", &[]);
    expected.steps.drain(..3);
    project.results("run").assert_identical(&expected, ());
}

#[test]
fn adam_after_another_optimizer_takes_a_first_step_of_its_rate() {
    let project = small().with(&["train.steps=201", "optimizer.weight_decay=0"]);
    project.train("run --stop-after 200", &["optimizer.kind=sgd"]);
    project.train("adam --from run", &[]);
    let [before, after] = ["run", "adam"].map(|run| project.checkpoint(run)["weights/w1"].clone());
    let each = distance(&before, &after) / 8.0;
    assert!((each / 0.003 - 1.0).abs() < 0.01, "{each}");
}

#[test]
fn only_the_checkpoints_that_the_job_asks_for_stay() {
    let project = small().with(&["train.steps=12", "checkpoint.every=1", "checkpoint.keep=1"]);
    project.train("one", &[]);
    assert_eq!(project.saved_steps("one"), [12]);
    project.train("more", &["checkpoint.milestones=2"]);
    assert_eq!(project.saved_steps("more"), [4, 8, 12]);
}

#[test]
fn a_run_whose_list_of_files_is_past_the_limit_of_a_job_file_resumes() {
    let project = small();
    // Each space counts as an item, so 600 such paths are past the limit.
    let folder = vec![" ".repeat(250); 8].join("/");
    project.write_columns("row.safetensors", &columns(1, 8, 1));
    let row = std::fs::read(project.path("row.safetensors")).unwrap();
    (0..600).for_each(|n| project.write(&format!("data/{folder}/{n}.safetensors"), &row));
    let project = project.with(&["data.train=data/**/*.safetensors"]);
    project.train("run --stop-after 4", &[]);
    project.train("run", &[]).assert(0, &["resuming run at step 4"]);
    project.troupe("export run --to exported.onnx", &[]);
}

#[test]
fn frozen_weights_are_not_saved() {
    let project = small();
    project.train("run", &["model.freeze=['w1']"]);
    assert!(project.checkpoint("run").keys().all(|name| !name.ends_with("w1")));
}

#[test]
fn a_model_whose_checkpoints_were_removed_is_not_trained_over() {
    let project = small();
    project.train("run", &[]);
    project.remove("run/checkpoints");
    project.start("run", &[]).end().assert(2, &["a trained model but no checkpoint"]);
    assert_eq!(project.last_step("run"), 10);
}

/// The fixture is never written again: every later version must open it as it is.
#[test]
fn a_run_of_format_1_evaluates_exports_and_resumes() {
    let project = fixture("tests/stress/format-1");
    let evaluation = project.troupe("eval run --data eval.safetensors", &[]).json();
    assert_close_losses(&[evaluation], &project.log("run/eval.jsonl"));

    project.troupe("export run --to exported.onnx", &[]);
    let share = |index| format!("run/checkpoints/step-00000004/share-{index}.safetensors");
    let saved = [0, 1].map(|index| file::read(&project.path(share(index))).unwrap());
    let saved: file::Tensors = saved.into_iter().flatten().collect();
    assert!(project.checkpoint("run") == saved);
    let exported = project.weights("exported.onnx");
    assert!(exported["first.weight"] == saved["weights/first.weight"]);
    assert!(exported["frozen.weight"] == project.weights("model.onnx")["frozen.weight"]);

    project.train("run", &[]).assert(0, &["resuming run at step 4"]);
    let losses: Vec<f64> = serde_json::from_str(&project.read("losses.json")).unwrap();
    let expected = (1..).zip(losses).map(|(step, loss)| json!({"step": step, "loss": loss}));
    assert_close_losses(&project.log("run/metrics.jsonl"), &Vec::from_iter(expected));
}
