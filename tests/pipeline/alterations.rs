//! `model.classes` and `model.tie`, which change a model before it trains.

use crate::exports::losses;
use crate::file::File;
use crate::learn::{assert_close, assert_same_weights, numbers, weights};
use crate::net::{Net, classified, floats, integers, tokens, tower};
use crate::project::Project;

fn with_seven_classes(net: &Net) -> Project {
    let columns = [("x", floats("x", &[8, 4])), ("labels", integers("labels", &[8], 7))];
    let project = Project::new(&net.file(), &columns);
    project.with(&["model.classes=7", "data.eval=train.safetensors", "loss.kind=cross_entropy"])
}

#[test]
fn a_fresh_output_layer_trains_and_is_written_at_its_new_size() {
    let heads: [(_, &[usize]); 6] = [
        ("x = Gemm x w:3x4 b:3 transB=1", &[7, 4]),
        ("x = MatMul x w:4x4; x = Add b:4 x; x = Softmax x", &[4, 7]),
        ("t = Transpose w:3x4; x = MatMul x t; x = Add x b:3; x = Reshape x [-1,3]", &[7, 4]),
        ("x = Gemm x w:4x3 b:3; s = Concat [-1] [3] axis=0; x = Reshape x s", &[4, 7]),
        ("x = Gemm x w:4x3 b:3; s = Constant value_ints=[-1,3]; x = Reshape x s", &[4, 7]),
        ("x = Reshape x [-1,4,1,1]; x = Conv x w:3x4x1x1 b:3; x = Flatten x", &[7, 4, 1, 1]),
    ];
    for (head, shape) in heads {
        let project = with_seven_classes(&tower(2).layer("head", head));
        project.troupe("train job.toml --out run", &["pipeline.stages=2"]);
        let written = project.weights("run/model.onnx");
        assert_eq!((written["head.w"].shape(), written["head.b"].shape()), (shape, &[7][..]));
        assert_same_weights(&weights(&written), &project.learn(&[]).weights);

        // The written model needs no `classes`, and gives the loss that the run ended with.
        let loss = project.log("run/eval.jsonl")[0]["loss"].as_f64().unwrap();
        let again = project.learn(&["model={ path = 'run/model.onnx' }", "optimizer.lr=0"]);
        assert_close(again.evaluation.unwrap().loss, loss);
        assert_eq!(project.troupe("eval run", &[]).json()["loss"], loss);
    }
}

#[test]
fn only_the_output_layer_is_drawn_and_by_the_seed() {
    let project = with_seven_classes(&tower(3)).with(&["optimizer.lr=0"]);
    let [first, second] = ["train.seed=1", "train.seed=2"].map(|x| project.learn(&[x]).weights);
    assert_eq!(first["h.1.w"], numbers(&project.weights("model.onnx")["h.1.w"]));
    assert_ne!(first["h.2.w"], second["h.2.w"]);
    let reach = first["h.2.w"].iter().fold(0.0, |reach, x| x.abs().max(reach));
    assert!((0.4..=0.5).contains(&reach), "it should be uniform in ±1/√4, not ±{reach}");
}

#[test]
fn a_fresh_output_layer_trains_beside_adapters() {
    let trained = &with_seven_classes(&tower(2)).plan(&["lora.rank=2"])["trained"];
    let want = ["h.0.lora_A.weight", "h.0.lora_B.weight", "h.1.b", "h.1.w"];
    assert_eq!(*trained, serde_json::json!(want));
}

#[test]
fn a_model_with_no_output_layer_of_its_own_is_told_so() {
    let encoder = tower(1).layer("norm", "x = LayerNormalization x gain:4");
    with_seven_classes(&encoder).assert_refused(&[], &["`model.classes`", "LayerNormalization"]);
    let tied = tower(1).layer("head", "x = MatMul x w");
    with_seven_classes(&tied).assert_refused(&[], &["shares `h.0.w` with another layer"]);
    with_seven_classes(&tower(1)).assert_refused(&["model.classes=1000000000000"], &["limit"]);
}

#[test]
fn tied_weights_train_as_one_across_a_cut_and_are_all_written() {
    let model = |last: &str| {
        let net = Net::of_x().layer("a", "x = MatMul x w:4x6; x = Tanh x");
        Project::new(&net.layer("b", last).file(), &classified(8)).with(&["optimizer.kind=adamw"])
    };
    let one = model("x = Gemm x w transB=1").learn(&[]);
    for copy in ["x = MatMul x w:6x4", "x = Gemm x w:4x6 transB=1"] {
        let project = model(copy).with(&["model.tie=[['a.w', 'b.w']]", "pipeline.stages=2"]);
        project.learn(&[]).assert_same_as(&one);
        project.troupe("train job.toml --out run", &[]);
        let written = project.weights("run/model.onnx");
        let [a, b] = ["a.w", "b.w"].map(|name| written[name].decode().to_scalars());
        assert_eq!(if a.shape() == b.shape() { b } else { b.reversed_axes() }, a);
        assert!(project.checkpoint("run").keys().all(|name| name.ends_with("/a.w")));
        let untied =
            project.attempt("train job.toml --out run --accept-changes", &["model.tie=[]"]);
        untied.assert_refusal(&["is not the model", "`model.tie`"]);
    }
}

#[test]
fn the_values_say_whether_a_square_copy_is_transposed() {
    let model = |last: &str| {
        let net = Net::of_x().weight("w", "[[1., 2.], [-1., 0.5]]");
        let net = net.weight("copy", "[[1., -1.], [2., 0.5]]").layer("a", "x = MatMul x w");
        let columns = [("x", floats("x", &[4, 2])), ("labels", integers("labels", &[4], 2))];
        Project::new(&net.layer("b", last).file(), &columns)
    };
    let (apart, tie) = (model("x = MatMul x copy"), "model.tie=[['w', 'copy']]");
    apart.learn(&[tie]).assert_same_as(&model("x = Gemm x w transB=1").learn(&[]));
    let [before, after] = [&[][..], &[tie]].map(|settings| apart.plan(settings)["untied"].clone());
    assert_eq!((before.as_array().unwrap().len(), after), (1, serde_json::json!([])));
}

#[test]
fn a_tie_that_cannot_hold_is_refused() {
    let project = Project::new(&tower(2).file(), &classified(4));
    for (tie, words) in [
        ("[['h.0.w', 'h.1.weight']]", "no weight named `h.1.weight`"),
        ("[['h.0.w', 'h.1.b']]", "`h.0.w` is [4, 4], but `h.1.b` is [4]"),
        ("[['h.0.w', 'h.1.w'], ['h.1.w', 'h.0.b']]", "`h.1.w` twice"),
        ("[['h.0.w']]", "fewer than two"),
    ] {
        project.assert_refused(&[&format!("model.tie={tie}")], &[words]);
    }
}

/// An embedding, and a head that multiplies by `head`: `turned1`, which is the embedding transposed,
/// or a copy of that as the legacy exporter stores it.
fn embedding_and(head: &str) -> Project {
    let net = Net::new(&[("input_ids", "0")]).weight("table", "[[1., 2.], [-1., 0.5], [0., 1.]]");
    let net = net.weight("onnx::MatMul_9", "[[1., -1., 0.], [2., 0.5, 1.]]");
    let net = net.layer("embed", "x = Gather table input_ids; turned = Transpose table");
    let file = net.file().node(&format!("logits = MatMul y {head}")).output("logits");
    Project::new(&file, &tokens(8, 3)).with(&["loss.kind=causal_lm"])
}

#[test]
fn an_exporters_transposed_copy_is_tied_again_and_written_to_both_places() {
    let project = embedding_and("onnx::MatMul_9");
    let tied = losses(&embedding_and("turned1"), "run", &["model.tie=[]"]);
    losses(&project, "run", &[]).into_iter().zip(&tied).for_each(|(a, b)| assert_close(a, *b));
    let written = project.weights("run/model.onnx");
    assert_eq!(written["table"].floats().t(), written["onnx::MatMul_9"].floats());
    assert_ne!(written["table"], project.weights("model.onnx")["table"]);

    losses(&project, "apart", &["model.tie=[]"]);
    let written = project.weights("apart/model.onnx");
    assert_ne!(written["table"].floats().t(), written["onnx::MatMul_9"].floats());
}

/// A run of release 0.1.0 stored `tie = []` for a job without that key.
#[test]
fn a_run_that_began_untied_resumes_untied() {
    let project = embedding_and("onnx::MatMul_9");
    let whole = losses(&project, "whole", &["model.tie=[]"]);
    losses(&project, "parts", &["model.tie=[]", "train.steps=1"]);
    assert_eq!(losses(&project, "parts", &[]), whole);
    assert_eq!(project.checkpoint("parts"), project.checkpoint("whole"));
}

#[test]
fn the_job_says_whether_weights_that_a_legacy_export_merged_were_tied() {
    let file = File::with_merged_matrices("[[1., 2.], [3., 0.]]");
    let file = file.named("/a/MatMul", "t = MatMul x onnx::MatMul_1");
    let file = file.named("/b/MatMul", "y = MatMul t onnx::MatMul_2");
    let columns = [("x", floats("x", &[4, 2])), ("labels", integers("labels", &[4], 2))];
    let project = Project::new(&file, &columns);
    let tie = r#"[["onnx::MatMul_1", "onnx::MatMul_2"]]"#;
    project.assert_refused(&[], &[tie, "`model.tie = []`"]);
    for (tie, count) in [(tie, 1), ("[]", 2)] {
        let plan = project.plan(&[&format!("model.tie={tie}")]);
        assert_eq!(plan["trained"].as_array().unwrap().len(), count);
    }
}
