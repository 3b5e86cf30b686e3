//! Finds the layer that first produced a number that is not finite, by running a bad batch once
//! more through a pipeline with probes. Ordinary steps pay nothing for this.

use miette::Result;

use super::inspection::summaries;
use super::setup::Setup;
use crate::observe::Metrics;
use crate::plan::{EntryId, Probe};
use crate::runtime::{Batch, BatchSpec, RunStep, Start, Stop, Supervisor, UpdateDecision};

/// A clause that names the layer at fault, if any layer's values are not finite. `start` holds the
/// weights at `step`, and `batch` is that step's, as `spec` describes it. The devices must be free.
pub fn find(
    setup: &Setup,
    start: Start,
    step: u64,
    spec: &BatchSpec,
    batch: Batch,
    stop: &Stop,
) -> Result<Option<String>> {
    let (setup, entry) = (setup.probed(spec.tokens)?, EntryId::MAIN);
    let metrics = Metrics::unobserved(&setup.plan)?;
    let mut stages = Supervisor::start(&setup.deployment(), &setup.pipeline, start, &metrics)?;
    stages.stop = stop.clone();
    for micro_batch in batch.micro_batches {
        stages.feed(Batch { entries: vec![entry], micro_batches: vec![micro_batch] });
        let reports = stages.ask(RunStep { step, is_followed: false })?;
        stages.announce(UpdateDecision::default());
        if let Some(probe) =
            setup.plan.entries[entry.0].probes.origin_of_fault(&summaries(&reports))
        {
            return Ok(Some(describe(probe, setup.plan.schedule.stage_of(probe.chunk))));
        }
    }
    Ok(None)
}

fn describe(Probe { weight, layer, reading, .. }: &Probe, stage: usize) -> String {
    let place = format!("`{layer}` on stage {stage}");
    let pass = if reading.is_backward { "backward" } else { "forward" };
    match weight {
        Some(name) => format!("the weight `{name}` is not finite, and {place} reads it"),
        None => format!("the first layer to produce such a number is {place}, in its {pass} pass"),
    }
}
