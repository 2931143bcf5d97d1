//! What the manager asks a device to do. Work runs one item at a time, in the order given.

pub(crate) mod collective;
pub(crate) mod detour;
pub(crate) mod launch;
pub(crate) mod span;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{ChunkId, Dtype, Launch, Member, OptimizerId, Piece, Place, Rank, Rule, SlabId, TableId};

/// One of the arrays that a rank keeps for its part of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Field {
    /// The weights as the trainer sees them.
    Working,
    /// The weights in fp32, where the working ones are narrower and trained.
    Master,
    /// The sum of the gradients that have been reduced.
    Gradient,
    /// An optimizer's first (0) or second (1) moment.
    Moment(OptimizerId, usize),
}

/// An allocation on the device. It is zero at first, unless it is a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Buffer {
    /// Memory that the trainer maps too.
    Slab(SlabId),
    /// A member's part of a chunk: this rank's own, or a copy.
    State(ChunkId, Field, Member),
    /// A member's rows of a History table.
    Table(TableId, Member),
    /// Pushed rows that have reached this rank, until they commit.
    Staged,
    /// Host memory for what an exchange cannot send from, or receive into, its final place.
    Scratch,
}

/// Consecutive elements of a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// The allocation.
    pub buffer: Buffer,
    /// The type in which to count and read.
    pub dtype: Dtype,
    /// The elements.
    pub range: Range<usize>,
}

impl Region {
    /// The elements `range` of the array that starts at `place`.
    pub(crate) fn at(place: Place, dtype: Dtype, range: Range<usize>) -> Self {
        let base = place.offset / dtype.bytes();
        Self { buffer: Buffer::Slab(place.slab), dtype, range: base + range.start..base + range.end }
    }

    /// Its elements `range`.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { range: self.range.start + range.start..self.range.start + range.end, ..*self }
    }

    /// The bytes of the buffer that it covers.
    pub fn bytes(&self) -> Range<usize> {
        self.range.start * self.dtype.bytes()..self.range.end * self.dtype.bytes()
    }

    /// Takes in `next` if it follows without a gap.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        let follows =
            (self.buffer, self.dtype, self.range.end) == (next.buffer, next.dtype, next.range.start);
        if follows {
            self.range.end = next.range.end;
        }
        follows
    }
}

/// Elements to send.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outgoing<R = Region> {
    /// The receiver, which may be the sender.
    pub to: Rank,
    /// What to send.
    pub source: R,
}

/// Elements to receive: `target = keep * target + received`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incoming<R = Region> {
    /// The sender.
    pub from: Rank,
    /// The type in which they travel.
    pub dtype: Dtype,
    /// Where they go.
    pub target: R,
    /// How much of the target's value stays. With zero it is not read, so it may hold anything.
    pub keep: f32,
}

/// One rank's share of a gather, a reduce or any other movement between ranks.
///
/// What one rank sends to another is one stream, however each of them cuts it into regions. Rank `i` of a
/// group sends to `i, i + 1, ...` and receives from `i, i - 1, ...`, so no link is asked for twice at once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange<R = Region> {
    /// In order; those to one rank are adjacent.
    pub sends: Vec<Outgoing<R>>,
    /// In order, which is the order of summation; those from one rank are adjacent.
    pub receives: Vec<Incoming<R>>,
}

impl<R> Default for Exchange<R> {
    fn default() -> Self {
        Self { sends: Vec::new(), receives: Vec::new() }
    }
}

impl Exchange {
    pub(crate) fn send(&mut self, to: Rank, source: Region) {
        let joined = self.sends.last_mut().is_some_and(|last| last.to == to && last.source.absorb(&source));
        if !joined && !source.range.is_empty() {
            self.sends.push(Outgoing { to, source });
        }
    }

    pub(crate) fn receive(&mut self, from: Rank, dtype: Dtype, target: Region, keep: f32) {
        let joined = self.receives.last_mut().is_some_and(|last| {
            (last.from, last.dtype, last.keep) == (from, dtype, keep) && last.target.absorb(&target)
        });
        if !joined && !target.range.is_empty() {
            self.receives.push(Incoming { from, dtype, target, keep });
        }
    }
}

/// `(to, from)` for each turn of an exchange among `size` members, as seen by `member`. It starts with itself.
pub(crate) fn turns(member: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).map(move |turn| ((member + turn) % size, (member + size - turn) % size))
}

/// `target = keep * target + source` within one rank, between any two types.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Combine {
    /// What changes.
    pub target: Region,
    /// As many elements.
    pub source: Region,
    /// With zero the target is not read.
    pub keep: f32,
}

impl Combine {
    /// Its source and its target.
    pub fn operands(&self) -> [(&Region, Use); 2] {
        [(&self.source, Use::Read), (&self.target, Use::of_target(self.keep))]
    }
}

/// Scattered rows of a table, and the same rows end to end.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows<R = Region> {
    /// The whole table.
    pub table: R,
    /// The elements in a row.
    pub row_len: usize,
    /// The number of each row, as a `u64`.
    pub index: R,
    /// The rows, in the order of the index.
    pub values: R,
}

/// The optimizer's update of one tensor's part, with unscaling, clipping and the cast fused in.
#[derive(Clone, Debug, PartialEq)]
pub struct Update<R = Region> {
    /// The optimizer's settings.
    pub rule: Rule,
    /// How often these moments have been updated, this time included.
    pub step: u64,
    /// The sum of the gradients.
    pub gradient: R,
    /// Turns that sum into the gradient to apply.
    pub gradient_scale: f32,
    /// The weights in fp32.
    pub master: R,
    /// As many as the rule keeps.
    pub moments: Vec<R>,
    /// Where the new weights go in a narrower type, if they do.
    pub working: Option<R>,
}

impl<R> Update<R> {
    /// Its arrays, in the order of its fields.
    pub fn operands(&self) -> Vec<(&R, Use)> {
        let changed = [&self.master].into_iter().chain(&self.moments).map(|array| (array, Use::Change));
        let cast = self.working.iter().map(|array| (array, Use::Overwrite));
        [(&self.gradient, Use::Read)].into_iter().chain(changed).chain(cast).collect()
    }

    /// The same update of other arrays, which are asked for in that order.
    pub fn try_map<S, E>(&self, mut other: impl FnMut(&R) -> Result<S, E>) -> Result<Update<S>, E> {
        Ok(Update {
            rule: self.rule,
            step: self.step,
            gradient: other(&self.gradient)?,
            gradient_scale: self.gradient_scale,
            master: other(&self.master)?,
            moments: self.moments.iter().map(&mut other).collect::<Result<_, _>>()?,
            working: self.working.as_ref().map(other).transpose()?,
        })
    }
}

/// What a kernel does with an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// It only reads it.
    Read,
    /// It only writes it.
    Overwrite,
    /// Both.
    Change,
}

impl Use {
    /// That of a target which is multiplied by `keep`.
    pub fn of_target(keep: f32) -> Self {
        if keep == 0.0 { Self::Overwrite } else { Self::Change }
    }
}

/// One item in a rank's queue.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Moves elements between the host memories of ranks.
    Exchange(Exchange),
    /// Has the trainer queue these on its GPU. That counts as done, for whatever follows it on the GPU.
    Launch(Vec<Launch>),
    /// Moves elements within this rank, in order.
    Combine(Vec<Combine>),
    /// Copies rows out of a table.
    Take(Rows),
    /// Copies rows into a table, in order.
    Put(Rows),
    /// Multiplies each region by a factor. Zero clears it, whatever it held.
    Scale(Vec<(Region, f32)>),
    /// Yields the sum of the squares of each region.
    Measure(Vec<Region>),
    /// Applies the optimizer.
    Update(Vec<Update>),
    /// Fills regions from the checkpoint that the job resumes from.
    Load(Vec<Piece>),
}

impl Work {
    /// The memory that its kernels use.
    pub(crate) fn operands(&self) -> Vec<(&Region, Use)> {
        match self {
            Self::Combine(combines) => combines.iter().flat_map(Combine::operands).collect(),
            Self::Scale(regions) => {
                regions.iter().map(|(region, by)| (region, Use::of_target(*by))).collect()
            }
            Self::Measure(regions) => regions.iter().map(|region| (region, Use::Read)).collect(),
            Self::Update(updates) => updates.iter().flat_map(Update::operands).collect(),
            Self::Load(pieces) => pieces.iter().map(|piece| (&piece.region, Use::Overwrite)).collect(),
            Self::Exchange(_) | Self::Launch(_) | Self::Take(_) | Self::Put(_) => Vec::new(),
        }
    }

    /// Whether it writes to weights, moments or tables.
    pub fn changes_state(&self) -> bool {
        let is_state = |region: &Region| match region.buffer {
            Buffer::State(_, field, _) => field != Field::Gradient,
            buffer => matches!(buffer, Buffer::Table(..)),
        };
        match self {
            Self::Exchange(exchange) => exchange.receives.iter().any(|receive| is_state(&receive.target)),
            Self::Combine(combines) => combines.iter().any(|combine| is_state(&combine.target)),
            Self::Put(_) | Self::Update(_) | Self::Load(_) => true,
            Self::Launch(_) | Self::Take(_) | Self::Scale(_) | Self::Measure(_) => false,
        }
    }
}
