//! Whether the ranks issue their operations in orders that agree.
//!
//! A communicator's nth collective is one operation for all its ranks, and so is the nth message
//! from one rank to another. On a rank, an operation follows:
//!
//! - those that streams, events or the host's waits put before it;
//! - all that its GPU has issued before, on any communicator or stream.
//!
//! A cycle among these is a deadlock, since NCCL may run a GPU's operations one at a time. The calls of
//! one group run together, and all ranks must group their collectives alike.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use super::super::clock::{Clock, Stamp};
use super::super::report::{Rule, append, fail, require};
use super::super::settings::shared_file;
use super::call::{Call, Operation};
use super::exchange::Exchange;

/// The shared file with a line for each call: its operation, caller, signature and predecessors.
const LOG: &str = "order";

#[derive(Default)]
pub struct Order {
    /// How many operations each rank has issued, by rank and series.
    counts: BTreeMap<(usize, String), usize>,
    /// Each timeline's operations, with their ticks.
    by_timeline: BTreeMap<usize, Vec<(u64, Vec<String>)>>,
    /// Each GPU's latest group of operations.
    by_gpu: BTreeMap<usize, Vec<String>>,
    /// What all processes have logged, up to `read_bytes`.
    logged: BTreeMap<String, Logged>,
    read_bytes: usize,
}

/// An operation, as its first caller gave it.
struct Logged {
    caller: String,
    signature: String,
    /// The operations that follow it, each with a caller on which it does.
    followers: BTreeMap<String, String>,
}

impl Order {
    /// Numbers and checks calls that run together, at this position among the streams' work.
    pub fn issue(&mut self, calls: &[Call], position: Option<(Stamp, &Clock)>) -> Vec<Exchange> {
        let mut on_streams = Vec::new();
        if let Some((_, after)) = position {
            for (&timeline, earlier) in &self.by_timeline {
                let latest = earlier.iter().rfind(|(tick, _)| *tick <= after.tick(timeline));
                on_streams.extend(latest.into_iter().flat_map(|(_, names)| names.clone()));
            }
        }
        let (mut exchanges, mut latest) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (index, call) in calls.iter().enumerate() {
            let (name, communicator) = (self.name(call), &call.communicator);
            let mut follows = on_streams.clone();
            follows.extend(self.by_gpu.get(&communicator.gpu).into_iter().flatten().cloned());
            follows.sort();
            follows.dedup();
            let mut signature = call.signature();
            if call.ends().is_none() && call.operation != Operation::Join && calls.len() > 1 {
                signature += &format!(", as call {index} of a group of {}", calls.len());
            }
            let caller = format!("cuda:{} of process {}", communicator.gpu, std::process::id());
            let fields = [vec![name.clone(), caller, signature], follows].concat();
            append(LOG, &(fields.join("\t") + "\n"));
            latest.entry(communicator.gpu).or_default().push(name.clone());
            exchanges.push(Exchange::new(call.clone(), name));
        }
        self.by_gpu.extend(latest);
        if let Some((Stamp { timeline, tick }, _)) = position {
            let names = exchanges.iter().map(|exchange| exchange.name.clone()).collect();
            self.by_timeline.entry(timeline).or_default().push((tick, names));
        }
        // Each process reads after it writes, so the last one to take part in a fault sees it all.
        self.read_log();
        exchanges
    }

    fn name(&mut self, call: &Call) -> String {
        let id = &call.communicator.id;
        let (kind, series) = match call.ends() {
            Some([from, to]) => ("message", format!("from rank {from} to rank {to} of {id}")),
            None => ("collective", format!("of {id}")),
        };
        let count = self.counts.entry((call.communicator.rank, series.clone())).or_default();
        *count += 1;
        format!("{kind} {} {series}", *count - 1)
    }

    fn read_log(&mut self) {
        let (mut file, mut text) = (File::open(shared_file(LOG)).unwrap(), String::new());
        file.seek(SeekFrom::Start(self.read_bytes as u64)).unwrap();
        file.read_to_string(&mut text).unwrap();
        for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            self.read_bytes += line.len() + 1;
            let fields = Vec::from_iter(line.split('\t'));
            self.add(fields[0], fields[1], fields[2], &fields[3..]);
        }
    }

    fn add(&mut self, name: &str, caller: &str, signature: &str, follows: &[&str]) {
        let is_first = !self.logged.contains_key(name);
        let logged = self.logged.entry(name.into()).or_insert_with(|| Logged {
            caller: caller.into(),
            signature: signature.into(),
            followers: BTreeMap::new(),
        });
        require!(
            logged.signature == signature,
            Order,
            "{name} is {} on {}, but {signature} on {caller}",
            logged.signature,
            logged.caller
        );
        for &earlier in follows {
            let earlier = self.logged.get_mut(earlier).expect("its caller has logged it");
            earlier.followers.insert(name.into(), caller.into());
        }
        // Nothing follows an operation yet when it is first logged.
        if !is_first && let Some(cycle) = self.chain(name, name, &mut BTreeSet::new()) {
            fail(Rule::Order, format_args!("the ranks can deadlock:{cycle}"));
        }
    }

    /// A line for each step by which `later` follows `earlier`, if it does.
    fn chain<'a>(
        &'a self,
        later: &str,
        earlier: &str,
        visited: &mut BTreeSet<&'a str>,
    ) -> Option<String> {
        self.logged[earlier].followers.iter().find_map(|(next, caller)| {
            let rest = match next == later {
                true => String::new(),
                false => visited.insert(next).then(|| self.chain(later, next, visited))??,
            };
            Some(format!("{rest}\n  on {caller}, {next} follows {earlier}"))
        })
    }
}
