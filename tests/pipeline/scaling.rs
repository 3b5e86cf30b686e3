//! f16, and the loss scale that goes with it.

use crate::file::stored;
use crate::learn::{Learned, numbers};
use crate::net::{Layout, Net, classified, floats, tokens, tower, transformer};
use crate::project::Project;

const CPU: &str = "pipeline.devices=['cpu']";
const GPU: &str = "pipeline.devices=['cuda:0']";
const F16: &str = "train.precision=f16";
const ASYNC: &str = "pipeline.schedule=async";

/// Each step's scale as a power of two, negated if the step was skipped.
fn scales(learned: &Learned) -> Vec<i32> {
    let signed = |(skipped, power): (bool, i32)| if skipped { -power } else { power };
    learned
        .steps
        .iter()
        .map(|x| signed((x.skipped, x.loss_scale.unwrap().ilog2() as i32)))
        .collect()
}

#[track_caller]
fn assert_same_updates(got: &Learned, want: &Learned) {
    let (got, want) = (got.updates(), want.updates());
    let size = want.values().flatten().map(|x| x * x).sum::<f64>().sqrt();
    for (name, want) in want {
        let off = got[&name].iter().zip(&want).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
        assert!(off < 5e-3 * size, "`{name}` is off by {off:e}, where all moved by {size:e}");
    }
}

/// Every step has the same batch. The first layer's output has a gradient that overflows at the
/// first scales, while the second stage sees nothing wrong.
fn steep() -> Project {
    let net = Net::of_x()
        .layer("a", "x = MatMul x w:4x4; x = Mul x 0.001")
        .layer("b", "x = MatMul x w:4x4; x = Mul x 10.")
        .layer("c", "x = MatMul x w:4x4; x = Mul x 10.")
        .layer("d", "x = MatMul x w:4x4; x = Mul x 10.")
        .layer("e", "x = MatMul x w:4x4");
    let project = Project::new(&net.file(), &classified(4));
    project.with(&["pipeline.stages=2", "train.micro_batch_size=2", "optimizer.momentum=0.5"])
}

fn overflows_are_skipped_until_the_scale_fits(device: &str) {
    let project = steep().with(&[device, "optimizer.warmup_steps=2", "optimizer.clip_norm=0.1"]);
    let narrow = project.learn(&[F16, "train.steps=10"]);
    let skips = narrow.steps.iter().take_while(|step| step.skipped).count() as i32;
    assert!((2..7).contains(&skips), "{:?}", scales(&narrow));
    let want = (0..10).map(|step| if step < skips { step - 16 } else { 16 - skips });
    assert_eq!(scales(&narrow), Vec::from_iter(want));

    // The skipped steps moved no weight, no momentum and no rate.
    let wide = project.learn(&[&format!("train.steps={}", 10 - skips)]);
    assert_same_updates(&narrow, &wide);
    for (got, want) in narrow.steps[skips as usize..].iter().zip(&wide.steps) {
        assert!(got.lr == want.lr && (got.grad_norm / want.grad_norm - 1.0).abs() < 0.01);
    }

    // Under `async` each scale serves two steps, since the second has begun before the update decision.
    let ahead = project.learn(&[F16, ASYNC, &format!("train.steps={}", 2 * skips + 4)]);
    let want = (0..skips).flat_map(|halvings| [halvings - 16; 2]).chain([16 - skips; 4]);
    assert_eq!(scales(&ahead), Vec::from_iter(want));
    assert_same_updates(&ahead, &project.learn(&[ASYNC, "train.steps=4"]));
}

#[test]
fn an_overflow_skips_the_step_on_every_stage_and_halves_the_scale() {
    overflows_are_skipped_until_the_scale_fits(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn an_overflow_skips_the_step_on_every_stage_of_a_gpu() {
    overflows_are_skipped_until_the_scale_fits(GPU);
}

#[test]
fn a_run_that_is_stopped_while_the_scale_falls_goes_on_with_the_same_scales() {
    for schedule in ["pipeline.schedule=zero_bubble", ASYNC] {
        let project = steep().with(&[F16, schedule, "train.steps=16"]);
        project.troupe("train job.toml --out straight", &[]);
        for stop in ["--stop-after 1", "--stop-after 2", "--stop-after 3", ""] {
            project.troupe(format!("train job.toml --out paused {stop}").trim(), &[]);
        }
        let [paused, straight] = ["paused", "straight"].map(|run| {
            let lines = project.log(&format!("{run}/metrics.jsonl"));
            Vec::from_iter(lines.iter().map(|line| line["loss_scale"].as_u64().unwrap()))
        });
        assert_eq!(paused, straight);
        assert!(project.checkpoint("paused") == project.checkpoint("straight"));
    }
}

#[test]
fn overflows_end_the_run_only_at_the_lowest_scale() {
    let net = tower(1).layer("big", "x = Mul x 1e9; x = MatMul x w:4x4");
    let project = Project::new(&net.file(), &classified(4)).with(&[F16, "pipeline.stages=2"]);
    let short = project.troupe("train job.toml --out short", &["train.steps=16"]);
    assert!(short.stderr.contains("warning: no step made an update"), "{}", short.stderr);
    let long = project.attempt("train job.toml --out long", &["train.steps=99"]);
    assert_eq!(long.status, Some(1));
    for words in ["for 10 steps in a row, up to step 26", "`big`"] {
        assert!(long.stderr.contains(words), "{}", long.stderr);
    }
}

#[test]
fn the_scale_keeps_gradients_that_f16_would_lose() {
    let net = tower(2).layer("faint", "x = MatMul x w:4x4; x = Mul x 1e-7");
    let project = Project::new(&net.file(), &classified(4));
    let project = project.with(&["optimizer.lr=1e6", "train.steps=1", "pipeline.stages=3"]);
    let [narrow, wide] =
        [&[F16][..], &[]].map(|x| project.learn(x).updates().remove("h.1.w").unwrap());
    let largest = wide.iter().fold(0.0, |largest, x| x.abs().max(largest));
    assert!(largest > 1e-3 && narrow.iter().zip(wide).all(|(a, b)| (a - b).abs() < 0.02 * largest));
}

#[test]
fn a_row_that_a_finite_mask_hides_whole_stays_finite() {
    let nodes = "s = MatMul x w:4x4; bias = Where mask 0. -3.4028234e38; s = Add s bias
        p = Softmax s; x = MatMul p v:4x4";
    let net = Net::new(&[("x", "0."), ("mask", "true")]).layer("h", nodes);
    let mask =
        stored(&format!("{:?}", [[true; 4], [false; 4], [true, false, true, false], [true; 4]]));
    let columns = [("x", floats("x", &[4, 4])), ("mask", mask), ("labels", stored("[0, 1, 2, 3]"))];
    let project = Project::new(&net.file(), &columns);
    let [narrow, wide] = [&[F16][..], &[]].map(|settings| project.learn(settings));
    assert_same_updates(&narrow, &wide);
    assert_ne!(narrow.weights["h.w"], numbers(&project.weights("model.onnx")["h.w"]));
}

fn a_transformer_follows_f32(device: &str) {
    let project = Project::new(&transformer(300, Layout::BatchFirst).file(), &tokens(8, 300));
    let project = project.with(&[device, "loss.kind=causal_lm", "data.eval=train.safetensors"]);
    let project = project.with(&["model.freeze=['h.0.mlp.*']", "train.micro_batch_size=2"]);
    let wide = project.learn(&[]);
    for split in ["pipeline.stages=1", "pipeline.stages=3"] {
        let narrow = project.learn(&[F16, split, "pipeline.recompute=always"]);
        assert_eq!(scales(&narrow), [16; 3]);
        assert_same_updates(&narrow, &wide);
        assert!(
            (narrow.evaluation.unwrap().loss / wide.evaluation.unwrap().loss - 1.0).abs() < 1e-3
        );
    }
}

#[test]
fn a_transformer_in_f16_follows_f32() {
    a_transformer_follows_f32(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn a_transformer_in_f16_follows_f32_on_a_gpu() {
    a_transformer_follows_f32(GPU);
}

/// The zoo's models may overflow at first, so the step that counts is the first that is not skipped.
fn the_zoo_follows_f32(device: &str) {
    crate::tolerance::for_all(&crate::zoo::CASES, |case| {
        let project = crate::zoo::project(case).with(&[device, "pipeline.stages=2"]);
        let narrow = project.learn(&[F16]).steps;
        let first = narrow.iter().position(|step| !step.skipped).unwrap_or(narrow.len() - 1);
        // At a rate of zero, the steps before it change as little as skipped ones.
        let wide = project.learn(&["optimizer.lr=0", &format!("train.steps={}", first + 1)]).steps;
        let (got, want) = (narrow[first], wide[first]);
        assert!((got.loss / want.loss - 1.0).abs() < 2e-3, "{got:?} {want:?}");
        assert!((got.grad_norm / want.grad_norm - 1.0).abs() < 2e-2, "{got:?} {want:?}");
    });
}

#[test]
fn the_zoo_in_f16_follows_f32() {
    the_zoo_follows_f32(CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn the_zoo_in_f16_follows_f32_on_a_gpu() {
    the_zoo_follows_f32(GPU);
}
