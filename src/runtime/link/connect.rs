//! Sets up the links between processes: a data connection for each pair of stages, with NCCL if both
//! are on GPUs, and a [`RemoteLink`] at each end.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Sender, select_biased, unbounded};
use xxhash_rust::xxh3::xxh3_64;

use super::local::{LinkEnd, LinkMessage};
use super::proof::{Pattern, Prover};
use super::remote::RemoteLink;
use crate::cluster::{Cluster, ClusterError, DataConnection};
use crate::device::cuda::{NcclChannel, NcclId};
use crate::device::{self, DeviceError, DeviceId, Route, TransferBuffer};
use crate::observe::Metrics;
use crate::plan::{Link, Plan};
use crate::runtime::error::TrainError;

/// A process that dies breaks its connections too. Its death is the better error to report, so a broken
/// connection waits this long for word of it.
const WAIT_FOR_CAUSE: Duration = Duration::from_millis(500);

/// How often NCCL is asked whether it has met an error.
const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

struct Builder<'a> {
    plan: &'a Plan,
    cluster: &'a Cluster,
    /// Takes the name of the link that is being worked on, or `None` between two.
    watchdog: Sender<Option<String>>,
}

/// The ends that this process's stages have of links to other processes, each tried with a known
/// pattern. It returns once every process has come so far.
pub fn connect_remote(
    plan: &Plan,
    cluster: &Cluster,
    may_use_nccl: bool,
    metrics: &Metrics,
) -> Result<Vec<LinkEnd>, TrainError> {
    let mut links = BTreeMap::<_, Vec<_>>::new();
    for link @ &Link { stages, .. } in &plan.links {
        let ranks = stages.map(|stage| plan.stages[stage].rank);
        if ranks[0] != ranks[1] && ranks.contains(&cluster.rank()) {
            links.entry(DataConnection { stages, ranks }).or_default().push(link);
        }
    }
    // Setting NCCL up blocks both ends, so all take their connections in one order. In this one
    // neighbours lie far apart, and a long pipeline or ring takes few rounds.
    let mut connections = Vec::from_iter(links.keys().copied());
    connections
        .sort_by_key(|connection| (connection.stages[0].reverse_bits(), connection.stages[1]));
    let streams = cluster.open_data_connections(&connections)?;

    let builder = Builder { plan, cluster, watchdog: start_watchdog(cluster)? };
    let nccl = |(&connection, stream): (&DataConnection, _)| match may_use_nccl {
        true => builder.on(connection.stages, || builder.join_nccl(connection, stream)),
        false => Ok(None),
    };
    let channels =
        connections.iter().zip(&streams).map(nccl).collect::<device::Result<Vec<_>>>()?;
    let mut ends = Vec::new();
    for ((&connection, stream), nccl) in connections.iter().zip(streams).zip(channels) {
        let open = || builder.open(connection, &links[&connection], stream, nccl, metrics);
        ends.extend(builder.on(connection.stages, open)?);
    }
    builder.prove(&ends)?;
    Ok(ends)
}

impl Builder<'_> {
    /// `None` unless the connection joins two GPUs. The sender chooses the channel's id.
    fn join_nccl(
        &self,
        connection: DataConnection,
        mut stream: &TcpStream,
    ) -> device::Result<Option<NcclChannel>> {
        let sends = connection.ranks[0] == self.cluster.rank();
        let [Some(from), Some(to)] = connection.stages.map(|stage| self.device(stage).gpu()) else {
            return Ok(None);
        };
        let mut id = if sends { NcclId::fresh()? } else { NcclId::default() };
        let mut share = || {
            stream.set_nonblocking(false)?;
            if sends { stream.write_all(&id.0) } else { stream.read_exact(&mut id.0) }?;
            stream.set_nonblocking(true)
        };
        share().map_err(DeviceError::new)?;
        NcclChannel::join(if sends { from } else { to }, id, sends).map(Some)
    }

    /// Starts a connection's remote link.
    fn open(
        &self,
        connection: DataConnection,
        links: &[&Link],
        stream: TcpStream,
        nccl: Option<NcclChannel>,
        metrics: &Metrics,
    ) -> device::Result<Vec<LinkEnd>> {
        let (sends, nccl) = (connection.ranks[0] == self.cluster.rank(), nccl.map(Arc::new));
        let own = self.device(connection.stages[usize::from(!sends)]);
        // The remote link stands in for the far stage: as the same GPU with NCCL, and else as a CPU.
        let stand_in = if nccl.is_some() { own } else { DeviceId::Cpu };
        let (from, to) = if sends { (own, stand_in) } else { (stand_in, own) };
        let (mut remote_link, mut ends) = (RemoteLink::new(sends, nccl.clone()), Vec::new());
        for &link in links {
            let transfer_buffer =
                |_| TransferBuffer::new(Route::between(from, to)[0], from, to, link.bytes());
            let transfer_buffers =
                (0..link.capacity).map(transfer_buffer).collect::<device::Result<_>>()?;
            let (take, give) = remote_link.add_link(transfer_buffers, link.bytes());
            ends.push(LinkEnd::new((self.plan, link), sends, take, give, metrics));
        }

        let (cluster, name) = (self.cluster.clone(), self.name(connection.stages));
        let report = move |error: &dyn std::error::Error| {
            if cluster.ending_within(WAIT_FOR_CAUSE).is_none() {
                cluster.fail(&format!("{name} broke: {error}"));
            }
        };
        if let Some(nccl) = nccl {
            let (cluster, report) = (self.cluster.clone(), report.clone());
            spawn(move || {
                while cluster.ending_within(HEALTH_INTERVAL).is_none() {
                    _ = nccl.check().inspect_err(|error| report(error));
                }
                nccl.abort();
            })?;
        }
        spawn(move || report(&remote_link.serve(stream)))?;
        Ok(ends)
    }

    /// Sends a known pattern down every link, as its stages will send their tensors.
    fn prove(&self, ends: &[LinkEnd]) -> Result<(), TrainError> {
        // A GPU cannot load or free anything while NCCL waits on it, so these come first and go last.
        let devices = BTreeSet::from_iter(ends.iter().map(|end| self.device(end.stage())));
        let provers = devices.into_iter().map(|device| Ok((device, Prover::on(device)?)));
        let mut provers = provers.collect::<device::Result<BTreeMap<_, _>>>()?;
        self.cluster.barrier()?;
        let (sending, receiving): (Vec<_>, Vec<_>) = ends.iter().partition(|end| end.sends);
        for end in sending.into_iter().chain(receiving) {
            let prover = provers.get_mut(&self.device(end.stage())).expect("it was opened");
            self.on(end.link.stages, || {
                let message = select_biased! {
                    recv(end.take) -> message => message.ok(),
                    recv(self.cluster.ended()) -> _ => None,
                };
                let mut message = message.ok_or_else(|| DeviceError::new(ClusterError::Ended))?;
                let Link { stages, payload, .. } = end.link;
                let salt = xxh3_64(format!("{stages:?} {payload:?}").as_bytes());
                let bytes = end.link.bytes().min(Prover::BYTES);
                let step = if end.sends { Prover::pack } else { Prover::check };
                step(prover, &mut message.transfer_buffer, Pattern { salt, bytes })?;
                Ok((end.give)(LinkMessage { bytes, ..message }))
            })?;
        }
        Ok(self.cluster.barrier()?)
    }

    /// Does `work` for the link between these stages, which an error or a hang then names.
    fn on<T>(
        &self,
        stages: [usize; 2],
        work: impl FnOnce() -> device::Result<T>,
    ) -> device::Result<T> {
        _ = self.watchdog.send(Some(self.name(stages)));
        let outcome = work();
        _ = self.watchdog.send(None);
        outcome.map_err(|error| {
            self.cluster.ending_within(WAIT_FOR_CAUSE);
            DeviceError { cause: format!("{} does not work: {error}", self.name(stages)), ..error }
        })
    }

    fn device(&self, stage: usize) -> DeviceId {
        self.plan.stages[stage].processor.device
    }

    fn name(&self, stages: [usize; 2]) -> String {
        let [from, to] = stages.map(|stage| &self.plan.stages[stage]);
        let [sender, receiver] = [from, to].map(|stage| &self.cluster.members()[stage.rank]);
        format!("the link from {} ({sender}) to {} ({receiver})", from.name, to.name)
    }
}

/// NCCL waits for ever on a network that drops its packets, and the heartbeats go on meanwhile.
fn start_watchdog(cluster: &Cluster) -> device::Result<Sender<Option<String>>> {
    let ((tell, news), cluster) = (unbounded(), cluster.clone());
    let watch = move || {
        while let Ok(Some(name)) = news.recv() {
            if news.recv_timeout(cluster.start_up()).is_err_and(|error| error.is_timeout()) {
                let waited = humantime::format_duration(cluster.start_up());
                let help = "if it joins GPUs, NCCL_SOCKET_IFNAME chooses the network, and \
                            NCCL_DEBUG=INFO says more";
                cluster.fail(&format!("{name} did not come up within {waited}\n  help: {help}"));
            }
        }
    };
    spawn(watch).map(|()| tell)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> device::Result<()> {
    thread::Builder::new().name("link".into()).spawn(work).map(drop).map_err(DeviceError::new)
}
