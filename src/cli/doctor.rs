//! `troupe doctor`.

use std::path::Path;

use indicatif::BinaryBytes;
use miette::miette;

use super::comparison::{F32, Trained};
use super::init::write_project;
use super::output::{Result, print};
use crate::device::cuda::{self, Gpu, Library};
use crate::device::{DeviceId, Route, cpu};
use crate::format::figure;
use crate::job::{JobSource, PlannedJob};
use crate::plan;
use crate::runner::failed;
use crate::runtime::{collective_speeds, proven_route, route_speed};

const TRIAL_STEPS: u64 = 5;

/// Prints what was found. It fails only if a device cannot be used, or trains to a wrong result.
pub fn run() -> Result {
    let cores = cpu::cores();
    print(format_args!("troupe {}\n\ndevices\n  cpu: {cores} cores", env!("CARGO_PKG_VERSION")))?;
    let gpus = cuda::gpus();
    for gpu @ Gpu { index, name, compute_capability: (major, minor), .. } in gpus.iter().flatten() {
        let [free, total] =
            [gpu.free_bytes, gpu.memory_bytes].map(|bytes| BinaryBytes(bytes as u64));
        let precisions = match (gpu.has_bf16(), gpu.has_fp8()) {
            (true, true) => "f32, f16, bf16 and fp8",
            (true, false) => "f32, f16 and bf16",
            (false, _) => "f32 and f16",
        };
        print(format_args!(
            "  cuda:{index}: {name}, sm_{major}{minor}, {free} of {total} free, {precisions}"
        ))?;
        if let Some(warning) = cuda::attention_warning(*index) {
            print(format_args!("    {warning}"))?;
        }
    }
    if gpus.as_ref().is_ok_and(Vec::is_empty) {
        print("  no GPU was found, so jobs run on the CPU")?;
    }

    print("\nlibraries")?;
    for Library { name, needed_for, found } in cuda::libraries() {
        match found {
            Ok(found) => {
                print(format_args!("  {name} {}: {}", found.version, found.path.display()))
            }
            Err(error) => {
                let advice = error.advice.as_deref().unwrap_or_default();
                print(format_args!("  {name}, needed for {needed_for}: {error}\n    {advice}"))
            }
        }?;
    }

    let gpus = Vec::from_iter(gpus?.iter().map(|gpu| DeviceId::Cuda(gpu.index)));
    try_links(&[&gpus[..], &[DeviceId::Cpu]].concat())?;
    try_collectives(&gpus)?;
    try_training(&gpus)
}

fn try_links(devices: &[DeviceId]) -> Result {
    print("\nlinks, each tried with a known pattern and timed")?;
    for (&from, &to) in devices.iter().flat_map(|from| devices.iter().map(move |to| (from, to))) {
        let route = proven_route(from, to, &plan::Settings::default())?;
        let speed = route_speed(route, from, to)? / 1e9;
        let route = match route {
            Route::Host => "host memory",
            Route::Pinned => "pinned host memory",
            Route::Peer => "peer copy",
        };
        print(format_args!("  {from} to {to}: {route}, {speed:.1} GB/s"))?;
    }
    Ok(())
}

fn try_collectives(devices: &[DeviceId]) -> Result {
    let gpus = Vec::from_iter(devices.iter().filter_map(|device| device.gpu()));
    if gpus.len() < 2 || !cuda::has_nccl() {
        return Ok(());
    }
    print(format_args!("\nNCCL's collectives on {} GPUs, each checked and timed", gpus.len()))?;
    for (operation, speed) in collective_speeds(&gpus)? {
        let name = operation.name().replace('_', "-");
        print(format_args!("  {name}: each GPU sends {:.1} GB/s", speed / 1e9))?;
    }
    Ok(())
}

/// Trains a small model unsplit on the first GPU, and split over all of them or else on the CPU.
/// Each must agree with an unsplit run on the CPU, since two runs on a faulty GPU might agree.
fn try_training(gpus: &[DeviceId]) -> Result {
    print(format_args!("\ntraining a small model for {TRIAL_STEPS} steps"))?;
    let folder =
        tempfile::tempdir().map_err(|error| miette!("cannot make a temporary folder: {error}"))?;
    let job = write_project(folder.path())?;
    let last_loss = |trained: &Trained| figure(trained.steps[trained.steps.len() - 1].loss);
    let on_cpu = plan_trial(&job, &[DeviceId::Cpu], [1, 1])?;
    let reference = Trained::new(on_cpu.clone(), TRIAL_STEPS)?;
    print(format_args!("  unsplit on cpu: loss {}", last_loss(&reference)))?;

    let unsplit = gpus.first().map(|gpu| (format!("unsplit on {gpu}"), &gpus[..1], [1, 1]));
    let devices = if gpus.is_empty() { &[DeviceId::Cpu] } else { gpus };
    let replicas = devices.len().div_ceil(2).max(2);
    let names = Vec::from_iter(devices.iter().map(DeviceId::to_string)).join(", ");
    let split = (format!("2 stages in {replicas} replicas on {names}"), devices, [2, replicas]);
    let mut wrong = None;
    for (name, devices, layout) in unsplit.into_iter().chain([split]) {
        let trained = Trained::new(plan_trial(&job, devices, layout)?, TRIAL_STEPS)?;
        let agrees = trained.compare(&reference, &on_cpu.job, F32).agrees;
        let verdict = if agrees { "agrees" } else { "differs" };
        print(format_args!("  {name}: loss {}, {verdict}", last_loss(&trained)))?;
        wrong = wrong.or((!agrees).then_some(name));
    }
    let Some(name) = wrong else { return Ok(()) };
    let help = "if only the split run differs, try `troupe verify` on a job with \
                `pipeline.peer_copy = false`; otherwise check the GPU with `nvidia-smi`";
    Err(failed(miette!(help = help, "training {name} differs from the CPU's unsplit result")))
}

fn plan_trial(
    job: &Path,
    devices: &[DeviceId],
    [stages, replicas]: [usize; 2],
) -> Result<PlannedJob> {
    let devices = Vec::from_iter(devices.iter().map(DeviceId::to_string));
    let settings = [
        format!("pipeline.devices={devices:?}"),
        format!("pipeline.stages={stages}"),
        format!("pipeline.replicas={replicas}"),
        "train.micro_batch_size=8".into(),
        "train.precision=f32".into(),
        // Adam would hide a gradient of the wrong scale.
        "optimizer.kind=sgd".into(),
        "optimizer.lr=0.05".into(),
    ];
    let overrides = settings.map(|setting| setting.parse().expect("it sets a key"));
    let job = JobSource::file(job).with(overrides).load()?;
    let placement = job.placement()?;
    Ok(job.resolve()?.plan_training(&placement)?)
}
