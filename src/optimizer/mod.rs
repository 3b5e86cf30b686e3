//! Optimizers, as formulas over a stage's flat arenas, so that every device gets them from the
//! compiler. LAMB matches ONNX Runtime's, and the others match PyTorch's.
//!
//! An update works element by element, and is one kernel. LAMB and Muon get only as far as a
//! *direction* that way, and finish tensor by tensor.

mod muon;
mod schedule;

use std::collections::BTreeSet;

use miette::Diagnostic;
pub use muon::Adjustment;
pub use schedule::{Curve, Schedule};
use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::graph::{Graph, Value};
use crate::names::{Unmatched, any_matches, require_matches};
use crate::tensor::DType;

/// `[optimizer]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub kind: Kind,
    pub lr: Option<f64>,
    /// The most that the L2 norm of all gradients together may be; 0 is no limit.
    pub clip_norm: Option<f64>,
    pub weight_decay: Option<f64>,
    pub betas: Option<[f64; 2]>,
    pub eps: Option<f64>,
    pub momentum: Option<f64>,
    pub nesterov: Option<bool>,
    pub adjust_lr_fn: Option<Adjustment>,
    pub lr_schedule: Curve,
    /// Steps or, below 1, a share of the run; so too `decay_steps`.
    pub warmup_steps: f64,
    pub decay_steps: Option<f64>,
    pub power: Option<f64>,
    pub min_lr: f64,
    #[serde(rename = "group", skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupSettings>,
}

/// `[[optimizer.group]]`. A weight is in the first group that matches it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupSettings {
    #[serde(rename = "match")]
    pub globs: Vec<String>,
    pub lr: Option<f64>,
    pub weight_decay: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    AdamW,
    Adam,
    Lamb,
    Muon,
    Sgd,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    /// That of the weights in no group, before the schedule's factor.
    pub lr: f64,
    pub schedule: Schedule,
    clip_norm: f64,
    kind: Kind,
    /// The job's groups, and then one for all other weights. Muon has them all again, for `matrices`.
    groups: Vec<Group>,
    /// The weights that Muon orthogonalises. It gives the rest to AdamW.
    matrices: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Group {
    globs: Vec<String>,
    lr: f64,
    weight_decay: f64,
    rule: Rule,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    AdamW(Moments),
    Adam(Moments),
    Lamb(Moments),
    Muon(Momentum, Adjustment),
    Sgd(Momentum),
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Moments {
    betas: [f64; 2],
    eps: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Momentum {
    share: f64,
    nesterov: bool,
}

/// What the part of an update that works element by element comes to.
pub enum Update<'g> {
    Weights(Value<'g>),
    /// For [`Optimizer::finish`].
    Direction(Value<'g>),
}

#[derive(Debug, Error, Diagnostic)]
pub enum SettingsError {
    #[error("`optimizer.lr` is required")]
    #[diagnostic(help(
        "with adamw, try 1e-3 for a small model from scratch, 3e-4 for a large one, 2e-5 to \
         fine-tune, and 2e-4 with LoRA; with sgd, try 0.01 to 0.1; with lamb, 2e-3; with muon, 0.02"
    ))]
    NoRate,
    #[error("`optimizer.{0}` must be {1}")]
    OutOfRange(&'static str, &'static str),
    #[error("`optimizer.{key}` belongs to {owner}, and this optimizer would ignore it")]
    #[diagnostic(help("remove it, or set `optimizer.{choice} = \"{owner}\"`"))]
    Ignored { key: &'static str, choice: &'static str, owner: &'static str },
}

fn require(holds: bool, key: &'static str, range: &'static str) -> Result<(), SettingsError> {
    holds.then_some(()).ok_or(SettingsError::OutOfRange(key, range))
}

/// What changes from step to step, and so reaches the kernel through memory: the gradient's
/// factor, the schedule's factor, and Adam's two bias corrections.
pub type Coefficients = [f32; 4];

impl Settings {
    fn refuse_ignored(&self) -> Result<(), SettingsError> {
        let is_sgd = self.kind == Kind::Sgd;
        let has_momentum = is_sgd || self.kind == Kind::Muon;
        let ignored = [
            ("betas", self.betas.is_some() && is_sgd, "adamw"),
            ("eps", self.eps.is_some() && is_sgd, "adamw"),
            ("momentum", self.momentum.is_some() && !has_momentum, "sgd"),
            ("nesterov", self.nesterov.is_some() && !has_momentum, "sgd"),
            ("adjust_lr_fn", self.adjust_lr_fn.is_some() && self.kind != Kind::Muon, "muon"),
        ];
        let found = ignored.into_iter().find(|(_, is_ignored, _)| *is_ignored);
        found.map_or(Ok(()), |(key, _, owner)| {
            Err(SettingsError::Ignored { key, choice: "kind", owner })
        })
    }

    /// The same settings, with the default in place of each key that they leave out and that this
    /// kind of optimizer reads. A run stores these, so that a later default cannot change it.
    pub fn with_defaults(self) -> Self {
        let moments = (self.kind != Kind::Sgd).then(|| self.moments());
        let momentum = matches!(self.kind, Kind::Sgd | Kind::Muon).then(|| self.momentum());
        Self {
            clip_norm: Some(self.clip_norm.unwrap_or_default()),
            weight_decay: Some(self.weight_decay()),
            betas: moments.map(|moments| moments.betas),
            eps: moments.map(|moments| moments.eps),
            momentum: momentum.map(|momentum| momentum.share),
            nesterov: momentum.map(|momentum| momentum.nesterov),
            adjust_lr_fn: (self.kind == Kind::Muon).then(|| self.adjust_lr_fn.unwrap_or_default()),
            power: self.power(),
            decay_steps: self.decay_steps(),
            ..self
        }
    }

    fn weight_decay(&self) -> f64 {
        self.weight_decay.unwrap_or(match self.kind {
            Kind::AdamW => 0.01,
            Kind::Muon => 0.1,
            Kind::Adam | Kind::Lamb | Kind::Sgd => 0.0,
        })
    }

    fn moments(&self) -> Moments {
        let eps = self.eps.unwrap_or(if self.kind == Kind::Lamb { 1e-6 } else { 1e-8 });
        Moments { betas: self.betas.unwrap_or([0.9, 0.999]), eps }
    }

    fn momentum(&self) -> Momentum {
        let is_muon = self.kind == Kind::Muon;
        let share = self.momentum.unwrap_or(if is_muon { 0.95 } else { 0.0 });
        Momentum { share, nesterov: self.nesterov.unwrap_or(is_muon && share > 0.0) }
    }

    /// The power of the polynomial schedule; `None` for any other.
    fn power(&self) -> Option<f64> {
        (self.lr_schedule == Curve::Polynomial).then(|| self.power.unwrap_or(1.0))
    }

    /// The length of the `wsd` schedule's decay; `None` for any other.
    fn decay_steps(&self) -> Option<f64> {
        (self.lr_schedule == Curve::Wsd).then(|| self.decay_steps.unwrap_or(0.1))
    }
}

impl Moments {
    fn checked(self) -> Result<Self, SettingsError> {
        let Self { betas, eps } = self;
        require(betas.iter().all(|x| (0.0..1.0).contains(x)), "betas", "at least 0 and below 1")?;
        require((eps as f32).is_normal() && eps > 0.0, "eps", "a positive number")?;
        Ok(self)
    }
}

impl Momentum {
    fn checked(self) -> Result<Self, SettingsError> {
        let Self { share, nesterov } = self;
        require((0.0..1.0).contains(&share), "momentum", "at least 0 and below 1")?;
        require(!nesterov || share > 0.0, "momentum", "above 0 for `nesterov`")?;
        Ok(self)
    }
}

impl Optimizer {
    /// Checks the settings, and takes the default for each key that they leave out.
    pub fn new(settings: &Settings) -> Result<Self, SettingsError> {
        settings.refuse_ignored()?;
        let rule = match settings.kind {
            Kind::AdamW | Kind::Muon => Rule::AdamW(settings.moments().checked()?),
            Kind::Adam => Rule::Adam(settings.moments().checked()?),
            Kind::Lamb => Rule::Lamb(settings.moments().checked()?),
            Kind::Sgd => Rule::Sgd(settings.momentum().checked()?),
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
            let (lr, weight_decay) =
                (own.lr.unwrap_or(lr), own.weight_decay.unwrap_or(weight_decay));
            require(!own.globs.is_empty(), "group.match", "a list of at least one glob")?;
            in_range("group.lr", lr)?;
            in_range("group.weight_decay", weight_decay)?;
            groups.push(Group { globs: own.globs.clone(), lr, weight_decay, rule });
        }
        groups.push(Group { globs: Vec::new(), lr, weight_decay, rule });
        if settings.kind == Kind::Muon {
            let rule = Rule::Muon(
                settings.momentum().checked()?,
                settings.adjust_lr_fn.unwrap_or_default(),
            );
            groups.extend(groups.clone().into_iter().map(|group| Group { rule, ..group }));
        }
        let schedule = Schedule::new(settings, lr)?;
        Ok(Self { lr, schedule, clip_norm, kind: settings.kind, groups, matrices: BTreeSet::new() })
    }

    /// The optimizer, once it has seen what part each weight plays in the `model`.
    pub fn fitted_to(&self, model: &Graph) -> Self {
        let matrices = (self.kind == Kind::Muon).then(|| muon::hidden_matrices(model));
        Self { matrices: matrices.unwrap_or_default(), ..self.clone() }
    }

    /// Fails unless each of the groups' globs matches one of the model's `weights`.
    pub fn check_groups(&self, weights: &[&String]) -> Result<(), Unmatched> {
        let check = |group: &Group| require_matches("optimizer.group.match", &group.globs, weights);
        self.groups.iter().try_for_each(check)
    }

    /// A later group never keeps more state than an earlier one.
    pub fn group_of(&self, weight: &str) -> usize {
        let takes = |group: &Group| {
            matches!(group.rule, Rule::Muon(..)) == self.matrices.contains(weight)
                && (group.globs.is_empty() || any_matches(&group.globs, weight))
        };
        self.groups.iter().position(takes).expect("one group has no globs")
    }

    /// The names of what it keeps for the weights. All start at zero.
    pub fn state(&self) -> &'static [&'static str] {
        let names: &[_] = match self.kind {
            Kind::AdamW | Kind::Adam | Kind::Lamb => &["first_moment", "second_moment"],
            // Named apart, since another optimizer could not go on from moments that matrices lack.
            Kind::Muon => &["muon_first_moment", "muon_second_moment"],
            Kind::Sgd => &["momentum"],
        };
        &names[..self.states_in(0)]
    }

    /// How many of those it keeps for the weights of one group.
    pub fn states_in(&self, group: usize) -> usize {
        match self.groups[group].rule {
            Rule::AdamW(_) | Rule::Adam(_) | Rule::Lamb(_) => 2,
            Rule::Muon(..) => 1,
            Rule::Sgd(momentum) => usize::from(momentum.share > 0.0),
        }
    }

    /// For update number `update`, from 1, at the schedule's factor `pace`, of gradients that are
    /// summed over `targets`, and whose mean has the norm `norm`.
    pub fn coefficients(&self, update: u64, pace: f64, targets: f64, norm: f64) -> Coefficients {
        let clip =
            if self.clip_norm > 0.0 { (self.clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let [first, second] = match self.groups[0].rule {
            Rule::AdamW(moments) | Rule::Adam(moments) => {
                moments.betas.map(|beta| 1.0 / (1.0 - beta.powf(update as f64)))
            }
            Rule::Lamb(_) | Rule::Muon(..) | Rule::Sgd(_) => [1.0; 2],
        };
        [clip / targets, pace, first, second].map(|x| x as f32)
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
        let [factor, pace, first, second] = [0, 1, 2, 3].map(|i| coefficients.slice(0, i..i + 1));
        let Group { lr, weight_decay, rule, .. } = self.groups[group];
        let g = gradients * factor;
        let adam = |Moments { betas: [beta1, beta2], eps }, g: Value<'g>| {
            let u = beta1 * state[0] + (1.0 - beta1) * g;
            let v = beta2 * state[1] + (1.0 - beta2) * g * g;
            (u * first / ((v * second).sqrt() + eps), vec![u, v])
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

    /// Whether the group's update is a direction.
    pub fn finishes(&self, group: usize) -> bool {
        matches!(self.groups[group].rule, Rule::Lamb(_) | Rule::Muon(..))
    }

    /// The new values of one weight, which the model has in this `shape`, though here it may be
    /// padded with zeros. Products of matrices are taken in `dtype`.
    pub fn finish<'g>(
        &self,
        group: usize,
        [weights, direction]: [Value<'g>; 2],
        (shape, dtype): (&[usize], DType),
        coefficients: Value<'g>,
    ) -> Value<'g> {
        let Group { lr, weight_decay, rule, .. } = self.groups[group];
        let rate = coefficients.slice(0, 1..2).reshape(&[]) * lr;
        if let Rule::Muon(_, adjustment) = rule {
            let direction = muon::orthogonalised(direction, dtype) * adjustment.factor(shape);
            return weights - (direction + weight_decay * weights) * rate;
        }
        let [size, reach] = [weights, direction].map(norm);
        let trust = (size.greater(0.0) & reach.greater(0.0)).select(size / reach, 1.0);
        weights - direction * (trust * rate)
    }
}

fn norm(x: Value) -> Value {
    (x * x).reshape(&[x.elements()]).total().sqrt()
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
                let coefficients = vector(&optimizer.coefficients(update, 1.0, 2.0, 1.0));
                let (update, new_state) =
                    optimizer.update(0, weights, vector(&sum_of_two), &state, coefficients);
                state = new_state;
                weights = match update {
                    Update::Weights(weights) => weights,
                    Update::Direction(direction) => {
                        optimizer.finish(0, [weights, direction], (&[2], DType::F32), coefficients)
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
