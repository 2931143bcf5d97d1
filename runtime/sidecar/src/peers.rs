//! Carries the managers' messages, within the pod and over the control links to others.

use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::net::TcpStream;
use std::sync::mpsc;
use std::thread;

use shardkeep_collective::LinkId;
use shardkeep_core::{Event, Message, Rank};
use shardkeep_protocol::frame::{self, MAX_FRAME_BYTES};

use crate::mailbox::Input;
use crate::pod::Pod;

pub(crate) struct Peers<'a> {
    pod: &'a Pod,
    /// By local and remote rank. Only the local rank's engine writes to each.
    links: BTreeMap<(Rank, Rank), TcpStream>,
    engines: Vec<mpsc::Sender<Input>>,
}

impl<'a> Peers<'a> {
    pub fn new(pod: &'a Pod, links: BTreeMap<LinkId, TcpStream>, engines: Vec<mpsc::Sender<Input>>) -> Self {
        Self {
            pod,
            links: links.into_iter().map(|(id, stream)| ((id.local, id.remote), stream)).collect(),
            engines,
        }
    }

    pub fn send(&self, from: Rank, to: Rank, message: Message) -> io::Result<()> {
        if self.pod.ranks.contains(&to) {
            self.deliver(from, to, message);
            return Ok(());
        }
        match frame::write(&mut self.links.get(&(from, to)).ok_or(io::ErrorKind::InvalidInput)?, &message) {
            // A link that is broken is reported by the thread that reads it.
            Err(error) if error.raw_os_error().is_some() => Ok(()),
            sent => sent,
        }
    }

    /// Reads each link until it ends.
    pub fn listen<'scope>(&'scope self, scope: &'scope thread::Scope<'scope, '_>) {
        for (&(local, remote), stream) in &self.links {
            self.pod.spawn_in(scope, "peer", move || {
                let mut stream = BufReader::new(stream);
                let error = loop {
                    match frame::read(&mut stream, MAX_FRAME_BYTES) {
                        Ok(message) => self.deliver(remote, local, message),
                        Err(error) => break error,
                    }
                };
                self.pod.end_attempt_unless_explained(format!(
                    "rank {local} lost its link to rank {remote} ({error})"
                ));
            });
        }
    }

    fn deliver(&self, from: Rank, to: Rank, message: Message) {
        // An engine is gone only once the attempt is over.
        _ = self.engines[to - self.pod.ranks.start].send(Input::Event(Event::Message(from, message)));
    }
}
