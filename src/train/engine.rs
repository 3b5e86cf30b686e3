//! A running pipeline, as its owner sees it: blocking calls, which any thread may make.
//!
//! An actix system cannot leave the thread that made it, so the coordinator's has a thread of its
//! own, and an [`Engine`] holds only its address.

use std::panic::resume_unwind;
use std::thread::{self, JoinHandle};

use actix::{Actor, Addr, ArbiterHandle, Handler, Message, System};
use crossbeam::channel::{Sender, bounded};
use tokio::sync::oneshot;

use super::checkpoint_writer::CheckpointWriter;
use super::coordinator::Coordinator;
use super::recorder::Recorder;
use super::setup::Setup;
use crate::data::Dataset;
use crate::observe::Metrics;
use crate::panics::catch_panic;
use crate::run::{EvalRecord, StepRecord};
use crate::runtime::{self, Outcome, Start, Stop, TrainError};
use crate::tensor::file::Tensors;

/// As much stack as a main thread has: the coordinator plans again when it searches for a NaN.
const STACK_BYTES: usize = 8 << 20;

type Result<T> = std::result::Result<T, TrainError>;

/// A running pipeline. Each method sends one message to the coordinator, and waits for its reply.
/// After an error the stages have been cancelled, and every later call fails. Dropping the engine
/// stops the stages, and waits for them to free their devices.
pub struct Engine {
    /// Declared first, so that the coordinator is dropped with its system and not while that runs.
    _thread: SystemThread,
    coordinator: CoordinatorAddress,
}

struct CoordinatorAddress {
    mailbox: Addr<Coordinator>,
    /// Runs futures on the coordinator's thread, so that a caller needs no async runtime.
    arbiter: ArbiterHandle,
}

/// The thread of the coordinator's actix system. Dropping this ends it, and waits for that.
struct SystemThread {
    /// The system runs for as long as this sender exists.
    keep_running: Option<oneshot::Sender<()>>,
    /// The thread returns the message of its panic, if it had one.
    handle: Option<JoinHandle<std::result::Result<(), String>>>,
}

impl Engine {
    /// Opens the devices, proves the links, and loads each stage's programs and state.
    pub fn start(setup: Setup, start: Start, metrics: &Metrics) -> Result<Self> {
        let metrics = metrics.clone();
        let (tell_started, started) = bounded(1);
        let mut thread =
            SystemThread::spawn(move || Coordinator::new(setup, start, &metrics), tell_started);
        let Ok(coordinator) = started.recv() else {
            resume_unwind(Box::new(thread.end().expect("only a panic leaves no answer")))
        };
        Ok(Self { coordinator: coordinator?, _thread: thread })
    }

    /// Takes `count` steps, and leaves no record of them but the one that it returns.
    pub fn steps(&self, count: u64) -> Result<Vec<StepRecord>> {
        self.ask(runtime::Steps(count))
    }

    /// Takes one step on a batch that a [`BatchValidator`](super::BatchValidator) has admitted, and
    /// reads none of the job's rows.
    pub fn step_on(&self, batch: Dataset) -> Result<StepRecord> {
        self.ask(runtime::StepOn(batch))
    }

    /// Evaluates every row of `data`, which is the problem's evaluation data or an admitted batch.
    pub fn evaluate(&self, data: &Dataset) -> Result<EvalRecord> {
        self.ask(runtime::Evaluate(data.clone()))
    }

    /// Writes a checkpoint, and retires old ones.
    pub fn save(&self, writer: CheckpointWriter) -> Result<()> {
        self.ask(runtime::Save(writer))
    }

    /// Lets `read` see the trained weights, which may lie in the stages' own memory. So the next step
    /// would wait for any clone of them to be dropped.
    pub fn with_weights<T>(&self, read: impl FnOnce(&Tensors) -> T) -> Result<T> {
        Ok(read(&self.ask(runtime::Weights())?))
    }

    /// Trains to the end of the job or until `stop`, with evaluations and checkpoints on the way.
    pub fn train(&self, recorder: Recorder, stop: Stop) -> Result<Outcome> {
        self.ask(runtime::Train(recorder, stop))
    }

    fn ask<M>(&self, message: M) -> M::Result
    where
        M: Message<Result: Send> + Send + 'static,
        Coordinator: Handler<M>,
    {
        let request = self.coordinator.mailbox.send(message);
        let (tell_reply, reply) = bounded(1);
        self.coordinator.arbiter.spawn(async move { _ = tell_reply.send(request.await) });
        reply.recv().ok().and_then(|reply| reply.ok()).expect("the coordinator is running")
    }
}

impl SystemThread {
    /// Starts a system, makes the coordinator in it, and sends its address or its error to `started`.
    fn spawn(
        make_coordinator: impl FnOnce() -> Result<Coordinator> + Send + 'static,
        started: Sender<Result<CoordinatorAddress>>,
    ) -> Self {
        let (keep_running, dropped) = oneshot::channel();
        let run_system = move || {
            System::new().block_on(async move {
                _ = started.send(make_coordinator().map(|coordinator| CoordinatorAddress {
                    mailbox: coordinator.start(),
                    arbiter: System::current().arbiter().clone(),
                }));
                _ = dropped.await;
            })
        };
        let builder = thread::Builder::new().name("coordinator".into()).stack_size(STACK_BYTES);
        let handle = builder.spawn(|| catch_panic(run_system)).expect("a thread can be started");
        Self { keep_running: Some(keep_running), handle: Some(handle) }
    }

    /// Ends the thread, and returns the message of its panic, if it had one.
    fn end(&mut self) -> Option<String> {
        self.keep_running = None;
        self.handle.take()?.join().ok()?.err()
    }
}

impl Drop for SystemThread {
    fn drop(&mut self) {
        self.end();
    }
}
