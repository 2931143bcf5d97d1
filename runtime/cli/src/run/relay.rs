//! Carries what a local run's processes write to its console.

use std::io::{self, BufReader, PipeWriter};
use std::thread::JoinHandle;

use crate::console::{Console, Stream, frames};
use crate::{Result, cannot, events};

const BUFFER_BYTES: usize = 64 << 10;

pub struct Relay {
    console: Console,
    readers: Vec<JoinHandle<()>>,
}

impl Relay {
    pub fn new(console: Console) -> Self {
        Self { console, readers: Vec::new() }
    }

    /// A stream for one process of `pod`.
    pub fn pipe(&mut self, pod: usize, stream: Stream) -> Result<PipeWriter> {
        let (reader, writer) = io::pipe().map_err(cannot("make a pipe"))?;
        let (mut reader, console) = (BufReader::with_capacity(BUFFER_BYTES, reader), self.console.clone());
        self.readers.retain(|reader| !reader.is_finished());
        self.readers.push(events::spawn(move || {
            while let Ok(message) = frames::decode(&mut reader, pod, stream) {
                console.send(message);
            }
        })?);
        Ok(writer)
    }

    /// Whether every stream has been read to its end.
    pub fn is_drained(&self) -> bool {
        self.readers.iter().all(JoinHandle::is_finished)
    }
}
