//! The data of an operation. Each rank leaves its input in a file when it starts, and ends once all
//! have. So even a send waits for its receive, as a large one does.

use std::sync::atomic::Ordering;
use std::time::Instant;
use std::{env, fs};

use super::super::memory::Memory;
use super::super::report::{Rule, fail, require};
use super::super::settings::{setting, shared_file};
use super::call::{Call, Operation};

/// A call that has been issued.
pub struct Exchange {
    pub call: Call,
    /// The same for the calls that it matches.
    pub name: String,
    started: Option<Instant>,
}

impl Exchange {
    pub fn new(call: Call, name: String) -> Self {
        Self { call, name, started: None }
    }

    /// Returns whether it has ended.
    pub fn try_to_end(&mut self, memory: &mut Memory) -> bool {
        let Self { call, name, started } = self;
        let communicator = &call.communicator;
        if communicator.is_aborted.load(Ordering::Relaxed) {
            return true;
        }
        let (party, parties) = match call.operation {
            Operation::Send { .. } => (0, 2),
            Operation::Receive { .. } => (1, 2),
            _ => (communicator.rank, communicator.ranks),
        };
        let file = |party: usize| shared_file(&format!("{name}, party {party}"));
        let [input, output] = call.accesses();
        let host = env::var("NCCL_HOSTID").unwrap_or_default();
        let location = format!("cuda:{} of {host}", communicator.gpu).into_bytes();
        if started.is_none() {
            let is_join = call.operation == Operation::Join;
            let partial = file(party).with_extension("partial");
            fs::write(&partial, if is_join { &location[..] } else { memory.bytes(input) }).unwrap();
            fs::rename(partial, file(party)).unwrap();
        }
        let waited_seconds = started.get_or_insert_with(Instant::now).elapsed().as_secs() as usize;
        if !(0..parties).all(|party| file(party).exists()) {
            // A rank that is blocked on the host never issues the call that would show a cycle.
            require!(
                waited_seconds < setting("PATIENCE_SECONDS", 60),
                Order,
                "cuda:{} has waited {waited_seconds} s for another rank to start {name}",
                communicator.gpu
            );
            return false;
        }
        let inputs = Vec::from_iter((0..parties).map(|party| fs::read(file(party)).unwrap()));
        let result = match call.operation {
            Operation::Join => {
                let sharers = inputs.iter().filter(|other| **other == location).count();
                require!(sharers == 1, Context, "{sharers} ranks are on cuda:{}", communicator.gpu);
                Vec::new()
            }
            _ if output.bytes == 0 => Vec::new(),
            Operation::Send { .. } => Vec::new(),
            Operation::Receive { .. } | Operation::AllGather | Operation::Broadcast { .. } => {
                inputs.concat()
            }
            Operation::AllReduce(reduction) | Operation::Reduce { reduction, .. } => {
                reduction.apply(call.element, &inputs)
            }
            Operation::ReduceScatter(reduction) => reduction.apply(call.element, &inputs)
                [party * output.bytes..][..output.bytes]
                .into(),
        };
        memory.bytes(output).copy_from_slice(&result);
        true
    }
}
