//! Builds the task for an operation that is not fused but called, such as a matmul. An input whose
//! strides the call cannot take is first copied.

use super::buffer::{BufferId, Destination, UnplacedTask};
use super::forms::{
    ViewForm, aligned_matrix, aligned_rows, consecutive_rows, dense, is_fp8_product, matrices,
    rows, tokens, vector,
};
use super::fuse::Fuser;
use super::layout::is_in_memory;
use super::{
    AttentionGradients, AttentionWork, CollectiveWork, ConvolutionWork, Fp8Transpose, MatMul,
    Operand, PoolWork, Work, Write,
};
use crate::graph::{Attention, Bias, Op, Value};
use crate::tensor::{DType, View};

/// Adds the task that computes `value`, after any copies that its inputs need.
pub(super) fn call<'g>(fuser: &mut Fuser<'_, 'g>, value: Value<'g>) {
    let mut call = CallBuilder { fuser, buffers: Vec::new(), written: Vec::new() };
    let inputs = value.inputs();
    let work = match value.op() {
        Op::MatMul | Op::Fp8MatMul => Work::MatMul(call.product(value, &inputs)),
        Op::UpdatedMatMul(first_columns) => {
            let (own, factors) = inputs.split_at(inputs.len() - 2 * first_columns.len());
            let product = call.product(value, own);
            let update = |(first, factors): (usize, &[Value<'g>])| {
                let view = product.out.view.slice(2, first, 1, factors[1].size(1));
                let [a, b] = [0, 1].map(|side| call.input(factors[side], matrices));
                MatMul::new(a, b, Operand { view, ..product.out }, Write::Add)
            };
            let updates = first_columns.into_iter().zip(factors.chunks(2)).map(update).collect();
            Work::MatMul(MatMul { updates, ..product })
        }
        Op::Fp8Transpose(_) => Work::Fp8Transpose(Fp8Transpose {
            matrix: call.input(inputs[0], consecutive_rows),
            factors: inputs.get(1).map(|&x| call.input(x, |view: &View| Some(view.clone()))),
            out: call.output(value, dense),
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
        Op::Collective(settings) => {
            let Operand { dtype, view, .. } = call.input(inputs[0], vector);
            call.output(value, vector);
            Work::Collective(CollectiveWork {
                settings,
                dtype,
                elements: view.elements(),
                phase: None,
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
    call.fuser.push_call(UnplacedTask::new(work, call.buffers, value), call.written);
}

struct CallBuilder<'c, 'a, 'g> {
    fuser: &'c mut Fuser<'a, 'g>,
    buffers: Vec<BufferId>,
    written: Vec<BufferId>,
}

impl<'g> CallBuilder<'_, '_, 'g> {
    fn input(&mut self, value: Value<'g>, form: impl ViewForm) -> Operand {
        let (base, view) = self.fuser.layout.view(value);
        if is_in_memory(base) && form(&view).is_some() {
            let buffer = self.fuser.buffer(base);
            return self.operand(buffer, value.dtype(), &view, form);
        }
        let buffer = self.fuser.contiguous_copy(value);
        self.operand(buffer, value.dtype(), &View::contiguous(&value.shape()), form)
    }

    fn output(&mut self, value: Value<'g>, form: impl ViewForm) -> Operand {
        let to = self.destination(value);
        self.written.push(to.buffer);
        self.operand(to.buffer, to.dtype, &to.view, form)
    }

    fn destination(&mut self, value: Value<'g>) -> Destination {
        let placed = self.fuser.layout.placed(value).cloned();
        placed.unwrap_or_else(|| Destination::whole(self.fuser.buffer(value), value))
    }

    fn operand(
        &mut self,
        buffer: BufferId,
        dtype: DType,
        view: &View,
        form: impl ViewForm,
    ) -> Operand {
        self.buffers.push(buffer);
        let view = form(view).expect("the view was checked");
        Operand { argument: self.buffers.len() - 1, dtype, view }
    }

    /// The product of the first two `inputs`. A third is its bias or, in FP8, its scale.
    fn product(&mut self, value: Value<'g>, inputs: &[Value<'g>]) -> MatMul {
        let write = self.destination(value).write;
        if is_fp8_product(value) {
            let transposed = |view: &View| Some(aligned_rows(view)?.permute(&[0, 2, 1]));
            let a = self.input(inputs[0], aligned_rows);
            let b = self.input(inputs[1], transposed);
            let scale = Some(self.input(inputs[2], vector));
            return MatMul {
                scale,
                ..MatMul::new(a, b, self.output(value, aligned_matrix), write)
            };
        }
        let [a, b] = [0, 1].map(|side| self.input(inputs[side], matrices));
        let bias = inputs.get(2).map(|&bias| self.input(bias, dense));
        MatMul { bias, ..MatMul::new(a, b, self.output(value, matrices), write) }
    }

    fn attention(&mut self, node: Value<'g>, mut settings: Attention) -> AttentionWork {
        let part = |index| node.then(Op::Part(index));
        let heads = tokens(node);
        let mut inputs = node.inputs().into_iter();
        let mut next = || inputs.next().expect("the settings count the inputs");
        let [q, k, v] = [(); 3].map(|()| self.input(next(), heads));
        let bias = (settings.bias != Bias::None).then(|| self.input(next(), dense));
        let sinks = settings.has_sinks.then(|| self.input(next(), dense));
        let positions = settings.documents.map(|_| self.input(next(), dense));
        let seed = settings.dropout.map(|_| [(); 2].map(|()| self.input(next(), vector)));
        let (out, statistics, gradients) = if let Op::Attention(_) = node.op() {
            (self.output(part(0), heads), self.output(part(1), dense), None)
        } else {
            if settings.bias == Bias::Learned && !self.fuser.layout.is_live(part(3)) {
                settings.bias = Bias::Fixed;
            }
            let out = self.input(next(), heads);
            let statistics = self.input(next(), dense);
            let gradients = AttentionGradients {
                out: self.input(next(), heads),
                q: self.output(part(0), heads),
                k: self.output(part(1), heads),
                v: self.output(part(2), heads),
                bias: (settings.bias == Bias::Learned).then(|| self.output(part(3), dense)),
            };
            (out, statistics, Some(gradients))
        };
        AttentionWork {
            settings,
            q,
            k,
            v,
            bias,
            sinks,
            positions,
            seed,
            out,
            statistics,
            gradients,
        }
    }
}
