//! Cuts one rank's stream into lines, as a terminal would show them.

use std::mem;
use std::time::{Duration, Instant};

/// A log has no place for a line that keeps changing, so it gets what there is of one this often.
const CUT_INTERVAL: Duration = Duration::from_secs(10);

const MAX_LINE_BYTES: usize = 16 << 20;

/// With this tqdm returns from an inner bar, and with a newline it goes there again.
const CURSOR_UP: &[u8] = b"\x1b[A";

#[derive(Default)]
pub struct Lines {
    rest: Vec<u8>,
    /// When `rest` began.
    since: Option<Instant>,
    was_cut: bool,
}

impl Lines {
    /// The lines that `bytes` finish, without their newlines.
    pub fn push(&mut self, bytes: &[u8], now: Instant) -> Vec<Vec<u8>> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let text = piece.strip_suffix(b"\n");
            self.since.get_or_insert(now);
            self.rest.extend_from_slice(text.unwrap_or(piece));
            if text.is_some() && self.rest.ends_with(CURSOR_UP) {
                self.rest.truncate(self.rest.len() - CURSOR_UP.len());
            } else if text.is_some() {
                let (was_cut, line) = (mem::take(&mut self.was_cut), self.take());
                lines.extend((!was_cut || !line.is_empty()).then_some(line));
            } else if self.rest.len() > MAX_LINE_BYTES {
                lines.extend(self.cut());
            }
        }
        lines
    }

    /// The line that has yet to end.
    pub fn unfinished(&self) -> &[u8] {
        let mut drawn = self.rest.rsplit(|&byte| byte == b'\r').map(|mut text| {
            while let Some(shorter) = text.strip_suffix(CURSOR_UP) {
                text = shorter;
            }
            text
        });
        drawn.find(|text| !text.is_empty()).unwrap_or_default()
    }

    /// Ends that line, if it has been waited for long enough.
    pub fn cut_if_overdue(&mut self, now: Instant) -> Option<Vec<u8>> {
        self.since.filter(|&since| now >= since + CUT_INTERVAL).and_then(|_| self.cut())
    }

    /// Ends that line, and returns it unless it is blank.
    pub fn cut(&mut self) -> Option<Vec<u8>> {
        self.was_cut = true;
        Some(self.take()).filter(|line| !line.trim_ascii().is_empty())
    }

    fn take(&mut self) -> Vec<u8> {
        let line = self.unfinished().to_vec();
        self.rest.clear();
        self.since = None;
        line
    }
}

/// What starts each line of these ranks.
pub fn prefix(ranks: impl std::fmt::Display) -> String {
    format!("[rank {ranks}] ")
}

/// The rank that a line's [`prefix`] names, and the rest of the line.
pub fn split_prefix(line: &[u8]) -> Option<(usize, &[u8])> {
    let rest = line.strip_prefix(b"[rank ")?;
    let (digits, rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    Some((str::from_utf8(digits).ok()?.parse().ok()?, rest.strip_prefix(b"] ")?))
}

/// Drops colours, cursor movements and other control characters.
pub fn plain(line: &str) -> String {
    anstream::adapter::strip_str(line)
        .flat_map(str::chars)
        .filter(|&c| c == '\t' || !c.is_control())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_one_line_however_often_it_is_drawn() {
        let (mut lines, now) = (Lines::default(), Instant::now());
        assert_eq!(lines.push(b"a\r\n\n\r 1%\r50%", now), [&b"a"[..], b""]);
        assert_eq!(lines.unfinished(), b"50%");
        assert_eq!(lines.push(b"\n\rinner 1\x1b[A\n\rinner 2\x1b[A", now), [b"50%"]);
        assert_eq!(lines.cut_if_overdue(now), None);
        assert_eq!(lines.cut_if_overdue(now + CUT_INTERVAL).unwrap(), b"inner 2");
        assert_eq!(lines.push(b"\n\xff\n", now), [b"\xff"]);
    }

    #[test]
    fn a_prefix_is_read_back() {
        assert_eq!(
            split_prefix(format!("{}[rank 3] a", prefix(12)).as_bytes()),
            Some((12, &b"[rank 3] a"[..]))
        );
        assert_eq!(split_prefix(b"[rank x] a"), None);
    }
}
