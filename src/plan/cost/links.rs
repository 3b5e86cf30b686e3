//! What a message between two devices costs, by what joins them. The figures are nominal.

use crate::device::DeviceId;
use crate::device::cuda::{Card, Peers};

/// The share of NVLink's rate, or of a network card's, that a large copy reaches.
const USUAL_SHARE: f64 = 0.8;

/// The channels over which NCCL spreads the operations of a group.
const NCCL_CHANNELS: usize = 16;

/// How often a group of so many of NCCL's operations pays a ring's latency, in NCCL's own model.
pub fn nccl_rounds(operations: usize) -> usize {
    operations.div_ceil(NCCL_CHANNELS)
}

/// What two stages have in common.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Process,
    Machine,
    Network,
}

/// The time that each of two stages spends on what passes between them.
#[derive(Clone, Copy, Default)]
pub struct LinkCost {
    pub message_seconds: f64,
    pub byte_seconds: f64,
}

impl LinkCost {
    /// `card` is that of whichever device is a GPU.
    pub fn nominal(devices: [DeviceId; 2], card: Card, reach: Reach) -> Self {
        use DeviceId::{Cpu, Cuda};
        let bus = bus_bytes_per_second(card);
        let (microseconds, bytes_per_second) = match (reach, devices, card.datasheet().peers) {
            (Reach::Process, [Cpu, Cpu], _) => (2.0, 1e10),
            (Reach::Process, [a, b], _) if a == b => (2.0, 1.5e12),
            // A server with NVLink has a network card for each GPU, as fast as that GPU's bus.
            (Reach::Network, [Cuda(_), Cuda(_)], Peers::NvLink(_)) => (50.0, USUAL_SHARE * bus),
            // Any other has 100 Gbit/s for each GPU, and 10 Gbit/s for what goes by TCP.
            (Reach::Network, [Cuda(_), Cuda(_)], _) => (50.0, USUAL_SHARE * 1.25e10),
            (Reach::Network, ..) => (100.0, 1.25e9),
            (_, [Cuda(_), Cuda(_)], Peers::NvLink(rate)) => (10.0, USUAL_SHARE * rate * 1e9),
            (_, [Cuda(_), Cuda(_)], Peers::Pcie) => (15.0, bus),
            (_, [Cuda(_), Cuda(_)], Peers::ThroughHost) => (30.0, bus / 2.0),
            (Reach::Process, ..) => (15.0, bus / 2.0),
            (Reach::Machine, ..) => (30.0, 3e9),
        };
        Self { message_seconds: microseconds * 1e-6, byte_seconds: 1.0 / bytes_per_second }
    }

    /// One hop of a ring of NCCL's, of which each machine has so many ranks. The latencies are those of
    /// NCCL's own model, in `graph/tuning.cc`: of its LL128 protocol with NVLink, and else of the simple one.
    ///
    /// NCCL runs several rings side by side, which leave a machine by the network cards of all its ranks.
    pub fn of_nccl(card: Card, reach: Reach, ranks_on_a_machine: usize) -> Self {
        let gpus = [DeviceId::Cuda(0), DeviceId::Cuda(1)];
        let [near, far] =
            [Reach::Process, reach].map(|x| Self::nominal(gpus, card, x).byte_seconds);
        let microseconds = match (card.datasheet().peers, reach) {
            (Peers::NvLink(_), Reach::Network) if ranks_on_a_machine == 1 => 8.5,
            (Peers::NvLink(_), Reach::Network) => 4.0,
            (Peers::NvLink(_), _) => 1.9,
            (_, Reach::Network) => 14.0,
            _ => 5.7,
        };
        let byte_seconds = near.max(far / ranks_on_a_machine as f64);
        Self { message_seconds: microseconds * 1e-6, byte_seconds }
    }

    pub fn seconds(self, messages: usize, bytes: f64) -> f64 {
        messages as f64 * self.message_seconds + bytes * self.byte_seconds
    }

    pub fn slower(self, other: Self) -> Self {
        Self {
            message_seconds: self.message_seconds.max(other.message_seconds),
            byte_seconds: self.byte_seconds.max(other.byte_seconds),
        }
    }
}

/// What moves between a GPU's memory and the host's, in each direction.
pub fn bus_bytes_per_second(card: Card) -> f64 {
    5e10 * 2f64.powi(card.datasheet().pcie - 5)
}
