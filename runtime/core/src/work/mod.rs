//! What the manager asks a device to do. Work runs one item at a time, in the order given.

pub(crate) mod collective;
pub(crate) mod detour;
pub(crate) mod exchange;
pub(crate) mod kernels;
pub(crate) mod launch;
pub(crate) mod span;

use crate::{Buffer, Combine, Exchange, Field, Launch, Piece, Region, Rows, Update, Use};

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
            buffer => matches!(buffer, Buffer::Table(..) | Buffer::Blob(_)),
        };
        match self {
            Self::Exchange(exchange) => exchange.receives.iter().any(|receive| is_state(&receive.target)),
            Self::Combine(combines) => combines.iter().any(|combine| is_state(&combine.target)),
            Self::Put(_) | Self::Update(_) | Self::Load(_) => true,
            Self::Launch(_) | Self::Take(_) | Self::Scale(_) | Self::Measure(_) => false,
        }
    }
}
