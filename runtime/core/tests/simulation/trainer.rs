//! Runs a program as the Python client would, and shows the checkers all that it sees.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash};

use shardkeep_core::{
    Access, Answer, Batch, Borrowed, Borrower, Buffer, Call, ChunkId, Dtype, Field, LoopState, Member,
    Outbox, PUSHES, Parked, Pins, Place, Position, Rank, Region, Request, SLOTS, SlabId, Started, TableSpec,
    TensorId, TensorSpec, WINDOW,
};

use crate::checkers::{Reference, assert_multiple};
use crate::device::Memory;
use crate::program::{Op, pattern};

/// What a trainer can reach.
pub struct Surroundings<'a> {
    pub pins: Pins<'a>,
    pub memory: &'a mut Memory,
    pub reference: &'a mut Reference,
}

/// What a trainer does after one turn.
pub enum Next {
    Continue,
    AwaitAnswer,
    AwaitBarrier,
    Exit,
}

#[derive(Default)]
pub struct Trainer {
    rank: Rank,
    /// The first is under way.
    pub ops: VecDeque<Op>,
    /// To be sent.
    pub requests: Vec<Request>,
    /// A digest of the bits of every weight and norm seen.
    pub seen: DefaultHasher,
    /// It can then launch no NCCL call.
    pub has_left: bool,
    tensors: Vec<(TensorSpec, Position)>,
    outbox: Outbox,
    borrower: Borrower,
    borrowed: Vec<Vec<(TensorId, Region)>>,
    open: BTreeMap<ChunkId, Vec<Region>>,
    lingering: Option<ChunkId>,
    barriers: u64,
    loss_scale: f32,
    loop_state: LoopState,
    /// The steps and ends of iterations so far.
    marks: u8,
    /// The models that it is to register again.
    kept_models: usize,
}

impl Trainer {
    pub fn new(rank: Rank, ops: &[Op], loss_scale: f32) -> Self {
        Self {
            rank,
            ops: [&Op::Recall].into_iter().chain(ops).cloned().collect(),
            loss_scale,
            ..Self::default()
        }
    }

    /// The weights that its operators are reading, and the gradient buffers that it is filling.
    pub fn in_use(&self) -> impl Iterator<Item = &Region> {
        self.borrowed.iter().flatten().map(|(_, region)| region).chain(self.open.values().flatten())
    }

    pub fn act(&mut self, around: &mut Surroundings<'_>) -> Next {
        let Some(op) = self.ops.pop_front() else { return Next::Exit };
        if let Op::Barrier = op {
            self.barriers += 1;
            let parked = Parked { rank: self.rank, function: "barrier".into(), at: self.started() };
            self.requests.push(Request::Parked(parked));
            return Next::AwaitBarrier;
        }
        let Some(question) = self.begin(&op, around) else { return Next::Continue };
        if let Request::Meet(..) = question {
            self.flush();
            self.borrower.used(&[]);
            match self.kept_models.checked_sub(1) {
                Some(left) => self.kept_models = left,
                None => around.reference.attend(self.rank, &op),
            }
        }
        self.requests.push(question);
        self.ops.push_front(op);
        Next::AwaitAnswer
    }

    /// Does `op`, or returns the request whose answer it needs.
    fn begin(&mut self, op: &Op, around: &mut Surroundings<'_>) -> Option<Request> {
        let call = match *op {
            Op::Register(ref manifest) => Call::Register(manifest.clone()),
            Op::Write(tensor, multiple) => {
                let access = self.access(tensor, Field::Master);
                around
                    .memory
                    .write(&window(access.range.end), (0..).map(|at| multiple * pattern(tensor, at)));
                Call::Write { access, steps: 0 }
            }
            Op::CreateTable(rows) => {
                let rows = rows * around.reference.members();
                Call::CreateTable(TableSpec { name: "t".into(), description: "t".into(), rows, row_bytes: 2 })
            }
            Op::Push(member, _) => return Some(Request::Stage(vec![batch(member)])),
            Op::Flush(..) => Call::Flush(0),
            Op::Pull(member) => {
                around.memory.write(&word(SLOTS, 0), [0.0]);
                self.requests.push(Request::Pull(batch(member)));
                return None;
            }
            Op::AwaitPull(_) => return Some(Request::AwaitPull(0)),
            Op::Share(value) => {
                around.memory.write(&window(1), [value]);
                Call::Share(4)
            }
            Op::Clip(ref tensors, max_norm) => {
                Call::Clip { tensors: tensors.clone(), replicated: Default::default(), max_norm }
            }
            Op::Step(ref step) => {
                self.mark();
                Call::Step(step.clone())
            }
            Op::EndIteration => {
                around.reference.end_iteration(self.rank);
                self.mark();
                self.requests.push(Request::EndIteration);
                return None;
            }
            Op::Recall => return Some(Request::Recall(0)),
            Op::Borrow(ref tensors) => return self.borrow(tensors, around),
            Op::Gradient(tensor, multiple) => return self.add_gradient(tensor, multiple, around),
            Op::Leave => return Some(Request::Leave),
            Op::ReadWeights(tensor) => return Some(Request::Read(self.access(tensor, Field::Master))),
            Op::ReadMomentum(tensor, optimizer) => {
                return Some(Request::Read(self.access(tensor, Field::Moment(optimizer, 0))));
            }
            Op::Release => {
                self.look(around);
                let tensors: Vec<_> = self.borrowed.pop()?.into_iter().map(|(tensor, _)| tensor).collect();
                self.chunks(&tensors).into_iter().for_each(|chunk| around.pins.unpin(chunk));
                return None;
            }
            Op::Linger(tensor) => {
                let chunk = self.tensors[tensor].1.chunk;
                self.lingering.inspect(|&earlier| around.pins.unpin(earlier));
                self.lingering = around.pins.pin(chunk).map(|_| chunk);
                return None;
            }
            Op::Discard(ref tensors) => {
                self.flush();
                around.reference.discard(self.rank, tensors);
                self.requests.push(Request::Discard(tensors.clone()));
                return None;
            }
            Op::AwaitReduces => return Some(Request::AwaitReduces),
            Op::EndBackward | Op::Barrier => {
                self.flush();
                return None;
            }
        };
        Some(Request::Meet(call, vec![self.started()]))
    }

    pub fn take(&mut self, answer: Answer, around: &mut Surroundings<'_>) {
        around.reference.assert_met(self.rank);
        match (self.ops.pop_front().expect("an answer to a request"), answer) {
            (Op::Register(manifest), Answer::Registered(positions)) => {
                self.outbox.register(&positions);
                self.tensors.extend(manifest.tensors.into_iter().zip(positions));
            }
            (Op::Recall, Answer::Recalled(note)) => note.into_iter().for_each(|note| self.skip(&note.bytes)),
            (Op::Write(..) | Op::Flush(..) | Op::AwaitReduces, Answer::Done)
            | (Op::CreateTable(_), Answer::Table(_)) => {}
            (Op::Push(_, value), Answer::Done) => around.memory.write(&word(PUSHES, VALUES_START), [value]),
            (Op::AwaitPull(member), Answer::Done) => {
                let found = around.memory.read(&word(SLOTS, VALUES_START));
                assert_eq!(
                    found,
                    [around.reference.row(self.rank, member)],
                    "rank {} pulls another row",
                    self.rank
                );
            }
            (Op::Leave, Answer::Done) => self.has_left = true,
            (Op::Share(_), Answer::Done) => {
                around.reference.assert_shared(self.rank, around.memory.read(&window(1))[0]);
            }
            (Op::Borrow(tensors), Answer::Lent(places)) => self.hold(&tensors, &places, around),
            (op @ Op::Gradient(tensor, _), Answer::Lent(places)) => {
                self.poison(self.tensors[tensor].1.chunk, places[0], around.memory);
                self.outbox.opened(self.tensors[tensor].1.chunk, places[0]);
                self.ops.push_front(op);
            }
            (Op::ReadWeights(tensor), Answer::Read(_)) => {
                let expected = around.reference.tensor(self.rank, tensor).weights;
                self.check(tensor, &window(self.elements(tensor)), expected, around.memory);
            }
            (Op::ReadMomentum(tensor, optimizer), Answer::Read(steps)) => {
                let expected = around.reference.tensor(self.rank, tensor).momenta.get(&optimizer).copied();
                assert_eq!(steps, expected.map_or(0, |(_, steps)| steps));
                if let Some((expected, _)) = expected {
                    self.check(tensor, &window(self.elements(tensor)), expected, around.memory);
                }
            }
            (Op::Clip(..), Answer::Norm(norm)) => {
                around.reference.assert_norm(norm);
                norm.is_finite().then_some(norm.to_bits()).hash(&mut self.seen);
            }
            (Op::Step(_), Answer::Stepped(clock)) => {
                around.reference.assert_clock(clock);
                self.loss_scale = clock.loss_scale;
            }
            (op, answer) => panic!("{op:?} is answered with {answer:?}"),
        }
    }

    fn mark(&mut self) {
        self.marks += 1;
        let notes = self.loop_state.replace(&[self.rank as u8, self.marks]);
        self.requests.extend(notes.into_iter().map(Request::Note));
    }

    /// Drops what it had done by then, but for registering its models.
    fn skip(&mut self, loop_state: &[u8]) {
        assert_eq!(usize::from(loop_state[0]), self.rank, "it has another rank's loop state");
        let mut models = Vec::new();
        while self.marks < loop_state[1] {
            match self.ops.pop_front().expect("a mark") {
                Op::Step(_) | Op::EndIteration => self.marks += 1,
                op @ (Op::Register(_) | Op::CreateTable(_)) => models.push(op),
                _ => {}
            }
        }
        self.kept_models = models.len();
        models.into_iter().rev().for_each(|op| self.ops.push_front(op));
    }

    fn borrow(&mut self, tensors: &[TensorId], around: &mut Surroundings<'_>) -> Option<Request> {
        let chunks = self.chunks(tensors);
        match self.borrower.borrow(&chunks, around.pins) {
            Borrowed::Hit(places, news) => {
                self.requests.extend(news);
                self.hold(tensors, &places, around);
                None
            }
            Borrowed::Miss(need) => {
                self.borrower.used(&chunks);
                Some(need)
            }
        }
    }

    fn hold(&mut self, tensors: &[TensorId], places: &[Place], around: &mut Surroundings<'_>) {
        let places: BTreeMap<_, _> = self.chunks(tensors).into_iter().zip(places.iter().copied()).collect();
        let locate =
            |&tensor: &TensorId| (tensor, self.region(tensor, places[&self.tensors[tensor].1.chunk]));
        self.borrowed.push(tensors.iter().map(locate).collect());
        self.look(around);
    }

    /// Checks the weights of the latest operator.
    fn look(&mut self, around: &mut Surroundings<'_>) {
        for (tensor, region) in self.borrowed.last().cloned().unwrap_or_default() {
            self.check(tensor, &region, around.reference.tensor(self.rank, tensor).weights, around.memory);
        }
    }

    fn check(&mut self, tensor: TensorId, region: &Region, multiple: f64, memory: &mut Memory) {
        let values = memory.read(region);
        assert_multiple(self.rank, tensor, &values, multiple);
        values.iter().fold(0u32, |bits, value| bits.rotate_left(5) ^ value.to_bits()).hash(&mut self.seen);
    }

    fn add_gradient(
        &mut self,
        tensor: TensorId,
        multiple: f32,
        around: &mut Surroundings<'_>,
    ) -> Option<Request> {
        let Some(slot) = self.outbox.slot(tensor) else {
            let offer = self.outbox.make_room();
            self.offer(offer);
            return Some(Request::Open(self.tensors[tensor].1.chunk));
        };
        for (at, element) in around.memory.elements(&self.region(tensor, slot.place)).enumerate() {
            let earlier = if slot.occupied { *element } else { 0.0 };
            *element = earlier + self.loss_scale * multiple * pattern(tensor, at);
        }
        around.reference.add_gradient(self.rank, tensor, multiple);
        let offer = self.outbox.written(tensor);
        self.offer(offer);
        None
    }

    /// Fills a new gradient buffer with NaN, which shows if a tensor without a gradient is ever summed.
    fn poison(&mut self, chunk: ChunkId, place: Place, memory: &mut Memory) {
        let tensors = (0..self.tensors.len()).filter(|&tensor| self.tensors[tensor].1.chunk == chunk);
        let regions: Vec<_> = tensors.map(|tensor| self.region(tensor, place)).collect();
        regions.iter().for_each(|region| memory.write(region, std::iter::repeat(f32::NAN)));
        self.open.insert(chunk, regions);
    }

    fn flush(&mut self) {
        while let offer @ Some(_) = self.outbox.flush() {
            self.offer(offer);
        }
    }

    fn offer(&mut self, offer: Option<Request>) {
        if let Some(Request::Offer(chunk, _)) = &offer {
            self.open.remove(chunk);
        }
        self.requests.extend(offer);
    }

    fn chunks(&self, tensors: &[TensorId]) -> Vec<ChunkId> {
        let mut known = BTreeSet::new();
        tensors
            .iter()
            .map(|&tensor| self.tensors[tensor].1.chunk)
            .filter(|&chunk| known.insert(chunk))
            .collect()
    }

    fn region(&self, tensor: TensorId, place: Place) -> Region {
        let (TensorSpec { dtype, .. }, position) = self.tensors[tensor];
        let start = place.offset / dtype.bytes() + position.offset;
        Region { buffer: Buffer::Slab(place.slab), dtype, range: start..start + self.elements(tensor) }
    }

    fn access(&self, tensor: TensorId, field: Field) -> Access {
        Access { tensor, field, range: 0..self.elements(tensor) }
    }

    fn elements(&self, tensor: TensorId) -> usize {
        self.tensors[tensor].0.shape[0]
    }

    fn started(&self) -> Started {
        Started { group: "world".into(), collectives: self.barriers }
    }
}

/// The word at which the one row of a [`batch`] lies, after its number.
const VALUES_START: usize = 32;

fn batch(member: Member) -> Batch {
    Batch { table: 0, offset: 0, counts: Vec::from_iter((0..=member).map(|at| usize::from(at == member))) }
}

fn word(slab: SlabId, at: usize) -> Region {
    Region { buffer: Buffer::Slab(slab), dtype: Dtype::Bf16, range: at..at + 1 }
}

fn window(elements: usize) -> Region {
    Region { buffer: Buffer::Slab(WINDOW), dtype: Dtype::Fp32, range: 0..elements }
}
