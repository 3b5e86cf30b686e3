//! Fuses a graph into kernels and gives every value a place in memory.
//!
//! It is a pure function of the graph, and does not know which device will run the result.
//! A forward and a backward pass are compiled as one graph, so "saving for backward" is not a
//! mechanism: what is cheap is inlined wherever it is read, and the rest is simply still alive.
//!
//! | step | decides |
//! | --- | --- |
//! | `lower`, `joined`, `updates`, `aligned`, `sweep` | the forms that devices run |
//! | `layout` | which values are computed just once, and who writes straight to their destination |
//! | `order` | the pass that each value is in, and its turn there |
//! | `fuse`, `group` | which of those values share a kernel |
//! | `emit` | each kernel's instructions |
//! | `calls`, `forms` | the work that is not fused, such as a matmul, and the strides that it accepts |
//! | `epilogue` | which kernels join the product that they read |
//! | `derive` | where weights that are held in another format are decoded |
//! | `shards` | where sharded weights are gathered, and their gradients reduced |
//! | `stream` | when buffers in the host's memory are fetched and evicted |
//! | `memory` | each buffer's place |

mod aligned;
mod binding;
mod buffer;
mod calls;
mod collective;
mod compiled;
mod derive;
mod effort;
mod emit;
mod epilogue;
mod forms;
mod fuse;
mod group;
mod joined;
mod kernel;
mod layout;
mod lower;
mod memory;
mod order;
mod print;
mod program;
mod shards;
mod stream;
mod sweep;
mod updates;

pub use binding::{Pass, PortBinding, PortBindings};
pub use collective::{CollectiveWork, Phase};
pub use compiled::{Compiled, SavedBuffer};
pub use effort::Effort;
pub use kernel::{Access, Extent, Instruction, Kernel, Register, Store, Varies, Write};
pub use program::{
    ALIGNMENT_BYTES, Arena, AttentionGradients, AttentionWork, ConvolutionWork, Decode, Direction,
    Epilogue, Fp8Transpose, MatMul, Operand, Place, PoolWork, Program, Residence, Task, Transfer,
    Work,
};
pub use stream::Streaming;

use crate::graph::Graph;

/// Compiles the outputs of `graph`. A leaf or output that `ports` omits has the default binding.
/// Tasks work on each port where it lies, which suits the host's memory only if they pass over it once.
pub fn compile(graph: &Graph, ports: &PortBindings) -> Compiled {
    compile_with(graph, ports, None)
}

/// As [`compile`], but what lies in the host's memory is brought to the device for its tasks.
pub fn compile_streaming(graph: &Graph, ports: &PortBindings, streaming: Streaming) -> Compiled {
    compile_with(graph, ports, Some(streaming))
}

fn compile_with(graph: &Graph, ports: &PortBindings, streaming: Option<Streaming>) -> Compiled {
    let graph = lower::lower(graph);
    let mut memory = memory::MemoryPlanner::default();
    let layout = layout::ValueLayout::new(&graph, ports, &mut memory);
    let passes = order::tasks(&graph, ports, &layout, &mut memory);
    let passes = epilogue::with_epilogues(passes, &memory.buffers);
    let passes = passes.map(|tasks| derive::with_decoding(tasks, &mut memory.buffers));
    let layers = streaming.map_or(1, |streaming| streaming.layers);
    let mut passes =
        passes.map(|tasks| shards::with_collectives(tasks, &mut memory.buffers, layers));
    if let Some(streaming) = streaming {
        passes = stream::stream(passes, &mut memory.buffers, streaming);
    }
    memory.plan(passes)
}
