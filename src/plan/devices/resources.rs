//! What one process may use of its machine: cores, devices and their memory.

use std::collections::BTreeSet;
use std::str::FromStr;

use bytesize::ByteSize;

use crate::device::cuda::{self, Card, Gpu};
use crate::device::{DeviceId, cpu};
use crate::plan::error::PlacementError;
use crate::plan::settings::{Settings, StageSettings};

/// The share of a device's free memory that a job takes unless told otherwise.
const USUAL_SHARE: f64 = 0.9;

/// How many hypothetical GPUs make a machine.
const GPUS_TO_A_MACHINE: usize = 8;

#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Resources {
    pub(crate) host: String,
    pub(crate) cores: usize,
    /// Its share of what the job may use of the host's memory.
    pub(crate) host_limit_bytes: u64,
    /// Whether the job sets that, in which case it bounds stages on the CPU too.
    is_host_limit_set: bool,
    /// The devices, which are assigned to its stages in turn.
    pub(crate) devices: Vec<DeviceId>,
    /// The capacity of those devices, and of any that a `[[stage]]` names.
    offers: Vec<Offer>,
    /// Whether it has several GPUs and no NCCL.
    pub(crate) lacks_nccl: bool,
}

#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Offer {
    device: DeviceId,
    pub limit_bytes: u64,
    pub card: Card,
    /// Its name, if it is a GPU that is too old for bf16.
    pub without_bf16: Option<String>,
    pub without_fp8: Option<String>,
}

/// A process's place among those that share something.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Portion {
    pub index: usize,
    pub of: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Portions {
    pub memory: Portion,
    pub cores: Portion,
    pub devices: Portion,
}

/// GPUs that are not here, such as `8xH100` or `8x80GiB`.
#[derive(Clone, Copy, Debug)]
pub struct HypotheticalGpus {
    pub count: usize,
    memory: ByteSize,
    /// `None` if only their memory was given.
    named: Option<Card>,
}

impl Resources {
    /// The resources of this process. It looks for GPUs only if the job does not keep to the CPU, and then
    /// only at its own.
    pub fn here(
        settings: &Settings,
        by_hand: &[StageSettings],
        host: &str,
        portions: Portions,
    ) -> Result<Self, PlacementError> {
        let named = settings.named_devices(by_hand)?;
        let keeps_to_cpu = !named.is_empty() && named.iter().all(|&d| d == Some(DeviceId::Cpu));
        let found = if keeps_to_cpu { 0 } else { cuda::gpu_count()? };
        let is_absent = |device: &&DeviceId| device.gpu().is_some_and(|index| index >= found);
        if let Some(&device) = named.iter().flatten().find(is_absent) {
            return Err(PlacementError::Absent { device, found });
        }

        let all = settings.devices.clone().unwrap_or((0..found).map(DeviceId::Cuda).collect());
        let own = portions.devices.among(&all);
        let wanted = own.iter().copied().chain(by_hand.iter().filter_map(|stage| stage.device));
        let gpus = cuda::describe(BTreeSet::from_iter(wanted.filter_map(DeviceId::gpu)))?;
        let offer = |device, free_bytes: u64| {
            let limit_bytes =
                settings.memory_limit.map_or(usual_limit(device, free_bytes), |x| x.as_u64());
            Offer {
                device,
                limit_bytes,
                card: Card::default(),
                without_bf16: None,
                without_fp8: None,
            }
        };
        let on_gpu = |gpu: &Gpu| {
            let free_bytes = gpu.free_bytes / portions.devices.of.div_ceil(all.len().max(1));
            Offer {
                card: Card::with_driver_name(&gpu.name).unwrap_or_default(),
                without_bf16: (!gpu.has_bf16()).then(|| gpu.name.clone()),
                without_fp8: (!gpu.has_fp8()).then(|| gpu.name.clone()),
                ..offer(DeviceId::Cuda(gpu.index), free_bytes as u64)
            }
        };
        let free_bytes = cpu::free_bytes() / portions.memory.of as u64;
        let host_limit = settings.host_memory_limit.map(|x| x.as_u64() / portions.memory.of as u64);
        let on_cpu = offer(DeviceId::Cpu, free_bytes);
        let own_gpus = gpus.iter().filter(|gpu| own.contains(&DeviceId::Cuda(gpu.index)));
        Ok(Self {
            host: host.into(),
            host_limit_bytes: host_limit.unwrap_or(usual_limit(DeviceId::Cpu, free_bytes)),
            is_host_limit_set: host_limit.is_some(),
            cores: (cpu::cores() / portions.cores.of).max(1),
            devices: if settings.devices.is_some() { own.into() } else { free_devices(own_gpus) },
            offers: gpus.iter().map(on_gpu).chain([on_cpu]).collect(),
            lacks_nccl: gpus.len() > 1 && !cuda::has_nccl(),
        })
    }

    /// A process for each machine, of `count` GPUs in all that may each use so much.
    pub(crate) fn of_gpus(
        count: usize,
        card: Card,
        limit_bytes: u64,
        host_limit_bytes: u64,
    ) -> Vec<Self> {
        let sheet = card.datasheet();
        let older_than =
            |architecture| (sheet.architecture < architecture).then(|| sheet.name.to_owned());
        let machine = |first: usize| {
            let devices = (0..GPUS_TO_A_MACHINE.min(count - first)).map(DeviceId::Cuda);
            let offer = |device| Offer {
                device,
                limit_bytes,
                card,
                without_bf16: older_than(80),
                without_fp8: older_than(89),
            };
            let (offers, host) = (devices.clone().map(offer).collect(), first.to_string());
            Self {
                host,
                host_limit_bytes,
                is_host_limit_set: false,
                cores: cpu::cores(),
                devices: devices.collect(),
                offers,
                lacks_nccl: false,
            }
        };
        (0..count).step_by(GPUS_TO_A_MACHINE).map(machine).collect()
    }

    /// These resources, if each device allowed so much.
    pub(crate) fn with_device_limit(mut self, limit_bytes: u64) -> Self {
        self.offers.iter_mut().for_each(|offer| offer.limit_bytes = limit_bytes);
        self
    }

    /// These resources, if the job set the host's limit to this.
    pub(crate) fn with_host_limit(self, host_limit_bytes: u64) -> Self {
        Self { host_limit_bytes, is_host_limit_set: true, ..self }
    }

    /// Whether the host's limit leaves a device less than its own does.
    pub(crate) fn is_bound_by_host(&self, device: DeviceId) -> bool {
        device == DeviceId::Cpu
            && self.is_host_limit_set
            && self.host_limit_bytes < self.offer(device).limit_bytes
    }

    pub(crate) fn offer(&self, device: DeviceId) -> &Offer {
        self.offers.iter().find(|offer| offer.device == device).expect("it has the device")
    }
}

/// The default limit of a device that has so much free, once the process has its context there.
fn usual_limit(device: DeviceId, free_bytes: u64) -> u64 {
    (USUAL_SHARE * free_bytes as f64) as u64 + device.context_bytes()
}

/// The GPUs that are mostly free, or else the freest, or else the CPU.
fn free_devices<'a>(gpus: impl Iterator<Item = &'a Gpu> + Clone) -> Vec<DeviceId> {
    let id = |gpu: &Gpu| DeviceId::Cuda(gpu.index);
    let free = Vec::from_iter(gpus.clone().filter(|x| 2 * x.free_bytes > x.memory_bytes).map(id));
    if !free.is_empty() {
        return free;
    }
    vec![gpus.max_by_key(|gpu| gpu.free_bytes).map_or(DeviceId::Cpu, id)]
}

impl Portion {
    /// This process's equal part of `items`. If there are too few, processes share them.
    fn among<T>(self, items: &[T]) -> &[T] {
        match items.len() {
            count if count >= self.of || count == 0 => {
                &items[count * self.index / self.of..count * (self.index + 1) / self.of]
            }
            count => std::slice::from_ref(&items[self.index % count]),
        }
    }
}

/// The portion of a process that shares with no other.
impl Default for Portion {
    fn default() -> Self {
        Self { index: 0, of: 1 }
    }
}

impl HypotheticalGpus {
    pub(crate) fn card(self) -> Card {
        self.named.unwrap_or(Card::H100)
    }

    /// What a plan takes for granted, if only their memory was given.
    pub fn assumption(self) -> Option<String> {
        let Self { count, memory, named } = self;
        named.is_none().then(|| {
            format!(
                "note: this assumes the speed and the NVLink of H100s, with {memory} each; \
                 name another card as in `--devices {count}xRTX4090`"
            )
        })
    }

    /// The bytes that a stage may use of each GPU.
    pub(crate) fn limit_bytes(self, settings: &Settings) -> u64 {
        let gpu = DeviceId::Cuda(0);
        let memory = self.memory.as_u64();
        let usual = usual_limit(gpu, memory.saturating_sub(gpu.context_bytes())).min(memory);
        settings.memory_limit.map_or(usual, |limit| limit.min(self.memory).as_u64())
    }
}

impl FromStr for HypotheticalGpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (count, kind) = text.split_once(['x', 'X', '×'])?;
            let named = Card::named(kind);
            let memory = match named {
                Some(card) => ByteSize::gib(card.datasheet().memory_gib),
                None => kind.trim().parse().ok()?,
            };
            Some(Self { count: count.trim().parse().ok()?, memory, named })
        };
        let is_sound = |gpus: &Self| gpus.count > 0 && gpus.memory >= ByteSize::mib(1);
        parse().filter(is_sound).ok_or_else(|| {
            let names = Vec::from_iter(Card::all().map(|card| card.datasheet().name)).join(", ");
            format!(
                "write the number of GPUs and the memory of each, as in 8x80GiB, or their name, as \
                 in 2xRTX4090; the names are {names}"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_divide_their_devices_or_else_take_turns() {
        let parts = |count: usize, of| {
            let items = Vec::from_iter(0..count);
            Vec::from_iter((0..of).map(|index| Portion { index, of }.among(&items).to_vec()))
        };
        assert_eq!(parts(4, 2), [[0, 1], [2, 3]]);
        assert_eq!(parts(3, 2), [vec![0], vec![1, 2]]);
        assert_eq!(parts(2, 3), [[0], [1], [0]]);
        assert!(parts(0, 2).concat().is_empty());
    }
}
