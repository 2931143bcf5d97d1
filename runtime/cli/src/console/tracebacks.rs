//! Recognises a Python traceback that has been shown already, for another rank or before a restart.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const HEADER: &[u8] = b"Traceback (most recent call last):";

/// What follows an exception this closely is the rest of its message, or the next exception of a chain.
pub const PAUSE: Duration = Duration::from_millis(100);

/// How long to wait for a traceback's exception.
const PATIENCE: Duration = Duration::from_secs(5);

const MAX_LINES: usize = 1000;
const MAX_REMEMBERED: usize = 16;

/// A traceback that is being read, with the lines that closely follow it.
pub struct Traceback {
    lines: Vec<Vec<u8>>,
    heard: Instant,
}

impl Traceback {
    /// `None` unless `line` starts one.
    pub fn begin(line: &[u8], now: Instant) -> Option<Self> {
        (line == HEADER).then(|| Self { lines: vec![line.to_vec()], heard: now })
    }

    /// A pod's log mixes stdout in, and such a line may come between a traceback's frames.
    pub fn takes(&self, line: &[u8]) -> bool {
        let name = line.split(|&byte| byte == b':').next().unwrap_or_default();
        let is_name = name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_.<>".contains(byte));
        let is_class = is_name && name.iter().any(|&byte| byte.is_ascii_uppercase() || byte == b'.');
        is_frame(line) || is_class || self.has_exception()
    }

    pub fn push(&mut self, line: Vec<u8>, now: Instant) {
        self.lines.push(line);
        self.heard = now;
    }

    pub fn has_exception(&self) -> bool {
        self.lines.iter().any(|line| !is_frame(line))
    }

    /// Whether it is the start of `whole`, as when its rank was killed while it printed.
    pub fn is_cut_from(&self, whole: &Self) -> bool {
        let is_whole_itself = self.has_exception() && whole.lines.starts_with(&self.lines);
        !is_whole_itself && whole.lines.join(&b'\n').starts_with(&self.lines.join(&b'\n'))
    }

    pub fn is_over(&self, now: Instant) -> bool {
        self.lines.len() >= MAX_LINES
            || now >= self.heard + if self.has_exception() { PAUSE } else { PATIENCE }
    }
}

/// The latest tracebacks that have been shown.
#[derive(Default)]
pub struct Shown(VecDeque<Vec<Vec<u8>>>);

impl Shown {
    /// The exception, if it and its frames have been shown, and the lines that have not.
    /// If it `is_mixed` with the rank's other output, what follows the exception always counts as new.
    pub fn fold(
        &mut self,
        Traceback { mut lines, .. }: Traceback,
        is_mixed: bool,
    ) -> (Option<Vec<u8>>, Vec<Vec<u8>>) {
        let shared = |known: &Vec<Vec<u8>>| known.iter().zip(&lines).take_while(|(a, b)| a == b).count();
        let shared = self.0.iter().map(shared).max().unwrap_or(0);
        // A rank that is killed as it prints has nothing new to say.
        if shared < lines.len() {
            self.0.push_front(lines.clone());
            self.0.truncate(MAX_REMEMBERED);
        }
        let end = (1..shared).rfind(|&at| is_frame(&lines[at - 1]) && !is_frame(&lines[at]));
        let exception = end.map(|at| lines[at].clone());
        let known = match (end, lines[..shared].iter().rposition(|line| !is_frame(line))) {
            (Some(end), _) if is_mixed => end + 1,
            _ if shared == lines.len() => shared,
            (_, last) => last.map_or(0, |last| last + 1),
        };
        (exception, lines.split_off(known))
    }

    /// `message`, without the frames that it quotes of these tracebacks.
    pub fn abridge(&self, message: &str) -> String {
        let is_shown = |line: &[u8]| is_frame(line) && self.0.iter().flatten().any(|known| known == line);
        Vec::from_iter(message.lines().filter(|line| !is_shown(without_torchs_prefix(line.as_bytes()))))
            .join("\n")
    }
}

/// `torch.distributed` starts each line of a traceback with `[rank0]: `.
pub fn without_torchs_prefix(line: &[u8]) -> &[u8] {
    let rest = || {
        let rest = line.strip_prefix(b"[rank")?;
        rest[rest.iter().take_while(|byte| byte.is_ascii_digit()).count()..].strip_prefix(b"]: ")
    };
    rest().unwrap_or(line)
}

fn is_frame(line: &[u8]) -> bool {
    line == HEADER || line.starts_with(b"  ")
}
