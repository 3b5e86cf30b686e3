//! How a job's processes come together, before any of them reads the model.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::path::Path;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;

use super::listener::{self, Greeting, Listener};
use super::rendezvous::{Invitation, JoinRequest, Rendezvous};
use super::secret::Secret;
use super::{Cluster, ClusterError, Member, Membership, Result};
use crate::names::listed;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How often the rendezvous folder is read.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Every member, by rank. Rank 0 sends it once all have joined.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct MemberList(Vec<Member>);

impl Cluster {
    /// For rank 0, which must hold the run's lock: waits until all the others have joined.
    pub fn convene(&self, folder: &Path) -> Result<()> {
        let secret = Secret::fresh();
        let began = Instant::now();
        let host = self.0.launch.first_host.clone().unwrap_or(Ipv4Addr::LOCALHOST.to_string());
        let listener = self.listen(&host, secret)?;
        let unusable = |cause| ClusterError::Folder { path: folder.into(), cause };
        let mut rendezvous =
            Rendezvous::open(folder, &self.0.launch.name, (host.clone(), listener.port), secret)
                .map_err(unusable)?;

        let mut members =
            BTreeMap::from([(0, Member { port: listener.port, ..self.0.me.clone() })]);
        while members.len() < self.processes() {
            self.check()?;
            if began.elapsed() > self.0.start_up {
                let absent = (0..self.processes()).filter(|rank| !members.contains_key(rank));
                let ranks = listed(absent.map(|rank| rank.to_string())).replace('`', "");
                return Err(ClusterError::Absent { ranks, waited: self.0.start_up });
            }
            rendezvous.answer_requests().map_err(unusable)?;
            for (greeting, stream) in listener
                .accepted
                .recv_timeout(POLL_INTERVAL)
                .into_iter()
                .chain(listener.accepted.try_iter())
            {
                self.admit(greeting, stream, &mut members)?;
            }
        }
        let members = Vec::from_iter(members.into_values());
        self.send(&MemberList(members.clone()));
        self.set_membership(members, host, secret, listener);
        Ok(())
    }

    /// For any rank but 0: joins rank 0, and waits until all the others have too.
    pub fn join(&self, folder: &Path) -> Result<()> {
        let request = JoinRequest::new(folder);
        let began = Instant::now();
        let waited = self.0.start_up;
        let Invitation { host, port, secret, .. } = loop {
            match request.answer(&self.0.launch.name) {
                Ok(invitation) => break invitation,
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                    return Err(ClusterError::Folder { path: folder.into(), cause });
                }
                Err(cause) if began.elapsed() > waited => {
                    return Err(ClusterError::Unanswered { path: folder.into(), waited, cause });
                }
                Err(_) => std::thread::sleep(POLL_INTERVAL),
            }
        };
        let listener = self.listen(&host, secret)?;
        let member = Member { port: listener.port, ..self.0.me.clone() };
        let greeting =
            Greeting::Join { version: VERSION.into(), processes: self.processes(), member };
        let stream = self.block_on(listener::connect((&host, port), secret, &greeting, waited));
        let stream = stream.map_err(|cause| ClusterError::Unreachable {
            member: "rank 0".into(),
            address: format!("{host}, port {port}"),
            cause,
        })?;
        self.connect(0, format!("rank 0 on {host}"), stream);
        let (_, MemberList(members)) = self.receive()?;
        self.0.control_plane.rename(0, members[0].to_string());
        self.set_membership(members, host, secret, listener);
        Ok(())
    }

    /// Adds the process that sent `greeting` to `members`, or fails if it does not belong to this
    /// job.
    fn admit(
        &self,
        greeting: Greeting,
        stream: TcpStream,
        members: &mut BTreeMap<usize, Member>,
    ) -> Result<()> {
        let Greeting::Join { version, processes, mut member } = greeting else { return Ok(()) };
        let address = stream.peer_addr().map(|address| address.ip().to_canonical()).ok();
        member.address = address.filter(|ip| !ip.is_loopback()).map(|ip| ip.to_string());
        let rank = member.rank;
        let ours = self.processes();
        let mismatch = match members.get(&rank) {
            _ if version != VERSION => format!("runs troupe {version}, and rank 0 runs {VERSION}"),
            _ if processes != ours || rank >= ours => {
                format!("is one of {processes} processes, and rank 0 is one of {ours}")
            }
            Some(other) => format!(
                "has the same rank as a process on {}; is the job started twice?",
                other.host
            ),
            None => {
                self.connect(rank, member.to_string(), stream);
                members.insert(rank, member);
                return Ok(());
            }
        };
        // Connect it under a rank that no member has, so that it hears why the job ends.
        self.connect(ours, member.to_string(), stream);
        Err(ClusterError::Mismatch { member: member.to_string(), mismatch })
    }

    fn connect(&self, rank: usize, name: String, stream: TcpStream) {
        let _inside = self.0.runtime.enter();
        self.0.control_plane.connect(rank, name, stream);
    }

    fn listen(&self, first_host: &str, secret: Secret) -> Result<Listener> {
        let open = || self.block_on(Listener::open(interface_for(first_host)?, secret));
        open().map_err(|cause| ClusterError::Listen { host: first_host.into(), cause })
    }

    fn set_membership(
        &self,
        members: Vec<Member>,
        first_host: String,
        secret: Secret,
        listener: Listener,
    ) {
        let epoch = Instant::now();
        let listener = Some(listener).into();
        let membership = Membership { members, first_host, secret, epoch, listener };
        assert!(self.0.membership.set(membership).is_ok(), "a process joins once");
    }
}

/// The address to listen on. A job on one machine stays off the network. Any other listens on every
/// interface, since a machine often knows its own name by a loopback address.
fn interface_for(first_host: &str) -> io::Result<IpAddr> {
    let mut addresses = (first_host, 0).to_socket_addrs()?.map(|address| address.ip());
    Ok(match first_host.parse() {
        Ok(address) if IpAddr::is_loopback(&address) => address,
        _ if first_host == "localhost" => Ipv4Addr::LOCALHOST.into(),
        _ if addresses.any(|address| address.is_ipv4()) => Ipv4Addr::UNSPECIFIED.into(),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    })
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::cluster::Launch;

    #[test]
    fn another_version_is_refused_by_name() {
        let run = tempfile::tempdir().unwrap();
        let folder = &run.path().join("rendezvous");
        let launch =
            Launch { rank: 0, processes: 2, local_rank: 0, first_host: None, name: "".into() };
        let cluster = Cluster::new(launch, Duration::ZERO, Default::default()).unwrap();
        thread::scope(|scope| {
            let convening = scope.spawn(|| cluster.convene(folder));
            let request = JoinRequest::new(folder);
            let Invitation { host, port, secret, .. } = loop {
                match request.answer("") {
                    Ok(invitation) => break invitation,
                    Err(error) => assert!(!convening.is_finished(), "{error}"),
                }
                thread::sleep(POLL_INTERVAL);
            };
            let member = Member { host: "elsewhere".into(), ..Member::this_process(1) };
            let greeting = Greeting::Join { version: "0.0.0".into(), processes: 2, member };
            let connect = listener::connect((&host, port), secret, &greeting, cluster.start_up());
            let _connection = cluster.block_on(connect).unwrap();
            assert_eq!(
                convening.join().unwrap().unwrap_err().to_string(),
                format!("rank 1 on elsewhere runs troupe 0.0.0, and rank 0 runs {VERSION}")
            );
        });
    }
}
