//! New runs that start from another's checkpoint: `--from` and `--weights-from`.

use crate::jobs::{columns, small};
use crate::project::Project;

/// `run` has taken 10 steps, and new.safetensors has rows for 12.
fn trained() -> Project {
    let project = small();
    project.write_columns("new.safetensors", &columns(96, 8, 3));
    project.train("run", &[]);
    project
}

fn in_epochs(project: Project, epochs: &str) -> Project {
    project.write("job.toml", project.read("job.toml").replace("steps = 10\n", ""));
    project.with(&[&format!("train.epochs={epochs}")])
}

fn last_evaluation(project: &Project, run: &str) -> f64 {
    project.log(&format!("{run}/eval.jsonl")).last().unwrap()["loss"].as_f64().unwrap()
}

#[test]
fn epochs_do_not_count_steps_on_other_data_or_at_another_batch_size() {
    let project = in_epochs(trained(), "1.0");
    for (line, settings, words) in [
        ("next --from run", &["data.train=new.safetensors"][..], "another `data.train`"),
        ("run --accept-changes", &["data.train=new.safetensors"], "another `data.train`"),
        ("next --from run", &["train.batch_size=4"], "another `train.batch_size`"),
    ] {
        project.start(line, settings).end().assert(2, &[words, "--weights-from", "`train.steps`"]);
        assert!(!project.path("next").exists());
    }
    project.train("next --from run", &["train.epochs=2.0"]);
    assert_eq!(project.last_step("next"), 13);
}

#[test]
fn a_run_with_anothers_weights_is_that_of_its_model_and_needs_it_no_more() {
    let project = in_epochs(trained(), "1.0").with(&[
        "data.train=new.safetensors",
        "model.freeze=['w1']",
        "optimizer.warmup_steps=3",
    ]);
    let expected = project.undisturbed(&["model.path=run/model.onnx"]);
    assert_eq!(expected.steps.len(), 12);

    project.train("next --weights-from run@10 --stop-after 0", &[]);
    project.remove("run");
    project.train("next --weights-from run@10 --stop-after 5", &[]);
    project.train("next", &[]);
    let results = project.results("next");
    assert_eq!(results.steps, expected.steps);
    assert_eq!(results.evaluations, expected.evaluations);
    assert!(project.weights("next/model.onnx") == project.weights("undisturbed/model.onnx"));
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn the_weights_are_copied_before_the_first_step() {
    let project = trained();
    let fault = "error:0:the forward pass of micro-batch 0 in step 1";
    project.start_with_fault(fault, "next --weights-from run", &[]).end().assert(1, &[]);
    assert_eq!(project.saved_steps("next"), [0]);
    assert!(project.checkpoint("next")["weights/w2"] == project.checkpoint("run")["weights/w2"]);
}

#[test]
fn a_run_that_began_otherwise_is_not_passed_off_as_the_one_asked_for() {
    let project = trained();
    project.train("other --stop-after 2", &[]);
    project.train("next --weights-from run --stop-after 2", &[]);
    for line in ["other --weights-from run", "other --from run", "next --weights-from other"] {
        project.start(line, &[]).end().assert(2, &["did not begin with", "--out"]);
    }
    project.remove("next/checkpoints");
    project.start("next", &[]).end().assert(2, &["began with `--weights-from run`"]);
}

#[test]
fn a_new_seed_holds_out_the_same_rows() {
    let project = small().with(&["data.eval=0.2"]);
    project.train("run", &[]);
    let expected = last_evaluation(&project, "run");
    let evaluated = project.troupe("eval run", &["train.seed=7"]).json();
    assert_eq!(evaluated["loss"].as_f64(), Some(expected));

    // At a rate of 0, the loss is the same only on the same rows.
    let project = project.with(&["train.seed=7", "optimizer.lr=0.0", "train.steps=12"]);
    for (run, option) in
        [("a", "--from run"), ("b", "--weights-from a"), ("run", "--accept-changes")]
    {
        project.train(&format!("{run} {option} --stop-after 11"), &[]);
        project.train(run, &[]);
        assert_eq!(last_evaluation(&project, run), expected, "{option}");
    }
}

#[test]
fn rows_that_the_checkpoint_was_trained_on_are_not_evaluated_on_unasked() {
    let project = trained().with(&["train.steps=12"]);
    project.train("shared", &["data.eval=0.2", "train.steps=10"]);
    project.write("copy.safetensors", std::fs::read(project.path("train.safetensors")).unwrap());
    for (source, settings) in [
        ("run", &["data.eval=0.2"][..]),
        ("run", &["data.train=new.safetensors", "data.eval=copy.safetensors"]),
        ("shared", &["data.eval=0.4"]),
        ("shared", &["data.eval=0.2", "train.holdout_seed=1"]),
        ("shared", &["data.eval=0.2", "data.train=['train.safetensors', 'new.safetensors']"]),
    ] {
        for option in ["--from", "--weights-from"] {
            let ended = project.start(&format!("next {option} {source}"), settings).end();
            ended.assert(2, &["`data.eval`", "was trained on", "--accept-changes"]);
        }
    }
    project.train("smaller --weights-from shared", &["data.eval=0.1"]);
    project.train("new --weights-from shared", &["data.eval=0.2", "data.train=new.safetensors"]);
    for line in ["asked --weights-from shared --accept-changes", "shared --accept-changes"] {
        project.train(line, &["data.eval=0.4"]).assert(0, &["warning: `data.eval`"]);
    }
}
