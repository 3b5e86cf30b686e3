//! Runs a graph and its gradients on a device, and compares both with the reference evaluator.

use std::collections::{BTreeMap, BTreeSet};

use troupe::compile::{
    ALIGNMENT_BYTES, Arena, Compiled, Pass, Place, PortBinding, PortBindings, Residence, Write,
    compile,
};
use troupe::device::{Arenas, Device, DeviceId, Region};
use troupe::graph::{Array, Graph, Op, Port, Value, evaluate, gradients};
use troupe::tensor::{DType, Stored, Tensor};

use crate::random::Dice;

type Arrays = BTreeMap<String, Array>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    F32,
    Bf16,
    F16,
    Fp8,
}

impl Precision {
    pub fn dtype(self) -> DType {
        [DType::F32, DType::Bf16, DType::F16, DType::Bf16][self as usize]
    }
}

/// A copy of `graph` that also has the input `∂y` for each float output `y`, and the output `∂x`
/// for each leaf `x` that has a gradient.
pub fn with_gradients(graph: &Graph) -> Graph {
    let graph = graph.clone();
    let outputs = graph.outputs().into_iter().filter(|(_, y)| y.dtype().is_float());
    let seeds: Vec<_> = outputs
        .map(|(name, y)| (y, graph.input(format!("∂{name}"), &y.shape(), y.dtype())))
        .collect();
    for (leaf, gradient) in gradients(&seeds, |x| x.leaf().is_some()) {
        let (Op::Input(leaf) | Op::Weight(leaf)) = leaf.op() else { unreachable!() };
        graph.set_output(format!("∂{}", leaf.port), gradient);
    }
    graph
}

/// Panics unless the device's outputs and gradients are the evaluator's, to rounding.
pub fn assert_agrees(device: DeviceId, graph: &Graph, precision: Precision) {
    let reference = with_gradients(&graph.rewrite(|value| value.expansion()));
    let leaves = Dice::new(1).leaves(&reference);
    let got = run(device, graph, precision, &leaves);
    let tolerance = [1e-4, 4e-2, 5e-3][precision as usize];
    for (name, want) in evaluate(&reference, &leaves) {
        let error = relative_error(&got[&name], &want);
        assert!(error < tolerance, "{name} is off by {error:.1e} in {precision:?}:\n{graph}");
    }
}

pub fn assert_close(got: &Arrays, wanted: &Arrays, tolerance: f64) {
    for (name, want) in wanted {
        let error = relative_error(&got[name], want);
        assert!(error < tolerance, "{name} is off by {error:.1e}");
    }
}

/// The L2 error, relative to `want` or, where that is tiny, to values of a tenth.
pub fn relative_error(got: &Array, want: &Array) -> f64 {
    assert_eq!(got.shape(), want.shape());
    let error = got.iter().zip(want).map(|(a, b)| (a.as_f64() - b.as_f64()).powi(2)).sum::<f64>();
    let size = want.iter().map(|x| x.as_f64().powi(2)).sum::<f64>();
    (error / size.max(0.01 * want.len() as f64)).sqrt()
}

/// The graph with its gradients, compiled as a stage would: weights at fixed places, with narrow
/// copies, and their gradients added to what is there.
pub fn compile_with_gradients(
    graph: &Graph,
    precision: Precision,
) -> (Graph, PortBindings, Compiled) {
    let narrow = graph.in_precision(precision.dtype());
    let mut graph = with_gradients(&narrow);
    if precision == Precision::Fp8 {
        graph = in_fp8(&graph, &narrow.weights_faster_in_fp8());
    }
    let (mut ports, mut offset_bytes) = (PortBindings::new(), 0);
    let backward = PortBinding { pass: Pass::Backward, ..PortBinding::default() };
    let inputs = graph.live().into_iter().filter_map(leaf_port);
    let is_gradient = |port: &Port| port.name().is_some_and(|name| name.starts_with('∂'));
    for port in inputs.chain(graph.outputs().into_keys()).filter(is_gradient) {
        ports.insert(port, backward);
    }
    for value in graph.live() {
        let Op::Weight(weight) = value.op() else { continue };
        let at = |arena, bytes| Some(Place::on_device(arena, offset_bytes, bytes));
        let place = at(Arena::Weights, value.bytes());
        let narrow_place = at(Arena::NarrowWeights, value.bytes() / 2);
        ports.insert(
            weight.port.clone(),
            PortBinding { place, narrow_place, ..PortBinding::default() },
        );
        let place = at(Arena::Gradients, value.bytes());
        ports.insert(
            format!("∂{}", weight.port).into(),
            PortBinding { place, write: Write::Add, ..backward },
        );
        offset_bytes += value.bytes().next_multiple_of(ALIGNMENT_BYTES);
    }
    let compiled = compile(&graph, &ports);
    (graph, ports, compiled)
}

/// FP8's passes know a gradient by its port, so the outputs named `∂x` have such a port meanwhile.
fn in_fp8(graph: &Graph, weights: &BTreeSet<String>) -> Graph {
    let is_gradient = |port: &Port| port.name().is_some_and(|name| name.starts_with('∂'));
    let ports = Vec::from_iter(graph.outputs().into_keys().filter(is_gradient));
    for port in &ports {
        graph.set_output(port.gradient(), graph.take_output(port.clone()).unwrap());
    }
    let graph = graph.with_fp8_operands(weights).with_fp8_products();
    for port in ports {
        graph.set_output(port.clone(), graph.take_output(port.gradient()).unwrap());
    }
    graph
}

fn leaf_port(value: Value) -> Option<Port> {
    value.leaf().map(|leaf| leaf.port)
}

/// Runs two micro-batches, and returns the outputs and the gradients of one.
pub fn run(id: DeviceId, graph: &Graph, precision: Precision, leaves: &Arrays) -> Arrays {
    run_on(id.open(2).unwrap(), graph, precision, leaves)
}

pub fn run_on(
    device: Box<dyn Device>,
    graph: &Graph,
    precision: Precision,
    leaves: &Arrays,
) -> Arrays {
    let (graph, ports, compiled) = compile_with_gradients(graph, precision);
    let mut machine = Machine::new(device, &ports, &compiled);
    let binding = |port: &Port| ports.get(port).copied().unwrap_or_default();
    let place = |port: &Port| binding(port).place.unwrap_or_else(|| compiled.places[port]);
    let programs = machine.device.load(&[&compiled.forward, &compiled.backward]).unwrap();
    let bound: Vec<_> =
        programs.iter().map(|&p| machine.device.bind(p, &machine.arenas).unwrap()).collect();

    let mut results = Arrays::new();
    for pass in [Pass::Forward, Pass::Backward].repeat(2) {
        // Scratch holds nothing from one pass to the next; NaN shows any task that thinks so.
        let bytes = compiled.bytes_used(Arena::Scratch, Residence::Device);
        machine.upload(Place::on_device(Arena::Scratch, 0, bytes), &vec![0xff; bytes]);
        for value in graph.live() {
            let Some(port) = leaf_port(value).filter(|port| binding(port).pass == pass) else {
                continue;
            };
            let array = &leaves[&port.to_string()];
            machine.upload(place(&port), &encode(array, value.dtype()));
            if let Some(narrow) =
                binding(&port).narrow_place.filter(|_| precision != Precision::F32)
            {
                machine.upload(narrow, &encode(array, precision.dtype()));
            }
        }
        machine.device.run(bound[pass as usize]).unwrap();
        for (port, value) in
            graph.outputs().into_iter().filter(|(port, _)| binding(port).pass == pass)
        {
            let added = binding(&port).write == Write::Add;
            let dtype = if added { DType::F32 } else { value.dtype() };
            let array = machine.download(place(&port), &value.shape(), dtype);
            results.insert(
                port.to_string(),
                if added { array.mapv(|x| (x.as_f64() / 2.0).into()) } else { array },
            );
        }
    }
    results
}

struct Machine {
    device: Box<dyn Device>,
    arenas: Arenas,
}

impl Machine {
    fn new(mut device: Box<dyn Device>, ports: &PortBindings, compiled: &Compiled) -> Self {
        use Arena::*;
        let fixed = ports.values().filter_map(|port| port.place).map(|p| p.offset_bytes + p.bytes);
        let least = fixed.max().unwrap_or(0).max(compiled.constants.len());
        let mut arenas = Arenas::default();
        for arena in [
            Slot,
            Scratch,
            Constants,
            FrozenWeights,
            Weights,
            NarrowWeights,
            LatestWeights,
            Gradients,
            State,
        ] {
            let bytes = compiled.bytes_used(arena, Residence::Device).max(least);
            arenas[(arena, Residence::Device)] = Some(device.allocate(bytes).unwrap());
        }
        let mut machine = Self { device, arenas };
        let bytes = compiled.constants.len();
        machine.upload(Place::on_device(Constants, 0, bytes), &compiled.constants);
        machine
    }

    fn region(&self, place: Place, bytes: usize) -> Region {
        self.arenas.region(Place { bytes, ..place })
    }

    fn upload(&mut self, place: Place, bytes: &[u8]) {
        self.device.upload(bytes, self.region(place, bytes.len())).unwrap();
    }

    fn download(&mut self, place: Place, shape: &[usize], dtype: DType) -> Array {
        let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.bytes()];
        self.device.download(self.region(place, bytes.len()), &mut bytes).unwrap();
        Stored::new(dtype.into(), shape.into(), bytes.into()).unwrap().decode().to_scalars()
    }
}

fn encode(array: &Array, dtype: DType) -> Vec<u8> {
    Stored::encode(&Tensor::from_scalars(array, dtype)).converted(dtype.into()).bytes().to_vec()
}
