//! A process's port, which is open only while the job starts, and the way in through another's.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, unbounded};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::frame::{framed, read_bytes};
use super::member::Member;
use super::secret::Secret;

const GREETING_LIMIT_BYTES: usize = 16 << 10;

/// How long a connection has, to prove itself and say what it is for.
const HANDSHAKE: Duration = Duration::from_secs(10);

/// So many may be at that at once. The next takes the place of the oldest, so idle strangers can
/// neither use up the process's files nor keep a member out.
const MOST_UNPROVEN: usize = 256;

/// All the other processes may call at once.
const BACKLOG: u32 = 4096;

/// The first frame of a connection. It is JSON, since it must be read across versions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Greeting {
    /// To rank 0, from a process that wants to join.
    Join { version: String, processes: usize, member: Member },
    /// For the transfer buffers from one stage to another.
    Lane([usize; 2]),
}

/// It closes when this is dropped.
pub(super) struct Listener {
    pub port: u16,
    /// Those that have proved the secret.
    pub callers: Receiver<(Greeting, TcpStream)>,
    porter: AbortHandle,
}

impl Listener {
    /// On any free port.
    pub async fn open(address: IpAddr, secret: Secret) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(SocketAddr::new(address, 0))?;
        let (listener, (let_in, callers)) = (socket.listen(BACKLOG)?, unbounded());
        let port = listener.local_addr()?.port();
        let porter = tokio::spawn(keep(listener, secret, let_in)).abort_handle();
        Ok(Self { port, callers, porter })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.porter.abort();
    }
}

async fn keep(listener: TcpListener, secret: Secret, let_in: Sender<(Greeting, TcpStream)>) {
    let (mut handshakes, mut unproven) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            // The process is out of files, which may pass.
            sleep(HANDSHAKE / 100).await;
            continue;
        };
        while handshakes.try_join_next().is_some() {}
        unproven.retain(|handshake| !handshake.is_finished());
        if unproven.len() == MOST_UNPROVEN {
            unproven.pop_front().inspect(AbortHandle::abort);
        }
        let let_in = let_in.clone();
        unproven.push_back(handshakes.spawn(async move {
            if let Ok(Ok(greeting)) = timeout(HANDSHAKE, hear(&mut stream, secret)).await {
                _ = let_in.send((greeting, stream));
            }
        }));
    }
}

async fn hear(stream: &mut TcpStream, secret: Secret) -> io::Result<Greeting> {
    stream.set_nodelay(true)?;
    secret.admit(stream).await?;
    Ok(serde_json::from_slice(&read_bytes(stream, GREETING_LIMIT_BYTES).await?)?)
}

/// Goes in by another process's door. It tries for as long as `patience`, since a crowded door
/// drops some callers.
pub(super) async fn call(
    (host, port): (&str, u16),
    secret: Secret,
    greeting: &Greeting,
    patience: Duration,
) -> io::Result<TcpStream> {
    let enter = async {
        let mut stream = loop {
            let mut stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            match secret.introduce(&mut stream).await {
                Err(error) if error.kind() != io::ErrorKind::PermissionDenied => {
                    sleep(HANDSHAKE / 100).await;
                }
                outcome => break outcome.map(|()| stream)?,
            }
        };
        stream.write_all(&framed(&serde_json::to_vec(greeting)?)).await?;
        Ok(stream)
    };
    timeout(patience, enter).await?
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use tokio::io::AsyncReadExt;

    use super::*;

    #[test]
    fn strangers_and_bad_frames_are_dropped_and_keep_no_member_out() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (secret, greeting) = (Secret::fresh(), Greeting::Lane([0, 1]));
            let door = Listener::open(Ipv4Addr::LOCALHOST.into(), secret).await.unwrap();
            let address = ("127.0.0.1", door.port);
            let connect = async || TcpStream::connect(address).await.unwrap();
            // What the door says before it hangs up.
            let answer = async |mut stream: TcpStream, bytes: &[u8]| {
                stream.write_all(bytes).await.unwrap();
                let mut answer = Vec::new();
                _ = timeout(HANDSHAKE / 2, stream.read_to_end(&mut answer)).await.unwrap();
                answer.len()
            };

            let well_formed = framed(&serde_json::to_vec(&greeting).unwrap());
            assert!(answer(connect().await, &well_formed.repeat(9)).await <= 32);
            assert!(Secret::fresh().introduce(&mut connect().await).await.is_err());
            for frame in [vec![0xff; 8], framed(b"not a greeting")] {
                let mut stream = connect().await;
                secret.introduce(&mut stream).await.unwrap();
                assert_eq!(answer(stream, &frame).await, 0);
            }
            let mut idle = Vec::new();
            for _ in 0..MOST_UNPROVEN + 8 {
                idle.push(connect().await);
            }
            assert!(door.callers.is_empty());

            let _member = call(address, secret, &greeting, HANDSHAKE / 2).await.unwrap();
            while door.callers.is_empty() {
                sleep(Duration::from_millis(1)).await;
            }
            assert_eq!(Vec::from_iter(door.callers.try_iter().map(|x| x.0)), [greeting]);
            assert_eq!(answer(idle.remove(0), &[]).await, 32, "the oldest gave way");
        });
    }
}
