//! The chunk manager of one rank, as a state machine that opens no socket and reads no clock.
//!
//! ```text
//! trainer ── Request ─▶ ┌─────────┐ ─ Message ─▶ other ranks' managers, which agree on one order
//!         ◀─ Answer ─── │ Manager │ ─ Work ────▶ the device's queue, which reports each item done
//!                       └─────────┘
//! ```
//!
//! The words used throughout:
//! - A *slice* is the ranks that hold the same model. It is one or more replicas of a *group*, whose
//!   *members* each keep a *part* of every chunk.
//! - A *chunk* packs tensors of one type. A *floating* chunk has the common size; a *fused* one holds a single
//!   larger tensor. Gathered, a chunk occupies a *block* in a *slab* of memory that the trainer maps.
//! - A rank *wants* a chunk's weights, *offers* its gradients, and *attends* a *meeting* to make a call that
//!   takes every rank. Each of these becomes an *order*, and all members carry out the same orders in turn.
//! - A rank may *hold* a copy of another member's part, and *guard* its loop state; that member is its *primary*.

mod client;
mod error;
mod ids;
mod job;
mod layout;
mod manager;
mod memory;
mod order;
mod planner;
mod recovery;
mod request;
mod set;
mod update;
mod work;

pub use client::borrower::{Borrowed, Borrower};
pub use client::hazards::{Extent, Hazards};
pub use client::outbox::{Outbox, Slot};
pub use error::Error;
pub use ids::{ChunkId, Member, OptimizerId, Rank, SlabId, TableId, TensorId};
pub use job::config::{Config, IoPool, Layout, Offload, Sizes, Tier};
pub use job::dtype::Dtype;
pub use job::grid::{Axis, Grid, Role};
pub use job::model::{Deleted, Manifest, TensorSpec};
pub use job::room::Room;
pub use layout::packing::{MAX_CHUNKS, Position};
pub use layout::table::{Batch, INDEX_BYTES, TableLayout, TableSpec};
pub use manager::{Action, Event, Manager, Origin, neighbours};
pub use memory::buffer::{Buffer, Field, PUSHES, Region, SLOTS, WINDOW, WINDOW_BYTES};
pub use memory::pins::Pins;
pub use memory::store::Place;
pub use order::Message;
pub use planner::{Choice, Estimate, Links, Quantity, StepTraffic, Workload};
pub use recovery::contents::{Contents, Piece, SavedModel, SavedTensor, Snapshot};
pub use recovery::{LoopState, Metadata, Note, Placement, Plan, Report, Retained, Serial, Transfer};
pub use request::{
    Access, Answer, Call, ChunkStats, Clock, MeanGradient, Parked, Request, Started, Stats, Waits,
};
pub use set::IdSet;
pub use update::custom::CustomIo;
pub use update::optimizer::{Adam, Group, Rule, Sgd, Step};
pub use work::Work;
pub use work::collective::{CollectiveOp, Pattern};
pub use work::exchange::{Exchange, Incoming, Outgoing};
pub use work::kernels::{Combine, Rows, Update, Use};
pub use work::launch::Launch;
pub use work::span::{Lane, Span, Traffic};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
