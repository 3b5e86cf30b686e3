//! Runs that troupe 0.1.0 stopped halfway end as it ended them.

use std::fs;
use std::path::Path;

use crate::jobs::{copy_folder, fixture};
use crate::process::Running;
use crate::project::Project;
use crate::results::assert_close_losses;

const RUNS: &str = "tests/stress/release-0.1.0";

fn stopped(name: &str) -> Project {
    let project = fixture(&format!("{RUNS}/{name}"));
    copy_folder(Path::new("tests/fixtures/chat-model"), &project.path("model"));
    for (folder, file) in [
        (RUNS, "table.csv"),
        (RUNS, "chats.jsonl"),
        ("tests/stress/format-1", "model.onnx"),
        ("tests/stress/format-1", "train.safetensors"),
    ] {
        fs::copy(Path::new(folder).join(file), project.path(file)).unwrap();
    }
    project
}

/// Gives what the trainer said.
fn finish(project: &Project) -> String {
    // In two goes, since what the first one writes must resume too.
    let mut said = String::new();
    for (line, step) in [("run --stop-after 17", 12), ("run", 17)] {
        let mut trainer = project.trainer(line, &[]);
        let ended = Running::new(trainer.env("TROUPE_CACHE", project.path("cache"))).end();
        said = ended.assert(0, &[&format!("resuming run at step {step}")]).stderr;
    }
    for log in ["metrics.jsonl", "eval.jsonl"] {
        assert_close_losses(&project.log(&format!("run/{log}")), &project.log(log));
    }
    said
}

#[test]
fn a_released_run_keeps_its_best_checkpoint_its_patience_and_its_milestones() {
    let project = stopped("best");
    assert!(finish(&project).contains("step 8 has the best loss"));
    assert_eq!(project.saved_steps("run"), [6, 8, 12, 22]);
}

/// Its warm-up is longer than the run, which a new run's may not be.
#[test]
fn a_released_run_on_a_table_resumes() {
    finish(&stopped("table"));
}

#[test]
fn a_released_run_on_a_share_of_packed_chats_resumes() {
    finish(&stopped("chats"));
}

/// It evaluates on its training file.
#[test]
fn a_released_run_with_lora_resumes() {
    finish(&stopped("lora"));
}
