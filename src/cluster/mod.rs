//! The processes of a job that a launcher has started: how they find each other, talk, and end
//! together. `docs/reference/clusters.md` describes it for users.
//!
//! Rank 0 has a *control connection* to each other process, for messages. Two stages in different
//! processes have a *data connection* for their transfer buffers. Nothing here knows what either
//! carries.

mod control_plane;
mod data_connection;
mod error;
pub mod frame;
mod inbox;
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
use std::thread;
use std::time::{Duration, Instant};

use control_plane::ControlPlane;
pub use control_plane::Ending;
use crossbeam::channel::{Receiver, select_biased};
pub use data_connection::DataConnection;
pub use error::{ClusterError, Result};
pub use inbox::Inbox;
pub use launch::Launch;
use listener::Listener;
pub use member::{Member, host_name};
use secret::Secret;
use tokio::runtime::{self, Handle};

use crate::archive::Archivable;

/// The least time allowed for the processes to meet. Machines do not start at once, and taking a
/// run over from a dead machine takes 20 seconds.
const LEAST_START_UP: Duration = Duration::from_secs(30);

/// The share of the job's timeout for which a process may be silent. It is below 1 so that the
/// silent process is named as the cause, before the stages that wait for it count as stuck.
const SILENCE_SHARE: f64 = 0.75;
const LEAST_SILENCE: Duration = Duration::from_secs(1);

/// How long a process that is leaving waits for the others to hear of it.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// One process's contact with the others. Clones share it.
#[derive(Clone)]
pub struct Cluster(Arc<ClusterState>);

struct ClusterState {
    launch: Launch,
    me: Member,
    start_up: Duration,
    runtime: Handle,
    control_plane: Arc<ControlPlane>,
    membership: OnceLock<Membership>,
}

/// What is known once all have joined.
struct Membership {
    members: Vec<Member>,
    first_host: String,
    secret: Secret,
    /// When the last process joined, which is nearly the same moment for all of them.
    epoch: Instant,
    /// `None` once the data connections are open.
    listener: Mutex<Option<Listener>>,
}

impl Cluster {
    /// Starts the control plane's thread. The process is alone until it calls [`Self::convene`] or
    /// [`Self::join`]. A signal number stored in any process's `signal` is passed on to all the
    /// others'.
    pub fn new(launch: Launch, timeout: Duration, signal: Arc<AtomicUsize>) -> Result<Self> {
        let control_plane = Arc::new(ControlPlane::new(launch.rank == 0, signal));
        let start = || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let silence_limit = timeout.mul_f64(SILENCE_SHARE).max(LEAST_SILENCE);
            let heartbeat = control_plane.clone().heartbeat(silence_limit);
            let handle = runtime.handle().clone();
            thread::Builder::new()
                .name("cluster".into())
                .spawn(move || runtime.block_on(heartbeat))?;
            Ok(handle)
        };
        Ok(Self(Arc::new(ClusterState {
            runtime: start().map_err(ClusterError::Start)?,
            me: Member::this_process(launch.rank),
            start_up: timeout.max(LEAST_START_UP),
            launch,
            control_plane,
            membership: OnceLock::new(),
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

    /// How long to wait for another process to start and connect.
    pub fn start_up(&self) -> Duration {
        self.0.start_up
    }

    pub fn me(&self) -> &Member {
        &self.0.me
    }

    pub fn have_all_joined(&self) -> bool {
        self.0.membership.get().is_some()
    }

    /// Whether this process decides how the job ends: it is rank 0, or has no connection to rank 0.
    pub fn decides(&self) -> bool {
        self.rank() == 0 || self.0.control_plane.has_no_connections()
    }

    /// The job's processes, by rank. All must have joined.
    pub fn members(&self) -> &[Member] {
        &self.membership().members
    }

    /// A moment from which all the processes can count time.
    pub fn epoch(&self) -> Instant {
        self.membership().epoch
    }

    /// Sends a message from rank 0 to all the others, or from any other rank to rank 0. This never
    /// blocks.
    pub fn send<M: Archivable>(&self, message: &M) {
        self.0.control_plane.send(type_name::<M>(), message);
    }

    /// Waits for the next message of this type, and returns its sender's rank with it. Each type
    /// has its own queue. The wait fails when the job ends, as it does if any process dies.
    pub fn receive<M: Archivable>(&self) -> Result<(usize, M)> {
        let inbox = self.inbox::<M>();
        select_biased! {
            recv(self.ended()) -> _ => Err(ClusterError::Ended),
            recv(inbox.messages) -> message => inbox.decode(message),
        }
    }

    /// For rank 0: waits for a message of this type from each of the others, and orders them by
    /// rank.
    pub fn gather<M: Archivable>(&self) -> Result<Vec<M>> {
        let messages = (1..self.processes()).map(|_| self.receive());
        Ok(messages.collect::<Result<BTreeMap<_, _>>>()?.into_values().collect())
    }

    /// Waits until every process has called this.
    pub fn barrier(&self) -> Result<()> {
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        struct Arrived;

        if self.rank() == 0 {
            return self.gather::<Arrived>().map(|_| self.send(&Arrived));
        }
        self.send(&Arrived);
        self.receive::<Arrived>().map(drop)
    }

    /// The queue of this type's messages, for a thread that waits on other channels too.
    pub fn inbox<M: Archivable>(&self) -> Inbox<M> {
        Inbox::new(self.0.control_plane.inbox(type_name::<M>()))
    }

    /// A channel that never carries a message, and is closed once the job has ended.
    pub fn ended(&self) -> &Receiver<()> {
        &self.0.control_plane.ended
    }

    /// Waits until the job has ended, for at most `timeout`.
    pub fn ending_within(&self, timeout: Duration) -> Option<&Ending> {
        _ = self.ended().recv_timeout(timeout);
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

    /// Proposes `ending`, and returns how the job does end. An earlier failure elsewhere prevails,
    /// since it is the cause of any failure here.
    pub fn leave(&self, ending: Ending) -> Ending {
        let own = self.propose(ending);
        let began = Instant::now();
        while !self.0.control_plane.has_no_connections() && began.elapsed() < LEAVE_TIMEOUT {
            thread::sleep(LEAVE_TIMEOUT / 1000);
        }
        self.0.control_plane.ending.get().cloned().unwrap_or(own)
    }

    /// Proposes the ending with this process's name before its failure, and returns what it
    /// proposed.
    fn propose(&self, Ending { status, failure }: Ending) -> Ending {
        let own = Ending { status, failure: failure.map(|what| format!("{}: {what}", self.me())) };
        self.0.control_plane.propose(own.clone());
        own
    }

    fn membership(&self) -> &Membership {
        self.0.membership.get().expect("all have joined")
    }

    /// Waits for `future` on a thread of its own, since the caller's thread may be inside an
    /// actor's runtime.
    fn block_on<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        let wait = || self.0.runtime.block_on(future);
        thread::scope(|scope| scope.spawn(wait).join()).expect("connecting does not panic")
    }
}
