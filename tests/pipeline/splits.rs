//! The split never changes the answer.

use proptest::collection::btree_map;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use troupe::train::SetupError;

use crate::file::stored;
use crate::learn::{Learned, assert_close, cut_at, numbers};
use crate::net::{Layout, Net, classified, floats, tangle, tokens, tower, transformer};
use crate::project::Project;

const BATCH: usize = 7;
const EVALUATED: &str = "data.eval=train.safetensors";

/// Random cuts and micro-batch sizes against one stage that takes the whole batch at once.
fn any_split_agrees(net: &Net, project: Project, device: &str, cases: u32) {
    let (devices, batch) =
        (format!("pipeline.devices=['{device}']"), format!("train.batch_size={BATCH}"));
    let project = project.with(&[&devices, &batch, "optimizer.momentum=0.5"]);
    let whole = project.learn(&[&format!("train.micro_batch_size={BATCH}")]);
    assert!(whole.setup.mixer.is_none() && whole.steps.iter().all(|step| !step.skipped));

    let by_hand = btree_map(0..net.nodes.len(), 0..2usize, 1..5).prop_map(|cuts| {
        let names = cuts.iter().map(|(&node, &layer_or_node)| &net.nodes[node][layer_or_node]);
        cut_at(device, &Vec::from_iter(names)).to_vec()
    });
    let by_count = (1..9).prop_map(|stages| vec![format!("pipeline.stages={stages}")]);
    let splits = (prop_oneof![3 => by_hand, 1 => by_count], 1..=BATCH);
    let config =
        Config { cases, failure_persistence: None, max_shrink_iters: 20, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result = runner.run(&splits, |(mut settings, rows)| {
        settings.push(format!("train.micro_batch_size={rows}"));
        match project.setup(&settings) {
            // Two names for one place, or a place with no work before or after it.
            Err(error) if matches!(error.downcast_ref(), Some(SetupError::Plan(_))) => {
                return Err(TestCaseError::reject(error.to_string()));
            }
            setup => Learned::from(setup.unwrap()).assert_same_as(&whole),
        }
        Ok(())
    });
    result.unwrap();
}

fn tangles_agree(device: &str, frozen: &str, cases: u32) {
    let project = Project::new(&tangle().file(), &classified(17)).with(&[frozen, EVALUATED]);
    any_split_agrees(&tangle(), project, device, cases);
}

fn transformers_agree(device: &str, vocabulary: usize, layout: Layout, cases: u32) {
    let net = transformer(vocabulary, layout);
    let project = Project::new(&net.file(), &tokens(17, vocabulary))
        .with(&["loss.kind=causal_lm", EVALUATED]);
    any_split_agrees(&net, project, device, cases);
}

#[test]
fn ties_skips_integers_and_booleans_cross_any_cut() {
    tangles_agree("cpu", "model.freeze=[]", 60);
}

#[test]
fn frozen_layers_may_lie_anywhere() {
    tangles_agree("cpu", "model.freeze=['h.0.*', 'h.1.*']", 20);
    tangles_agree("cpu", "model.freeze=['h.2.*', 'h.3.*', 'h.4.gain']", 20);
}

#[test]
fn attention_and_its_dropout_cross_any_cut() {
    transformers_agree("cpu", 11, Layout::BatchFirst, 40);
}

#[test]
fn rows_need_not_be_the_first_axis() {
    transformers_agree("cpu", 11, Layout::SequenceFirst, 40);
}

#[test]
fn a_padded_vocabulary_crosses_any_cut() {
    transformers_agree("cpu", 301, Layout::BatchFirst, 15);
}

#[test]
#[ignore = "needs a GPU"]
fn any_split_agrees_on_a_gpu() {
    tangles_agree("cuda:0", "model.freeze=['h.2.*']", 5);
    transformers_agree("cuda:0", 301, Layout::BatchFirst, 3);
    transformers_agree("cuda:0", 11, Layout::SequenceFirst, 3);
}

/// Learned queries are such a value: only their shape comes from the input.
#[test]
fn dropout_on_a_weight_or_on_its_copy_for_each_row_follows_the_batch() {
    let net = Net::of_x()
        .layer("weight", "d = Dropout w:4x4 0.5; x = MatMul x d; shape = Shape x")
        .layer("copy", "q = Expand queries:4 shape; q = Dropout q 0.5; x = Add x q")
        .layer("turned", "q = Expand queries:4 shape; q = Transpose q; q = Dropout q 0.5")
        .layer("sum", "q = Transpose q; x = Add x q");
    any_split_agrees(
        &net,
        Project::new(&net.file(), &classified(17)).with(&[EVALUATED]),
        "cpu",
        20,
    );
}

#[test]
fn dropout_masks_differ_between_rows_layers_steps_and_seeds() {
    // A row keeps each power of two, or drops it, so its loss spells out its mask.
    let powers = format!("{:?}", Vec::from_iter((0..16).map(|bit| f64::from(1 << bit))));
    let losses = |nodes: &str, settings: &[&str]| {
        let net = Net::of_x().weight("w", &powers).layer("h", &format!("x = Mul x w; {nodes}"));
        let project = Project::new(&net.file(), &[("x", stored("[[1.]]"))]);
        let project = project.with(&["loss.kind=output", "optimizer.lr=0", "train.batch_size=1"]);
        Vec::from_iter(project.learn(settings).steps.iter().map(|step| step.loss))
    };
    let once = losses("x = Dropout x 0.5", &[]);
    assert!(once[0] != once[1] && once[1] != once[2]);
    assert_eq!(losses("x = Dropout x 0.5", &[]), once);
    assert_ne!(losses("x = Dropout x 0.5", &["train.seed=1"]), once);
    assert_ne!(losses("x = Dropout x 0.5", &["train.batch_size=2"]), once);
    assert_ne!(losses("a = Dropout x 0.5; b = Dropout x 0.5; x = Sub a b", &[]), [0.0; 3]);
}

#[test]
fn a_weight_on_the_first_and_last_stage_counts_once_and_is_saved_once() {
    let project = Project::new(&tangle().file(), &classified(12));
    let project =
        project.with(&["optimizer.kind=adamw", "optimizer.lr=0.01", "optimizer.clip_norm=0.1"]);
    let split = project.learn(&["pipeline.stages=3"]);
    split.assert_same_as(&project.learn(&[]));
    assert_eq!(Vec::from_iter(split.setup.plan.report().shared), ["h.0.tied"]);

    project.troupe("train job.toml --out run", &["pipeline.stages=3"]);
    let shards = project.path("run/checkpoints/step-00000003/*.safetensors");
    let shards = glob::glob(shards.to_str().unwrap()).unwrap().flatten();
    let names = shards.flat_map(|path| troupe::tensor::file::read(&path).unwrap().into_keys());
    assert_eq!(names.filter(|name| name == "weights/h.0.tied").count(), 1);
}

#[test]
fn stages_whose_gradients_differ_a_thousandfold_clip_by_one_factor() {
    let net = Net::of_x()
        .layer("h.0", "a = MatMul x w:4x4")
        .layer("h.1", "b = MatMul x w:4x4; b = Mul b 0.001; x = Add a b");
    let project =
        Project::new(&net.file(), &classified(4)).with(&["train.steps=1", "optimizer.lr=100"]);
    let free = project.learn(&[]);
    let limit = format!("optimizer.clip_norm={}", free.steps[0].grad_norm / 4.0);
    let clipped = project.with(&[&limit]).learn_cut_at(&["h.1"]);
    assert_close(clipped.steps[0].grad_norm, free.steps[0].grad_norm);
    let norm = |x: &[f64]| x.iter().map(|x| x * x).sum::<f64>().sqrt();
    for name in ["h.0.w", "h.1.w"] {
        assert_close(norm(&clipped.updates()[name]) / norm(&free.updates()[name]), 0.25);
    }
}

#[test]
fn weight_decay_leaves_a_frozen_stage_alone() {
    for frozen in ["h.0", "h.1", "h.2"] {
        let freeze = format!("model.freeze=['{frozen}.*']");
        let project = Project::new(&tower(3).file(), &classified(12));
        let project = project.with(&[&freeze, "optimizer.weight_decay=0.5"]);
        project.learn_cut_at(&["h.1", "h.2"]).assert_same_as(&project.learn(&[]));

        project.troupe("train job.toml --out run", &["pipeline.stages=3"]);
        let [before, after] = ["model.onnx", "run/model.onnx"].map(|name| project.weights(name));
        for (name, before) in before {
            assert_eq!(
                numbers(&before) == numbers(&after[&name]),
                name.starts_with(frozen),
                "{name}"
            );
        }
    }
}

#[test]
fn a_transposed_square_and_a_broadcast_keep_their_meaning_across_a_cut() {
    let net = Net::of_x()
        .layer("h.0", "x = MatMul x w:4x4; x = Transpose x perm=[0,2,1]")
        .layer("h.1", "s = MatMul x w:4x1; s = Expand s [1,4,4]")
        .layer("h.2", "x = Mul x s; x = MatMul x w:4x4");
    let columns = [("x", floats("x", &[8, 4, 4])), ("labels", floats("labels", &[8, 4, 4]))];
    let project = Project::new(&net.file(), &columns).with(&["loss.kind=mse"]);
    project.learn_cut_at(&["h.1", "h.2"]).assert_same_as(&project.learn(&[]));
}

#[test]
fn large_values_may_skip_stages() {
    let net = Net::of_x()
        .layer("h.0", "wide = MatMul x w:4x16384; x = Tanh wide")
        .layer("h.1", "x = Mul x gain:16384")
        .layer("h.2", "x = Mul x gain:16384")
        .layer("h.3", "x = Add x wide; x = MatMul x w:16384x4; x = Mul x 0.01");
    let project = Project::new(&net.file(), &classified(16));
    let project = project.with(&["train.batch_size=16", "train.micro_batch_size=2"]);
    project.learn_cut_at(&["h.1", "h.2", "h.3"]).assert_same_as(&project.learn(&[]));
}

#[test]
fn five_layers_fill_four_stages_with_any_number_of_micro_batches() {
    let project = Project::new(&tower(5).file(), &classified(20)).with(&["train.batch_size=15"]);
    let whole = project.learn(&[]);
    for rows in [15, 5, 3] {
        let split =
            project.learn(&["pipeline.stages=4", &format!("train.micro_batch_size={rows}")]);
        split.assert_same_as(&whole);
        let report = split.setup.plan.report();
        assert_eq!((report.stages.len(), report.micro_batches), (4, 15 / rows));
        assert!(report.stages.iter().all(|stage| !stage.weights.is_empty()));
    }
}

#[test]
fn a_stage_may_hold_only_the_embedding_or_no_weight() {
    let net = Net::new(&[("input_ids", "0")])
        .layer("embed", "x = Gather table:9x4 input_ids")
        .layer("bare", "x = Tanh x")
        .layer("head", "x = MatMul x w:4x9");
    let project = Project::new(&net.file(), &tokens(8, 9)).with(&["loss.kind=causal_lm"]);
    project.learn_cut_at(&["bare", "head", "loss"]).assert_same_as(&project.learn(&[]));
}

#[test]
fn a_model_that_mixes_rows_says_so_at_any_micro_batch_size() {
    let net = tower(1).layer("centre", "mean = ReduceMean x [0]; x = Sub x mean");
    let project = Project::new(&net.file(), &classified(8));
    assert_eq!(project.plan(&["pipeline.stages=2"])["micro_batch_size"], 4);
    for rows in ["train.micro_batch_size=1", "train.micro_batch_size=2"] {
        let mixer = project.setup(&[rows]).unwrap().mixer.map(|origin| origin.node);
        assert_eq!(mixer.as_deref(), Some("/centre/ReduceMean_3"), "{rows}");
    }
    project.assert_refused(&["train.micro_batch_size=3"], &["/centre/ReduceMean_3", "mixes rows"]);
}
