//! Sets up the links between processes that NCCL does not carry: a data connection for each pair of
//! stages, and a [`RemoteLink`] at each end.

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Sender, select_biased, unbounded};
use xxhash_rust::xxh3::xxh3_64;

use super::local::{LinkEnd, LinkMessage};
use super::proof::{Pattern, Prover};
use super::remote::RemoteLink;
use crate::cluster::{Cluster, ClusterError, DataConnection};
use crate::device::{self, DeviceError, DeviceId, Route, TransferBuffer};
use crate::observe::Metrics;
use crate::plan::{Link, Plan};
use crate::runtime::error::TrainError;

/// A process that dies breaks its connections too. Its death is the better error to report, so a broken
/// connection waits this long for word of it.
pub const WAIT_FOR_CAUSE: Duration = Duration::from_millis(500);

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
    metrics: &Metrics,
) -> Result<Vec<LinkEnd>, TrainError> {
    let mut links = BTreeMap::<_, Vec<_>>::new();
    for link @ &Link { stages, .. } in plan.links.iter().filter(|link| !link.is_by_nccl) {
        let ranks = stages.map(|stage| plan.stages[stage].rank);
        if ranks[0] != ranks[1] && ranks.contains(&cluster.rank()) {
            links.entry(DataConnection { stages, ranks }).or_default().push(link);
        }
    }
    let connections = Vec::from_iter(links.keys().copied());
    let streams = cluster.open_data_connections(&connections)?;

    let builder = Builder { plan, cluster, watchdog: start_watchdog(cluster)? };
    let mut ends = Vec::new();
    for (&connection, stream) in connections.iter().zip(streams) {
        let open = || builder.open(connection, &links[&connection], stream, metrics);
        ends.extend(builder.on(connection.stages, open)?);
    }
    builder.prove(&ends)?;
    Ok(ends)
}

/// Ends the job for a connection that has broken, unless word comes of a better cause.
pub fn report_break(cluster: &Cluster, failure: &str) {
    if cluster.ending_within(WAIT_FOR_CAUSE).is_none() {
        cluster.fail(failure);
    }
}

impl Builder<'_> {
    /// Starts a connection's remote link.
    fn open(
        &self,
        connection: DataConnection,
        links: &[&Link],
        stream: TcpStream,
        metrics: &Metrics,
    ) -> device::Result<Vec<LinkEnd>> {
        let sends = connection.ranks[0] == self.cluster.rank();
        let own = self.device(connection.stages[usize::from(!sends)]);
        // The remote link stands in for the far stage, as a CPU.
        let (from, to) = if sends { (own, DeviceId::Cpu) } else { (DeviceId::Cpu, own) };
        let (mut remote_link, mut ends) = (RemoteLink::new(sends), Vec::new());
        for &link in links {
            let transfer_buffer =
                |_| TransferBuffer::new(Route::between(from, to)[0], from, to, link.bytes());
            let transfer_buffers =
                (0..link.capacity).map(transfer_buffer).collect::<device::Result<_>>()?;
            let (take, give) = remote_link.add_link(transfer_buffers, link.bytes());
            ends.push(LinkEnd::new((self.plan, link), sends, take, give, metrics));
        }

        let (cluster, name) = (self.cluster.clone(), self.name(connection.stages));
        spawn(move || {
            report_break(&cluster, &format!("{name} broke: {}", remote_link.serve(stream)))
        })?;
        Ok(ends)
    }

    /// Sends a known pattern down every link, as its stages will send their tensors.
    fn prove(&self, ends: &[LinkEnd]) -> Result<(), TrainError> {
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

/// A network may drop a data connection's packets while the heartbeats go on.
fn start_watchdog(cluster: &Cluster) -> device::Result<Sender<Option<String>>> {
    let ((tell, news), cluster) = (unbounded(), cluster.clone());
    let watch = move || {
        while let Ok(Some(name)) = news.recv() {
            if news.recv_timeout(cluster.start_up()).is_err_and(|error| error.is_timeout()) {
                let waited = humantime::format_duration(cluster.start_up());
                cluster.fail(&format!("{name} did not come up within {waited}"));
            }
        }
    };
    spawn(watch).map(|()| tell)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> device::Result<()> {
    thread::Builder::new().name("link".into()).spawn(work).map(drop).map_err(DeviceError::new)
}
