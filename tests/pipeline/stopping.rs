//! Early stopping, and the best checkpoint.

use troupe::run::RunFolder;

use crate::net::{classified, floats, integers, tower};
use crate::project::Project;

/// Half of the evaluation rows are noise, so their loss falls and then rises.
fn overfitting() -> Project {
    let project = Project::new(&tower(2).file(), &classified(8));
    let held_out = [("x", floats("x", &[16, 4])), ("labels", integers("labels", &[16], 4))];
    project.write_columns("eval.safetensors", &held_out);
    project.with(&[
        "data.eval=eval.safetensors",
        "data.overlap=keep",
        "train.batch_size=8",
        "train.steps=400",
        "train.eval_every=3",
        "train.patience=3",
        "optimizer.kind=adamw",
        "checkpoint.keep=1",
    ])
}

/// The step of the first evaluation that is best by `figure`, and that of the last of all.
fn best_and_last(project: &Project, run: &str, figure: &str) -> [u64; 2] {
    let sign = if figure == "accuracy" { -1.0 } else { 1.0 };
    let lines = project.log(&format!("{run}/eval.jsonl"));
    let score = |line: &serde_json::Value| sign * line[figure].as_f64().unwrap();
    let best = lines.iter().min_by(|a, b| score(a).total_cmp(&score(b)));
    [best, lines.last()].map(|line| line.unwrap()["step"].as_u64().unwrap())
}

#[test]
fn a_run_stops_when_its_patience_ends_and_its_model_is_the_best() {
    let project = overfitting();
    for figure in ["loss", "accuracy"] {
        let (line, setting) =
            (format!("train job.toml --out {figure}"), format!("checkpoint.best={figure}"));
        let said = project.troupe(&line, &[&setting]).stderr;
        let [best, last] = best_and_last(&project, figure, figure);
        assert!(best > 3 && last == best + 9 && last < 100, "{best} {last}");
        assert!(said.contains(&format!("step {best} has the best {figure}")), "{said}");
        assert_eq!(RunFolder::new(project.path(figure)).steps().unwrap(), [best, last]);

        let want = project.learn(&[&format!("train.steps={best}")]).weights;
        project.troupe(&format!("export {figure} --to best.onnx --overwrite"), &[]);
        for model in [&format!("{figure}/model.onnx"), "best.onnx"] {
            assert_eq!(crate::learn::weights(&project.weights(model)), want);
        }
        let again = project.troupe(&line, &[&setting]).stderr;
        assert!(again.contains(&format!("nothing to do: the run stopped early, at step {last}")));
    }
}

#[test]
fn the_best_checkpoint_and_the_patience_do_not_depend_on_the_log() {
    let project = overfitting().with(&["checkpoint.best=loss"]);
    project.troupe("train job.toml --out whole", &[]);
    let [best, last] = best_and_last(&project, "whole", "loss");
    let forged = format!("{{\"step\":{},\"loss\":0.0}}\n", best + 3);
    for (run, log) in [("emptied", ""), ("forged", &forged)] {
        project.troupe(&format!("train job.toml --out {run} --stop-after {}", best + 3), &[]);
        project.write(&format!("{run}/eval.jsonl"), log);
        project.troupe(&format!("train job.toml --out {run}"), &[]);
        assert_eq!(RunFolder::new(project.path(run)).steps().unwrap(), [best, last]);
        project.write(&format!("{run}/eval.jsonl"), log);
        project.troupe(&format!("export {run} --to {run}.onnx"), &[]);
        for model in [format!("{run}/model.onnx"), format!("{run}.onnx")] {
            assert!(project.weights(&model) == project.weights("whole/model.onnx"));
        }
    }
}

#[test]
fn figures_on_other_evaluation_data_or_of_another_loss_are_not_compared() {
    // The loss on the training rows falls far below any that the changed job reaches.
    let project = overfitting().with(&["checkpoint.best=loss", "data.eval=train.safetensors"]);
    for (run, change) in
        [("data", "data.eval=eval.safetensors"), ("loss", "loss.label_smoothing=0.9")]
    {
        project.troupe(&format!("train job.toml --out {run} --stop-after 31"), &[]);
        project.troupe(
            &format!("train job.toml --out {run} --stop-after 34 --accept-changes"),
            &[change],
        );
        let said = project.troupe(&format!("train job.toml --out {run}"), &[change]).stderr;

        let mut lines = project.log(&format!("{run}/eval.jsonl"));
        lines.retain(|line| line["step"].as_u64() > Some(31));
        let loss = |line: &serde_json::Value| line["loss"].as_f64().unwrap();
        let best = lines.iter().min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap();
        let best = best["step"].as_u64().unwrap();
        assert!(said.contains(&format!("step {best} has the best loss")), "{said}");
        assert_eq!(lines.last().unwrap()["step"], best + 9);
    }
}

#[test]
fn a_run_that_stopped_early_has_no_time_left() {
    let project = overfitting();
    let said = project.troupe("train job.toml --out run", &[]).stderr;
    let last = said.lines().rfind(|line| line.contains("  loss ") && line.starts_with("step "));
    assert!(said.contains("stopping early") && last.unwrap().ends_with("/s"), "{said}");
    assert_eq!(RunFolder::new(project.path("run")).read_status().unwrap().seconds_left, 0.0);
    project.troupe("report run", &[]);
    assert!(!project.read("run/report.html").contains("more to go"));
}

#[test]
fn patience_alone_keeps_the_last_weights_and_more_of_it_carries_the_run_on() {
    let project = overfitting().with(&["pipeline.schedule=async", "pipeline.stages=2"]);
    for (patience, steps) in [("train.patience=1", 3), ("train.patience=2", 6)] {
        project.troupe("train job.toml --out run --accept-changes", &[patience]);
        let [best, last] = best_and_last(&project, "run", "loss");
        assert_eq!((last, project.log("run/metrics.jsonl").len() as u64), (best + steps, last));
        let saved = project.checkpoint("run");
        assert!(project.weights("run/model.onnx")["h.0.w"] == saved["weights/h.0.w"]);
    }
}

#[test]
fn a_figure_that_no_evaluation_gives_is_refused() {
    let project = Project::new(&tower(1).file(), &classified(4));
    project.assert_refused(&["train.patience=2"], &["`train.patience`", "`train.eval_every`"]);
    project.assert_refused(&["checkpoint.best=loss"], &["`checkpoint.best`", "`data.eval`"]);
    let settings = ["checkpoint.best=perplexity", "data.eval=train.safetensors"];
    let words = ["perplexity, which `cross_entropy` does not give", "or \"accuracy\""];
    project.assert_refused(&settings, &words);
}
