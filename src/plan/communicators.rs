//! The groups of stages that NCCL joins.

use std::collections::BTreeSet;

use super::devices::{DeviceMap, Layout};
use super::link::Link;
use crate::device::cuda::{Card, Peers};
use crate::graph::MeshAxis;

/// What NCCL allocates on a GPU for each channel of each rank that sends to it: a buffer for each of its
/// three protocols.
const CHANNEL_BYTES: usize = 10 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct NcclGroup {
    /// By rank.
    pub stages: Vec<usize>,
    /// The axis of its collectives. `None` for two stages whose links it carries.
    pub axis: Option<MeshAxis>,
}

impl NcclGroup {
    /// All the groups, in the order in which they are joined. `has_collectives` tells whether NCCL
    /// performs any along an axis, for a stage of the first pipeline.
    pub(super) fn all(
        layout: Layout,
        links: &[Link],
        has_collectives: impl Fn(usize, MeshAxis) -> bool,
    ) -> Vec<Self> {
        let mut groups = Vec::new();
        for (axis, ranks) in
            [(MeshAxis::Tensor, layout.tensor), (MeshAxis::Replicas, layout.replicas)]
        {
            for stage in (0..layout.stages).filter(|&x| ranks > 1 && has_collectives(x, axis)) {
                let all = (stage..layout.count()).step_by(layout.stages);
                groups.extend(all.filter(|&index| layout.previous(index, axis) > index).map(
                    |first| {
                        let ring =
                            std::iter::successors(Some(first), |&x| Some(layout.next(x, axis)));
                        Self { stages: ring.take(ranks).collect(), axis: Some(axis) }
                    },
                ));
            }
        }
        // Joining blocks all ranks. In this order neighbours lie far apart, so a long pipeline takes few
        // rounds.
        let ends = links.iter().filter(|link| link.is_by_nccl).map(|link| link.stages);
        let pairs = BTreeSet::from_iter(ends.map(|[a, b]| (a.min(b).reverse_bits(), a.max(b))));
        let pair = |(low, high): (usize, usize)| Self {
            stages: vec![low.reverse_bits(), high],
            axis: None,
        };
        groups.into_iter().chain(pairs.into_iter().map(pair)).collect()
    }

    /// That for all of a stage's groups, if it has links only to its neighbours.
    pub(super) fn estimated_bytes(device_map: &DeviceMap, index: usize) -> usize {
        let (Layout { stages, replicas, tensor, .. }, on) =
            (device_map.layout, device_map.processor(index));
        let axes =
            [tensor, replicas].into_iter().filter(|&ranks| ranks > 1 && on.has_nccl_collectives);
        let neighbours =
            [index.wrapping_sub(1), index + 1].into_iter().filter(|x| x / stages == index / stages);
        let pairs = neighbours.filter(|&other| device_map.sends_by_nccl([index, other]));
        axes.count() * Self::bytes(true, on.card) + pairs.count() * Self::bytes(false, on.card)
    }

    /// An allowance for NCCL's own memory on each of the group's GPUs. It takes up to 32 channels over
    /// NVLink and a few otherwise, and connects a tree beside the ring of a group with collectives.
    pub(super) fn bytes(has_collectives: bool, card: Card) -> usize {
        let channels = if let Peers::NvLink(_) = card.datasheet().peers { 32 } else { 4 };
        (1 + usize::from(has_collectives)) * channels * CHANNEL_BYTES
    }
}
