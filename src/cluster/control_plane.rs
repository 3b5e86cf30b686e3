//! The control connections between rank 0 and each other process: their messages, their heartbeats,
//! and the agreement on how the job ends.
//!
//! Rank 0 decides the ending, by the first failure that it hears of, and tells the others. A
//! process decides for itself only when it has lost rank 0.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use rkyv::util::AlignedVec;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::frame::{self, framed};
use crate::archive::Archivable;

/// Silence is counted in heartbeats and not by the clock, so a job whose processes were all
/// suspended carries on when they are resumed.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

/// The largest frame, which has room for the row numbers of the largest batch.
const FRAME_LIMIT_BYTES: usize = 256 << 20;

/// How every process of the job exits.
#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Ending {
    pub status: i32,
    /// What went wrong and where, if anything did.
    pub failure: Option<String>,
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
enum ControlFrame {
    /// A sign of life, with the number of a signal that has reached the sender, or 0.
    Heartbeat(usize),
    Message {
        topic: String,
        bytes: Vec<u8>,
    },
    End(Ending),
}

/// A message from another process, not yet decoded.
pub struct RawMessage {
    /// The sender's rank.
    pub(super) rank: usize,
    pub(super) bytes: AlignedVec,
}

type Queue = (Sender<RawMessage>, Receiver<RawMessage>);

pub(super) struct ControlPlane {
    is_rank_0: bool,
    /// The number of the first signal that this process has had or heard of, or 0.
    signal: Arc<AtomicUsize>,
    /// The connections that are still up, by the rank at their other end.
    connections: Mutex<BTreeMap<usize, ControlConnection>>,
    /// The messages that have arrived, by topic.
    inboxes: Mutex<BTreeMap<String, Queue>>,
    pub ending: OnceLock<Ending>,
    /// A channel that never carries a message, and is closed once there is an ending.
    pub ended: Receiver<()>,
    /// The sender of `ended`. Dropping it closes that channel.
    close_on_end: Mutex<Option<Sender<()>>>,
}

struct ControlConnection {
    /// The name of the process at the other end.
    name: String,
    outbox: mpsc::UnboundedSender<Arc<[u8]>>,
    silent_beats: Arc<AtomicU32>,
}

impl ControlPlane {
    pub fn new(is_rank_0: bool, signal: Arc<AtomicUsize>) -> Self {
        let (close_on_end, ended) = bounded(0);
        Self {
            is_rank_0,
            signal,
            connections: Mutex::default(),
            inboxes: Mutex::default(),
            ending: OnceLock::new(),
            ended,
            close_on_end: Mutex::new(Some(close_on_end)),
        }
    }

    /// Adds the connection to `rank`. The caller must be inside the tokio runtime.
    pub fn connect(self: &Arc<Self>, rank: usize, name: String, stream: TcpStream) {
        let (reader, writer) = stream.into_split();
        let (outbox, queued) = mpsc::unbounded_channel();
        let silent_beats = Arc::<AtomicU32>::default();
        let connection = ControlConnection { name, outbox, silent_beats: silent_beats.clone() };
        lock(&self.connections).insert(rank, connection);
        tokio::spawn(write_frames(queued, writer));
        tokio::spawn(self.clone().read_frames(rank, reader, silent_beats));
    }

    pub fn rename(&self, rank: usize, name: String) {
        lock(&self.connections).entry(rank).and_modify(|connection| connection.name = name);
    }

    /// Sends on every connection: to all the others from rank 0, and to rank 0 from any other.
    pub fn send(&self, topic: &str, message: &impl Archivable) {
        self.broadcast(&ControlFrame::Message {
            topic: topic.into(),
            bytes: message.encode().into(),
        });
    }

    pub fn inbox(&self, topic: &str) -> Receiver<RawMessage> {
        lock(&self.inboxes).entry(topic.into()).or_insert_with(unbounded).1.clone()
    }

    /// Asks for the job to end in this way. An ending that rank 0 hears of first prevails.
    pub fn propose(&self, ending: Ending) {
        if self.is_rank_0 || lock(&self.connections).is_empty() {
            self.decide(ending);
        } else {
            self.broadcast(&ControlFrame::End(ending));
        }
    }

    /// Whether the other end of every connection has hung up, or been given up.
    pub fn has_no_connections(&self) -> bool {
        lock(&self.connections).is_empty()
    }

    /// Sends heartbeats for ever, and gives up any connection that has been silent for
    /// `silence_limit`.
    pub async fn heartbeat(self: Arc<Self>, silence_limit: Duration) {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            self.broadcast(&ControlFrame::Heartbeat(self.signal.load(Relaxed)));
            let silent = |(&rank, connection): (&usize, &ControlConnection)| {
                let silence = HEARTBEAT_INTERVAL * connection.silent_beats.fetch_add(1, Relaxed);
                (silence >= silence_limit).then_some((rank, silence))
            };
            let silent = Vec::from_iter(lock(&self.connections).iter().filter_map(silent));
            for (rank, silence) in silent {
                let silence = humantime::format_duration(silence);
                let what = format!("has been silent for {silence}: it is stuck, or cut off");
                self.lose(rank, &what);
            }
        }
    }

    async fn read_frames(
        self: Arc<Self>,
        rank: usize,
        from: OwnedReadHalf,
        silent_beats: Arc<AtomicU32>,
    ) {
        let mut from = BufReader::new(from);
        let error = loop {
            match frame::read(&mut from, FRAME_LIMIT_BYTES).await {
                Ok(ControlFrame::Heartbeat(signal)) => {
                    _ = self.signal.compare_exchange(0, signal, Relaxed, Relaxed);
                }
                Ok(ControlFrame::Message { topic, bytes }) => self.deliver(rank, topic, &bytes),
                Ok(ControlFrame::End(ending)) => self.decide(ending),
                Err(error) => break error,
            }
            silent_beats.store(0, Relaxed);
        };
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => self.lose(rank, "has died"),
            _ => self.lose(rank, &format!("is lost: {error}")),
        }
    }

    fn deliver(&self, rank: usize, topic: String, bytes: &[u8]) {
        let mut aligned = AlignedVec::new();
        aligned.extend_from_slice(bytes);
        let message = RawMessage { rank, bytes: aligned };
        _ = lock(&self.inboxes).entry(topic).or_insert_with(unbounded).0.send(message);
    }

    /// Drops the connection to `rank`, and ends the job with a failure that says `what` happened.
    fn lose(&self, rank: usize, what: &str) {
        let Some(ControlConnection { name, .. }) = lock(&self.connections).remove(&rank) else {
            return;
        };
        let help = "the same command resumes from the newest checkpoint";
        self.decide(Ending { status: 1, failure: Some(format!("{name} {what}\n  help: {help}")) });
    }

    fn decide(&self, ending: Ending) {
        if self.ending.set(ending.clone()).is_err() {
            return;
        }
        // Rank 0 keeps its connections until the others hang up, or a TCP reset could overtake this
        // frame.
        match self.is_rank_0 {
            true => self.broadcast(&ControlFrame::End(ending)),
            false => lock(&self.connections).clear(),
        }
        lock(&self.close_on_end).take();
    }

    fn broadcast(&self, frame: &ControlFrame) {
        let bytes = Arc::<[u8]>::from(framed(&frame.encode()));
        lock(&self.connections)
            .values()
            .for_each(|connection| _ = connection.outbox.send(bytes.clone()));
    }
}

/// Writes the queued frames until the connection breaks, which its reading task reports.
async fn write_frames(mut queued: mpsc::UnboundedReceiver<Arc<[u8]>>, mut to: OwnedWriteHalf) {
    while let Some(bytes) = queued.recv().await
        && to.write_all(&bytes).await.is_ok()
    {}
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
