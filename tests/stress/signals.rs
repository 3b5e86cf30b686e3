//! Signals that ask a trainer to stop, or pause it.

use std::thread::sleep;
use std::time::Duration;

use troupe::run::{Figure, RunFolder};

use crate::jobs::{columns, small};

const ENDLESS: &str = "train.steps=1000000000";

#[test]
fn each_signal_ends_the_step_and_saves_it() {
    let project = small().with(&[ENDLESS]);
    for (signal, status) in
        [("INT", 130), ("TERM", 143), ("HUP", 129), ("USR1", 138), ("USR2", 140), ("XCPU", 152)]
    {
        let step = project.last_step("run");
        // The tests themselves may run under `nohup`.
        let mut trainer = project.start_in_shell("exec env --default-signal=HUP", "run", &[]);
        trainer.wait_until(|_| project.last_step("run") > step);
        trainer.signal(signal);
        trainer.end().assert(status, &["stopped with a checkpoint"]);
        assert_eq!(project.saved_steps("run").pop(), Some(project.last_step("run")));
    }
    project.train(&format!("undisturbed --stop-after {}", project.last_step("run")), &[]);
    project.results("run").assert_identical(&project.results("undisturbed"), ());
}

#[test]
fn a_hangup_does_not_stop_a_run_under_nohup() {
    let project = small().with(&[ENDLESS]);
    let mut trainer = project.start_in_shell("exec nohup", "run", &[]);
    trainer.wait_until(|_| project.last_step("run") > 0);
    trainer.signal("HUP");
    let step = project.last_step("run");
    trainer.wait_until(|_| project.last_step("run") > step + 50);
}

#[test]
fn an_evaluation_that_a_signal_put_off_still_counts_for_the_best_checkpoint() {
    let project = small().with(&["train.steps=1", "checkpoint.best=loss"]);
    project.write_columns("eval.safetensors", &columns(40_000, 8, 2));
    let mut trainer = project.start("run", &[]);
    trainer.wait_until(|_| project.last_step("run") == 1);
    trainer.signal("TERM");
    trainer.end().assert(143, &[]);
    project.train("run", &["train.micro_batch_size=8"]);
    std::fs::remove_file(project.path("run/eval.jsonl")).unwrap();
    assert_eq!(RunFolder::new(project.path("run")).best_step(Figure::Loss).unwrap(), Some(1));
}

#[test]
fn a_signal_cuts_the_last_evaluation_short_and_the_same_command_makes_it() {
    let project = small().with(&["train.steps=1"]);
    project.write_columns("eval.safetensors", &columns(400_000, 8, 2));
    let mut trainer = project.start("run", &["train.micro_batch_size=1"]);
    trainer.wait_until(|_| project.last_step("run") == 1);
    trainer.signal("TERM");
    trainer.end().assert(143, &[]);
    assert_eq!((project.saved_steps("run"), project.log("run/eval.jsonl")), (vec![1], vec![]));

    project.train("run --accept-changes", &["data.eval=train.safetensors"]);
    assert_eq!(project.log("run/eval.jsonl").len(), 1);
    assert!(project.path("run/model.onnx").exists());
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn a_signal_while_loading_just_exits() {
    let project = small();
    let mut trainer = project.start_with_fault("hang:0:start-up", "run", &[]);
    trainer.wait_until(|trainer| trainer.stderr().contains("new run"));
    trainer.signal("TERM");
    trainer.end().assert(143, &[]);
    assert!(!project.path("run").exists());
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn a_signal_ends_a_run_whose_stage_is_stuck() {
    let project = small().with(&["pipeline.timeout=1h", "checkpoint.every=2"]);
    let mut trainer = project.start_with_fault("hang:1:the update of step 3", "run", &[]);
    trainer.wait_until(|_| project.last_step("run") == 3);
    trainer.signal("TERM");
    trainer.end().assert(1, &["signal 15", "stage 1 has not come back from the update of step 3"]);
    project.train("run", &[]).assert(0, &["at step 2"]);
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn a_second_sigint_leaves_at_once() {
    let project = small().with(&["pipeline.timeout=1h"]);
    let mut trainer = project.start_with_fault("hang:1:the update of step 3", "run", &[]);
    trainer.wait_until(|_| project.last_step("run") == 3);
    // Two that arrive together count as one.
    while !trainer.has_ended() {
        trainer.signal("INT");
        sleep(Duration::from_millis(20));
    }
    trainer.end().assert(130, &[]);
    assert!(project.saved_steps("run").is_empty());
}

#[test]
fn a_paused_trainer_keeps_its_folder_and_has_not_stalled() {
    let project = small().with(&[ENDLESS, "pipeline.timeout=2s"]);
    let mut trainer = project.start("run", &[]);
    trainer.wait_until(|_| project.last_step("run") > 0);
    trainer.signal("STOP");
    project.start("run", &[]).end().assert(2, &[&format!("in use by process {}", trainer.id())]);
    sleep(Duration::from_secs(3));
    let step = project.last_step("run");
    trainer.signal("CONT");
    trainer.wait_until(|_| project.last_step("run") > step + 1);
}
