//! Computes a graph's output on the CPU, outside any plan, for checks that come before training.

use crate::compile::{Arena, Compiled, Place, PortBindings, Residence, compile};
use crate::device::{Arenas, Bound, Device, DeviceId, Region, Result};
use crate::graph::Graph;
use crate::tensor::{DType, Stored};

/// A graph in f32, compiled and bound to memory of its own.
pub struct Standalone {
    device: Box<dyn Device>,
    compiled: Compiled,
    arenas: Arenas,
    program: Bound,
}

impl Standalone {
    pub fn new(graph: &Graph) -> Result<Self> {
        let compiled = compile(graph, &PortBindings::new());
        let mut device = DeviceId::Cpu.open(rayon::current_num_threads())?;
        let mut arenas = Arenas::default();
        for arena in [Arena::Slot, Arena::Scratch, Arena::Constants] {
            let constants = if arena == Arena::Constants { compiled.constants.len() } else { 0 };
            let bytes = compiled.bytes_used(arena, Residence::Device).max(constants);
            arenas[(arena, Residence::Device)] = Some(device.allocate(bytes)?);
        }
        let loaded = device.load(&[&compiled.forward])?[0];
        let program = device.bind(loaded, &arenas)?;
        let bytes = compiled.constants.len();
        let constants = Place::on_device(Arena::Constants, 0, bytes);
        device.upload(&compiled.constants, region(&arenas, constants, bytes))?;
        Ok(Self { device, compiled, arenas, program })
    }

    /// Sets an input or a weight. A run may overwrite either, so each run needs them all again.
    pub fn set(&mut self, name: &str, values: &Stored) -> Result<()> {
        let Some(&place) = self.compiled.places.get(&name.into()) else { return Ok(()) };
        self.device.upload(values.bytes(), region(&self.arenas, place, values.bytes().len()))
    }

    /// Runs the graph, and returns the first `count` floats of the output called `name`.
    pub fn run(&mut self, name: &str, count: usize) -> Result<Vec<f32>> {
        self.device.run(self.program)?;
        let mut bytes = vec![0; count * DType::F32.bytes()];
        let from = region(&self.arenas, self.compiled.places[&name.into()], bytes.len());
        self.device.download(from, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }
}

fn region(arenas: &Arenas, place: Place, bytes: usize) -> Region {
    arenas.region(Place { bytes, ..place })
}
