//! Evaluation data is never trained on unasked, and files are mixed by their weights.

use std::collections::BTreeSet;
use std::ops::Range;

use troupe::data::Dataset;

use crate::net::{Net, classified, tower};
use crate::project::Project;

/// A table whose first feature numbers its rows.
pub fn table(rows: Range<usize>) -> String {
    let lines = String::from_iter(rows.map(|row| format!("{row},1,{}\n", row % 2)));
    format!("a,b,label\n{lines}")
}

pub fn table_project() -> Project {
    let net = Net::of_x().layer("fc", "x = Tanh x; x = MatMul x w:2x2");
    Project::new(&net.file(), &[]).with(&["data.train=data"])
}

pub fn text_project() -> Project {
    let model = std::path::absolute("tests/fixtures/chat-model").unwrap();
    let model = format!("model.path={}", model.display());
    table_project().with(&[&model, "data.cache=cache", "data.sequence_length=32"])
}

/// Documents of which every third takes two rows.
pub fn texts(documents: Range<usize>) -> String {
    let text = |number: usize| format!("{number} {}", "ab".repeat([2, 4, 20][number % 3]));
    documents.map(|number| format!("{{\"text\": \"{}\"}}\n", text(number))).collect()
}

fn numbers(data: &Dataset, rows: &[usize]) -> Vec<i64> {
    let values = data.gather("x", rows, None).unwrap().to_scalars();
    values.outer_iter().map(|row| row[0].as_i64()).collect()
}

fn all_numbers(data: &Dataset) -> Vec<i64> {
    numbers(data, &Vec::from_iter(0..data.rows()))
}

/// The lines of the files that the tokens of a text's rows come from.
fn lines(data: &Dataset) -> BTreeSet<u64> {
    (0..data.rows()).flat_map(|row| (0..32).map(move |at| data.place(row, at).number)).collect()
}

#[test]
#[cfg(unix)]
fn an_evaluation_file_leaves_the_training_folder_under_any_name() {
    let project = table_project();
    project.write("data/a.csv", table(0..4));
    project.write("data/b.csv", table(4..20));
    project.write("copy.csv", table(4..20));
    std::os::unix::fs::symlink("data/b.csv", project.path("link.csv")).unwrap();
    for eval in ["data/b.csv", "data/../data/b*", "copy.csv", "link.csv"] {
        for train in ["data.train=data", "data.train=data/*.csv"] {
            let said = project.troupe("prepare job.toml", &[train, &format!("data.eval={eval}")]);
            assert!(said.stdout.contains("data.train: 4 rows"), "{eval}: {}", said.stdout);
            assert!(said.stdout.contains("data.eval: 16 rows"), "{eval}: {}", said.stdout);
        }
    }
    let rows = |settings: &[&str]| project.setup(settings).unwrap().problem.training.rows();
    assert_eq!(rows(&["data.train=data/b.csv", "data.eval=link.csv"]), 16);
    assert_eq!(rows(&["data.eval=copy.csv", "data.overlap=keep"]), 20);
    let copied = ["data.train=data/b.csv", "data.eval=copy.csv"];
    project.assert_refused(&copied, &["16 of the 16 rows", "`data.overlap`"]);
}

#[test]
fn rows_and_documents_that_an_evaluation_file_has_are_not_trained_on() {
    let project = table_project().with(&["data.eval=other.csv"]);
    project.write("data/a.csv", table(0..6));
    project.write("other.csv", table(4..8).replace(',', ";"));
    assert!(project.troupe("prepare job.toml", &[]).stdout.contains("2 rows of `data.eval` left"));
    assert_eq!(
        all_numbers(&project.setup(&["data.shuffle=true"]).unwrap().problem.training),
        [0, 1, 2, 3]
    );

    let project = text_project();
    project.write("data/a.jsonl", texts(0..6));
    project.write("other.jsonl", texts(4..8));
    let problem = project.setup(&["data.eval=other.jsonl"]).unwrap().problem;
    assert_eq!(lines(&problem.training), BTreeSet::from_iter(1..=4));
}

#[test]
fn splits_side_by_side_are_refused_unless_the_job_tells_them_apart() {
    for [train, test] in [
        ["train.csv", "test.csv"],
        ["train-00000-of-00001.csv", "validation-00000-of-00001.csv"],
        ["train/0.csv", "dev/0.csv"],
        ["birds.csv", "birds_eval.csv"],
    ] {
        let project = table_project().with(&["data.train=data/**/*.csv"]);
        project.write(&format!("data/{train}"), table(0..4));
        project.write(&format!("data/{test}"), table(4..6));
        project.assert_refused(&[], &[test, "`data.eval`"]);
        assert_eq!(project.column(&[&format!("data.eval=data/{test}")], "label").len(), 4);
        let both = format!("data.train=['data/**/*.csv', 'data/{test}']");
        assert_eq!(project.column(&[&both], "label").len(), 6);
    }
    let project = table_project();
    project.write("data/blood_test_results.csv", table(0..4));
    project.write("data/weights.csv", table(4..6));
    assert_eq!(project.column(&[], "label").len(), 6);
}

#[test]
fn a_share_keeps_repeated_rows_on_one_side() {
    let project = table_project().with(&["data.eval=0.25"]);
    project.write("data/a.csv", table(0..20));
    project.write("data/b.csv", table(0..20));
    let problem = project.setup(&["train.seed=1"]).unwrap().problem;
    let trained = all_numbers(&problem.training);
    let held = all_numbers(problem.evaluation.as_ref().unwrap());
    assert_eq!([trained.len(), held.len()], [30, 10]);
    assert!(held.iter().all(|row| !trained.contains(row)));

    let project = Project::new(&tower(1).file(), &classified(2));
    project.write_columns("again.safetensors", &classified(2));
    let said = project.troupe("prepare job.toml", &["data.train=*.safetensors", "data.eval=0.25"]);
    assert!(said.stdout.contains("2 rows of `data.train`, held out"), "{}", said.stdout);
}

#[test]
fn a_share_of_text_holds_out_whole_documents_with_their_copies() {
    let project = text_project().with(&["data.eval=0.2"]);
    project.write("data/a.jsonl", texts(0..30));
    project.write("data/b.jsonl", texts(0..30));
    assert!(project.troupe("prepare job.toml", &[]).stdout.contains("12 documents held out"));
    let problem = project.setup(&["train.seed=1"]).unwrap().problem;
    let [trained, held] = [&problem.training, problem.evaluation.as_ref().unwrap()].map(lines);
    assert_eq!([trained.len(), held.len()], [24, 6]);
    assert!(trained.is_disjoint(&held));
}

#[test]
fn a_run_that_records_no_overlap_resumes_with_the_rows_that_it_had() {
    let project = table_project().with(&["data.eval=0.25", "train.steps=6", "data.shuffle=true"]);
    project.write("data/a.csv", table(0..10));
    project.write("data/b.csv", table(0..10));
    project.troupe("train job.toml --out whole", &["data.overlap=keep"]);
    project.troupe("train job.toml --out old --stop-after 2", &["data.overlap=keep"]);
    let record = project.read("old/job.toml");
    assert!(record.contains("overlap = \"keep\"\n"));
    project.write("old/job.toml", record.replace("overlap = \"keep\"\n", ""));
    project.write("data/c.csv.zst", "passed over");
    project.write("data/d.xlsx", "passed over");
    project.troupe("train job.toml --out old --stop-after 4", &[]);
    project.troupe("train job.toml --out old", &[]);
    assert_eq!(project.weights("old/model.onnx"), project.weights("whole/model.onnx"));
    assert_eq!(project.troupe("eval old", &[]).json(), project.log("whole/eval.jsonl")[0]);
}

const MIXED: &str = "data.train=[{ path = 'z.csv', weight = 3 }, 'data']";

#[test]
fn a_weight_is_a_share_of_the_rows_drawn() {
    let project = table_project().with(&[MIXED, "data.shuffle=true"]);
    project.write("z.csv", table(0..4));
    project.write("data/a.csv", table(100..136));
    for settings in [&["train.seed=1"], &["data.eval=0.25"]] {
        let training = project.setup(settings).unwrap().problem.training.clone();
        let drawn = numbers(&training, &training.order(1, true).rows(0..40));
        assert!(drawn.chunks(4).all(|x| x.iter().filter(|&&row| row < 100).count() == 3));
    }
    project.assert_refused(&[&MIXED.replace('3', "0")], &["data.train", "above 0"]);

    project.troupe("train job.toml --out whole", &[]);
    project.troupe("train job.toml --out parts --stop-after 1", &[]);
    let changed = project.attempt("train job.toml --out parts", &[&MIXED.replace('3', "2")]);
    changed.assert_refusal(&["`data.train`"]);
    project.troupe("train job.toml --out parts", &[]);
    assert_eq!(project.weights("parts/model.onnx"), project.weights("whole/model.onnx"));
}

#[test]
fn files_of_text_with_different_weights_share_no_row() {
    let project = text_project().with(&[&MIXED.replace("csv", "jsonl"), "data.eval=0.2"]);
    project.write("z.jsonl", texts(0..5));
    project.write("data/a.jsonl", texts(5..40));
    let training = project.setup(&["train.seed=1"]).unwrap().problem.training.clone();
    let rows = training.order(1, true).rows(0..40);
    for offset in [0, 31] {
        let is_z = |row: &&usize| training.place(**row, offset).file.ends_with("z.jsonl");
        assert_eq!(rows.iter().filter(is_z).count(), 30);
    }
}
