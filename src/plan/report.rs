//! A plan for people, and for scripts: what `troupe plan` prints and `plan.json` holds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use indicatif::{BinaryBytes, HumanCount};
use serde::Serialize;

use super::devices::{Choice, Site};
use super::footprint::Memory;
use super::memory::{OffloadKind, Role};
use super::result::{Plan, StagePlan};
use super::schedule::{Kind, Simulator};
use super::settings::Shard;
use crate::compile::Residence;
use crate::device::DeviceId;
use crate::format::duration;
use crate::names::listed;
use crate::tensor::Format;

const DRAWING_WIDTH: usize = 92;

#[derive(Debug, Serialize)]
pub struct Report {
    pub trained: BTreeSet<String>,
    pub frozen: BTreeSet<String>,
    /// The frozen weights that are held as codes, by their format.
    pub quantized: BTreeMap<String, BTreeSet<String>>,
    /// The weights that several stages use.
    pub shared: BTreeSet<String>,
    /// The weights that each device of a tensor group holds whole, if a group has several.
    pub repeated: BTreeSet<String>,
    pub cuts: Vec<String>,
    pub unfused: Vec<Unfused>,
    pub schedule: Kind,
    pub replicas: usize,
    /// The devices that share each layer.
    pub tensor: usize,
    /// Never `Auto`.
    pub shard: Shard,
    /// Whether NCCL performs all the collectives, in place of a ring of links.
    pub nccl_collectives: bool,
    /// In each replica.
    pub micro_batches: usize,
    pub step_seconds: f64,
    pub idle_share: f64,
    pub checkpoint_bytes: u64,
    /// What the process that needs most takes of its host's memory.
    pub host_memory_bytes: u64,
    pub stages: Vec<Stage>,
    pub choice: Choice,
}

#[derive(Debug, Serialize)]
pub struct Unfused {
    pub layer: String,
    pub why: String,
}

#[derive(Debug, Serialize)]
pub struct Stage {
    /// In the first replica.
    pub device: DeviceId,
    /// Where it runs in each replica, for each tensor rank.
    pub sites: Vec<Site>,
    /// That of its first chunk.
    pub starts_at: String,
    /// Where each of its chunks starts.
    pub chunks: Vec<String>,
    /// The blocks that its backward passes compute again.
    pub recomputed: Vec<String>,
    /// The size to which it tiles wide values, if it does.
    pub tile_bytes: Option<usize>,
    /// What it keeps in the host's memory, wholly or in part, and the size of that.
    pub offloaded: Vec<&'static str>,
    pub offloaded_bytes: u64,
    pub weights: BTreeSet<String>,
    pub parameters: u64,
    /// Its busy time in one step.
    pub seconds: f64,
    /// In the replica where it needs the most.
    pub memory_bytes: u64,
    pub memory: Memory,
}

impl Plan {
    pub fn report(&self) -> Report {
        let micro_batches = self.schedule.micro_batches;
        let stage = |plan: &Arc<StagePlan>| {
            let replicas = || self.stages[plan.name.stage..].iter().step_by(self.pipeline().len());
            let memory = replicas().map(|x| x.memory()).max_by_key(|memory| memory.total());
            let (weights, memory) = (&plan.store.weights, memory.unwrap_or_default());
            let chunks: Vec<_> =
                plan.chunks.values().map(|chunk| chunk.starts_at.clone()).collect();
            let passes: f64 = plan.chunks.values().flat_map(|chunk| chunk.pass_seconds).sum();
            Stage {
                device: plan.processor.device,
                sites: replicas().map(|x| x.site()).collect(),
                starts_at: chunks[0].clone(),
                chunks,
                recomputed: plan
                    .chunks
                    .values()
                    .flat_map(|chunk| chunk.recomputed.clone())
                    .collect(),
                tile_bytes: plan.tile_bytes,
                offloaded: plan.offloaded(),
                offloaded_bytes: plan.memory_in(Residence::Host).total(),
                weights: weights.iter().map(|slot| slot.name.clone()).collect(),
                parameters: weights
                    .iter()
                    .map(|slot| slot.shape.iter().product::<usize>() as u64)
                    .sum(),
                seconds: passes * micro_batches as f64 + plan.update_seconds,
                memory_bytes: memory.total(),
                memory,
            }
        };
        let stages: Vec<_> = self.pipeline().iter().map(stage).collect();
        let mut seen = BTreeSet::new();
        let slot = stages.iter().flat_map(|stage| &stage.weights);
        let frozen =
            || self.pipeline().iter().flat_map(|stage| stage.store.with_role(Role::Frozen));
        let mut quantized = BTreeMap::<_, BTreeSet<_>>::new();
        for weight in frozen() {
            if let Format::Quantized(format) = weight.format {
                quantized.entry(format.to_string()).or_default().insert(weight.name.clone());
            }
        }
        let on_host = |rank: usize| {
            let stages = self.stages_of(rank).map(|index| &self.stages[index]);
            let on_cpu = stages.filter(|stage| stage.processor.device == DeviceId::Cpu);
            self.host_bytes(rank) + on_cpu.map(|x| x.memory().total() + x.host_bytes()).sum::<u64>()
        };
        let held = self.pipeline().iter().flat_map(|stage| &stage.store.weights);
        let repeated = held.filter(|weight| self.tensor() > 1 && weight.division.is_none());
        Report {
            repeated: repeated.map(|weight| weight.name.clone()).collect(),
            tensor: self.tensor(),
            nccl_collectives: self.stages.iter().all(|x| x.processor.has_nccl_collectives),
            shard: if self.choice.layout.shards_weights {
                Shard::Weights
            } else {
                Shard::Optimizer
            },
            trained: self.trained().into_iter().map(String::from).collect(),
            frozen: frozen().map(|slot| slot.name.clone()).collect(),
            quantized,
            shared: slot.filter(|&name| !seen.insert(name)).cloned().collect(),
            cuts: self.cuts.clone(),
            unfused: self
                .unfused
                .iter()
                .cloned()
                .map(|(layer, why)| Unfused { layer, why })
                .collect(),
            schedule: self.schedule.kind,
            replicas: self.replicas(),
            micro_batches,
            step_seconds: self.step_seconds,
            idle_share: self.idle_share,
            checkpoint_bytes: self.checkpoint_bytes(),
            host_memory_bytes: (0..self.processes).map(on_host).max().unwrap_or(0),
            stages,
            choice: self.choice.clone(),
        }
    }

    /// The schedule at its estimated times, a line for each stage.
    pub fn drawing(&self) -> String {
        let seconds: Vec<_> =
            (0..self.schedule.chunks).map(|chunk| self.chunk(chunk).pass_seconds).collect();
        let simulator = Simulator::new(&self.schedule, &[]).expect("no schedule deadlocks");
        simulator.play(&seconds).drawing(DRAWING_WIDTH)
    }
}

impl StagePlan {
    fn offloaded(&self) -> Vec<&'static str> {
        let has = |kind| {
            let mut on_host =
                self.store.segments.iter().filter(|x| x.place.residence == Residence::Host);
            on_host.any(|segment| self.store.offload_kind(segment.content) == kind)
        };
        let kinds = [
            ("weights", has(OffloadKind::Weights)),
            ("gradients", has(OffloadKind::Gradients)),
            ("optimizer", has(OffloadKind::Optimizer)),
            ("activations", self.memory_in(Residence::Host).activations > 0),
        ];
        kinds.into_iter().filter_map(|(name, is_offloaded)| is_offloaded.then_some(name)).collect()
    }
}

impl Report {
    /// `[[stage]]` tables that fix this split in a job file.
    pub fn stage_tables(&self) -> String {
        // A device named there would be that of every replica, in whichever process.
        let names_devices =
            self.replicas * self.tensor == 1 && self.stages.iter().all(|x| x.sites[0].rank == 0);
        let table = |(index, stage): (usize, &Stage)| {
            let starts = match &stage.chunks[usize::from(index == 0)..] {
                [] => String::new(),
                [only] => format!("starts_at = {}\n", toml::Value::from(only.clone())),
                several => format!("starts_at = {}\n", toml::Value::from(several.to_vec())),
            };
            let device = format!("device = \"{}\"\n", stage.device);
            format!("[[stage]]\n{}{starts}", if names_devices { &device } else { "" })
        };
        self.stages.iter().enumerate().map(table).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "weights    {} trained, {} frozen", self.trained.len(), self.frozen.len())?;
        let recomputed = self.stages.iter().flat_map(|stage| &stage.recomputed).collect();
        for (label, names) in [
            ("frozen", Vec::from_iter(&self.frozen)),
            ("shared", Vec::from_iter(&self.shared)),
            ("repeated", Vec::from_iter(&self.repeated)),
            ("recomputed", recomputed),
        ] {
            if !names.is_empty() {
                writeln!(f, "{label:<10} {}", listed(names))?;
            }
        }
        for (format, names) in &self.quantized {
            writeln!(f, "quantised  to {format}: {}", listed(names))?;
        }
        for (index, stage) in self.stages.iter().enumerate() {
            if let Some(bytes) = stage.tile_bytes {
                writeln!(
                    f,
                    "tiled      stage {index}: wide values, to {}",
                    BinaryBytes(bytes as u64)
                )?;
            }
            if !stage.offloaded.is_empty() {
                let bytes = BinaryBytes(stage.offloaded_bytes);
                writeln!(f, "offloaded  stage {index}: {bytes} of {}", stage.offloaded.join(", "))?;
            }
        }
        if self.stages.iter().any(|stage| !stage.offloaded.is_empty()) {
            writeln!(f, "host       {} of memory in all", BinaryBytes(self.host_memory_bytes))?;
        }
        let mut reasons = BTreeMap::<_, Vec<_>>::new();
        self.unfused.iter().for_each(|x| reasons.entry(&x.why).or_default().push(&x.layer));
        for (why, layers) in reasons {
            writeln!(f, "unfused    attention in {}: {why}", listed(layers))?;
        }
        // The outermost numbered layers are where people cut; the JSON has every layer.
        let is_block = |name: &&String| {
            name.split('.').position(|part| part.parse::<usize>().is_ok())
                == Some(name.matches('.').count())
        };
        let blocks: Vec<_> = self.cuts.iter().filter(is_block).collect();
        let shown = if blocks.is_empty() { listed(&self.cuts) } else { listed(blocks) };
        writeln!(f, "cuts       {shown} (`--json` lists all {})\n", self.cuts.len())?;

        if self.replicas * self.tensor > 1 && self.stages.iter().any(|x| x.device.gpu().is_some()) {
            let performer = match self.nccl_collectives {
                true => "NCCL's",
                false => "a ring of links, in a fixed order and beside no pass",
            };
            writeln!(f, "collectives are {performer}")?;
        }
        if self.replicas > 1 {
            let (replicas, count) = (self.replicas, self.stages.len());
            let stages = if count == 1 { "stage" } else { "stages" };
            let more =
                if self.shard == Shard::Weights { "the weights, their gradients and " } else { "" };
            writeln!(
                f,
                "{replicas} replicas of {count} {stages}, which share {more}the optimizer's state; the first has"
            )?;
        }
        if self.tensor > 1 {
            writeln!(
                f,
                "{} devices share each stage's layers; its memory is that of one",
                self.tensor
            )?;
        }
        let has_ranks = self.stages.iter().flat_map(|x| &x.sites).any(|site| site.rank > 0);
        let heads = ["memory", "weights", "gradients", "optimizer", "activations", "workspace"];
        writeln!(
            f,
            "stage  {}device      parameters      busy{}  starts at",
            if has_ranks { "rank  " } else { "" },
            heads.map(|x| format!("{x:>12}")).concat()
        )?;
        for (index, Stage { device, sites, chunks, parameters, seconds, memory, .. }) in
            (0..).zip(&self.stages)
        {
            let [device, count] = [device.to_string(), HumanCount(*parameters).to_string()];
            let rank = if has_ranks { format!("{:>4}  ", sites[0].rank) } else { String::new() };
            let bytes = [
                memory.total() as usize,
                memory.weights,
                memory.gradients,
                memory.optimizer,
                memory.activations,
                memory.workspace,
            ];
            let bytes = bytes
                .map(|bytes| format!("{:>12}", BinaryBytes(bytes as u64).to_string()))
                .concat();
            writeln!(
                f,
                "{index:>5}  {rank}{device:<7} {count:>14} {:>9}{bytes}  {}",
                duration(*seconds),
                chunks.join(", ")
            )?;
        }
        Ok(())
    }
}
