//! A device and a collective that run [`Work`] on small arrays.
//!
//! Every type is kept as an `f32` and never rounded, so that one lost gradient shows in any precision.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use shardkeep_core::{Buffer, Combine, Dtype, Exchange, Launch, PUSHES, Rank, Region, Rule, Update, Work};

/// One cell for every two bytes. An element is in its first cell.
#[derive(Default)]
pub struct Memory {
    /// With their size in bytes.
    cells: BTreeMap<Buffer, (usize, Vec<f32>)>,
    allocated: BTreeSet<Buffer>,
}

impl Memory {
    pub fn allocate(&mut self, buffer: Buffer, bytes: usize) {
        assert!(self.allocated.insert(buffer), "{buffer:?} is allocated twice");
        let (capacity, cells) = self.cells.entry(buffer).or_default();
        cells.retain(|_| buffer == Buffer::Scratch);
        *capacity = bytes;
    }

    /// Work that is queued may still use those that last for one call.
    pub fn free(&mut self, buffer: Buffer) {
        assert!(self.allocated.remove(&buffer), "{buffer:?} is not allocated");
        if !matches!(buffer, Buffer::Staged | Buffer::Slab(PUSHES)) {
            self.cells.entry(buffer).or_default().0 = 0;
        }
    }

    pub fn buffers(&self) -> BTreeSet<Buffer> {
        self.allocated.clone()
    }

    pub fn elements(&mut self, region: &Region) -> impl Iterator<Item = &mut f32> {
        let (capacity, cells) = self.cells.get_mut(&region.buffer).expect("the buffer is allocated");
        let bytes = region.bytes();
        assert!(bytes.end <= *capacity, "{region:?} is out of range");
        cells.resize(cells.len().max(bytes.end / 2), 0.0);
        cells[bytes.start / 2..bytes.end / 2].iter_mut().step_by(region.dtype.bytes() / 2)
    }

    pub fn read(&mut self, region: &Region) -> Vec<f32> {
        self.elements(region).map(|element| *element).collect()
    }

    pub fn write(&mut self, region: &Region, values: impl IntoIterator<Item = f32>) {
        self.elements(region).zip(values).for_each(|(element, value)| *element = value);
    }
}

/// What one rank sends to another in one exchange.
type Parcel = Vec<(Dtype, f32)>;

/// What is on its way from one rank to another.
#[derive(Default)]
pub struct Wires {
    parcels: BTreeMap<(Rank, Rank), VecDeque<Parcel>>,
    /// Whether a sender goes on before its receiver has taken what it sent, as when that fits a socket's buffer.
    buffered: bool,
    /// The ranks whose exchange may now be able to go on.
    pub stirred: Vec<Rank>,
}

impl Wires {
    pub fn new(buffered: bool) -> Self {
        Self { buffered, ..Self::default() }
    }
}

#[derive(Default)]
pub struct Device {
    pub memory: Memory,
    /// The first item is running.
    pub queue: VecDeque<Work>,
    /// Which of them must be done whatever happens.
    pub are_commits: VecDeque<bool>,
    /// What is left of it, if it is a batch of launches.
    stages: VecDeque<Work>,
    sent: usize,
    received: usize,
}

impl Device {
    /// Ends an attempt: does only the queued commits, and then `more`.
    pub fn finish(&mut self, more: Vec<Work>) {
        let Self { memory, queue, are_commits, .. } = std::mem::take(self);
        let commits =
            queue.into_iter().zip(are_commits).filter(|(_, is_commit)| *is_commit).map(|(work, _)| work);
        (self.memory, self.queue) = (memory, commits.chain(more).collect());
        while !self.queue.is_empty() {
            self.advance(0, &mut Wires::default()).expect("a commit needs no other rank");
        }
    }

    /// Takes the running item as far as it can go. Once it is done, returns what it measured.
    pub fn advance(&mut self, rank: Rank, wires: &mut Wires) -> Option<Vec<f64>> {
        if self.stages.is_empty() {
            self.stages = match self.queue.front()? {
                Work::Launch(launches) => launches.iter().flat_map(stages).collect(),
                work => [work.clone()].into(),
            };
        }
        let mut measured = Vec::new();
        while let Some(work) = self.stages.pop_front() {
            let Some(more) = self.perform(&work, rank, wires) else {
                self.stages.push_front(work);
                return None;
            };
            measured.extend(more);
        }
        self.queue.pop_front();
        Some(measured)
    }

    fn perform(&mut self, work: &Work, rank: Rank, wires: &mut Wires) -> Option<Vec<f64>> {
        match work {
            Work::Exchange(exchange) => return self.exchange(rank, exchange, wires).then(Vec::new),
            Work::Launch(_) => unreachable!("it is cut into stages"),
            Work::Combine(combines) => {
                for Combine { target, source, keep } in combines {
                    let values = self.memory.read(source);
                    let pairs = self.memory.elements(target).zip(values);
                    pairs.for_each(|(element, value)| *element = scaled(*element, *keep) + value);
                }
            }
            Work::Take(rows) | Work::Put(rows) => {
                let number = self.memory.read(&rows.index)[0] as usize;
                let mut ends = [rows.table.slice(number..number + 1), rows.values.clone()];
                ends.rotate_left(usize::from(matches!(work, Work::Put(_))));
                let values = self.memory.read(&ends[0]);
                self.memory.write(&ends[1], values);
            }
            Work::Load(_) => unreachable!("no job starts from a checkpoint"),
            Work::Scale(regions) => {
                for (region, factor) in regions {
                    self.memory.elements(region).for_each(|element| *element = scaled(*element, *factor));
                }
            }
            Work::Measure(regions) => {
                let squared = |region| self.memory.elements(region).map(|x| f64::from(*x).powi(2)).sum();
                return Some(regions.iter().map(squared).collect());
            }
            Work::Update(updates) => updates.iter().for_each(|update| self.update(update)),
        }
        Some(Vec::new())
    }

    /// Says whether it is done.
    fn exchange(&mut self, rank: Rank, exchange: &Exchange, wires: &mut Wires) -> bool {
        while self.send(rank, exchange, wires) | self.receive(rank, exchange, wires) {}
        let is_sent = self.sent == exchange.sends.len() && self.may_send(rank, exchange, wires);
        let is_done = is_sent && self.received == exchange.receives.len();
        if is_done {
            (self.sent, self.received) = (0, 0);
        }
        is_done
    }

    fn may_send(&self, rank: Rank, exchange: &Exchange, wires: &Wires) -> bool {
        let last = exchange.sends[..self.sent].last();
        wires.buffered || last.is_none_or(|last| wires.parcels[&(rank, last.to)].is_empty())
    }

    fn send(&mut self, rank: Rank, exchange: &Exchange, wires: &mut Wires) -> bool {
        let next = exchange.sends[self.sent..].chunk_by(|a, b| a.to == b.to).next();
        let Some(sends) = next.filter(|_| self.may_send(rank, exchange, wires)) else { return false };
        let mut parcel = Vec::new();
        for send in sends {
            parcel.extend(self.memory.elements(&send.source).map(|value| (send.source.dtype, *value)));
        }
        wires.parcels.entry((rank, sends[0].to)).or_default().push_back(parcel);
        wires.stirred.push(sends[0].to);
        self.sent += sends.len();
        true
    }

    fn receive(&mut self, rank: Rank, exchange: &Exchange, wires: &mut Wires) -> bool {
        let next = exchange.receives[self.received..].chunk_by(|a, b| a.from == b.from).next();
        let Some(receives) = next else { return false };
        let from = receives[0].from;
        let Some(parcel) = wires.parcels.entry((from, rank)).or_default().pop_front() else { return false };
        let expected: usize = receives.iter().map(|receive| receive.target.range.len()).sum();
        assert_eq!(parcel.len(), expected, "ranks {from} and {rank} are in different exchanges");
        let mut parcel = parcel.into_iter();
        for receive in receives {
            for (element, (dtype, value)) in self.memory.elements(&receive.target).zip(&mut parcel) {
                assert_eq!(dtype, receive.dtype);
                *element = scaled(*element, receive.keep) + value;
            }
        }
        wires.stirred.push(from);
        self.received += receives.len();
        true
    }

    fn update(&mut self, update: &Update) {
        let Rule::Sgd(sgd) = update.rule else { unreachable!("programs use only SGD") };
        let mut change = self.memory.read(&update.gradient);
        change.iter_mut().for_each(|change| *change *= update.gradient_scale);
        for momentum in &update.moments {
            for (momentum, change) in self.memory.elements(momentum).zip(&mut change) {
                *momentum = sgd.momentum as f32 * *momentum + *change;
                *change = *momentum;
            }
        }
        for (weight, change) in self.memory.elements(&update.master).zip(change) {
            *weight -= sgd.lr as f32 * change;
        }
        if let Some(working) = &update.working {
            let weights = self.memory.read(&update.master);
            self.memory.write(working, weights);
        }
    }
}

/// The same result from the sidecar's kinds of work. Streams are the concern of the timed simulation.
fn stages(launch: &Launch) -> Vec<Work> {
    match launch.clone() {
        Launch::Join(..) | Launch::Drain(_) => Vec::new(),
        Launch::Combine(combine) => vec![Work::Combine(vec![combine])],
        Launch::Scale(region, factor) => vec![Work::Scale(vec![(region, factor)])],
        Launch::Collective(op) => op.exchanges().into_iter().map(Work::Exchange).collect(),
        Launch::SendReceive(_, exchange) => vec![Work::Exchange(exchange)],
        Launch::Measure(regions) => vec![Work::Measure(regions)],
    }
}

fn scaled(value: f32, factor: f32) -> f32 {
    if factor == 0.0 { 0.0 } else { factor * value }
}
