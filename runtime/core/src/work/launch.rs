//! What a trainer's own thread queues on its GPU for the manager.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{CollectiveOp, Combine, Exchange, Rank, Region, Use};

/// One item in that thread's stream. Only [`Drain`](Self::Drain) and [`Measure`](Self::Measure) wait for the GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Launch {
    /// Forms the communicator of these ranks, of which this one has the given index, unless it exists.
    Join(Arc<[Rank]>, usize),
    /// Moves elements within the GPU.
    Combine(Combine),
    /// Multiplies by a factor. Zero clears the region, whatever it held.
    Scale(Region, f32),
    /// Moves elements between the GPUs of a communicator.
    Collective(CollectiveOp),
    /// Copies elements between pairs of the communicator's ranks.
    SendReceive(Arc<[Rank]>, Exchange),
    /// Yields the sum of the squares of each region.
    Measure(Vec<Region>),
    /// Waits for the stream, and for the trainer's kernels that use these regions, which the sidecar may then use.
    Drain(Vec<Region>),
}

impl Launch {
    /// The memory that it uses.
    pub fn operands(&self) -> Vec<(&Region, Use)> {
        match self {
            Self::Join(..) => Vec::new(),
            Self::Combine(combine) => combine.operands().into(),
            Self::Scale(region, factor) => vec![(region, Use::of_target(*factor))],
            Self::Collective(op) => vec![(&op.array, Use::Change)],
            Self::SendReceive(_, Exchange { sends, receives }) => {
                let targets = receives.iter().map(|receive| (&receive.target, Use::Overwrite));
                sends.iter().map(|send| (&send.source, Use::Read)).chain(targets).collect()
            }
            Self::Measure(regions) | Self::Drain(regions) => {
                regions.iter().map(|region| (region, Use::Read)).collect()
            }
        }
    }

    /// Whether the stream is empty after it.
    pub fn waits(&self) -> bool {
        matches!(self, Self::Measure(_) | Self::Drain(_))
    }
}
