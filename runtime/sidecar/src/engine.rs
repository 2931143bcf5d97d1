//! A rank's engine: feeds its chunk manager with events, and does what the manager asks.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use shardkeep_core::{Action, Answer, Buffer, Error, Event, Manager, Rank, Request, Retained, SlabId, Tier};
use shardkeep_device::cpu::{self, PinTable};
use shardkeep_device::{Device, Rights};
use shardkeep_pod::{Failure, reason};
use shardkeep_protocol::{Connection, FromTrainer, ToTrainer};

use crate::logged::Logged;
use crate::mailbox::Input;
use crate::peers::Peers;
use crate::pod::Pod;
use crate::queue::Task;
use crate::state::stop::Cause;

pub(crate) struct Engine<'a, D: Device> {
    pod: &'a Pod,
    peers: &'a Peers<'a>,
    rank: Rank,
    manager: Manager,
    device: D,
    queue: mpsc::Sender<Task<D>>,
    table: (PinTable, OwnedFd),
    /// What to tell a trainer that asks for each.
    slabs: BTreeMap<SlabId, (ToTrainer, OwnedFd)>,
    trainer: Option<Arc<Connection>>,
    /// The first process to make a good request is the trainer for good: only it knows what its tensors' numbers mean.
    is_claimed: bool,
    is_computing: bool,
    logged: Logged,
    waiting: Option<&'static str>,
    is_restored: bool,
    /// The size of the state when its room for a hand-over was last worked out.
    checked_bytes: Option<u64>,
    started: Instant,
}

impl<'a, D: Device> Engine<'a, D> {
    pub fn new(
        pod: &'a Pod,
        rank: Rank,
        manager: Manager,
        device: D,
        queue: mpsc::Sender<Task<D>>,
        peers: &'a Peers<'a>,
    ) -> io::Result<Self> {
        Ok(Self {
            pod,
            peers,
            rank,
            manager,
            device,
            queue,
            table: PinTable::create()?,
            slabs: BTreeMap::new(),
            trainer: None,
            is_claimed: false,
            is_computing: false,
            logged: Logged::default(),
            waiting: None,
            is_restored: false,
            checked_bytes: None,
            started: Instant::now(),
        })
    }

    /// Until the attempt is over.
    pub fn run(mut self, inbox: &mpsc::Receiver<Input>) -> Retained {
        let last_word = self.serve(inbox).unwrap_or_else(|failure| {
            match failure.reason.as_str() {
                reason::UNEVEN_STEPS | reason::MODEL_MISMATCH => {
                    self.pod.end_attempt(Cause::Failed(failure.clone()))
                }
                _ => self.pod.fail(failure.clone()),
            }
            Some(failure)
        });
        while let Some(action) = self.manager.poll() {
            if let Action::Commit(work) = action {
                self.enqueue(Task::Commit(work));
            }
        }
        if let Some(failure) = last_word {
            self.tell(&ToTrainer::Failed(failure), None);
        }
        self.record(false);
        self.pod.set_waiting(self.rank, None);
        self.manager.into_retained()
    }

    fn serve(&mut self, inbox: &mpsc::Receiver<Input>) -> Result<Option<Failure>, Failure> {
        loop {
            self.act()?;
            match self.next(inbox) {
                Input::End(last_word) => return Ok(last_word),
                input => self.take(input)?,
            }
        }
    }

    fn next(&self, inbox: &mpsc::Receiver<Input>) -> Input {
        let timeout =
            self.manager.alarm().map_or(Duration::MAX, |at| at.saturating_sub(self.started.elapsed()));
        // The peers hold a sender, so the only error is the timeout.
        inbox.recv_timeout(timeout).unwrap_or(Input::Event(Event::Alarm))
    }

    fn take(&mut self, input: Input) -> Result<(), Failure> {
        match input {
            Input::Event(event) => self.handle(event)?,
            Input::Attach(trainer) => self.attach(trainer),
            Input::Trainer(from, _) | Input::Detach(from)
                if !self.trainer.as_ref().is_some_and(|known| Arc::ptr_eq(known, &from)) => {}
            Input::Detach(_) => self.trainer = None,
            Input::Trainer(_, FromTrainer::Request(request)) => {
                if matches!(request, Request::Need(_)) && !std::mem::replace(&mut self.is_computing, true) {
                    self.pod.state().note_progress();
                }
                self.logged.has_gradients |= matches!(request, Request::Offer(..));
                self.handle(Event::Request(request))?;
                self.is_claimed |= self.trainer.is_some();
            }
            Input::Trainer(_, FromTrainer::Fail(failure)) => self.pod.end_attempt(Cause::Failed(failure)),
            Input::Trainer(_, FromTrainer::Unpinned) => self.handle(Event::Alarm)?,
            Input::Trainer(_, FromTrainer::Log(_) | FromTrainer::Done(_))
                if self.rank != self.pod.ranks.start => {}
            Input::Trainer(_, FromTrainer::Log(metrics)) => {
                let mut state = self.pod.state();
                for (name, value) in metrics {
                    self.logged
                        .step_of(&name)
                        .into_iter()
                        .for_each(|step| state.status.log(step, &name, value));
                }
            }
            Input::Trainer(_, FromTrainer::Done(share)) => self.pod.state().status.set_done(share),
            Input::Trainer(_, FromTrainer::Record(is_on)) => self.record(is_on),
            Input::Trainer(_, FromTrainer::TakeRecorded) => {
                self.tell(&ToTrainer::Recorded(self.pod.recorder(self.rank).take()), None);
            }
            Input::Trainer(_, FromTrainer::Map(slab)) => match self.slabs.get(&slab) {
                Some((kind, fd)) => self.tell(kind, Some(fd.as_fd())),
                None => self.dismiss(&Error::BadRequest("no such slab")),
            },
            Input::End(_) => {}
        }
        Ok(())
    }

    fn attach(&mut self, trainer: Arc<Connection>) {
        if self.trainer.is_some() || self.is_claimed {
            let message =
                format!("another process is or was the trainer of rank {}; only one can be", self.rank);
            return refuse(&trainer, message);
        }
        self.trainer = Some(trainer);
        self.logged = Logged::new(self.manager.clock().step);
        let welcome = ToTrainer::Welcome { clock: self.manager.clock(), has_gpu: self.pod.config.has_gpu };
        self.tell(&welcome, Some(self.table.1.as_fd()));
    }

    fn record(&mut self, is_on: bool) {
        self.manager.set_profiled(is_on);
        self.pod.recorder(self.rank).set(is_on);
    }

    fn handle(&mut self, event: Event) -> Result<(), Failure> {
        self.manager.save_every(self.pod.save_period.load(Ordering::Relaxed));
        match self.manager.handle(event, self.started.elapsed(), self.table.0.pins()) {
            Err(error @ Error::BadRequest(_)) => self.dismiss(&error),
            handled => handled.map_err(|error| failure(&error))?,
        }
        Ok(())
    }

    fn act(&mut self) -> Result<(), Failure> {
        let rank = self.rank;
        while let Some(action) = self.manager.poll() {
            match action {
                Action::Allocate(buffer, bytes) => self.allocate(buffer, bytes).map_err(|error| {
                    Failure::runtime(format!(
                        "rank {rank} cannot allocate {bytes} bytes ({error}); offload state, add replicas or \
                         lower chunks.cacheSize"
                    ))
                })?,
                Action::Free(buffer) => {
                    self.slabs.retain(|&slab, _| Buffer::Slab(slab) != buffer);
                    self.enqueue(Task::Free(buffer));
                }
                Action::Run(work) => self.enqueue(Task::Run(work)),
                Action::Commit(work) => self.enqueue(Task::Commit(work)),
                Action::Label(span) => self.enqueue(Task::Label(span)),
                Action::Committed(clock) => {
                    self.check_handover();
                    self.pod.change(|state| state.commit(clock));
                }
                Action::Save(snapshot) => self.enqueue(Task::Save(Box::new(snapshot))),
                Action::Send(to, message) => self.peers.send(rank, to, message).map_err(|error| {
                    Failure::runtime(format!("rank {rank} cannot tell rank {to}: {error}"))
                })?,
                Action::Answer(answer) => {
                    self.note(&answer);
                    self.tell(&ToTrainer::Answer(answer), None);
                }
                Action::Finish => self.pod.change(|state| state.trainers_finished(&self.pod.config)),
            }
        }
        if !self.is_restored && self.manager.is_restored() {
            self.is_restored = true;
            self.pod.change(|state| state.restored_ranks += 1);
        }
        if self.waiting != self.manager.waiting() {
            self.waiting = self.manager.waiting();
            self.pod.set_waiting(
                rank,
                self.waiting.map(|doing| format!("rank {rank} {doing}, and waits for other ranks")),
            );
        }
        Ok(())
    }

    fn note(&mut self, answer: &Answer) {
        if let Answer::Stepped(clock) = answer {
            self.logged.stepped(clock.step);
        }
        if matches!(answer, Answer::Registered(_) | Answer::Stepped(_)) {
            self.pod.record_plan(self.rank, self.manager.plan());
        }
        let mut state = self.pod.state();
        state.status.stats.insert(self.rank, self.manager.counters());
        state.has_model |= matches!(answer, Answer::Registered(_));
        state.has_table |= matches!(answer, Answer::Table(_));
        // Loading a large model may take longer than any step.
        if !self.is_computing && state.has_model {
            state.note_progress();
        }
    }

    /// The operator refuses evictions unless the pods have room for each other's state.
    fn check_handover(&mut self) {
        let bytes = self.manager.counters().state_bytes;
        if self.checked_bytes.replace(bytes) != Some(bytes) {
            let Some(roster) = self.pod.state().roster().cloned() else { return };
            let has_room = self.manager.can_hand_over(&roster.nodes);
            self.pod.state().status.can_hand_over.insert(self.rank, has_room);
        }
    }

    fn allocate(&mut self, buffer: Buffer, bytes: usize) -> io::Result<()> {
        let task = match (buffer, self.pod.config.tier(buffer)) {
            (_, Tier::Disk) => Task::AllocateOnDisk(buffer, bytes),
            (Buffer::Slab(slab), Tier::Gpu) => {
                let (memory, fd) = self.device.share(bytes)?;
                self.slabs.insert(slab, (ToTrainer::GpuSlab(bytes), fd));
                Task::Adopt(buffer, Arc::new(memory))
            }
            (Buffer::Slab(slab), Tier::Host) => {
                let (memory, fd) = cpu::Memory::shared(bytes)?;
                self.slabs.insert(slab, (ToTrainer::HostSlab, fd));
                Task::Adopt(buffer, self.device.adopt(Arc::new(memory)))
            }
            _ if self.pod.config.is_mapped(buffer) => {
                let rights = if self.pod.config.is_writable(buffer) { Rights::Write } else { Rights::Read };
                Task::Adopt(buffer, Arc::new(self.device.allocate_mappable(bytes, rights)?))
            }
            (_, Tier::Gpu) => Task::Adopt(buffer, Arc::new(self.device.allocate(bytes)?)),
            (_, Tier::Host) => Task::Adopt(buffer, self.device.adopt(Arc::new(cpu::Memory::private(bytes)?))),
        };
        self.enqueue(task);
        Ok(())
    }

    fn enqueue(&self, task: Task<D>) {
        // A queue that has stopped has failed the job.
        _ = self.queue.send(task);
    }

    /// If the trainer cannot be told, its connection is closed. It is for the launcher to say how it ended.
    fn tell(&self, message: &ToTrainer, fd: Option<BorrowedFd<'_>>) {
        if let Some(trainer) = &self.trainer
            && trainer.send(message).and_then(|()| fd.map_or(Ok(()), |fd| trainer.send_fd(fd))).is_err()
        {
            trainer.close();
        }
    }

    /// What the trainer has already sent is dropped too: a step behind a refused offer would lack its gradients.
    fn dismiss(&mut self, error: &Error) {
        if let Some(trainer) = self.trainer.take() {
            refuse(&trainer, error.to_string());
        }
    }
}

pub(crate) fn failure(error: &Error) -> Failure {
    let reason = match error {
        Error::BadRequest(_) | Error::BadMessage(_) | Error::Limit(_) => reason::RUNTIME_FAILED,
        Error::DoesNotFit(_) => reason::DOES_NOT_FIT,
        Error::ModelMismatch(_) => reason::MODEL_MISMATCH,
        Error::UnevenSteps(_) => reason::UNEVEN_STEPS,
    };
    Failure::new(reason, error.to_string())
}

/// Says why, and hangs up. The job goes on.
fn refuse(connection: &Connection, message: String) {
    tracing::warn!("refused a trainer: {message}");
    _ = connection.send(&ToTrainer::Failed(Failure::new(reason::TRAINER_FAILED, message)));
    connection.close();
}
