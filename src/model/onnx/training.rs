//! Applies to an import for training what the exporter recorded: stopped gradients, and buffers
//! that the forward pass changes.

use rustc_hash::{FxHashMap, FxHashSet};

use super::OnnxModel;
use super::blocks::Blocks;
use super::buffers::{self, Mutation};
use super::error::OnnxError;
use crate::graph::{Op, Value};

/// What one import has seen so far. A position is a node's place in the main graph.
pub struct TrainingImport<'g> {
    model: &'g OnnxModel,
    /// The block that computed each value, if one did.
    sources: FxHashMap<&'g str, usize>,
    /// The values that the forward pass stores in a buffer.
    stored: FxHashSet<&'g str>,
    blocks: Blocks<'g>,
}

impl<'g> TrainingImport<'g> {
    pub fn new(model: &'g OnnxModel) -> Self {
        let stored = buffers::stored_values(&model.main);
        Self { model, sources: FxHashMap::default(), stored, blocks: Blocks::default() }
    }

    /// Fails if the nodes that are `needed` record something that cannot be followed.
    pub fn check(&self, needed: &[bool]) -> Result<(), OnnxError> {
        let computed = self.model.main.node.iter().zip(needed).filter(|(_, needed)| **needed);
        let computed: FxHashSet<_> = computed.flat_map(|(node, _)| &node.output).collect();
        for (position, node) in self.model.main.node.iter().enumerate().filter(|x| needed[x.0]) {
            if self.model.records[position].has_lost_detach {
                let problem = "reads the result of `detach()`, but the exporter's optimizer left \
                               no sign of which input that is";
                let advice = "export the model with `optimize=False`";
                return Err(self.refusal(position, problem.into(), advice.into()));
            }
            if let Some(mean) = &self.model.records[position].lost_statistic
                && !self.model.accepts_lost_statistics
            {
                let problem = format!(
                    "is an InstanceNorm that updates `{mean}`, but the exporter left out its \
                     running statistics"
                );
                let advice = "export it with `track_running_stats=False`, or in `eval()` to train \
                              with its statistics as they are";
                return Err(self.refusal(position, problem, advice.into()));
            }
            for name in node.reads() {
                let Some(Mutation { target, update, is_parameter }) = self.moving(name) else {
                    continue;
                };
                let problem = match update {
                    _ if *is_parameter => "and troupe changes a parameter only by the optimizer",
                    Some(update) if computed.contains(update) => continue,
                    _ => "but the exporter left out the nodes that compute its new value",
                };
                let problem =
                    format!("reads `{target}`, which the forward pass changes, {problem}");
                let remedy = match is_parameter {
                    true => {
                        "export the model without that change, such as an embedding's `max_norm`"
                    }
                    false => {
                        "export with `optimize=False`, and update the buffer before it is read"
                    }
                };
                let advice =
                    format!("{remedy}; or keep it constant with `model.freeze = [{name:?}]`");
                return Err(self.refusal(position, problem, advice));
            }
        }
        Ok(())
    }

    /// The input at `slot` of the node at `position`, whose name in the file stands for `value`.
    pub fn input(&mut self, position: usize, slot: usize, value: Value<'g>) -> Value<'g> {
        let record = &self.model.records[position];
        let name = &self.model.main.node[position].input[slot];
        let source = self.sources.get(name.as_str()).filter(|&&block| Some(block) != record.block);
        match source {
            _ if !may_have_gradient(value) => value,
            _ if record.detaches || record.detached_inputs.contains(&slot) => value.detach(),
            Some(&block) if self.model.no_grad != Some(false) => self.blocks.leave(block, value),
            _ => value,
        }
    }

    /// The result called `name` of the node at `position`, which computed `value`.
    pub fn result(&mut self, position: usize, name: &'g str, value: Value<'g>) -> Value<'g> {
        let block = self.model.records[position].block;
        self.sources.extend(block.map(|block| (name, block)));
        if !self.stored.contains(name) {
            return value;
        }
        block.into_iter().for_each(|block| self.blocks.note_stored(block, value));
        let mut result = value;
        for (buffer, mutation) in &self.model.mutations {
            if mutation.update.as_deref() != Some(name) {
                continue;
            }
            // The next step reads this value, so PyTorch can have kept no gradient with it.
            result = value.detach();
            let shape = self.model.weights[buffer].shape();
            if self.model.moving.contains(buffer) && value.shape() == shape {
                value.graph().weight(buffer, shape).move_to(value);
            }
        }
        result
    }

    /// Fails if the gradient of `output` depends on the kind of a block, which nothing settles.
    pub fn finish(&self, output: Value<'g>) -> Result<(), OnnxError> {
        let is_trained = |x: Value| x.is_weight_outside(&self.model.frozen);
        let is_open = self.model.no_grad.is_none();
        let Some(block) = self.blocks.first_in_doubt(output, is_trained).filter(|_| is_open) else {
            return Ok(());
        };
        let problem = "starts a block of `torch.no_grad()` or of `torch.autocast`, and the file \
                       does not say which";
        let advice = "set `model.no_grad = true` to stop gradients at such blocks, or `false` to \
                      train through them";
        Err(self.refusal(block, problem.into(), advice.into()))
    }

    /// What changes the initializer called `name`, unless the job keeps it constant.
    fn moving(&self, name: &str) -> Option<&'g Mutation> {
        self.model.mutations.get(name).filter(|_| self.model.moving.contains(name))
    }

    fn refusal(&self, position: usize, problem: String, advice: String) -> OnnxError {
        let node = self.model.origins[position].node.clone();
        OnnxError::Recorded { path: self.model.path.clone(), node, problem, advice }
    }
}

fn may_have_gradient(value: Value) -> bool {
    value.reads_weight() && value.dtype().is_float() && value.op() != Op::Detach
}
