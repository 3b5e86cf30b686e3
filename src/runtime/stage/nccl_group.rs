//! A stage's collectives as NCCL performs them, beside its passes.

use super::executor::{BoundCollective, During, Executor, Group};
use super::groups::Alone;
use super::io::Result;
use crate::compile::Place;
use crate::device::{Call, Operation, Ticket};
use crate::graph::{CollectiveKind, MeshAxis, Reduction};
use crate::plan::{Action, BucketUse, Routine, Schedule, ShardPart};
use crate::runtime::link::Membership;
use crate::runtime::protocol::PassId;
use crate::tensor::DType;

pub struct NcclCollectives {
    memberships: Vec<Membership>,
    /// The last pass of each chunk in a step, but for its chunk.
    last: Action,
    /// By bucket: new weights that no pass has waited for yet, and the step that made them.
    gathers: Vec<Option<(Ticket, u64)>>,
    latest_reduction: Option<Ticket>,
}

impl NcclCollectives {
    pub fn new(memberships: Vec<Membership>, schedule: &Schedule) -> Self {
        let (pass, micro_batch) = (schedule.kind.last_pass(), schedule.micro_batches - 1);
        let last = Action { pass, chunk: 0, micro_batch };
        Self { memberships, last, gathers: Vec::new(), latest_reduction: None }
    }

    /// In place of a pass for which this replica has no micro-batch: the others need its gradients.
    pub fn leave_out(&mut self, executor: &mut Executor, step: u64, action: Action) -> Result {
        let buckets = executor.plan.buckets.clone();
        let mut own = (0..buckets.len()).rev().filter(|&x| buckets[x].chunk == action.chunk);
        own.try_for_each(|bucket| self.reduce_bucket(executor, bucket, step, action))
    }

    /// Starts to reduce or to broadcast the `parts` of the replicas' shards, as one group.
    pub fn start_parts(
        &self,
        executor: &mut Executor,
        operation: Operation,
        (parts, dtype): (&[ShardPart], DType),
        step: u64,
    ) -> Result<Ticket> {
        let call = |part: &ShardPart| Call::in_place(operation, part.replica, dtype, part.place);
        let calls = Vec::from_iter(parts.iter().map(call));
        let membership = self.along(MeshAxis::Replicas);
        // Round a ring, each part leaves every rank but one.
        let bytes: usize = parts.iter().map(|part| part.place.bytes).sum();
        membership.metrics.sent(bytes - bytes / membership.communicator.ranks);
        Ok(executor.start_nccl(&membership.communicator, &calls, During::StepEnd(step))?)
    }

    pub fn gather_buckets(&mut self, executor: &mut Executor, step: u64) -> Result {
        let buckets = executor.plan.buckets.clone();
        let mut start =
            |parts| self.start_parts(executor, Operation::Broadcast, (parts, DType::I8), step);
        let gathers = buckets.iter().map(|bucket| Ok(Some((start(&bucket.weights)?, step))));
        self.gathers = gathers.collect::<Result<_>>()?;
        Ok(())
    }

    /// Puts later work behind all the buckets that are under way, of weights or of gradients.
    pub fn finish_buckets(&mut self, executor: &mut Executor) -> Result {
        (0..self.gathers.len()).try_for_each(|bucket| self.await_bucket(executor, bucket))?;
        Ok(self.latest_reduction.take().map_or(Ok(()), |ticket| executor.finish_nccl(ticket))?)
    }

    fn await_bucket(&mut self, executor: &mut Executor, bucket: usize) -> Result {
        let Some((ticket, step)) = self.gathers.get_mut(bucket).and_then(Option::take) else {
            return Ok(());
        };
        executor.finish_nccl(ticket)?;
        if executor.plan.routines.contains_key(&Routine::RoundBucket(bucket)) {
            executor.routine(Routine::RoundBucket(bucket), step, &mut Alone)?;
        }
        Ok(())
    }

    /// Does nothing unless `action` is its chunk's last of the step.
    fn reduce_bucket(
        &mut self,
        executor: &mut Executor,
        bucket: usize,
        step: u64,
        action: Action,
    ) -> Result {
        let buckets = executor.plan.buckets.clone();
        let parts = &buckets[bucket].gradients[..];
        if action == (Action { chunk: action.chunk, ..self.last }) && !parts.is_empty() {
            let ticket =
                self.start_parts(executor, Operation::Reduce, (parts, DType::F32), step)?;
            self.latest_reduction = Some(ticket);
        }
        Ok(())
    }

    fn along(&self, axis: MeshAxis) -> &Membership {
        let found = self.memberships.iter().find(|membership| membership.axis == axis);
        found.expect("the plan has a group for each of its collectives")
    }
}

impl Group for NcclCollectives {
    fn start(
        &mut self,
        executor: &mut Executor,
        collectives: &[BoundCollective],
        during: During,
    ) -> Result<Option<Ticket>> {
        let membership = self.along(collectives[0].work.settings.axis);
        membership.metrics.sent(collectives.iter().map(|x| x.work.sent_bytes()).sum());
        let calls = Vec::from_iter(collectives.iter().map(call));
        Ok(Some(executor.start_nccl(&membership.communicator, &calls, during)?))
    }

    fn use_bucket(&mut self, executor: &mut Executor, usage: BucketUse, id: PassId) -> Result {
        match usage {
            BucketUse::Await(bucket) => self.await_bucket(executor, bucket),
            BucketUse::Reduce(bucket) => self.reduce_bucket(executor, bucket, id.step, id.action),
        }
    }
}

fn call(&BoundCollective { work, input, result, .. }: &BoundCollective) -> Call<Place> {
    let (bytes, ranks) = (work.elements * work.dtype.bytes(), work.settings.ranks);
    let (operation, reduction, result_bytes) = match work.settings.kind {
        CollectiveKind::AllReduce(reduction) => (Operation::AllReduce, reduction, bytes),
        CollectiveKind::ReduceScatter => (Operation::ReduceScatter, Reduction::Sum, bytes / ranks),
        CollectiveKind::AllGather => (Operation::AllGather, Reduction::Sum, bytes * ranks),
    };
    let (input, result) = (input.part(0, bytes), result.part(0, result_bytes));
    Call { operation, peer: 0, reduction, dtype: work.dtype, input, result }
}
