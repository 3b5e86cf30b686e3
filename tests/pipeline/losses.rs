//! Each loss's value and gradient, and the steps that have none.

use std::f64::consts::LN_2;

use ndarray::Axis;
use troupe::graph::Array;
use troupe::tensor::Stored;

use crate::file::stored;
use crate::inputs::shaped;
use crate::learn::{assert_close, numbers};
use crate::net::{Net, classified, floats, integers, tokens, tower};
use crate::project::Project;

const MICRO_BATCHES: [&str; 4] = [
    "train.micro_batch_size=1",
    "train.micro_batch_size=2",
    "train.micro_batch_size=3",
    "train.micro_batch_size=4",
];

/// A model that starts as `nodes` of its input, with four rows of `x` and `labels`.
fn fixed(nodes: &str, x: &str, labels: &str) -> Project {
    let net = Net::new(&[("x", "0."), ("labels", "0.")]).weight("one", "[1.]");
    let net = net.layer("h", &format!("x = Mul x one; {nodes}"));
    let project = Project::new(&net.file(), &[("x", stored(x)), ("labels", stored(labels))]);
    project.with(&["train.steps=1", "optimizer.lr=0", "data.eval=train.safetensors"])
}

#[track_caller]
fn assert_loss(project: &Project, kind: &str, loss: f64, accuracy: Option<f64>) {
    for rows in MICRO_BATCHES {
        let learned = project.learn(&[&format!("loss.kind={kind}"), rows]);
        let evaluation = learned.evaluation.unwrap();
        assert_close(learned.steps[0].loss, loss);
        assert_close(evaluation.loss, loss);
        assert_eq!((evaluation.accuracy, learned.setup.mixer), (accuracy, None));
    }
}

/// The mean cross-entropy of scores whose last axis is the classes.
fn cross_entropy(scores: &Array, labels: &Stored) -> f64 {
    let rows = scores.lanes(Axis(scores.ndim() - 1)).into_iter().zip(numbers(labels));
    let losses = rows.filter(|(_, label)| *label >= 0.0).map(|(row, label)| {
        row.iter().map(|x| x.as_f64().exp()).sum::<f64>().ln() - row[label as usize].as_f64()
    });
    let losses: Vec<_> = losses.collect();
    losses.iter().sum::<f64>() / losses.len() as f64
}

#[test]
fn cross_entropy_is_the_mean_over_labelled_rows() {
    // The labels have the probabilities 3/4, 1/4 and 7/8.
    let project = fixed("x = Log x", "[[1., 3.], [1., 3.], [5., 5.], [7., 1.]]", "[1, 0, -100, 0]");
    assert_loss(&project, "cross_entropy", -(21.0f64 / 128.0).ln() / 3.0, Some(2.0 / 3.0));
}

#[test]
fn classes_lie_on_axis_1_where_only_that_fits() {
    let rows = |row: &str| format!("[{}]", [row; 4].join(", "));
    let project = fixed("x = Log x", &rows("[[1., 1., 3.], [3., 7., 1.]]"), &rows("[1, 0, -100]"));
    assert_loss(&project, "cross_entropy", -(3.0f64 / 32.0).ln() / 2.0, Some(0.5));
}

#[test]
fn causal_lm_scores_each_position_against_the_next_label() {
    let x = format!("[{}]", ["[[1., 3.], [7., 1.], [1., 99.]]"; 4].join(", "));
    let labels = "[[0, 1, 0], [1, -100, 1], [0, -100, -100], [-100, 0, -100]]";
    // 3/4 and 7/8; 1/8; nothing; 1/4.
    assert_loss(&fixed("x = Log x", &x, labels), "causal_lm", -(21.0f64 / 1024.0).ln() / 4.0, None);
}

#[test]
fn uniform_scores_cost_the_log_of_the_vocabulary() {
    let net =
        Net::new(&[("input_ids", "0")]).layer("h", "x = Gather t:301x301 input_ids; x = Mul x 0.");
    let project = Project::new(&net.file(), &[("input_ids", integers("ids", &[4, 3], 301))]);
    let learned = project.learn(&["loss.kind=causal_lm", "data.eval=train.safetensors"]);
    assert_close(learned.steps[0].loss, 301f64.ln());
    assert_close(learned.evaluation.unwrap().perplexity.unwrap(), 301.0);
}

#[test]
fn mse_is_the_mean_over_all_elements() {
    let x = "[[1., 2.], [3., 4.], [0., 0.], [5., 5.]]";
    let labels = "[[1., 0.], [0., 4.], [1., -1.], [5., 8.]]";
    assert_loss(&fixed("", x, labels), "mse", (4.0 + 9.0 + 1.0 + 1.0 + 9.0) / 8.0, None);
}

#[test]
fn bce_takes_logits_of_any_size_with_or_without_a_final_sigmoid() {
    for nodes in ["", "x = Sigmoid x"] {
        let project = fixed(nodes, "[[0.], [200.], [-200.], [-200.]]", "[0, 1, 1, 0]");
        assert_loss(&project, "bce_with_logits", (LN_2 + 200.0) / 4.0, Some(0.75));
    }
}

const OWN_X: &str = "[[1., 2.], [3., 4.], [5., 6.], [7., 12.]]";
const OWN_MASK: &str = "[[1., 1.], [0., 0.], [1., 0.], [0., 1.]]";
const MASKED: &str = "x = Mul x labels";

#[test]
fn an_own_loss_is_what_the_model_gives_for_the_whole_batch() {
    let cases = [
        ("x = ReduceMean x keepdims=0", 2.5),
        ("x = ReduceMean x [1] keepdims=0", 2.5),
        ("x = ReduceSum x keepdims=0", 20.0),
        ("x = ReduceSum x keepdims=0; x = Div x 12.", 20.0 / 12.0),
        ("x = ReduceSum x [1]; x = ReduceMean x keepdims=0; x = Mul x 0.5", 2.5),
        ("n = ReduceSum labels keepdims=0; x = ReduceSum x keepdims=0; x = Div x n", 5.0),
        // Two terms with different counts, and a mean beside a sum.
        (
            "n = ReduceSum labels keepdims=0; s = ReduceSum x keepdims=0; s = Div s n
             x = ReduceMean x keepdims=0; x = Add x s",
            7.5,
        ),
        ("s = ReduceSum x keepdims=0; x = ReduceMean x keepdims=0; x = Add x s", 22.5),
        // Guards apply to the whole batch's count.
        ("n = ReduceSum labels; n = Add n 1.; x = ReduceSum x; x = Div x n", 4.0),
        ("n = ReduceSum labels; n = Max n 3.; x = ReduceSum x; x = Div x n", 5.0),
        (
            "n = Cast labels to=7; n = ReduceSum n; n = Max n 8; n = Cast n to=1; x = ReduceSum x; x = Div x n",
            2.5,
        ),
        // The mean of each row's own ratio, which is not the ratio of the sums.
        (
            "n = ReduceSum labels [1]; n = Max n 1.; x = ReduceSum x [1]; x = Div x n
             x = ReduceMean x keepdims=0",
            (1.5 + 0.0 + 5.0 + 12.0) / 4.0,
        ),
    ];
    for (nodes, loss) in cases {
        eprintln!("{nodes}");
        let project = fixed(&format!("{MASKED}; {nodes}"), OWN_X, OWN_MASK);
        assert_loss(&project, "output", loss, None);
        // The loss is linear in its one weight, which is 1.
        for rows in MICRO_BATCHES {
            assert_close(project.learn(&["loss.kind=output", rows]).steps[0].grad_norm, loss);
        }
    }
}

#[test]
fn terms_and_factors_that_read_no_input_count_once() {
    // The mean is 5 times the weight.
    let cases = [
        ("x = Sub 1. x", -4.0, 5.0),
        ("w = Mul one one; w = ReduceSum w keepdims=0; x = Add x w", 6.0, 7.0),
        ("x = Mul x one; x = Add x one; x = ReduceSum x keepdims=0", 6.0, 11.0),
    ];
    for (nodes, loss, gradient) in cases {
        let project = fixed(&format!("x = ReduceMean x keepdims=0; {nodes}"), OWN_X, OWN_MASK);
        assert_loss(&project, "output", loss, None);
        for rows in MICRO_BATCHES {
            assert_close(project.learn(&[rows]).steps[0].grad_norm, gradient);
        }
    }
}

/// As [`fixed`], in a file that takes only this many rows of two numbers.
fn exported_for(rows: &str, nodes: &str) -> Project {
    let net = Net::new(&[]).weight("one", "[1.]").layer("h", &format!("x = Mul x one; {nodes}"));
    let file =
        net.file().with(11, shaped("x", &[rows, "2"])).with(11, shaped("labels", &[rows, "2"]));
    let project = fixed(nodes, OWN_X, OWN_MASK);
    project.write("model.onnx", file.bytes());
    project
}

#[test]
fn a_fixed_batch_size_still_gives_each_term_its_whole_count() {
    let nodes = "m = ReduceMean x keepdims=0; x = Mul x labels; x = ReduceSum x keepdims=0
        n = ReduceSum labels keepdims=0; n = Max n 2.; x = Div x n; x = Add x m";
    for rows in ["1", "3", "8"] {
        let learned = exported_for(rows, nodes).learn(&[]);
        assert_close(learned.steps[0].loss, 10.0);
        assert_close(learned.evaluation.unwrap().loss, 10.0);
        assert_eq!(learned.setup.mixer, None);
    }
    let root = exported_for("1", "x = ReduceMean x keepdims=0; x = Sqrt x");
    assert!(root.setup(&["train.steps=1"]).unwrap().mixer.is_some());
}

#[test]
fn a_batch_in_which_an_own_loss_counts_nothing_is_skipped() {
    let nodes =
        "n = ReduceSum labels keepdims=0; n = Max n 1.; x = ReduceSum x keepdims=0; x = Div x n";
    let project = fixed(&format!("{MASKED}; {nodes}"), OWN_X, OWN_MASK);
    let steps = project.learn(&["train.batch_size=1", "train.steps=3"]).steps;
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step.skipped)), [false, true, false]);
    let nothing = "[[0., 0.], [0., 0.], [0., 0.], [0., 0.]]";
    fixed(nodes, OWN_X, nothing).assert_refused(&[], &["has a target"]);
}

#[test]
fn evaluating_a_loss_that_mixes_rows_leaves_filler_out_or_is_refused() {
    let three = ["train.batch_size=3"];
    let root = fixed("x = ReduceMean x keepdims=0; x = Sqrt x", OWN_X, OWN_MASK).learn(&three);
    assert_close(root.evaluation.unwrap().loss, (3.0 * 3.5f64.sqrt() + 9.5f64.sqrt()) / 4.0);
    let peak = fixed("x = ReduceMax x keepdims=0", OWN_X, OWN_MASK);
    peak.assert_refused(&three, &["4 rows", "micro-batches of 3"]);
    assert_close(peak.learn(&["train.batch_size=2"]).evaluation.unwrap().loss, 8.0);
}

#[test]
fn dividing_by_the_number_of_rows_before_the_sum_mixes_them() {
    let nodes =
        "n = Shape x; n = Gather n 0; n = Cast n to=1; x = Div x n; x = ReduceSum x keepdims=0";
    let project = fixed(nodes, OWN_X, OWN_MASK);
    assert_close(project.learn(&["pipeline.stages=2"]).steps[0].loss, 10.0);
    assert!(project.setup(&[MICRO_BATCHES[0]]).unwrap().mixer.is_some());
}

#[test]
fn constant_indices_mix_rows_only_if_they_move_them() {
    for (shift, mixes) in [(0, false), (1, true)] {
        let nodes = format!(
            "n = Shape x; n = Gather n 0; i = Range 0 n 1; i = Add i {shift}; i = Mod i n
             g = Gather x i; x = Mul x g; x = ReduceMean x keepdims=0"
        );
        let setup = fixed(&nodes, OWN_X, OWN_MASK).setup(&[MICRO_BATCHES[1]]).unwrap();
        assert_eq!(setup.mixer.is_some(), mixes);
    }
}

#[test]
fn every_position_counts_wherever_the_output_has_its_rows() {
    let swap = "x = Transpose x perm=[1,0,2]";
    let layouts = [swap, "x = Reshape x [-1,4]", &format!("{swap}; x = Reshape x [-1,4]")];
    // With as many positions as rows, the shapes alone do not tell the two apart.
    let (classes, yes_or_no) = (integers("labels", &[4, 4], 4), integers("labels", &[4, 4, 4], 2));
    for (kind, labels) in [
        ("cross_entropy", &classes),
        ("causal_lm", &classes),
        ("mse", &yes_or_no),
        ("bce_with_logits", &yes_or_no),
    ] {
        let learn = |net: Net, rows: &str| {
            let columns = [("x", floats("x", &[4, 4, 4])), ("labels", labels.clone())];
            Project::new(&net.file(), &columns).learn(&[&format!("loss.kind={kind}"), rows])
        };
        let plain = learn(tower(1), MICRO_BATCHES[3]);
        for nodes in layouts {
            for rows in [MICRO_BATCHES[0], MICRO_BATCHES[2], MICRO_BATCHES[3]] {
                learn(tower(1).layer("end", nodes), rows).assert_same_as(&plain);
            }
        }
    }
}

#[test]
fn an_own_loss_that_cannot_be_taken_apart_gets_the_whole_batch_at_once() {
    let project = fixed("x = ReduceMean x keepdims=0; x = Sqrt x", OWN_X, OWN_MASK);
    let learned = project.learn(&["pipeline.stages=2"]);
    assert_close(learned.steps[0].loss, 5f64.sqrt());
    assert_eq!(learned.setup.micro_batch_size, 4);
    assert!(project.setup(&[MICRO_BATCHES[0]]).unwrap().mixer.is_some());
}

#[test]
fn rows_weigh_as_much_as_they_have_targets() {
    let row = |count: usize| {
        Vec::from_iter((0..30).map(|at| if at < count { at as i64 % 4 } else { -100 }))
    };
    let labels = stored(&format!("{:?}", [1, 2, 30, 0].map(row)));
    let columns = [("x", floats("x", &[4, 30, 4])), ("labels", labels.clone())];
    let project = Project::new(&tower(2).file(), &columns).with(&["loss.kind=cross_entropy"]);
    for rows in MICRO_BATCHES {
        project.assert_descends(&[rows, "pipeline.stages=2"], |y| cross_entropy(y, &labels));
    }
}

#[test]
fn a_final_softmax_is_not_applied_twice() {
    let learn = |net: Net| Project::new(&net.file(), &classified(8)).learn(&[]);
    learn(tower(2).layer("end", "x = Softmax x")).assert_same_as(&learn(tower(2)));
}

#[test]
fn unusual_operators_between_a_weight_and_the_loss_get_their_gradients() {
    let nodes = "low = ReduceMin x [1]; x = Atan x; x = Mul x low; x = CumSum x 1; x = Softplus x";
    let columns = classified(6);
    let project = Project::new(&tower(1).layer("odd", nodes).file(), &columns);
    project.assert_descends(&["pipeline.stages=3"], |y| cross_entropy(y, &columns[1].1));
}

fn padded_vocabularies_descend(device: &str) {
    let tied = "t = Transpose table; x = MatMul x t";
    let heads = [
        tied.to_owned(),
        format!("{tied}; x = Add x b:301"),
        "x = MatMul x w:6x301; x = Add b:301 x".into(),
        "x = Reshape x [-1,6]; x = Gemm x table b:301 transB=1; x = Reshape x [-1,5,301]".into(),
    ];
    for head in heads {
        let net = Net::new(&[("input_ids", "0")]);
        let net =
            net.layer("embed", "x = Gather table:301x6 input_ids; x = Tanh x").layer("head", &head);
        let labels = stored("[[300, 0, 299, -100, 7], [1, 300, 2, 3, 4], [256, 255, 9, 9, 9]]");
        let columns = [tokens(3, 301), vec![("labels", labels.clone())]].concat();
        let project =
            Project::new(&net.file(), &columns).with(&["loss.kind=cross_entropy", device]);
        for stages in ["pipeline.stages=1", "pipeline.stages=2"] {
            project.assert_descends(&[stages, MICRO_BATCHES[1]], |y| cross_entropy(y, &labels));
        }

        project.troupe("train job.toml --out run", &["pipeline.stages=2", "optimizer.kind=adamw"]);
        let (before, after) = (project.weights("model.onnx"), project.weights("run/model.onnx"));
        for (name, saved) in project.checkpoint("run") {
            let weight = name.split_once('/').unwrap().1;
            assert_eq!([saved.shape(), after[weight].shape()], [before[weight].shape(); 2]);
        }
    }
}

#[test]
fn a_padded_vocabulary_trains_as_if_it_were_not_and_is_saved_at_its_true_size() {
    padded_vocabularies_descend("pipeline.devices=['cpu']");
}

#[test]
#[ignore = "needs a GPU"]
fn a_padded_vocabulary_trains_on_a_gpu() {
    padded_vocabularies_descend("pipeline.devices=['cuda:0']");
}

#[test]
fn padding_is_never_the_predicted_class() {
    let net = Net::of_x().layer("h", "x = MatMul x w:4x301; x = Add x b:301; x = Sub x 50.");
    let scores = net.file().input("x", "[[0.1, 0.2, 0.3, 0.4]]").run();
    let best =
        (0..301).max_by(|&a, &b| scores[[0, a]].as_f64().total_cmp(&scores[[0, b]].as_f64()));
    let labels = stored(&format!("[{}]", best.unwrap()));
    let project =
        Project::new(&net.file(), &[("x", stored("[[0.1, 0.2, 0.3, 0.4]]")), ("labels", labels)]);
    let learned = project.learn(&["optimizer.lr=0", "data.eval=train.safetensors"]);
    assert_eq!(learned.evaluation.unwrap().accuracy, Some(1.0));
}

/// Trains on three batches of two rows, of which the second must be skipped, and so leave no trace.
fn assert_skips_the_second_step(net: Net, x: [&str; 3], labels: [&str; 3]) {
    let project = |batches: &[usize]| {
        let column =
            |x: [&str; 3]| Vec::from_iter(batches.iter().map(|&batch| x[batch])).join(", ");
        let [x, labels] = [x, labels].map(|values| stored(&format!("[{}]", column(values))));
        let steps = format!("train.steps={}", batches.len());
        let settings = [&*steps, "train.batch_size=2", "optimizer.kind=adamw", "pipeline.stages=2"];
        Project::new(&net.file(), &[("x", x), ("labels", labels)]).with(&settings)
    };
    let with_gap = project(&[0, 1, 2]);
    with_gap.troupe("train job.toml --out run", &[]);
    let log = with_gap.log("run/metrics.jsonl");
    assert_eq!(
        Vec::from_iter(log.iter().map(|line| line["skipped"].clone())),
        [false, true, false]
    );
    assert!(log[1]["loss"].is_null());
    let weights = crate::learn::weights(&with_gap.weights("run/model.onnx"));
    assert_eq!(weights, project(&[0, 2]).learn(&[]).weights);
}

fn exponential() -> Net {
    Net::of_x().layer("h.0", "x = Exp x; x = MatMul x w:1x4").layer("h.1", "x = MatMul x w:4x4")
}

#[test]
fn a_batch_with_no_target_is_skipped() {
    assert_skips_the_second_step(exponential(), ["[0.], [1.]"; 3], ["0, 1", "-100, -100", "2, 3"]);
}

#[test]
fn one_row_that_overflows_makes_every_stage_skip() {
    let x = ["[0.], [1.]", "[0.], [500.]", "[1.], [0.]"];
    assert_skips_the_second_step(exponential(), x, ["0, 1"; 3]);
}

#[test]
fn a_run_in_which_every_step_overflows_fails_and_keeps_its_last_good_checkpoint() {
    let x = stored(&format!("[[0.], [1.], {}]", ["[500.]"; 98].join(", ")));
    let project =
        Project::new(&exponential().file(), &[("x", x), ("labels", integers("", &[100], 4))]);
    let project = project.with(&["train.batch_size=1", "train.steps=100", "checkpoint.every=1"]);
    let finished = project.attempt("train job.toml --out run", &["checkpoint.keep=1"]);
    assert_eq!(finished.status, Some(1));
    assert!(finished.stderr.contains("not finite"), "{}", finished.stderr);
    assert_eq!(project.troupe("eval run --data train.safetensors", &[]).json()["step"], 2);
}

#[test]
fn label_smoothing_spreads_a_share_of_each_target_in_training_only() {
    let project = fixed("", "[[2., 0., -1.], [5., 0., 1.]]", "[0, -100]");
    let learned = project.learn(&["loss.label_smoothing=0.1"]);
    assert_close(learned.steps[0].loss, 0.336513);
    assert_close(learned.evaluation.unwrap().loss, 0.169846);
    project.assert_refused(&["loss.label_smoothing=1.5"], &["from 0 to 1"]);

    // A head of 257 classes is padded, and the padding must get no share.
    let net = tower(1).layer("head", "x = MatMul x w:4x257; x = Add x b:257");
    let labels = stored("[3, -100, 256, 0]");
    let project =
        Project::new(&net.file(), &[("x", floats("x", &[4, 4])), ("labels", labels.clone())]);
    project.assert_descends(&["loss.label_smoothing=0.2", "pipeline.stages=2"], |scores| {
        let spread = |class| stored(&format!("[{class}, -100, {class}, {class}]"));
        let spread: f64 = (0..257).map(|class| cross_entropy(scores, &spread(class))).sum();
        0.8 * cross_entropy(scores, &labels) + 0.2 * spread / 257.0
    });
}

/// A model that ends in `nodes`, from two scores `x` and from `z`, their difference, must have the
/// losses of those scores. The last two rows are the same, times `scale`, with both labels.
#[track_caller]
fn assert_loss_of_scores(kind: &str, nodes: &str, scale: f64) {
    let x = format!("{:?}", [[1., 0., 2., -1.], [0., 3., 1., 1.], [scale; 4], [scale; 4]]);
    let losses = |kind: &str, nodes: &str| {
        let net = Net::of_x().layer("h", "x = MatMul x w:4x2; z = MatMul x [[-1.],[1.]]");
        let columns = [("x", stored(&x)), ("labels", stored("[0, 1, 0, 1]"))];
        let project = Project::new(&net.layer("end", nodes).file(), &columns);
        let rate = format!("optimizer.lr={}", 0.01 / (scale * scale));
        crate::exports::losses(&project, "run", &[&format!("loss.kind={kind}"), &rate])
    };
    eprintln!("{kind} after {nodes}");
    let expected = losses("cross_entropy", "");
    losses(kind, nodes).into_iter().zip(expected).for_each(|(got, want)| assert_close(got, want));
}

const TWO_SIDES: &str = "p = Sigmoid z; q = Sub 1. p; x = Concat q p axis=1";
const SECOND_CLASS: &str = "x = Slice x [1] [2] [1]";

#[test]
fn probabilities_keep_their_loss_and_gradient_where_they_round_to_0_and_1() {
    for (kind, nodes) in [
        ("cross_entropy", TWO_SIDES),
        ("cross_entropy", "x = LogSoftmax x; x = Exp x"),
        ("cross_entropy", "x = Softmax x; x = Gather x [0,1,0] axis=1; x = Slice x [0] [2] [1]"),
        ("bce_with_logits", &*format!("x = Softmax x; {SECOND_CLASS}")),
        ("bce_with_logits", &*format!("{TWO_SIDES}; {SECOND_CLASS}")),
        ("bce_with_logits", "z = Neg z; x = Sigmoid z; x = Sub 1. x"),
        ("bce_with_logits", "x = Sigmoid z; x = Log x"),
    ] {
        assert_loss_of_scores(kind, nodes, 1000.0);
    }
}

#[test]
fn probabilities_in_any_other_form_are_not_taken_for_scores() {
    for (kind, nodes) in [
        ("cross_entropy", "e = Exp x; s = ReduceSum e [1]; x = Div e s"),
        ("cross_entropy", "x = Softmax x; x = Clip x 1e-7 0.9999999"),
        ("cross_entropy", &*format!("a = Softmax x; {TWO_SIDES}; x = Mean a x")),
        (
            "cross_entropy",
            &*format!("a = Softmax x; {TWO_SIDES}; a = Mul a p; b = Mul x q; x = Add a b"),
        ),
        ("bce_with_logits", &*format!("x = LogSoftmax x; {SECOND_CLASS}")),
        ("bce_with_logits", "x = Mul z 0.5; x = Tanh x; x = Add x 1.; x = Div x 2."),
    ] {
        assert_loss_of_scores(kind, nodes, 1.0);
    }
}
