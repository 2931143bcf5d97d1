//! Lends the terminal to the ranks that have called `breakpoint()`, one at a time. See `_debugger.py`.
//!
//! A rank sends its number on a line. Then each zero asks for a line of input, after what pdb has written.

use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{read, retry_on_intr};

use crate::console::{Console, Message};
use crate::{Result, cannot, events};

/// The variable that gives trainers the path of the socket.
pub const VARIABLE: &str = "SHARDKEEP_DEBUGGER";

/// What `breakpoint()` calls.
pub const HOOK: &str = "shardkeep._debugger.set_trace";

/// What a rank sends for pdb's `quit`.
const QUIT: &[u8] = b"\x04\0";

/// A rank whose command takes longer may be waiting for one that is at a breakpoint too, which then gets its turn.
const TURN_TIME: Duration = Duration::from_secs(2);

/// Lets what the rank has printed come before its prompt.
const OUTPUT_TIME: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Debugger {
    terminal: Mutex<()>,
    ranks: AtomicUsize,
    has_quit: AtomicBool,
}

impl Debugger {
    pub fn listen(path: &Path, console: Console) -> Result<Arc<Self>> {
        let listener = UnixListener::bind(path).map_err(cannot("listen for debuggers"))?;
        let debugger = Arc::new(Self::default());
        let shared = debugger.clone();
        events::spawn(move || {
            for rank in listener.incoming().map_while(io::Result::ok) {
                let (debugger, console) = (shared.clone(), console.clone());
                _ = events::spawn(move || {
                    debugger.ranks.fetch_add(1, Ordering::SeqCst);
                    // A rank that is gone is reported by its exit.
                    _ = debugger.serve(&rank, &console);
                    debugger.ranks.fetch_sub(1, Ordering::SeqCst);
                });
            }
        })?;
        Ok(debugger)
    }

    /// Whether any rank is at a breakpoint, or is stepping on from one.
    pub fn is_in_use(&self) -> bool {
        self.ranks.load(Ordering::SeqCst) > 0
    }

    pub fn has_quit(&self) -> bool {
        self.has_quit.load(Ordering::SeqCst)
    }

    fn serve(&self, mut socket: &UnixStream, console: &Console) -> io::Result<()> {
        let (mut reader, mut rank, mut text) = (BufReader::new(socket), String::new(), Vec::new());
        reader.read_line(&mut rank)?;
        let (rank, mut turn) = (rank.trim().parse().map_err(io::Error::other)?, None);
        loop {
            socket.set_read_timeout(turn.as_ref().map(|_| TURN_TIME))?;
            match reader.read_until(0, &mut text) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => turn = None,
                Ok(_) if text == QUIT => {
                    self.has_quit.store(true, Ordering::SeqCst);
                    text.clear();
                }
                Ok(_) if text.pop() == Some(0) => {
                    turn.get_or_insert_with(|| self.terminal.lock().unwrap_or_else(PoisonError::into_inner));
                    thread::sleep(OUTPUT_TIME);
                    if !self.has_quit() {
                        console.send(Message::Debugger(rank, String::from_utf8_lossy(&text).into_owned()));
                        let line = read_line(socket).unwrap_or_default();
                        console.send(Message::Answered {
                            is_echoed: !line.is_empty() && io::stdin().is_terminal(),
                        });
                        // That is pdb's word for the end of its input.
                        socket.write_all(if line.is_empty() { b"EOF\n" } else { &line })?;
                    }
                    text.clear();
                }
                ended => return ended.map(drop),
            }
        }
    }
}

/// A line of stdin, or nothing at its end or if the rank dies. It reads no further, since the rest may be another's.
fn read_line(rank: &UnixStream) -> io::Result<Vec<u8>> {
    let (stdin, mut line, mut byte) = (io::stdin(), Vec::new(), [0]);
    while !line.ends_with(b"\n") {
        let mut fds = [PollFd::new(&stdin, PollFlags::IN), PollFd::new(rank, PollFlags::IN)];
        retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[1].revents().is_empty() {
            return Ok(Vec::new());
        }
        match retry_on_intr(|| read(&stdin, &mut byte))? {
            0 if line.is_empty() => break,
            0 => line.push(b'\n'),
            _ => line.extend(byte),
        }
    }
    Ok(line)
}
