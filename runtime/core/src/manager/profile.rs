//! Says what each exchange is for, while the trainer is being profiled.

use std::collections::BTreeSet;

use super::meet::Meeting;
use super::{Action, Manager, Wait};
use crate::order::{Order, Topic};
use crate::{Call, ChunkId, Dtype, Lane, Layout, Pattern, Region, Role, Span, Traffic, Work};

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

impl Manager {
    /// Starts or stops [`Action::Label`].
    pub fn set_profiled(&mut self, is_profiled: bool) {
        self.purpose = is_profiled.then_some(Purpose::Other);
    }

    /// Sets the purpose of the exchanges that follow.
    pub(super) fn intend(&mut self, purpose: Purpose) {
        self.purpose = self.purpose.and(Some(purpose));
    }

    pub(super) fn purpose_of(&self, order: &Order) -> Purpose {
        match order {
            Order::Gather(chunk, members) if members.len() == self.group.len() => Purpose::Gather(*chunk),
            Order::Gather(chunk, _) => Purpose::PartialGather(*chunk),
            Order::Reduce(round) => Purpose::Reduce(round.offer_of(self.member).map(|offer| offer.chunk)),
            Order::Read(..) => Purpose::Read,
            Order::Pull(..) => Purpose::Pull,
            Order::Leave(_) => Purpose::Other,
            Order::Meet(_) => match &self.wait {
                Some(Wait::Meeting(Meeting { topic: Topic::Call(call), .. })) => match call {
                    Call::Write { .. } => Purpose::Write,
                    Call::Share(_) => Purpose::Share,
                    _ => Purpose::Push,
                },
                _ => Purpose::Other,
            },
        }
    }

    /// Call it before any detour, which hides that several senders add to the same elements.
    pub(super) fn label(&mut self, work: &Work) {
        let Some(purpose) = self.purpose else { return };
        let Some((dtype, given, got)) = elements_moved(work) else { return };
        let is_owned = self.config.layout == Layout::Owner;
        let (name, chunk) = match purpose {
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
        let (dtype_name, scale) = match (purpose, dtype) {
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
            group_size: match purpose {
                Purpose::SumReplicas => self.config.grid.size(Role::Replicate),
                Purpose::Write | Purpose::Share | Purpose::Push => self.config.grid.slice(self.rank).len(),
                _ => self.group.len(),
            },
            is_async: chunk.is_some() || matches!(purpose, Purpose::Reduce(_) | Purpose::Pull),
        };
        let span = Span { chunk, traffic: Some(traffic), ..Span::new(Lane::Exchange, name) };
        self.actions.push_back(Action::Label(Box::new(span)));
    }
}

/// The type on the wire, and how many elements this rank gives and gets, if `work` moves any between ranks.
fn elements_moved(work: &Work) -> Option<(Dtype, usize, usize)> {
    match work {
        Work::Exchange(exchange) => {
            let sent = exchange.sends.first().map(|send| send.source.dtype);
            Some((
                sent.or(exchange.receives.first().map(|receive| receive.dtype))?,
                distinct_elements(exchange.sends.iter().map(|send| &send.source)),
                distinct_elements(exchange.receives.iter().map(|receive| &receive.target)),
            ))
        }
        Work::CollectiveOp(op) => {
            let (dtype, whole) = (op.array.dtype, op.array.range.len());
            let part = match op.owner {
                Some(owner) => whole * usize::from(owner == op.member),
                None => whole / op.ranks.len(),
            };
            Some(match op.pattern {
                Pattern::Gather => (dtype, part, whole),
                Pattern::Reduce => (dtype, whole, part),
                Pattern::AllReduce => (dtype, whole, whole),
            })
        }
        _ => None,
    }
}

/// A part that goes to every member, or is summed from all, counts once.
fn distinct_elements<'a>(regions: impl Iterator<Item = &'a Region>) -> usize {
    let distinct: BTreeSet<_> =
        regions.map(|region| (region.buffer, region.range.start, region.range.len())).collect();
    distinct.into_iter().map(|(.., len)| len).sum()
}
