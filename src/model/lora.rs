//! Low-rank adapters (Hu et al., 2021), as a rewrite of any model's graph.
//!
//! A linear layer `x·Wᵀ` becomes `x·Wᵀ + (α/r)·dropout(x)·Aᵀ·Bᵀ`, where `A` is `[r, in]` and `B` is
//! `[out, r]`. Names, shapes and first values are peft's. rsLoRA (Kalajdzievski, 2023) has
//! `α/√r` in place of `α/r`, and [`super::dora`] also learns the length of each row.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Not;
use std::path::PathBuf;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayD, Axis, Ix2};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::dora::{self, BASE_SQUARES, DoraLayer, MAGNITUDE};
use super::error::{ModelError, unfit};
use super::layers::{LinearLayer, adaptable, linear_layers};
use super::token_rows::TokenRows;
use crate::graph::{Graph, Value, random};
use crate::names::{any_matches, listed, nearest};
use crate::tensor::{Shape, Stored, Tensor};

const DEFAULT_RANK: NonZeroUsize = NonZeroUsize::new(16).expect("it is not 0");
const DEFAULT_ALPHA: f64 = 32.0;
/// The highest rank: far above any use, so that a higher one is a typing mistake.
const HIGHEST_RANK: usize = 4096;
/// The first dropout site of an adapter, which is past all the sites of the model itself.
const FIRST_SITE: u32 = 1 << 22;
/// What follows a layer's name in the names of `A` and `B`.
const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// The job file's `[lora]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub rank: Option<NonZeroUsize>,
    pub alpha: Option<f64>,
    /// By default that of the adapter to start from, or else 0.
    pub dropout: Option<f64>,
    /// Whether the scale is `alpha / √rank`. By default as in the adapter to start from, or else not.
    pub rslora: Option<bool>,
    /// Whether each output's length is learned too. Its default is found as that of `rslora` is.
    pub dora: Option<bool>,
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
    #[serde(default, skip_serializing_if = "Not::not")]
    pub rslora: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub dora: bool,
    /// The adapted layers, by the name of their weight.
    pub(super) layers: BTreeMap<String, AdaptedLayer>,
    #[serde(default, skip_serializing_if = "TokenRows::is_empty")]
    pub(super) tokens: TokenRows,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct AdaptedLayer {
    pub name: String,
    /// Whether the layer's weight is stored as `[in, out]`, as GPT-2's are.
    pub is_transposed: bool,
}

impl Settings {
    /// Fills in the defaults that depend on neither the model nor the data.
    pub(super) fn with_defaults(self) -> Self {
        Self {
            rank: self.rank.or(Some(DEFAULT_RANK)),
            alpha: self.alpha.or(Some(DEFAULT_ALPHA)),
            dropout: self.dropout.or(Some(0.0)),
            // A stored job names a variant only if it is on, so `false` is no change to one.
            rslora: self.rslora.filter(|&is_on| is_on),
            dora: self.dora.filter(|&is_on| is_on),
            train_head: self.train_head.or(Some(true)),
            ..self
        }
    }

    /// Fills in `train_head` and `train_tokens` for a stored job. One that lacks them comes from a
    /// version of troupe that trained neither.
    pub fn settle_as_stored(&mut self) {
        self.train_head.get_or_insert(false);
        self.train_tokens.get_or_insert_default();
    }

    /// Fills in the keys that these settings leave open from the `earlier` job of the same run.
    pub fn inherit(&mut self, earlier: Self) {
        self.train_head = self.train_head.or(earlier.train_head);
        self.train_tokens = self.train_tokens.take().or(earlier.train_tokens);
        self.dropout = self.dropout.or(earlier.dropout.filter(|_| self.from.is_some()));
    }
}

impl Adapters {
    /// Chooses adapters for the linear layers that `output` depends on.
    pub(super) fn choose(settings: &Settings, output: Value) -> Result<Self, ModelError> {
        let rank = settings.rank.unwrap_or(DEFAULT_RANK).get();
        let alpha = settings.alpha.unwrap_or(DEFAULT_ALPHA);
        let dropout = settings.dropout.unwrap_or_default();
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

        let found = linear_layers(output);
        let targets = settings.targets.as_deref();
        let is_target = |x: &&LinearLayer| match targets {
            Some(targets) => targets.iter().any(|target| names(target, x)),
            None => !x.is_head && !x.is_tied,
        };
        let chosen: Vec<_> = found.iter().filter(is_target).collect();
        let endings = found.iter().filter_map(|x| x.name.rsplit('.').next());
        let endings = std::collections::BTreeSet::from_iter(endings);
        if let Some(target) =
            targets.into_iter().flatten().find(|t| !found.iter().any(|x| names(t, x)))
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
        if let Some(LinearLayer { name, weight, .. }) = chosen.iter().find(|x| x.is_tied) {
            return Err(unfit(
                format!("`lora.targets`: `{name}` shares `{weight}` with another kind of layer"),
                "merging an adapter into it would change both, so leave it out",
            ));
        }
        if chosen.is_empty() {
            let advice = format!("name some in `lora.targets`, from: {}", listed(&endings));
            return Err(unfit("`[lora]` has no linear layer to adapt", advice));
        }
        let adapted = |x: &LinearLayer| {
            (
                x.weight.clone(),
                AdaptedLayer { name: x.name.clone(), is_transposed: x.is_transposed },
            )
        };
        Ok(Self {
            rank,
            alpha,
            rslora: settings.rslora.unwrap_or_default(),
            dora: settings.dora.unwrap_or_default(),
            layers: chosen.into_iter().map(adapted).collect(),
            tokens: TokenRows::default(),
        })
    }

    /// Whether the weight called `name` is one that the adapters train.
    pub(super) fn owns(&self, name: &str) -> bool {
        let layer = FACTORS.iter().find_map(|factor| name.strip_suffix(factor));
        layer.is_some_and(|name| self.adapts_layer(name))
            || self.dora_layer_of(name, MAGNITUDE).is_some()
            || self.tokens.table_of(name).is_some()
    }

    /// Whether the weight called `name` is one that is worked out from the base, and never trains.
    pub(super) fn derives(&self, name: &str) -> bool {
        self.dora_layer_of(name, BASE_SQUARES).is_some()
    }

    /// The layer, and its weight's name, whose vector of DoRA's with this `ending` is called `name`.
    fn dora_layer_of(&self, name: &str, ending: &str) -> Option<(&String, &AdaptedLayer)> {
        let name = name.strip_suffix(ending).filter(|_| self.dora)?;
        self.layers.iter().find(|(_, layer)| layer.name == name)
    }

    /// The first values of `name`, if it is one of DoRA's vectors, given those of the `base`.
    pub(super) fn dora_vector(&self, name: &str, base: impl Fn(&str) -> Stored) -> Option<Stored> {
        let magnitude = self.dora_layer_of(name, MAGNITUDE);
        let (weight, layer) = magnitude.or_else(|| self.dora_layer_of(name, BASE_SQUARES))?;
        let rows = if layer.is_transposed { base(weight).transposed() } else { base(weight) };
        let squares = dora::row_squares(&rows);
        let values = if magnitude.is_some() { squares.mapv(f32::sqrt) } else { squares };
        Some(Stored::encode(&Tensor::F32(values)))
    }

    pub(super) fn adapts_layer(&self, name: &str) -> bool {
        self.layers.values().any(|layer| layer.name == name)
    }

    /// The names and shapes of the weights that the adapters add, given those of the model's.
    pub(super) fn shapes(
        &self,
        base: &BTreeMap<String, Shape>,
    ) -> impl Iterator<Item = (String, Shape)> {
        let of_layers = self.layers.iter().flat_map(|(weight, layer)| {
            let [outputs, inputs] =
                [0, 1].map(|axis| base[weight][axis ^ usize::from(layer.is_transposed)]);
            let shapes = [vec![self.rank, inputs], vec![outputs, self.rank]];
            let vectors = layer.dora_vectors().into_iter().filter(|_| self.dora);
            layer.factors().into_iter().zip(shapes).chain(vectors.map(move |x| (x, vec![outputs])))
        });
        of_layers.chain(self.tokens.shapes(base))
    }

    /// The graph with an adapter beside each use of each adapted layer.
    pub(super) fn insert(&self, graph: &Graph, dropout: f64) -> Graph {
        let mut site = FIRST_SITE;
        graph.amend(|y| {
            if let Some(replaced) = self.tokens.insert(y) {
                return Some(replaced);
            }
            let weight = adaptable(y)?.weight;
            let layer = self.layers.get(&weight.weight_name()?)?;
            let [a, b] = layer.factors();
            let graph = y.graph();
            let x = y.input(0);
            let (a, b) = (
                graph.weight(&a, &[self.rank, x.size(1)]),
                graph.weight(&b, &[y.size(1), self.rank]),
            );
            site += 1;
            let dropped = (dropout > 0.0).then(|| x.dropout(dropout, site));
            let scale = self.scale();
            // The scale is applied at the rank's width, where it costs least.
            let change = (dropped.unwrap_or(x).matmul(a.transpose()) * scale).matmul(b.transpose());
            if !self.dora {
                return Some(y + change);
            }
            let [magnitude, base_squares] =
                layer.dora_vectors().map(|name| graph.weight(&name, &[y.size(1)]));
            let dora = DoraLayer { base: y.input(1), a, b, scale, magnitude, base_squares };
            Some(dora.output(y, change, dropped))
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
        let [a, b] = layer.factors().map(|name| matrix(&name));
        let mut sum = matrix(weight);
        let (left, right) = if layer.is_transposed { (a.t(), b.t()) } else { (b.view(), a.view()) };
        let bands = sum.axis_chunks_iter_mut(Axis(0), 256).zip(left.axis_chunks_iter(Axis(0), 256));
        bands.par_bridge().for_each(|(mut sum, left)| {
            general_mat_mul(self.scale() as f32, &left, &right, 1.0, &mut sum);
        });
        if self.dora {
            let [magnitude, _] = layer.dora_vectors();
            let inputs = Axis(usize::from(!layer.is_transposed));
            dora::rescale(&mut sum, inputs, &values(&magnitude).floats());
        }
        Some(Stored::encode(&Tensor::F32(sum.into_dyn())))
    }

    fn scale(&self) -> f64 {
        let rank = self.rank as f64;
        self.alpha / if self.rslora { rank.sqrt() } else { rank }
    }
}

impl AdaptedLayer {
    /// The names of `A` and `B`.
    fn factors(&self) -> [String; 2] {
        FACTORS.map(|factor| format!("{}{factor}", self.name))
    }

    /// The names of DoRA's magnitude, and of the squared norms of the base's rows.
    fn dora_vectors(&self) -> [String; 2] {
        [MAGNITUDE, BASE_SQUARES].map(|ending| format!("{}{ending}", self.name))
    }
}

/// Whether an entry of `lora.targets` names this layer.
fn names(target: &str, layer: &LinearLayer) -> bool {
    any_matches(&[target, &format!("*.{target}")], &layer.name)
}

/// A factor's first values. `A` is uniform in ±1/√in, and `B` is zero, so an adapter starts by
/// changing nothing.
pub(super) fn initial(name: &str, shape: &[usize], seed: u64) -> Stored {
    let key = xxh3_64_with_seed(name.as_bytes(), seed) as i64;
    let reach = if name.ends_with(FACTORS[0]) { (shape[1] as f32).sqrt().recip() } else { 0.0 };
    let draw = |index: ndarray::IxDyn| {
        2.0 * reach * random(key, (index[0] * shape[1] + index[1]) as i64) - reach
    };
    Stored::encode(&Tensor::F32(ArrayD::from_shape_fn(shape, draw)))
}
