//! Where a graph can be cut, and what those places are called.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::chunks::is_work;
use crate::graph::{Graph, Origin, Value};
use crate::names::nearest;
use crate::plan::error::PlanError;

/// The *points* are the positions in the source model at which some work starts. A cut goes just
/// before one, and is known by its index.
pub struct Cuts {
    origins: Arc<Vec<Origin>>,
    /// Each point's position. A graph with no work has one point all the same.
    pub positions: Vec<usize>,
    /// For each point, the size of the values that a cut there would send.
    pub crossing_bytes: Vec<usize>,
    /// Each layer, and its first point.
    layers: BTreeMap<String, usize>,
}

impl Cuts {
    pub fn of(graph: &Graph) -> Self {
        let work: Vec<_> = graph.live().into_iter().filter(|&value| is_work(value)).collect();
        let mut positions = Vec::from_iter(BTreeSet::from_iter(work.iter().map(|x| x.position())));
        positions.resize(positions.len().max(1), 0);

        let mut last_reader = FxHashMap::default();
        for value in work {
            let sources = value.inputs().into_iter().map(Value::unmoved).filter(|&x| is_work(x));
            last_reader.extend(sources.map(|source| (source, value.position())));
        }
        let mut crossing_bytes = vec![0; positions.len()];
        for (source, read_at) in last_reader {
            let [first, end] =
                [source.position(), read_at].map(|at| positions.partition_point(|&p| p <= at));
            crossing_bytes[first..end].iter_mut().for_each(|bytes| *bytes += source.bytes());
        }

        let (origins, mut layers) = (graph.origins(), BTreeMap::new());
        for (point, &position) in positions.iter().enumerate() {
            for layer in enclosing(&origins[position].layer) {
                layers.entry(layer.to_owned()).or_insert(point);
            }
        }
        Self { origins, positions, crossing_bytes, layers }
    }

    /// The point whose work includes that at `position`.
    pub fn point_at(&self, position: usize) -> usize {
        self.positions[1..].partition_point(|&start| start <= position)
    }

    /// The points that the planner chooses `chunks` starts from: those of layers or, if they run
    /// out, all. A file with no layer names has only the loss for a layer.
    pub fn candidates(&self, chunks: usize) -> Vec<usize> {
        let layers: BTreeSet<_> = self.layers.values().copied().chain([0]).collect();
        match layers.len() > chunks.max(2) {
            true => layers.into_iter().collect(),
            false => (0..self.positions.len()).collect(),
        }
    }

    /// The layers that a stage after the first may start at, in order.
    pub fn layer_names(&self) -> Vec<String> {
        let mut layers: Vec<_> = self.layers.iter().filter(|(_, point)| **point > 0).collect();
        layers.sort_by_key(|(_, point)| **point);
        layers.into_iter().map(|(name, _)| name.clone()).collect()
    }

    /// What `starts_at` would call a point: the outermost numbered layer that starts there, or else
    /// the outermost layer, or else the node.
    pub fn name_of(&self, point: usize) -> String {
        let origin = &self.origins[self.positions[point]];
        let names = enclosing(&origin.layer).filter(|&layer| self.layers[layer] == point);
        names.min_by_key(|name| !is_numbered(name)).unwrap_or(&origin.node).to_owned()
    }

    /// The first point, and then the one that each name stands for.
    pub fn named(&self, names: &[String]) -> Result<Vec<usize>, PlanError> {
        let mut points = vec![0];
        for name in names {
            let node = || {
                let position = self.origins.iter().position(|origin| origin.node == *name)?;
                Some(self.positions.partition_point(|&start| start < position))
            };
            let point =
                self.layers.get(name).copied().or_else(node).filter(|&i| i < self.positions.len());
            let point = point.ok_or_else(|| {
                let nodes = self.positions.iter().map(|&position| &self.origins[position].node);
                let nearest = nearest(name, self.layers.keys().chain(nodes)).unwrap_or_default();
                PlanError::UnknownCut { name: name.clone(), nearest }
            })?;
            if points.last() >= Some(&point) {
                return Err(PlanError::OutOfOrder { name: name.clone() });
            }
            points.push(point);
        }
        Ok(points)
    }

    /// The runs of points that are recomputed as one: each outermost numbered layer, such as a
    /// transformer's block, and each stretch between those. A model with none is cut into about √n
    /// equal runs, which keeps least. The loss is in no run.
    pub fn blocks(&self) -> Vec<Range<usize>> {
        let count = self.layers.get("loss").map_or(self.positions.len(), |&loss| loss);
        let block = |point: usize| {
            enclosing(&self.origins[self.positions[point]].layer).find(|x| is_numbered(x))
        };
        let mut starts: Vec<_> =
            (0..count).filter(|&i| i == 0 || block(i) != block(i - 1)).collect();
        if starts.len() < 2 {
            starts = (0..count).step_by(count.isqrt().max(2)).collect();
        }
        starts
            .iter()
            .zip(starts.iter().skip(1).chain([&count]))
            .map(|(&start, &end)| start..end)
            .collect()
    }
}

/// `a`, `a.b` and `a.b.c`, for `a.b.c`.
pub fn enclosing(path: &str) -> impl Iterator<Item = &str> {
    let ends = path.match_indices('.').map(|(at, _)| at).chain([path.len()]);
    ends.filter(|&end| end > 0).map(|end| &path[..end])
}

fn is_numbered(layer: &str) -> bool {
    layer.ends_with(|c: char| c.is_ascii_digit())
}
