//! The copies that a stage holds of its weights and gradients. Only `async` needs more than one.

use crate::compile::{Arena, Place};
use crate::device::{Arenas, Device, Region, Result};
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
        let mut allocate = |arena| device.allocate(plan.arena_bytes(arena)).map(Some);
        let mut common = Arenas::default();
        for arena in [Arena::State, Arena::Scratch, Arena::FrozenWeights] {
            common[arena as usize] = allocate(arena)?;
        }
        let mut versions = vec![Version { arenas: common, loss_scale: 1 }; plan.versions];
        for index in 0..plan.versions {
            for arena in [Arena::Weights, Arena::NarrowWeights, Arena::Gradients] {
                versions[index].arenas[arena as usize] = allocate(arena)?;
            }
            let weights = versions[index].arenas[Arena::Weights as usize];
            versions[(index + 1) % plan.versions].arenas[Arena::LatestWeights as usize] = weights;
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

    /// Where `place` lies in `step`. `None` if it is in a micro-batch's slot, which no version has.
    pub fn region(&self, Place { arena, offset_bytes, bytes }: Place, step: u64) -> Option<Region> {
        Some(Region { buffer: self.of(step).arenas[arena as usize]?, offset_bytes, bytes })
    }
}
