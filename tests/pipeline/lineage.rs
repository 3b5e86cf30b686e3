//! A run does not evaluate on what the runs that it descends from were trained on.

use std::fs;
use std::ops::Range;

use troupe::Options;

use crate::holdout::{table, table_project, text_project, texts};
use crate::project::Project;

const REFUSAL: [&str; 4] = ["`data.eval`", "was trained on", "--accept-changes", "`data.overlap"];
const HALVES: [&str; 2] = ["data.train=first", "data.eval=second"];

/// The folder `data` holds the rows of `first` and of `second`, and `other` holds none of them.
fn with_halves(project: Project, file: &str, rows: fn(Range<usize>) -> String) -> Project {
    for (folder, range) in
        [("data", 0..40), ("first", 0..30), ("second", 30..40), ("other", 40..60)]
    {
        project.write(&format!("{folder}/{file}"), rows(range));
    }
    project.with(&["train.steps=1"])
}

fn tables() -> Project {
    with_halves(table_project(), "a.csv", table)
}

fn documents() -> Project {
    with_halves(text_project(), "a.jsonl", texts)
}

#[track_caller]
fn train(project: &Project, line: &str, settings: &[&str]) -> String {
    project.troupe(&format!("train job.toml --out {line}"), settings).stderr
}

#[track_caller]
fn assert_leaks(project: &Project, option: &str, settings: &[&str], words: &str) {
    let refused = project.attempt(format!("train job.toml --out no {option}").trim(), settings);
    refused.assert_refusal(&[&REFUSAL[..], &[words]].concat());
    assert!(!project.path("no").exists());
}

fn evaluation_loss(project: &Project, run: &str) -> f64 {
    project.log(&format!("{run}/eval.jsonl")).last().unwrap()["loss"].as_f64().unwrap()
}

#[test]
fn a_part_of_the_trained_data_is_not_evaluated_on_unasked() {
    for (project, count) in [(tables(), "10 of the 10 rows"), (documents(), "10 of the 10 doc")] {
        train(&project, "all", &[]);
        fs::remove_dir_all(project.path("data")).unwrap();
        let project = project.with(&HALVES).with(&["train.steps=2"]);
        assert_leaks(&project, "--from all", &[], count);
        assert_leaks(&project, "--weights-from all", &[], count);
        train(&project, "unseen --from all", &["data.eval=other"]);
        train(&project, "kept --from all", &["data.overlap=keep"]);
        let said = train(&project, "accepted --from all --accept-changes", &[]);
        assert!(said.contains("warning: `data.eval`") && said.contains(count), "{said}");
    }
}

#[test]
fn a_run_remembers_all_its_ancestors_and_its_own_earlier_data() {
    let project = tables();
    train(&project, "root", &[]);
    train(&project, "next --weights-from root", &["data.train=other"]);
    train(&project, "root --accept-changes", &["data.train=other", "train.steps=2"]);
    train(&project, "last", &["data.train=other", "model.path=next/model.onnx"]);
    let project = project.with(&HALVES);
    assert_leaks(&project, "--weights-from root", &[], "10 of the 10 rows");
    fs::remove_dir_all(project.path("root")).unwrap();
    assert_leaks(&project, "--weights-from next", &[], "10 of the 10 rows");
    assert_leaks(&project, "", &["model.path=last/model.onnx"], "10 of the 10 rows");
}

#[test]
fn a_run_with_no_record_is_judged_by_its_jobs_data_or_else_by_its_fingerprints() {
    for project in [tables(), documents()] {
        train(&project, "old", &[]);
        fs::remove_file(project.path("old/lineage.json")).unwrap();
        assert_leaks(&project, "--weights-from old", &HALVES, "10 of the 10");
        fs::rename(project.path("data"), project.path("moved")).unwrap();
        let moved = ["data.train=other", "data.eval=moved"];
        assert_leaks(&project, "--weights-from old", &moved, "a file");
    }
}

#[test]
fn a_run_from_anothers_saved_model_holds_out_the_same_share() {
    for (project, model) in [(tables(), "run/model.onnx"), (documents(), "run/model")] {
        let project = project.with(&["data.eval=0.25"]);
        train(&project, "run", &[]);
        // At a rate of 0, the loss is the same only on the same rows.
        let model = format!("model.path={model}");
        let project = project.with(&[&model, "train.seed=5", "optimizer.lr=0.0"]);
        train(&project, "next", &[]);
        assert!(
            (evaluation_loss(&project, "next") - evaluation_loss(&project, "run")).abs() < 1e-5
        );
        assert!(train(&project, "next", &[]).contains("nothing to do"));
        assert_leaks(&project, "", &["train.holdout_seed=5"], "compared");
        assert_leaks(&project, "", &["data.eval=0.5"], "10 of the 20");
    }
}

#[test]
fn a_share_of_one_long_text_may_be_kept_but_not_drawn_again() {
    let project = text_project().with(&["data.eval=0.25", "train.steps=1"]);
    project.write("data/a.txt", texts(0..40));
    train(&project, "run", &[]);
    train(&project, "same --weights-from run", &["train.seed=5"]);
    train(&project, "smaller --weights-from same", &["data.eval=0.1"]);
    assert_leaks(&project, "--weights-from smaller", &[], "1 of the 1 documents");
    assert_leaks(&project, "--weights-from run", &["train.holdout_seed=5"], "1 of the 1 documents");
}

#[test]
fn a_few_equal_rows_of_a_table_are_taken_for_chance() {
    let project = tables();
    train(&project, "run", &[]);
    project.write("few.csv", table(38..58));
    let said = train(&project, "next --weights-from run", &["data.eval=few.csv"]);
    assert!(said.contains("`data.eval` shares 2 of its rows"), "{said}");
    project.write("many.csv", table(35..55));
    assert_leaks(&project, "--weights-from run", &["data.eval=many.csv"], "5 of the 20 rows");
}

#[test]
fn the_record_of_large_data_is_bounded_and_still_shows_a_leak() {
    let project = tables();
    project.write("data/a.csv", table(0..600_000));
    train(&project, "run", &[]);
    assert!(project.path("run/lineage.json").metadata().unwrap().len() < 6_000_000);
    project.write("second/a.csv", table(599_900..600_000));
    assert_leaks(&project, "--weights-from run", &HALVES, "rows compared");
    project.write("second/a.csv", table(600_000..600_100));
    train(&project, "next --weights-from run", &HALVES);
}

#[test]
fn a_file_that_is_named_for_training_and_for_evaluation_is_not_trained_on() {
    let project = tables().with(&["data.train=['first/a.csv', 'second/a.csv']"]);
    let rows = |settings: &[&str]| {
        let problem = project.setup(settings).unwrap().problem;
        [problem.training.rows(), problem.evaluation.as_ref().unwrap().rows()]
    };
    assert_eq!(rows(&["data.eval=second/a.csv"]), [30, 10]);
    assert_eq!(rows(&["data.eval=second/a.csv", "data.overlap=drop"]), [30, 10]);
    assert_eq!(rows(&["data.eval=['second/a.csv', 'other/a.csv']"]), [30, 30]);
    assert_eq!(rows(&["data.eval=second/a.csv", "data.overlap=keep"]), [40, 10]);
    assert_eq!(rows(&["data.eval=['second/a.csv', 'first/a.csv']"]), [40, 40]);

    // A run of troupe 0.1.0 records no `overlap`, and trained on both files.
    let project = project.with(&["data.eval=second/a.csv", "train.steps=10"]);
    train(&project, "whole", &["data.overlap=keep"]);
    train(&project, "old --stop-after 2", &["data.overlap=keep"]);
    project.write("old/job.toml", project.read("old/job.toml").replace("overlap = \"keep\"\n", ""));
    train(&project, "old", &[]);
    assert_eq!(project.weights("old/model.onnx"), project.weights("whole/model.onnx"));
}

#[test]
fn a_trainer_records_its_data_and_that_of_the_run_that_it_resumed() {
    let project = tables().with(&["data.train=other"]);
    let load = |options: Options| options.load(project.path("job.toml")).unwrap();
    let mut trainer = load(Options::new().set("data.train=data"));
    trainer.train(1).unwrap();
    trainer.checkpoint(project.path("root")).unwrap();
    fs::remove_dir_all(project.path("data")).unwrap();
    assert_leaks(&project, "--weights-from root", &HALVES, "10 of the 10 rows");

    train(&project, "next --weights-from root", &[]);
    load(Options::new().resume(project.path("next"))).checkpoint(project.path("copy")).unwrap();
    assert_leaks(&project, "--weights-from copy", &HALVES, "10 of the 10 rows");
}
