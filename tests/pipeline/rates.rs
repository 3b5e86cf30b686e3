//! Learning-rate schedules and parameter groups.

use crate::learn::assert_close;
use crate::net::{Layout, classified, tokens, tower, transformer};
use crate::project::Project;

const COSINE: [&str; 5] = [
    "optimizer.kind=adamw",
    "optimizer.lr_schedule=cosine",
    "optimizer.warmup_steps=2",
    "optimizer.group=[{ match = ['*.b'], weight_decay = 0.0 }, { match = ['h.1.*'], lr = 0.01 }]",
    "train.steps=8",
];

/// The groups part q from its siblings k and v, which would otherwise be one weight.
#[test]
fn each_group_moves_at_its_own_rate_and_decay() {
    let project = Project::new(&transformer(11, Layout::BatchFirst).file(), &tokens(4, 11));
    let project = project.with(&["loss.kind=causal_lm", "train.steps=1", "pipeline.stages=3"]);
    let groups = "optimizer.group=[{ match = ['*.wq', '*.table'], lr = 0.3 }, \
                  { match = ['h.1.*'], weight_decay = 0.5 }]";
    let (plain, grouped) = (project.learn(&[]), project.learn(&[groups]));
    for (name, got) in grouped.updates() {
        for ((got, plain), after) in
            got.iter().zip(&plain.updates()[&name]).zip(&plain.weights[&name])
        {
            match &*name {
                x if x.ends_with(".wq") || x.ends_with(".table") => assert_close(*got, 3.0 * plain),
                x if x.starts_with("h.1.") => assert_close(*got, plain - 0.05 * (after - plain)),
                _ => assert_close(*got, *plain),
            }
        }
    }
}

#[test]
fn the_schedule_scales_the_update_and_is_logged() {
    let project = Project::new(&tower(2).file(), &classified(4));
    let warming = project.learn(&["optimizer.warmup_steps=2", "train.steps=2"]);
    assert_eq!(Vec::from_iter(warming.steps.iter().map(|step| step.lr)), [0.0, 0.05]);
    let steady = project.learn(&["optimizer.lr=0.05", "train.steps=1"]);
    crate::learn::assert_same_weights(&warming.weights, &steady.weights);
}

#[test]
fn a_run_that_is_stopped_in_each_phase_takes_the_same_rates() {
    let project = Project::new(&tower(3).file(), &classified(9)).with(&COSINE);
    project.troupe("train job.toml --out straight", &[]);
    for stop in ["--stop-after 1", "--stop-after 2", "--stop-after 5", ""] {
        project.troupe(format!("train job.toml --out paused {stop}").trim(), &[]);
    }
    let rates = |run: &str| {
        Vec::from_iter(project.log(&format!("{run}/metrics.jsonl")).iter().map(|x| x["lr"].clone()))
    };
    assert_eq!(rates("paused"), rates("straight"));
    assert!(project.checkpoint("paused") == project.checkpoint("straight"));
}

#[test]
fn a_run_may_grow_only_while_that_changes_no_past_rate() {
    let project = Project::new(&tower(3).file(), &classified(9)).with(&COSINE);
    project.troupe("train job.toml --out run --stop-after 2", &[]);
    project.troupe("train job.toml --out run --stop-after 5", &["train.steps=9"]);
    let longer = project.attempt("train job.toml --out run", &["train.steps=10"]);
    longer.assert_refusal(&["`train.steps` was 9, and is now 10", "learning rates"]);
}

#[test]
fn a_schedule_that_does_not_fit_in_the_run_is_refused() {
    let project = Project::new(&tower(2).file(), &classified(4));
    let long = ["optimizer.warmup_steps=4"];
    project.assert_refused(&long, &["`optimizer.warmup_steps` is 4", "step 3"]);
    project.attempt("plan job.toml", &long).assert_refusal(&["`optimizer.warmup_steps`"]);
    project.assert_refused(&["optimizer.warmup_steps=1", "train.steps=1"], &["a rate of 0"]);
    let decay =
        ["optimizer.lr_schedule=wsd", "optimizer.warmup_steps=1", "optimizer.decay_steps=3"];
    project.assert_refused(&decay, &["`optimizer.decay_steps`"]);
}

#[test]
fn every_glob_of_a_group_must_match() {
    let project = Project::new(&tower(2).file(), &classified(4));
    let group = "optimizer.group=[{ match = ['*.b', '*.bias'], lr = 0.0 }]";
    project.assert_refused(&[group], &["`optimizer.group.match`: `*.bias` matches no weight"]);
}
