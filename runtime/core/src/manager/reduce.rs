//! Lends gradient buffers to the trainer, and adds what comes back into the members' sums.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::{Manager, Then, Wait};
use crate::layout::packing::overlap;
use crate::memory::pools::Pool;
use crate::order::{Kind, Offer, Round};
use crate::update::gradients::{Contribution, Sum};
use crate::work::turns;
use crate::{Answer, ChunkId, Combine, Error, Exchange, Field, IdSet, Place, Region, TensorId, Work};

/// How long a trainer that is out of buffers waits for a rank that may only be slow. Going on without it changes
/// the order of summation, and so the last bits of the result.
const PATIENCE: Duration = Duration::from_secs(2);

/// The same, after a step in which ranks took different paths and one had to be left behind.
const SHORT_PATIENCE: Duration = Duration::from_millis(50);

/// The gradients of the step that is under way.
#[derive(Debug, Default)]
pub(super) struct Gradients {
    pub buffers: Buffers,
    /// By tensor.
    pub contributions: Vec<Contribution>,
    pub sums: Vec<Sum>,
    /// The chunks in which the last norm met an infinity or NaN.
    pub non_finite: BTreeSet<ChunkId>,
    /// Where NCCL makes sums, and how many bytes there are.
    pub sums_place: Option<(Place, usize)>,
}

impl Gradients {
    pub fn grow(&mut self, tensors: usize) {
        self.contributions.resize_with(tensors, Default::default);
        self.sums.resize_with(tensors, Default::default);
    }
}

/// The gradient buffers, from the trainer's hands to the end of their reduce.
#[derive(Debug, Default)]
pub(super) struct Buffers {
    open: BTreeMap<ChunkId, Place>,
    /// Offered, in order, and not yet in a round.
    offered: VecDeque<(ChunkId, Place)>,
    reducing: usize,
    with_deadline: bool,
    impatient: bool,
}

impl Buffers {
    pub fn end_step(&mut self, same_paths: bool) {
        self.impatient = std::mem::take(&mut self.with_deadline) && !same_paths;
    }

    pub fn any_open(&self) -> bool {
        !self.open.is_empty()
    }

    fn patience(&self) -> Duration {
        if self.impatient { SHORT_PATIENCE } else { PATIENCE }
    }
}

impl Manager {
    pub(super) fn open(&mut self, chunk: ChunkId) -> Result<(), Error> {
        if !self.shards.packing.is_live(chunk) || self.gradients.buffers.open.contains_key(&chunk) {
            return Err(Error::BadRequest("a gradient buffer for no chunk, or a second one"));
        }
        self.trainer.wait = Some(Wait::GradientBuffer(chunk));
        Ok(())
    }

    pub(super) fn serve_gradient_buffer(&mut self) -> Result<(), Error> {
        let Some(Wait::GradientBuffer(chunk)) = self.trainer.wait else { return Ok(()) };
        let bytes = self.shards.packing.chunks[chunk].block_bytes;
        let mut place = self.memory.pools.insert(Pool::Gradients, bytes);
        if place.is_none()
            && self.gradients.buffers.offered.is_empty()
            && self.gradients.buffers.reducing == 0
        {
            // Nothing is on its way out, so waiting would not help.
            self.memory.extend(Pool::Gradients, bytes, &mut self.queue)?;
            place = self.memory.pools.insert(Pool::Gradients, bytes);
        }
        match place {
            Some(place) => {
                self.gradients.buffers.open.insert(chunk, place);
                self.answer(Answer::Lent(vec![place]));
            }
            None if self.gradients.buffers.reducing > 0 => self.trainer.alarm = None,
            None => {
                self.trainer.alarm =
                    self.trainer.alarm.or(Some(self.trainer.now + self.gradients.buffers.patience()))
            }
        }
        Ok(())
    }

    /// Gives up on the members that have not offered: they may be waiting for this one in `torch.distributed`.
    pub(super) fn close_round_early(&mut self) -> Result<(), Error> {
        self.gradients.buffers.with_deadline = true;
        self.stats.deadlines += 1;
        self.submit(Kind::CloseRound)
    }

    pub(super) fn offer(&mut self, chunk: ChunkId, tensors: &IdSet) -> Result<(), Error> {
        let place = self
            .gradients
            .buffers
            .open
            .get(&chunk)
            .copied()
            .filter(|_| self.all_in_chunk(tensors.iter(), chunk));
        let place = place.ok_or(Error::BadRequest("an offer that does not match an open buffer"))?;
        self.gradients.buffers.open.remove(&chunk);
        self.gradients.buffers.offered.push_back((chunk, place));
        let tensors =
            tensors.iter().map(|tensor| (tensor, self.gradients.contributions[tensor].offer())).collect();
        self.submit(Kind::Offers(Round(vec![(
            Offer { chunk, tensors },
            [self.shards.member].into_iter().collect(),
        )])))
    }

    pub(super) fn discard(&mut self, tensors: &IdSet) -> Result<(), Error> {
        if !tensors.is_below(self.gradients.contributions.len()) || self.gradients.buffers.any_open() {
            return Err(Error::BadRequest("a discard of no tensor, or while a gradient buffer is open"));
        }
        tensors.iter().for_each(|tensor| self.gradients.contributions[tensor].discard());
        Ok(())
    }

    pub(super) fn reduce(&mut self, round: &Round) -> Result<(), Error> {
        for (offer, _) in &round.0 {
            if !self.all_in_chunk(offer.tensors.iter().map(|&(tensor, _)| tensor), offer.chunk) {
                return Err(Error::BadMessage("an offer of no such tensor"));
            }
            self.allocate(offer.chunk, Field::Gradient);
            offer.tensors.iter().for_each(|&(tensor, epoch)| self.gradients.sums[tensor].reach(epoch));
        }
        if let [(offer, members)] = &round.0[..]
            && members.len() == self.shards.group.len()
            && self.has_nccl()
        {
            return self.reduce_on_gpus(offer);
        }
        let mut exchange = Exchange::default();
        let then = match round.offer_of(self.shards.member) {
            Some(offer) => Then::Release(self.plan_sends(offer, &mut exchange)?),
            None => Then::Nothing,
        };
        for (_, from) in turns(self.shards.member, self.shards.group.len()) {
            let Some(offer) = round.offer_of(from) else { continue };
            let dtype = self.shards.packing.chunks[offer.chunk].dtype;
            for tensor in self.still_wanted(offer) {
                let keep = self.gradients.sums[tensor].rewrite();
                if let Some(target) = self.shards.kept(
                    offer.chunk,
                    Field::Gradient,
                    &self.shards.packing.tensors[tensor].extent(),
                ) {
                    exchange.receive(self.shards.group[from], dtype, target, keep);
                }
            }
        }
        self.queue.run(Work::Exchange(exchange), then);
        Ok(())
    }

    /// The whole buffer is summed, but only the tensors on offer are taken from it.
    fn reduce_on_gpus(&mut self, offer: &Offer) -> Result<(), Error> {
        let (chunk, place) = (offer.chunk, self.take_offered(offer)?);
        let (sums, dtype) = self.reduce_collectively(chunk, place)?;
        let mut combines = Vec::new();
        for tensor in self.still_wanted(offer) {
            let (keep, extent) =
                (self.gradients.sums[tensor].rewrite(), self.shards.packing.tensors[tensor].extent());
            let source =
                overlap(&self.shards.own_part(chunk), &extent).map(|range| Region::at(sums, dtype, range));
            let regions = self.shards.kept(chunk, Field::Gradient, &extent).zip(source);
            combines.extend(regions.map(|(target, source)| Combine { target, source, keep }));
        }
        self.queue.run(Work::Combine(combines), Then::Release(place));
        Ok(())
    }

    /// The buffer of this rank's oldest offer.
    fn take_offered(&mut self, offer: &Offer) -> Result<Place, Error> {
        let oldest = self.gradients.buffers.offered.pop_front().filter(|&(chunk, _)| chunk == offer.chunk);
        let (_, place) = oldest.ok_or(Error::BadMessage("a reduce that was not offered"))?;
        self.gradients.buffers.reducing += 1;
        Ok(place)
    }

    /// Sends each member its part of this rank's oldest offer, and returns the buffer.
    fn plan_sends(&mut self, offer: &Offer, exchange: &mut Exchange) -> Result<Place, Error> {
        let (chunk, place) = (offer.chunk, self.take_offered(offer)?);
        let tensors = self.still_wanted(offer);
        for (to, _) in turns(self.shards.member, self.shards.group.len()) {
            let part = self.shards.packing.part(chunk, to);
            for range in tensors
                .iter()
                .filter_map(|&tensor| overlap(&part, &self.shards.packing.tensors[tensor].extent()))
            {
                exchange.send(
                    self.shards.group[to],
                    Region::at(place, self.shards.packing.chunks[chunk].dtype, range),
                );
            }
        }
        Ok(place)
    }

    pub(super) fn release(&mut self, place: Place) {
        self.gradients.buffers.reducing -= 1;
        self.memory.pools.erase(Pool::Gradients, place);
    }

    /// The tensors of an offer, less those that a faster rank has since discarded.
    fn still_wanted(&self, offer: &Offer) -> Vec<TensorId> {
        let current =
            offer.tensors.iter().filter(|&&(tensor, epoch)| epoch == self.gradients.sums[tensor].epoch);
        current.map(|&(tensor, _)| tensor).collect()
    }

    fn all_in_chunk(&self, mut tensors: impl Iterator<Item = TensorId>, chunk: ChunkId) -> bool {
        chunk < self.shards.packing.chunks.len()
            && tensors.all(|tensor| {
                self.shards.packing.tensors.get(tensor).is_some_and(|tensor| tensor.chunk == chunk)
            })
    }
}
