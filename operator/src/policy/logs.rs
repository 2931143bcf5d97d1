//! How much is kept of a deleted pod's log. It goes into the cluster's database, so it is bounded for each job.

use k8s_openapi::jiff::Timestamp;
use shardkeep_pod::KeptLog;

/// Half of what a ConfigMap holds.
const MAX_POD_BYTES: usize = 512 << 10;

/// For one pod of each index together.
const MAX_JOB_BYTES: usize = 4 << 20;

/// A pod's log takes the place of the one that is so many generations older.
pub const KEPT_GENERATIONS: u64 = 16;

/// How many lines to ask for, from the end.
pub const MAX_LINES: usize = 10_000;

/// The end of a log that is being read.
pub struct Tail {
    max_bytes: usize,
    bytes: Vec<u8>,
    lines: usize,
    is_cut: bool,
}

impl Tail {
    pub fn new(replicas: u32) -> Self {
        let max_bytes = MAX_POD_BYTES.min(MAX_JOB_BYTES / replicas.max(1) as usize);
        Self { max_bytes, bytes: Vec::new(), lines: 0, is_cut: false }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.lines += bytes.iter().filter(|&&byte| byte == b'\n').count();
        self.bytes.extend_from_slice(bytes);
        if self.bytes.len() > 2 * self.max_bytes {
            self.bytes.drain(..self.bytes.len() - self.max_bytes);
            self.is_cut = true;
        }
    }

    /// `error` is why it was not read to its end.
    pub fn finish(self, error: Option<String>) -> KeptLog {
        let text = String::from_utf8_lossy(&self.bytes);
        let end = &text[text.ceil_char_boundary(text.len().saturating_sub(self.max_bytes))..];
        let is_cut = self.is_cut || end.len() < text.len() || self.lines >= MAX_LINES;
        // Besides the rest of a line that was cut, that is kubelet's word that it has no log.
        let has_time =
            |line: &&str| line.split(' ').next().is_some_and(|time| time.parse::<Timestamp>().is_ok());
        let log: String = end.split_inclusive('\n').filter(has_time).collect();
        let missing = match error {
            Some(error) if log.is_empty() => format!("it could not be read: {error}"),
            Some(error) => format!("its end could not be read: {error}"),
            None if is_cut => format!("only its last {} lines were kept", log.lines().count()),
            None if log.len() < end.len() => "its node had removed some of it already".to_owned(),
            None => String::new(),
        };
        KeptLog { log, missing }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(replicas: u32, bytes: &[u8], times: usize, error: Option<&str>) -> KeptLog {
        let mut tail = Tail::new(replicas);
        (0..times).for_each(|_| tail.push(bytes));
        tail.finish(error.map(Into::into))
    }

    #[test]
    fn a_log_is_kept_whole_or_says_what_is_missing() {
        let line = "2026-01-02T03:04:05.123456789Z é\n";
        assert_eq!(
            kept(2, line.as_bytes(), 3, None),
            KeptLog { log: line.repeat(3), missing: String::new() }
        );
        let cut = kept(1024, line.as_bytes(), 1000, None);
        assert_eq!((cut.log, &*cut.missing), (line.repeat(120), "only its last 120 lines were kept"));
        assert!(
            kept(1, b"2026-01-02T03:04:05Z \xff\xff\xff\xff\xff\xff\n", 99_999, None).log.len()
                <= MAX_POD_BYTES
        );
        assert!(kept(2, b"unable to retrieve container logs", 1, None).missing.contains("removed"));
        assert_eq!(kept(2, b"", 0, Some("no route")).missing, "it could not be read: no route");
    }
}
