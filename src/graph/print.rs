//! Graphs as text, for snapshots and for people.

use std::fmt;

use rustc_hash::FxHashMap;

use super::{Graph, Op};

/// A line for each live node, with constants written where they are used.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut names = FxHashMap::default();
        let mut count = 0;
        for value in self.live() {
            if let Some(x) = value.as_scalar() {
                names.insert(value, x.to_string());
                continue;
            }
            write!(f, "%{count}: {}{:?} = {}", value.dtype(), value.shape(), value.op())?;
            value.inputs().iter().try_for_each(|x| write!(f, " {}", names[x]))?;
            writeln!(f)?;
            names.insert(value, format!("%{count}"));
            count += 1;
        }
        self.outputs().iter().try_for_each(|(name, value)| writeln!(f, "{name} = {}", names[value]))
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Input(leaf) => write!(f, "Input {}", leaf.port),
            Self::Weight(leaf) => write!(f, "Weight {}", leaf.port),
            Self::Unary(op) => write!(f, "{op:?}"),
            Self::Binary(op) => write!(f, "{op:?}"),
            Self::Move(movement) => write!(f, "{movement:?}"),
            Self::Reduce(reduction, axes) => write!(f, "{reduction:?}{axes:?}"),
            other => write!(f, "{other:?}"),
        }
    }
}
