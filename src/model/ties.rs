//! Weights that train as one. The first of each group stays a weight, and the others become views
//! of it, so nothing past this module knows of them.

use std::collections::{BTreeMap, BTreeSet};

use super::error::{ModelError, unfit};
use super::onnx::Merged;
use super::source::Source;
use crate::graph::{Graph, Op};
use crate::names::nearest;
use crate::tensor::{Shape, Stored, Tensor};

/// The ties, by the name of each weight that has become a view.
#[derive(Default)]
pub(super) struct Ties(BTreeMap<String, Tie>);

struct Tie {
    /// The weight that the view shows.
    to: String,
    is_transposed: bool,
}

impl Ties {
    pub fn new(groups: &[Vec<String>], source: &Source) -> Result<Self, ModelError> {
        let shapes = source.weight_shapes();
        let mut seen = BTreeSet::new();
        for name in groups.iter().flatten() {
            if !shapes.contains_key(name) {
                let nearest = nearest(name, shapes.keys()).unwrap_or_default();
                return Err(unfit(
                    format!("`model.tie`: the model has no weight named `{name}`"),
                    format!("the nearest is `{nearest}`; `troupe plan --json` lists them"),
                ));
            } else if !seen.insert(name) {
                let advice = "put all the names of one weight in one group";
                return Err(unfit(format!("`model.tie` names `{name}` twice"), advice));
            }
        }
        let mut ties = BTreeMap::new();
        for group in groups {
            let [first, others @ ..] = &group[..] else { return Err(too_short()) };
            others.first().ok_or_else(too_short)?;
            for other in others {
                let is_transposed = orientation([first, other], &shapes, source)?;
                ties.insert(other.clone(), Tie { to: first.clone(), is_transposed });
            }
        }
        Ok(Self(ties))
    }

    /// The weight that stands for `name`, which may be itself.
    pub fn owner<'a>(&'a self, name: &'a str) -> &'a str {
        self.0.get(name).map_or(name, |tie| &tie.to)
    }

    /// Whether another weight has become a view of `name`.
    pub fn is_shared(&self, name: &str) -> bool {
        self.0.values().any(|tie| tie.to == name)
    }

    pub fn insert(&self, graph: Graph) -> Graph {
        if self.0.is_empty() {
            return graph;
        }
        graph.amend(|value| {
            let Op::Weight(leaf) = value.op() else { return None };
            let Tie { to, is_transposed } = self.0.get(leaf.name())?;
            Some(match is_transposed {
                true => value.graph().weight(to, &reversed(&leaf.shape)).transpose(),
                false => value.graph().weight(to, &leaf.shape),
            })
        })
    }

    /// The values of `name`, if it is a view, given those of the weights.
    pub fn view(&self, name: &str, values: impl Fn(&str) -> Stored) -> Option<Stored> {
        let Tie { to, is_transposed } = self.0.get(name)?;
        let values = values(to).floats();
        Some(Stored::encode(&Tensor::F32(if *is_transposed {
            values.reversed_axes()
        } else {
            values
        })))
    }
}

/// The groups for a job that names none: what was one weight before an exporter took it apart.
pub(super) fn of_export(source: &Source) -> Result<Vec<Vec<String>>, ModelError> {
    let Some(model) = source.as_onnx() else { return Ok(Vec::new()) };
    let known = model.ties();
    let Some(Merged { survivor, lost }) = model.perhaps_tied().first() else { return Ok(known) };
    let mut all = known.clone();
    for Merged { survivor, lost } in model.perhaps_tied() {
        match all.iter_mut().find(|group| group.contains(survivor)) {
            Some(group) if group.contains(lost) => {}
            Some(group) => group.push(lost.clone()),
            None => all.push(vec![survivor.clone(), lost.clone()]),
        }
    }
    Err(unfit(
        format!(
            "the exporter stored `{survivor}` and `{lost}` as one, and the file does not say \
             whether they were tied or only equal"
        ),
        format!(
            "set `model.tie = {all:?}` to train them as one, or `model.tie = {known:?}` to train \
             them apart"
        ),
    ))
}

/// Whether the second weight is the first one transposed. Of square matrices, only the values can
/// say.
fn orientation(
    names @ [first, other]: [&String; 2],
    shapes: &BTreeMap<String, Shape>,
    source: &Source,
) -> Result<bool, ModelError> {
    let [a, b] = names.map(|name| &shapes[name]);
    match (a == b, a.len() == 2 && reversed(a) == *b) {
        (true, true) => {
            let [a, b] = names.map(|name| source.weight(name).floats());
            Ok(a != b && a.t() == b)
        }
        (false, false) => Err(unfit(
            format!("`model.tie`: `{first}` is {a:?}, but `{other}` is {b:?}"),
            "tied weights have one shape, or are matrices of which one is the other transposed",
        )),
        (_, is_transposed) => Ok(is_transposed),
    }
}

fn too_short() -> ModelError {
    unfit(
        "`model.tie` has a group of fewer than two names",
        "it is a list of lists, such as [[\"wte.weight\", \"lm_head.weight\"]]",
    )
}

fn reversed(shape: &[usize]) -> Shape {
    shape.iter().rev().copied().collect()
}
