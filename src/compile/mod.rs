//! Fuses a graph into kernels and gives every value a place in memory.
//!
//! It is a pure function of the graph, and does not know which device will run the result.
//! A forward and a backward pass are compiled as one graph, so "saving for backward" is not a
//! mechanism: what is cheap is inlined wherever it is read, and the rest is simply still alive.
//!
//! | step | decides |
//! | --- | --- |
//! | `lower` | the forms that devices run |
//! | `layout` | which values are computed just once, and who writes straight to their destination |
//! | `fuse` | the order of tasks, and which of those values share a kernel |
//! | `emit`, `library` | each task's work |
//! | `memory` | each buffer's place |

mod calls;
mod effort;
mod emit;
mod fuse;
mod group;
mod kernel;
mod layout;
mod lower;
mod memory;
mod print;
mod program;

use std::collections::BTreeMap;

pub use effort::Effort;
pub use kernel::{Access, Extent, Instruction, Kernel, Register, Store, Varies};
pub use program::*;

use crate::graph::{Graph, Port};

/// Compiles the outputs of `graph`. A leaf or output that `ports` omits has the default binding.
pub fn compile(graph: &Graph, ports: &PortBindings) -> Compiled {
    let graph = lower::lower(graph);
    let mut memory = memory::Memory::default();
    let layout = layout::Layout::new(&graph, ports, &mut memory);
    let passes = fuse::fuse(&graph, ports, &layout, &mut memory);
    memory.plan(passes)
}

pub type PortBindings = BTreeMap<Port, PortBinding>;

/// How a value enters or leaves the programs.
#[derive(Clone, Copy, Debug, Default)]
pub struct PortBinding {
    /// An input arrives just before this pass, and an output is taken just after it.
    pub pass: Pass,
    /// `None` lets the compiler choose.
    pub place: Option<Place>,
    /// A weight's narrow copy, if it has one.
    pub narrow_place: Option<Place>,
    pub write: Write,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Pass {
    #[default]
    Forward,
    Backward,
    /// Where a schedule puts them off: the products and scatters that add to a weight's gradient.
    WeightGradient,
}

impl Pass {
    pub const ALL: [Self; 3] = [Self::Forward, Self::Backward, Self::WeightGradient];

    pub fn letter(self) -> char {
        ['F', 'B', 'W'][self as usize]
    }
}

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
