//! Fills a stage's segments from a checkpoint or from the model, a tensor at a time.

use std::ops::Range;

use bytes::Bytes;

use super::executor::Executor;
use super::groups::Alone;
use crate::model::Model;
use crate::plan::{Content, HeldWeight, Role, Routine, StagePlan};
use crate::runtime::error::TrainError;
use crate::runtime::state::{HeldPart, SavedTensor, Start, StateKind};
use crate::tensor::{Format, Stored, release_pages};

type Result = std::result::Result<(), TrainError>;

impl Executor {
    /// Reads this stage's own tensors, and no others. Calls `advanced` after each.
    pub fn load(&mut self, start: &Start, model: &Model, advanced: impl Fn()) -> Result {
        let (plan, step) = (self.plan.clone(), start.position.step);
        if let Some(scale) = start.position.loss_scale {
            self.versions.set_loss_scale(scale.later, step + 2);
            self.versions.set_loss_scale(scale.next, step + 1);
        }
        for kind in StateKind::all(&plan) {
            for weight in
                plan.store.weights.iter().filter(|x| kind.is_held_for(x) && !x.span.is_empty())
            {
                match weight.format {
                    Format::Quantized(_) => self.load_packed(&plan, weight, start, model)?,
                    _ => self.load_plain(&plan, kind, weight, start, model)?,
                }
                model.release_pages();
                advanced();
            }
        }
        model.require_unchanged()?;
        if let Some(place) = plan.store.rounding_counters(&plan.store.shard) {
            let counters = plan.store.rounding_counter_values();
            self.write_shared(bytemuck::cast_slice(&counters), place, step)?;
        }
        if plan.routines.contains_key(&Routine::RoundAll) {
            (0..plan.versions as u64)
                .try_for_each(|step| self.routine(Routine::RoundAll, step, &mut Alone))?;
        }
        self.synchronize()?;
        // Loading is no part of any step.
        Ok(self.take_spans().map(drop)?)
    }

    fn load_plain(
        &mut self,
        plan: &StagePlan,
        kind: StateKind,
        weight: &HeldWeight,
        start: &Start,
        model: &Model,
    ) -> Result {
        let content = if weight.role == Role::Frozen { Content::Frozen } else { kind.content };
        for part in HeldPart::all(&plan.store, content, &weight.span) {
            let tensor = part.tensor(kind, weight);
            let Some(values) = start.tensor(&tensor, model)? else { continue };
            let bytes = match plan.store.piece_of(weight) {
                Some(piece) => padded(&piece.of(&values), &tensor.piece(piece)),
                None => padded(&values, &tensor),
            };
            let [first, end] = [part.span.start, part.span.end].map(|at| {
                ((weight.skipped + at - weight.span.start) / part.block * tensor.encoding.bytes())
                    .min(bytes.len())
            });
            self.write_shared(&bytes[first..end], part.place, start.position.step + kind.age)?;
            release_pages(values.bytes());
        }
        Ok(())
    }

    fn load_packed(
        &mut self,
        plan: &StagePlan,
        weight: &HeldWeight,
        start: &Start,
        model: &Model,
    ) -> Result {
        if start.has_trained(&weight.name) {
            return Err(TrainError::QuantizesTrained { name: weight.name.clone() });
        }
        let packed = model.packed_weight(&weight.name);
        let segment = plan.store.segment(Content::Frozen, &weight.span);
        let scales = segment.scales(&weight.span).expect("it is quantised");
        let piece = |whole: &Bytes, bytes: fn(Format, usize) -> usize| {
            let Some(mut piece) = plan.store.piece_of(weight) else { return whole.clone() };
            piece.division = model.quantized()[&weight.name].of_codes(piece.division);
            let of_run = |run: Range<usize>| {
                &whole[bytes(weight.format, run.start)..bytes(weight.format, run.end)]
            };
            Vec::from_iter(piece.runs(packed.shape()).map(of_run)).concat().into()
        };
        let own = |whole: &Bytes, bytes: fn(Format, usize) -> usize| {
            let piece = piece(whole, bytes);
            let held = [weight.skipped, weight.skipped + weight.span.len()];
            let [first, end] = held.map(|at| bytes(weight.format, at).min(piece.len()));
            piece.slice(first..end)
        };
        self.write_shared(
            &own(packed.codes(), Format::value_bytes),
            segment.values(&weight.span),
            0,
        )?;
        Ok(self.write_shared(&own(packed.scales(), Format::scale_bytes), scales, 0)?)
    }
}

/// A tensor's values, in the type and shape in which the stage holds it. Only a matrix is padded.
fn padded(
    values: &Stored,
    SavedTensor { encoding, shape, padded_shape, .. }: &SavedTensor,
) -> Bytes {
    let values = values.converted(*encoding).bytes().clone();
    if shape == padded_shape {
        return values;
    }
    let [kept, stride] = [shape, padded_shape].map(|x| x[1] * encoding.bytes());
    let mut wide = vec![0; padded_shape[0] * stride];
    for (to, row) in wide.chunks_mut(stride).zip(values.chunks(kept.max(1))) {
        to[..kept].copy_from_slice(row);
    }
    wide.into()
}
