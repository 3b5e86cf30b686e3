//! Low-rank adapters (Hu et al., 2021), as a rewrite of any model's graph.
//!
//! A linear layer `x·Wᵀ` becomes `x·Wᵀ + (α/r)·dropout(x)·Aᵀ·Bᵀ`, where `A` is `[r, in]` and `B` is
//! `[out, r]`. Names, shapes and first values are peft's.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayD, Axis, Ix2};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::layers::as_linear;
use super::token_rows::TokenRows;
use super::{ModelError, unfit};
use crate::graph::{Graph, Value, random};
use crate::names::{any_matches, listed, nearest};
use crate::tensor::{Shape, Stored, Tensor};

/// Far above any use; a larger one is a slip of the keyboard.
const HIGHEST_RANK: usize = 4096;
/// Past the dropout sites of the model itself.
const FIRST_SITE: u32 = 1 << 22;
const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// `[lora]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub rank: Option<NonZeroUsize>,
    pub alpha: Option<f64>,
    /// By default that of the adapter to start from, or else 0.
    pub dropout: Option<f64>,
    /// Layers' names, their dotted endings, or globs. By default, all but the output head.
    pub targets: Option<Vec<String>>,
    /// A peft adapter to start from.
    pub from: Option<PathBuf>,
    /// Whether a classifier's head trains beside the adapters, as it does by default.
    pub train_head: Option<bool>,
    /// The ids of tokens whose rows of the embedding and the head train beside the adapters. By
    /// default, those in the data that the model has never learned.
    pub train_tokens: Option<Vec<u32>>,
}

/// All that gives the adapters' values their meaning. Checkpoints hold it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapters {
    pub rank: usize,
    pub alpha: f64,
    /// By the name of the weight that each adapts.
    pub(super) layers: BTreeMap<String, Layer>,
    #[serde(default, skip_serializing_if = "TokenRows::is_empty")]
    pub(super) tokens: TokenRows,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Layer {
    pub name: String,
    /// Whether its weight is stored as `[in, out]`, as GPT-2's are.
    pub is_transposed: bool,
}

impl Settings {
    /// A run's job states these keys, unless the run began before they existed. It trains neither.
    pub fn settle_as_stored(&mut self) {
        self.train_head.get_or_insert(false);
        self.train_tokens.get_or_insert_default();
    }

    /// Takes on what it leaves open and the `earlier` job of its run has settled.
    pub fn inherit(&mut self, earlier: Self) {
        self.train_head = self.train_head.or(earlier.train_head);
        self.train_tokens = self.train_tokens.take().or(earlier.train_tokens);
        self.dropout = self.dropout.or(earlier.dropout.filter(|_| self.from.is_some()));
    }
}

impl Adapters {
    /// For the linear layers that `output` depends on.
    pub(super) fn choose(settings: &mut Settings, output: Value) -> Result<Self, ModelError> {
        let rank = settings.rank.get_or_insert(NonZeroUsize::new(16).expect("it is not 0")).get();
        let alpha = *settings.alpha.get_or_insert(32.0);
        let dropout = *settings.dropout.get_or_insert(0.0);
        for (key, holds, range) in [
            ("rank", rank <= HIGHEST_RANK, format!("at most {HIGHEST_RANK}")),
            ("alpha", (alpha as f32).is_normal() && alpha > 0.0, "a positive number".into()),
            ("dropout", (0.0..1.0).contains(&dropout), "at least 0 and below 1".into()),
        ] {
            let advice = "the usual adapter has rank 16, alpha 32 and no dropout";
            holds
                .then_some(())
                .ok_or_else(|| unfit(format!("`lora.{key}` must be {range}"), advice))?;
        }

        let found = candidates(output);
        let targets = settings.targets.as_deref();
        let is_target = |x: &&Candidate| match targets {
            Some(targets) => targets.iter().any(|target| x.is_called(target)),
            None => !x.is_head && !x.is_tied,
        };
        let chosen: Vec<_> = found.iter().filter(is_target).collect();
        let endings = found.iter().filter_map(|x| x.layer.name.rsplit('.').next());
        let endings = std::collections::BTreeSet::from_iter(endings);
        if let Some(target) =
            targets.into_iter().flatten().find(|t| !found.iter().any(|x| x.is_called(t)))
        {
            let nearest = nearest(target, &endings).unwrap_or_default();
            return Err(unfit(
                format!("`lora.targets`: `{target}` matches no linear layer of the model"),
                format!(
                    "the nearest is `{nearest}`; the layers' names end in {}",
                    listed(&endings)
                ),
            ));
        }
        if let Some(Candidate { layer, weight, .. }) = chosen.iter().find(|x| x.is_tied) {
            return Err(unfit(
                format!(
                    "`lora.targets`: `{}` shares `{weight}` with another kind of layer",
                    layer.name
                ),
                "merging an adapter into it would change both, so leave it out",
            ));
        }
        if chosen.is_empty() {
            let advice = format!("name some in `lora.targets`, from: {}", listed(&endings));
            return Err(unfit("`[lora]` has no linear layer to adapt", advice));
        }
        let layers = chosen.into_iter().map(|x| (x.weight.clone(), x.layer.clone())).collect();
        Ok(Self { rank, alpha, layers, tokens: TokenRows::default() })
    }

    pub(super) fn owns(&self, name: &str) -> bool {
        let layer = FACTORS.iter().find_map(|factor| name.strip_suffix(factor));
        layer.is_some_and(|name| self.adapts_layer(name)) || self.tokens.table_of(name).is_some()
    }

    pub(super) fn adapts_layer(&self, name: &str) -> bool {
        self.layers.values().any(|layer| layer.name == name)
    }

    /// The names and shapes of their weights, given those of the model's.
    pub(super) fn shapes(
        &self,
        base: &BTreeMap<String, Shape>,
    ) -> impl Iterator<Item = (String, Shape)> {
        let factors = self.layers.iter().flat_map(|(weight, layer)| {
            let [outputs, inputs] =
                [0, 1].map(|axis| base[weight][axis ^ usize::from(layer.is_transposed)]);
            layer.factors().into_iter().zip([vec![self.rank, inputs], vec![outputs, self.rank]])
        });
        factors.chain(self.tokens.shapes(base))
    }

    /// The graph with an adapter beside each use of each adapted layer.
    pub(super) fn insert(&self, graph: &Graph, dropout: f64) -> Graph {
        let mut site = FIRST_SITE;
        graph.amend(|y| {
            if let Some(replaced) = self.tokens.insert(y) {
                return Some(replaced);
            }
            let (weight, _) = as_linear(y)?;
            let [a, b] = self.layers.get(&weight.weight_name()?)?.factors();
            let (graph, x) = (y.graph(), y.input(0));
            let (a, b) = (
                graph.weight(&a, &[self.rank, x.size(1)]),
                graph.weight(&b, &[y.size(1), self.rank]),
            );
            site += 1;
            let x = if dropout > 0.0 { x.dropout(dropout, site) } else { x };
            // Scaled where it is narrowest.
            Some(y + (x.matmul(a.transpose()) * self.scale()).matmul(b.transpose()))
        })
    }

    /// `weight` plus its adapter, in f32, if it has one.
    pub(super) fn merged(&self, weight: &str, values: impl Fn(&str) -> Stored) -> Option<Stored> {
        let Some(layer) = self.layers.get(weight) else {
            return self.tokens.merged(weight, values);
        };
        let matrix = |name: &str| -> Array2<f32> {
            let Tensor::F32(array) = values(name).decode() else {
                unreachable!("weights are floats")
            };
            array.into_dimensionality::<Ix2>().expect("a linear layer holds matrices")
        };
        let ([a, b], mut sum) = (layer.factors().map(|name| matrix(&name)), matrix(weight));
        let (left, right) = if layer.is_transposed { (a.t(), b.t()) } else { (b.view(), a.view()) };
        let bands = sum.axis_chunks_iter_mut(Axis(0), 256).zip(left.axis_chunks_iter(Axis(0), 256));
        bands.par_bridge().for_each(|(mut sum, left)| {
            general_mat_mul(self.scale() as f32, &left, &right, 1.0, &mut sum);
        });
        Some(Stored::encode(&Tensor::F32(sum.into_dyn())))
    }

    fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }
}

impl Layer {
    /// The names of `A` and `B`.
    fn factors(&self) -> [String; 2] {
        FACTORS.map(|factor| format!("{}{factor}", self.name))
    }
}

/// `A` is uniform in ±1/√in, and `B` is zero, so an adapter starts by changing nothing.
pub(super) fn initial(name: &str, shape: &[usize], seed: u64) -> Stored {
    let key = xxh3_64_with_seed(name.as_bytes(), seed) as i64;
    let reach = if name.ends_with(FACTORS[0]) { (shape[1] as f32).sqrt().recip() } else { 0.0 };
    let draw = |index: ndarray::IxDyn| {
        2.0 * reach * random(key, (index[0] * shape[1] + index[1]) as i64) - reach
    };
    Stored::encode(&Tensor::F32(ArrayD::from_shape_fn(shape, draw)))
}

/// A linear layer of the model.
struct Candidate {
    weight: String,
    layer: Layer,
    /// Whether every other linear layer reaches the output only through it.
    is_head: bool,
    /// Whether its weight is also read in some other way, as by an embedding.
    is_tied: bool,
}

impl Candidate {
    fn is_called(&self, target: &str) -> bool {
        any_matches(&[target, &format!("*.{target}")], &self.layer.name)
    }
}

fn candidates(output: Value) -> Vec<Candidate> {
    let values = Value::ancestors([output]);
    let (mut products, mut readers) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, usize>::new());
    for &value in values.iter().filter(|value| value.as_move().is_none()) {
        value.inputs().into_iter().for_each(|x| *readers.entry(x.unmoved()).or_default() += 1);
        if let Some((weight, is_transposed)) = as_linear(value) {
            products.entry(weight).or_default().push((value, is_transposed));
        }
    }
    let is_linear = |x: &Value| as_linear(*x).is_some();
    let last = Vec::from_iter(
        Value::ancestors_until([output], |x| is_linear(&x)).into_iter().filter(is_linear),
    );
    let mut layers = BTreeMap::<_, usize>::new();
    products.values().for_each(|uses| *layers.entry(uses[0].0.origin().layer).or_default() += 1);

    let candidate = |(&leaf, uses): (&Value, &Vec<(Value, bool)>)| {
        let (weight, (product, is_transposed)) = (leaf.weight_name()?, uses[0]);
        // A module with several linear layers of its own cannot name them all.
        let own = Some(product.origin().layer).filter(|x| !x.is_empty() && layers[x] == 1);
        let name = own.unwrap_or_else(|| weight.trim_end_matches(".weight").into());
        let alike = uses.iter().filter(|(_, other)| *other == is_transposed).count();
        let is_head = last.iter().map(|x| x.id()).eq([product.id()]);
        Some(Candidate {
            weight,
            layer: Layer { name, is_transposed },
            is_head,
            is_tied: readers[&leaf] > alike,
        })
    };
    products.iter().filter_map(candidate).collect()
}
