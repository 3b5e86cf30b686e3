//! Joins a process's stages to the plan's NCCL groups, proves those, and watches them for errors.

use std::collections::BTreeMap;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Receiver, bounded, never};

use super::connect::WAIT_FOR_CAUSE;
use super::local::{LinkEnd, NcclEnd};
use super::trial::{PATIENCE, Trial, side_by_side};
use crate::cluster::Cluster;
use crate::device::cuda::NcclId;
use crate::device::{self, Communicator, DeviceError, Operation, Route, TransferBuffer};
use crate::graph::MeshAxis;
use crate::observe::{LinkMetrics, Metrics};
use crate::plan::{NcclGroup, Plan};
use crate::runtime::error::TrainError;

/// How often NCCL is asked whether it has met an error.
const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

const PROOF_BYTES: usize = 1 << 18;

/// The communicators of a process's stages.
pub struct Communicators<'a> {
    plan: &'a Plan,
    /// By stage and the number of the group.
    joined: BTreeMap<(usize, usize), Arc<Communicator>>,
}

/// A stage's place in a group that has collectives.
pub struct Membership {
    pub axis: MeshAxis,
    pub communicator: Arc<Communicator>,
    /// Those of its way to the next rank.
    pub metrics: LinkMetrics,
}

/// NCCL's ids, each after the number of its group.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct GroupIds(Vec<(usize, [u8; 128])>);

/// What one stage needs to join and to prove one group.
#[derive(Clone)]
struct Joining {
    group: usize,
    id: NcclId,
    rank: usize,
    ranks: usize,
    trials: Vec<Operation>,
    name: String,
}

impl<'a> Communicators<'a> {
    /// Returns once each group has passed known numbers between its ranks.
    pub fn join(plan: &'a Plan, cluster: Option<&Cluster>) -> Result<Self, TrainError> {
        let ids = share_ids(plan, cluster)?;
        let mut joinings = BTreeMap::<usize, Vec<Joining>>::new();
        for (group, own @ NcclGroup { stages, axis }) in plan.nccl_groups.iter().enumerate() {
            let is_here =
                |x: &(_, &usize)| plan.stages[*x.1].rank == cluster.map_or(0, Cluster::rank);
            for (rank, &stage) in stages.iter().enumerate().filter(is_here) {
                let trials = match (axis, rank) {
                    (Some(_), _) => vec![Operation::AllReduce, Operation::AllGather],
                    (None, 0) => vec![Operation::Send, Operation::Receive],
                    (None, _) => vec![Operation::Receive, Operation::Send],
                };
                let (id, name) = (NcclId(ids[&group]), name_of(plan, own, stage));
                let joining = Joining { group, id, rank, ranks: stages.len(), trials, name };
                joinings.entry(stage).or_default().push(joining);
            }
        }
        let gpu = |stage: usize| plan.stages[stage].processor.device.gpu().expect("it is a GPU");
        let stages =
            Vec::from_iter(joinings.into_iter().map(|(stage, own)| (stage, gpu(stage), own)));

        // A GPU may be unable to allocate or free while NCCL waits on another of its process.
        let barrier = Arc::new(Barrier::new(stages.len()));
        let join = move |(stage, gpu, joinings): (usize, usize, Vec<Joining>)| {
            let mut trial = Trial::on(gpu, PROOF_BYTES)?;
            let join = |x: &Joining| x.named(Communicator::join(gpu, x.id, x.rank, x.ranks));
            let joined = joinings.iter().map(join).collect::<device::Result<Vec<_>>>()?;
            barrier.wait();
            for (joining, communicator) in joinings.iter().zip(&joined) {
                for &operation in &joining.trials {
                    joining.named(trial.run(communicator, operation, PROOF_BYTES, || ()))?;
                }
            }
            barrier.wait();
            Ok(Vec::from_iter(
                joinings.iter().map(|x| (stage, x.group)).zip(joined.into_iter().map(Arc::new)),
            ))
        };
        let (no_end, patience) = (never(), cluster.map_or(PATIENCE, Cluster::start_up));
        let joined = side_by_side(stages, patience, cluster.map_or(&no_end, Cluster::ended), join);
        let joined =
            joined.inspect_err(|_| _ = cluster.map(|x| x.ending_within(WAIT_FOR_CAUSE)))?;
        Ok(Self { plan, joined: joined.into_iter().flatten().collect() })
    }

    /// This process's ends of the links that NCCL carries.
    pub fn link_ends(&self, metrics: &Metrics) -> device::Result<Vec<LinkEnd>> {
        let mut ends = Vec::new();
        for (stage, group, communicator) in self.all().filter(|(_, group, _)| group.axis.is_none())
        {
            let own = self.plan.stages[stage].processor.device;
            let links = self.plan.links.iter().filter(|link| link.is_by_nccl);
            for link in links.filter(|x| x.stages.iter().all(|end| group.stages.contains(end))) {
                let sends = link.stages[0] == stage;
                let ((give, empty), (post, posted)) =
                    (bounded(link.capacity), bounded(link.capacity));
                for _ in 0..link.capacity {
                    let transfer_buffer = TransferBuffer::new(Route::Peer, own, own, link.bytes())?;
                    give.try_send(transfer_buffer.into()).expect("the channel has room");
                }
                let take = if sends { empty.clone() } else { posted };
                let give = move |message| give.try_send(message).is_ok();
                ends.push(LinkEnd {
                    nccl: Some(NcclEnd { communicator: communicator.clone(), empty, post }),
                    ..LinkEnd::new((self.plan, link), sends, take, give, metrics)
                });
            }
        }
        Ok(ends)
    }

    pub fn memberships(&self, stage: usize, metrics: &Metrics) -> Vec<Membership> {
        let membership = |(_, group, communicator): (_, &NcclGroup, &Arc<Communicator>)| {
            let (axis, next) = (group.axis?, (communicator.rank + 1) % communicator.ranks);
            let metrics = metrics.link([stage, group.stages[next]]);
            Some(Membership { axis, communicator: communicator.clone(), metrics })
        };
        self.all().filter(|(own, ..)| *own == stage).filter_map(membership).collect()
    }

    /// Gives `report` a stage and any error of its communicators, and aborts them once `ended` closes.
    pub fn watch(
        &self,
        ended: &Receiver<()>,
        report: impl Fn(usize, DeviceError) + Clone + Send + 'static,
    ) -> device::Result<()> {
        for (stage, group, communicator) in self.all() {
            let (communicator, ended, report) =
                (communicator.clone(), ended.clone(), report.clone());
            let name = name_of(self.plan, group, stage);
            let watch = move || {
                while ended.recv_timeout(HEALTH_INTERVAL).is_err_and(|error| error.is_timeout()) {
                    if let Err(error) = communicator.check() {
                        report(
                            stage,
                            DeviceError { cause: format!("{name} broke: {error}"), ..error },
                        );
                    }
                }
                communicator.abort();
            };
            thread::Builder::new().name("nccl".into()).spawn(watch).map_err(DeviceError::new)?;
        }
        Ok(())
    }

    fn all(&self) -> impl Iterator<Item = (usize, &NcclGroup, &Arc<Communicator>)> {
        self.joined.iter().map(|(&(stage, group), x)| (stage, &self.plan.nccl_groups[group], x))
    }
}

impl Joining {
    fn named<T>(&self, outcome: device::Result<T>) -> device::Result<T> {
        let name = &self.name;
        outcome.map_err(|x| DeviceError { cause: format!("{name} does not work: {x}"), ..x })
    }
}

/// The id of every group, each from the process of its first rank.
fn share_ids(
    plan: &Plan,
    cluster: Option<&Cluster>,
) -> Result<BTreeMap<usize, [u8; 128]>, TrainError> {
    let (rank, mut ids) = (cluster.map_or(0, Cluster::rank), GroupIds(Vec::new()));
    for (number, group) in plan.nccl_groups.iter().enumerate() {
        if plan.stages[group.stages[0]].rank == rank {
            ids.0.push((number, NcclId::fresh()?.0));
        }
    }
    if let Some(cluster) = cluster.filter(|_| !plan.nccl_groups.is_empty()) {
        if rank == 0 {
            ids.0.extend(cluster.gather::<GroupIds>()?.into_iter().flat_map(|theirs| theirs.0));
        }
        cluster.send(&ids);
        if rank > 0 {
            (_, ids) = cluster.receive()?;
        }
    }
    Ok(ids.0.into_iter().collect())
}

fn name_of(plan: &Plan, group: &NcclGroup, stage: usize) -> String {
    let name = |stage: usize| plan.stages[stage].name;
    match group.axis {
        Some(MeshAxis::Tensor) => format!("the tensor group of {}", name(stage)),
        Some(MeshAxis::Replicas) => format!("the exchange of {} with its replicas", name(stage)),
        None => format!("the link between {} and {}", name(group.stages[0]), name(group.stages[1])),
    }
}
