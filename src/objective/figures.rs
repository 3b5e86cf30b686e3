//! The figures that an objective reports, each as a sum and a count.

use std::collections::BTreeMap;

use crate::graph::{Graph, Mode, Origin, Port, StepInput, Value};
use crate::tensor::DType;

/// The figure that training minimises.
pub const LOSS: &str = "loss";
/// The share of the targets that the model got right.
pub const ACCURACY: &str = "accuracy";

/// Figures by name, over any number of micro-batches.
#[derive(Clone, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Figures(BTreeMap<String, Mean>);

/// A mean that has not been divided yet, so that parts of a batch can be added exactly.
#[derive(Clone, Copy, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Mean {
    pub sum: f64,
    pub count: f64,
}

/// What an objective's formula gives. Each is summed over all its elements.
pub(super) struct Terms<'g> {
    pub loss: Value<'g>,
    /// Which targets count, or how many.
    pub targets: Value<'g>,
    /// Which targets the model got right, if the loss has an accuracy.
    pub correct: Option<Value<'g>>,
}

impl<'g> Terms<'g> {
    /// For a loss with a term for every element, of which only the real ones count.
    pub fn of_real(is_real: Value<'g>, losses: Value<'g>, correct: Option<Value<'g>>) -> Self {
        let correct = correct.map(|correct| correct & is_real);
        Self { loss: is_real.select(losses, 0.0), targets: is_real, correct }
    }

    /// Makes each figure's sum and count outputs of the graph.
    pub fn publish(self, mode: Mode) {
        let accuracy = self.correct.filter(|_| mode == Mode::Evaluation);
        for (figure, sum) in [(LOSS, Some(self.loss)), (ACCURACY, accuracy)] {
            let Some(sum) = sum else { continue };
            for (port, part) in [(Port::Sum(figure), sum), (Port::Count(figure), self.targets)] {
                part.graph().set_output(port, part.cast(DType::F32).total());
            }
        }
    }
}

/// The nodes that are added from now on belong to the layer `loss`, at which a stage may start.
pub fn enter_loss(graph: &Graph) {
    graph.enter(Origin { layer: "loss".into(), node: "loss".into() });
}

pub(super) fn real_rows(graph: &Graph) -> Value<'_> {
    graph.step_input(StepInput::RealRows)
}

impl Figures {
    /// A figure that was not reported has no terms.
    pub fn get(&self, figure: &str) -> Mean {
        self.0.get(figure).copied().unwrap_or_default()
    }

    /// Adds what a graph gave at one of its sum or count ports.
    pub fn add_output(&mut self, port: &Port, value: f64) {
        match *port {
            Port::Sum(figure) => self.add(figure, Mean { sum: value, count: 0.0 }),
            Port::Count(figure) => self.add(figure, Mean { sum: 0.0, count: value }),
            _ => unreachable!("{port} is no part of a figure"),
        }
    }

    fn add(&mut self, figure: &str, part: Mean) {
        let mean = self.0.entry(figure.into()).or_default();
        mean.sum += part.sum;
        mean.count += part.count;
    }
}

impl<'a> std::iter::Sum<&'a Self> for Figures {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        let mut whole = Self::default();
        parts.flat_map(|part| &part.0).for_each(|(figure, &mean)| whole.add(figure, mean));
        whole
    }
}

impl Mean {
    /// NaN if it has no terms.
    pub fn value(self) -> f64 {
        self.sum / self.count
    }
}
