//! What the coordinator and the other processes say to each other while a job runs.

use std::time::{Duration, Instant};

use rkyv::{Archive, Deserialize, Serialize};

use super::post::Status;
use super::stage::{Command, Reply, Verdict};
use super::tickets::Ticket;
use crate::checkpoint::Share;
use crate::observe::{Purpose, Span};

/// From the coordinator, to all.
#[derive(Archive, Serialize, Deserialize)]
pub(super) enum Order {
    Command(Command),
    Verdict(Verdict),
    /// The step or the evaluation that is under way is being dropped.
    SkipPasses,
    /// This batch will probably be the next to train on.
    Expect(Ticket),
    Feed(Ticket),
    /// The rest are about the last snapshot. This one is answered by [`Examined`],
    Examine,
    /// this one by [`Written`], for the draft that has this name,
    Write {
        draft: String,
        step: u64,
    },
    /// and this one frees it.
    Release,
}

/// From a process's stages, each after the stage's number.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Reports(pub Vec<(usize, Report)>);

#[derive(Archive, Serialize, Deserialize)]
pub(super) enum Report {
    Status(Status),
    Reply(Reply),
    Spans(Vec<Offsets>),
}

/// A tensor that is not finite, if the process has one.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Examined(pub Option<String>);

#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Written(pub Vec<Share>);

/// A span whose times count from an epoch, since machines share no clock.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Offsets {
    purpose: Purpose,
    start: Duration,
    end: Duration,
}

impl Offsets {
    pub fn from(epoch: Instant, Span { purpose, start, end }: Span) -> Self {
        Self { purpose, start: start - epoch, end: end - epoch }
    }

    pub fn after(&self, epoch: Instant) -> Span {
        Span { purpose: self.purpose, start: epoch + self.start, end: epoch + self.end }
    }
}
