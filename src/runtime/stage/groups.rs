//! The ways in which a stage performs the collectives in its programs with its own kernels.

use super::executor::{BoundCollective, During, Executor, Group};
use super::io::{Result, StageIo};
use crate::compile::Place;
use crate::device::Ticket;
use crate::graph::{Collective, CollectiveKind, MeshAxis};
use crate::plan::{Payload, StageName};
use crate::runtime::link::LinkEnd;

/// The ranks as a ring of ordinary links, which join any two devices in any two processes.
///
/// An all-reduce is a reduce-scatter and an all-gather. Each block is summed once, in the order of the
/// ring, and then copied, so all ranks get the same bits in every run.
pub struct LinkRing<'a> {
    pub io: &'a StageIo,
    pub ends: &'a [LinkEnd],
    pub name: StageName,
}

impl Group for LinkRing<'_> {
    fn start(
        &mut self,
        executor: &mut Executor,
        collectives: &[BoundCollective],
        during: During,
    ) -> Result<Option<Ticket>> {
        collectives.iter().try_for_each(|x| self.perform(executor, x, during)).map(|()| None)
    }
}

impl LinkRing<'_> {
    fn perform(
        &self,
        executor: &mut Executor,
        collective: &BoundCollective,
        during: During,
    ) -> Result {
        let &BoundCollective { work, input, result, .. } = collective;
        let Collective { kind, axis, ranks } = work.settings;
        let before = |steps: usize| (self.rank(axis) + ranks - steps) % ranks;
        let block = |whole: Place, index| {
            let bytes = work.block_bytes(index);
            whole.part(bytes.start, bytes.len())
        };
        let in_result = |index| match kind {
            CollectiveKind::ReduceScatter => result,
            _ => block(result, index),
        };
        if kind == CollectiveKind::AllGather {
            executor.contribute(collective, before(0), during)?;
        } else {
            // Each block goes once round the ring, and ends at its own rank.
            for hop in 1..ranks {
                let sent = if hop == 1 { block(input, before(1)) } else { in_result(before(hop)) };
                self.shift(executor, axis, [sent, in_result(before(hop + 1))], during)?;
                executor.contribute(collective, before(hop + 1), during)?;
            }
        }
        for hop in (1..ranks).filter(|_| kind != CollectiveKind::ReduceScatter) {
            self.shift(executor, axis, [hop - 1, hop].map(|x| in_result(before(x))), during)?;
        }
        Ok(())
    }

    fn rank(&self, axis: MeshAxis) -> usize {
        let rank = match axis {
            MeshAxis::Tensor => self.name.tensor_rank,
            MeshAxis::Replicas => self.name.replica,
        };
        rank.expect("a group has ranks")
    }

    /// Sends one place to the next rank, and receives the other from the rank before. A link has room for
    /// a rank to send first, but NCCL's send waits for its receive, so there odd ranks receive first.
    fn shift(
        &self,
        executor: &mut Executor,
        axis: MeshAxis,
        [from, to]: [Place; 2],
        during: During,
    ) -> Result {
        let end = |sends| {
            let is_it = |x: &&LinkEnd| (x.link.payload, x.sends) == (Payload::Blocks(axis), sends);
            self.ends.iter().find(is_it).expect("a stage with collectives is in a ring")
        };
        let receives_first = end(true).nccl.is_some() && self.rank(axis) % 2 == 1;
        // A reduce-scatter receives into the place that it sends.
        let packed = (from.bytes > 0).then(|| self.io.pack(executor, end(true), &[from], during));
        let receive = |executor: &mut Executor| match to.bytes {
            0 => Ok(()),
            _ => self.io.receive(executor, end(false), &[to], during),
        };
        if receives_first {
            receive(executor)?;
        }
        if let Some(message) = packed {
            self.io.send_packed(executor, end(true), message?, during)?;
        }
        if !receives_first {
            receive(executor)?;
        }
        Ok(())
    }
}

/// For a stage that runs without the other ranks, as when its tasks are timed. Each result is made from
/// the stage's own input, so that later tasks meet numbers of the usual size.
pub struct Alone;

impl Group for Alone {
    fn start(
        &mut self,
        executor: &mut Executor,
        collectives: &[BoundCollective],
        during: During,
    ) -> Result<Option<Ticket>> {
        for collective in collectives {
            executor.zero(collective.result, during)?;
            let mut blocks = 0..collective.work.settings.ranks;
            blocks.try_for_each(|block| executor.contribute(collective, block, during))?;
        }
        Ok(None)
    }
}
