//! Finds the layer that first produced a number that is not finite, by running a bad batch once
//! more through a pipeline with probes. Ordinary steps pay nothing for this.

use miette::Result;

use crate::compile::Pass;
use crate::observe::Metrics;
use crate::plan::Probe;
use crate::problem::Batch;
use crate::runtime::{Command, Start, Stop, Supervisor, UpdateDecision};
use crate::train::setup::Setup;

/// A clause that names the culprit, if any layer's values are not finite. `start` holds the
/// weights at `step`. The devices must be free.
pub fn find(
    setup: &Setup,
    start: Start,
    step: u64,
    batch: Batch,
    stop: &Stop,
) -> Result<Option<String>> {
    let setup = setup.probed(batch.length)?;
    let metrics = Metrics::unobserved(&setup.plan)?;
    let mut pipeline = Supervisor::start(&setup.deployment(), &setup.pipeline, start, &metrics)?;
    pipeline.stop = stop.clone();
    for micro_batch in batch.micro_batches {
        pipeline.feed(vec![micro_batch].into());
        pipeline.command(Command::Train { step, followed: false });
        let readings = pipeline.replies()?.into_iter().flat_map(|reply| reply.readings).collect();
        pipeline.announce(UpdateDecision::default());
        if let Some(probe) = setup.plan.probes.culprit(&readings) {
            return Ok(Some(describe(probe, setup.plan.schedule.stage_of(probe.chunk))));
        }
    }
    Ok(None)
}

fn describe(Probe { weight, layer, pass, .. }: &Probe, stage: usize) -> String {
    let place = format!("`{layer}` on stage {stage}");
    let pass = if *pass == Pass::Forward { "forward" } else { "backward" };
    match weight {
        Some(name) => format!("the weight `{name}` is not finite, and {place} reads it"),
        None => format!("the first layer to produce such a number is {place}, in its {pass} pass"),
    }
}
