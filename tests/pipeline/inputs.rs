//! Models and data as they come: exporters' habits, external data, text.

use serde_json::{Value, json};

use crate::file::{File, Message, header, message, stored};
use crate::learn::{assert_close, numbers};
use crate::net::{LENGTH, Layout, Net, classified, floats, integers, tower, transformer};
use crate::project::Project;

/// A float input with these sizes, where a word is a symbolic one.
pub fn shaped(name: &str, sizes: &[&str]) -> Message {
    let axis = |size: &&str| size.parse().map_or(message().field(2, size), |n| message().int(1, n));
    let shape = sizes.iter().map(axis).fold(message(), |shape, axis| shape.field(1, axis));
    message().field(1, name).field(2, message().field(1, message().int(1, 1).field(2, shape)))
}

/// One linear layer, whose weight is in another file.
pub fn with_weight_at(location: &str) -> File {
    let weight = header("w", 1, &[4, 4]).entry(13, "location", location).int(14, 1);
    File::new(21).input("x", "0.").with(5, weight).node("y = MatMul x w")
}

/// A language model, and a tokenizer whose words are the numbers below 20.
pub fn text_project(text: &str) -> Project {
    let vocab: Value = (0..20).map(|id| (id.to_string(), json!(id))).collect();
    let tokenizer = json!({
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "0"},
    });
    let project = Project::new(&transformer(11, Layout::BatchFirst).file(), &[]);
    project.write("tokenizer.json", tokenizer.to_string());
    project.write("text.txt", text);
    project.with(&["data.train=text.txt", "data.tokenizer=tokenizer.json", "data.cache=cache"])
}

#[test]
fn text_trains_as_its_windows_of_tokens_do() {
    let project = text_project("\u{feff}1 2 3 4 5 6\r\n7 8 9 10 9 8 7\n6 5 4 3");
    let ids = stored("[[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [9, 8, 7, 6, 5]]");
    let columns = Project::new(&transformer(11, Layout::BatchFirst).file(), &[("input_ids", ids)]);
    let length = format!("data.sequence_length={LENGTH}");
    project
        .learn(&[&length, "pipeline.stages=2"])
        .assert_same_as(&columns.learn(&["loss.kind=causal_lm"]));
    let plan = project.troupe("plan job.toml", &[&length]).stdout;
    assert!(plan.contains("last 2 tokens"), "{plan}");
}

#[test]
fn a_window_is_by_default_the_longest_that_the_model_takes() {
    let nodes = "x = Gather table:11x4 input_ids; n = Shape input_ids start=1
        p = Slice places:7x4 [0] n [0]; x = Add x p; x = MatMul x w:4x11";
    let project = text_project(&"1 2 3 ".repeat(400));
    project.write("model.onnx", Net::new(&[("input_ids", "0")]).layer("h", nodes).file().bytes());
    assert_eq!(project.setup(&["train.steps=1"]).unwrap().problem.tokens_per_row, Some(7));
    assert_eq!(project.setup(&["train={ tokens = 280, batch_size = 4 }"]).unwrap().steps, 10);
}

#[test]
fn epochs_round_up_to_whole_steps() {
    let project = Project::new(&tower(1).file(), &classified(100));
    for (epochs, steps) in [(1.0, 10), (1.1, 11), (0.25, 3), (0.001, 1)] {
        let train = format!("train={{ epochs = {epochs}, batch_size = 10 }}");
        assert_eq!(project.setup(&[train]).unwrap().steps, steps, "{epochs} epochs");
    }
}

#[test]
fn evaluation_counts_each_row_once() {
    for rows in [1, 13] {
        let project = Project::new(&tower(3).file(), &classified(rows)).with(&["optimizer.lr=0"]);
        let all_at_once = project.learn(&[&format!("train.batch_size={rows}")]).steps[0].loss;
        let project = project.with(&["data.eval=train.safetensors", "train.batch_size=8"]);
        for micro_batch in ["train.micro_batch_size=8", "train.micro_batch_size=3"] {
            let learned = project.learn(&[micro_batch, "pipeline.stages=3"]);
            assert_close(learned.evaluation.unwrap().loss, all_at_once);
        }
    }
}

#[test]
fn parameters_that_the_exporter_merged_train_apart() {
    let norms = |file: File| {
        let file = file.named("/a/Norm", "a = LayerNormalization x a.weight");
        let file = file
            .named("/a/Tanh", "t = Tanh a")
            .named("/b/Norm", "y = LayerNormalization t b.weight");
        Project::new(&file, &classified(8))
    };
    let first = File::new(21).input("x", "0.").initializer("a.weight", "[1., 1., 1., 1.]");
    let merged = norms(first.clone().named("Identity_0", "b.weight = Identity a.weight"));
    let apart = norms(first.initializer("b.weight", "[1., 1., 1., 1.]")).learn(&[]);
    merged.troupe("train job.toml --out run", &["pipeline.stages=2"]);
    let written = crate::learn::weights(&merged.weights("run/model.onnx"));
    crate::learn::assert_same_weights(&written, &apart.weights);
    assert_ne!(written["a.weight"], written["b.weight"]);
}

#[test]
fn a_batch_axis_fixed_at_one_still_takes_whole_batches() {
    let model = |rows| {
        let net = Net::new(&[]).layer("h", "x = MatMul x w:4x4").file();
        Project::new(&net.with(11, shaped("x", &[rows, "4"])), &classified(16))
            .with(&["train.batch_size=8"])
    };
    for rows in ["1", "3", "16"] {
        model(rows).learn(&[]).assert_same_as(&model("batch").learn(&[]));
    }
    model("1").assert_refused(&["train.micro_batch_size=2"], &["`x`", "fixed batch size of 1"]);
}

#[test]
fn a_one_left_in_a_reshape_never_mixes_or_drops_rows() {
    let plain = Project::new(&tower(1).layer("end", "x = MatMul x w:4x4").file(), &classified(8));
    for nodes in
        ["x = Reshape x [1,4]; x = MatMul x w:4x4", "x = MatMul x w:4x4; x = Reshape x [1,-1]"]
    {
        let project = Project::new(&tower(1).layer("end", nodes).file(), &classified(8));
        project.learn(&[]).assert_same_as(&plain.learn(&[]));
        project.assert_refused(&["train.micro_batch_size=2"], &["/end/Reshape_"]);
    }
}

#[test]
fn a_bare_squeeze_never_gets_one_row_unasked() {
    let learn = |nodes: &str, settings: &[&str]| {
        let net = tower(2).layer("end", &format!("{nodes}; x = Softmax x axis=1"));
        Project::new(&net.file(), &classified(8)).learn(settings)
    };
    for settings in [["pipeline.stages=2"], ["train.batch_size=1"]] {
        learn("x = Squeeze x", &settings).assert_same_as(&learn("", &settings));
    }
}

#[test]
fn labels_are_not_tokens() {
    let net = Net::new(&[("x", "0."), ("labels", "0")])
        .layer("h", "x = MatMul x w:4x4; x = SoftmaxCrossEntropyLoss x labels [1.,2.,3.]");
    let columns = [("x", floats("x", &[4, 3, 4])), ("labels", integers("labels", &[4, 4], 3))];
    let setup = Project::new(&net.file(), &columns).setup(&["train.steps=1"]).unwrap();
    assert_eq!(setup.problem.tokens_per_row, None);
}

#[test]
#[cfg(unix)]
fn a_model_and_its_data_may_be_links_as_in_the_hubs_cache() {
    let project = Project::new(&tower(1).file(), &classified(8));
    project.write("blobs/1f", with_weight_at("model.onnx_data").bytes());
    project.write("blobs/2e", floats("w", &[4, 4]).bytes());
    std::fs::create_dir(project.path("snapshot")).unwrap();
    for (blob, name) in
        [("../blobs/1f", "snapshot/model.onnx"), ("../blobs/2e", "snapshot/model.onnx_data")]
    {
        std::os::unix::fs::symlink(blob, project.path(name)).unwrap();
    }
    let project = project.with(&["model.path=snapshot/model.onnx"]);
    project.troupe("train job.toml --out run", &[]);
    assert_eq!(numbers(&project.weights("run/model.onnx")["w"]), project.learn(&[]).weights["w"]);
    assert_eq!(project.weights("snapshot/model.onnx")["w"].bytes(), floats("w", &[4, 4]).bytes());
}
