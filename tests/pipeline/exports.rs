//! Files as exporters and converters write them, and what their metadata says about training.

use std::fs;

use crate::file::{File, Message, node, stored};
use crate::learn::{assert_close, numbers};
use crate::net::floats;
use crate::project::Project;

const ON_CPU: [&str; 2] = ["pipeline.devices=['cpu']", "metrics.listen=off"];

/// A copy of a folder of `tests/fixtures/exports`.
fn exported(case: &str) -> Project {
    let project = Project::empty();
    for entry in fs::read_dir(format!("tests/fixtures/exports/{case}")).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), project.path(entry.file_name())).unwrap();
    }
    project.with(&ON_CPU)
}

/// Trains into the folder `run`.
#[track_caller]
pub fn losses(project: &Project, run: &str, settings: &[&str]) -> Vec<f64> {
    project.troupe(&format!("train job.toml --out {run}"), settings);
    let steps = project.log(&format!("{run}/metrics.jsonl"));
    steps.iter().map(|step| step["loss"].as_f64().unwrap()).collect()
}

/// `expected` has five decimals.
#[track_caller]
fn assert_losses(got: Vec<f64>, expected: [f64; 3]) {
    let is_close = got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-5);
    assert!(got.len() == 3 && is_close, "{got:?} should be {expected:?}");
}

#[test]
fn gradients_stop_at_detach() {
    assert_losses(losses(&exported("detach"), "run", &[]), [-0.10873, -0.18370, -0.26063]);
}

#[test]
fn a_batch_norm_in_eval_keeps_its_statistics_unless_they_are_unfrozen() {
    let project = exported("batchnorm-in-eval");
    assert_losses(losses(&project, "run", &[]), [1.13103, 1.12655, 1.12235]);
    let [before, after] = ["model.onnx", "run/model.onnx"].map(|file| project.weights(file));
    assert_eq!(before["1.running_var"], after["1.running_var"]);

    let unfrozen = losses(&project, "unfrozen", &["model.unfreeze=['*.running_*']"]);
    assert_losses(unfrozen, [1.25643, 1.22971, 1.20476]);
}

#[test]
fn an_embeddings_padding_row_gets_no_gradient() {
    assert_losses(losses(&exported("padding-idx"), "run", &[]), [1.45149, 1.10177, 1.01255]);
}

#[test]
fn a_models_own_loss_keeps_its_label_smoothing() {
    let project = exported("label-smoothing");
    assert_losses(losses(&project, "run", &[]), [1.23159, 1.19735, 1.16734]);
    assert_losses(
        losses(&project, "rows", &["train.micro_batch_size=3"]),
        [1.23159, 1.19735, 1.16734],
    );
}

#[test]
fn scikit_learns_two_probabilities_give_its_log_loss() {
    let first = losses(&exported("sklearn-two-classes"), "run", &["train.steps=1"])[0];
    assert!((first - 0.0036).abs() < 5e-5, "{first}");
}

#[test]
fn nodes_out_of_order_train_as_sorted_ones_do_and_are_written_back() {
    let project = exported("unsorted-f16");
    assert_losses(losses(&project, "run", &[]), [1.13826, 0.99491, 0.85498]);
    losses(&project, "sorted", &["model.path=sorted.onnx"]);
    let [unsorted, sorted] = ["run", "sorted"].map(|run| {
        losses(&project, &format!("{run}-again"), &[&format!("model.path={run}/model.onnx")])
    });
    assert_eq!(unsorted, sorted);
}

#[test]
fn batch_norm_and_padding_train_at_old_opsets() {
    let project = exported("old-opsets");
    assert_losses(losses(&project, "norm", &[]), [1.03355, 0.48571, 0.30926]);
    assert_losses(losses(&project, "pad", &["model.path=pad-9.onnx"]), [1.04731, 1.02269, 0.99977]);
}

/// A node with the traced `call` that dynamo would record, such as `add.Tensor %x, %y`.
fn traced(text: &str, call: &str) -> Message {
    let (name, _) = text.split_once(" = ").unwrap();
    let (target, arguments) = call.split_once(' ').unwrap();
    let fx_node = format!(
        "%{name} : [num_users=1] = call_function[target=torch.ops.aten.{target}]\
         (args = ({arguments}), kwargs = {{}})"
    );
    node(text).entry(9, "pkg.torch.onnx.fx_node", &fx_node)
}

/// A node that was traced under `torch.no_grad()` or `torch.autocast`.
fn in_block(text: &str) -> Message {
    let trace =
        "File \"<eval_with_key>.7\", line 5, in forward\n    t = torch.ops.aten.neg.default(h)";
    node(text).entry(9, "pkg.torch.onnx.stack_trace", trace)
}

fn with_signature(file: File, signature: &str) -> File {
    let key = "pkg.torch.export.ExportedProgram.graph_signature";
    File { graph: file.graph.entry(16, key, signature), ..file }
}

/// The start of a model, in which `h = x · w` and `w` starts at 2.
fn scaled() -> File {
    File::new(21).input("x", "0.").initializer("w", "[2.]").node("h = Mul x w")
}

/// Every `x` is 1 and every label 0, so the loss is `y²`.
fn squared(file: &File) -> Project {
    let columns =
        [("x", stored("[[1.], [1.], [1.], [1.]]")), ("labels", stored("[0., 0., 0., 0.]"))];
    Project::new(file, &columns).with(&["loss.kind=mse", "optimizer.lr=0.0625"])
}

/// With `y = 2h`, a step takes a quarter off `w` if one term has a gradient, and half if both do.
const ONE_TERM: [f64; 3] = [16.0, 9.0, 5.0625];
const BOTH_TERMS: [f64; 3] = [16.0, 4.0, 1.0];

#[test]
fn a_detach_that_the_optimizer_removed_still_stops_gradients() {
    let file = scaled().with(1, traced("y = Add h h", "add.Tensor %h, %detach_1"));
    assert_losses(losses(&squared(&file), "run", &[]), ONE_TERM);

    let unclear = scaled().with(1, traced("y = Sum h h h", "add.Tensor %clone, %detach"));
    squared(&unclear).assert_refused(&[], &["the node `y`", "`detach()`", "`optimize=False`"]);
}

#[test]
fn the_job_says_whether_a_traced_block_stops_gradients() {
    let file = scaled().with(1, in_block("t = Abs h"));
    let project = squared(&file.clone().node("y = Add h t"));
    project.assert_refused(&[], &["the node `t`", "`model.no_grad = true`"]);
    assert_losses(losses(&project, "stopped", &["model.no_grad=true"]), ONE_TERM);
    assert_losses(losses(&project, "passed", &["model.no_grad=false"]), BOTH_TERMS);

    // Where no gradient would pass either way, there is nothing to ask.
    let detached = file.with(1, traced("d = Identity t", "detach.default %t")).node("y = Add h d");
    assert_losses(losses(&squared(&detached), "run", &[]), ONE_TERM);
    let teacher = scaled().initializer("v", "[0.]").with(1, in_block("t = Mul x v"));
    let frozen = losses(&squared(&teacher.node("y = Sum h h t")), "run", &["model.freeze=['v']"]);
    assert_losses(frozen, BOTH_TERMS);
}

/// `y = h + average + count`, after `average += (w − average) / 2` and `count += 1`.
fn with_buffers() -> Project {
    let file = scaled().initializer("average", "[0.]").initializer("count", "0");
    let file =
        file.initializer("one", "1").node("new = Mean average w").node("next = Add count one");
    let file = file.node("steps = Cast next to=1").node("y = Sum h new steps");
    let signature = "new: BUFFER_MUTATION target='average'\nnext: BUFFER_MUTATION target='count'";
    squared(&with_signature(file, signature))
}

#[test]
fn mutated_buffers_move_once_a_step_on_any_split_and_are_saved() {
    let (mut w, mut average) = (2.0, 0.0);
    let expected = [1.0, 2.0, 3.0].map(|count| {
        average = (average + w) / 2.0;
        let y: f64 = w + average + count;
        w -= y / 8.0;
        y * y
    });
    let splits: [&[&str]; 4] = [
        &[],
        &["train.micro_batch_size=1", "pipeline.stages=2", "pipeline.recompute=always"],
        &["train.micro_batch_size=3"],
        &["train.micro_batch_size=1", "pipeline.stages=1", "pipeline.replicas=3"],
    ];
    for split in splits {
        let project = with_buffers().with(split);
        losses(&project, "run", &["train.steps=1"]);
        assert_losses(losses(&project, "run", &[]), expected);
        let written = project.weights("run/model.onnx");
        assert_close(numbers(&written["average"])[0], average);
        assert_eq!(written["count"], stored("3"));
    }
}

#[test]
fn a_buffer_whose_update_is_missing_is_refused_unless_it_is_frozen() {
    let file = scaled().initializer("centre", "[0.]").node("y = Sum h h centre");
    let project = squared(&with_signature(file, "add_1: BUFFER_MUTATION target='centre'"));
    project.assert_refused(&[], &["the node `y`", "`centre`", "`model.freeze = [\"centre\"]`"]);
    assert_losses(losses(&project, "run", &["model.freeze=['centre']"]), BOTH_TERMS);
}

#[test]
fn a_buffer_that_follows_the_batch_mixes_rows() {
    let file = scaled().initializer("centre", "[[0.]]").node("mean = ReduceMean h");
    let file = file.node("new = Mean centre mean").node("y = Sub h new");
    let file = with_signature(file, "new: BUFFER_MUTATION target='centre'");
    let x = floats("x", &[4, 1]);
    let project = Project::new(&file, &[("x", x.clone()), ("labels", x.clone())]);
    let trained = project.troupe("train job.toml --out run", &["loss.kind=mse", "train.steps=1"]);
    assert!(trained.stderr.contains("mixes rows"), "{}", trained.stderr);
    let mean = numbers(&x).iter().sum::<f64>() / 4.0;
    assert_close(numbers(&project.weights("run/model.onnx")["centre"])[0], mean);
}
