//! A process's port, which is open only while the job starts, and connecting to another's.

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

/// How long a connection has to prove that it knows the secret, and to send its greeting.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The wait before trying again to accept or to connect.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The most connections that may be in their handshake at once. One more takes the place of the
/// oldest, so idle strangers can neither use up the process's file descriptors nor keep a member
/// out.
const MOST_HANDSHAKES: usize = 256;

/// The length of the accept queue. All the other processes may connect at once.
const BACKLOG: u32 = 4096;

/// The first frame of a connection. It is JSON, since it must be read across versions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Greeting {
    /// Asks rank 0 to let a process join the job.
    Join { version: String, processes: usize, member: Member },
    /// Opens the data connection from the first of these stages to the second.
    Data([usize; 2]),
}

/// An open port, which closes when this is dropped.
pub(super) struct Listener {
    pub port: u16,
    /// The connections that have proved the secret, with their greetings.
    pub accepted: Receiver<(Greeting, TcpStream)>,
    accept_task: AbortHandle,
}

impl Listener {
    /// Listens on any free port of `address`.
    pub async fn open(address: IpAddr, secret: Secret) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(SocketAddr::new(address, 0))?;
        let listener = socket.listen(BACKLOG)?;
        let (verified, accepted) = unbounded();
        let port = listener.local_addr()?.port();
        let accept_task = tokio::spawn(accept_all(listener, secret, verified)).abort_handle();
        Ok(Self { port, accepted, accept_task })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.accept_task.abort();
    }
}

async fn accept_all(
    listener: TcpListener,
    secret: Secret,
    verified: Sender<(Greeting, TcpStream)>,
) {
    let mut handshakes = JoinSet::new();
    let mut oldest_first = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            // The process is out of file descriptors, which may be temporary.
            sleep(RETRY_INTERVAL).await;
            continue;
        };
        while handshakes.try_join_next().is_some() {}
        oldest_first.retain(|handshake| !handshake.is_finished());
        if oldest_first.len() == MOST_HANDSHAKES {
            oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        let verified = verified.clone();
        oldest_first.push_back(handshakes.spawn(async move {
            if let Ok(Ok(greeting)) =
                timeout(HANDSHAKE_TIMEOUT, read_greeting(&mut stream, secret)).await
            {
                _ = verified.send((greeting, stream));
            }
        }));
    }
}

async fn read_greeting(stream: &mut TcpStream, secret: Secret) -> io::Result<Greeting> {
    stream.set_nodelay(true)?;
    secret.verify_client(stream).await?;
    Ok(serde_json::from_slice(&read_bytes(stream, GREETING_LIMIT_BYTES).await?)?)
}

/// Connects to another process's listener, and sends the greeting. A crowded listener drops some
/// handshakes, so this tries again for as long as `patience`.
pub(super) async fn connect(
    (host, port): (&str, u16),
    secret: Secret,
    greeting: &Greeting,
    patience: Duration,
) -> io::Result<TcpStream> {
    let attempt = async {
        let mut stream = loop {
            let mut stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            match secret.verify_server(&mut stream).await {
                Err(error) if error.kind() != io::ErrorKind::PermissionDenied => {
                    sleep(RETRY_INTERVAL).await;
                }
                outcome => break outcome.map(|()| stream)?,
            }
        };
        stream.write_all(&framed(&serde_json::to_vec(greeting)?)).await?;
        Ok(stream)
    };
    timeout(patience, attempt).await?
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
            let secret = Secret::fresh();
            let greeting = Greeting::Data([0, 1]);
            let listener = Listener::open(Ipv4Addr::LOCALHOST.into(), secret).await.unwrap();
            let address = ("127.0.0.1", listener.port);
            let connect = async || TcpStream::connect(address).await.unwrap();
            // How many bytes the listener sends before it hangs up.
            let answer = async |mut stream: TcpStream, bytes: &[u8]| {
                stream.write_all(bytes).await.unwrap();
                let mut answer = Vec::new();
                _ = timeout(HANDSHAKE_TIMEOUT / 2, stream.read_to_end(&mut answer)).await.unwrap();
                answer.len()
            };

            let well_formed = framed(&serde_json::to_vec(&greeting).unwrap());
            assert!(answer(connect().await, &well_formed.repeat(9)).await <= 32);
            assert!(Secret::fresh().verify_server(&mut connect().await).await.is_err());
            for frame in [vec![0xff; 8], framed(b"not a greeting")] {
                let mut stream = connect().await;
                secret.verify_server(&mut stream).await.unwrap();
                assert_eq!(answer(stream, &frame).await, 0);
            }
            let mut idle = Vec::new();
            for _ in 0..MOST_HANDSHAKES + 8 {
                idle.push(connect().await);
            }
            assert!(listener.accepted.is_empty());

            let _member =
                super::connect(address, secret, &greeting, HANDSHAKE_TIMEOUT / 2).await.unwrap();
            while listener.accepted.is_empty() {
                sleep(Duration::from_millis(1)).await;
            }
            assert_eq!(Vec::from_iter(listener.accepted.try_iter().map(|x| x.0)), [greeting]);
            assert_eq!(answer(idle.remove(0), &[]).await, 32, "the oldest gave way");
        });
    }
}
