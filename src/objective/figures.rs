//! The figures that an objective reports, each as a sum and a count.

use std::collections::BTreeMap;

use crate::graph::{Port, Value};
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

/// Makes the totals of all elements of `sum` and of `count` the graph's outputs for a figure.
pub(super) fn publish<'g>(figure: &'static str, sum: Value<'g>, count: Value<'g>) {
    for (port, part) in [(Port::Sum(figure), sum), (Port::Count(figure), count)] {
        part.graph().set_output(port, part.cast(DType::F32).total());
    }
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
