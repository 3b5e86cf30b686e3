//! The operations that are not fused but called, and the layouts that each call accepts.

use super::fuse::Fuser;
use super::layout::{Destination, is_in_memory};
use super::memory::{BufferId, Draft};
use super::{
    AttentionGradients, AttentionWork, ConvolutionWork, MatMul, Operand, PoolWork, Work, Write,
};
use crate::graph::{Attention, Bias, Op, Value};
use crate::tensor::{Axis, DType, View};

pub(super) fn is_call(op: &Op) -> bool {
    matches!(
        op,
        Op::MatMul
            | Op::Convolution(_)
            | Op::Pool(_)
            | Op::Gather
            | Op::ScatterAdd(_)
            | Op::CumulativeSum
            | Op::Attention(_)
            | Op::AttentionGradient(_)
    )
}

/// Whether the call that produces `value` can write it straight to `to`.
pub(super) fn writes(value: Value, to: &Destination) -> bool {
    let same_type = to.dtype == value.dtype();
    let plainly = same_type && to.write == Write::Overwrite;
    match value.op() {
        Op::MatMul if value.inputs().len() == 3 => plainly && to.view.is_contiguous(),
        Op::MatMul => (same_type || to.dtype == DType::F32) && matrices(&to.view).is_some(),
        Op::Convolution(_) | Op::Pool(_) | Op::Gather | Op::CumulativeSum => {
            plainly && to.view.is_contiguous()
        }
        Op::ScatterAdd(_) => same_type && to.view.is_contiguous(),
        Op::Part(0..3) if value.rank() == 4 => {
            plainly && tokens(value.input(0))(&to.view).is_some()
        }
        _ => false,
    }
}

/// The task that computes `value`, and the buffers that it writes.
pub(super) fn call<'g>(fuser: &mut Fuser<'_, 'g>, value: Value<'g>) -> (Draft, Vec<BufferId>) {
    let mut call = Call { fuser, buffers: Vec::new(), written: Vec::new() };
    let inputs = value.inputs();
    let work = match value.op() {
        Op::MatMul => Work::MatMul(MatMul {
            a: call.input(inputs[0], matrices),
            b: call.input(inputs[1], matrices),
            bias: inputs.get(2).map(|&bias| call.input(bias, dense)),
            out: call.output(value, matrices),
            write: call.fuser.layout.placed(value).map_or(Write::Overwrite, |to| to.write),
        }),
        Op::Convolution(settings) => {
            let mut sides = vec![call.input(inputs[0], dense), call.input(inputs[1], dense)];
            sides.insert(settings.result as usize, call.output(value, dense));
            Work::Convolution(ConvolutionWork {
                settings,
                sides: sides.try_into().expect("there are three"),
            })
        }
        Op::Pool(settings) => {
            let pixels = |x: Value| rows(x.elements() / x.size(x.rank() - 1));
            Work::Pool(PoolWork {
                settings,
                input: call.input(inputs[0], pixels(inputs[0])),
                winners: inputs.get(1).map(|&winners| call.input(winners, pixels(winners))),
                out: call.output(value, pixels(value)),
            })
        }
        Op::Gather => Work::Gather {
            table: call.input(inputs[0], rows(inputs[0].size(0))),
            indices: call.input(inputs[1], vector),
            out: call.output(value, rows(inputs[1].elements())),
        },
        Op::ScatterAdd(count) => {
            let to = call.destination(value);
            if to.write == Write::Overwrite {
                call.fuser.copy(value.full_like(0), to);
            }
            Work::ScatterAdd {
                indices: call.input(inputs[0], vector),
                updates: call.input(inputs[1], rows(inputs[0].elements())),
                table: call.output(value, rows(count)),
            }
        }
        Op::CumulativeSum => {
            let count = value.elements() / value.size(value.rank() - 1);
            let input = call.input(inputs[0], rows(count));
            Work::CumulativeSum { input, out: call.output(value, rows(count)) }
        }
        Op::Attention(settings) | Op::AttentionGradient(settings) => {
            Work::Attention(Box::new(call.attention(value, settings)))
        }
        op => unreachable!("{op:?} is not a call"),
    };
    (Draft::new(work, call.buffers, value), call.written)
}

struct Call<'c, 'a, 'g> {
    fuser: &'c mut Fuser<'a, 'g>,
    buffers: Vec<BufferId>,
    written: Vec<BufferId>,
}

/// Gives a view in the form that a call wants, or `None`. It accepts any contiguous one.
trait Form: Fn(&View) -> Option<View> {}

impl<F: Fn(&View) -> Option<View>> Form for F {}

impl<'g> Call<'_, '_, 'g> {
    fn input(&mut self, value: Value<'g>, form: impl Form) -> Operand {
        let (base, view) = self.fuser.layout.view(value);
        if is_in_memory(base) && form(&view).is_some() {
            let buffer = self.fuser.buffer(base);
            return self.operand(buffer, value.dtype(), &view, form);
        }
        let buffer = self.fuser.contiguous_copy(value);
        self.operand(buffer, value.dtype(), &View::contiguous(&value.shape()), form)
    }

    fn output(&mut self, value: Value<'g>, form: impl Form) -> Operand {
        let to = self.destination(value);
        self.written.push(to.buffer);
        self.operand(to.buffer, to.dtype, &to.view, form)
    }

    fn destination(&mut self, value: Value<'g>) -> Destination {
        let placed = self.fuser.layout.placed(value).cloned();
        placed.unwrap_or_else(|| Destination::whole(self.fuser.buffer(value), value))
    }

    fn operand(&mut self, buffer: BufferId, dtype: DType, view: &View, form: impl Form) -> Operand {
        self.buffers.push(buffer);
        let view = form(view).expect("the view was checked");
        Operand { argument: self.buffers.len() - 1, dtype, view }
    }

    fn attention(&mut self, node: Value<'g>, mut settings: Attention) -> AttentionWork {
        let (part, heads) = (|index| node.then(Op::Part(index)), tokens(node));
        let mut inputs = node.inputs().into_iter();
        let mut next = || inputs.next().expect("the settings count the inputs");
        let [q, k, v] = [(); 3].map(|()| self.input(next(), heads));
        let bias = (settings.bias != Bias::None).then(|| self.input(next(), dense));
        let positions = settings.documents.map(|_| self.input(next(), dense));
        let seed = settings.dropout.map(|_| [(); 2].map(|()| self.input(next(), vector)));
        let (out, statistics, gradients) = if let Op::Attention(_) = node.op() {
            (self.output(part(0), heads), self.output(part(1), dense), None)
        } else {
            if settings.bias == Bias::Learned && !self.fuser.layout.is_live(part(3)) {
                settings.bias = Bias::Fixed;
            }
            let (out, statistics) = (self.input(next(), heads), self.input(next(), dense));
            let gradients = AttentionGradients {
                out: self.input(next(), heads),
                q: self.output(part(0), heads),
                k: self.output(part(1), heads),
                v: self.output(part(2), heads),
                bias: (settings.bias == Bias::Learned).then(|| self.output(part(3), dense)),
            };
            (out, statistics, Some(gradients))
        };
        AttentionWork { settings, q, k, v, bias, positions, seed, out, statistics, gradients }
    }
}

fn dense(view: &View) -> Option<View> {
    view.is_contiguous().then(|| View::contiguous(&view.shape()))
}

fn vector(view: &View) -> Option<View> {
    view.is_contiguous().then(|| View::contiguous(&[view.elements()]))
}

fn rows(count: usize) -> impl Form {
    move |view: &View| {
        view.is_contiguous().then(|| View::contiguous(&[count, view.elements() / count]))
    }
}

/// A stack of matrices, each row-major or column-major.
fn matrices(view: &View) -> Option<View> {
    let &[.., rows, columns] = &view.shape()[..] else { return None };
    let stack = view.reshape(&[view.elements() / (rows * columns), rows, columns])?;
    let ordered = |outer: Axis, inner: Axis| {
        let inner =
            (inner.size == 1 || inner.stride == 1).then_some(Axis { stride: 1, ..inner })?;
        let stride = if outer.size == 1 { inner.size as isize } else { outer.stride };
        (stride >= inner.size as isize).then_some((Axis { stride, ..outer }, inner))
    };
    let &[batch, rows, columns] = &stack.axes[..] else { unreachable!("it has three axes") };
    let (rows, columns) =
        ordered(rows, columns).or_else(|| ordered(columns, rows).map(|(c, r)| (r, c)))?;
    (batch.stride >= 0).then(|| View { offset: stack.offset, axes: vec![batch, rows, columns] })
}

/// The form of the queries, keys, values and output of `attention`, and of their gradients.
fn tokens(attention: Value) -> fn(&View) -> Option<View> {
    match attention.op() {
        Op::Attention(settings) | Op::AttentionGradient(settings)
            if settings.documents.is_some() =>
        {
            evenly_spaced
        }
        _ => heads,
    }
}

/// As [`heads`], where a document can start at any token of the batch.
fn evenly_spaced(view: &View) -> Option<View> {
    let follows = |outer: Axis, inner: Axis| outer.stride == inner.stride * inner.size as isize;
    heads(view).filter(|View { axes, .. }| follows(axes[0], axes[1]) && follows(axes[2], axes[3]))
}

/// `[batch, tokens, heads, size]`, with each head's vector contiguous and aligned.
fn heads(view: &View) -> Option<View> {
    let mut view = view.clone();
    for axis in (0..4).rev() {
        let span = view.axes[axis + 1..].iter().map(|inner| inner.stride * inner.size as isize);
        if view.axes[axis].size == 1 {
            view.axes[axis].stride = span.max().unwrap_or(1);
        }
    }
    let (outer, vector) = (&view.axes[..3], view.axes[3]);
    let unit = if vector.size.is_multiple_of(8) { 8 } else { 1 };
    let aligned = outer.iter().all(|axis| axis.stride > 0 && axis.stride % unit == 0);
    (vector.stride == 1 && aligned && view.offset as isize % unit == 0).then_some(view)
}
