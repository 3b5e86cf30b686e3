//! Tiling: work that treats rows apart and is wide in the middle runs a few rows at a time.
//!
//! An MLP and a head with its loss both widen each token, and then narrow it again. The wide values
//! of such a *region* exist for one tile of rows only. What leaves the region is joined again or, if
//! it is a sum over rows such as a weight's gradient, added up.
//!
//! The pass runs on a differentiated graph. A recomputed MLP is two regions, one in each pass. A head
//! is one that spans both, and it moves to the backward pass whole: each tile's logits then become
//! their gradient and are used up before the next tile's are made.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{CollectiveKind, Graph, Move, Op, Port, Reduction, Value};

/// Each tile repeats its region's tasks. There is only one head, but there are many MLPs.
const MOST_TILES: usize = 64;
const MOST_TILES_WITHIN_A_PASS: usize = 8;
/// An MLP's backward pass holds about so many times its widest value. Logits become their gradient in
/// place.
const WIDE_VALUES_OF_AN_MLP: usize = 3;
/// Products are fastest on a multiple of so many rows.
const ALIGNED_ROWS: usize = 128;

/// The largest result of a product that widens its rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Widest {
    pub rows: usize,
    pub bytes: usize,
    pub position: usize,
}

impl Graph {
    pub fn widest(&self) -> Widest {
        let widest = self.live().into_iter().filter(widens).max_by_key(|x| x.bytes());
        let describe =
            |x: Value| Widest { rows: x.size(0), bytes: x.bytes(), position: x.position() };
        widest.map(describe).unwrap_or_default()
    }

    /// The graph in which the regions with values of more than `tile_bytes` are tiled to about that.
    pub fn tiled(&self, tile_bytes: usize) -> Graph {
        let analysis = RegionFinder::new(self);
        let mut seeds = analysis.live.clone();
        seeds.retain(|x| widens(x) && x.bytes() > tile_bytes);
        seeds.sort_by_key(|x| Reverse(x.input(1).elements()));
        // Regions that do not interleave cannot wait for each other.
        let mut regions = Vec::<Region>::new();
        let mut tried = FxHashSet::default();
        for seed in seeds {
            if tried.contains(&seed) || regions.iter().any(|x| x.ids().contains(&seed.id())) {
                continue;
            }
            let Some(region) = analysis.region(seed, tile_bytes, &mut tried) else { continue };
            let is_apart =
                |x: &Region| x.ids().end <= region.ids().start || region.ids().end <= x.ids().start;
            if regions.iter().all(is_apart) {
                regions.push(region);
            }
        }
        if regions.is_empty() {
            return self.clone();
        }

        let graph = self.empty_like();
        let members = regions.iter().flat_map(|x| x.members.keys().map(move |&value| (value, x)));
        let mut tiler = Tiler {
            graph: &graph,
            analysis: &analysis,
            regions: members.collect(),
            copies: FxHashMap::default(),
        };
        tiler.copy_all(analysis.live.clone());
        for (port, old) in self.outputs() {
            graph.set_output(port, tiler.copies[&old]);
        }
        graph
    }
}

/// Whether `value` is a product of rows with a weight that at least doubles their width.
pub(super) fn widens(value: &Value) -> bool {
    value.op() == Op::MatMul
        && value.rank() == 2
        && value.size(0) > 1
        && value.input(0).reads_input()
        && !value.input(1).reads_input()
        && value.size(1) >= 2 * value.input(0).size(1)
}

struct Region<'g> {
    rows: usize,
    tile_rows: usize,
    members: BTreeMap<Value<'g>, Form>,
    spans_passes: bool,
}

impl Region<'_> {
    fn ids(&self) -> Range<usize> {
        let [first, last] = [self.members.keys().next(), self.members.keys().next_back()]
            .map(|member| member.expect("a region has its seed").id());
        first..last + 1
    }
}

/// How a value is made up of its tiles.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// Its leading axes count the rows. A tile has them as one axis.
    Rows,
    /// It is a transposed matrix, with a column for each row.
    Columns,
    Sum,
}

/// How many leading axes of `value` count `rows` together.
pub(super) fn row_axes(value: Value, rows: usize) -> Option<usize> {
    let shape = value.shape();
    (1..=shape.len()).find(|&count| shape[..count].iter().product::<usize>() == rows)
}

/// The form of `value`, if each of its tiles can be computed from its inputs' tiles.
fn form_of(value: Value, rows: usize) -> Option<Form> {
    let input = *value.inputs().first()?;
    let leading = row_axes(input, rows);
    let by_row = |holds: bool| holds.then_some(Form::Rows);
    match value.op() {
        Op::MatMul if value.rank() != 2 => None,
        Op::MatMul if value.input(1).reads_input() => (input.size(1) == rows).then_some(Form::Sum),
        Op::MatMul => by_row(input.size(0) == rows),
        Op::Move(Move::Permute(_)) => {
            (value.rank() == 2 && input.size(0) == rows).then_some(Form::Columns)
        }
        Op::Move(Move::Reshape(_)) => by_row(leading.and(row_axes(value, rows)).is_some()),
        Op::Move(Move::Expand(_)) => by_row(input.shape()[..leading?] == value.shape()[..leading?]),
        Op::Move(Move::Slice { axis, .. }) | Op::Concat(axis) => by_row(axis >= leading?),
        Op::Reduce(_, axes) if axes.first() >= Some(&leading?) => Some(Form::Rows),
        Op::Reduce(Reduction::Sum, _) => {
            value.shape()[..leading?].iter().all(|&size| size == 1).then_some(Form::Sum)
        }
        Op::Detach | Op::Within(_) | Op::Fp8Operand(_) | Op::Replicated(_) => {
            by_row(leading.is_some())
        }
        Op::Collective(x) => {
            by_row(matches!(x.kind, CollectiveKind::AllReduce(_)) && leading.is_some())
        }
        op => by_row(op.is_elementwise() && leading.is_some()),
    }
}

/// Whether each of the `rows` of `value` is computed from that row of its inputs, and from weights.
pub(super) fn is_by_rows(value: Value, rows: usize) -> bool {
    form_of(value, rows) == Some(Form::Rows)
}

/// The work of `value` on `inputs` that have only `count` of its `rows`, along one axis.
pub(super) fn on_rows<'n>(
    value: Value,
    inputs: &[Value<'n>],
    rows: usize,
    count: usize,
) -> Value<'n> {
    let shifted = |axis: usize| {
        (axis + 1).saturating_sub(row_axes(value.input(0), rows).expect("it has rows"))
    };
    let op = match value.op() {
        Op::Move(Move::Reshape(_)) => Op::Move(Move::Reshape(shape_of(value, rows, count))),
        Op::Move(Move::Expand(_)) => Op::Move(Move::Expand(shape_of(value, rows, count))),
        Op::Move(Move::Slice { axis, start, step, size }) => {
            Op::Move(Move::Slice { axis: shifted(axis), start, step, size })
        }
        Op::Concat(axis) => Op::Concat(shifted(axis)),
        Op::Reduce(reduction, axes) => {
            return inputs[0].reduce(reduction, &Vec::from_iter(axes.into_iter().map(shifted)));
        }
        op => op,
    };
    inputs[0].graph().apply(op, inputs)
}

/// The shape of `count` of the `rows` of `value`.
fn shape_of(value: Value, rows: usize, count: usize) -> Vec<usize> {
    let leading = row_axes(value, rows).expect("it has rows");
    [&[count], &value.shape()[leading..]].concat()
}

/// The form in which `value` reads each of its inputs. A weight has none, since it is read whole.
fn input_forms(value: Value, form: Form) -> Vec<Option<Form>> {
    match (value.op(), form) {
        (Op::MatMul, Form::Sum) => vec![Some(Form::Columns), Some(Form::Rows)],
        (Op::MatMul, _) => vec![Some(Form::Rows), None],
        _ => vec![Some(Form::Rows); value.inputs().len()],
    }
}

struct RegionFinder<'g> {
    live: Vec<Value<'g>>,
    readers: FxHashMap<Value<'g>, Vec<Value<'g>>>,
    /// The values that depend on data and on floats. Masks and labels are not among them.
    activations: FxHashSet<Value<'g>>,
    outputs: FxHashSet<Value<'g>>,
    forward: FxHashSet<Value<'g>>,
    /// What must be known when the forward pass ends. Sums and counts are read only after a step.
    due_in_forward: FxHashSet<Value<'g>>,
}

impl<'g> RegionFinder<'g> {
    fn new(graph: &'g Graph) -> Self {
        let live = graph.live();
        let mut readers = FxHashMap::<_, Vec<_>>::default();
        let mut from_floats = FxHashSet::default();
        for &value in &live {
            let inputs = value.inputs();
            inputs.iter().for_each(|&input| readers.entry(input).or_default().push(value));
            let is_float_leaf = value.leaf().is_some() && value.dtype().is_float();
            if is_float_leaf || inputs.iter().any(|input| from_floats.contains(input)) {
                from_floats.insert(value);
            }
        }
        from_floats.retain(|value| value.reads_input());
        let outputs = graph.outputs();
        let ancestors = |is_wanted: fn(&Port) -> bool| {
            let wanted = outputs.iter().filter(|(port, _)| !port.is_backward() && is_wanted(port));
            FxHashSet::from_iter(Value::ancestors(wanted.map(|(_, &value)| value)))
        };
        Self {
            forward: ancestors(|_| true),
            due_in_forward: ancestors(|port| !matches!(port, Port::Sum(_) | Port::Count(_))),
            outputs: outputs.values().copied().collect(),
            activations: from_floats,
            readers,
            live,
        }
    }

    fn readers(&self, value: Value<'g>) -> &[Value<'g>] {
        self.readers.get(&value).map_or(&[], Vec::as_slice)
    }

    /// The region around the product `seed`, if it can be tiled. Its wide values are `tried` either way.
    fn region(
        &self,
        seed: Value<'g>,
        tile_bytes: usize,
        tried: &mut FxHashSet<Value<'g>>,
    ) -> Option<Region<'g>> {
        let rows = seed.size(0);
        let is_wide = |value: Value| value.elements() > seed.input(0).elements();
        let mut members = BTreeMap::new();
        let mut widest_bytes = 0;
        let mut pending = vec![seed];
        while let Some(value) = pending.pop() {
            let form = form_of(value, rows)?;
            if members.insert(value, form).is_some() {
                continue;
            }
            if form != Form::Sum && is_wide(value) {
                if self.outputs.contains(&value) {
                    return None;
                }
                tried.insert(value);
                widest_bytes = widest_bytes.max(value.bytes());
                pending.extend(self.readers(value));
            }
            let is_made_here = |x: &Value<'g>| {
                let is_given = matches!(x.op(), Op::RecomputeBarrier | Op::Move(Move::Expand(_)));
                is_wide(*x) && self.activations.contains(x) && x.leaf().is_none() && !is_given
            };
            pending.extend(value.inputs().into_iter().filter(is_made_here));
        }
        for value in self.between(&members) {
            members.insert(value, form_of(value, rows)?);
        }
        let reads_rightly = |(&value, &form): (&Value, &Form)| {
            let mut inputs = value.inputs().into_iter().zip(input_forms(value, form));
            inputs.all(|(input, read)| members.get(&input).is_none_or(|&made| Some(made) == read))
        };
        let in_forward = members.keys().filter(|x| self.forward.contains(x)).count();
        let spans_passes = (1..members.len()).contains(&in_forward);
        let is_too_late = spans_passes && members.keys().any(|x| self.due_in_forward.contains(x));
        if is_too_late || !members.iter().all(reads_rightly) {
            return None;
        }
        // Only the loss's softmax takes a maximum, so any other region is an MLP.
        let is_mlp = members.keys().all(|x| !matches!(x.op(), Op::Reduce(Reduction::Max, _)));
        let (most, live_bytes) = match is_mlp && !spans_passes {
            true => (MOST_TILES_WITHIN_A_PASS, WIDE_VALUES_OF_AN_MLP * widest_bytes),
            false => (MOST_TILES, widest_bytes),
        };
        let tile_rows = rows.div_ceil(live_bytes.div_ceil(tile_bytes.max(1)).min(most));
        let unit = if tile_rows < 4 * ALIGNED_ROWS { 1 } else { ALIGNED_ROWS };
        Some(Region { rows, tile_rows: tile_rows.next_multiple_of(unit), members, spans_passes })
    }

    /// The other values on the paths from one member to another, such as a softmax's sums.
    fn between(&self, members: &BTreeMap<Value<'g>, Form>) -> Vec<Value<'g>> {
        let first = *members.keys().next().expect("a region has its seed");
        let mut later = FxHashSet::default();
        let mut between = Value::ancestors_until(members.keys().copied(), |x| x <= first);
        between.retain(|&value| {
            let is_member = members.contains_key(&value);
            let is_later = is_member || value.inputs().iter().any(|x| later.contains(x));
            later.extend(is_later.then_some(value));
            is_later && !is_member
        });
        between
    }
}

/// Copies a graph, each region a tile at a time.
struct Tiler<'a, 'g, 'n> {
    graph: &'n Graph,
    analysis: &'a RegionFinder<'g>,
    /// By member.
    regions: FxHashMap<Value<'g>, &'a Region<'g>>,
    /// A member has its whole value here, which is dead unless something outside reads it.
    copies: FxHashMap<Value<'g>, Value<'n>>,
}

impl<'g, 'n> Tiler<'_, 'g, 'n> {
    /// `values` are in graph order, and their other inputs have been copied.
    fn copy_all(&mut self, values: Vec<Value<'g>>) {
        for old in values {
            match self.regions.get(&old) {
                _ if self.copies.contains_key(&old) => {}
                Some(&region) => self.copy_region(region),
                None => {
                    self.graph.resume_at(old);
                    let inputs = Vec::from_iter(old.inputs().iter().map(|x| self.copies[x]));
                    self.copies.insert(old, self.graph.apply(old.op(), &inputs));
                }
            }
        }
    }

    fn copy_region(&mut self, region: &Region<'g>) {
        let inputs = region.members.keys().flat_map(|member| member.inputs());
        let inputs = BTreeSet::from_iter(inputs.filter(|x| !region.members.contains_key(x)));
        self.copy_all(Value::ancestors_until(inputs, |x| self.copies.contains_key(&x)));

        let mut parts = FxHashMap::<_, Vec<_>>::default();
        for first in (0..region.rows).step_by(region.tile_rows) {
            let rows = first..region.rows.min(first + region.tile_rows);
            let mut tile = Tile { region, rows, values: FxHashMap::default() };
            for (&member, &form) in &region.members {
                let part = self.compute(member, form, &mut tile);
                tile.values.insert(member, part);
                parts.entry(member).or_default().push(part);
            }
        }
        for (&member, form) in &region.members {
            self.graph.resume_at(member);
            let parts = &parts[&member];
            let whole = match form {
                Form::Rows => Value::concat(parts, 0),
                Form::Columns => Value::concat(parts, 1),
                Form::Sum => parts.iter().copied().reduce(|a, b| a + b).expect("there is a tile"),
            };
            self.copies.insert(member, whole.reshape(&member.shape()));
        }
    }

    /// One tile of `value`, from the tiles of its inputs.
    fn compute(&self, value: Value<'g>, form: Form, tile: &mut Tile<'_, 'g, 'n>) -> Value<'n> {
        let inputs = value.inputs().into_iter().zip(input_forms(value, form));
        let inputs = Vec::from_iter(inputs.map(|(input, form)| self.read(input, form, tile)));
        self.graph.resume_at(value);
        on_rows(value, &inputs, tile.region.rows, tile.rows.len())
    }

    fn read(&self, value: Value<'g>, form: Option<Form>, tile: &mut Tile<'_, 'g, 'n>) -> Value<'n> {
        let is_activation = self.analysis.activations.contains(&value);
        let is_member = tile.region.members.contains_key(&value);
        if form.is_some()
            && (is_member || form == Some(Form::Rows))
            && let Some(&known) = tile.values.get(&value)
        {
            return known;
        }
        let mut whole = self.copies[&value];
        self.graph.resume_at(value);
        if tile.region.spans_passes && is_activation {
            whole = whole.then(Op::RecomputeBarrier);
        }
        let part = match form {
            None => return whole,
            Some(Form::Columns) => return whole.slice(1, tile.rows.clone()),
            // A mask is as wide as what it masks, so it too is made a tile at a time.
            _ if !is_activation
                && value.elements() > tile.region.rows
                && !matches!(value.op(), Op::MatMul | Op::Reduce(..))
                && is_by_rows(value, tile.region.rows) =>
            {
                self.compute(value, Form::Rows, tile)
            }
            _ => {
                let shape = shape_of(value, tile.region.rows, tile.region.rows);
                whole.reshape(&shape).slice(0, tile.rows.clone())
            }
        };
        tile.values.insert(value, part);
        part
    }
}

struct Tile<'a, 'g, 'n> {
    region: &'a Region<'g>,
    rows: Range<usize>,
    /// Its part of each member so far, and of the inputs that it reads by rows.
    values: FxHashMap<Value<'g>, Value<'n>>,
}
