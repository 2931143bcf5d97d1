//! A rank's queue: runs the manager's work in order, on the store and the collective.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use shardkeep_checkpoint::Checkpoint;
use shardkeep_collective::{Collective, Error};
use shardkeep_core::{Buffer, Event, Exchange, Incoming, Lane, Outgoing, Piece, Rank, Snapshot, Span, Work};
use shardkeep_device::{Array, Device, cpu};
use shardkeep_pod::{Failure, reason};

use crate::checkpoint::saver::Saver;
use crate::checkpoint::share::Target;
use crate::mailbox::Input;
use crate::pod::Pod;
use crate::state::stop::Cause;
use crate::store::Store;

/// How often a queue with nothing to do asks whether the launches that it has handed on have failed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) enum Task<D: Device> {
    Adopt(Buffer, Arc<D::Memory>),
    AllocateOnDisk(Buffer, usize),
    Free(Buffer),
    Run(Work),
    /// Work that is done even once the attempt is over.
    Commit(Work),
    Save(Box<Snapshot>),
    /// What a profile calls the next exchange.
    Label(Box<Span>),
}

pub(crate) struct Queue<'a, D: Device> {
    pub pod: &'a Pod,
    pub rank: Rank,
    pub store: &'a mut Store<D>,
    pub saver: &'a mut Saver,
    pub target: &'a Target,
    /// The one that the attempt resumes from, and this rank's slice.
    pub checkpoint: Option<(&'a Checkpoint, usize)>,
    pub engine: mpsc::Sender<Input>,
    pub is_over: &'a AtomicBool,
}

impl<D: Device> Queue<'_, D> {
    /// Until the engine has gone, and its tasks are done.
    pub fn run(mut self, tasks: &mpsc::Receiver<Task<D>>, collective: impl Collective<D>) {
        let served = self.serve(tasks, Some(collective)).and_then(|()| self.saver.drain(self.store));
        if let Err(error) = served {
            self.pod.fail(Failure::runtime(format!("on rank {}, {error}", self.rank)));
        }
    }

    fn serve(
        &mut self,
        tasks: &mpsc::Receiver<Task<D>>,
        mut collective: Option<impl Collective<D>>,
    ) -> io::Result<()> {
        let mut is_whole = true;
        let (recorder, mut label) = (self.pod.recorder(self.rank), None);
        loop {
            let task = match tasks.recv_timeout(self.saver.pause().min(CHECK_INTERVAL)) {
                Ok(task) => task,
                Err(RecvTimeoutError::Timeout) => {
                    self.saver.feed(self.store)?;
                    if let Some(Err(error)) = collective.as_mut().map(Collective::check) {
                        collective = None;
                        self.give_up(&error);
                    }
                    continue;
                }
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            // That also wakes the ranks of this pod that wait for this one.
            collective.take_if(|_| self.is_over.load(Ordering::SeqCst));
            match task {
                Task::Adopt(buffer, memory) => self.store.adopt(buffer, memory),
                Task::AllocateOnDisk(buffer, bytes) => self.store.allocate_on_disk(buffer, bytes)?,
                Task::Free(buffer) => self.store.free(buffer),
                Task::Save(snapshot) if is_whole => self.saver.start(*snapshot, self.target, self.store)?,
                Task::Save(_) => {}
                Task::Label(span) => label = Some(*span),
                Task::Commit(work) => {
                    self.saver.drain(self.store)?;
                    let _timer = recorder.time(|| describe(&work, &mut None));
                    let measured = self.store.run(work)?;
                    if collective.is_some() {
                        self.report(measured);
                    }
                }
                Task::Run(work) => {
                    let changes_state = work.changes_state();
                    if changes_state {
                        self.saver.drain(self.store)?;
                    }
                    let timer = recorder.time(|| describe(&work, &mut label));
                    let performed = collective.as_mut().map(|collective| self.perform(work, collective));
                    // A gather must be seen to end before its chunk is used.
                    drop(timer);
                    match performed {
                        Some(Ok(measured)) => self.report(measured),
                        Some(Err(Error::Device(error))) => {
                            self.give_up_loading(error.downcast()?);
                            collective = None;
                        }
                        Some(Err(error)) => {
                            collective = None;
                            self.give_up(&error);
                        }
                        None => {}
                    }
                    is_whole &= !changes_state || collective.is_some();
                }
            }
        }
    }

    /// Returns what was measured.
    fn perform(&mut self, work: Work, collective: &mut impl Collective<D>) -> Result<Vec<f64>, Error> {
        match work {
            Work::Exchange(exchange) => collective.exchange(&resolve(&exchange, self.store)?)?,
            Work::Launch(launches) => return collective.launch(launches, self.store.in_memory()),
            Work::Load(pieces) => self.load(&pieces)?,
            local => return Ok(self.store.run(local)?),
        }
        Ok(Vec::new())
    }

    fn load(&mut self, pieces: &[Piece]) -> io::Result<()> {
        let (checkpoint, slice) =
            self.checkpoint.ok_or_else(|| io::Error::other("there is no checkpoint"))?;
        let wanted: Vec<_> = pieces.iter().map(|piece| (&*piece.array, piece.range())).collect();
        checkpoint.read(slice, &wanted, |index, start, dtype, bytes| {
            let region = pieces[index].region.slice(start..start + bytes.len() / dtype.bytes());
            self.store.write(&region, dtype, bytes)
        })
    }

    /// Nothing has been committed, so after damage the next attempt can start from an earlier checkpoint.
    fn give_up_loading(&self, error: shardkeep_checkpoint::Error) {
        match (&error, self.checkpoint) {
            (shardkeep_checkpoint::Error::Cancelled, _) => {}
            (shardkeep_checkpoint::Error::Damaged(..), Some((checkpoint, _))) => self.pod.change(|state| {
                state.end_attempt(Cause::Changed(error.to_string()));
                state.damaged.insert(checkpoint.name.clone(), error);
            }),
            _ => self.pod.fail(Failure::new(reason::CHECKPOINT_FAILED, error.to_string())),
        }
    }

    fn give_up(&self, error: &Error) {
        self.pod.end_attempt_unless_explained(format!("on rank {}, {error}", self.rank));
    }

    fn report(&self, measured: Vec<f64>) {
        // The engine is gone once the attempt is over.
        _ = self.engine.send(Input::Event(Event::Done(measured)));
    }
}

/// How a profile shows `work`, if it does.
fn describe(work: &Work, label: &mut Option<Span>) -> Option<Span> {
    let name = match work {
        Work::Exchange(_) | Work::Launch(_) => return label.take(),
        Work::Combine(combines) if combines.is_empty() => return None,
        Work::Combine(_) => "copy",
        Work::Take(_) | Work::Put(_) => "copy rows",
        Work::Scale(_) => "scale",
        Work::Measure(_) => "norm",
        Work::Update(_) => "update",
        Work::Load(_) => "load",
    };
    Some(Span::new(Lane::Kernel, name))
}

fn resolve<D: Device>(exchange: &Exchange, store: &Store<D>) -> io::Result<Exchange<Array<cpu::Memory>>> {
    let send = |send: &Outgoing| Ok(Outgoing { to: send.to, source: store.resolve_on_host(&send.source)? });
    let receive = |&Incoming { from, dtype, ref target, keep }: &Incoming| {
        Ok(Incoming { from, dtype, target: store.resolve_on_host(target)?, keep })
    };
    Ok(Exchange {
        sends: exchange.sends.iter().map(send).collect::<io::Result<_>>()?,
        receives: exchange.receives.iter().map(receive).collect::<io::Result<_>>()?,
    })
}
