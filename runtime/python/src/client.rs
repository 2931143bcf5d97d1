//! The calls that the Python package makes. Large or nested arguments come as JSON, in the types of the protocol.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use serde::de::DeserializeOwned;
use shardkeep_client::{Interruption, unexpected};
use shardkeep_core::{
    Access, Answer, Batch, Call, ChunkId, Clock, CustomIo, Deleted, Field, Group, IdSet, OptimizerId, Parked,
    Place, Request, SlabId, Started, Step, TableId, TableLayout, TableSpec, TensorId,
};
use shardkeep_device::cuda::{Memory, StreamHandle};
use shardkeep_pod::Failure;
use shardkeep_protocol::{Connection, FromTrainer};

use crate::{Error, raise};

/// A slab, and a byte within it.
type Address = (SlabId, usize);

/// A tensor, an optimizer and one of its moments (or else the weights), and the first and the end element.
type Elements = (TensorId, Option<(OptimizerId, usize)>, usize, usize);

/// A tensor, the norm of its mean gradient, and the factor that makes that of the sum.
type Mean = (TensorId, f64, f32);

/// A table, where a batch of its rows starts, and how many of them each member keeps.
type Rows = (TableId, usize, Vec<usize>);

/// For each of the trainer's process groups, how many collectives it has started.
type Collectives = Vec<(String, u64)>;

/// See [`shardkeep_client::Client`].
#[pyclass(frozen)]
pub(crate) struct Client {
    /// A forked child shares the socket and the table, and must keep off both.
    is_in_fork: AtomicBool,
    inner: Mutex<shardkeep_client::Client>,
}

#[pymethods]
impl Client {
    /// Connects to the sidecar at `socket` or, without one, to a runtime of this process's own.
    #[new]
    fn new(py: Python<'_>, socket: Option<PathBuf>, local_rank: usize) -> PyResult<Self> {
        let open = |hello| match &socket {
            Some(socket) => shardkeep_client::dial(socket, hello),
            None => Ok(Connection::open(shardkeep_sidecar::private()?, hello)?),
        };
        let inner = py.detach(|| shardkeep_client::Client::connect(open, local_rank, wait));
        Ok(Self { is_in_fork: AtomicBool::new(false), inner: Mutex::new(inner.map_err(raise)?) })
    }

    /// Must be called in a forked child. Asking for the process's id at each call would be a system call.
    fn note_fork(&self) {
        self.is_in_fork.store(true, Ordering::Relaxed);
    }

    /// The step, the skipped steps and the loss scale.
    fn clock(&self, py: Python<'_>) -> PyResult<(u64, u64, f32)> {
        let Clock { step, skipped_steps, loss_scale } = self.with(py, |client| Ok(client.clock()))?;
        Ok((step, skipped_steps, loss_scale))
    }

    /// The slab's address and size, and whether it is on the GPU.
    fn map(&self, py: Python<'_>, slab: SlabId) -> PyResult<(usize, usize, bool)> {
        let (addresses, is_on_gpu) = match &*self.with(py, |client| client.map(slab))? {
            Memory::Gpu(memory) => (memory.addresses(), true),
            Memory::Host(memory) => (memory.addresses(), false),
        };
        Ok((addresses.start, addresses.len(), is_on_gpu))
    }

    fn borrow(&self, py: Python<'_>, chunks: Vec<ChunkId>, stream: usize) -> PyResult<Vec<Address>> {
        Ok(self
            .with(py, |client| client.borrow(&chunks, StreamHandle(stream)))?
            .into_iter()
            .map(address)
            .collect())
    }

    fn release(&self, py: Python<'_>, chunks: Vec<ChunkId>, stream: usize) -> PyResult<()> {
        self.with(py, |client| client.release(chunks, StreamHandle(stream)))
    }

    /// The gradient buffer of the tensor's chunk, and whether the tensor already has a gradient in it.
    fn gradient_slot(&self, py: Python<'_>, tensor: TensorId, stream: usize) -> PyResult<(Address, bool)> {
        self.with(py, |client| client.gradient_slot(tensor, StreamHandle(stream)))
            .map(|slot| (address(slot.place), slot.occupied))
    }

    fn gradient_written(&self, py: Python<'_>, tensor: TensorId, stream: usize) -> PyResult<()> {
        self.with(py, |client| client.gradient_written(tensor, StreamHandle(stream)))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, shardkeep_client::Client::flush)
    }

    fn end_backward(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        self.with(py, |client| client.end_backward(StreamHandle(stream)))
    }

    fn fence(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        self.with(py, |client| client.fence(StreamHandle(stream)))
    }

    fn discard(&self, py: Python<'_>, tensors: Vec<TensorId>) -> PyResult<()> {
        self.with(py, |client| client.discard(tensors.into_iter().collect()))
    }

    /// Returns each tensor's chunk, and its first element there.
    fn register(
        &self,
        py: Python<'_>,
        manifest: &str,
        started: Collectives,
    ) -> PyResult<Vec<(ChunkId, usize)>> {
        match self.meet(py, Call::Register(parse(manifest)?), started)? {
            Answer::Registered(positions) => Ok(positions.iter().map(|at| (at.chunk, at.offset)).collect()),
            other => Err(raise(unexpected(&other))),
        }
    }

    /// The model of this call of `register` will not be used again.
    fn delete(&self, py: Python<'_>, model: usize, has_changed: bool) -> PyResult<()> {
        let deleted = if has_changed { Deleted::Changed } else { Deleted::Unchanged };
        self.send(py, FromTrainer::Request(Request::Delete(model, deleted)))
    }

    /// The models that the job has deleted, and whether each had changed.
    fn deleted(&self, py: Python<'_>) -> PyResult<Vec<(usize, bool)>> {
        match self.ask(py, Request::ListDeleted)? {
            Answer::Deleted(models) => {
                Ok(models.into_iter().map(|(model, how)| (model, how == Deleted::Changed)).collect())
            }
            other => Err(raise(unexpected(&other))),
        }
    }

    fn unsharded(&self, py: Python<'_>, what: String, checksum: u64) -> PyResult<()> {
        self.send(py, FromTrainer::Request(Request::Unsharded(what, checksum)))
    }

    /// Fills the window. For a moment it returns how often that has been updated; if never, the window is left alone.
    /// For weights it returns zero unless they have a master.
    fn read(&self, py: Python<'_>, elements: Elements) -> PyResult<u64> {
        match self.ask(py, Request::Read(access(elements)))? {
            Answer::Read(steps) => Ok(steps),
            other => Err(raise(unexpected(&other))),
        }
    }

    fn write(&self, py: Python<'_>, elements: Elements, steps: u64, started: Collectives) -> PyResult<()> {
        self.meet(py, Call::Write { access: access(elements), steps }, started).map(drop)
    }

    fn widen(&self, py: Python<'_>, tensors: Vec<TensorId>, started: Collectives) -> PyResult<()> {
        self.meet(py, Call::Widen(tensors.into_iter().collect()), started).map(drop)
    }

    fn lerp(
        &self,
        py: Python<'_>,
        pairs: Vec<(TensorId, TensorId)>,
        weight: f32,
        started: Collectives,
    ) -> PyResult<()> {
        self.meet(py, Call::Lerp(pairs, weight), started).map(drop)
    }

    fn share(&self, py: Python<'_>, bytes: usize, started: Collectives) -> PyResult<()> {
        self.meet(py, Call::Share(bytes), started).map(drop)
    }

    fn clip(
        &self,
        py: Python<'_>,
        tensors: Vec<TensorId>,
        replicated: Vec<TensorId>,
        max_norm: f64,
        started: Collectives,
    ) -> PyResult<f64> {
        let [tensors, replicated] = [tensors, replicated].map(IdSet::from_iter);
        match self.meet(py, Call::Clip { tensors, replicated, max_norm }, started)? {
            Answer::Norm(norm) => Ok(norm),
            other => Err(raise(unexpected(&other))),
        }
    }

    /// For each gradient that any rank has, its tensor, norm and factor; and whether some rank made another call.
    fn inspect(
        &self,
        py: Python<'_>,
        tensors: Vec<TensorId>,
        started: Collectives,
    ) -> PyResult<(Vec<Mean>, bool)> {
        means(self.meet(py, Call::Inspect(tensors.into_iter().collect()), started)?)
    }

    /// Returns the same, with no norms.
    fn begin_step(
        &self,
        py: Python<'_>,
        optimizer: OptimizerId,
        tensors: Vec<TensorId>,
        settings: String,
        started: Collectives,
    ) -> PyResult<(Vec<Mean>, bool)> {
        let tensors = tensors.into_iter().collect();
        means(self.meet(py, Call::BeginStep { optimizer, tensors, settings }, started)?)
    }

    /// Fills the window with a custom optimizer's state, from the byte `start` on, and returns the state's size.
    fn read_state(
        &self,
        py: Python<'_>,
        optimizer: OptimizerId,
        tensor: TensorId,
        start: usize,
    ) -> PyResult<u64> {
        match self.ask(py, Request::Custom(CustomIo::ReadState(optimizer, tensor, start)))? {
            Answer::Read(bytes) => Ok(bytes),
            other => Err(raise(unexpected(&other))),
        }
    }

    fn draft_state(
        &self,
        py: Python<'_>,
        optimizer: OptimizerId,
        tensor: TensorId,
        start: usize,
        bytes: usize,
    ) -> PyResult<()> {
        self.ask(py, Request::Custom(CustomIo::WriteState { optimizer, tensor, start, bytes })).map(drop)
    }

    fn draft_weights(&self, py: Python<'_>, tensor: TensorId, start: usize, end: usize) -> PyResult<()> {
        self.ask(py, Request::Custom(CustomIo::WriteWeights(tensor, start..end))).map(drop)
    }

    fn install(&self, py: Python<'_>, started: Collectives) -> PyResult<()> {
        self.meet(py, Call::Install, started).map(drop)
    }

    /// Fills the window with elements of a sum of gradients, and says whether that is as it was inspected.
    fn read_gradient(&self, py: Python<'_>, tensor: TensorId, start: usize, end: usize) -> PyResult<bool> {
        let access = Access { tensor, field: Field::Gradient, range: start..end };
        Ok(self.ask(py, Request::Read(access))? == Answer::Read(1))
    }

    fn scale(
        &self,
        py: Python<'_>,
        tensors: Vec<TensorId>,
        factor: f32,
        started: Collectives,
    ) -> PyResult<()> {
        self.meet(py, Call::Scale { tensors: tensors.into_iter().collect(), factor }, started).map(drop)
    }

    /// Each group has its tensors and its rule.
    fn step(
        &self,
        py: Python<'_>,
        optimizer: OptimizerId,
        groups: Vec<(Vec<TensorId>, String)>,
        opens_iteration: bool,
        started: Collectives,
    ) -> PyResult<()> {
        let groups = groups
            .into_iter()
            .map(|(tensors, rule)| Ok(Group { tensors: tensors.into_iter().collect(), rule: parse(&rule)? }))
            .collect::<PyResult<_>>()?;
        self.meet(py, Call::Step(Step { optimizer, groups, opens_iteration }), started).map(drop)
    }

    fn note(&self, py: Python<'_>, state: &[u8]) -> PyResult<()> {
        self.with(py, |client| client.note(state))
    }

    fn end_iteration(&self, py: Python<'_>) -> PyResult<()> {
        self.send(py, FromTrainer::Request(Request::EndIteration))
    }

    fn recall(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.with(py, shardkeep_client::Client::recall)
    }

    /// Returns the table's number, the rows that each member keeps, and the number and size of the slots.
    fn create_table(
        &self,
        py: Python<'_>,
        name: String,
        description: String,
        rows: usize,
        row_bytes: usize,
        started: Collectives,
    ) -> PyResult<(TableId, usize, usize, usize)> {
        match self.meet(py, Call::CreateTable(TableSpec { name, description, rows, row_bytes }), started)? {
            Answer::Table(TableLayout { table, rows_per_member, slots, slot_bytes }) => {
                Ok((table, rows_per_member, slots, slot_bytes))
            }
            other => Err(raise(unexpected(&other))),
        }
    }

    fn pull(&self, py: Python<'_>, rows: Rows) -> PyResult<()> {
        self.send(py, FromTrainer::Request(Request::Pull(batch(rows))))
    }

    fn await_pull(&self, py: Python<'_>, offset: usize) -> PyResult<()> {
        self.ask(py, Request::AwaitPull(offset)).map(drop)
    }

    fn stage(&self, py: Python<'_>, batches: Vec<Rows>) -> PyResult<()> {
        self.ask(py, Request::Stage(batches.into_iter().map(batch).collect())).map(drop)
    }

    fn flush_table(&self, py: Python<'_>, table: TableId, started: Collectives) -> PyResult<()> {
        self.meet(py, Call::Flush(table), started).map(drop)
    }

    fn parked(
        &self,
        py: Python<'_>,
        rank: usize,
        function: String,
        group: String,
        collectives: u64,
    ) -> PyResult<()> {
        let parked = Parked { rank, function, at: Started { group, collectives } };
        self.send(py, FromTrainer::Request(Request::Parked(parked)))
    }

    fn log(&self, py: Python<'_>, metrics: Vec<(String, f64)>) -> PyResult<()> {
        self.send(py, FromTrainer::Log(metrics))
    }

    fn report_done(&self, py: Python<'_>, share: f64) -> PyResult<()> {
        self.send(py, FromTrainer::Done(share))
    }

    /// The counters, as JSON.
    fn stats(&self, py: Python<'_>) -> PyResult<String> {
        match self.ask(py, Request::Stats)? {
            Answer::Stats(stats) => {
                serde_json::to_string(&stats).map_err(|error| Error::new_err(error.to_string()))
            }
            other => Err(raise(unexpected(&other))),
        }
    }

    fn record(&self, py: Python<'_>, is_on: bool) -> PyResult<()> {
        self.with(py, |client| client.record(is_on))
    }

    /// What has been recorded since the last call, as JSON.
    fn take_recorded(&self, py: Python<'_>) -> PyResult<String> {
        let recorded = self.with(py, shardkeep_client::Client::take_recorded)?;
        serde_json::to_string(&recorded).map_err(|error| Error::new_err(error.to_string()))
    }

    /// Fails the job with no restart, after its last checkpoint. It raises once the sidecar has taken that in.
    fn fail(&self, py: Python<'_>, reason: &str, message: String) -> PyResult<()> {
        let request = FromTrainer::Fail(Failure::new(reason, message));
        self.with(py, |client| Err(unexpected(&client.call(&request)?)))
    }

    /// If this fails, the job already has.
    fn leave(&self, py: Python<'_>) {
        _ = self.with(py, shardkeep_client::Client::leave);
    }
}

impl Client {
    fn with<T>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut shardkeep_client::Client) -> shardkeep_client::Result<T>,
    ) -> PyResult<T> {
        if self.is_in_fork.load(Ordering::Relaxed) {
            return Err(Error::new_err(
                "only the process that called shardkeep.shard() can use the model, and this is a fork of it, such as \
                 a data loader's worker; give it a copy.deepcopy() of the model",
            ));
        }
        call(&mut self.inner.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)).map_err(raise)
    }

    fn send(&self, py: Python<'_>, message: FromTrainer) -> PyResult<()> {
        self.with(py, |client| client.send(&message))
    }

    fn ask(&self, py: Python<'_>, request: Request) -> PyResult<Answer> {
        self.with(py, |client| client.ask(request))
    }

    fn meet(&self, py: Python<'_>, call: Call, started: Collectives) -> PyResult<Answer> {
        let started =
            started.into_iter().map(|(group, collectives)| Started { group, collectives }).collect();
        self.with(py, |client| client.meet(call, started))
    }
}

/// Waits without the GIL, and wakes for Ctrl-C.
fn wait(attempt: &mut (dyn FnMut() -> bool + Send)) -> Result<(), Interruption> {
    Python::attach(|py| if py.detach(attempt) { Ok(()) } else { Ok(py.check_signals()?) })
}

fn means(answer: Answer) -> PyResult<(Vec<Mean>, bool)> {
    match answer {
        Answer::Gradients { held, is_alone } => {
            Ok((held.iter().map(|mean| (mean.tensor, mean.norm, mean.factor)).collect(), is_alone))
        }
        other => Err(raise(unexpected(&other))),
    }
}

fn address(place: Place) -> Address {
    (place.slab, place.offset)
}

fn batch((table, offset, counts): Rows) -> Batch {
    Batch { table, offset, counts }
}

fn access((tensor, moment, start, end): Elements) -> Access {
    let field = moment.map_or(Field::Master, |(optimizer, index)| Field::Moment(optimizer, index));
    Access { tensor, field, range: start..end }
}

fn parse<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    serde_json::from_str(json)
        .map_err(|error| Error::new_err(format!("cannot pass this to the runtime: {error}")))
}
