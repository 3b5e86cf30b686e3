//! Finds the least that a split must tile, recompute and offload to fit its devices.
//!
//! Each device has a list of remedies, the cheapest first, and takes the shortest front of it with
//! which the compiled plan fits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat_n;
use std::ops::Range;

use super::assembly::Assembly;
use super::devices::Site;
use super::error::Shortfall;
use super::memory::{OffloadKind, Offloaded, Savings};
use super::result::Plan;
use super::settings::{Offload, Recompute};
use super::update::Detail;
use crate::graph::SavedResults;

#[derive(Clone, Copy)]
enum Remedy {
    HalveTiles,
    /// One more block of this chunk.
    Recompute(usize),
    /// One more part.
    Offload(OffloadKind),
}

/// The bisection of one device's remedies.
struct RemedySearch {
    remedies: Vec<Remedy>,
    /// The least count that fits is in this range, or is its end.
    counts: Range<usize>,
    tried: usize,
}

impl Assembly<'_> {
    /// The plan with the fewest remedies that fits, or else with all that the job allows.
    pub fn fitted(&mut self) -> Plan {
        if let Some(kept) = &self.placement.kept {
            let recomputed = kept.recomputed.iter().zip(&self.blocks);
            let recomputed = recomputed.map(|(&kept, blocks)| kept.min(blocks.len()));
            let stages = 0..self.device_map.layout.stages;
            let savings = stages.map(|x| kept.savings.get(x).copied().unwrap_or_default());
            return self.plan(&Vec::from_iter(recomputed), &Vec::from_iter(savings), Detail::Full);
        }
        let mut plan = self.with_fewest_remedies(SavedResults::Nothing);
        for saved in [SavedResults::Attention, SavedResults::Projections] {
            // A result is worth saving if it is costly, or if it can wait on the host.
            let offloads = |x: &Savings| x.offloaded.share(OffloadKind::Activations) > 0.0;
            let may_save = self.placement.recompute == Recompute::Auto
                && plan.choice.recomputed.iter().any(|&blocks| blocks > 0)
                && (plan.choice.savings.iter().any(offloads)
                    || (saved == SavedResults::Attention
                        && self.planner.whole.has_long_attention()));
            let saving = may_save.then(|| self.with_fewest_remedies(saved));
            let is_better =
                |x: &Plan| x.is_worth_more_memory_than(&plan) && self.shortfall(x).is_none();
            let Some(better) = saving.filter(is_better) else { break };
            plan = better;
        }
        plan
    }

    fn with_fewest_remedies(&mut self, saved: SavedResults) -> Plan {
        match self.bisected(saved, Detail::Draft) {
            (plan, true) => plan,
            (_, false) => self.bisected(saved, Detail::Full).0,
        }
    }

    /// Tries plans in this `detail`, and returns a full one. Also tells whether that fits wherever the
    /// last of those did.
    fn bisected(&mut self, saved: SavedResults, detail: Detail) -> (Plan, bool) {
        let (placement, stages) = (self.placement, self.device_map.layout.stages);
        let recomputes_all = placement.recompute == Recompute::Always;
        let recomputed =
            Vec::from_iter(self.blocks.iter().map(|x| if recomputes_all { x.len() } else { 0 }));
        let offloads_all = placement.offload == Offload::Always;
        let least = Savings {
            tile_halvings: self.planner.halvings.free,
            saved,
            offloaded: if offloads_all { Offloaded::everything() } else { Offloaded::default() },
        };
        let mut plan = self.plan(&recomputed, &vec![least; stages], Detail::Full);

        // All overfull devices are bisected at once.
        let mut searches =
            BTreeMap::from_iter(self.overfull(&plan).into_iter().map(|x| (x, self.search(x))));
        while !searches.is_empty() {
            let mut recomputed = recomputed.clone();
            let mut savings = vec![least; stages];
            for (&site, search) in &searches {
                for &remedy in &search.remedies[..search.tried] {
                    let here = savings.iter_mut().zip(&self.device_map.sites);
                    let here = here.filter(|(_, at)| **at == site).map(|(savings, _)| savings);
                    match remedy {
                        Remedy::HalveTiles => here.for_each(|x| x.tile_halvings += 1),
                        Remedy::Recompute(chunk) => recomputed[chunk] += 1,
                        Remedy::Offload(kind) => here.for_each(|x| x.offloaded.add_part(kind)),
                    }
                }
            }
            let is_last = searches.values().all(|search| search.counts.is_empty());
            plan = self.plan(&recomputed, &savings, if is_last { Detail::Full } else { detail });
            if is_last {
                break;
            }
            let overfull = self.overfull(&plan);
            searches.iter_mut().for_each(|(site, search)| search.narrow(overfull.contains(site)));
        }
        let has_remedies_left =
            |site: &Site| searches.get(site).is_some_and(|x| x.tried < x.remedies.len());
        let is_as_expected = !self.overfull(&plan).iter().any(has_remedies_left);
        (plan, is_as_expected)
    }

    /// The worst way in which `plan` needs more than it may use: of a device, or else of a host.
    pub fn shortfall(&self, plan: &Plan) -> Option<Shortfall> {
        let placement = self.placement;
        let of_device = |(Site { rank, device }, needed_bytes)| Shortfall {
            rank,
            device: (!placement.processes[rank].is_bound_by_host(device)).then_some(device),
            needed_bytes,
            limit_bytes: placement.limit_bytes(Site { rank, device }),
        };
        let of_host = |rank| Shortfall {
            rank,
            device: None,
            needed_bytes: plan.host_bytes(rank),
            limit_bytes: placement.host_limit_bytes(rank),
        };
        let worst = |mut all: Vec<Shortfall>| {
            all.retain(|x| x.needed_bytes > x.limit_bytes);
            all.into_iter().max_by_key(|x| x.needed_bytes)
        };
        let on_device = worst(plan.device_bytes().into_iter().map(of_device).collect());
        on_device.or_else(|| worst((0..plan.processes).map(of_host).collect()))
    }

    /// The first replica's devices whose stages do not fit, in it or in another. Replicas share their
    /// programs, and so their remedies.
    fn overfull(&self, plan: &Plan) -> BTreeSet<Site> {
        let needs = plan.device_bytes();
        let sites = &self.device_map.sites;
        let is_over =
            |index: &usize| needs[&sites[*index]] > self.placement.limit_bytes(sites[*index]);
        let in_first = |index: usize| sites[index % self.device_map.layout.stages];
        (0..sites.len()).filter(is_over).map(in_first).collect()
    }

    fn search(&self, site: Site) -> RemedySearch {
        let halvings = self.planner.halvings;
        let halve = |count: u32| repeat_n(Remedy::HalveTiles, count as usize);
        let mut remedies = Vec::from_iter(halve(halvings.cheap - halvings.free));
        if self.placement.recompute == Recompute::Auto {
            let is_here =
                |&chunk: &usize| self.device_map.sites[self.schedule.stage_of(chunk)] == site;
            let mut chunks = Vec::from_iter((0..self.blocks.len()).filter(is_here));
            chunks.sort_by_key(|&chunk| Reverse(self.schedule.peak_in_flight(chunk)));
            let blocks =
                |chunk: usize| repeat_n(Remedy::Recompute(chunk), self.blocks[chunk].len());
            remedies.extend(chunks.into_iter().flat_map(blocks));
        }
        // A little offloading can take more room for its windows than it frees, so the first question
        // is whether any is needed.
        let tried = remedies.len();
        if self.placement.may_offload(site) {
            remedies.extend(OffloadKind::of_each_part().into_iter().map(Remedy::Offload));
        }
        remedies.extend(halve(halvings.most - halvings.cheap));
        RemedySearch { counts: 0..remedies.len(), tried, remedies }
    }
}

impl RemedySearch {
    fn narrow(&mut self, is_overfull: bool) {
        let Range { start, end } = self.counts;
        if !self.counts.is_empty() {
            self.counts = if is_overfull { self.tried + 1..end } else { start..self.tried };
        }
        self.tried = self.counts.start.min(self.counts.end).midpoint(self.counts.end);
    }
}
