//! Reading and writing by index.
//!
//! The graph gathers and scatters along one axis, so indices into several become one index into
//! those axes flattened.

use super::elementwise::floored_remainder;
use super::reduction::{product, reversed};
use super::row::{Operator, one};
use crate::graph::{Bounds, Op, Value};
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::Node;
use crate::tensor::{DType, Shape};

pub const OPERATORS: &[Operator] = &[
    one("Gather", 1, gather).only("data that indexes a weight must not be negative"),
    one("GatherElements", 11, gather_elements),
    one("GatherND", 11, gather_nd),
    one("ScatterElements", 11, scatter_elements).only("no mean of integers"),
    one("ScatterND", 11, scatter_nd).only("no mean of integers"),
    one("Scatter", 9, scatter_elements),
    one("TensorScatter", 24, tensor_scatter),
    one("Col2Im", 18, fold_blocks),
    one("ReverseSequence", 10, reverse_sequences),
    one("OneHot", 9, one_hot),
];

fn gather<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let table = node.input(0)?;
    let indices = node.integer(1)?;
    let axis = node.axis_or(0, table.rank())?;
    let mut rows = take(table, axis, indices)?;
    let is_embedding = axis == 0 && table.rank() == 2 && table.dtype().is_float();
    let Some(record) = node.record.filter(|_| is_embedding) else { return Ok(rows) };
    let ids = indices.unsqueeze(indices.rank());
    if record.scales_by_frequency {
        // The difference is zero, so dividing it changes only the gradient.
        rows = rows.detach() + (rows - rows.detach()) / frequencies(ids, table.size(0))?;
    }
    Ok(record.padding_index.map_or(rows, |padding| ids.equal(padding).select(rows.detach(), rows)))
}

/// How often each of `ids` occurs among them all. Their last axis has size one.
fn frequencies(ids: Value, vocabulary: usize) -> Result<Value> {
    let all = ids.graph().iota(vocabulary);
    checks::broadcast(&[ids, all])?;
    let counts = ids.equal(all).cast(DType::F32).sum(&Vec::from_iter(0..ids.rank() - 1));
    Ok(counts.reshape(&[vocabulary]).gather(0, ids))
}

/// NumPy's `take`, as a slice where the indices are known and evenly spaced.
pub fn take<'g>(table: Value<'g>, axis: usize, indices: Value<'g>) -> Result<Value<'g>> {
    let sizes = table.shape();
    let count = table.size(axis);
    let shape = |indices: Value| [&sizes[..axis], &indices.shape(), &sizes[axis + 1..]].concat();
    let result = checks::sized(shape(indices))?;
    let distinct = indices.unexpanded();
    require!(count > 0 || indices.elements() == 0, "axis {axis} is empty");
    let is_embedding = matches!(table.unmoved().op(), Op::Weight(_));
    let picked = if let Some((start, step)) = known_run(distinct, count)? {
        table.slice_by(axis, start, step, distinct.elements()).reshape(&shape(distinct))
    } else if is_embedding && indices.reads_input() && !indices.reads_weight() {
        table.gather(axis, distinct.within(Bounds { count, ignored: None }))
    } else {
        table.gather(axis, distinct)
    };
    Ok(picked.expand(&result))
}

/// The start and step of constant indices that are evenly spaced. An error if out of range.
fn known_run(indices: Value, count: usize) -> Result<Option<(usize, isize)>> {
    let Some(known) = checks::known(indices) else { return Ok(None) };
    let indices = known.iter().map(|index| index.as_i64());
    let count = count as i64;
    if let Some(index) = indices.clone().filter(|index| !(-count..count).contains(index)).max() {
        return Err(fault!(
            "index {index} is out of range for a table of {count}; if that holds positions, the \
             sequence is longer than the model allows"
        ));
    }
    let places: Vec<_> = indices.map(|index| index.rem_euclid(count) as isize).collect();
    let step = places.get(1).map_or(1, |second| second - places[0]);
    let is_run = step != 0 && places.windows(2).all(|pair| pair[1] - pair[0] == step);
    Ok(places.first().filter(|_| is_run).map(|&start| (start as usize, step)))
}

/// `x` with its first axes flattened, and the row there that each tuple of indices names. The row
/// is out of range if any of its indices is.
fn flattened<'g>(x: Value<'g>, indices: &[Value<'g>]) -> Result<(Value<'g>, Value<'g>)> {
    if let [only] = indices {
        return Ok((x, *only));
    }
    let shape = x.shape();
    let (sizes, rest) = shape.split_at(indices.len());
    let rows: usize = sizes.iter().product();
    let mut row = x.graph().scalar(0);
    let mut is_valid = x.graph().scalar(true);
    for (&index, &size) in indices.iter().zip(sizes) {
        let is_checked = checks::known(index.unexpanded()).is_some();
        let is_rising = known_run(index.unexpanded(), size)? == Some((0, 1));
        let size = size as i64;
        row =
            row * size + if is_rising { index } else { index.less(0).select(index + size, index) };
        if !is_checked {
            is_valid = is_valid & index.greater_or_equal(-size) & index.less(size);
        }
    }
    Ok((x.reshape(&[&[rows], rest].concat()), is_valid.select(row, rows as i64)))
}

/// The data, the indices and the axis of GatherElements and ScatterElements.
fn element_operands<'g>(node: &Node<'g>) -> Result<(Value<'g>, Value<'g>, usize)> {
    let x = node.input(0)?;
    let indices = node.integer(1)?;
    let axis = node.axis_or(0, x.rank())?;
    let within = |other| other == axis || indices.size(other) <= x.size(other);
    require!(
        indices.rank() == x.rank() && (0..x.rank()).all(within),
        "the indices exceed the data"
    );
    Ok((x, indices, axis))
}

/// An index for every axis: the given ones along `axis`, and each element's own elsewhere.
fn coordinates(indices: Value, axis: usize) -> Vec<Value> {
    let coordinate = |other| if other == axis { indices } else { indices.index_along(other) };
    (0..indices.rank()).map(coordinate).collect()
}

fn gather_elements<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    element_operands(node).and_then(|(x, indices, axis)| take_along(x, indices, axis))
}

/// NumPy's `take_along_axis`.
fn take_along<'g>(x: Value<'g>, indices: Value<'g>, axis: usize) -> Result<Value<'g>> {
    let distinct = indices.unexpanded();
    let length = indices.size(axis);
    if length > 0 && distinct.elements() == distinct.size(axis) {
        // Every line along the axis has the same indices.
        let others = (0..x.rank()).filter(|&other| other != axis);
        let x = others.fold(x, |x, other| x.slice(other, 0..indices.size(other)));
        return take(x, axis, distinct.reshape(&[distinct.elements()]).expand(&[length]));
    }
    let (elements, index) = flattened(x, &coordinates(indices, axis))?;
    take(elements, 0, index)
}

/// The components of the index tuples along the last axis.
fn components(tuples: Value) -> Vec<Value> {
    let last = tuples.rank() - 1;
    // Exporters stack broadcasts, which are far smaller apart than together.
    let is_stack = tuples.op() == Op::Concat(last) && tuples.inputs().len() == tuples.size(last);
    let component = |i| if is_stack { tuples.input(i) } else { tuples.slice(last, i..i + 1) };
    (0..tuples.size(last)).map(|i| component(i).squeeze(last)).collect()
}

/// The data and the index tuples of GatherND and ScatterND, after `batch` shared axes.
fn tuple_operands<'g>(node: &Node<'g>, batch: usize) -> Result<(Value<'g>, Vec<Value<'g>>)> {
    let x = checks::at_least(batch + 1, node.input(0)?)?;
    let tuples = checks::at_least(batch + 1, node.integer(1)?)?;
    let length = tuples.size(tuples.rank() - 1);
    require!((1..=x.rank() - batch).contains(&length), "{length} indices do not fit the data");
    require!(x.shape()[..batch] == tuples.shape()[..batch], "the batch axes differ");
    let given = components(tuples);
    Ok((x, (0..batch).map(|axis| given[0].index_along(axis)).chain(given.clone()).collect()))
}

fn gather_nd<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let (x, indices) = tuple_operands(node, checks::size(node.int_or("batch_dims", 0)?)?)?;
    let (rows, row) = flattened(x, &indices)?;
    take(rows, 0, row)
}

fn scatter_elements<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let (x, indices, axis) = element_operands(node)?;
    scatter(node, x, &coordinates(indices, axis))
}

fn scatter_nd<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let (x, indices) = tuple_operands(node, 0)?;
    scatter(node, x, &indices)
}

fn scatter<'g>(node: &Node<'g>, x: Value<'g>, indices: &[Value<'g>]) -> Result<Value<'g>> {
    let (table, row) = flattened(x, indices)?;
    let rows = table.size(0);
    let slice = &table.shape()[1..];
    let updates = checks::shaped(node.input(2)?, &[&row.shape(), slice].concat())?;
    checks::same_type(&[x, updates])?;
    let reduction = node.choice("reduction", &["none", "add", "mean", "mul", "max", "min"])?;
    let (row, count) = (row.reshape(&[row.elements()]), row.elements());
    let run = known_run(row, rows)?;
    if x.elements() == 0 || count == 0 {
        return Ok(x);
    }
    let dtype = if x.dtype() == DType::Bool { DType::I64 } else { x.dtype() };
    let (table, width) = (table.cast(dtype), table.elements() / rows);
    let table = table.reshape(&[rows, width]);
    let updates = updates.cast(dtype).reshape(&[count, width]);
    let hits = row.full_like(1).cast(dtype).scatter_add(row, rows).unsqueeze(1);
    let sums = updates.scatter_add(row, rows);
    let result = match (reduction, run) {
        ("none", Some((start, 1))) => Value::concat(
            &[table.slice(0, 0..start), updates, table.slice(0, start + count..rows)],
            0,
        ),
        // The mean of a row's updates is the update, even where equal ones repeat.
        ("none", _) => hits.greater(0).select(sums / hits.maximum(1), table),
        ("add", _) => node.wrap(table + sums),
        ("mean", _) => {
            require!(dtype.is_float(), "the mean of integers is not supported");
            (table + sums) / (hits + 1)
        }
        _ => node.wrap(scatter_densely(table, row, updates, reduction)?),
    };
    Ok(result.cast(x.dtype()).reshape(&x.shape()))
}

/// Scatters by comparing every update with every row, for the reductions that the graph lacks.
fn scatter_densely<'g>(
    table: Value<'g>,
    row: Value<'g>,
    updates: Value<'g>,
    reduction: &str,
) -> Result<Value<'g>> {
    checks::sized([vec![row.elements() + 1], table.shape()].concat())?;
    let table = table.unsqueeze(0);
    let row = row.unsqueeze(1).unsqueeze(2);
    let hits = table.index_along(1).equal(row.less(0).select(row + table.size(1) as i64, row));
    let with =
        |neutral: f64| Value::concat(&[table, hits.select(updates.unsqueeze(1), neutral)], 0);
    Ok(match reduction {
        "mul" => product(with(1.0), &[0]),
        "max" => with(f64::NEG_INFINITY).largest(&[0]),
        _ => reversed(reversed(with(f64::INFINITY)).largest(&[0])),
    })
}

/// Writes each row's update into its cache, from that row's own start.
fn tensor_scatter<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let cache = checks::at_least(2, node.input(0)?)?;
    let update = node.input(1)?;
    let axis = node.axis_or(-2, cache.rank())?;
    checks::same_type(&[cache, update])?;
    let length = update.shape().get(axis).map_or(0, |&length| length.min(cache.size(axis)));
    require!(axis > 0 && length > 0, "the update must lie along an axis after the first");
    checks::shaped(update, &cache.slice(axis, 0..length).shape())?;
    let mut place = cache.index_along(axis);
    if let Some(starts) = node.optional(2, Node::integer)? {
        place = place - by_row(starts, cache, 0)?;
    }
    if node.choice("mode", &["linear", "circular"])? == "circular" {
        place = floored_remainder(place, node.graph.scalar(cache.size(axis) as i64));
    }
    let nearest = place.maximum(0).minimum(length as i64 - 1);
    let spread = take_along(update, nearest.expand(&cache.shape()), axis)?;
    Ok(nearest.equal(place).select(spread, cache))
}

/// A list with an item for each place along `axis`, in a shape that broadcasts against `x`.
fn by_row<'g>(list: Value<'g>, x: Value<'g>, axis: usize) -> Result<Value<'g>> {
    Ok(checks::shaped(list, &[x.size(axis)])?.reshape(&x.index_along(axis).shape()))
}

fn reverse_sequences<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = checks::at_least(2, node.input(0)?)?;
    let axes = checks::axes(&[node.int_or("batch_axis", 1)?, node.int_or("time_axis", 0)?], 2)?;
    let x = x.move_axis(axes[0], 0);
    let step = x.index_along(1);
    let lengths = by_row(node.integer(1)?, x, 0)?;
    let source = step.less(lengths).select(lengths - step - 1, step).reshape(&x.shape()[..2]);
    let (steps, row) = flattened(x, &[source.index_along(0), source])?;
    Ok(take(steps, 0, row)?.move_axis(0, axes[0]))
}

/// Adds each block of a sliding window to the pixels that it covers.
fn fold_blocks<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let image = node.constant_ints(1)?;
    let block = node.constant_ints(2)?;
    let (image, block, rank) = (checks::shape(&image)?, checks::shape(&block)?, image.len());
    let setting = |name, default, count| -> Result<Vec<usize>> {
        let given = node.ints(name)?.map_or(vec![default; count], Vec::from);
        let is_valid = given.len() == count && given.iter().all(|x| (default..1 << 20).contains(x));
        require!(is_valid, "`{name}` is not valid");
        Ok(given.into_iter().map(|x| x as usize).collect())
    };
    let (strides, dilations) = (setting("strides", 1, rank)?, setting("dilations", 1, rank)?);
    let pads = setting("pads", 0, 2 * rank)?;
    require!(block.len() == rank && !block.contains(&0), "the block needs a size for each axis");

    let padded = |axis: usize| pads[axis] + image[axis] + pads[rank + axis];
    let padded = checks::sized((0..rank).map(padded).collect())?;
    let places = |axis: usize| {
        let room = padded[axis].checked_sub((block[axis] - 1) * dilations[axis] + 1);
        room.map(|room| room / strides[axis] + 1)
            .ok_or(fault!("the block is larger than the image"))
    };
    let windows =
        checks::sized([block.clone(), (0..rank).map(places).collect::<Result<_>>()?].concat())?;
    let [batch, depth, count] = checks::sizes(node.float(0)?)?;
    let volume = block.iter().product::<usize>();
    let grid = node.graph.full(&windows, 0);
    let fits = depth.is_multiple_of(volume) && count == grid.elements() / volume;
    require!(fits, "the input is not the image's blocks");
    let pixel = (0..rank).fold(grid, |pixel, axis| {
        let start = grid.index_along(rank + axis) * strides[axis] as i64;
        pixel * padded[axis] as i64 + start + grid.index_along(axis) * dilations[axis] as i64
    });
    let shape = checks::sized([&[batch, depth / volume], &padded[..]].concat())?;
    let updates = node.float(0)?.reshape(&[batch, depth / volume, grid.elements()]).move_axis(2, 0);
    let sums = updates.scatter_add(pixel.reshape(&[grid.elements()]), padded.iter().product());
    let crop = |x: Value<'g>, axis: usize| x.slice(axis + 2, pads[axis]..pads[axis] + image[axis]);
    Ok((0..rank).fold(sums.move_axis(0, 2).reshape(&shape), crop))
}

fn one_hot<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let indices = node.number(0)?.cast(DType::I64);
    let values = node.typed(2)?;
    let axis = node.axis_or(-1, indices.rank() + 1)?;
    let depth = node.constant(1)?.as_i64();
    let mut shape: Shape = indices.shape();
    shape.insert(axis, checks::size(depth)?);
    let indices = indices.less(0).select(indices + depth, indices).unsqueeze(axis);
    let is_hot = indices.expand(&checks::sized(shape)?).index_along(axis).equal(indices);
    let pair = checks::shaped(values.value, &[2])?;
    Ok(node.produce(is_hot.select(pair.slice(0, 1..2), pair.slice(0, 0..1)), values.encoding))
}
