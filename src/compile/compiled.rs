//! The compiler's result: a program for each pass, and the places that it chose.

use std::collections::BTreeMap;

use super::{Arena, Pass, Place, Program};
use crate::graph::Port;

#[derive(Clone, Debug, Default)]
pub struct Compiled {
    pub forward: Program,
    pub backward: Program,
    pub weight_gradient: Program,
    /// For each buffer in the slot: the position of the work that fills it, and its size.
    pub kept: Vec<(usize, usize)>,
    /// The places that the compiler chose for ports. Each value is contiguous.
    pub places: BTreeMap<Port, Place>,
    /// The contents of [`Arena::Constants`].
    pub constants: Vec<u8>,
}

impl Compiled {
    pub fn program(&self, pass: Pass) -> &Program {
        [&self.forward, &self.backward, &self.weight_gradient][pass as usize]
    }

    /// How large `arena` must be, for all its programs and their ports.
    pub fn bytes_used(&self, arena: Arena) -> usize {
        let ports = self.places.values().filter(|place| place.arena == arena);
        let programs = Pass::ALL.map(|pass| self.program(pass).bytes_used(arena));
        ports.map(|place| place.end()).chain(programs).max().unwrap_or(0)
    }
}
