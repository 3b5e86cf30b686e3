//! The copies that a stage holds of its weights and gradients. Only `async` needs more than one.

use crate::compile::{Arena, Residence};
use crate::device::{Arenas, Buffer, Device, Result};
use crate::plan::StagePlan;

/// Step `n` runs on version `n % count`, and its update overwrites that version from the latest.
pub struct WeightVersions(Vec<Version>);

#[derive(Clone, Copy)]
pub struct Version {
    /// The arenas that every program shares, as the steps on this version see them.
    pub arenas: Arenas,
    /// Only a graph in f16 reads it.
    pub loss_scale: i64,
}

impl WeightVersions {
    pub fn allocate(device: &mut dyn Device, plan: &StagePlan) -> Result<Self> {
        let mut versions =
            vec![Version { arenas: Arenas::default(), loss_scale: 1 }; plan.versions];
        for residence in Residence::ALL {
            let mut buffer =
                |arena| allocate(device, plan.arena_bytes(arena, residence), residence);
            for arena in [Arena::State, Arena::Scratch, Arena::FrozenWeights] {
                let common = buffer(arena)?;
                versions.iter_mut().for_each(|x| x.arenas[(arena, residence)] = common);
            }
            for index in 0..plan.versions {
                for arena in [Arena::Weights, Arena::NarrowWeights, Arena::Gradients] {
                    versions[index].arenas[(arena, residence)] = buffer(arena)?;
                }
                let weights = versions[index].arenas[(Arena::Weights, residence)];
                versions[(index + 1) % plan.versions].arenas[(Arena::LatestWeights, residence)] =
                    weights;
            }
        }
        Ok(Self(versions))
    }

    pub fn all(&self) -> &[Version] {
        &self.0
    }

    pub fn index_of(&self, step: u64) -> usize {
        step as usize % self.0.len()
    }

    pub fn of(&self, step: u64) -> &Version {
        &self.0[self.index_of(step)]
    }

    /// For the steps to come that use the version of `step`.
    pub fn set_loss_scale(&mut self, scale: u32, step: u64) {
        let index = self.index_of(step);
        self.0[index].loss_scale = scale.into();
    }
}

/// A buffer for one part of an arena. Most plans have nothing on the host, and get none there.
pub fn allocate(
    device: &mut dyn Device,
    bytes: usize,
    residence: Residence,
) -> Result<Option<Buffer>> {
    match residence {
        Residence::Device => device.allocate(bytes).map(Some),
        Residence::Host => (bytes > 0).then(|| device.allocate_on_host(bytes)).transpose(),
    }
}
