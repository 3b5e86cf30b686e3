//! The size and direction of updates in bf16. AdamW amplifies rounding, so comparing its runs with
//! PyTorch's takes a tolerance that half the learning rate would pass. Here the two halves are held
//! tightly instead: the same models' gradients through SGD, and the update on exact gradients.

use std::fs;

use ndarray::Array2;
use troupe::tensor::{Stored, Tensor};

use crate::learn::{Learned, Weights, numbers};
use crate::net::{Net, integers};
use crate::project::Project;
use crate::tolerance::for_all;

const CPU: &str = "pipeline.devices=['cpu']";
const GPU: &str = "pipeline.devices=['cuda:0']";
const BF16: &str = "train.precision=bf16";

/// The cases that have AdamW or BatchNorm.
const LOOSELY_COMPARED: [&str; 7] = [
    "zoo/mlp",
    "zoo/llama",
    "zoo/lstm",
    "zoo/unet",
    "zoo/resnet",
    "hub/cases/llama3_v5",
    "hub/cases/lora_qwen2",
];

/// A step of SGD on a case, through two stages.
fn descend(case: &str, settings: &[&str]) -> Learned {
    let (project, folder) = (Project::empty(), format!("tests/{case}"));
    for path in glob::glob(&format!("{folder}/**/*.*")).unwrap().map(Result::unwrap) {
        let name = path.strip_prefix(&folder).unwrap().to_str().unwrap();
        project.write(name, fs::read(&path).unwrap());
    }
    let sgd = ["optimizer={ kind = 'sgd', lr = 0.1 }", "train.steps=1", "pipeline.stages=2"];
    project.learn(&[&sgd, settings].concat())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The reference is troupe's own f32 run, which other tests hold within 1% of PyTorch's.
fn sgd_in_bf16_follows_f32(device: &str) {
    for_all(&LOOSELY_COMPARED, |case| {
        let want = descend(case, &[CPU]).updates();
        let got = descend(case, &[device, BF16]).updates();
        let whole = |updates: &Weights| Vec::from_iter(updates.values().flatten().copied());
        let (all_got, all_wanted) = (whole(&got), whole(&want));
        let errors = Vec::from_iter(all_got.iter().zip(&all_wanted).map(|(a, b)| a - b));
        let squares = dot(&all_wanted, &all_wanted);
        let error = (dot(&errors, &errors) / squares).sqrt();
        assert!(error < 0.3, "the update is off by {error:.2}");
        // Rounding is mostly at right angles to the update, so its length along that is tighter.
        let length = dot(&all_got, &all_wanted) / squares;
        assert!((length - 1.0).abs() < 0.05, "the model moved {length:.2} times as far");
        // A tensor whose true gradient is about zero has only rounding, and is left out.
        for (name, want) in want.iter().filter(|(_, x)| dot(x, x) > 1e-8 * squares) {
            let length = dot(&got[name], want) / dot(want, want);
            assert!((length - 1.0).abs() < 0.3, "`{name}` moved {length:.2} times as far");
        }
    });
}

#[test]
fn gradients_in_bf16_follow_f32() {
    sgd_in_bf16_follows_f32(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_in_bf16_follow_f32_on_a_gpu() {
    sgd_in_bf16_follows_f32(GPU);
}

/// With the loss `x·w` on one row a step, each step's gradient is its row, which bf16 holds exactly.
fn the_update_follows_its_formula(device: &str) {
    // More weights than one block of threads takes, and not a multiple of a vector's width.
    const WEIGHTS: usize = 70_001;
    const STEPS: usize = 4;
    const RATE: f64 = 0.02;
    const DECAY: f64 = 0.1;
    const CLIP: f64 = 100.0;
    let draws = numbers(&integers("x", &[STEPS, WEIGHTS], 33));
    let gradients = Vec::from_iter(draws.iter().map(|x| (x - 16.0) / 8.0));
    let x = Array2::from_shape_vec((STEPS, WEIGHTS), gradients.iter().map(|&x| x as f32).collect());
    let nodes = format!("x = MatMul x w:{WEIGHTS}x1; x = ReduceMean x keepdims=0");
    let model = Net::of_x().layer("h", &nodes).file();
    let project =
        Project::new(&model, &[("x", Stored::encode(&Tensor::F32(x.unwrap().into_dyn())))]);
    let first = numbers(&project.weights("model.onnx")["h.w"]);

    for kind in ["'adamw'", "'sgd', momentum = 0.9"] {
        let mut want = first.clone();
        let mut moments = vec![[0.0; 2]; WEIGHTS];
        for (step, row) in (1..).zip(gradients.chunks(WEIGHTS)) {
            let clip = CLIP / dot(row, row).sqrt();
            for ((w, [u, v]), g) in want.iter_mut().zip(&mut moments).zip(row) {
                let g = g * clip;
                let direction = if kind == "'adamw'" {
                    *u = 0.9 * *u + 0.1 * g;
                    *v = 0.999 * *v + 0.001 * g * g;
                    let spread = (*v / (1.0 - 0.999f64.powi(step))).sqrt();
                    *u / (1.0 - 0.9f64.powi(step)) / (spread + 1e-8) + DECAY * *w
                } else {
                    *u = 0.9 * *u + g + DECAY * *w;
                    *u
                };
                *w -= RATE * direction;
            }
        }
        let optimizer = format!(
            "optimizer={{ kind = {kind}, lr = {RATE}, weight_decay = {DECAY}, clip_norm = {CLIP} }}"
        );
        let steps = format!("train.steps={STEPS}");
        let got = project.learn(&[device, BF16, &optimizer, &steps, "train.batch_size=1"]).weights;
        let gaps = got["h.w"].iter().zip(&want).map(|(got, want)| (got - want).abs());
        let gap = gaps.max_by(f64::total_cmp).unwrap();
        assert!(gap < 1e-4 * RATE, "{kind}: a weight is off by {gap:e}");
    }
}

#[test]
fn the_update_in_bf16_follows_its_formula() {
    the_update_follows_its_formula(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn the_update_in_bf16_follows_its_formula_on_a_gpu() {
    the_update_follows_its_formula(GPU);
}
