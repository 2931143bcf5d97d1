//! A trainer's end of the protocol. It knows nothing of Python or PyTorch.

mod fences;
mod session;

use std::collections::BTreeMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use shardkeep_core::{
    Answer, Call, ChunkId, Clock, IdSet, LoopState, Outbox, PUSHES, Place, Request, SlabId, Slot, Started,
    TensorId,
};
use shardkeep_device::cpu::{self, PinTable};
use shardkeep_device::cuda::{Context, Memory, StreamHandle, Vram};
use shardkeep_protocol::{Connection, FromTrainer, Hello, Recorded, ToTrainer};

use self::fences::{Deferred, Fences};
use self::session::Session;

/// As long as PyTorch gives its own NCCL calls. A peer that has died is noticed sooner, by the sidecars.
const NCCL_DEADLINE: Duration = Duration::from_secs(600);

/// How long a wait for the GPU spins before it looks for a signal.
const SPIN_TIME: Duration = Duration::from_millis(50);

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The job has failed, or the call makes no sense.
    #[error("{0}")]
    Failed(String),
    /// The driver or the system refused something.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The [`Waiter`] gave up.
    #[error(transparent)]
    Interrupted(Interruption),
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Whatever ends a wait early, such as Ctrl-C.
pub type Interruption = Box<dyn std::error::Error + Send + Sync>;

/// Makes one attempt, which blocks for a moment and says whether the wait is over. If it is not, this may end it.
pub type Waiter = fn(&mut (dyn FnMut() -> bool + Send)) -> std::result::Result<(), Interruption>;

/// The one client of a rank.
pub struct Client {
    session: Session,
    table: PinTable,
    outbox: Outbox,
    fences: Fences,
    gpu: Option<Context>,
    nccl: Option<(Arc<Connection>, JoinHandle<()>)>,
    slabs: BTreeMap<SlabId, Arc<Memory>>,
    clock: Clock,
    /// As the sidecar has it.
    loop_state: LoopState,
    /// What the sidecar last heard was in use. Runs of operators on one chunk cost it one message.
    last_used: Vec<ChunkId>,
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
        let gpu = has_gpu.then(|| Context::open(local_rank)).transpose()?;
        let start_nccl = |gpu| {
            let connection = Arc::new(open(Hello::Nccl(local_rank))?);
            let sidecar = connection.clone();
            let serve = move || shardkeep_collective::nccl::serve(&sidecar, gpu, NCCL_DEADLINE);
            Ok::<_, Error>((connection, thread::Builder::new().name("shardkeep-nccl".into()).spawn(serve)?))
        };
        Ok(Self {
            session,
            table,
            outbox: Outbox::default(),
            fences: Fences::new(gpu),
            gpu,
            nccl: gpu.map(start_nccl).transpose()?,
            slabs: BTreeMap::new(),
            clock,
            loop_state: LoopState::default(),
            last_used: Vec::new(),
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
        let memory = match (self.session.receive()?, self.gpu) {
            (ToTrainer::HostSlab, _) => {
                Memory::Host(Arc::new(cpu::Memory::open(&self.session.receive_fd()?)?))
            }
            (ToTrainer::GpuSlab(bytes), Some(gpu)) => {
                Memory::Gpu(Vram::open(gpu, self.session.receive_fd()?, bytes)?)
            }
            (other, _) => return Err(unexpected(&other)),
        };
        Ok(self.slabs.entry(slab).or_insert(Arc::new(memory)).clone())
    }

    /// Pins the chunks. If they are all gathered, that waits for neither the sidecar nor the GPU.
    pub fn borrow(&mut self, chunks: &[ChunkId]) -> Result<Vec<Place>> {
        let places = loop {
            if let Some(places) = self.pin_all(chunks) {
                if chunks != self.last_used {
                    self.session.tell(Request::Use(chunks.to_vec()))?;
                }
                break places;
            }
            // Asked now, the sidecar would find the blocks of queued kernels pinned, and allocate another.
            if !self.await_fence()? {
                match self.session.ask(Request::Need(chunks.to_vec()))? {
                    Answer::Lent(places) => break places,
                    other => return Err(unexpected(&other)),
                }
            }
        };
        self.last_used = chunks.to_vec();
        Ok(places)
    }

    /// Unpins the chunks once the kernels that `stream` has now are done.
    pub fn release(&mut self, chunks: Vec<ChunkId>, stream: StreamHandle) -> Result<()> {
        self.fences.after(stream, Some(Deferred::Unpin(chunks)))?;
        self.run_due()
    }

    /// Where the gradient of `tensor` goes.
    pub fn gradient_slot(&mut self, tensor: TensorId) -> Result<Slot> {
        if let Some(slot) = self.outbox.slot(tensor) {
            return Ok(slot);
        }
        let chunk = self.outbox.chunk_of(tensor).ok_or_else(|| Error::Failed("no such tensor".into()))?;
        self.outbox.make_room().into_iter().for_each(|offer| self.fences.last(Deferred::Offer(offer)));
        self.run_due()?;
        // One offer may lag, so that the GPU has work meanwhile. Each further one would take another buffer.
        while !self.may_open(chunk) && self.await_fence()? {}
        match self.session.ask(Request::Open(chunk))? {
            Answer::Lent(places) if places.len() == 1 => {
                self.outbox.opened(chunk, places[0]);
                Ok(Slot { place: places[0], occupied: false })
            }
            other => Err(unexpected(&other)),
        }
    }

    /// The gradient of `tensor` is in its slot once the kernels that `stream` has now are done.
    pub fn gradient_written(&mut self, tensor: TensorId, stream: StreamHandle) -> Result<()> {
        self.fences.after(stream, self.outbox.written(tensor).map(Deferred::Offer))?;
        self.run_due()
    }

    /// Offers every gradient that is still here, and releases every block.
    pub fn flush(&mut self) -> Result<()> {
        while let Some(offer) = self.outbox.flush() {
            self.fences.last(Deferred::Offer(offer));
        }
        while self.await_fence()? {}
        Ok(())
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
        self.last_used.clear();
        self.slabs.remove(&PUSHES);
        let answer = self.session.ask(Request::Meet(call, started))?;
        match &answer {
            Answer::Registered(positions) => self.outbox.register(positions),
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
    pub fn leave(&mut self) -> Result<()> {
        let Some((connection, thread)) = self.nccl.take() else { return Ok(()) };
        let told = self.session.ask(Request::Leave);
        connection.close();
        _ = thread.join();
        told.map(drop)
    }

    fn pin_all(&self, chunks: &[ChunkId]) -> Option<Vec<Place>> {
        let pins = self.table.pins();
        let places: Vec<_> = chunks.iter().map_while(|&chunk| pins.pin(chunk)).collect();
        if places.len() < chunks.len() {
            chunks[..places.len()].iter().for_each(|&chunk| pins.unpin(chunk));
            return None;
        }
        Some(places)
    }

    fn may_open(&self, chunk: ChunkId) -> bool {
        let mut lagging = self.fences.actions().filter_map(|action| match action {
            Deferred::Offer(Request::Offer(offered, _)) => Some(*offered),
            _ => None,
        });
        lagging.next() != Some(chunk) && lagging.next().is_none()
    }

    /// Waits for the oldest event and does what is then due, unless nothing is put off.
    fn await_fence(&mut self) -> Result<bool> {
        if self.fences.actions().next().is_none() {
            return Ok(false);
        }
        let fences = &self.fences;
        self.session.wait_until(|| {
            let start = Instant::now();
            while !fences.is_due()? && start.elapsed() < SPIN_TIME {
                thread::yield_now();
            }
            fences.is_due()
        })?;
        self.run_due().map(|()| true)
    }

    fn run_due(&mut self) -> Result<()> {
        let mut has_freed = false;
        while let Some(action) = self.fences.pop_due()? {
            match action {
                Deferred::Offer(offer) => self.session.tell(offer)?,
                Deferred::Unpin(chunks) => {
                    has_freed |= chunks != self.last_used;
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

/// The error for an answer of the wrong kind.
pub fn unexpected(message: &impl std::fmt::Debug) -> Error {
    Error::Failed(format!("the sidecar answered out of turn with {message:?}; this is a bug in shardkeep"))
}
