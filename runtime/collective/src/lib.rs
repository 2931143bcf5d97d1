//! Authenticated links between ranks, and the exchanges that run over them.
//!
//! The chunk manager decides what moves, and gives every rank the same exchanges in the same order. So a
//! [`Collective`] needs no tags and no matching: it is one ordered stream per pair of ranks.

mod dial;
mod handshake;
mod host;
mod links;
pub mod nccl;
mod rendezvous;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

pub use handshake::{Channel, LinkId};
pub use host::{HostCollective, Link};
pub use links::DataLinks;
pub use rendezvous::{Lobby, Wanted};
use shardkeep_core::{Buffer, Exchange, Launch, Rank};
use shardkeep_device::{Array, Device, cpu};

/// Moves elements between the memories of ranks.
pub trait Collective<D: Device>: Send + 'static {
    /// Carries out this rank's share of an exchange. On return its sources may be changed and its targets read.
    fn exchange(&mut self, exchange: &Exchange<Array<cpu::Memory>>) -> Result<(), Error>;

    /// Has the trainer queue `launches` on its GPU, where it maps some of `buffers`. Returns what they measured.
    fn launch(
        &mut self,
        _launches: Vec<Launch>,
        _buffers: &BTreeMap<Buffer, Arc<D::Memory>>,
    ) -> Result<Vec<f64>, Error> {
        Err(io::Error::other("only a GPU takes launches").into())
    }

    /// Fails if a launch has failed since it was queued.
    fn check(&mut self) -> Result<(), Error> {
        Ok(())
    }
}

/// Why an exchange failed. The collective is of no further use.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A peer is gone.
    #[error("lost the connection to the sidecar of rank {0} ({1})")]
    Lost(Rank, io::Error),
    /// A peer sent other elements than this rank expected.
    #[error("rank {0} is carrying out a different exchange")]
    Mismatch(Rank),
    /// NCCL failed, or the trainer that launches it is gone.
    #[error("NCCL failed: {0}")]
    Nccl(String),
    /// This rank's own device failed.
    #[error(transparent)]
    Device(#[from] io::Error),
}
