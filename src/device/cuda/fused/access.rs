//! What a kernel's loads and stores look like in memory.

use crate::compile::{Access, Extent, Instruction, Kernel};
use crate::tensor::{Axis, DType};

/// Whether each `width` columns, from a multiple of `width`, are one aligned vector in memory.
pub fn is_vector(access: &Access, width: usize) -> bool {
    let Some((inner, outer)) = access.columns.split_last() else { return width == 1 };
    let aligned = |axis: &Axis| axis.stride.unsigned_abs().is_multiple_of(width);
    width == 1
        || (inner.stride == 1
            && stays_on_one_axis(access, width)
            && access.offset.is_multiple_of(width)
            && access.rows.iter().chain(outer).all(aligned))
}

/// Whether each `width` columns, from a multiple of `width`, differ only along the innermost axis.
pub fn stays_on_one_axis(access: &Access, width: usize) -> bool {
    access
        .columns
        .split_last()
        .is_none_or(|(inner, outer)| outer.is_empty() || inner.size.is_multiple_of(width))
}

/// Whether each element is met once, so that it comes from memory and not from a cache.
pub fn is_streamed(kernel: &Kernel, access: &Access) -> bool {
    moves(&access.columns) && (moves(&access.rows) || kernel.rows == 1)
}

/// Whether a load that is the same along a row may read what a `Row` store writes.
pub fn is_overwritten(kernel: &Kernel, argument: usize, load: &Access) -> bool {
    !moves(&load.columns)
        && kernel.stores.iter().any(|store| {
            kernel.arguments[store.argument] == kernel.arguments[argument]
                && (store.extent == Extent::Row || kernel.columns == 1)
                && (store.access.offset, &store.access.rows) == (load.offset, &load.rows)
        })
}

pub fn overwrites_row_loads(kernel: &Kernel) -> bool {
    loads(kernel).any(|(argument, access)| is_overwritten(kernel, argument, access))
}

pub fn loads(kernel: &Kernel) -> impl Iterator<Item = (usize, &Access)> {
    kernel.instructions.iter().filter_map(|instruction| match instruction {
        Instruction::Load(argument, access) => Some((*argument, access)),
        _ => None,
    })
}

pub fn streamed_loads(kernel: &Kernel) -> impl Iterator<Item = (DType, &Access)> {
    let streamed = loads(kernel).filter(|(_, access)| is_streamed(kernel, access));
    streamed.map(|(argument, access)| (kernel.arguments[argument], access))
}

/// The loads and stores that have a value for each element.
pub fn streams(kernel: &Kernel) -> impl Iterator<Item = (DType, &Access)> {
    let stores = kernel.stores.iter().filter(|store| store.extent == Extent::Element);
    streamed_loads(kernel)
        .chain(stores.map(|store| (kernel.arguments[store.argument], &store.access)))
}

/// Whether neighbours in memory are neighbours down a column.
pub fn is_transposed(access: &Access) -> bool {
    inner_stride(&access.rows) == Some(1)
        && inner_stride(&access.columns).is_some_and(|x| x.abs() > 1)
}

pub fn inner_stride(axes: &[Axis]) -> Option<isize> {
    axes.last().map(|axis| axis.stride)
}

fn moves(axes: &[Axis]) -> bool {
    axes.iter().any(|axis| axis.stride != 0)
}
