//! The processes of a job that a launcher has started: how they find each other, talk, and end
//! together. `docs/reference/clusters.md` describes it for users.
//!
//! Rank 0 has a *line* to each other process, for messages. Two stages in different processes have
//! a *lane* for their transfer buffers. Nothing here knows what either carries.

mod control_plane;
mod error;
pub mod frame;
mod joining;
mod launch;
mod listener;
mod member;
mod rendezvous;
mod secret;

use std::any::type_name;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{net, thread};

pub use control_plane::Ending;
use control_plane::{ControlPlane, Letter};
use crossbeam::channel::{Receiver, RecvError, after, select_biased};
pub use error::{ClusterError, Result};
pub use launch::Launch;
use listener::{Greeting, Listener};
pub use member::{Member, host_name};
use secret::Secret;
use tokio::runtime::{self, Handle};

use crate::archive::Archivable;

/// Machines do not start at once, and taking a run over from a dead one takes 20 seconds.
const LEAST_START_UP: Duration = Duration::from_secs(30);

/// The share of the job's timeout for which a process may be silent. So it is named, and gone,
/// before the stages that wait for it count as stuck.
const SILENT_SHARE: f64 = 0.75;
const LEAST_SILENCE: Duration = Duration::from_secs(1);

/// How long a process that is leaving waits for the others to hear of it.
const FAREWELL: Duration = Duration::from_secs(2);

/// One process's contact with the others. Clones share it.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    launch: Launch,
    me: Member,
    start_up: Duration,
    runtime: Handle,
    control_plane: Arc<ControlPlane>,
    company: OnceLock<Company>,
}

/// What is known once all have joined.
struct Company {
    members: Vec<Member>,
    first_host: String,
    secret: Secret,
    /// When they had, which is nearly one moment for all.
    epoch: Instant,
    /// `None` once the lanes are up.
    door: Mutex<Option<Listener>>,
}

/// The transfer buffers from one stage to another, of which one is in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DataConnection {
    pub stages: [usize; 2],
    pub ranks: [usize; 2],
}

impl Cluster {
    /// It is alone until it has convened the others or joined them. A signal that lands in any
    /// process's `signal` reaches all the others'.
    pub fn new(launch: Launch, timeout: Duration, signal: Arc<AtomicUsize>) -> Result<Self> {
        let control_plane = Arc::new(ControlPlane::new(launch.rank == 0, signal));
        let start = || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let beat = control_plane.clone().beat(timeout.mul_f64(SILENT_SHARE).max(LEAST_SILENCE));
            let handle = runtime.handle().clone();
            thread::Builder::new().name("cluster".into()).spawn(move || runtime.block_on(beat))?;
            Ok(handle)
        };
        Ok(Self(Arc::new(Shared {
            runtime: start().map_err(ClusterError::Start)?,
            me: Member::this_process(launch.rank),
            start_up: timeout.max(LEAST_START_UP),
            launch,
            control_plane,
            company: OnceLock::new(),
        })))
    }

    pub fn rank(&self) -> usize {
        self.0.launch.rank
    }

    pub fn local_rank(&self) -> usize {
        self.0.launch.local_rank
    }

    pub fn processes(&self) -> usize {
        self.0.launch.processes
    }

    /// How long to wait for another process to turn up.
    pub fn start_up(&self) -> Duration {
        self.0.start_up
    }

    pub fn me(&self) -> &Member {
        &self.0.me
    }

    pub fn have_all_joined(&self) -> bool {
        self.0.company.get().is_some()
    }

    /// Whether it is for this process to say how the job ends: it is rank 0, or has no line to that.
    pub fn decides(&self) -> bool {
        self.rank() == 0 || self.0.control_plane.is_quiet()
    }

    /// By rank. All must have joined.
    pub fn members(&self) -> &[Member] {
        &self.company().members
    }

    /// A moment from which all the processes can count time.
    pub fn epoch(&self) -> Instant {
        self.company().epoch
    }

    /// The name or address by which another machine reaches that of `rank`.
    fn address_of(&self, rank: usize) -> &str {
        self.members()[rank].address.as_ref().unwrap_or(&self.company().first_host)
    }

    /// To all the others from rank 0, and to rank 0 from any other. It never waits.
    pub fn send<M: Archivable>(&self, message: &M) {
        self.0.control_plane.send(type_name::<M>(), message);
    }

    /// The next message of this type, after its sender's rank. Each type has a queue of its own.
    /// It waits for as long as the job goes on, which is no longer than all its processes do.
    pub fn receive<M: Archivable>(&self) -> Result<(usize, M)> {
        let inbox = self.inbox::<M>();
        select_biased! {
            recv(self.ended()) -> _ => Err(ClusterError::Ended),
            recv(inbox.messages) -> message => inbox.decode(message),
        }
    }

    /// For rank 0: a message of this type from each of the others, by rank.
    pub fn gather<M: Archivable>(&self) -> Result<Vec<M>> {
        let messages = (1..self.processes()).map(|_| self.receive());
        Ok(messages.collect::<Result<BTreeMap<_, _>>>()?.into_values().collect())
    }

    /// Waits until every process has called this.
    pub fn barrier(&self) -> Result<()> {
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        struct Here;

        if self.rank() == 0 {
            return self.gather::<Here>().map(|_| self.send(&Here));
        }
        self.send(&Here);
        self.receive::<Here>().map(drop)
    }

    /// For a thread that waits for other things too.
    pub fn inbox<M: Archivable>(&self) -> Inbox<M> {
        Inbox { messages: self.0.control_plane.inbox(type_name::<M>()), decode: M::decode }
    }

    /// A connection for each of this process's lanes. After that it accepts no other.
    pub fn open_data_connections(&self, lanes: &[DataConnection]) -> Result<Vec<net::TcpStream>> {
        let (Company { members, secret, door, .. }, waited) = (self.company(), self.0.start_up);
        let door = door.lock().expect("no holder panics").take().expect("lanes are opened once");
        let unreachable = |rank: usize, cause| ClusterError::Unreachable {
            member: members[rank].to_string(),
            address: format!("{}, port {}", self.address_of(rank), members[rank].port),
            cause,
        };
        let mut streams = BTreeMap::new();
        for &DataConnection { stages, ranks: [_, to] } in
            lanes.iter().filter(|x| x.ranks[0] == self.rank())
        {
            let (address, greeting) =
                ((self.address_of(to), members[to].port), Greeting::Lane(stages));
            let stream = self.block_on(listener::call(address, *secret, &greeting, waited));
            streams.insert(stages, stream.map_err(|cause| unreachable(to, cause))?);
        }
        let deadline = after(waited);
        let mut take = |&DataConnection { stages, ranks: [from, _] }: &DataConnection| loop {
            if let Some(stream) = streams.remove(&stages) {
                return stream.into_std().map_err(|cause| unreachable(from, cause));
            }
            select_biased! {
                recv(self.ended()) -> _ => return Err(ClusterError::Ended),
                recv(door.callers) -> caller => if let Ok((Greeting::Lane(stages), stream)) = caller {
                    streams.insert(stages, stream);
                },
                recv(deadline) -> _ => {
                    return Err(ClusterError::Unlinked { member: members[from].to_string(), waited });
                }
            }
        };
        lanes.iter().map(&mut take).collect()
    }

    /// It never carries a message, and is closed once the job has ended.
    pub fn ended(&self) -> &Receiver<()> {
        &self.0.control_plane.ended
    }

    /// Waits until the job has ended, for at most `patience`.
    pub fn ending_within(&self, patience: Duration) -> Option<&Ending> {
        _ = self.ended().recv_timeout(patience);
        self.0.control_plane.ending.get()
    }

    /// Fails once the job has ended.
    pub fn check(&self) -> Result<()> {
        self.0.control_plane.ending.get().map_or(Ok(()), |_| Err(ClusterError::Ended))
    }

    /// Ends the job for a failure of this process, unless it has ended already.
    pub fn fail(&self, failure: &str) {
        self.propose(Ending { status: 1, failure: Some(failure.into()) });
    }

    /// How the job ends, given how this process would end it. An earlier failure elsewhere is the
    /// cause of any here, so it prevails.
    pub fn leave(&self, ending: Ending) -> Ending {
        let (own, began) = (self.propose(ending), Instant::now());
        while !self.0.control_plane.is_quiet() && began.elapsed() < FAREWELL {
            thread::sleep(FAREWELL / 1000);
        }
        self.0.control_plane.ending.get().cloned().unwrap_or(own)
    }

    /// Under this process's name, and returns it so.
    fn propose(&self, Ending { status, failure }: Ending) -> Ending {
        let own = Ending { status, failure: failure.map(|what| format!("{}: {what}", self.me())) };
        self.0.control_plane.propose(own.clone());
        own
    }

    fn company(&self) -> &Company {
        self.0.company.get().expect("all have joined")
    }

    /// On a thread of its own, since the caller's may be inside an actor's runtime.
    fn block_on<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        let wait = || self.0.runtime.block_on(future);
        thread::scope(|scope| scope.spawn(wait).join()).expect("connecting does not panic")
    }
}

/// The messages of one type that have arrived.
pub struct Inbox<M> {
    pub messages: Receiver<Letter>,
    decode: fn(&[u8]) -> Option<M>,
}

impl<M> Inbox<M> {
    /// Its sender's rank, and the message.
    pub fn decode(&self, message: std::result::Result<Letter, RecvError>) -> Result<(usize, M)> {
        let (rank, bytes) = message.expect("the switchboard keeps every inbox open");
        Ok((rank, (self.decode)(&bytes).ok_or(ClusterError::Malformed(rank))?))
    }
}
