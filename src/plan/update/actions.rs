//! The end of a step as lists of actions, just as its passes are a schedule.

use super::routines::{Routine, Routines};
use crate::compile::Place;
use crate::plan::link::{Link, Payload};
use crate::tensor::DType;

/// What one stage does after a step's last pass.
#[derive(Clone, Debug, Default)]
pub struct StepEnd {
    /// Sends the gradients of the weights that it borrows.
    pub borrowed: Vec<UpdateAction>,
    /// Before the coordinator decides: ends with the whole batch's gradients for the stage's shard,
    /// and their squares.
    pub reduce: Vec<UpdateAction>,
    /// If it decides to update: ends with all the stage's new weights here, or on their way.
    pub apply: Vec<UpdateAction>,
    /// If it decides to skip the update.
    pub skip: Vec<UpdateAction>,
}

#[derive(Clone, Debug)]
pub enum UpdateAction {
    Run(Routine),
    Send {
        payload: Payload,
        to: usize,
        places: Vec<Place>,
    },
    Receive {
        payload: Payload,
        from: usize,
        places: Vec<Place>,
    },
    /// NCCL sums each part over the replicas, into that of its own replica.
    Reduce(Vec<ShardPart>, DType),
    /// NCCL copies each part from its own replica to the others.
    Broadcast(Vec<ShardPart>),
    /// Starts that for the weights of each of the stage's buckets.
    GatherBuckets,
}

/// What lies in one replica's shard, of a stage's gradients or weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShardPart {
    pub replica: usize,
    pub place: Place,
}

/// What a stage does with its other replicas between steps.
#[derive(Clone, Debug, Default)]
pub struct Exchange {
    /// Before the update.
    pub reduce_scatter: Vec<UpdateAction>,
    /// After it.
    pub all_gather: Vec<UpdateAction>,
}

impl StepEnd {
    /// For the stage with this `index`, in pipelines of `pipeline_length` stages.
    pub fn new(
        index: usize,
        pipeline_length: usize,
        links: &[Link],
        routines: &Routines,
        exchange: &Exchange,
    ) -> Self {
        use UpdateAction::{GatherBuckets, Receive, Run, Send};
        // Links are taken in the order of their stages. So gradients are added in a fixed order, and all
        // stages have their messages in one order, as NCCL needs.
        let own_links = |payload| {
            let is_own = |link: &&Link| link.payload == payload && link.stages.contains(&index);
            let mut found = Vec::from_iter(links.iter().filter(is_own));
            found.sort_by_key(|link| link.stages);
            found
        };
        let transfer =
            |&Link { stages: [from, to], payload, ref sources, ref targets, .. }: &Link| match from
                == index
            {
                true => Send { payload, to, places: sources.clone() },
                false => Receive { payload, from, places: targets.clone() },
            };

        let (mut borrowed, mut reduce) = (Vec::new(), Vec::new());
        for link in own_links(Payload::WeightGradients) {
            match link.stages[0] {
                from if from == index => borrowed.push(transfer(link)),
                from => {
                    reduce.extend([transfer(link), Run(Routine::Merge(from % pipeline_length))])
                }
            }
        }
        reduce.extend(exchange.reduce_scatter.iter().cloned());
        reduce.extend([Run(Routine::Agree), Run(Routine::Measure)]);

        let is_update = |x: &Routine| matches!(x, Routine::Apply(_) | Routine::Finish(_));
        let mut apply = Vec::from_iter(routines.keys().copied().filter(is_update).map(Run));
        apply.extend(exchange.all_gather.iter().cloned());
        apply.extend(own_links(Payload::Weights).into_iter().map(transfer));
        apply.extend([GatherBuckets, Run(Routine::RoundReceived), Run(Routine::Clear)]);

        let skip = vec![Run(Routine::Carry), Run(Routine::Clear), Run(Routine::ClearUpdated)];
        let mut end = Self { borrowed, reduce, apply, skip };
        for actions in [&mut end.reduce, &mut end.apply, &mut end.skip] {
            actions.retain(|action| !matches!(action, Run(x) if !routines.contains_key(x)));
        }
        end
    }
}
