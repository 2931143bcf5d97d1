//! Says what each exchange is for, while the trainer is being profiled.

use std::collections::BTreeSet;

use super::parts::shards::Shards;
use crate::order::Order;
use crate::{
    Call, ChunkId, Config, CustomIo, Dtype, Exchange, Lane, Launch, Layout, Pattern, Region, Role, Span,
    Traffic,
};

/// Why ranks exchange.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    Gather(ChunkId),
    PartialGather(ChunkId),
    /// With the chunk that this rank offers, if any.
    Reduce(Option<ChunkId>),
    SumReplicas,
    PeerCopy,
    Read,
    Write,
    Share,
    Pull,
    Push,
    Other,
}

impl Purpose {
    /// That of the exchanges of `order`. The trainer may be waiting in a `call`.
    pub fn of(order: &Order, shards: &Shards, call: Option<&Call>) -> Self {
        match (order, call) {
            (Order::Gather(chunk, members), _) if members.len() == shards.group.len() => Self::Gather(*chunk),
            (Order::Gather(chunk, _), _) => Self::PartialGather(*chunk),
            (Order::Reduce(round), _) => {
                Self::Reduce(round.offer_of(shards.offerer()).map(|offer| offer.chunk))
            }
            (Order::Read(..) | Order::Custom(_, CustomIo::ReadState(..)), _) => Self::Read,
            (Order::Custom(..), _) => Self::Write,
            (Order::Pull(..), _) => Self::Pull,
            (Order::Meet(_), Some(Call::Write { .. } | Call::Lerp(..))) => Self::Write,
            (Order::Meet(_), Some(Call::Share(_))) => Self::Share,
            (Order::Meet(_), Some(_)) => Self::Push,
            _ => Self::Other,
        }
    }

    /// What a profile calls a movement between ranks.
    pub fn label(self, (dtype, given, got): Moved, config: &Config) -> Span {
        let is_owned = config.layout == Layout::Owner;
        let (name, chunk) = match self {
            Purpose::Gather(chunk) => (if is_owned { "broadcast" } else { "all_gather" }, Some(chunk)),
            Purpose::PartialGather(chunk) => ("partial_gather", Some(chunk)),
            Purpose::Reduce(chunk) => (if is_owned { "reduce" } else { "reduce_scatter" }, chunk),
            Purpose::SumReplicas => ("all_reduce", None),
            Purpose::PeerCopy => ("peer_copy", None),
            Purpose::Read => ("read", None),
            Purpose::Write => ("write", None),
            Purpose::Share => ("share", None),
            Purpose::Pull => ("pull", None),
            Purpose::Push => ("push", None),
            Purpose::Other => ("exchange", None),
        };
        let (dtype_name, scale) = match (self, dtype) {
            // Rows and buffers travel as bare words, whatever their type.
            (Purpose::Share | Purpose::Pull | Purpose::Push, _) => ("uint8", dtype.bytes()),
            (_, Dtype::Fp32) => ("float32", 1),
            (_, Dtype::Bf16) => ("bfloat16", 1),
            (_, Dtype::Fp16) => ("float16", 1),
        };
        let shapes = |elements| if elements == 0 { Vec::new() } else { vec![vec![elements * scale]] };
        let traffic = Traffic {
            inputs: shapes(given),
            outputs: shapes(got),
            dtype: Some(dtype_name.into()),
            bytes: (given.max(got) * dtype.bytes()) as u64,
            group_size: match self {
                Purpose::SumReplicas => config.grid.size(Role::Replicate),
                Purpose::Write | Purpose::Share | Purpose::Push => {
                    config.grid.world_size() / config.grid.size(Role::Model)
                }
                _ => config.grid.size(Role::Shard),
            },
            is_async: chunk.is_some() || matches!(self, Purpose::Reduce(_) | Purpose::Pull),
        };
        Span { chunk, traffic: Some(traffic), ..Span::new(Lane::Exchange, name) }
    }
}

/// The type on the wire, and how many elements this rank gives and gets.
pub(super) type Moved = (Dtype, usize, usize);

/// Ask before any detour, which hides that several senders add to the same elements.
pub(super) fn moved_by_exchange(exchange: &Exchange) -> Option<Moved> {
    let sent = exchange.sends.first().map(|send| send.source.dtype);
    Some((
        sent.or(exchange.receives.first().map(|receive| receive.dtype))?,
        distinct_elements(exchange.sends.iter().map(|send| &send.source)),
        distinct_elements(exchange.receives.iter().map(|receive| &receive.target)),
    ))
}

pub(super) fn moved_by_launch(launch: &Launch) -> Option<Moved> {
    let op = match launch {
        Launch::Collective(op) => op,
        Launch::SendReceive(_, exchange) => return moved_by_exchange(exchange),
        _ => return None,
    };
    let (dtype, whole) = (op.array.dtype, op.array.range.len());
    let part = op.owner.map_or(whole / op.ranks.len(), |owner| whole * usize::from(owner == op.member));
    Some(match op.pattern {
        Pattern::Gather => (dtype, part, whole),
        Pattern::Reduce => (dtype, whole, part),
        Pattern::AllReduce => (dtype, whole, whole),
    })
}

/// A part that goes to every member, or is summed from all, counts once.
fn distinct_elements<'a>(regions: impl Iterator<Item = &'a Region>) -> usize {
    let distinct: BTreeSet<_> =
        regions.map(|region| (region.buffer, region.range.start, region.range.len())).collect();
    distinct.into_iter().map(|(.., len)| len).sum()
}
