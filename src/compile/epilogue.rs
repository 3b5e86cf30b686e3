//! Epilogues: a product and the kernel that first reads its result, as one task.
//!
//! That kernel is an activation or its gradient, or the sums of a batch norm's gradient. A device may
//! run it on each tile of the product as that is made, so the product need not pass through memory.

use rustc_hash::FxHashMap;

use super::buffer::{BufferId, BufferRole, Buffers, UnplacedTask};
use super::{Access, Epilogue, Extent, Instruction, Kernel, MatMul, Work, Write};
use crate::tensor::{Axis, DType, View};

/// The tasks of each pass, in which each product that can has become part of the kernel that reads it.
pub(super) fn with_epilogues(
    passes: [Vec<UnplacedTask>; 3],
    buffers: &Buffers,
) -> [Vec<UnplacedTask>; 3] {
    let mut users = vec![0; buffers.len()];
    for task in passes.iter().flatten() {
        let is_first_use = |&(index, id): &(usize, &BufferId)| !task.buffers[..index].contains(id);
        task.buffers.iter().enumerate().filter(is_first_use).for_each(|(_, &id)| users[id] += 1);
    }
    passes.map(|tasks| {
        let mut done: Vec<Option<UnplacedTask>> = Vec::new();
        // The position in `done` of the last task that used each buffer, and of the last that wrote it.
        let (mut last_use, mut last_write) = (FxHashMap::default(), FxHashMap::default());
        for mut task in tasks {
            let mut makers = Vec::from_iter(task.buffers.iter().filter_map(|id| {
                let at: usize = *last_write.get(id)?;
                (last_use[id] == at).then_some(at)
            }));
            makers.sort_unstable();
            let joined = makers.into_iter().rev().find_map(|at| {
                let product = done[at].as_ref()?;
                let can_wait = product.buffers.iter().all(|id| last_write.get(id) <= Some(&at));
                Some((at, joined(product, &task, buffers, &users).filter(|_| can_wait)?))
            });
            if let Some((at, both)) = joined {
                (done[at], task) = (None, both);
            }
            last_use.extend(task.buffers.iter().map(|&id| (id, done.len())));
            last_write.extend(task.results().map(|id| (id, done.len())));
            done.push(Some(task));
        }
        done.into_iter().flatten().collect()
    })
}

/// `product` with `reader` as its epilogue. `users` counts the tasks that use each buffer.
fn joined(
    product: &UnplacedTask,
    reader: &UnplacedTask,
    buffers: &Buffers,
    users: &[usize],
) -> Option<UnplacedTask> {
    let (Work::MatMul(work), Work::Kernel(kernel)) = (&product.work, &reader.work) else {
        return None;
    };
    let MatMul { out, write: Write::Overwrite, epilogue: None, .. } = work else { return None };
    let result = product.buffers[out.argument];
    let &[1, rows, columns] = &out.view.shape()[..] else { return None };
    let is_plain = out.dtype.is_narrow()
        && out.is_row_major()
        && rows * columns * out.dtype.bytes() == buffers[result].bytes
        && matches!(buffers[result].role, BufferRole::Temporary)
        && !product.is_for_weights
        && reader.results().all(|id| !product.buffers.contains(&id));
    let mut kernel = with_rows(kernel, rows).filter(|_| is_plain)?;

    let mut all = product.buffers.clone();
    let mut dtypes = vec![out.dtype; all.len()];
    let renumbered = |(&id, &dtype): (&BufferId, &DType)| {
        if id == result {
            return out.argument;
        }
        all.push(id);
        dtypes.push(dtype);
        all.len() - 1
    };
    let numbers = Vec::from_iter(reader.buffers.iter().zip(&kernel.arguments).map(renumbered));
    kernel.arguments = dtypes;
    kernel.accesses_mut().for_each(|(argument, _)| *argument = numbers[*argument]);

    let width = kernel.columns;
    let in_place = |offset| Access {
        offset,
        rows: vec![Axis { size: rows, stride: columns as isize }],
        columns: vec![Axis { size: width, stride: 1 }],
    };
    let fits = |instruction: &Instruction| match instruction {
        Instruction::Load(argument, access) if *argument == out.argument => {
            *access == in_place(0) || *access == in_place(width)
        }
        _ => !matches!(instruction, Instruction::Reduce(..)),
    };
    let is_epilogue = [width, 2 * width].contains(&columns)
        && kernel.instructions.iter().all(fits)
        && kernel.stores.iter().all(|store| store.extent != Extent::Row);
    // Two of the result's users are the product and this reader.
    let (product_arguments, keeps_product) = (product.buffers.len(), users[result] > 2);
    let epilogue = Some(Box::new(Epilogue { kernel, product_arguments, keeps_product }));
    let work = Work::MatMul(MatMul { epilogue, ..work.clone() });
    is_epilogue.then(|| UnplacedTask { work, buffers: all, ..product.clone() })
}

/// The kernel over a grid of so many rows. Another grid serves only if its elements are independent.
fn with_rows(kernel: &Kernel, rows: usize) -> Option<Kernel> {
    let mut kernel = kernel.clone();
    if kernel.rows == rows {
        return Some(kernel);
    }
    let elements = kernel.rows * kernel.columns;
    let is_elementwise = kernel.stores.iter().all(|store| store.extent == Extent::Element);
    if !is_elementwise || !elements.is_multiple_of(rows) {
        return None;
    }
    (kernel.rows, kernel.columns) = (rows, elements / rows);
    let read = kernel.instructions.iter_mut().filter_map(|instruction| match instruction {
        Instruction::Load(_, access) | Instruction::Index(access) => Some(access),
        _ => None,
    });
    for access in read.chain(kernel.stores.iter_mut().map(|store| &mut store.access)) {
        let view = View { offset: 0, axes: [&access.rows[..], &access.columns].concat() };
        // An access with no axes reads one value everywhere.
        if !view.axes.is_empty() {
            let whole = Some(view).filter(|view| view.elements() == elements)?;
            (access.rows, access.columns) = whole.split(kernel.columns)?;
        }
    }
    Some(kernel)
}
