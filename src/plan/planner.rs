//! A workload, with its graph in the form that the stages hold it, ready to be cut.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::cost::{CostModel, LayerCosts, Processor};
use super::memory::Store;
use super::split::{Chunks, Cuts};
use super::workload::Workload;
use crate::compile::{Pass, compile};
use crate::device::Priority;
use crate::graph::{Graph, Siblings, WeightLayout};

pub struct Planner<'a> {
    pub(crate) workload: &'a Workload<'a>,
    pub(crate) cost_model: &'a CostModel,
    pub(crate) weights: WeightLayout,
    /// The main entry's graph, with its weights as the stages hold them.
    pub(crate) whole: Graph,
    pub(crate) cuts: Cuts,
    known_layer_costs: RefCell<BTreeMap<Processor, Rc<LayerCosts>>>,
}

impl<'a> Planner<'a> {
    pub fn new(workload: &'a Workload<'a>, cost_model: &'a CostModel) -> Self {
        let main = workload.main();
        let siblings =
            Siblings::find(&main.graph, main.loss(), workload.frozen, |x| workload.group_of(x));
        let (weights, whole) =
            WeightLayout::choose(&main.graph, siblings, workload.frozen, workload.dtype);
        Self {
            workload,
            cost_model,
            weights,
            cuts: Cuts::of(&whole),
            whole,
            known_layer_costs: RefCell::default(),
        }
    }

    /// Another of the workload's graphs, with its weights as the stages hold them.
    pub(crate) fn as_held(&self, graph: &Graph) -> Graph {
        self.weights.apply(graph)
    }

    pub(crate) fn layer_costs(&self, on: Processor) -> Rc<LayerCosts> {
        let make = || {
            let mut whole = Chunks::split(&self.whole, &[0]);
            whole.expand_refused_attention(&[on.device], Priority::of(self.workload.deterministic));
            whole.differentiate(&self.whole, self.workload);
            let store =
                Store::for_stages(&[&whole], &[0], &self.weights.siblings, self.workload).remove(0);
            let compiled =
                compile(&whole.graphs[0], &store.ports(&whole.graphs[0], Pass::Backward));
            Rc::new(LayerCosts::new(
                (&self.whole, &compiled, &store),
                self.workload.rows,
                &self.cuts,
                (self.cost_model, on),
            ))
        };
        self.known_layer_costs
            .borrow_mut()
            .entry(self.cost_model.class_of(on))
            .or_insert_with(make)
            .clone()
    }
}
