//! The lines between rank 0 and each other process: their messages, their heartbeats, and the one
//! way in which the job ends.
//!
//! Rank 0 decides how that is, by the first failure that it hears of, and tells the others. A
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

/// Silence is counted in beats, not by the clock, so a job that was suspended whole carries on.
const BEAT: Duration = Duration::from_millis(250);

/// Room for the row numbers of the largest batch.
const FRAME_LIMIT_BYTES: usize = 256 << 20;

/// How every process of the job exits.
#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Ending {
    pub status: i32,
    /// What went wrong and where, if anything did.
    pub failure: Option<String>,
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
enum Frame {
    /// With the number of a signal that has reached its sender, or 0.
    Beat(usize),
    Message {
        topic: String,
        bytes: Vec<u8>,
    },
    End(Ending),
}

/// A message as it arrived, after its sender's rank.
pub(super) type Letter = (usize, AlignedVec);

type Queue = (Sender<Letter>, Receiver<Letter>);

pub(super) struct ControlPlane {
    is_rank_0: bool,
    /// Where this process's signals land, and on rank 0 everyone's.
    signal: Arc<AtomicUsize>,
    /// Those that are still up, by rank.
    lines: Mutex<BTreeMap<usize, Line>>,
    inboxes: Mutex<BTreeMap<String, Queue>>,
    pub ending: OnceLock<Ending>,
    /// Never carries a message: it is closed once there is an ending.
    pub ended: Receiver<()>,
    going_on: Mutex<Option<Sender<()>>>,
}

struct Line {
    /// That of the process at its other end.
    name: String,
    outbox: mpsc::UnboundedSender<Arc<[u8]>>,
    silent_beats: Arc<AtomicU32>,
}

impl ControlPlane {
    pub fn new(is_rank_0: bool, signal: Arc<AtomicUsize>) -> Self {
        let ((going_on, ended), (lines, inboxes, ending)) = (bounded(0), Default::default());
        Self { is_rank_0, signal, lines, inboxes, ending, ended, going_on: Some(going_on).into() }
    }

    /// Needs to be called within the runtime.
    pub fn connect(self: &Arc<Self>, rank: usize, name: String, stream: TcpStream) {
        let ((reader, writer), (outbox, queued)) = (stream.into_split(), mpsc::unbounded_channel());
        let silent_beats = Arc::<AtomicU32>::default();
        lock(&self.lines).insert(rank, Line { name, outbox, silent_beats: silent_beats.clone() });
        tokio::spawn(speak(queued, writer));
        tokio::spawn(self.clone().listen(rank, reader, silent_beats));
    }

    pub fn rename(&self, rank: usize, name: String) {
        lock(&self.lines).entry(rank).and_modify(|line| line.name = name);
    }

    /// On every line: so to all the others from rank 0, and to rank 0 from any other.
    pub fn send(&self, topic: &str, message: &impl Archivable) {
        self.broadcast(&Frame::Message { topic: topic.into(), bytes: message.encode().into() });
    }

    pub fn inbox(&self, topic: &str) -> Receiver<Letter> {
        lock(&self.inboxes).entry(topic.into()).or_insert_with(unbounded).1.clone()
    }

    /// Ends the job so, unless it has ended otherwise by the time that rank 0 hears of it.
    pub fn propose(&self, ending: Ending) {
        if self.is_rank_0 || lock(&self.lines).is_empty() {
            self.decide(ending);
        } else {
            self.broadcast(&Frame::End(ending));
        }
    }

    /// Whether the other end of every line has hung up, or been given up.
    pub fn is_quiet(&self) -> bool {
        lock(&self.lines).is_empty()
    }

    /// Gives up a line that has been silent for longer than `patience`.
    pub async fn beat(self: Arc<Self>, patience: Duration) {
        loop {
            sleep(BEAT).await;
            self.broadcast(&Frame::Beat(self.signal.load(Relaxed)));
            let silent = |(&rank, line): (&usize, &Line)| {
                let silence = BEAT * line.silent_beats.fetch_add(1, Relaxed);
                (silence >= patience).then_some((rank, silence))
            };
            let silent = Vec::from_iter(lock(&self.lines).iter().filter_map(silent));
            for (rank, silence) in silent {
                let silence = humantime::format_duration(silence);
                let what = format!("has been silent for {silence}: it is stuck, or cut off");
                self.lose(rank, &what);
            }
        }
    }

    async fn listen(self: Arc<Self>, rank: usize, from: OwnedReadHalf, silence: Arc<AtomicU32>) {
        let mut from = BufReader::new(from);
        let error = loop {
            match frame::read(&mut from, FRAME_LIMIT_BYTES).await {
                Ok(Frame::Beat(signal)) => {
                    _ = self.signal.compare_exchange(0, signal, Relaxed, Relaxed);
                }
                Ok(Frame::Message { topic, bytes }) => self.deliver(rank, topic, &bytes),
                Ok(Frame::End(ending)) => self.decide(ending),
                Err(error) => break error,
            }
            silence.store(0, Relaxed);
        };
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => self.lose(rank, "has died"),
            _ => self.lose(rank, &format!("is lost: {error}")),
        }
    }

    fn deliver(&self, rank: usize, topic: String, bytes: &[u8]) {
        let mut aligned = AlignedVec::new();
        aligned.extend_from_slice(bytes);
        _ = lock(&self.inboxes).entry(topic).or_insert_with(unbounded).0.send((rank, aligned));
    }

    fn lose(&self, rank: usize, what: &str) {
        let Some(Line { name, .. }) = lock(&self.lines).remove(&rank) else { return };
        let help = "the same command resumes from the newest checkpoint";
        self.decide(Ending { status: 1, failure: Some(format!("{name} {what}\n  help: {help}")) });
    }

    fn decide(&self, ending: Ending) {
        if self.ending.set(ending.clone()).is_err() {
            return;
        }
        // Rank 0 keeps its lines until the others hang up, or a reset could overtake this frame.
        match self.is_rank_0 {
            true => self.broadcast(&Frame::End(ending)),
            false => lock(&self.lines).clear(),
        }
        lock(&self.going_on).take();
    }

    fn broadcast(&self, frame: &Frame) {
        let bytes = Arc::<[u8]>::from(framed(&frame.encode()));
        lock(&self.lines).values().for_each(|line| _ = line.outbox.send(bytes.clone()));
    }
}

/// If the line breaks, it is the listener that says so.
async fn speak(mut queued: mpsc::UnboundedReceiver<Arc<[u8]>>, mut to: OwnedWriteHalf) {
    while let Some(bytes) = queued.recv().await
        && to.write_all(&bytes).await.is_ok()
    {}
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
