//! One rank's call of an operation.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::super::memory::{Access, Address};
use super::super::report::{Rule, fail, require};
use super::reduction::{ElementType, Reduction};

/// One rank's end of a communicator.
pub struct Communicator {
    /// The same for all its ranks.
    pub id: String,
    pub rank: usize,
    pub ranks: usize,
    pub gpu: usize,
    pub is_aborted: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// Making the communicator, which is a collective too.
    Join,
    Send {
        to: usize,
    },
    Receive {
        from: usize,
    },
    AllReduce(Reduction),
    AllGather,
    ReduceScatter(Reduction),
    Reduce {
        reduction: Reduction,
        root: usize,
    },
    Broadcast {
        root: usize,
    },
}

#[derive(Clone)]
pub struct Call {
    pub communicator: Arc<Communicator>,
    pub operation: Operation,
    pub element: ElementType,
    /// As NCCL takes it: for an all-gather or a reduce-scatter, the elements of one rank's part.
    pub count: usize,
    pub from: Address,
    pub to: Address,
}

impl Call {
    /// The sender and the receiver, unless it is a collective.
    pub fn ends(&self) -> Option<[usize; 2]> {
        match self.operation {
            Operation::Send { to } => Some([self.communicator.rank, to]),
            Operation::Receive { from } => Some([from, self.communicator.rank]),
            _ => None,
        }
    }

    pub fn function(&self) -> &'static str {
        match self.operation {
            Operation::Join => "ncclCommInitRank",
            Operation::Send { .. } => "ncclSend",
            Operation::Receive { .. } => "ncclRecv",
            Operation::AllReduce(_) => "ncclAllReduce",
            Operation::AllGather => "ncclAllGather",
            Operation::ReduceScatter(_) => "ncclReduceScatter",
            Operation::Reduce { .. } => "ncclReduce",
            Operation::Broadcast { .. } => "ncclBroadcast",
        }
    }

    /// What all ranks must agree on.
    pub fn signature(&self) -> String {
        let Self { operation, count, element, .. } = self;
        match operation {
            Operation::Join => format!("a join of {} ranks", self.communicator.ranks),
            Operation::Send { .. } | Operation::Receive { .. } => format!("{count} {element:?}"),
            _ => format!("{operation:?} of {count} {element:?}"),
        }
    }

    pub fn part_bytes(&self) -> usize {
        self.count * self.element.bytes()
    }

    /// What it reads, and what it writes.
    pub fn accesses(&self) -> [Access; 2] {
        let Communicator { rank, ranks, .. } = *self.communicator;
        let [read, written] = match self.operation {
            Operation::Join => [0, 0],
            Operation::Send { .. } => [1, 0],
            Operation::Receive { .. } => [0, 1],
            Operation::AllReduce(_) => [1, 1],
            Operation::AllGather => [1, ranks],
            Operation::ReduceScatter(_) => [ranks, 1],
            Operation::Reduce { root, .. } => [1, usize::from(rank == root)],
            Operation::Broadcast { root } if rank == root => [1, usize::from(self.from != self.to)],
            Operation::Broadcast { .. } => [0, 1],
        }
        .map(|parts| parts * self.part_bytes());
        [Access::read(self.from, read), Access::write(self.to, written)]
    }

    /// A peer must exist, and buffers may overlap only as NCCL's in-place forms do.
    pub fn check(&self) {
        let Communicator { rank, ranks, .. } = *self.communicator;
        let highest = match self.operation {
            Operation::Reduce { root, .. } | Operation::Broadcast { root } => rank.max(root),
            _ => self.ends().into_iter().flatten().fold(rank, usize::max),
        };
        require!(highest < ranks, Usage, "a communicator of {ranks} has no rank {highest}");
        require!(self.ends() != Some([rank; 2]), Usage, "the stand-in lacks messages to oneself");
        let own_part = rank * self.part_bytes();
        let is_in_place = match self.operation {
            Operation::AllGather => self.from == self.to + own_part,
            Operation::ReduceScatter(_) => self.to == self.from + own_part,
            _ => self.from == self.to,
        };
        let [read, written] = self.accesses();
        require!(
            is_in_place || !read.overlaps(written),
            Race,
            "the buffers of rank {rank} overlap, but not in place"
        );
    }
}
