//! A process of the job, as the others know it.

use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use crate::device::cuda;
use crate::plan::{Portion, Portions};

#[derive(
    Clone,
    Debug,
    PartialEq,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Member {
    pub rank: usize,
    pub host: String,
    /// The address from which the process connected to rank 0. `None` if it is on rank 0's own
    /// machine.
    pub address: Option<String>,
    /// The port of the process's listener.
    pub(super) port: u16,
    /// The cores that the process may use. Processes on one host that list the same cores share
    /// them.
    pub(super) cores: String,
    /// The GPUs that the process may use. Processes on one host that list the same GPUs share them.
    pub(super) gpus: String,
}

impl Member {
    pub(super) fn this_process(rank: usize) -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        Self {
            rank,
            host: host_name(),
            address: None,
            port: 0,
            cores: cores.unwrap_or_default().into(),
            // A driver that cannot be used is reported when the job's devices are looked for.
            gpus: cuda::identities().unwrap_or_default().join(" "),
        }
    }

    /// This process's part of a machine that other `members` may share. A launcher either gives
    /// each process its own cores and GPUs, or shows all of them to every process.
    pub fn portions(&self, members: &[Self]) -> Portions {
        let among = |is_alike: &dyn Fn(&Self) -> bool| {
            let sharers = || members.iter().filter(|x| x.host == self.host && is_alike(x));
            Portion {
                index: sharers().filter(|x| x.rank < self.rank).count(),
                of: sharers().count(),
            }
        };
        Portions {
            memory: among(&|_| true),
            cores: among(&|other| other.cores == self.cores),
            devices: among(&|other| other.gpus == self.gpus),
        }
    }
}

pub fn host_name() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname");
    name.map_or("localhost".into(), |name| name.trim().into())
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} on {}", self.rank, self.host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_processes_that_see_the_same_things_share_them() {
        let processes =
            [("a", "0-7", "x y"), ("a", "8-15", "x y"), ("a", "8-15", "z"), ("b", "8-15", "x y")];
        let member = |(rank, (host, cores, gpus)): (usize, (&str, &str, &str))| Member {
            host: host.into(),
            cores: cores.into(),
            gpus: gpus.into(),
            ..Member { rank, ..Member::this_process(0) }
        };
        let members = Vec::from_iter(processes.into_iter().enumerate().map(member));
        let parts = |rank: usize| {
            let Portions { memory, cores, devices } = members[rank].portions(&members);
            [memory, cores, devices].map(|portion| (portion.index, portion.of))
        };
        assert_eq!(parts(1), [(1, 3), (0, 2), (1, 2)]);
        assert_eq!(parts(2), [(2, 3), (1, 2), (0, 1)]);
        assert_eq!(parts(3), [(0, 1); 3]);
    }
}
