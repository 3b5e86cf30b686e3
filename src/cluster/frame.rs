//! Frames: a length, and that many bytes.

use std::io::{self, ErrorKind};

use rkyv::util::AlignedVec;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::archive::Archivable;

pub(super) fn framed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

/// Reads one frame. One that is too long is refused before any memory is allocated for it.
pub(super) async fn read_bytes(
    from: &mut (impl AsyncRead + Unpin),
    limit_bytes: usize,
) -> io::Result<AlignedVec> {
    let length = from.read_u64_le().await?;
    if length > limit_bytes as u64 {
        let what = format!("a frame of {length} bytes is past the limit of {limit_bytes}");
        return Err(io::Error::new(ErrorKind::InvalidData, what));
    }
    let mut bytes = AlignedVec::new();
    bytes.resize(length as usize, 0);
    from.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub async fn read<T: Archivable>(
    from: &mut (impl AsyncRead + Unpin),
    limit_bytes: usize,
) -> io::Result<T> {
    T::decode(&read_bytes(from, limit_bytes).await?).ok_or_else(malformed)
}

pub async fn write(to: &mut (impl AsyncWrite + Unpin), value: &impl Archivable) -> io::Result<()> {
    to.write_all(&framed(&value.encode())).await
}

pub fn malformed() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a frame is malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_from(mut bytes: &[u8]) -> io::Result<Vec<String>> {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(read(&mut bytes, 64))
    }

    #[test]
    fn only_a_whole_sound_frame_within_the_limit_is_read() {
        let words = vec!["a word of some length".to_owned()];
        let sound = framed(&words.encode());
        assert_eq!(read_from(&sound).unwrap(), words);

        let message = |bytes| read_from(bytes).unwrap_err().to_string();
        assert!(message(&[0xff; 8]).contains("past the limit of 64"));
        let garbage = framed(&[0x7f; 16]);
        assert_eq!(message(&garbage), "a frame is malformed");
        assert_eq!(read_from(&sound[..20]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
