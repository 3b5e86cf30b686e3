//! Attention and its gradient, a block of queries at a time, with their scores kept in cache.
//!
//! A block holds whole rows of scores, so the backward direction just takes their softmax again.
//! It needs no statistics, and is spared the rounding of a log-sum-exp beside a huge bias.

use std::ops::Range;

use super::copy::{copy, fill};
use super::grid::{Grid, piece, pieces};
use super::lanes::vectorized;
use super::loops::{fold, generate, map};
use super::memory::{ByteSpan, LINE_FLOATS, bytes_for, section, vector};
use super::product::{Panels, WIDEST_TILE, multiply};
use super::runnable::Runnable;
use super::workers::{Worker, WorkspaceSize};
use crate::compile::Write::{Add, Overwrite};
use crate::compile::{AttentionGradients, AttentionWork, Operand};
use crate::graph::{Reduction, random};
use crate::tensor::Scalar;

const BLOCK_QUERIES: usize = 32;
/// A forward job packs the keys and values once for this many queries.
const JOB_QUERIES: usize = 8 * BLOCK_QUERIES;
const ZERO: Scalar = Scalar::Float(0.0);

pub struct CpuAttention {
    work: AttentionWork,
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    kv_heads: usize,
    key_size: usize,
    value_size: usize,
}

/// Some queries of one head of one sequence.
struct QueryBlock {
    sequence: usize,
    head: usize,
    queries: Range<usize>,
    /// The keys that any of the queries sees, and a few before, so as to start at a panel's edge.
    keys: Range<usize>,
}

impl CpuAttention {
    pub fn new(work: AttentionWork) -> Self {
        let [batch, queries, heads, key_size] = [0, 1, 2, 3].map(|i| work.q.view.axes[i].size);
        let [keys, kv_heads, value_size] = [1, 2, 3].map(|i| work.v.view.axes[i].size);
        Self { work, batch, queries, keys, heads, kv_heads, key_size, value_size }
    }

    /// The shapes of a job's scratch grids. The forward direction uses the first four.
    fn grids(&self) -> [[usize; 2]; 9] {
        // An odd number of cache lines, so that a column does not crowd into one cache set. That also
        // leaves a column for a sink.
        let scores = [BLOCK_QUERIES, self.keys.next_multiple_of(2 * LINE_FLOATS) + LINE_FLOATS];
        let tokens = [BLOCK_QUERIES, self.key_size.max(self.value_size)];
        let (dk, dv) = ([self.keys, self.key_size], [self.keys, self.value_size]);
        [scores, scores, tokens, [BLOCK_QUERIES, 1], scores, scores, scores, dk, dv]
    }

    /// The shapes of `kᵀ` and `v`; then, for the backward direction, `k`, `vᵀ` and some tokens.
    fn panels(&self) -> [[usize; 2]; 5] {
        let Self { keys, key_size, value_size, .. } = *self;
        let tokens = [BLOCK_QUERIES, key_size.max(value_size)];
        [[key_size, keys], [keys, value_size], [keys, key_size], [value_size, keys], tokens]
    }

    /// The blocks of these queries, for each head that `kv_head` serves.
    fn blocks(
        &self,
        arguments: &[ByteSpan],
        sequence: usize,
        kv_head: usize,
        all: Range<usize>,
    ) -> impl Iterator<Item = QueryBlock> {
        piece(self.heads, self.heads / self.kv_heads, kv_head).flat_map(move |head| {
            pieces(all.len(), BLOCK_QUERIES).map(move |part| {
                let queries = all.start + part.start..all.start + part.end;
                let firsts = queries.clone().map(self.first_key(arguments, sequence));
                let start = firsts.min().unwrap_or(0) / WIDEST_TILE * WIDEST_TILE;
                let end = if self.work.settings.causal { queries.end } else { self.keys };
                QueryBlock { sequence, head, queries, keys: start..end }
            })
        })
    }

    /// The first key that a query of this sequence sees.
    fn first_key(&self, arguments: &[ByteSpan], sequence: usize) -> impl Fn(usize) -> usize {
        let positions = self.work.positions.as_ref().map(|x| section(arguments, x, [0, 1], &[]));
        let reach = self.work.settings.window.map_or(usize::MAX, |window| window - 1);
        move |query| {
            let position = positions.map(|x| x.get::<i64>(sequence, query) as usize);
            query.saturating_sub(position.map_or(reach, |position| position.min(reach)))
        }
    }

    fn forward(&self, arguments: &[ByteSpan], job: usize, mut scratch: ByteSpan) {
        let parts = self.queries.div_ceil(JOB_QUERIES);
        let sequence = job / parts / self.kv_heads;
        let kv_head = job / parts % self.kv_heads;
        let [room, spare, tokens, totals, ..] = self.grids().map(|shape| scratch.take(shape));
        let [keys, values, ..] = self.panels().map(|shape| Panels::take(&mut scratch, shape));
        let keys = keys.pack(head(arguments, &self.work.k, sequence, kv_head).transposed());
        let values = values.pack(head(arguments, &self.work.v, sequence, kv_head));

        let queries = piece(self.queries, JOB_QUERIES, job % parts);
        for block in self.blocks(arguments, sequence, kv_head, queries) {
            let keys = keys.skipping([0, block.keys.start]);
            let values = values.skipping([block.keys.start, 0]);
            let [weights, spare] = [room, spare].map(|grid| grid.corner(block.shape()));
            multiply(widen(block.tokens(arguments, &self.work.q), tokens), keys, None, weights);
            self.scale_and_cap(weights, None);
            self.softmax(arguments, &block, room, spare, totals);
            self.write_statistics(arguments, &block, room);
            if self.draw_gains(arguments, &block, spare) {
                product(weights, spare, weights);
            }
            multiply_into(weights, values, block.tokens(arguments, &self.work.out), tokens);
        }
    }

    fn backward(
        &self,
        arguments: &[ByteSpan],
        gradients: &AttentionGradients,
        [sequence, kv_head]: [usize; 2],
        mut scratch: ByteSpan,
    ) {
        let [room, spare, tokens, totals, d_scores, kept, slopes, dk, dv] =
            self.grids().map(|shape| scratch.take(shape));
        let [keys_across, _, keys, values_across, packed] =
            self.panels().map(|shape| Panels::take(&mut scratch, shape));
        let of_head = |operand| head(arguments, operand, sequence, kv_head);
        let keys_across = keys_across.pack(of_head(&self.work.k).transposed());
        let keys = keys.pack(of_head(&self.work.k));
        let values_across = values_across.pack(of_head(&self.work.v).transposed());
        fill(dk, ZERO);
        fill(dv, ZERO);

        for block in self.blocks(arguments, sequence, kv_head, 0..self.queries) {
            let [keys_across, values_across] =
                [keys_across, values_across].map(|x| x.skipping([0, block.keys.start]));
            let keys = keys.skipping([block.keys.start, 0]);
            let [weights, spare, d_scores, mut kept, slopes] =
                [room, spare, d_scores, kept, slopes].map(|grid| grid.corner(block.shape()));
            let [q, d_out, dq] =
                [&self.work.q, &gradients.out, &gradients.q].map(|x| block.tokens(arguments, x));
            let [dk, dv] = [dk, dv].map(|grid| grid.rows(block.keys.clone()));

            multiply(widen(q, tokens), keys_across, None, weights);
            self.scale_and_cap(weights, Some(slopes));
            self.softmax(arguments, &block, room, spare, totals);
            multiply(widen(d_out, tokens), values_across, None, d_scores);
            if self.draw_gains(arguments, &block, spare) {
                product(d_scores, spare, d_scores);
                product(weights, spare, kept);
            } else {
                kept = weights;
            }
            multiply(kept.transposed(), packed.pack(d_out), Some(dv), dv);

            softmax_gradient(weights, d_scores, totals.rows(0..block.queries.len()));
            if let Some(bias) = &gradients.bias {
                self.write_bias_gradient(block.bias(arguments, bias), &block, d_scores, spare);
            }
            scale(d_scores, self.scale());
            if self.work.settings.cap.is_some() {
                product(d_scores, slopes, d_scores);
            }
            multiply(d_scores.transposed(), packed.pack(q), Some(dk), dk);
            multiply_into(d_scores, keys, dq, tokens);
        }
        copy(dk, of_head(&gradients.k), Overwrite);
        copy(dv, of_head(&gradients.v), Overwrite);
    }

    fn scale(&self) -> f32 {
        self.work.settings.scale.as_f64() as f32
    }

    /// Turns `q·kᵀ` into scores, in place. `slopes` gets the derivative of any cap.
    fn scale_and_cap(&self, products: Grid, slopes: Option<Grid>) {
        let Some(cap) = self.work.settings.cap.map(|cap| cap.as_f64() as f32) else {
            return scale(products, self.scale());
        };
        squash(products, self.scale() / cap);
        if let Some(slopes) = slopes {
            tanh_slope(products, slopes);
        }
        scale(products, cap);
    }

    fn sink(&self, arguments: &[ByteSpan], block: &QueryBlock) -> Option<f32> {
        Some(section(arguments, self.work.sinks.as_ref()?, [0, 1], &[]).get(0, block.head))
    }

    /// With sinks, finds each query's statistic from its sink's weight.
    fn write_statistics(&self, arguments: &[ByteSpan], block: &QueryBlock, weights: Grid) {
        let Some(sink) = self.sink(arguments, block) else { return };
        let statistics = section(arguments, &self.work.statistics, [1, 2], &[(0, block.sequence)]);
        for (row, query) in block.queries.clone().enumerate() {
            let weight: f32 = weights.get(row, block.keys.len());
            let log_total = sink * std::f32::consts::LOG2_E - libm::log2f(weight);
            statistics.set(block.head, query, if weight > 0.0 { log_total } else { f32::INFINITY });
        }
    }

    /// Turns the scores in the corner of `room` into weights. Any sink's follow them, as a column.
    fn softmax(
        &self,
        arguments: &[ByteSpan],
        block: &QueryBlock,
        room: Grid,
        spare: Grid,
        totals: Grid,
    ) {
        let [rows, keys] = block.shape();
        let scores = room.corner([rows, keys]);
        if let Some(bias) = &self.work.bias {
            copy(
                widen(block.bias(arguments, bias).columns(block.keys.clone()), spare),
                scores,
                Add,
            );
        }
        if self.work.settings.causal {
            let first_key = self.first_key(arguments, block.sequence);
            let Range { start, end } = &block.keys;
            for (row, query) in block.queries.clone().enumerate() {
                let hidden = (*start..first_key(query)).chain(query + 1..*end);
                hidden.for_each(|key| scores.set(row, key - start, f32::NEG_INFINITY));
            }
        }
        let sink = self.sink(arguments, block);
        let scores = room.corner([rows, keys + usize::from(sink.is_some())]);
        if let Some(sink) = sink {
            (0..rows).for_each(|row| scores.set(row, keys, sink));
        }
        softmax(scores, totals.rows(0..rows));
    }

    /// Writes what dropout multiplies each weight by, and says whether there is any dropout.
    fn draw_gains(&self, arguments: &[ByteSpan], block: &QueryBlock, gains: Grid) -> bool {
        let (Some(dropout), Some(seed)) = (self.work.settings.dropout, &self.work.seed) else {
            return false;
        };
        let [key, before] = seed.each_ref().map(|x| vector(arguments, x).get::<i64>(0, 0));
        let per_sequence = (self.heads * self.queries * self.keys) as i64;
        let within =
            (block.head * self.queries + block.queries.start) * self.keys + block.keys.start;
        let first = (before.wrapping_add(block.sequence as i64).wrapping_mul(per_sequence))
            .wrapping_add(within as i64);
        draw(key, first, self.keys, dropout.rate.as_f64() as f32, dropout.gain() as f32, gains);
        true
    }

    /// Whether one learned bias serves several sequences, whose gradients must be added in order.
    fn shares_bias(&self) -> bool {
        let bias = self.work.gradients.as_ref().and_then(|gradients| gradients.bias.as_ref());
        bias.is_some_and(|bias| bias.view.axes[0].size < self.batch)
    }

    fn write_bias_gradient(&self, to: Grid, block: &QueryBlock, d_scores: Grid, spare: Grid) {
        let seen = to.columns(block.keys.clone());
        if self.shares_bias() && block.sequence > 0 {
            copy(seen, spare, Overwrite);
            copy(d_scores, spare, Add);
            copy(spare, seen, Overwrite);
        } else {
            copy(d_scores, seen, Overwrite);
            fill(to.columns(block.keys.end..self.keys), ZERO);
        }
    }
}

impl Runnable for CpuAttention {
    fn workspace(&self) -> WorkspaceSize {
        let grids: usize = self.grids().map(bytes_for).iter().sum();
        let panels: usize = self.panels().map(Panels::bytes).iter().sum();
        WorkspaceSize { scratch_bytes: grids + panels, ..WorkspaceSize::default() }
    }

    fn cycles(&self) -> usize {
        self.batch * self.heads * self.queries * self.keys * self.key_size.div_ceil(4)
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        let Some(gradients) = &self.work.gradients else {
            let jobs = self.batch * self.kv_heads * self.queries.div_ceil(JOB_QUERIES);
            return worker
                .run_jobs(jobs, |job, memory| self.forward(arguments, job, memory.scratch.span()));
        };
        for together in pieces(self.batch, if self.shares_bias() { 1 } else { self.batch.max(1) }) {
            worker.run_jobs(together.len() * self.kv_heads, |job, memory| {
                let at = [together.start + job / self.kv_heads, job % self.kv_heads];
                self.backward(arguments, gradients, at, memory.scratch.span());
            });
        }
    }
}

impl QueryBlock {
    fn shape(&self) -> [usize; 2] {
        [self.queries.len(), self.keys.len()]
    }

    fn tokens(&self, arguments: &[ByteSpan], operand: &Operand) -> Grid {
        head(arguments, operand, self.sequence, self.head).rows(self.queries.clone())
    }

    /// The block's rows of a bias, for all keys; or the one row that all queries share.
    fn bias(&self, arguments: &[ByteSpan], bias: &Operand) -> Grid {
        let at = |axis: usize, index: usize| (axis, index % bias.view.axes[axis].size);
        let grid = section(arguments, bias, [2, 3], &[at(0, self.sequence), at(1, self.head)]);
        if grid.shape()[0] == 1 { grid } else { grid.rows(self.queries.clone()) }
    }
}

/// `[tokens, size]`, from `[batch, tokens, heads, size]`.
fn head(arguments: &[ByteSpan], operand: &Operand, sequence: usize, head: usize) -> Grid {
    section(arguments, operand, [1, 3], &[(0, sequence), (2, head)])
}

/// `grid` as f32: itself, or else a copy in `room`.
fn widen(grid: Grid, room: Grid) -> Grid {
    if grid.dtype() == room.dtype() {
        return grid;
    }
    let copied = room.corner(grid.shape());
    copy(grid, copied, Overwrite);
    copied
}

/// `out = a·b`, by way of `room` if `out` is not f32.
fn multiply_into(a: Grid, b: Panels, out: Grid, room: Grid) {
    if out.dtype() == room.dtype() {
        return multiply(a, b, None, out);
    }
    let sums = room.corner(out.shape());
    multiply(a, b, None, sums);
    copy(sums, out, Overwrite);
}

vectorized! {
    fn scale<S>(simd, x: Grid, factor: f32) {
        map!(simd, x, |x| x * factor);
    }
}

vectorized! {
    fn squash<S>(simd, x: Grid, factor: f32) {
        map!(simd, x, |x| (x * factor).tanh());
    }
}

vectorized! {
    fn tanh_slope<S>(simd, y: Grid, out: Grid) {
        map!(simd, out, |y| (-y).mul_add(y, y.all(1.0)));
    }
}

vectorized! {
    fn product<S>(simd, a: Grid, b: Grid, out: Grid) {
        map!(simd, out, |a, b| a * b);
    }
}

vectorized! {
    /// The softmax of each row, in place. A row that is −∞ throughout gives zeros.
    fn softmax<S>(simd, x: Grid, totals: Grid) {
        fill(totals, Scalar::Float(f32::MIN.into()));
        fold(Reduction::Max, x, totals);
        map!(simd, x, |x, totals| (x - totals).exp());
        fill(totals, ZERO);
        fold(Reduction::Sum, x, totals);
        map!(simd, totals, |totals| totals.equal(0.0).select(0.0, totals.all(1.0) / totals));
        product(x, totals, x);
    }
}

vectorized! {
    /// Turns the gradient of a softmax's result `y` into that of its input.
    fn softmax_gradient<S>(simd, y: Grid, gradient: Grid, totals: Grid) {
        product(y, gradient, gradient);
        fill(totals, ZERO);
        fold(Reduction::Sum, gradient, totals);
        map!(simd, gradient, |y, gradient, totals| (-y).mul_add(totals, gradient));
    }
}

vectorized! {
    fn draw<S>(_simd, key: i64, first: i64, row_stride: usize, rate: f32, gain: f32, out: Grid) {
        generate(out, #[inline(always)] |row, column| {
            let counter = first.wrapping_add((row * row_stride + column) as i64);
            if random(key, counter) >= rate { gain } else { 0.0 }
        });
    }
}
