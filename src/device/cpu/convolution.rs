//! A convolution as a matrix product for each group, in the blocks that `matmul` uses.
//!
//! Call the matrix with each place's window in a row the *patches*. It is never whole: the output is
//! `patches · filterᵀ` and the filter `outputᵀ · patches`, and both unfold a piece at a time into
//! the cache. The input is a sum over taps of `output · filter`, which needs no copy.

use std::ops::Range;

use super::copy::{copy, fill};
use super::grid::{Grid, piece, pieces};
use super::matmul::{BAND, DEPTH, add_product, block_for};
use super::memory::{ByteSpan, bytes_for, matrix};
use super::product::{Panels, multiply};
use super::runnable::Runnable;
use super::runs::TapRuns;
use super::workers::{Worker, WorkspaceSize};
use crate::compile::{ConvolutionWork, Write};
use crate::graph::Side;
use crate::tensor::{DType, Scalar};

const ZERO: Scalar = Scalar::Float(0.0);

pub struct CpuConvolution {
    work: ConvolutionWork,
    runs: TapRuns,
    taps: usize,
    /// The input channels of one group.
    channels: usize,
    /// The output features of one group.
    features: usize,
    /// `[m, n, k]` of one group's product.
    sizes: [usize; 3],
    /// The rows and columns of that product that one job computes.
    block: [usize; 2],
}

/// One job: its group's part of each side, and its part of the result.
struct ConvolutionJob<'a> {
    prepared: &'a CpuConvolution,
    x: Grid,
    /// `[features, taps × channels]`.
    filter: Grid,
    y: Grid,
    rows: Range<usize>,
    columns: Range<usize>,
    sums: Grid,
    panels: Panels,
    band: Grid,
}

impl CpuConvolution {
    pub fn new(work: ConvolutionWork, threads: usize) -> Self {
        let (settings, [x, filter, _]) = (&work.settings, &work.sides);
        let [positions, taps, places] = Side::ALL.map(|side| settings.windows.count(side));
        let (batch, all_features) = (x.view.axes[0].size, filter.view.axes[0].size);
        let channels = filter.view.elements() / all_features / taps;
        let features = all_features / settings.groups;
        let [m, n, k] = match settings.result {
            Side::Input => [batch * positions, channels, taps * features],
            Side::Filter => [features, taps * channels, batch * places],
            Side::Output => [batch * places, features, taps * channels],
        };
        Self {
            runs: TapRuns::new(&settings.windows),
            taps,
            channels,
            features,
            sizes: [m, n, k],
            block: block_for([settings.groups, m, n, k], threads),
            work,
        }
    }

    fn panels_shape(&self) -> [usize; 2] {
        [self.sizes[2].min(DEPTH), self.block[1]]
    }

    /// Room for f32 sums, if the result is narrower.
    fn sums_shape(&self) -> [usize; 2] {
        if self.work.sides[0].dtype == DType::F32 { [0, 0] } else { self.block }
    }

    fn group(&self, arguments: &[ByteSpan], group: usize) -> [Grid; 3] {
        let Self { channels, features, .. } = *self;
        let groups = self.work.settings.groups;
        let whole =
            |side: Side, columns| matrix(arguments, &self.work.sides[side as usize], columns);
        let own = |width: usize| piece(groups * width, width, group);
        [
            whole(Side::Input, groups * channels).columns(own(channels)),
            whole(Side::Filter, self.taps * channels).rows(own(features)),
            whole(Side::Output, groups * features).columns(own(features)),
        ]
    }
}

impl Runnable for CpuConvolution {
    fn workspace(&self) -> WorkspaceSize {
        let copies = [BAND, self.sums_shape(), self.panels_shape()].map(bytes_for);
        let scratch_bytes = Panels::bytes(self.panels_shape()) + copies.iter().sum::<usize>();
        WorkspaceSize { scratch_bytes, ..WorkspaceSize::default() }
    }

    fn cycles(&self) -> usize {
        self.work.settings.groups * self.sizes.iter().product::<usize>() / 16
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        let [m, n, _] = self.sizes;
        let [height, width] = self.block;
        let result = self.work.settings.result;
        let down = m.div_ceil(height);
        let across = n.div_ceil(width);
        worker.run_jobs(self.work.settings.groups * down * across, |job, memory| {
            let rows = piece(m, height, job / across % down);
            let columns = piece(n, width, job % across);
            let sides @ [x, filter, y] = self.group(arguments, job / across / down);
            let out = sides[result as usize].rows(rows.clone()).columns(columns.clone());
            let mut scratch = memory.scratch.span();
            let narrow = out.dtype() != DType::F32;
            let panels = Panels::take(&mut scratch, self.panels_shape());
            let band = scratch.take(BAND);
            let sums = if narrow { scratch.take(out.shape()) } else { out };
            let job =
                ConvolutionJob { prepared: self, x, filter, y, rows, columns, sums, panels, band };
            match result {
                Side::Input => job.input(),
                Side::Filter => job.filter(scratch.take(self.panels_shape())),
                Side::Output => job.output(),
            }
            if narrow {
                copy(sums, out, Write::Overwrite);
            }
        });
    }
}

impl ConvolutionJob<'_> {
    fn output(&self) {
        let filter = self.filter.rows(self.columns.clone()).transposed();
        let top = self.rows.start;
        for terms in pieces(self.prepared.sizes[2], DEPTH) {
            let panels = self.panels.pack(filter.rows(terms.clone()));
            for rows in pieces(self.rows.len(), BAND[0]) {
                let patches = self.unfold(top + rows.start..top + rows.end, &terms, self.band);
                let sums = self.sums.rows(rows);
                multiply(patches, panels, (terms.start > 0).then_some(sums), sums);
            }
        }
    }

    fn filter(&self, room: Grid) {
        let y = self.y.columns(self.rows.clone()).transposed();
        for places in pieces(self.prepared.sizes[2], DEPTH) {
            let panels = self.panels.pack(self.unfold(places.clone(), &self.columns, room));
            let addend = (places.start > 0).then_some(self.sums);
            add_product(y.columns(places), panels, addend, self.sums, self.band);
        }
    }

    fn input(&self) {
        let CpuConvolution { channels, features, .. } = *self.prepared;
        let Range { start, end } = self.columns.clone();
        fill(self.sums, ZERO);
        for tap in 0..self.prepared.taps {
            let filter = self.filter.columns(tap * channels + start..tap * channels + end);
            for terms in pieces(features, DEPTH) {
                let panels = self.panels.pack(filter.rows(terms.clone()));
                let y = self.y.columns(terms);
                self.prepared.runs.each(tap, Side::Input, &self.rows, |run| {
                    let sums = run.of(Side::Input, self.sums, self.rows.start);
                    add_product(run.of(Side::Output, y, 0), panels, Some(sums), sums, self.band);
                });
            }
        }
    }

    /// These rows and columns of the patches, copied into a corner of `room`.
    fn unfold(&self, places: Range<usize>, terms: &Range<usize>, room: Grid) -> Grid {
        let patches = room.corner([places.len(), terms.len()]);
        let channels = self.prepared.channels;
        for tap in terms.start / channels..terms.end.div_ceil(channels) {
            let first = tap * channels;
            let start = terms.start.max(first);
            let end = terms.end.min(first + channels);
            let x = self.x.columns(start - first..end - first);
            let to = patches.columns(start - terms.start..end - terms.start);
            let mut filled = 0;
            self.prepared.runs.each(tap, Side::Output, &places, |run| {
                let top = run.place - places.start;
                fill(to.rows(filled..top), ZERO);
                filled = top + run.count;
                copy(run.of(Side::Input, x, 0), to.rows(top..filled), Write::Overwrite);
            });
            fill(to.rows(filled..places.len()), ZERO);
        }
        patches
    }
}
