//! Builds a routine: a graph that reads from and writes to fixed places of a stage's arenas.

use std::ops::Range;
use std::sync::Arc;

use crate::compile::{
    Arena, Compiled, Place, PortBinding, PortBindings, Streaming, compile, compile_streaming,
};
use crate::graph::{Binary, Graph, Port, Value};
use crate::optimizer::{Coefficients, Companded};
use crate::plan::memory::{Content, GRANULE, Store, at};
use crate::tensor::{DType, Format};

/// Compiles what `build` makes. Its kernels work on the host's memory where it lies.
pub fn routine(store: &Store, build: impl FnOnce(&mut RoutineBuilder)) -> Arc<Compiled> {
    built(store, build, compile)
}

/// As [`routine`], for work that takes so many `pieces` in turn. Each is fetched and evicted, which
/// keeps the bus busier than a kernel can.
pub fn streaming_routine(
    store: &Store,
    pieces: usize,
    build: impl FnOnce(&mut RoutineBuilder),
) -> Arc<Compiled> {
    let streaming = Streaming { activation_share: 0.0, layers: pieces };
    built(store, build, |graph, ports| compile_streaming(graph, ports, streaming))
}

fn built(
    store: &Store,
    build: impl FnOnce(&mut RoutineBuilder),
    compile: impl FnOnce(&Graph, &PortBindings) -> Compiled,
) -> Arc<Compiled> {
    let graph = Graph::new();
    let mut builder = RoutineBuilder { graph: &graph, store, ports: PortBindings::new() };
    build(&mut builder);
    Arc::new(compile(&graph, &builder.ports))
}

/// Each span that its methods take lies in one segment, and each value is flat and in f32, whatever
/// the segment's format.
pub struct RoutineBuilder<'g> {
    pub graph: &'g Graph,
    store: &'g Store,
    ports: PortBindings,
}

impl<'g> RoutineBuilder<'g> {
    pub fn read(&mut self, content: Content, span: &Range<usize>) -> Value<'g> {
        let segment = self.store.segment(content, span);
        let values = self.floats(segment.values(span), segment.format);
        let (Content::Moment(index), Some(scales)) = (content, segment.scales(span)) else {
            return values;
        };
        let scales = self.input(scales, DType::F32).unsqueeze(1);
        Companded { codes: in_blocks(values), scales }.decode(index).reshape(&[span.len()])
    }

    /// The master weights that an update starts from.
    pub fn latest(&mut self, span: &Range<usize>) -> Value<'g> {
        let segment = self.store.segment(Content::Master, span);
        self.floats(Place { arena: Arena::LatestWeights, ..segment.values(span) }, segment.format)
    }

    /// The optimizer's coefficients, as a vector.
    pub fn coefficients(&mut self) -> Value<'g> {
        self.input(self.store.coefficients(), DType::F32)
    }

    /// Rounds to the nearest value of the segment's type.
    pub fn write(&mut self, content: Content, span: &Range<usize>, values: Value<'g>) {
        let segment = self.store.segment(content, span);
        let dtype = segment.format.dtype().expect("no routine writes a frozen weight");
        self.output(at(segment.values(span)), values.cast(dtype));
    }

    /// Writes the weights that an update has made, and their compute copy. `values` may leave out
    /// the padding at the end of `span`.
    pub fn write_weights(&mut self, span: &Range<usize>, mut values: Value<'g>) {
        if self.store.segment(Content::Master, span).format == Format::Plain(DType::Bf16) {
            let draws = self.draws(span).slice(0, 0..values.elements());
            values = values.binary(Binary::RoundToBf16, draws);
        }
        self.write(Content::Master, span, values);
        self.write_compute_copy(span, values);
    }

    /// Does nothing if the stage has no compute copy.
    pub fn write_compute_copy(&mut self, span: &Range<usize>, weights: Value<'g>) {
        if self.store.segments.find(Content::ComputeCopy, span).is_some() {
            self.write(Content::ComputeCopy, span, weights);
        }
    }

    pub fn renew_compute_copy(&mut self, span: &Range<usize>) {
        let weights = self.read(Content::Master, span);
        self.write_compute_copy(span, weights);
    }

    pub fn write_moment(&mut self, index: usize, span: &Range<usize>, mut values: Value<'g>) {
        if let Some(place) = self.store.segment(Content::Moment(index), span).scales(span) {
            let draws = in_blocks(self.draws(span));
            let Companded { codes, scales } = Companded::encode(index, in_blocks(values), draws);
            self.output(at(place), scales);
            values = codes;
        }
        self.write(Content::Moment(index), span, values);
    }

    pub fn output(&mut self, binding: PortBinding, value: Value<'g>) {
        self.graph.set_output(self.bind(binding), value);
    }

    /// A number in [0, 1) for each element, from its weight's name, its offset and the update.
    fn draws(&mut self, span: &Range<usize>) -> Value<'g> {
        let counters = self.store.rounding_counters(span).expect("the optimizer is stochastic");
        let counters = self.input(counters, DType::I64).unsqueeze(1) + self.graph.iota(GRANULE);
        let key = self.input(self.store.coefficients(), DType::I64);
        let key = key.slice(0, Coefficients::ROUNDING_KEY..Coefficients::ROUNDING_KEY + 1);
        key.binary(Binary::Random, counters).reshape(&[span.len()])
    }

    fn floats(&mut self, place: Place, format: Format) -> Value<'g> {
        let dtype = format.dtype().expect("no routine reads a frozen weight");
        self.input(place, dtype).cast(DType::F32)
    }

    pub fn input(&mut self, place: Place, dtype: DType) -> Value<'g> {
        self.graph.input(self.bind(at(place)), &[place.bytes / dtype.bytes()], dtype)
    }

    fn bind(&mut self, binding: PortBinding) -> Port {
        let port = Port::Numbered(self.ports.len());
        self.ports.insert(port.clone(), binding);
        port
    }
}

fn in_blocks(values: Value) -> Value {
    values.reshape(&[values.elements() / Format::COMPANDED_BLOCK, Format::COMPANDED_BLOCK])
}
