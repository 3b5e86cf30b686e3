//! What to change in a job that does not fit. Each change is planned in full before it is offered,
//! since an estimate can be a few percent short.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use bytesize::ByteSize;
use indicatif::BinaryBytes;

use super::resolved::ResolvedJob;
use super::settings::Job;
use crate::console::spinner;
use crate::model::LoraSettings;
use crate::optimizer::{MasterFormat, StateFormat};
use crate::plan::{Placement, PlanError, ScheduleKind, Shortfall, micro_batch_sizes};
use crate::tensor::Quantization;
use crate::train::SetupError;

/// Rows shorter than this are no use to anyone.
const LEAST_TOKENS: usize = 16;
const LIMITS_TRIED: usize = 4;

/// Adds advice to an error that says that `job` does not fit. Any other error stays as it is.
pub(super) fn with_advice(
    mut error: SetupError,
    job: &ResolvedJob,
    placement: &Placement,
) -> SetupError {
    if let SetupError::Plan(PlanError::DoesNotFit {
        shortfall, micro_batch_size, changes, ..
    }) = &mut error
    {
        let mut job = job.clone();
        job.settings.pipeline.measure = false;
        let trial = Trial { job, placement: placement.afresh() };
        // For a large model, this takes most of a minute.
        let excess = BinaryBytes(shortfall.needed_bytes - shortfall.limit_bytes);
        let _spinner =
            spinner(format!("the job is {excess} too large; looking for changes that fit"));
        let found = [
            trial.recomputation(),
            trial.offloading(),
            trial.smaller_micro_batch(*micro_batch_size),
            trial.leaner_schedule(),
            trial.shorter_rows(),
            trial.compact_state(),
            trial.adapters(),
            trial.more_gpus(),
            trial.higher_limit(*shortfall),
        ];
        changes.extend(found.into_iter().flatten());
    }
    error
}

/// A job that does not fit. Each method tries one kind of change, and words the one that fits.
struct Trial {
    job: ResolvedJob,
    placement: Placement,
}

impl Trial {
    fn fits_on(&self, placement: &Placement) -> bool {
        self.job.setup(placement).is_ok()
    }

    fn recomputation(&self) -> Option<String> {
        let placement = self.placement.recomputing()?;
        self.fits_on(&placement).then(|| "`pipeline.recompute = \"auto\"`".into())
    }

    fn offloading(&self) -> Option<String> {
        self.fits_on(&self.placement.offloading()?).then(|| "`pipeline.offload = \"auto\"`".into())
    }

    fn fits_with(&self, change: impl FnOnce(&mut Job)) -> bool {
        let mut job = self.job.settings.clone();
        change(&mut job);
        job.resolve().is_ok_and(|job| job.setup(&self.placement).is_ok())
    }

    fn compact_state(&self) -> Option<String> {
        let compact = (StateFormat::EightBit, MasterFormat::Bf16);
        let fits = (self.job.optimizer.state, self.job.optimizer.master) != compact
            && self.fits_with(|job| (job.optimizer.state, job.optimizer.master) = compact);
        fits.then(|| "`optimizer.state = \"8bit\"` with `optimizer.master = \"bf16\"`".into())
    }

    /// LoRA, a quantised base, or else both.
    fn adapters(&self) -> Option<String> {
        const LORA: &str = "a `[lora]` table";
        const NF4: &str = "`model.quantize = \"nf4\"`";
        let has_lora = self.job.lora.is_some();
        let adapt = |job: &mut Job| _ = job.lora.get_or_insert_with(LoraSettings::default);
        if !has_lora && self.fits_with(adapt) {
            return Some(LORA.into());
        }
        let fits = self.job.model.quantize != Some(Quantization::Nf4)
            && self.fits_with(|job| {
                adapt(job);
                job.model.quantize = Some(Quantization::Nf4);
            });
        fits.then(|| if has_lora { NF4.into() } else { format!("{LORA} with {NF4}") })
    }

    /// What the plan needed is not always enough: the planner may choose otherwise under a higher limit.
    fn higher_limit(
        &self,
        Shortfall { rank, device, needed_bytes, .. }: Shortfall,
    ) -> Option<String> {
        let limits =
            std::iter::successors(Some(needed_bytes), |bytes| bytes.checked_add(bytes / 8));
        let sharers =
            if device.is_some() { 1 } else { self.placement.processes_beside(rank) as u64 };
        let fits = |limit: &String| {
            let bytes = limit.parse::<ByteSize>().expect("it is a size").as_u64() / sharers;
            self.fits_on(&match device {
                Some(_) => self.placement.with_memory_limit(bytes),
                None => self.placement.with_host_memory_limit(bytes),
            })
        };
        let limit =
            limits.take(LIMITS_TRIED).map(|bytes| rounded_up(bytes * sharers)).find(fits)?;
        Some(match device {
            Some(_) => {
                format!("`pipeline.memory_limit = \"{limit}\"`, if the device has that much")
            }
            None => {
                format!("`pipeline.host_memory_limit = \"{limit}\"`, if the machine has that much")
            }
        })
    }

    fn smaller_micro_batch(&self, tried: usize) -> Option<String> {
        let mut sizes = micro_batch_sizes(self.job.train.batch_size.get());
        sizes.retain(|&rows| rows < tried);
        let fails = |&rows: &usize| {
            let mut job = self.job.clone();
            job.settings.train.micro_batch_size = NonZeroUsize::new(rows);
            job.setup(&self.placement).is_err()
        };
        let rows = sizes.get(sizes.partition_point(fails)).filter(|rows| !fails(rows))?;
        Some(format!("`train.micro_batch_size = {rows}`"))
    }

    fn leaner_schedule(&self) -> Option<String> {
        let lean = ScheduleKind::OneFOneB;
        let fits =
            self.job.pipeline.schedule != lean && self.fits_on(&self.placement.with_schedule(lean));
        fits.then(|| "`pipeline.schedule = \"1f1b\"`".into())
    }

    /// The data is read again at each length, since it may not allow one that drops too many rows.
    fn shorter_rows(&self) -> Option<String> {
        let mut job = self.job.clone();
        while let Some(tokens @ LEAST_TOKENS..) = job.data.sequence_length.map(|x| x.get() / 2) {
            let mut shorter = job.settings;
            shorter.data.sequence_length = NonZeroUsize::new(tokens);
            job = shorter.resolve().ok()?;
            match job.setup(&self.placement) {
                Ok(_) => return Some(format!("`data.sequence_length = {tokens}`")),
                Err(SetupError::Plan(PlanError::DoesNotFit { .. })) => {}
                Err(_) => break,
            }
        }
        None
    }

    fn more_gpus(&self) -> Option<String> {
        let have = BTreeSet::from_iter(self.placement.sites()).len();
        let mut counts = [2, 4, 8, 16].into_iter().map(|factor| factor * have);
        let count = counts.find(|&count| self.fits_on(&self.placement.with_gpus(count)))?;
        let hosts = match self.placement.with_gpus(count).processes.len() {
            1 => String::new(),
            machines => format!(", in {machines} machines"),
        };
        Some(format!("{count} GPUs with that much memory, and a stage on each{hosts}"))
    }
}

/// A memory limit of at least `bytes`, as a job file would write it.
fn rounded_up(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB"];
    let power = (bytes.max(1).ilog(1024) as usize).min(units.len() - 1);
    let hundredths = (100 * u128::from(bytes) + 1).div_ceil(1 << (10 * power));
    format!("{}.{:02} {}", hundredths / 100, hundredths % 100, units[power])
}
