//! A trainer's connection to its sidecar.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use shardkeep_core::{Answer, Call, Lane, Request, Span};
use shardkeep_protocol::{Connection, FromTrainer, Recorder, ToTrainer};

use crate::error::{Error, Result, Waiter, unexpected};

/// A signal that went to another thread does not interrupt this one's wait.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct Session {
    /// Times the trainer's waits.
    pub recorder: Recorder,
    connection: Connection,
    waiter: Waiter,
    /// Why the connection is of no further use.
    broken: Option<String>,
}

impl Session {
    pub fn new(connection: Connection, waiter: Waiter) -> Self {
        Self { recorder: Recorder::default(), connection, waiter, broken: None }
    }

    pub fn send(&mut self, message: &FromTrainer) -> Result<()> {
        if let Some(why) = &self.broken {
            return Err(Error::Failed(why.clone()));
        }
        let Err(error) = self.connection.send(message) else { return Ok(()) };
        if error.kind() == io::ErrorKind::BrokenPipe {
            // The sidecar may have said why it hung up.
            self.receive()?;
        }
        Err(self.lose(&error))
    }

    pub fn tell(&mut self, request: Request) -> Result<()> {
        self.send(&FromTrainer::Request(request))
    }

    pub fn ask(&mut self, request: Request) -> Result<Answer> {
        let _timer = self.recorder.time(|| describe(&request));
        self.tell(request)?;
        match self.receive()? {
            ToTrainer::Answer(answer) => Ok(answer),
            other => Err(unexpected(&other)),
        }
    }

    pub fn receive(&mut self) -> Result<ToTrainer> {
        let connection = &self.connection;
        let received = match wait(self.waiter, || connection.is_readable(SIGNAL_CHECK_INTERVAL)) {
            Ok(readable) => readable.and_then(|()| connection.receive()),
            Err(interruption) => {
                self.broken =
                    Some("an earlier call into shardkeep was interrupted, so its outcome is unknown".into());
                return Err(interruption);
            }
        };
        match received.map_err(|error| self.lose(&error))? {
            ToTrainer::Failed(failure) => Err(self.fail(failure.to_string())),
            message => Ok(message),
        }
    }

    pub fn receive_fd(&mut self) -> Result<OwnedFd> {
        self.connection.receive_fd().map_err(|error| self.lose(&error))
    }

    /// Waits for something other than the sidecar.
    pub fn wait_until(&self, is_done: impl FnMut() -> io::Result<bool> + Send) -> Result<()> {
        let _timer = self.recorder.time(|| Span::new(Lane::Wait, "gpu"));
        Ok(wait(self.waiter, is_done)??)
    }

    fn lose(&mut self, error: &io::Error) -> Error {
        self.fail(format!("lost the connection to the sidecar ({error})"))
    }

    fn fail(&mut self, why: String) -> Error {
        Error::Failed(self.broken.insert(why).clone())
    }
}

/// How a profile shows the wait for an answer.
fn describe(request: &Request) -> Span {
    let (name, chunk) = match request {
        Request::Need(chunks) => ("weights", chunks.first().copied()),
        Request::Open(chunk) => ("gradient buffer", Some(*chunk)),
        Request::AwaitReduces => ("gradient buffer", None),
        Request::Meet(Call::Clip { .. }, _) => ("clip", None),
        Request::Meet(Call::Step(_) | Call::BeginStep { .. }, _) | Request::Custom(_) => ("step", None),
        Request::Meet(..) => ("meeting", None),
        Request::Read(_) => ("read", None),
        Request::AwaitPull(_) => ("pull", None),
        _ => ("sidecar", None),
    };
    Span { chunk, ..Span::new(Lane::Wait, name) }
}

/// Repeats `is_done` until it says so or fails. The outer error is an interruption.
fn wait(waiter: Waiter, mut is_done: impl FnMut() -> io::Result<bool> + Send) -> Result<io::Result<()>> {
    let mut result = Ok(false);
    while let Ok(false) = result {
        let mut attempt = || {
            result = is_done();
            !matches!(result, Ok(false))
        };
        waiter(&mut attempt).map_err(Error::Interrupted)?;
    }
    Ok(result.map(drop))
}
