//! Chooses the frozen weights that are held in 4 or 8 bits, and gives their codes.
//!
//! A model's graph does not change: a quantised weight is one whose values its codes decide.

use std::collections::{BTreeMap, BTreeSet};

use super::Model;
use super::error::{ModelError, unfit};
use super::layers::{LinearLayer, linear_layers};
use crate::graph::Value;
use crate::tensor::{Quantization, Quantized, QuantizedWeight};

impl Model {
    /// Quantises the `frozen` weights of the linear layers that `output` depends on, as the model's
    /// files or `model.quantize` say. `output` is of a graph without adapters.
    pub fn quantize(&mut self, output: Value, frozen: &BTreeSet<String>) -> Result<(), ModelError> {
        if self.settings.quantized_in_checkpoint.is_some() {
            return Ok(());
        }
        let mut layers = linear_layers(output);
        layers.retain(|layer| !layer.is_tied && !self.ties.is_shared(&layer.weight));
        let in_files = self.source.quantization();
        self.quantized = match (in_files, self.settings.quantize) {
            (None, None) => return Ok(()),
            (None, Some(asked)) => self.chosen_to_quantize(layers, frozen, asked)?,
            (Some(stored), Some(asked)) if stored != asked => {
                return Err(unfit(
                    format!("`model.quantize` is {asked}, but {} is in {stored}", self.name()),
                    "remove it: a model that is already quantised keeps its own codes",
                ));
            }
            (Some(_), _) => {
                let layers = layers.iter().filter(|layer| self.stays_as_loaded(layer, frozen));
                let stored = |layer: &LinearLayer| {
                    Some((layer.weight.clone(), self.source.quantized(&layer.weight)?))
                };
                layers.filter_map(stored).collect()
            }
        };
        if self.settings.quantize.is_some() && self.quantized.is_empty() {
            return Err(unfit(
                "`model.quantize` has nothing to quantise: it applies to the frozen weights of \
                 linear layers, and none of those is frozen",
                "add a `[lora]` table, or name some of those weights in `model.freeze`",
            ));
        }
        Ok(())
    }

    /// The frozen weights that are quantised, by name.
    pub fn quantized(&self) -> &BTreeMap<String, QuantizedWeight> {
        &self.quantized
    }

    /// The codes of one of [`Model::quantized`], as `[out, in]`. Each call makes them anew, unless
    /// the model's files hold them.
    pub fn packed_weight(&self, name: &str) -> Quantized {
        let format = self.quantized[name];
        let stored = self.source.as_folder().and_then(|model| model.packed_weight(name));
        stored.unwrap_or_else(|| format.pack(&self.source.weight(name)))
    }

    /// What a user of the adapter must know of its base, if that is not as its files have it.
    pub fn base_advice(&self) -> Option<String> {
        let is_altered = self.has_peft_adapter() && self.source.quantization().is_none();
        let quantization = self.quantized.values().next().filter(|_| is_altered)?.quantization;
        let how = match quantization {
            Quantization::Int8 => "which peft cannot load; the merged model has that base".into(),
            _ => format!(
                "so load that base with BitsAndBytesConfig(load_in_4bit=True, \
                 bnb_4bit_quant_type=\"{quantization}\")"
            ),
        };
        Some(format!(
            "the adapter was trained on {} quantised to {quantization}, {how}",
            self.name()
        ))
    }

    /// Those of the `layers` that `model.quantize` applies to. Fails if it could apply to none.
    fn chosen_to_quantize(
        &self,
        mut layers: Vec<LinearLayer>,
        frozen: &BTreeSet<String>,
        quantization: Quantization,
    ) -> Result<BTreeMap<String, QuantizedWeight>, ModelError> {
        layers.retain(|layer| !layer.is_head);
        if layers.is_empty() {
            return Err(unfit(
                "`model.quantize` has nothing to quantise: the model has no linear layer but its \
                 output head and those with tied weights",
                "remove it",
            ));
        }
        layers.retain(|layer| self.stays_as_loaded(layer, frozen));
        let entry = |LinearLayer { weight, is_transposed, .. }| {
            (weight, QuantizedWeight { quantization, is_transposed })
        };
        Ok(layers.into_iter().map(entry).collect())
    }

    /// Whether neither training nor an adapter puts other values in place of the layer's weight.
    fn stays_as_loaded(
        &self,
        LinearLayer { weight, .. }: &LinearLayer,
        frozen: &BTreeSet<String>,
    ) -> bool {
        let is_given = self.starting_adapter.as_ref().is_some_and(|x| x.tensor(weight).is_some());
        let trains_rows = self.adapters.as_ref().is_some_and(|x| x.tokens.0.contains_key(weight));
        frozen.contains(weight) && !is_given && !trains_rows
    }
}
