//! Rotary positions: feature `i` of a head and feature `i + size / 2` are a point in a plane, which
//! turns by its position times a frequency.

use std::f64::consts::TAU;

use ndarray::Array1;

use super::config::Config;
use super::error::Result;
use crate::graph::{Unary, Value};
use crate::tensor::{DType, Tensor};

pub struct Rotary {
    /// Each plane's frequency, in radians per position.
    frequencies: Vec<f64>,
    /// What the turned features are multiplied by.
    gain: f64,
    pub position_limit: usize,
}

/// What the methods that stretch the context have in common.
struct ScalingSettings {
    keys: Config,
    base: f64,
    /// The context that the model had before it was stretched.
    original_positions: f64,
}

type Scaling = fn(&mut Rotary, &ScalingSettings) -> Result<()>;

/// The methods that stretch the context, by `rope_type`.
const SCALINGS: &[(&str, Scaling)] =
    &[("default", |_, _| Ok(())), ("linear", linear), ("llama3", llama3), ("yarn", yarn)];

impl Rotary {
    /// transformers 4 writes `rope_theta` and `rope_scaling`; 5 has all in `rope_parameters`.
    pub fn read(config: &Config, head_size: usize, positions: usize) -> Result<Self> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let name = if config.is_set("rope_scaling") { "rope_scaling" } else { "rope_parameters" };
        let keys = config.table(name)?;
        if keys.keys().any(|key| key.ends_with("_attention")) {
            return Err(config.unsupported(name, "all layers must have the same rotary settings"));
        }
        for table in [&keys, config] {
            if table.positive("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
                let help = "these families turn whole heads, in transformers too";
                return Err(table.unsupported("partial_rotary_factor", help));
            }
        }
        let kind = if keys.is_set("rope_type") { "rope_type" } else { "type" };
        let scaling = keys.choice(kind, SCALINGS)?;
        let base = keys.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(1e4);
        let original = config.length(ORIGINAL)?.or(keys.length(ORIGINAL)?).unwrap_or(positions);

        let frequency = |plane| base.powf(-2.0 * plane as f64 / head_size as f64);
        let frequencies = (0..head_size / 2).map(frequency).collect();
        let mut rotary = Self { frequencies, gain: 1.0, position_limit: positions };
        if let Some(scale) = scaling {
            scale(
                &mut rotary,
                &ScalingSettings { keys, base, original_positions: original as f64 },
            )?;
        }
        Ok(rotary)
    }

    /// The rotations for integer `positions` of the shape `[rows or 1, length]`.
    pub fn at<'g>(&self, positions: Value<'g>) -> Rotations<'g> {
        // The first half turns backwards, which gives its sines the minus sign of a rotation.
        let signed =
            [-1.0, 1.0].map(|sign| self.frequencies.iter().map(move |x| (sign * x) as f32));
        let signed = Tensor::F32(Array1::from_iter(signed.into_iter().flatten()).into_dyn());
        let angles = positions.cast(DType::F32).unsqueeze(2).unsqueeze(3)
            * positions.graph().constant(&signed);
        let [cos, sin] = [Unary::Cos, Unary::Sin].map(|op| angles.unary(op) * self.gain);
        Rotations { cos, sin }
    }

    /// Blends each plane's frequency with that frequency divided by `factor`. `share` gives the
    /// slower one's part, from the plane's index and frequency.
    fn slow(&mut self, factor: f64, share: impl Fn(f64, f64) -> f64) {
        for (plane, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(plane as f64, *frequency).clamp(0.0, 1.0);
            *frequency *= 1.0 - share + share / factor;
        }
    }

    fn extend_limit(&mut self, positions: f64) {
        self.position_limit = self.position_limit.max(positions as i32 as usize);
    }
}

/// The cosine and sine of each feature's angle, both `[rows or 1, length, 1, size]`.
#[derive(Clone, Copy)]
pub struct Rotations<'g> {
    cos: Value<'g>,
    sin: Value<'g>,
}

impl<'g> Rotations<'g> {
    /// Rotates heads of the shape `[rows, length, heads, size]`. Swapping their halves is only a
    /// view.
    pub fn apply(self, x: Value<'g>) -> Value<'g> {
        let halves = |x: Value<'g>| x.reshape(&[x.size(0), x.size(1), x.size(2), 2, x.size(3) / 2]);
        (halves(x) * halves(self.cos) + halves(x).flip(3) * halves(self.sin)).reshape(&x.shape())
    }
}

impl ScalingSettings {
    fn required(&self, key: &str) -> Result<f64> {
        self.keys.positive(key)?.ok_or_else(|| self.keys.wrong(key, "a positive number"))
    }
}

fn linear(rotary: &mut Rotary, settings: &ScalingSettings) -> Result<()> {
    let factor = settings.required("factor")?;
    rotary.slow(factor, |_, _| 1.0);
    rotary.extend_limit(settings.original_positions * factor);
    Ok(())
}

/// Slows the planes that made few turns in the original context, and leaves those that made many.
fn llama3(rotary: &mut Rotary, settings: &ScalingSettings) -> Result<()> {
    let few = settings.required("low_freq_factor")?;
    let many = settings.required("high_freq_factor")?;
    if many < few {
        return Err(settings.keys.wrong("high_freq_factor", "at least `low_freq_factor`"));
    }
    let turns = |frequency| settings.original_positions * frequency / TAU;
    rotary.slow(settings.required("factor")?, |_, frequency| {
        (many - turns(frequency)) / (many - few)
    });
    Ok(())
}

/// As [`llama3`], with a ramp over the planes' indices, and a gain that sharpens attention.
fn yarn(rotary: &mut Rotary, settings: &ScalingSettings) -> Result<()> {
    let ScalingSettings { ref keys, base, original_positions } = *settings;
    let factor =
        keys.positive("factor")?.unwrap_or(rotary.position_limit as f64 / original_positions);
    // transformers takes a 0 for an absent key.
    let given = |key| {
        let number = keys.get(key, "a positive number", |x| x.as_f64().filter(|&x| x >= 0.0));
        number.map(|x| x.filter(|&x| x > 0.0))
    };

    let size = 2.0 * rotary.frequencies.len() as f64;
    let plane_making =
        |turns: f64| size * (original_positions / (turns * TAU)).ln() / (2.0 * base.ln());
    let mut first = plane_making(given("beta_fast")?.unwrap_or(32.0));
    let mut last = plane_making(given("beta_slow")?.unwrap_or(1.0));
    if keys.flag("truncate", true)? {
        (first, last) = (first.floor(), last.ceil());
    }
    let first = first.max(0.0);
    let last = last.min(size - 1.0);
    let span = if first == last { 0.001 } else { last - first };
    rotary.slow(factor, |plane, _| (plane - first) / span);

    let gain = |slope: f64| 1.0 + 0.1 * slope * factor.max(1.0).ln();
    let usual = given("mscale")?
        .zip(given("mscale_all_dim")?)
        .map_or(gain(1.0), |(a, b)| gain(a) / gain(b));
    rotary.gain = keys.positive("attention_factor")?.unwrap_or(usual);
    rotary.extend_limit(original_positions * factor);
    Ok(())
}
