//! A trainer's end of the protocol. It knows nothing of Python or PyTorch.

mod error;
mod fences;
mod gpu;
mod session;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use error::{Error, Interruption, Result, Waiter, unexpected};
use shardkeep_core::{
    Answer, Borrowed, Borrower, Call, ChunkId, Clock, Extent, IdSet, LoopState, Outbox, PUSHES, Place,
    Request, SlabId, Slot, Started, TensorId,
};
use shardkeep_device::cpu::{self, PinTable};
use shardkeep_device::cuda::{Memory, StreamHandle, Vram};
use shardkeep_protocol::{Connection, FromTrainer, Hello, Identity, Recorded, ToTrainer};

use self::fences::{Deferred, Fences};
use self::gpu::Gpu;
use self::session::Session;

/// How long a wait for a fence sleeps between polls.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// The one client of a rank.
pub struct Client {
    session: Session,
    table: PinTable,
    borrower: Borrower,
    outbox: Outbox,
    fences: Fences,
    gpu: Option<Gpu>,
    slabs: BTreeMap<SlabId, Arc<Memory>>,
    clock: Clock,
    /// As the sidecar has it.
    loop_state: LoopState,
}

impl Client {
    /// Connects to a sidecar. `open` makes each of the connections to it.
    pub fn connect(
        open: impl Fn(Hello) -> Result<Connection>,
        local_rank: usize,
        waiter: Waiter,
    ) -> Result<Self> {
        let mut session = Session::new(open(Hello::Trainer(local_rank))?, waiter);
        let (clock, has_gpu) = match session.receive()? {
            ToTrainer::Welcome { clock, has_gpu } => (clock, has_gpu),
            other => return Err(unexpected(&other)),
        };
        let table = PinTable::open(&session.receive_fd()?)?;
        let identity = has_gpu.then(|| Ok::<Identity, Error>(open(Hello::Visitor(local_rank))?.receive()?));
        let gpu = identity.transpose()?.and_then(|identity| identity.gpu);
        Ok(Self {
            session,
            table,
            borrower: Borrower::default(),
            outbox: Outbox::default(),
            fences: Fences::default(),
            gpu: gpu.map(|gpu| Gpu::open(gpu, open(Hello::Nccl(local_rank))?)).transpose()?,
            slabs: BTreeMap::new(),
            clock,
            loop_state: LoopState::default(),
        })
    }

    /// How far training has come.
    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// A slab. It stays mapped for good, except that [`PUSHES`] goes at the next meeting.
    pub fn map(&mut self, slab: SlabId) -> Result<Arc<Memory>> {
        if let Some(memory) = self.slabs.get(&slab) {
            return Ok(memory.clone());
        }
        self.session.send(&FromTrainer::Map(slab))?;
        let memory = match (self.session.receive()?, &self.gpu) {
            (ToTrainer::HostSlab, _) => {
                let memory = cpu::Memory::open(&self.session.receive_fd()?)?;
                // Locking a slab that lasts for one commit would cost more than it saves.
                self.gpu
                    .iter()
                    .filter(|_| slab != PUSHES)
                    .try_for_each(|gpu| gpu.context.page_lock(&memory))?;
                Memory::Host(Arc::new(memory))
            }
            (ToTrainer::GpuSlab(bytes), Some(gpu)) => {
                Memory::Gpu(Vram::open(gpu.context, self.session.receive_fd()?, bytes)?)
            }
            (other, _) => return Err(unexpected(&other)),
        };
        Ok(self.slabs.entry(slab).or_insert(Arc::new(memory)).clone())
    }

    /// Pins the chunks, for kernels on `stream`. If they are all in the cache, that needs no answer from the sidecar.
    pub fn borrow(&mut self, chunks: &[ChunkId], stream: StreamHandle) -> Result<Vec<Place>> {
        self.gpu.iter().try_for_each(|gpu| gpu.refuse_capture(stream))?;
        let places = loop {
            match self.borrower.borrow(chunks, self.table.pins()) {
                Borrowed::Hit(places, news) => {
                    news.map_or(Ok(()), |news| self.session.tell(news))?;
                    break places;
                }
                // Asked now, the sidecar would find the blocks behind a fence pinned, and allocate another.
                Borrowed::Miss(_) if self.await_fence()? => {}
                Borrowed::Miss(need) => {
                    self.borrower.used(chunks);
                    match self.session.ask(need)? {
                        Answer::Lent(places) => break places,
                        other => return Err(unexpected(&other)),
                    }
                }
            }
        };
        if let Some(gpu) = &mut self.gpu {
            let blocks =
                chunks.iter().zip(&places).map(|(&chunk, &place)| self.borrower.extent(chunk, place));
            gpu.before_reading(chunks, &Vec::from_iter(blocks), stream)?;
        }
        Ok(places)
    }

    /// Unpins the chunks, whose last kernels are in `stream`.
    pub fn release(&mut self, chunks: Vec<ChunkId>, stream: StreamHandle) -> Result<()> {
        self.gpu.iter().try_for_each(|gpu| gpu.after_reading(&chunks, stream))?;
        self.defer(Deferred::Unpin(chunks))
    }

    /// Says that `stream` may now be waiting for other ranks, in a collective of the script's own.
    pub fn fence(&mut self, stream: StreamHandle) -> Result<()> {
        let event = self.gpu.as_ref().map(|gpu| gpu.streams.record(stream)).transpose()?;
        event.map_or(Ok(()), |event| self.defer(Deferred::Fence(event)))
    }

    /// Where kernels on `stream` put the gradient of `tensor`.
    pub fn gradient_slot(&mut self, tensor: TensorId, stream: StreamHandle) -> Result<Slot> {
        self.gpu.iter().try_for_each(|gpu| gpu.refuse_capture(stream))?;
        let slot = self.outbox.slot(tensor).map_or_else(|| self.open_buffer(tensor), Ok)?;
        if let Some(gpu) = &self.gpu {
            gpu.streams.before_operator(stream, self.buffer_of(tensor).as_slice())?;
        }
        Ok(slot)
    }

    /// The kernels that put the gradient of `tensor` in its slot are in `stream`.
    pub fn gradient_written(&mut self, tensor: TensorId, stream: StreamHandle) -> Result<()> {
        if let Some(gpu) = &self.gpu {
            gpu.streams.after_operator(stream, self.buffer_of(tensor).as_slice())?;
        }
        self.outbox.written(tensor).map_or(Ok(()), |offer| self.defer(Deferred::Offer(offer)))
    }

    /// Offers every gradient that is still here, and releases every block.
    pub fn flush(&mut self) -> Result<()> {
        while let Some(offer) = self.outbox.flush() {
            self.defer(Deferred::Offer(offer))?;
        }
        while self.await_fence()? {}
        Ok(())
    }

    /// The same, after which `stream` waits for the reduces. The script's next collective then overlaps none.
    pub fn end_backward(&mut self, stream: StreamHandle) -> Result<()> {
        self.flush()?;
        let Some(gpu) = &self.gpu else { return Ok(()) };
        self.session.ask(Request::AwaitReduces)?;
        Ok(gpu.streams.join(stream)?)
    }

    /// Drops the gradients that these tensors have so far.
    pub fn discard(&mut self, tensors: IdSet) -> Result<()> {
        self.flush()?;
        self.session.tell(Request::Discard(tensors))
    }

    /// Makes a call that takes every rank.
    pub fn meet(&mut self, call: Call, started: Vec<Started>) -> Result<Answer> {
        // A backward pass that raised has not flushed.
        self.flush()?;
        self.borrower.used(&[]);
        let room =
            self.gpu.as_mut().filter(|_| matches!(call, Call::Step(_))).and_then(|gpu| gpu.room_bytes.take());
        room.map_or(Ok(()), |bytes| self.session.tell(Request::Room(bytes)))?;
        self.slabs.remove(&PUSHES);
        let answer = self.session.ask(Request::Meet(call, started))?;
        match &answer {
            Answer::Registered(positions) => {
                self.borrower.register(positions);
                self.outbox.register(positions);
                if let Some(gpu) = &mut self.gpu {
                    gpu.room_bytes = Some(gpu.context.free_bytes()?);
                }
            }
            Answer::Stepped(clock) => self.clock = *clock,
            _ => {}
        }
        Ok(answer)
    }

    /// Sets the loop state that goes with the next step, or the next end of an iteration.
    pub fn note(&mut self, state: &[u8]) -> Result<()> {
        if state.len() > LoopState::MAX_BYTES {
            return Err(Error::Failed(format!(
                "the model's buffers and the objects given to resumable() take {} bytes, and a step can keep {}; \
                 shard large models, and register constant buffers with persistent=False",
                state.len(),
                LoopState::MAX_BYTES
            )));
        }
        self.loop_state.replace(state).into_iter().try_for_each(|note| self.session.tell(Request::Note(note)))
    }

    /// The loop state to go on from. That of a new job is empty.
    pub fn recall(&mut self) -> Result<Vec<u8>> {
        let mut state = Vec::new();
        for page in 0.. {
            match self.session.ask(Request::Recall(page))? {
                Answer::Recalled(Some(note)) => state.extend_from_slice(&note.bytes),
                Answer::Recalled(None) => break,
                other => return Err(unexpected(&other)),
            }
        }
        Ok(state)
    }

    /// Makes a request that has an answer, and is not about chunks or gradients.
    pub fn ask(&mut self, request: Request) -> Result<Answer> {
        self.session.ask(request)
    }

    /// Sends a message that has no answer.
    pub fn send(&mut self, message: &FromTrainer) -> Result<()> {
        self.session.send(message)
    }

    /// Starts or stops timing this trainer's waits and its sidecar's work.
    pub fn record(&mut self, is_on: bool) -> Result<()> {
        self.session.recorder.set(is_on);
        self.session.send(&FromTrainer::Record(is_on))
    }

    /// Sends a message, and waits for the reply.
    pub fn call(&mut self, message: &FromTrainer) -> Result<ToTrainer> {
        self.session.send(message)?;
        self.session.receive()
    }

    /// Takes what both have recorded so far.
    pub fn take_recorded(&mut self) -> Result<[Recorded; 2]> {
        match self.call(&FromTrainer::TakeRecorded)? {
            ToTrainer::Recorded(recorded) => Ok([self.session.recorder.take(), recorded]),
            other => Err(unexpected(&other)),
        }
    }

    /// Call it before the process exits. Other ranks may count on its NCCL thread until they have been told.
    ///
    /// The communicators are left to the exit. An abort would wait for the machine's other ranks to abort theirs,
    /// and those may be waiting to hear that this one has crashed.
    pub fn leave(&mut self) -> Result<()> {
        if self.gpu.is_none() {
            return Ok(());
        }
        // So are the slabs, which the script's last kernels may still be reading.
        std::mem::forget(self.slabs.clone());
        self.session.ask(Request::Leave).map(drop)
    }

    fn open_buffer(&mut self, tensor: TensorId) -> Result<Slot> {
        let chunk = self.outbox.chunk_of(tensor).ok_or_else(|| Error::Failed("no such tensor".into()))?;
        self.outbox.make_room().map_or(Ok(()), |offer| self.defer(Deferred::Offer(offer)))?;
        // One offer may wait behind a fence, so that the GPU has work meanwhile. Each further one takes another buffer.
        while !self.may_open(chunk) && self.await_fence()? {}
        self.gpu.iter_mut().try_for_each(Gpu::measure_room)?;
        match self.session.ask(Request::Open(chunk))? {
            Answer::Lent(places) if places.len() == 1 => {
                self.outbox.opened(chunk, places[0]);
                Ok(Slot { place: places[0], occupied: false })
            }
            other => Err(unexpected(&other)),
        }
    }

    fn buffer_of(&self, tensor: TensorId) -> Option<Extent> {
        Some(self.borrower.extent(self.outbox.chunk_of(tensor)?, self.outbox.slot(tensor)?.place))
    }

    fn may_open(&self, chunk: ChunkId) -> bool {
        let mut lagging = self.fences.actions().filter_map(|action| match action {
            Deferred::Offer(Request::Offer(offered, _)) => Some(*offered),
            _ => None,
        });
        lagging.next() != Some(chunk) && lagging.next().is_none()
    }

    /// Waits for the oldest fence and does what is then due, unless nothing is put off.
    fn await_fence(&mut self) -> Result<bool> {
        if self.fences.actions().next().is_none() {
            return Ok(false);
        }
        let fences = &self.fences;
        self.session.wait_until(|| {
            fences.is_due().inspect(|&is_due| thread::sleep(POLL_INTERVAL * u32::from(!is_due)))
        })?;
        self.run_due().map(|()| true)
    }

    fn defer(&mut self, deferred: Deferred) -> Result<()> {
        self.fences.push(deferred);
        self.run_due()
    }

    fn run_due(&mut self) -> Result<()> {
        let mut has_freed = false;
        while let Some(action) = self.fences.pop_due()? {
            match action {
                Deferred::Fence(_) => {}
                Deferred::Offer(offer) => self.session.tell(offer)?,
                Deferred::Unpin(chunks) => {
                    has_freed |= !self.borrower.is_current(&chunks);
                    chunks.into_iter().for_each(|chunk| self.table.pins().unpin(chunk));
                }
            }
        }
        // The sidecar heard of the later chunks while these were still pinned, and may now prefetch.
        if has_freed { self.session.send(&FromTrainer::Unpinned) } else { Ok(()) }
    }
}

/// Opens a connection to the sidecar at `socket`.
pub fn dial(socket: &Path, hello: Hello) -> Result<Connection> {
    let connection = UnixStream::connect(socket).and_then(|stream| Connection::open(stream, hello));
    connection
        .map_err(|error| Error::Failed(format!("cannot reach the sidecar at {}: {error}", socket.display())))
}
