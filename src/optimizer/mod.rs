//! Optimizers, as formulas over a stage's flat arenas, so that every device gets them from the
//! compiler. LAMB matches ONNX Runtime's, and the others match PyTorch's.
//!
//! An update works element by element, and is one kernel. LAMB and Muon get only as far as a
//! *direction* that way, and finish tensor by tensor.

mod compact;
mod muon;
mod schedule;
mod settings;

use std::collections::BTreeSet;

use bytemuck::{Pod, Zeroable};
pub use compact::Companded;
pub use muon::Adjustment;
use muon::norm;
pub use schedule::RateSchedule;
use settings::{AdamMoments, Momentum, require};
pub use settings::{
    GroupSettings, MasterFormat, OptimizerKind, RateCurve, Settings, SettingsError, StateFormat,
};

use crate::graph::{Graph, Value};
use crate::names::{Unmatched, any_matches, require_matches};
use crate::tensor::{DType, Format};

/// A job's update rule, with its settings checked. It builds formulas, and holds no state.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    /// The learning rate of the weights in no group, before the schedule's factor.
    pub lr: f64,
    pub schedule: RateSchedule,
    clip_norm: f64,
    kind: OptimizerKind,
    state: StateFormat,
    master: MasterFormat,
    /// The job's groups, and then one for all other weights. Under Muon these are AdamW's, and a copy
    /// of each follows them, for the weights in `matrices`.
    groups: Vec<WeightGroup>,
    /// The weights that Muon orthogonalises. It gives the rest to AdamW.
    matrices: BTreeSet<String>,
}

/// Weights that share a rule, a learning rate and a weight decay.
#[derive(Clone, Debug, PartialEq)]
struct WeightGroup {
    globs: Vec<String>,
    lr: f64,
    weight_decay: f64,
    rule: Rule,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    AdamW(AdamMoments),
    Adam(AdamMoments),
    Lamb(AdamMoments),
    Muon(Momentum, Adjustment),
    Sgd(Momentum),
}

/// The result of the part of an update that works element by element.
pub enum Update<'g> {
    /// The new weights.
    Weights(Value<'g>),
    /// A direction, which [`Optimizer::finish`] turns into new weights.
    Direction(Value<'g>),
}

/// The numbers of an update that change from step to step, and so reach the kernel through memory.
/// A formula sees them as one vector, in the order of these fields.
#[derive(
    Clone, Copy, Debug, PartialEq, Pod, Zeroable, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
#[repr(C)]
pub struct Coefficients {
    /// Turns the summed gradients into their mean, and clips that.
    gradient_factor: f32,
    /// The schedule's factor on the learning rate.
    pace: f32,
    /// Adam's bias corrections of its first and second moments; 1 for other rules.
    bias_corrections: [f32; 2],
    /// What stochastic rounding draws from.
    rounding_key: i64,
}

impl Coefficients {
    /// The index of the rounding key, if the coefficients are read as a vector of i64.
    pub const ROUNDING_KEY: usize = std::mem::offset_of!(Self, rounding_key) / size_of::<i64>();
}

/// The direction in which one weight is to move.
pub struct Direction<'g, 'a> {
    pub values: Value<'g>,
    /// The weight's shape in the model. `values` may be padded with zeros.
    pub shape: &'a [usize],
    /// The type in which products of matrices are taken.
    pub product_dtype: DType,
}

impl Optimizer {
    /// Checks the settings, and takes the default for each key that they leave out.
    pub fn new(settings: &Settings) -> Result<Self, SettingsError> {
        settings.refuse_ignored()?;
        let rule = match settings.kind {
            OptimizerKind::AdamW | OptimizerKind::Muon => {
                Rule::AdamW(settings.moments().checked()?)
            }
            OptimizerKind::Adam => Rule::Adam(settings.moments().checked()?),
            OptimizerKind::Lamb => Rule::Lamb(settings.moments().checked()?),
            OptimizerKind::Sgd => Rule::Sgd(settings.momentum().checked()?),
        };
        let lr = settings.lr.ok_or(SettingsError::NoRate)?;
        let weight_decay = settings.weight_decay();
        let clip_norm = settings.clip_norm.unwrap_or_default();
        let in_range = |key, x: f64| {
            require((x as f32).is_finite() && x >= 0.0, key, "finite in f32, and not negative")
        };
        for (key, x) in [("lr", lr), ("clip_norm", clip_norm), ("weight_decay", weight_decay)] {
            in_range(key, x)?;
        }
        let mut groups = Vec::new();
        for own in &settings.groups {
            let lr = own.lr.unwrap_or(lr);
            let weight_decay = own.weight_decay.unwrap_or(weight_decay);
            require(!own.globs.is_empty(), "group.match", "a list of at least one glob")?;
            in_range("group.lr", lr)?;
            in_range("group.weight_decay", weight_decay)?;
            groups.push(WeightGroup { globs: own.globs.clone(), lr, weight_decay, rule });
        }
        groups.push(WeightGroup { globs: Vec::new(), lr, weight_decay, rule });
        if settings.kind == OptimizerKind::Muon {
            let rule = Rule::Muon(
                settings.momentum().checked()?,
                settings.adjust_lr_fn.unwrap_or_default(),
            );
            groups.extend(groups.clone().into_iter().map(|group| WeightGroup { rule, ..group }));
        }
        let schedule = RateSchedule::new(settings, lr)?;
        Ok(Self {
            lr,
            schedule,
            clip_norm,
            kind: settings.kind,
            state: settings.state,
            master: settings.master,
            groups,
            matrices: BTreeSet::new(),
        })
    }

    /// The optimizer, once it has seen what part each weight plays in the `model`.
    pub fn fitted_to(&self, model: &Graph) -> Self {
        let matrices = (self.kind == OptimizerKind::Muon).then(|| muon::hidden_matrices(model));
        Self { matrices: matrices.unwrap_or_default(), ..self.clone() }
    }

    /// Fails unless each of the groups' globs matches one of the model's `weights`.
    pub fn check_groups(&self, weights: &[&String]) -> Result<(), Unmatched> {
        let check =
            |group: &WeightGroup| require_matches("optimizer.group.match", &group.globs, weights);
        self.groups.iter().try_for_each(check)
    }

    /// The number of the group that `weight` is in. A later group never keeps more state than an earlier one.
    pub fn group_of(&self, weight: &str) -> usize {
        let takes = |group: &WeightGroup| {
            matches!(group.rule, Rule::Muon(..)) == self.matrices.contains(weight)
                && (group.globs.is_empty() || any_matches(&group.globs, weight))
        };
        self.groups.iter().position(takes).expect("one group has no globs")
    }

    /// The names of the tensors of state that the optimizer keeps for a weight. All start at zero.
    pub fn state(&self) -> &'static [&'static str] {
        use OptimizerKind::{Muon, Sgd};
        use StateFormat::{EightBit, F32};
        let names: &[_] = match (self.kind, self.state) {
            // Muon's state has names of its own, since its matrices have no second moment for another
            // optimizer to go on from.
            (Muon, F32) => &["muon_first_moment", "muon_second_moment"],
            (Muon, EightBit) => &["muon_first_moment_8bit", "muon_second_moment_8bit"],
            (Sgd, F32) => &["momentum"],
            (Sgd, EightBit) => &["momentum_8bit"],
            (_, F32) => &["first_moment", "second_moment"],
            (_, EightBit) => &["first_moment_8bit", "second_moment_8bit"],
        };
        &names[..self.states_in(0)]
    }

    pub fn state_format(&self) -> Format {
        match self.state {
            StateFormat::F32 => Format::Plain(DType::F32),
            StateFormat::EightBit => Format::Companded,
        }
    }

    pub fn master_dtype(&self) -> DType {
        match self.master {
            MasterFormat::F32 => DType::F32,
            MasterFormat::Bf16 => DType::Bf16,
        }
    }

    /// Whether an update rounds its results stochastically, to fit a compact format.
    pub fn is_stochastic(&self) -> bool {
        (self.state, self.master) != (StateFormat::F32, MasterFormat::F32)
    }

    /// How many of the tensors of [`Self::state`] the weights of one group have.
    pub fn states_in(&self, group: usize) -> usize {
        match self.groups[group].rule {
            Rule::AdamW(_) | Rule::Adam(_) | Rule::Lamb(_) => 2,
            Rule::Muon(..) => 1,
            Rule::Sgd(momentum) => usize::from(momentum.share > 0.0),
        }
    }

    /// The coefficients of update number `update`, counted from 1. `pace` is the schedule's factor.
    /// The gradients are sums over this number of `targets`, and `norm` is the norm of their mean.
    pub fn coefficients(&self, update: u64, pace: f64, targets: f64, norm: f64) -> Coefficients {
        let clip =
            if self.clip_norm > 0.0 { (self.clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let corrections = match self.groups[0].rule {
            Rule::AdamW(moments) | Rule::Adam(moments) => {
                moments.betas.map(|beta| 1.0 / (1.0 - beta.powf(update as f64)))
            }
            Rule::Lamb(_) | Rule::Muon(..) | Rule::Sgd(_) => [1.0; 2],
        };
        Coefficients {
            gradient_factor: (clip / targets) as f32,
            pace: pace as f32,
            bias_corrections: corrections.map(|x| x as f32),
            rounding_key: xxhash_rust::xxh3::xxh3_64(&update.to_le_bytes()) as i64,
        }
    }

    /// The update of one group, and its new state.
    pub fn update<'g>(
        &self,
        group: usize,
        weights: Value<'g>,
        gradients: Value<'g>,
        state: &[Value<'g>],
        coefficients: Value<'g>,
    ) -> (Update<'g>, Vec<Value<'g>>) {
        let [gradient_factor, pace, first_correction, second_correction] =
            [0, 1, 2, 3].map(|i| coefficients.slice(0, i..i + 1));
        let WeightGroup { lr, weight_decay, rule, .. } = self.groups[group];
        let g = gradients * gradient_factor;
        let adam = |AdamMoments { betas: [beta1, beta2], eps }, g: Value<'g>| {
            let u = beta1 * state[0] + (1.0 - beta1) * g;
            let v = beta2 * state[1] + (1.0 - beta2) * g * g;
            (u * first_correction / ((v * second_correction).sqrt() + eps), vec![u, v])
        };
        let (direction, state) = match rule {
            Rule::AdamW(moments) | Rule::Lamb(moments) => {
                let (direction, state) = adam(moments, g);
                (direction + weight_decay * weights, state)
            }
            Rule::Adam(moments) => adam(moments, g + weight_decay * weights),
            Rule::Muon(Momentum { share, nesterov }, _) => {
                let u = share * state[0] + (1.0 - share) * g;
                (if nesterov { (1.0 - share) * g + share * u } else { u }, vec![u])
            }
            Rule::Sgd(Momentum { share, nesterov }) => {
                let g = g + weight_decay * weights;
                let u: Vec<_> = state.iter().map(|&u| share * u + g).collect();
                (u.first().map_or(g, |&u| if nesterov { g + share * u } else { u }), u)
            }
        };
        match self.finishes(group) {
            true => (Update::Direction(direction), state),
            false => (Update::Weights(weights - direction * lr * pace), state),
        }
    }

    /// Whether the group's update is an [`Update::Direction`], and so needs [`Self::finish`].
    pub fn finishes(&self, group: usize) -> bool {
        matches!(self.groups[group].rule, Rule::Lamb(_) | Rule::Muon(..))
    }

    /// The new values of one weight.
    pub fn finish<'g>(
        &self,
        group: usize,
        weights: Value<'g>,
        Direction { values: direction, shape, product_dtype }: Direction<'g, '_>,
        coefficients: Value<'g>,
    ) -> Value<'g> {
        let WeightGroup { lr, weight_decay, rule, .. } = self.groups[group];
        let rate = coefficients.slice(0, 1..2).reshape(&[]) * lr;
        if let Rule::Muon(_, adjustment) = rule {
            let direction =
                muon::orthogonalised(direction, product_dtype) * adjustment.factor(shape);
            return weights - (direction + weight_decay * weights) * rate;
        }
        let [weight_norm, direction_norm] = [weights, direction].map(norm);
        let has_norms = weight_norm.greater(0.0) & direction_norm.greater(0.0);
        let trust_ratio = has_norms.select(weight_norm / direction_norm, 1.0);
        weights - direction * (trust_ratio * rate)
    }
}

#[cfg(test)]
mod tests {
    use ndarray::arr1;

    use super::*;
    use crate::graph::Graph;
    use crate::tensor::{DType, Tensor};

    fn optimizer(toml: &str) -> Result<Optimizer, SettingsError> {
        Optimizer::new(&toml::from_str(toml).unwrap())
    }

    #[test]
    fn two_updates_match_the_references() {
        let cases = [
            ("kind = 'sgd'\nmomentum = 0.9", [0.976600, -2.039450]),
            ("kind = 'sgd'\nmomentum = 0.9\nnesterov = true", [1.010566, -2.070369]),
            ("kind = 'adamw'", [0.917710, -2.155718]),
            ("kind = 'adam'", [0.925264, -2.184712]),
            ("kind = 'lamb'", [0.916166, -2.366008]),
        ];
        for (settings, want) in cases {
            let optimizer =
                optimizer(&format!("lr = 0.1\nweight_decay = 0.1\n{settings}")).unwrap();
            let graph = Graph::new();
            let vector = |x: &[f32]| graph.constant(&Tensor::F32(arr1(x).into_dyn()));
            let mut weights = vector(&[1.0, -2.0]);
            let mut state = vec![vector(&[0.0; 2]); optimizer.state().len()];
            for (update, sum_of_two) in (1..).zip([[1.0, 0.5], [-2.0, 1.0]]) {
                let coefficients = optimizer.coefficients(update, 1.0, 2.0, 1.0);
                let coefficients = vector(bytemuck::cast_slice(&[coefficients]));
                let (update, new_state) =
                    optimizer.update(0, weights, vector(&sum_of_two), &state, coefficients);
                state = new_state;
                weights = match update {
                    Update::Weights(weights) => weights,
                    Update::Direction(direction) => {
                        let direction =
                            Direction { values: direction, shape: &[2], product_dtype: DType::F32 };
                        optimizer.finish(0, weights, direction, coefficients)
                    }
                };
            }
            assert_eq!(weights.dtype(), DType::F32);
            for (got, want) in weights.to_constant().unwrap().iter().zip(want) {
                assert!((got.as_f64() - want).abs() < 2e-6, "{settings}: {got}, not {want}");
            }
        }
    }

    #[test]
    fn a_key_that_would_be_ignored_or_is_out_of_range_is_refused() {
        let message = |toml| optimizer(toml).unwrap_err().to_string();
        assert_eq!(message(""), "`optimizer.lr` is required");
        assert!(message("lr = 1\nmomentum = 0.9").contains("`optimizer.momentum` belongs to sgd"));
        assert!(message("lr = 1\nadjust_lr_fn = 'original'").contains("belongs to muon"));
        assert!(message("lr = nan").contains("`optimizer.lr` must be"));
        assert!(message("lr = 1\nbetas = [0.9, 1]").contains("`optimizer.betas` must be"));
    }
}
