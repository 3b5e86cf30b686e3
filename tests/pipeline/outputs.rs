//! The ONNX files and pages that commands write: their types, and what they may replace.

use std::fs;

use troupe::tensor::Encoding;

use crate::learn::assert_close;
use crate::net::{classified, tower};
use crate::project::Project;

const TRAIN: &str = "train job.toml --out run";

fn finished() -> Project {
    let project = Project::new(&tower(2).file(), &classified(8));
    project.troupe(TRAIN, &[]);
    project
}

#[test]
fn updates_that_a_file_of_16_bit_weights_would_lose_are_saved() {
    for (dtype, encoding) in [("f16", Encoding::F16), ("bf16", Encoding::Bf16)] {
        let project = finished();
        project.troupe("export run --to narrow.onnx", &[&format!("output.dtype={dtype}")]);
        let narrow = project.weights("narrow.onnx");
        for (name, values) in project.weights("run/model.onnx") {
            assert_eq!(narrow[&name], values.converted(encoding));
        }

        project
            .troupe("train job.toml --out tuned", &["model.path=narrow.onnx", "optimizer.lr=1e-4"]);
        let checkpoint = project.checkpoint("tuned");
        for (name, values) in project.weights("tuned/model.onnx") {
            assert_eq!(values, checkpoint[&format!("weights/{name}")]);
        }
        let reported = project.troupe("eval tuned --data train.safetensors", &[]).json();
        let saved = project.learn(&["model.path=tuned/model.onnx", "train.batch_size=8"]);
        assert_close(saved.steps[0].loss, reported["loss"].as_f64().unwrap());
    }
}

#[test]
fn an_export_replaces_only_what_its_run_wrote_unless_told_to() {
    let project = finished();
    project.write("theirs.onnx", "another model");
    project
        .attempt("export run --to theirs.onnx", &[])
        .assert_refusal(&["theirs.onnx", "--overwrite"]);
    assert_eq!(project.read("theirs.onnx"), "another model");

    project.write("theirs.onnx.data", "not needed");
    project.troupe("export run --to theirs.onnx --overwrite", &[]);
    project.troupe("export run --to theirs.onnx", &[]);
    assert_eq!(project.weights("theirs.onnx"), project.weights("run/model.onnx"));
    assert_eq!(project.read("theirs.onnx.data"), "not needed");
}

#[test]
fn a_path_that_names_another_format_is_refused() {
    let project = finished();
    for command in
        ["export run --to out.safetensors", "export run --to out.pt", "report run --to out.pdf"]
    {
        project.attempt(command, &[]).assert_refusal(&["another format"]);
    }
}

#[test]
fn a_report_replaces_only_a_report() {
    let project = finished();
    project.write("index.html", "mine");
    project
        .attempt("report run --to index.html", &[])
        .assert_refusal(&["index.html", "--overwrite"]);
    assert_eq!(project.read("index.html"), "mine");
    project.troupe("report run --to index.html --overwrite", &[]);
    project.troupe("report run --to index.html", &[]);
}

#[test]
fn extending_a_run_keeps_a_model_that_the_user_put_in_place_of_its_own() {
    let project = finished();
    project.write("run/model.onnx", "optimised");
    project.troupe(TRAIN, &["train.steps=5"]);
    assert_eq!(project.read("run/model.onnx.edited-1"), "optimised");
}

#[test]
fn a_run_goes_on_after_the_run_that_it_started_from_is_extended() {
    let project = finished();
    let start = "model.path=run/model.onnx";
    project.troupe("train job.toml --out whole", &[start]);
    project.troupe("train job.toml --out second --stop-after 1", &[start]);
    project.troupe(TRAIN, &["train.steps=5"]);
    project.troupe("train job.toml --out second", &[start]);
    let [second, whole] =
        ["second", "whole"].map(|run| fs::read(project.path(run).join("model.onnx")));
    assert_eq!(second.unwrap(), whole.unwrap());
}
