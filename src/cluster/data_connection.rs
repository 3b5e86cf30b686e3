//! Opens the TCP connections that carry transfer buffers between stages in different processes.

use std::collections::BTreeMap;
use std::{io, net};

use crossbeam::channel::{after, select_biased};

use super::error::{ClusterError, Result};
use super::listener::{self, Greeting};
use super::{Cluster, Membership};

/// A one-way connection between two stages, of which exactly one is in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DataConnection {
    /// The sending stage, then the receiving one.
    pub stages: [usize; 2],
    /// The ranks of those two stages.
    pub ranks: [usize; 2],
}

impl Cluster {
    /// Returns a stream for each of `connections`, which must be all that this process has: its
    /// port closes afterwards. The sender's process connects, and the receiver's accepts.
    pub fn open_data_connections(
        &self,
        connections: &[DataConnection],
    ) -> Result<Vec<net::TcpStream>> {
        let Membership { members, secret, listener, .. } = self.membership();
        let listener = listener.lock().expect("no holder panics").take();
        let listener = listener.expect("data connections are opened once");
        let waited = self.start_up();

        let mut streams = BTreeMap::new();
        let outgoing = connections.iter().filter(|connection| connection.ranks[0] == self.rank());
        for &DataConnection { stages, ranks: [_, to] } in outgoing {
            let address = (self.address_of(to), members[to].port);
            let greeting = Greeting::Data(stages);
            let stream = self.block_on(listener::connect(address, *secret, &greeting, waited));
            streams.insert(stages, stream.map_err(|cause| self.unreachable(to, cause))?);
        }

        // Incoming connections arrive in any order, so each waits in `streams` for its turn.
        let deadline = after(waited);
        let stream_of = |&DataConnection { stages, ranks: [from, _] }: &DataConnection| loop {
            if let Some(stream) = streams.remove(&stages) {
                return stream.into_std().map_err(|cause| self.unreachable(from, cause));
            }
            select_biased! {
                recv(self.ended()) -> _ => return Err(ClusterError::Ended),
                recv(listener.accepted) -> accepted => {
                    if let Ok((Greeting::Data(stages), stream)) = accepted {
                        streams.insert(stages, stream);
                    }
                }
                recv(deadline) -> _ => {
                    let member = members[from].to_string();
                    return Err(ClusterError::Unlinked { member, waited });
                }
            }
        };
        connections.iter().map(stream_of).collect()
    }

    /// The name or address by which another machine reaches the machine of `rank`.
    fn address_of(&self, rank: usize) -> &str {
        self.members()[rank].address.as_ref().unwrap_or(&self.membership().first_host)
    }

    fn unreachable(&self, rank: usize, cause: io::Error) -> ClusterError {
        let member = &self.members()[rank];
        let address = format!("{}, port {}", self.address_of(rank), member.port);
        ClusterError::Unreachable { member: member.to_string(), address, cause }
    }
}
