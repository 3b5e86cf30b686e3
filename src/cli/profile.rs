//! `troupe profile`.

use std::num::NonZeroUsize;

use clap::Args;
use rustc_hash::FxHashMap;

use super::arguments::JobArguments;
use super::output::{Result, print};
use crate::compile::Work;
use crate::runner::failed;
use crate::train::Timing;

#[derive(Args)]
pub struct ProfileCommand {
    #[command(flatten)]
    job: JobArguments,
    /// How many times each kernel is timed.
    #[arg(long, default_value = "7")]
    rounds: NonZeroUsize,
}

/// A line of the table: all the calls of one kernel in a step.
struct KernelTotal<'a> {
    first: &'a Timing<'a>,
    /// The number of tasks that run the kernel, which is usually one for each of a model's blocks.
    tasks: usize,
    calls: usize,
    seconds: f64,
}

impl ProfileCommand {
    pub fn run(self) -> Result {
        let setup = self.job.plan()?.setup;
        let timings = setup.profile(self.rounds.get()).map_err(failed)?;
        let mut rows = Vec::new();
        let mut indices = FxHashMap::<&Work, usize>::default();
        for timing in &timings {
            let index = *indices.entry(&timing.task.work).or_insert_with(|| {
                rows.push(KernelTotal { first: timing, tasks: 0, calls: 0, seconds: 0.0 });
                rows.len() - 1
            });
            let row = &mut rows[index];
            row.tasks += 1;
            row.calls += timing.calls;
            row.seconds += timing.seconds * timing.calls as f64;
        }
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));

        let total: f64 = rows.iter().map(|row| row.seconds).sum();
        print(" share  ms a step   calls   µs a call      achieved  stage  kernel, and its layer")?;
        for KernelTotal { first: Timing { stage, task, .. }, tasks, calls, seconds } in &rows {
            let effort = task.work.effort();
            let each = seconds / *calls as f64;
            let rate = match effort.flops as f64 / each {
                0.0 => format!("{:.0} GB/s   ", effort.bytes as f64 / each / 1e9),
                flops if flops < 1e12 => format!("{:.0} GFLOP/s", flops / 1e9),
                flops => format!("{:.0} TFLOP/s", flops / 1e12),
            };
            let layer = if task.layer.is_empty() { "the update" } else { &task.layer };
            let others =
                if *tasks > 1 { format!(" and {} more", tasks - 1) } else { String::new() };
            print(format_args!(
                "{:>5.1}% {:>10.3} {calls:>7} {:>11.1} {rate:>13} {stage:>6}  {}; {layer}{others}",
                100.0 * seconds / total,
                1e3 * seconds,
                1e6 * each,
                task.work,
            ))?;
        }
        print(format_args!("\n{:.3} ms a step in all kernels, each timed by itself", 1e3 * total))
    }
}
