//! How long work takes: from its operation counts and a device's nominal rates, so that equal jobs
//! get equal plans, or else as it was measured.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::links::{LinkCost, Reach, bus_bytes_per_second, nccl_rounds};
use crate::compile::{Arena, Effort, Kernel, Phase, Program, Residence, Task, Transfer, Work};
use crate::device::DeviceId;
use crate::device::cuda::Card;
use crate::graph::MeshAxis;

/// A device, with the share of it that one stage has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Processor {
    pub device: DeviceId,
    pub cpu_threads: usize,
    pub card: Card,
    /// Whether NCCL performs the stage's collectives, in place of a ring of links.
    pub has_nccl_collectives: bool,
}

/// What starting a collective takes, in NCCL's own model.
const NCCL_START_SECONDS: f64 = 14e-6;
/// The share of a GPU that NCCL's kernels take from work beside them: 16 of an H100's 132 multiprocessors.
pub const NCCL_SHARE: f64 = 0.12;

/// Work on NCCL's stream that is no task of the program that it runs beside.
#[derive(Clone, Copy)]
pub enum Beside {
    /// Takes so many seconds.
    Start(f64),
    /// The program waits for the start that has this number.
    Await(usize),
}

/// The default model has measured nothing.
#[derive(Default)]
pub struct CostModel {
    devices: BTreeMap<DeviceId, Measured>,
    /// The seconds that a byte takes from one device to another.
    links: BTreeMap<[DeviceId; 2], f64>,
}

#[derive(Default)]
struct Measured {
    /// The sum of each work's times, and their count.
    works: FxHashMap<Work, (f64, f64)>,
    /// Of all that was measured. Their ratio corrects the estimates for other work.
    seconds: f64,
    nominal_seconds: f64,
}

impl CostModel {
    pub fn record_task(&mut self, on: Processor, task: &Task, seconds: f64) {
        let measured = self.devices.entry(on.device).or_default();
        let (sum, count) = measured.works.entry(task.work.clone()).or_default();
        (*sum, *count) = (*sum + seconds, *count + 1.0);
        measured.seconds += seconds;
        measured.nominal_seconds += Rates::of(on).task(task).iter().sum::<f64>();
    }

    pub fn record_link(&mut self, devices: [DeviceId; 2], bytes: usize, seconds: f64) {
        self.links.insert(devices, seconds / bytes.max(1) as f64);
    }

    /// The processor that stands for all that take the same time as `on`.
    pub(crate) fn class_of(&self, on: Processor) -> Processor {
        let is_like_any_gpu = on.device != DeviceId::Cpu && !self.devices.contains_key(&on.device);
        if is_like_any_gpu {
            Processor { device: DeviceId::Cuda(usize::MAX), cpu_threads: 1, ..on }
        } else {
            on
        }
    }

    /// The part of a task's time that is the same for any micro-batch size, and the rest.
    pub(crate) fn task(&self, on: Processor, task: &Task) -> [f64; 2] {
        if let Work::Collective(work) = task.work {
            if work.settings.axis == MeshAxis::Replicas {
                // Only a plan's map of devices knows the links between replicas.
                return [Rates::of(on).task_seconds, 0.0];
            }
            // The ranks count as neighbouring devices of one process.
            if on.has_nccl_collectives {
                let hop = LinkCost::of_nccl(on.card, Reach::Process, 1);
                let latency = NCCL_START_SECONDS + hop.seconds(work.hops(), 0.0);
                return [latency, hop.seconds(0, work.sent_bytes() as f64)];
            }
            let device = on.device.gpu().map_or(on.device, |index| DeviceId::Cuda(index ^ 1));
            let link = self.link([on, Processor { device, ..on }], Reach::Process);
            let bytes = work.sent_bytes() as f64;
            // Each block is also copied out of its transfer buffer, and added to.
            let seconds = link.seconds(0, bytes) + self.traffic(on, 4.0 * bytes);
            return [link.seconds(work.hops(), 0.0), seconds];
        }
        let nominal = Rates::of(on).task(task);
        let factor = self.devices.get(&on.device).map_or(1.0, |measured| {
            match measured.works.get(&task.work) {
                Some((sum, count)) => sum / count / (nominal[0] + nominal[1]),
                None => measured.seconds / measured.nominal_seconds,
            }
        });
        nominal.map(|seconds| seconds * factor)
    }

    /// `ring` is a hop between the stage's replicas. Each of `beside` comes before the task at an index.
    pub(crate) fn program(
        &self,
        on: Processor,
        program: &Program,
        ring: LinkCost,
        beside: &[(usize, Beside)],
    ) -> f64 {
        let mut clock = Clock::default();
        // When each transfer that is under way will end, by direction.
        let mut ends = [VecDeque::new(), VecDeque::new()];
        // The same for what runs beside, and for collectives by their results.
        let (mut started, mut results) = (Vec::new(), FxHashMap::default());
        let mut beside = beside.iter().peekable();
        for index in 0..=program.tasks.len() {
            while let Some(&(_, work)) = beside.next_if(|(at, _)| *at == index) {
                match work {
                    Beside::Start(seconds) => started.push(clock.start_nccl(seconds)),
                    Beside::Await(number) => clock.wait_until(started[number]),
                }
            }
            let Some(task) = program.tasks.get(index) else { break };
            match task.work {
                Work::Transfer(Transfer { direction, phase: Phase::Start, bytes }) => {
                    let ends = &mut ends[direction as usize];
                    let start = ends.back().map_or(clock.now, |&end| clock.now.max(end));
                    ends.push_back(start + self.bus(on, bytes as f64));
                }
                Work::Transfer(Transfer { direction, phase: Phase::Finish, .. }) => {
                    clock.wait_until(ends[direction as usize].pop_front().expect("it was started"));
                }
                Work::Collective(work) if work.phase == Some(Phase::Finish) => {
                    clock.wait_until(results.remove(&task.arguments[1]).unwrap_or(0.0));
                }
                Work::Collective(work) => {
                    let mut seconds = self.task(on, task).iter().sum();
                    if work.settings.axis == MeshAxis::Replicas {
                        // Those that start one after another make a group.
                        let is_alike = |x: &&Task| matches!(x.work, Work::Collective(x) if (x.settings, x.phase) == (work.settings, Some(Phase::Start)));
                        let before =
                            program.tasks[..index].iter().rev().take_while(is_alike).count();
                        let rounds = match on.has_nccl_collectives {
                            true => nccl_rounds(before + 1) - nccl_rounds(before),
                            false => 1,
                        };
                        seconds += ring.seconds(rounds * work.hops(), work.sent_bytes() as f64);
                    }
                    if on.has_nccl_collectives && work.phase.is_some() {
                        results.insert(task.arguments[1], clock.start_nccl(seconds));
                    } else {
                        clock.now = clock.now.max(clock.nccl_free_at) + seconds;
                    }
                }
                _ => clock.now += self.task(on, task).iter().sum::<f64>(),
            }
        }
        clock.now.max(clock.nccl_free_at)
    }

    /// The time to move so many bytes one way between the device's memory and the host's.
    pub(crate) fn bus(&self, on: Processor, bytes: f64) -> f64 {
        bytes / Rates::of(on).bus_bytes
    }

    pub(crate) fn link(&self, ends: [Processor; 2], reach: Reach) -> LinkCost {
        let devices = ends.map(|end| end.device);
        let nominal = LinkCost::nominal(devices, ends[0].card.max(ends[1].card), reach);
        let measured = self.links.get(&devices).map(|both| both / 2.0);
        LinkCost { byte_seconds: measured.unwrap_or(nominal.byte_seconds), ..nominal }
    }

    /// The time to pass so many bytes through memory.
    pub(crate) fn traffic(&self, on: Processor, bytes: f64) -> f64 {
        bytes / Rates::of(on).bytes
    }
}

/// How far a program has got, and when NCCL's stream will have done all that it has been given.
#[derive(Default)]
struct Clock {
    now: f64,
    nccl_free_at: f64,
}

impl Clock {
    /// Returns when the work will end.
    fn start_nccl(&mut self, seconds: f64) -> f64 {
        self.nccl_free_at = self.nccl_free_at.max(self.now) + seconds;
        self.now += NCCL_SHARE * seconds;
        self.nccl_free_at
    }

    fn wait_until(&mut self, time: f64) {
        self.now = self.now.max(time);
    }
}

/// What a processor gets through in a second.
struct Rates {
    f32_flops: f64,
    narrow_flops: f64,
    fp8_flops: f64,
    /// The share of those that attention reaches on long rows, and that a convolution does.
    attention_share: f64,
    convolution_share: f64,
    /// Not a rate: what attention spends on each element of its result beside its products, as FLOPs.
    attention_overhead: f64,
    /// A query of one head in one document's slot, which costs time even when it is empty.
    slot_queries: f64,
    /// A kernel's instructions, counted for each element.
    operations: f64,
    bytes: f64,
    /// Those that move between the device's memory and the host's, in each direction.
    bus_bytes: f64,
    /// The bytes of weights that a product reads in a second on top of its arithmetic.
    weight_bytes: f64,
    /// Not a rate: what any task costs.
    task_seconds: f64,
}

impl Rates {
    /// Those of an H100, scaled by the card's datasheet, or of a recent core with this machine's vector width.
    fn of(on: Processor) -> Self {
        if on.device != DeviceId::Cpu {
            let [own, h100] = [on.card, Card::H100].map(Card::datasheet);
            let [f32, narrow, fp8] = [0, 1, 2].map(|at| own.tflops[at] / h100.tflops[at]);
            let memory = own.memory_gb_per_second / h100.memory_gb_per_second;
            return Self {
                f32_flops: 4.5e13 * f32,
                narrow_flops: 7.2e14 * narrow,
                fp8_flops: 1.2e15 * fp8,
                attention_share: 0.85,
                convolution_share: 0.6,
                attention_overhead: 3200.0,
                slot_queries: 1.9e11 * f32,
                operations: 2e13 * f32,
                bytes: 2.8e12 * memory,
                bus_bytes: bus_bytes_per_second(on.card),
                weight_bytes: 5e12 * memory,
                task_seconds: 2e-6,
            };
        }
        let cores = (on.cpu_threads as f64).powf(0.9);
        let flops = cores * core_flops();
        Self {
            f32_flops: flops,
            narrow_flops: flops,
            fp8_flops: flops,
            attention_share: 0.5,
            convolution_share: 0.85,
            attention_overhead: 0.0,
            slot_queries: f64::INFINITY,
            operations: 0.14 * flops,
            bytes: cores * 1.2e10,
            bus_bytes: cores * 1.2e10,
            weight_bytes: cores * 2e10,
            task_seconds: 1e-6,
        }
    }

    fn task(&self, task: &Task) -> [f64; 2] {
        let Effort { flops, dtype, operations, bytes } = task.work.effort();
        if flops == 0 && task.is_for_weights {
            return [self.task_seconds + bytes as f64 / self.bytes, 0.0];
        }
        if flops == 0 {
            let on_host = |is_written: bool| {
                let is_kernel = matches!(task.work, Work::Kernel(_));
                let places = task.arguments.iter().enumerate().filter(|(argument, place)| {
                    is_kernel
                        && place.residence == Residence::Host
                        && task.work.writes(*argument) == is_written
                });
                places.map(|(_, place)| place.bytes).sum::<usize>()
            };
            let on_bus = on_host(false).max(on_host(true)) as f64 / self.bus_bytes;
            let seconds = (operations as f64 / self.operations).max(bytes as f64 / self.bytes);
            return [self.task_seconds, seconds.max(on_bus)];
        }
        let rate = match dtype {
            _ if dtype.is_fp8() => self.fp8_flops,
            _ if dtype.is_narrow() => self.narrow_flops,
            _ => self.f32_flops,
        };
        let seconds = match &task.work {
            Work::Attention(work) => {
                let queries =
                    work.statistics.view.elements() * work.settings.documents.unwrap_or(0);
                let useful = work.settings.flops(1, work.k.view.axes[1].size) as f64;
                let share = self.attention_share * useful / (useful + self.attention_overhead);
                flops as f64 / (rate * share) + queries as f64 / self.slot_queries
            }
            // A depthwise one is bound by memory.
            Work::Convolution(_) => {
                (flops as f64 / (rate * self.convolution_share)).max(bytes as f64 / self.bytes)
            }
            // An epilogue counts as a kernel of its own, which it is on most devices.
            work => {
                let bytes = work.kernel().map_or(0, Kernel::traffic_bytes) as f64;
                flops as f64 / rate + (operations as f64 / self.operations).max(bytes / self.bytes)
            }
        };
        let weights = task
            .arguments
            .iter()
            .filter(|place| !matches!(place.arena, Arena::Slot | Arena::Scratch));
        let weight_bytes: usize = weights.map(|place| place.bytes).sum();
        [self.task_seconds + weight_bytes as f64 / self.weight_bytes, seconds]
    }
}

/// What a core's matrix products reach in a second, by the width of its vector units.
fn core_flops() -> f64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let signature = std::arch::x86_64::__cpuid(1).eax;
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        // Zen 4 takes a 512-bit vector in two halves. Zen 5 takes it whole, and keeps its clock.
        const ZEN_4: u32 = 0x19;
        return match (is_x86_feature_detected!("avx512f"), family) {
            (false, _) | (true, ZEN_4) => 8.5e10,
            (true, ..ZEN_4) => 1.15e11,
            (true, _) => 2.2e11,
        };
    }
    4e10
}
