//! Shows a job's output, for `run`, `submit` and `logs` alike.
//!
//! ```text
//! ranks, pods, progress, debugger ──▶ Console ──▶ one thread: Screen ──▶ stdout, stderr
//! ```

pub mod frames;
pub mod lines;
mod meter;
mod screen;
mod tracebacks;

use std::env;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::thread;
use std::time::{Duration, Instant};

pub use meter::describe;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
pub use screen::{Message, Stream};
use screen::{Screen, Style};
pub use tracebacks::PAUSE;
use tracebacks::Shown;

use crate::{Error, Result, events, say};

/// With so many waiting for a slow reader, the ranks wait too.
const MAX_MESSAGES: usize = 256;

const TICK: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Show only this rank's output, with no prefix
    #[arg(long, value_name = "N")]
    pub rank: Option<usize>,
}

impl OutputArgs {
    pub fn check(&self, ranks: usize) -> Result<()> {
        match self.rank.filter(|&rank| rank >= ranks) {
            Some(rank) => Err(Error::Input(format!("--rank {rank}: the job has ranks 0 to {}", ranks - 1))),
            None => Ok(()),
        }
    }
}

/// Any thread's way to the screen.
#[derive(Clone)]
pub struct Console(SyncSender<Option<Message>>);

impl Console {
    /// It waits while the reader of the output is behind.
    pub fn send(&self, message: Message) {
        _ = self.0.send(Some(message));
    }

    pub fn say(&self, message: impl Display) {
        self.send(Message::Notice(None, format!("shardkeep: {message}")));
    }
}

/// The thread that writes.
pub struct Printer {
    pub console: Console,
    finished: Receiver<Shown>,
}

impl Printer {
    pub fn start(args: &OutputArgs, ranks: usize) -> Result<Self> {
        // With `| tee`, another process writes to the terminal too.
        let is_terminal = io::stdout().is_terminal()
            && io::stderr().is_terminal()
            && env::var_os("TERM").is_none_or(|kind| kind != "dumb");
        let screen = Screen::new(Style {
            has_prefixes: ranks > 1 && args.rank.is_none(),
            only: args.rank,
            is_terminal,
        });
        let ((sender, messages), (finish, finished)) = (mpsc::sync_channel(MAX_MESSAGES), mpsc::channel());
        events::spawn(move || _ = finish.send(print(screen, &messages)))?;
        Ok(Self { console: Console(sender), finished })
    }

    /// Writes all that is left, unless `gives_up` says not to wait for a slow reader, and then `verdict`.
    pub fn finish(self, verdict: Option<String>, mut gives_up: impl FnMut() -> bool) {
        let mut is_told = false;
        let shown = loop {
            is_told = is_told || !matches!(self.console.0.try_send(None), Err(TrySendError::Full(_)));
            match self.finished.try_recv() {
                Err(mpsc::TryRecvError::Empty) if !gives_up() => thread::sleep(POLL),
                shown => break shown.unwrap_or_default(),
            }
        };
        verdict.iter().for_each(|verdict| say(shown.abridge(verdict)));
    }
}

fn print(mut screen: Screen, messages: &Receiver<Option<Message>>) -> Shown {
    let write =
        |writes: Vec<(Stream, Vec<u8>)>| writes.iter().for_each(|(stream, bytes)| stream.write(bytes));
    'open: loop {
        let first = match messages.recv_timeout(TICK) {
            Err(RecvTimeoutError::Disconnected) => break,
            first => first.ok(),
        };
        for message in first.into_iter().chain(messages.try_iter().take(MAX_MESSAGES)) {
            let Some(message) = message else { break 'open };
            screen.handle(message, Instant::now());
        }
        write(screen.poll(Instant::now()));
    }
    let (writes, shown) = screen.finish(Instant::now());
    write(writes);
    shown
}

impl Stream {
    /// Writes `bytes` with no other thread's in between. A job must not fail because nobody reads its output.
    pub fn write(self, bytes: &[u8]) {
        _ = match self {
            Self::Out => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Self::Err => io::stderr().write_all(bytes),
        };
    }
}

/// True once the reader of a pipe has gone, as in `shardkeep run | head`.
pub fn stdout_is_closed() -> bool {
    let stdout = io::stdout();
    let mut fds = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().contains(PollFlags::ERR)
}
