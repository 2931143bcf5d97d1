//! How a local launcher's stream tells its ranks' output apart: a zero, the rank, a length, and so many bytes.
//! Between frames come the launcher's own lines.

use std::io::{self, BufRead, Read};

use super::screen::{Message, Stream};

const MARK: u8 = 0;

pub fn encode(rank: usize, bytes: &[u8]) -> Vec<u8> {
    [&[MARK][..], &(rank as u32).to_le_bytes(), &(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

/// The next message on a stream of a process of `pod`. It fails at the end.
pub fn decode(reader: &mut impl BufRead, pod: usize, stream: Stream) -> io::Result<Message> {
    let mut bytes = Vec::new();
    loop {
        match reader.fill_buf()?.first().copied() {
            Some(MARK) | None if bytes.is_empty() => break,
            Some(MARK) | None => {}
            Some(b'\n') => reader.consume(1),
            Some(byte) => {
                bytes.push(byte);
                reader.consume(1);
                continue;
            }
        }
        return Ok(Message::Notice(Some(pod), String::from_utf8_lossy(&bytes).into_owned()));
    }
    let (mut rank, mut length) = ([0; 4], [0; 4]);
    [&mut [MARK][..], &mut rank, &mut length].into_iter().try_for_each(|field| reader.read_exact(field))?;
    reader.take(u32::from_le_bytes(length).into()).read_to_end(&mut bytes)?;
    Ok(Message::Output((u32::from_le_bytes(rank) as usize, stream), bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ranks_bytes_are_never_taken_for_the_launchers_own() {
        let stream = [b"own\ncut".to_vec(), encode(300, b"\0a\nb"), b"end".to_vec()].concat();
        let mut reader = &stream[..];
        let next = || match decode(&mut reader, 0, Stream::Err).ok()? {
            Message::Notice(_, line) => Some(line),
            Message::Output((rank, _), bytes) => Some(format!("{rank} {}", bytes.escape_ascii())),
            _ => None,
        };
        assert_eq!(Vec::from_iter(std::iter::from_fn(next)), ["own", "cut", "300 \\x00a\\nb", "end"]);
    }
}
