//! The secret of one attempt, and how the two ends of a connection prove that they know it.
//!
//! The secret never crosses the network. Each end sends a random challenge, and answers the other's
//! with an HMAC. So all that is read from a stranger is a fixed number of bytes, which are compared
//! and never parsed.

use std::io::{self, ErrorKind};

use ring::hmac;
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub(super) type Random = [u8; 32];

pub(super) fn random() -> Random {
    generate(&SystemRandom::new()).expect("the system has a source of randomness").expose()
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Secret(Random);

/// Which end answers. This is part of what is signed, so that one end's answer cannot be replayed
/// as the other's.
#[derive(Clone, Copy)]
enum HandshakeSide {
    Server,
    Client,
}

/// The random number that each end has sent. Both answers sign both.
#[derive(Clone, Copy)]
struct Challenges {
    server: Random,
    client: Random,
}

impl Secret {
    pub fn fresh() -> Self {
        Self(random())
    }

    /// The handshake of the end that accepted the connection. A stranger is sent nothing but the
    /// challenge.
    pub async fn verify_client(self, client: &mut TcpStream) -> io::Result<()> {
        let ours = random();
        client.write_all(&ours).await?;
        let theirs = read_block(client).await?;
        let answer = read_block(client).await?;
        let challenges = Challenges { server: ours, client: theirs };
        self.check(HandshakeSide::Client, challenges, answer)?;
        client.write_all(self.answer(HandshakeSide::Server, challenges).as_ref()).await
    }

    /// The handshake of the end that made the connection.
    pub async fn verify_server(self, server: &mut TcpStream) -> io::Result<()> {
        let theirs = read_block(server).await?;
        let ours = random();
        let challenges = Challenges { server: theirs, client: ours };
        let answer = self.answer(HandshakeSide::Client, challenges);
        server.write_all(&[&ours, answer.as_ref()].concat()).await?;
        self.check(HandshakeSide::Server, challenges, read_block(server).await?)
    }

    fn answer(self, side: HandshakeSide, challenges: Challenges) -> hmac::Tag {
        hmac::sign(&self.key(), &signed(side, challenges))
    }

    fn check(self, side: HandshakeSide, challenges: Challenges, answer: Random) -> io::Result<()> {
        hmac::verify(&self.key(), &signed(side, challenges), &answer)
            .map_err(|_| io::Error::new(ErrorKind::PermissionDenied, "it lacks the job's secret"))
    }

    fn key(self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }
}

fn signed(side: HandshakeSide, Challenges { server, client }: Challenges) -> Vec<u8> {
    [&[side as u8][..], &server, &client].concat()
}

async fn read_block(from: &mut TcpStream) -> io::Result<Random> {
    let mut bytes = Random::default();
    from.read_exact(&mut bytes).await.map(|_| bytes)
}
