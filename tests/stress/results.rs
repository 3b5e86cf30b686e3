//! What a run leaves in its folder, and whether two runs left the same.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::Value;
use troupe::run::RunFolder;
use troupe::tensor::file::Tensors;
use troupe::tensor::{Stored, Tensor};

use crate::project::Project;

pub struct Results {
    /// Without their times.
    pub steps: Vec<Value>,
    pub evaluations: Vec<Value>,
    /// The weights and the optimizer's state, from the newest checkpoint.
    pub state: Tensors,
    pub model: Option<Vec<u8>>,
}

impl Project {
    pub fn results(&self, run: &str) -> Results {
        let mut steps = self.log(&format!("{run}/metrics.jsonl"));
        steps.iter_mut().for_each(|line| line["step_seconds"] = Value::Null);
        Results {
            steps,
            evaluations: self.log(&format!("{run}/eval.jsonl")),
            state: self.checkpoint(run),
            model: fs::read(self.path(run).join("model.onnx")).ok(),
        }
    }

    /// The results of the job when nothing happens to it.
    pub fn undisturbed(&self, settings: &[&str]) -> Results {
        self.train("undisturbed", settings);
        self.results("undisturbed")
    }

    pub fn saved_steps(&self, run: &str) -> Vec<u64> {
        RunFolder::new(self.path(run)).steps().unwrap()
    }

    /// A folder and all that is below it, with each one's time and content.
    pub fn files(&self, folder: &str) -> BTreeMap<PathBuf, (SystemTime, Vec<u8>)> {
        let (root, mut files) = (self.path(folder), BTreeMap::new());
        let mut pending = vec![root.clone()];
        while let Some(path) = pending.pop() {
            let (time, bytes) = (path.metadata().unwrap().modified().unwrap(), fs::read(&path));
            files.insert(
                path.strip_prefix(&root).unwrap().into(),
                (time, bytes.unwrap_or_default()),
            );
            pending.extend(fs::read_dir(path).into_iter().flatten().map(|x| x.unwrap().path()));
        }
        files
    }

    /// The half-written files and folders below `folder`.
    pub fn partial_files(&self, folder: &str) -> Vec<PathBuf> {
        let is_partial = |path: &Path| path.to_string_lossy().contains(".partial-");
        self.files(folder).into_keys().filter(|path| is_partial(path)).collect()
    }

    pub fn remove(&self, folder: &str) {
        fs::remove_dir_all(self.path(folder)).unwrap();
    }
}

impl Results {
    /// Bit for bit. `case` says which of a test's cases this is.
    #[track_caller]
    pub fn assert_identical(&self, expected: &Self, case: impl std::fmt::Debug) {
        assert_eq!(self.steps.len(), expected.steps.len(), "{case:?}");
        self.steps.iter().zip(&expected.steps).for_each(|(a, b)| assert_eq!(a, b, "{case:?}"));
        assert_eq!(self.evaluations, expected.evaluations, "{case:?}");
        assert!(self.state == expected.state, "the checkpoints differ: {case:?}");
        assert!(self.model == expected.model, "the models differ: {case:?}");
    }

    /// To rounding. Returns the largest relative difference in a loss or a tensor.
    #[track_caller]
    pub fn assert_close(&self, expected: &Self) -> f64 {
        let mut worst = assert_close_losses(&self.steps, &expected.steps);
        worst = worst.max(assert_close_losses(&self.evaluations, &expected.evaluations));
        assert!(self.state.keys().eq(expected.state.keys()));
        for (name, want) in &expected.state {
            let size = values(want).iter().map(|x| x * x).sum::<f64>().sqrt();
            let share = distance(&self.state[name], want) / size;
            assert!(share < 1e-3, "`{name}` differs by {share} of its size");
            worst = worst.max(share);
        }
        worst
    }
}

/// The lines are for the same steps. Returns the largest relative difference.
#[track_caller]
pub fn assert_close_losses(lines: &[Value], expected: &[Value]) -> f64 {
    assert_eq!(lines.len(), expected.len());
    let difference = |(got, want): (&Value, &Value)| {
        let share = (got["loss"].as_f64().unwrap() / want["loss"].as_f64().unwrap() - 1.0).abs();
        assert!(got["step"] == want["step"] && share < 1e-4, "{got} is not {want}");
        share
    };
    lines.iter().zip(expected).map(difference).fold(0.0, f64::max)
}

pub fn values(tensor: &Stored) -> Vec<f64> {
    let Tensor::F32(array) = tensor.decode() else { panic!("{tensor:?} is not of floats") };
    array.iter().map(|&x| x.into()).collect()
}

pub fn distance(a: &Stored, b: &Stored) -> f64 {
    assert_eq!(a.shape(), b.shape());
    values(a).iter().zip(values(b)).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}
