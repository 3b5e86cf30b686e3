//! SIGKILL, at random moments and between any two file operations.

use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::Duration;

use crate::jobs::{Random, copy_folder, network, small, training};
use crate::process::Running;
use crate::project::Project;
use crate::results::Results;
use crate::short_or_long;

#[test]
fn a_run_killed_at_random_moments_ends_bit_identical() {
    let (killed, undisturbed) = kill_repeatedly(&[], |_| Vec::new());
    killed.assert_identical(&undisturbed, ());
}

#[test]
fn so_does_one_that_offloads_in_every_other_attempt() {
    let (killed, undisturbed) = kill_repeatedly(&[], offloading_by_turns);
    killed.assert_identical(&undisturbed, ());
}

#[test]
fn so_does_one_with_compact_state() {
    let compact = ["optimizer.state='8bit'", "optimizer.master=bf16"];
    let (killed, undisturbed) = kill_repeatedly(&compact, offloading_by_turns);
    killed.assert_identical(&undisturbed, ());
}

fn offloading_by_turns(kill: usize) -> Vec<String> {
    vec![format!("pipeline.offload={}", ["always", "never"][kill % 2])]
}

#[test]
fn a_run_killed_and_resumed_on_other_splits_agrees_to_rounding() {
    let (killed, undisturbed) = kill_repeatedly(&[], |kill| {
        let (stages, rows) = (1 + kill % 4, [1, 2, 3, 4, 8][kill % 5]);
        vec![format!("pipeline.stages={stages}"), format!("train.micro_batch_size={rows}")]
    });
    println!("the largest relative difference is {:.1e}", killed.assert_close(&undisturbed));
}

/// The results of a run that was killed again and again, and of one that was not. `split` gives
/// the settings of each attempt.
fn kill_repeatedly(job: &[&str], split: impl Fn(usize) -> Vec<String>) -> (Results, Results) {
    let (kills, mut random, mut torn_writes) = (short_or_long(15, 100), Random(3), 0);
    let steps = format!("train.steps={}", 100 + 5 * kills);
    let project = training(&network(4, 16), 16);
    let project = project.with(&[&steps, "train.eval_every=7", "optimizer.lr=0.0003"]).with(job);
    project.write("run/troupe.lock", "");
    for kill in 0..kills {
        let settings = split(kill);
        let settings: Vec<_> =
            settings.iter().map(|x| &**x).chain(["checkpoint.every=1"]).collect();
        let (step, torn) = (project.last_step("run"), project.partial_files("run"));
        let mut trainer = project.start("run", &settings);
        // One kill in five is aimed at start-up.
        let (ahead, micros) = (random.below(5) as u64, random.below(4000) as u64);
        trainer.wait_until(|_| ahead == 0 || project.last_step("run") >= step + ahead);
        sleep(Duration::from_micros(if ahead == 0 { 10 * micros } else { micros }));
        let ended = trainer.kill();
        assert_eq!(ended.status.signal(), Some(9), "{}", ended.stderr);
        assert!(!ended.stderr.contains("warning"), "{}", ended.stderr);
        torn_writes += usize::from(project.partial_files("run").iter().any(|x| !torn.contains(x)));
    }
    let resumed_at = project.saved_steps("run").pop().unwrap();
    println!("{kills} kills in {resumed_at} steps, {torn_writes} of them inside a write");
    assert!(torn_writes > 0);
    project.train("run", &[]).assert(0, &[&format!("at step {resumed_at}")]);
    assert!(project.partial_files("run").is_empty());
    (project.results("run"), project.undisturbed(&[]))
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn a_new_run_survives_a_kill_between_any_two_file_operations() {
    let project = saving_often();
    project.write("before/troupe.lock", "");
    survives_every_crash(&project, "", &[]);
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn so_does_a_finished_run_that_is_made_longer() {
    let project = saving_often();
    project.train("before", &["train.steps=7"]);
    survives_every_crash(&project, "", &[]);
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn so_does_a_run_that_accepts_changes() {
    let project = saving_often();
    project.train("before --stop-after 7", &[]);
    let changes = ["optimizer.lr=0.01", "data.train=eval.safetensors"];
    survives_every_crash(&project, " --accept-changes", &changes);
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn so_does_a_run_that_is_cut_short_beside_an_older_model() {
    let project = saving_often();
    project.train("before", &["train.steps=3"]);
    project.train("before --stop-after 7", &[]);
    survives_every_crash(&project, " --accept-changes", &["train.steps=7"]);
    assert!(project.weights("run/model.onnx")["w1"] == project.checkpoint("run")["weights/w1"]);
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn so_does_a_run_from_another_runs_checkpoint() {
    let project = saving_often();
    project.train("other --stop-after 7", &["checkpoint.keep=3"]);
    project.write("before/troupe.lock", "");
    survives_every_crash(&project, " --from other@4", &["optimizer.lr=0.01"]);
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn so_does_a_run_with_another_runs_weights() {
    let project = saving_often();
    project.train("other --stop-after 3", &[]);
    project.write("before/troupe.lock", "");
    survives_every_crash(&project, " --weights-from other", &["train.steps=3"]);
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn so_does_a_run_that_stops_early_and_keeps_its_best() {
    let project = saving_often().with(&["checkpoint.best=loss", "train.patience=2"]);
    project.train("before", &["train.steps=2"]);
    survives_every_crash(&project, "", &["train.steps=100"]);
    let (last, best) = (project.last_step("run"), project.saved_steps("run")[0]);
    assert!(last < 25 && best < last, "{best} {last}");
    assert!(project.weights("run/model.onnx")["w1"] != project.checkpoint("run")["weights/w1"]);
}

fn saving_often() -> Project {
    small().with(&["checkpoint.every=2", "checkpoint.keep=1", "train.eval_every=3"])
}

/// Trains copies of the folder `before`, each killed at another crash point and then resumed.
fn survives_every_crash(project: &Project, flags: &str, settings: &[&str]) {
    let line = format!("run{flags}");
    let names = || {
        let names = project.files("run").into_keys().filter(|x| !x.starts_with("tensorboard"));
        // A finished run is not touched again, even to remove a dead trainer's lease.
        Vec::from_iter(names.filter(|name| !name.to_string_lossy().starts_with("troupe.lease")))
    };
    // Events have times in them and in their files' names, but a step's always take the same room.
    let event_bytes = || {
        let sizes = project.files("run/tensorboard").into_values().map(|(_, bytes)| bytes.len());
        Vec::from_iter(sizes.filter(|&size| size > 0))
    };
    copy_folder(&project.path("before"), &project.path("run"));
    project.train(&line, settings);
    let expected = (project.results("run"), names(), event_bytes());
    for point in (0..).step_by(short_or_long(5, 1)) {
        project.remove("run");
        copy_folder(&project.path("before"), &project.path("run"));
        let mut trainer = project.trainer(&line, settings);
        let ended = Running::new(trainer.env("TROUPE_CRASH_AT", point.to_string())).end();
        if ended.status.signal() != Some(9) {
            ended.assert(0, &[]);
            assert!(point > 0, "this build has no crash points");
            return println!("`--out {line}` {settings:?} has no crash point {point}");
        }
        project.train(&line, settings);
        project.results("run").assert_identical(&expected.0, point);
        assert_eq!(names(), expected.1, "crash point {point}");
        assert_eq!(event_bytes(), expected.2, "crash point {point}");
    }
}
