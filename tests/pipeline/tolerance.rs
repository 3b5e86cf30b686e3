//! How near a run must come to PyTorch's, as in `tests/zoo/check.py`.

use std::panic::{RefUnwindSafe, catch_unwind};

use rayon::prelude::*;
use serde_json::Value;

use crate::project::Project;

/// Results, each with the share of its tolerance that it uses.
pub type Shares = Vec<(String, f64)>;

pub struct Tolerance {
    pub loss: f64,
    grad_norm: f64,
    /// Of the L2 norm of a tensor's whole update.
    update: f64,
    /// What rounding alone does to each element of a tensor whose true gradient is zero.
    noise: f64,
}

impl Tolerance {
    const F32: Self = Self { loss: 1e-4, grad_norm: 1e-3, update: 1e-2, noise: 0.0 };
    const BF16: Self = Self { loss: 2e-2, grad_norm: 5e-2, update: 0.3, noise: 5e-5 };
    /// AdamW and BatchNorm both divide by what may be small.
    const BF16_AMPLIFIED: Self = Self { loss: 8e-2, grad_norm: 0.2, update: 0.9, noise: 5e-5 };
    const FLOOR: f64 = 1e-6;

    pub fn of(project: &Project, in_bf16: bool) -> Self {
        let model = std::fs::read(project.path("model.onnx")).unwrap_or_default();
        let has_batch_norm = String::from_utf8_lossy(&model).contains("BatchNormalization");
        match (in_bf16, has_batch_norm || project.read("job.toml").contains("adamw")) {
            (false, _) => Self::F32,
            (true, false) => Self::BF16,
            (true, true) => Self::BF16_AMPLIFIED,
        }
    }

    /// For the five steps in the folder `run`.
    pub fn of_steps(&self, project: &Project, expected: &Value) -> Shares {
        let lines = project.log("run/metrics.jsonl");
        assert_eq!(Vec::from_iter(lines.iter().map(|x| x["step"].clone())), [1, 2, 3, 4, 5]);
        let mut shares = Vec::new();
        for (key, relative) in [("loss", self.loss), ("grad_norm", self.grad_norm)] {
            for (line, want) in lines.iter().zip(expected[key].as_array().unwrap()) {
                let ratio = line[key].as_f64().unwrap_or(f64::NAN) / want.as_f64().unwrap();
                shares.push((format!("{key} {}", line["step"]), (ratio - 1.0).abs() / relative));
            }
        }
        shares
    }

    /// The [`distance`] from `want` at which a tensor that began as `old` may end.
    pub fn of_tensor(&self, old: &[f32], want: &[f32]) -> f64 {
        let root = (want.len() as f64).sqrt();
        (self.update * distance(want, old) + Self::FLOOR * root).max(self.noise * root)
    }
}

/// The L2 distance.
pub fn distance(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
}

pub fn assert_within(mut shares: Shares) {
    shares.retain(|(_, share)| share.is_nan() || *share > 1.0);
    assert!(shares.is_empty(), "these use more than their tolerance: {shares:.2?}");
}

/// Each case with each variant. With `TROUPE_QUICK` set, only enough pairs to use every case and
/// every variant, since a GPU is slow to start many processes.
pub fn pairs<C: Copy, V: Copy>(cases: &[C], variants: &[V]) -> Vec<(C, V)> {
    if std::env::var_os("TROUPE_QUICK").is_some() {
        let pair = |index: usize| (cases[index % cases.len()], variants[index % variants.len()]);
        return (0..cases.len().max(variants.len())).map(pair).collect();
    }
    variants.iter().flat_map(|&x| cases.iter().map(move |&case| (case, x))).collect()
}

/// Checks every item, in parallel, and fails with all those that failed.
pub fn for_all<T>(items: &[T], check: impl Fn(&T) + Sync + RefUnwindSafe)
where
    T: std::fmt::Debug + Sync + RefUnwindSafe,
{
    let failure = |item| {
        let cause = catch_unwind(|| check(item)).err()?;
        Some(format!("{item:?}: {}", cause.downcast_ref::<String>().map_or("", String::as_str)))
    };
    // Each item may start processes with a CUDA context each, and several tests share one GPU.
    let at_once = std::thread::available_parallelism().unwrap().get().min(4);
    let threads = rayon::ThreadPoolBuilder::new().num_threads(at_once).build().unwrap();
    let failures: Vec<_> = threads.install(|| items.par_iter().filter_map(failure).collect());
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
}
