//! Training through the library, which is quicker than the binary and gives the weights directly.

use std::collections::BTreeMap;

use troupe::graph::{Array, Mode, evaluate};
use troupe::job::{JobSource, Override};
use troupe::model::onnx::OnnxModel;
use troupe::observe::Metrics;
use troupe::run::{EvalRecord, StepRecord};
use troupe::runtime::Start;
use troupe::tensor::{Scalar, Stored, file};
use troupe::train::{Engine, Setup};

use crate::file::{Feed, import};
use crate::project::Project;

pub type Weights = BTreeMap<String, Vec<f64>>;

pub struct Learned {
    pub steps: Vec<StepRecord>,
    /// Those that were trained.
    pub weights: Weights,
    pub evaluation: Option<EvalRecord>,
    pub setup: Setup,
}

pub fn numbers(stored: &Stored) -> Vec<f64> {
    stored.decode().to_scalars().iter().map(|x| x.as_f64()).collect()
}

pub fn weights(tensors: &file::Tensors) -> Weights {
    tensors.iter().map(|(name, stored)| (name.clone(), numbers(stored))).collect()
}

/// The settings for a split by hand, with all stages on `device`.
pub fn cut_at(device: &str, names: &[impl AsRef<str>]) -> [String; 2] {
    let stage = |name: &str| format!("{{ device = '{device}', starts_at = '{name}' }}");
    let later: Vec<_> = names.iter().map(|name| stage(name.as_ref())).collect();
    ["pipeline={}".into(), format!("stage=[{{ device = '{device}' }}, {}]", later.join(", "))]
}

#[track_caller]
pub fn assert_close(got: f64, want: f64) {
    assert!((got - want).abs() <= 2e-5 * want.abs() + 1e-6, "{got} should be {want}");
}

impl Project {
    pub fn setup(&self, settings: &[impl AsRef<str>]) -> miette::Result<Setup> {
        let parse = |setting: &str| setting.parse::<Override>().unwrap();
        let overrides: Vec<_> = settings.iter().map(|setting| parse(setting.as_ref())).collect();
        let job = JobSource::file(self.path("job.toml")).with(overrides).load()?.resolve()?;
        let placement = job.placement()?;
        Ok(job.plan(&placement)?.setup)
    }

    /// A column of all the training rows, as evaluation would see it.
    #[track_caller]
    pub fn column(&self, settings: &[&str], name: &str) -> Vec<f64> {
        let overrides = Vec::from_iter(settings.iter().map(|x| x.parse::<Override>().unwrap()));
        let job = JobSource::file(self.path("job.toml")).with(overrides).load().unwrap();
        let job = job.resolve().unwrap();
        let data = &job.problem().training;
        let values = data.gather(name, &Vec::from_iter(0..data.rows()), None).unwrap();
        numbers(&Stored::encode(&values))
    }

    #[track_caller]
    pub fn learn(&self, settings: &[&str]) -> Learned {
        Learned::from(self.setup(settings).unwrap())
    }

    #[track_caller]
    pub fn learn_cut_at(&self, names: &[&str]) -> Learned {
        Learned::from(self.setup(&cut_at("cpu", names)).unwrap())
    }

    /// Takes one step of SGD on all the data, and checks the loss and each weight's gradient against
    /// `loss` of the model's output, as the f64 evaluator gives it for the whole batch at once.
    #[track_caller]
    pub fn assert_descends(&self, settings: &[&str], loss: impl Fn(&Array) -> f64) {
        let arrays = |tensors: &file::Tensors| -> Feed {
            tensors.iter().map(|(name, x)| (name.clone(), x.decode().to_scalars())).collect()
        };
        let model = OnnxModel::open(&self.path("model.onnx")).unwrap();
        let mut leaves = arrays(&file::read(&self.path("train.safetensors")).unwrap());
        let batch = format!("train.batch_size={}", leaves.values().next().unwrap().shape()[0]);
        let graph = import(&model, &leaves, "y", Mode::Evaluation).unwrap();
        leaves.extend(arrays(model.weights()));

        let learned =
            self.learn(&[&[&*batch, "train.steps=1", "optimizer.lr=1"], settings].concat());
        assert_close(learned.steps[0].loss, loss(&evaluate(&graph, &leaves)["y"]));
        for (name, before) in weights(model.weights()) {
            let step: Vec<_> =
                before.iter().zip(&learned.weights[&name]).map(|(a, b)| a - b).collect();
            // Along the step itself, and along a direction that owes nothing to it.
            for direction in [step.clone(), numbers(&crate::net::floats("way", &[step.len()]))] {
                let loss_at = |distance: f64| {
                    let mut leaves = leaves.clone();
                    for (x, way) in leaves.get_mut(&name).unwrap().iter_mut().zip(&direction) {
                        *x = Scalar::Float(x.as_f64() + distance * way);
                    }
                    loss(&evaluate(&graph, &leaves)["y"])
                };
                let want = (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6;
                let got: f64 = step.iter().zip(&direction).map(|(a, b)| a * b).sum();
                assert!(
                    (got - want).abs() <= 1e-3 * want.abs() + 2e-6,
                    "{name}: {got}, not {want}"
                );
            }
        }
    }
}

impl From<Setup> for Learned {
    fn from(setup: Setup) -> Self {
        let metrics = Metrics::unobserved(&setup.plan).unwrap();
        let trainer = Engine::start(setup.clone(), Start::default(), &metrics).unwrap();
        Self {
            steps: trainer.steps(setup.steps).unwrap(),
            weights: trainer.with_weights(weights).unwrap(),
            evaluation: setup.problem.evaluation.as_ref().map(|x| trainer.evaluate(x).unwrap()),
            setup,
        }
    }
}

impl Learned {
    /// How far training moved each element of each trained weight.
    pub fn updates(&self) -> Weights {
        let initial = |name: &str| numbers(&self.setup.problem.model.weight(name));
        let update = |(name, after): (&String, &Vec<f64>)| {
            (name.clone(), after.iter().zip(initial(name)).map(|(a, b)| a - b).collect())
        };
        self.weights.iter().map(update).collect()
    }

    /// Equal to rounding, in every loss, gradient norm and weight.
    #[track_caller]
    pub fn assert_same_as(&self, other: &Self) {
        assert_eq!(self.steps.len(), other.steps.len());
        for (a, b) in self.steps.iter().zip(&other.steps) {
            assert_eq!(a.skipped, b.skipped);
            if !a.skipped {
                assert_close(a.loss, b.loss);
                assert_close(a.grad_norm, b.grad_norm);
            }
        }
        assert_same_weights(&self.weights, &other.weights);
        if let Some((a, b)) = self.evaluation.as_ref().zip(other.evaluation.as_ref()) {
            assert_close(a.loss, b.loss);
        }
    }
}

#[track_caller]
pub fn assert_same_weights(got: &Weights, want: &Weights) {
    assert_eq!(Vec::from_iter(got.keys()), Vec::from_iter(want.keys()));
    for (name, got) in got {
        let gaps = got.iter().zip(&want[name]).map(|(a, b)| (a - b).abs());
        let gap = gaps.max_by(f64::total_cmp).unwrap();
        assert!(gap < 5e-6, "`{name}` is off by {gap:e}");
    }
}
