//! Lends gradient buffers to the trainer, and adds what comes back into the members' sums.

use super::parts::gradients::Gradients;
use super::{Manager, Then, Wait};
use crate::layout::packing::overlap;
use crate::memory::pools::Pool;
use crate::order::{Kind, Offer, Round};
use crate::work::exchange::turns;
use crate::{Answer, ChunkId, Error, Exchange, Field, IdSet, Place, Region, Work};

impl Manager {
    pub(super) fn open(&mut self, chunk: ChunkId) -> Result<(), Error> {
        if !self.shards.packing.is_live(chunk) || self.gradients.buffers.open.contains_key(&chunk) {
            return Err(Error::BadRequest("a gradient buffer for no chunk, or a second one"));
        }
        self.trainer.wait = Some(Wait::GradientBuffer(chunk));
        Ok(())
    }

    /// Answers a trainer that waits for a gradient buffer or for its reduces, if it need wait no longer.
    pub(super) fn serve_gradients(&mut self) -> Result<(), Error> {
        let answer = match self.trainer.wait {
            Some(Wait::GradientBuffer(chunk)) => {
                self.lend_buffer(chunk)?.map(|place| Answer::Lent(vec![place]))
            }
            Some(Wait::Reduces) => (!self.gradients.buffers.any_leaving()).then_some(Answer::Done),
            _ => return Ok(()),
        };
        match answer {
            Some(answer) => self.answer(answer),
            None => {
                self.trainer.alarm = self.gradients.buffers.deadline(self.trainer.alarm, self.trainer.now)
            }
        }
        Ok(())
    }

    fn lend_buffer(&mut self, chunk: ChunkId) -> Result<Option<Place>, Error> {
        let bytes = self.shards.packing.chunks[chunk].block_bytes;
        let mut place = self.memory.pools.insert(Pool::Gradients, bytes);
        if place.is_none() && !self.gradients.buffers.any_leaving() {
            // Waiting would not help.
            self.memory.extend(Pool::Gradients, bytes, &mut self.queue)?;
            place = self.memory.pools.insert(Pool::Gradients, bytes);
        }
        self.gradients.buffers.open.extend(place.map(|place| (chunk, place)));
        Ok(place)
    }

    /// Gives up on the ranks that have not offered: they may be waiting for this one in `torch.distributed`.
    pub(super) fn close_round_early(&mut self) -> Result<(), Error> {
        self.gradients.buffers.with_deadline = true;
        self.stats.deadlines += 1;
        self.submit(Kind::CloseRound)
    }

    pub(super) fn offer(&mut self, chunk: ChunkId, tensors: &IdSet) -> Result<(), Error> {
        let Gradients { buffers, contributions, .. } = &mut self.gradients;
        let place = buffers.open.get(&chunk).filter(|_| self.shards.packing.has_all(chunk, tensors.iter()));
        let place = *place.ok_or(Error::BadRequest("an offer that does not match an open buffer"))?;
        buffers.open.remove(&chunk);
        buffers.offered.push_back((chunk, place));
        let tensors = tensors.iter().map(|tensor| (tensor, contributions[tensor].offer())).collect();
        let offerers = IdSet::from_iter([self.shards.offerer()]);
        self.submit(Kind::Offers(Round(vec![(Offer { chunk, tensors }, offerers)])))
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
            if !self.shards.packing.has_all(offer.chunk, offer.tensors.iter().map(|&(tensor, _)| tensor)) {
                return Err(Error::BadMessage("an offer of no such tensor"));
            }
            self.allocate(offer.chunk, Field::Gradient);
            offer.tensors.iter().for_each(|&(tensor, epoch)| self.gradients.sums[tensor].reach(epoch));
        }
        if self.queue.trainers_launch() {
            return self.launch_reduces(round);
        }
        let own = round.offer_of(self.shards.offerer());
        let buffer = own.map(|offer| self.gradients.buffers.take_offered(offer)).transpose()?;
        let mut exchange = Exchange::default();
        // On GPUs a trainer has left, so no step can follow.
        if !self.shards.config.has_gpu {
            own.zip(buffer)
                .into_iter()
                .for_each(|(offer, place)| self.plan_sends(offer, place, &mut exchange));
            self.plan_receives(round, &mut exchange);
        }
        self.queue.run(Work::Exchange(exchange), buffer.map_or(Then::Nothing, Then::Release));
        Ok(())
    }

    /// Sends each member its part of this rank's offer, which is at `place`.
    fn plan_sends(&self, offer: &Offer, place: Place, exchange: &mut Exchange) {
        let (shards, packing) = (&self.shards, &self.shards.packing);
        let runs = packing.runs(self.gradients.still_wanted(offer));
        for (to, _) in turns(shards.member, shards.group.len()) {
            for range in runs.iter().filter_map(|run| overlap(&packing.part(offer.chunk, to), run)) {
                exchange.send(shards.group[to], Region::at(place, packing.chunks[offer.chunk].dtype, range));
            }
        }
    }

    fn plan_receives(&mut self, round: &Round, exchange: &mut Exchange) {
        let (shards, packing) = (&self.shards, &self.shards.packing);
        for (_, from) in turns(shards.member, shards.group.len()) {
            let Some(offer) = round.offer_of(from) else { continue };
            for tensor in self.gradients.still_wanted(offer) {
                let keep = self.gradients.sums[tensor].rewrite();
                if let Some(target) =
                    shards.kept(offer.chunk, Field::Gradient, &packing.tensors[tensor].extent())
                {
                    exchange.receive(shards.group[from], packing.chunks[offer.chunk].dtype, target, keep);
                }
            }
        }
    }

    pub(super) fn release(&mut self, place: Place) {
        self.gradients.buffers.reducing -= 1;
        self.memory.pools.erase(Pool::Gradients, place);
    }
}
