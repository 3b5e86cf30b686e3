//! Files changed at random, and files past the limits, all under a cap on memory.

use std::fs;

use crate::jobs::{Random, copy_folder, network, small, training};
use crate::process::Ended;
use crate::project::Project;
use crate::short_or_long;

/// 1 GiB of writable memory.
const CAP: &str = "-d 1048576";

fn mutated(bytes: &[u8], random: &mut Random) -> Vec<u8> {
    let mut mutant = bytes.to_vec();
    while mutant == bytes {
        let at = random.below(bytes.len());
        let span = at..bytes.len().min(at + 1 + random.below(8));
        match random.below(8) {
            0 => mutant.truncate(at),
            1 => drop(mutant.drain(span)),
            2 => drop(mutant.splice(at..at, bytes[span].to_vec())),
            3 => mutant[span].fill([0, 0x7f, 0xff, b'9'][random.below(4)]),
            4 => mutant[at] = b'0' + random.below(10) as u8,
            _ => mutant[at] ^= 1 << random.below(8),
        }
    }
    mutant
}

/// It trained, or it gave one error.
#[track_caller]
fn assert_orderly(Ended { status, stderr }: &Ended, case: usize) -> i32 {
    let errors = stderr.lines().filter(|line| line.starts_with("error: ")).count();
    let is_orderly = matches!((status.code(), errors), (Some(0), 0) | (Some(1 | 2), 1));
    assert!(is_orderly && !stderr.contains("panicked"), "case {case}, {status}:\n{stderr}");
    status.code().unwrap()
}

/// Narrow, so that most of each file is structure.
fn tiny() -> Project {
    training(&network(2, 2), 2).with(&["train.steps=2"])
}

/// Some mutants must train and some be refused, or a trainer that did only one would pass.
fn survives_mutants_of(name: &str) {
    let (project, mut random) = (tiny(), Random(5));
    let sound = fs::read(project.path(name)).unwrap();
    let (mut trained, mut refused) = (0, 0);
    for case in 0..short_or_long(60, 2000) {
        project.write(name, mutated(&sound, &mut random));
        match assert_orderly(&project.start_within(CAP, "run --stop-after 2", &[]).end(), case) {
            0 => {
                assert!(!project.log("run/metrics.jsonl").is_empty(), "case {case} made no step");
                trained += 1;
            }
            2 => refused += 1,
            _ => {}
        }
        _ = fs::remove_dir_all(project.path("run"));
    }
    assert!(trained > 0 && refused > 0, "of {name}, {trained} trained and {refused} were refused");
}

#[test]
fn a_mutated_model_trains_or_is_refused() {
    survives_mutants_of("model.onnx");
}

#[test]
fn mutated_data_trains_or_is_refused() {
    survives_mutants_of("eval.safetensors");
    survives_mutants_of("train.safetensors");
}

#[test]
fn a_mutated_job_trains_or_is_refused() {
    survives_mutants_of("job.toml");
}

#[test]
fn a_mutated_checkpoint_never_changes_the_result() {
    let (project, mut random) = (tiny().with(&["train.steps=3"]), Random(7));
    let expected = project.undisturbed(&[]);
    project.train("stopped --stop-after 2", &["checkpoint.every=1"]);
    for case in 0..short_or_long(40, 1000) {
        copy_folder(&project.path("stopped"), &project.path("run"));
        let name = ["manifest.json", "share-0.safetensors"][case % 2];
        let name = format!("run/checkpoints/step-00000002/{name}");
        project.write(&name, mutated(&fs::read(project.path(&name)).unwrap(), &mut random));
        let ended = project.start_within(CAP, "run", &[]).end();
        if assert_orderly(&ended, case) == 0 {
            project.results("run").assert_identical(&expected, case);
        } else {
            ended.assert(2, &["install a newer troupe"]);
        }
        project.remove("run");
    }
}

#[test]
fn a_job_past_the_limits_of_size_or_nesting_is_refused_in_a_few_lines() {
    let project = small();
    let (job, deep) = (project.read("job.toml"), 60_000);
    let dotted = "a.".repeat(deep) + "a";
    let refused = |settings: &[&str]| {
        let ended = project.start_within(CAP, "run", settings).end().assert(2, &[]);
        assert!(ended.stderr.len() < 1000, "{}…", &ended.stderr[..1000]);
    };
    refused(&[&format!("{dotted}=1")]);
    refused(&[&format!("model.freeze={}", "[".repeat(deep))]);
    for text in [
        format!("a = {}{}", "[".repeat(deep), "]".repeat(deep)),
        format!("a = {}1{}", "{a=".repeat(deep), "}".repeat(deep)),
        format!("{dotted} = 1"),
        format!("[{dotted}]"),
        "#".repeat(17 << 20),
        format!("a = [{}]", "[],".repeat(5 << 20)),
        format!("a = [{}]", "[],".repeat(500_000)),
    ] {
        project.write("job.toml", format!("{text}\n{job}"));
        refused(&[]);
    }
}
