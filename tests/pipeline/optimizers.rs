//! Adam, LAMB and Muon against their formulas, which are worked here in f64 on whole tensors.

use std::collections::BTreeMap;

use ndarray::{Array1, Array2};
use troupe::tensor::{Stored, Tensor};

use crate::learn::{Weights, weights};
use crate::net::{Net, floats, integers};
use crate::project::Project;

const KINDS: [&str; 3] = ["adam", "lamb", "muon"];
const STEPS: usize = 3;
const RATE: f64 = 0.02;
const DECAY: f64 = 0.1;

/// The weights that Muon orthogonalises: not the embedding, nor the head.
const HIDDEN: [&str; 5] = ["a.tied", "b.q.w", "b.k.w", "c.wide", "c.narrow"];

/// With a weight on the first stage and the last, siblings that lie end to end, and padded matrices.
fn project() -> Project {
    let sibling = |x| format!("t = Transpose w:5x5; {x} = MatMul x t; {x} = Add {x} b:5");
    let net = Net::new(&[("ids", "0")])
        .layer("a", "x = Gather table:9x6 ids; x = MatMul x tied:6x5; x = Tanh x")
        .layer("b.q", &sibling("q"))
        .layer("b.k", &sibling("k"))
        .layer("c", "x = Mul q k; x = MatMul x wide:5x257; x = Tanh x; x = MatMul x narrow:257x5")
        .layer("d", "x = Gemm x tied transB=1; x = Tanh x; x = MatMul x head:6x4; x = Add x b:4");
    let columns = [("ids", integers("ids", &[32], 9)), ("labels", integers("labels", &[32], 4))];
    let project = Project::new(&net.file(), &columns);
    project.with(&["train.batch_size=32", "loss.kind=cross_entropy", "optimizer.lr=0.02"])
}

fn settings(kind: &str) -> [String; 3] {
    [
        format!("optimizer.kind={kind}"),
        format!("optimizer.weight_decay={DECAY}"),
        "optimizer.eps=1e-6".into(),
    ]
}

/// The gradients at these weights, from one step of SGD at a rate that drowns the weights' rounding.
fn gradients(project: &Project, at: &Weights) -> Weights {
    const LARGE: f64 = 65536.0;
    let model = troupe::model::onnx::OnnxModel::open(&project.path("model.onnx")).unwrap();
    let stored = |(name, values): (&String, &Vec<f64>)| {
        let values = Array1::from_iter(values.iter().map(|&x| x as f32));
        let values = values.into_shape_with_order(model.weights()[name].shape()).unwrap();
        (name.clone(), Stored::encode(&Tensor::F32(values)))
    };
    model.write(&at.iter().map(stored).collect(), &project.path("at.onnx")).unwrap();
    let rate = format!("optimizer.lr={LARGE}");
    let mut updates = project.learn(&["model.path=at.onnx", "train.steps=1", &rate]).updates();
    updates.values_mut().flatten().for_each(|x| *x /= -LARGE);
    updates
}

fn norm<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    values.into_iter().map(|x| x * x).sum::<f64>().sqrt()
}

fn newton_schulz(x: Array2<f64>) -> Array2<f64> {
    if x.nrows() > x.ncols() {
        return newton_schulz(x.reversed_axes()).reversed_axes();
    }
    (0..5).fold(&x / norm(&x).max(1e-7), |x, _| {
        let a = x.dot(&x.t());
        3.4445 * &x + (-4.7750 * &a + 2.0315 * a.dot(&a)).dot(&x)
    })
}

/// `adjust` gives Muon's factor for a matrix's rows and columns.
fn reference(project: &Project, kind: &str, adjust: fn(f64, f64) -> f64) -> Weights {
    let first = project.weights("model.onnx");
    let (mut all, mut states) = (weights(&first), BTreeMap::new());
    for t in 1..=STEPS as i32 {
        for (name, g) in gradients(project, &all) {
            let (w, g) = (Array1::from(all[&name].clone()), Array1::from(g));
            let (u, v) = states.entry(name.clone()).or_insert((0.0 * &g, 0.0 * &g));
            let g = if kind == "adam" { g + DECAY * &w } else { g };
            let is_hidden = kind == "muon" && HIDDEN.contains(&&*name);
            let share = if is_hidden { 0.95 } else { 0.9 };
            (*u, *v) = (share * &*u + (1.0 - share) * &g, 0.999 * &*v + 0.001 * &g * &g);
            let corrected = &*u / (1.0 - 0.9f64.powi(t));
            let adam = corrected / ((&*v / (1.0 - 0.999f64.powi(t))).sqrt() + 1e-6);
            let direction = match (kind, first[&name].shape()) {
                ("adam", _) => adam,
                ("lamb", _) => {
                    let d = &*u / (v.sqrt() + 1e-6) + DECAY * &w;
                    norm(&w) / norm(&d) * d
                }
                (_, &[r, c]) if is_hidden => {
                    let x = (0.05 * &g + 0.95 * &*u).into_shape_with_order((r, c)).unwrap();
                    adjust(r as f64, c as f64) * Array1::from_iter(newton_schulz(x)) + DECAY * &w
                }
                _ => adam + DECAY * &w,
            };
            all.insert(name, (w - RATE * direction).to_vec());
        }
    }
    all
}

/// Each weight must lie within this `share` of its whole update.
#[track_caller]
fn assert_near(project: &Project, got: &Weights, want: &Weights, share: f64) {
    let distance = |a: &[f64], b: &[f64]| norm(&(Array1::from(a.to_vec()) - ndarray::aview1(b)));
    for (name, first) in weights(&project.weights("model.onnx")) {
        let off = distance(&got[&name], &want[&name]) / distance(&want[&name], &first);
        assert!(off < share, "`{name}` is off by {off:e} of its update");
    }
}

fn original(rows: f64, columns: f64) -> f64 {
    (rows / columns).max(1.0).sqrt()
}

fn each_follows_its_formula(device: &str) {
    let project = project();
    for kind in KINDS {
        let (want, own) = (reference(&project, kind, original), settings(kind));
        for stages in ["pipeline.stages=1", "pipeline.stages=3"] {
            let got = project.learn(&[&own[0], &own[1], &own[2], stages, device]);
            assert_near(&project, &got.weights, &want, 1e-3);
        }
    }
}

#[test]
fn each_follows_its_formula_across_cuts() {
    each_follows_its_formula("pipeline.devices=['cpu']");
}

#[test]
#[ignore = "needs a GPU"]
fn each_follows_its_formula_across_cuts_on_a_gpu() {
    each_follows_its_formula("pipeline.devices=['cuda:0']");
}

#[test]
fn muon_can_match_adamws_size_of_step() {
    let (project, own) = (project(), settings("muon"));
    let want = reference(&project, "muon", |rows, columns| 0.2 * rows.max(columns).sqrt());
    let got = project.learn(&[&own[0], &own[1], &own[2], "optimizer.adjust_lr_fn=match_rms_adamw"]);
    assert_near(&project, &got.weights, &want, 1e-3);
}

/// Each step's loss is computed from the narrow copy that the update before it wrote.
fn narrow_losses_follow_wide_ones(device: &str, precision: &str) {
    let project = project().with(&[device, "pipeline.stages=2", "train.steps=4"]);
    for kind in KINDS.map(|kind| format!("optimizer.kind={kind}")) {
        let [wide, narrow] = [&[&*kind][..], &[&kind, precision]].map(|x| project.learn(x).steps);
        let fall = wide[0].loss - wide[3].loss;
        for (wide, narrow) in wide.iter().zip(narrow) {
            assert!((wide.loss - narrow.loss).abs() < 0.1 * fall, "{kind}: {wide:?} {narrow:?}");
        }
    }
}

#[test]
fn each_renews_the_narrow_copy() {
    narrow_losses_follow_wide_ones("pipeline.devices=['cpu']", "train.precision=bf16");
}

#[test]
#[ignore = "needs a GPU"]
fn each_renews_the_narrow_copy_on_a_gpu() {
    narrow_losses_follow_wide_ones("pipeline.devices=['cuda:0']", "train.precision=bf16");
}

#[test]
fn each_resumes_on_another_split() {
    let project = project().with(&["train.micro_batch_size=8", "train.steps=4"]);
    for (kind, schedule) in
        [("adam", "1f1b"), ("lamb", "async"), ("muon", "1f1b"), ("muon", "async")]
    {
        let (run, schedule) =
            (format!("{kind}-{schedule}"), format!("pipeline.schedule='{schedule}'"));
        let own = settings(kind);
        let on = |stages| [&*own[0], &own[1], &own[2], &schedule, stages];
        project.troupe(
            &format!("train job.toml --out {run} --stop-after 2"),
            &on("pipeline.stages=3"),
        );
        project.troupe(&format!("train job.toml --out {run}"), &on("pipeline.stages=2"));
        let got = weights(&project.weights(&format!("{run}/model.onnx")));
        assert_near(&project, &got, &project.learn(&on("pipeline.stages=1")).weights, 1e-3);
    }
    let saved = project.checkpoint("muon-1f1b");
    for name in project.weights("model.onnx").keys() {
        assert!(saved.contains_key(&format!("muon_first_moment/{name}")));
        let has_second = saved.contains_key(&format!("muon_second_moment/{name}"));
        assert_eq!(has_second, !HIDDEN.contains(&&**name), "{name}");
    }
}

#[test]
fn lamb_moves_a_weight_of_zeros_by_its_plain_direction() {
    let net = Net::of_x().weight("b", "[0., 0.]").layer("h", "x = Add x b");
    let columns = [("x", floats("x", &[4, 2])), ("labels", integers("labels", &[4], 2))];
    let learned =
        Project::new(&net.file(), &columns).learn(&["optimizer.kind=lamb", "train.steps=1"]);
    let want = 0.1 * 0.1 / 0.001f64.sqrt();
    assert!(learned.weights["b"].iter().all(|x| (x.abs() / want - 1.0).abs() < 0.01));
}
