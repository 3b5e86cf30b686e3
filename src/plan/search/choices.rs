//! Makes the choices that the job leaves open: the stages and replicas, the micro-batch size, the cuts
//! and the remedies for a lack of memory.

use std::collections::BTreeSet;

use super::partition::{Estimate, Search};
use crate::plan::assembly::Assembly;
use crate::plan::devices::{DeviceMap, NcclUse, Placement, Split};
use crate::plan::error::PlanError;
use crate::plan::planner::Planner;
use crate::plan::result::Plan;
use crate::plan::schedule::Kind;
use crate::plan::update;
use crate::plan::workload::Workload;

/// A larger micro-batch takes more memory, so it must be faster by more than this.
const WORTH_THE_MEMORY: f64 = 1.02;
/// A step's schedule and inputs are held in memory, so it may have no more micro-batches than this.
pub const MOST_MICRO_BATCHES: usize = 1 << 16;
/// More micro-batches than this gain nothing but memory, and are slow to simulate.
const MANY_MICRO_BATCHES: usize = 128;

/// So many choices in a row that are slower than the best by this factor end a search, since times
/// fall and then rise.
const FAR_OFF: (usize, f64) = (2, 1.1);

/// How a job would run under one schedule.
pub struct ScheduleEstimate {
    pub kind: Kind,
    pub step_seconds: f64,
    /// The share of a step that stages spend waiting.
    pub idle_share: f64,
    pub fits: bool,
}

/// What cuts are chosen for.
enum Aim {
    Speed,
    Memory,
}

impl<'a> Planner<'a> {
    /// The plan for the workload's own micro-batch size.
    pub fn plan(&self, placement: &Placement) -> Result<Plan, PlanError> {
        let (mut shortfall, mut has_replicas) = (None, false);
        // Estimates put the choices in order, but only a compiled plan shows whether one fits.
        let mut tried = Vec::new();
        for (device_map, aim) in self.choices(placement)? {
            let search = || Search::new(self, placement, &device_map, self.workload.rows);
            let starts = self.fixed_starts(placement, &device_map)?.unwrap_or_else(|| match aim {
                Aim::Speed => search().best_starts(),
                Aim::Memory => search().leanest_starts(),
            });
            if tried.contains(&(device_map.layout, starts.clone())) {
                continue;
            }
            tried.push((device_map.layout, starts.clone()));
            let mut assembly = Assembly::new(self, placement, &device_map, starts);
            let plan = assembly.fitted();
            shortfall = assembly.shortfall(&plan);
            if shortfall.is_none() {
                return Ok(plan);
            }
            has_replicas |= device_map.layout.replicas > 1;
        }
        let sharded = placement.sharding_weights().filter(|_| has_replicas);
        if let Some(Ok(plan)) = sharded.map(|placement| self.plan(&placement)) {
            return Ok(plan);
        }
        let shortfall = shortfall.expect("it tried one");
        let place = shortfall.device.map_or("in the host's memory".into(), |x| format!("on {x}"));
        Err(PlanError::DoesNotFit {
            place: match placement.processes.len() {
                1 => place,
                _ => format!("{place} of rank {}", shortfall.rank),
            },
            shortfall,
            micro_batch_size: self.workload.rows,
            changes: Vec::new(),
        })
    }

    /// The micro-batch size with the shortest step that fits, or else the smallest. It is estimated
    /// from the workload's own size.
    pub fn best_rows(&self, placement: &Placement) -> Result<usize, PlanError> {
        Ok(self.best_step(placement, None)?.map_or(1, |(rows, _)| rows))
    }

    /// The micro-batch size and the seconds of the shortest step that seems to fit. `rows` may fix
    /// that size.
    pub fn best_step(
        &self,
        placement: &Placement,
        rows: Option<usize>,
    ) -> Result<Option<(usize, f64)>, PlanError> {
        let counts = placement.stage_counts(self.cuts.positions.len())?;
        let fitting = until_far_off(counts, |stages| self.best_rows_on(placement, stages, rows))?;
        Ok(fitting.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)))
    }

    /// The best micro-batch size for so many stages, if any fits, and its step's seconds.
    fn best_rows_on(
        &self,
        placement: &Placement,
        stages: usize,
        fixed: Option<usize>,
    ) -> Result<Option<(usize, f64)>, PlanError> {
        let replicas = self.device_map(placement, stages, 1)?.layout.replicas;
        let (share, mut has_fitted) = (self.workload.batch_rows.div_ceil(replicas), false);
        let sizes = fixed.map_or_else(|| micro_batch_sizes(share), |rows| vec![rows]);
        let fitting = until_far_off(sizes, |rows| {
            if has_fitted && share.div_ceil(rows) > MANY_MICRO_BATCHES {
                return Ok(None);
            }
            let estimate =
                self.estimate(placement, &self.device_map(placement, stages, rows)?, rows)?;
            has_fitted |= estimate.fits;
            Ok(estimate.fits.then_some((rows, estimate.step_seconds)))
        })?;
        let best = fitting.iter().map(|x| x.1).fold(f64::INFINITY, f64::min);
        Ok(fitting.into_iter().rfind(|x| x.1 <= WORTH_THE_MEMORY * best))
    }

    /// An estimate for each schedule that the model has layers enough for. `placement` must have its
    /// layout settled.
    pub fn schedules(&self, placement: &Placement) -> Vec<ScheduleEstimate> {
        let estimate = |kind| {
            let Estimate { step_seconds, idle_share, fits, .. } =
                self.estimate_settled(&placement.with_schedule(kind), self.workload.rows)?;
            Some(ScheduleEstimate { kind, step_seconds, idle_share, fits })
        };
        Kind::ALL.into_iter().filter_map(estimate).collect()
    }

    /// Device maps, and how to cut for each: those that seem to fit, fastest first; then the one with
    /// the most stages; and last that one cut so as to need the least memory.
    fn choices<'p>(
        &self,
        placement: &'p Placement,
    ) -> Result<Vec<(DeviceMap<'p>, Aim)>, PlanError> {
        let rows = self.workload.rows;
        if let Some(kept) = &placement.kept {
            let is_sound = kept.layout.stages.min(kept.layout.replicas) > 0
                && kept.layout.tensor == placement.tensor;
            is_sound.then_some(()).ok_or(PlanError::Outdated)?;
            let device_map = placement.device_map(kept.layout).with_nccl(self.nccl(placement));
            return Ok(vec![(device_map, Aim::Speed)]);
        }
        let counts = placement.stage_counts(self.cuts.positions.len())?;
        let most = counts[counts.len() - 1];
        let mut fitting = until_far_off(counts.iter().filter(|_| counts.len() > 1), |&stages| {
            let device_map = self.device_map(placement, stages, rows)?;
            let Estimate { step_seconds, fits, .. } =
                self.estimate(placement, &device_map, rows)?;
            Ok(fits.then_some((device_map, step_seconds)))
        })?;
        fitting.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mut choices = Vec::from_iter(fitting.into_iter().map(|(map, _)| (map, Aim::Speed)));
        if choices.iter().all(|(device_map, _)| device_map.layout.stages != most) {
            choices.push((self.device_map(placement, most, rows)?, Aim::Speed));
        }
        choices.push((self.device_map(placement, most, rows)?, Aim::Memory));
        Ok(choices)
    }

    /// Of the ways to lay out so many stages, the one in which the fewest bytes leave their machine.
    fn device_map<'p>(
        &self,
        placement: &'p Placement,
        stages: usize,
        rows: usize,
    ) -> Result<DeviceMap<'p>, PlanError> {
        let Workload { batch_rows, weights, frozen, .. } = *self.workload;
        let trained = weights.iter().filter(|(name, _)| !frozen.contains(*name));
        let trained: usize = trained.map(|(_, shape)| shape.iter().product::<usize>()).sum();
        let blocks = self.cuts.blocks();
        let middle =
            blocks.get(blocks.len() / 2).map(|block| self.cuts.crossing_bytes[block.start]);
        let row_bytes = middle.unwrap_or(0) as f64 / self.workload.rows as f64;
        let crossing = |device_map: &DeviceMap| {
            let replicas = device_map.layout.replicas;
            let crossings = 2 * placement.chunks_per_stage * batch_rows.div_ceil(replicas);
            let owned = (trained / stages) as f64;
            let around = update::estimated_bytes(owned, replicas, placement.reduction);
            device_map
                .crossing_bytes(crossings as f64 * row_bytes, around)
                .map(|bytes| bytes as u64)
        };
        let device_maps = placement.device_maps(stages, batch_rows.div_ceil(rows));
        let best = device_maps.into_iter().min_by_key(crossing).ok_or(PlanError::Uneven)?;
        Ok(best.with_nccl(self.nccl(placement)))
    }

    fn nccl(&self, placement: &Placement) -> NcclUse {
        let most = if self.workload.deterministic { NcclUse::Links } else { NcclUse::Collectives };
        placement.nccl.min(most)
    }

    fn estimate(
        &self,
        placement: &Placement,
        device_map: &DeviceMap,
        rows: usize,
    ) -> Result<Estimate, PlanError> {
        Ok(Search::new(self, placement, device_map, rows)
            .run(self.fixed_starts(placement, device_map)?))
    }

    /// `None` if the model cannot be cut so.
    fn estimate_settled(&self, placement: &Placement, rows: usize) -> Option<Estimate> {
        let stages = *placement.stage_counts(self.cuts.positions.len()).ok()?.last()?;
        self.estimate(placement, &self.device_map(placement, stages, rows).ok()?, rows).ok()
    }

    /// Each chunk's first point, if that is not the planner's to choose.
    fn fixed_starts(
        &self,
        placement: &Placement,
        device_map: &DeviceMap,
    ) -> Result<Option<Vec<usize>>, PlanError> {
        let chunks = device_map.layout.stages * placement.chunks_per_stage;
        match (&placement.kept, &placement.split) {
            (Some(kept), _) => {
                let starts: Vec<_> =
                    kept.starts.iter().map(|&position| self.cuts.point_at(position)).collect();
                let is_sound = starts.first() == Some(&0) && starts.is_sorted_by(|a, b| a < b);
                let counts = [starts.len(), kept.recomputed.len()];
                (is_sound && counts == [chunks; 2])
                    .then_some(Some(starts))
                    .ok_or(PlanError::Outdated)
            }
            (None, Split::At(names)) => self.cuts.named(names).map(Some),
            (None, _) => Ok((chunks == 1).then(|| vec![0])),
        }
    }
}

/// What `estimate` gives for the `options` that fit, each with its seconds, as far as [`FAR_OFF`].
fn until_far_off<T, U>(
    options: impl IntoIterator<Item = T>,
    mut estimate: impl FnMut(T) -> Result<Option<(U, f64)>, PlanError>,
) -> Result<Vec<(U, f64)>, PlanError> {
    let (mut fitting, (count, factor)) = (Vec::new(), FAR_OFF);
    for option in options {
        fitting.extend(estimate(option)?);
        let best = fitting.iter().map(|x| x.1).fold(f64::INFINITY, f64::min);
        if fitting.iter().rev().take_while(|x| x.1 > factor * best).count() >= count {
            break;
        }
    }
    Ok(fitting)
}

/// The sizes worth trying, largest first: those that divide the batch, and its halvings.
pub fn micro_batch_sizes(batch_rows: usize) -> Vec<usize> {
    let halvings =
        (0..=batch_rows.next_power_of_two().ilog2()).map(|n| batch_rows.div_ceil(1 << n));
    let divisors = (1..=batch_rows.isqrt())
        .filter(|&n| batch_rows.is_multiple_of(n))
        .flat_map(|n| [n, batch_rows / n]);
    let sizes = halvings.chain(divisors).filter(|&n| batch_rows.div_ceil(n) <= MOST_MICRO_BATCHES);
    BTreeSet::from_iter(sizes).into_iter().rev().collect()
}
