//! On GPUs, has NCCL move what every member of a group asks for.
//!
//! A trainer launches those calls, so they touch only slabs, and never the state: the rank's own part is copied
//! in before, or out after. Everything else goes between the sidecars, which need no trainer for it.

use super::profile::Purpose;
use super::{Manager, Then, Wait};
use crate::layout::table::{WORD, words};
use crate::memory::pools::Pool;
use crate::order::Kind;
use crate::{
    Answer, Buffer, ChunkId, CollectiveOp, Combine, Dtype, Error, Exchange, Field, Pattern, Place, Region,
    Role, Work,
};

impl Manager {
    /// Whether the group's next gather or reduce, if it is for all, stays on the GPUs.
    pub(super) fn has_nccl(&self) -> bool {
        self.shards.config.has_gpu && !self.trainer_has_left
    }

    /// A gather or reduce of the whole of `chunk`, which is at `place` in `dtype`.
    pub(super) fn collective(&self, pattern: Pattern, chunk: ChunkId, place: Place, dtype: Dtype) -> Work {
        if self.shards.group.len() == 1 {
            return Work::Combine(Vec::new());
        }
        let owner = self.shards.packing.chunks[chunk].owner;
        let array = Region::at(place, dtype, 0..self.shards.packing.padded_len(chunk));
        Work::CollectiveOp(CollectiveOp {
            pattern,
            ranks: self.shards.group.clone(),
            member: self.shards.member,
            owner,
            array,
        })
    }

    /// Sums the members' gradient buffers, and says where this rank's part of the sum is, and in which type.
    pub(super) fn reduce_collectively(
        &mut self,
        chunk: ChunkId,
        place: Place,
    ) -> Result<(Place, Dtype), Error> {
        let (narrow, dtype) =
            (self.shards.packing.chunks[chunk].dtype, self.shards.dtype(chunk, Field::Gradient));
        let sums = if dtype == narrow { place } else { self.place_for_sums()? };
        if sums != place {
            let all = 0..self.shards.packing.chunks[chunk].len;
            self.copy(Region::at(sums, dtype, all.clone()), Region::at(place, narrow, all));
        }
        self.queue.run(self.collective(Pattern::Reduce, chunk, sums, dtype), Then::Nothing);
        Ok((sums, dtype))
    }

    /// Replaces some of a chunk's gradients with their sum over all replicas.
    pub(super) fn sum_replicas(&mut self, region: &Region) -> Result<(), Error> {
        self.queue.intend(Purpose::SumReplicas);
        let grid = &self.shards.config.grid;
        let (ranks, member) =
            (grid.group(self.shards.rank, Role::Replicate), grid.index(self.shards.rank, Role::Replicate));
        let op = CollectiveOp { pattern: Pattern::AllReduce, ranks, member, owner: None, array: () };
        if self.shards.config.has_gpu {
            let sums = Region::at(self.place_for_sums()?, region.dtype, 0..region.range.len());
            self.copy(sums.clone(), region.clone());
            self.queue.run(Work::CollectiveOp(op.of(sums.clone())), Then::Nothing);
            self.copy(region.clone(), sums);
        } else {
            let op = op.of(region.clone());
            for exchange in op.exchanges(region.dtype, region.range.len(), |range| region.slice(range)) {
                self.queue.run(Work::Exchange(exchange), Then::Nothing);
            }
        }
        Ok(())
    }

    pub(super) fn copy(&mut self, target: Region, source: Region) {
        self.queue.run(Work::Combine(vec![Combine { target, source, keep: 0.0 }]), Then::Nothing);
    }

    /// Room for any chunk in fp32. Work runs in order, so each use may take the same.
    fn place_for_sums(&mut self) -> Result<Place, Error> {
        let bytes = self.shards.packing.widest_bytes();
        match self.gradients.sums_place {
            Some((place, room)) if bytes <= room => Ok(place),
            _ => {
                let place =
                    Place { slab: self.memory.extend(Pool::Sums, bytes, &mut self.queue)?, offset: 0 };
                self.gradients.sums_place = Some((place, bytes));
                Ok(place)
            }
        }
    }

    pub(super) fn ask_to_leave(&mut self) -> Result<(), Error> {
        self.trainer.wait = Some(Wait::Leave);
        self.submit(Kind::Leave(self.shards.member))
    }

    /// The leaver hears from every member, and so knows that all have finished their calls with it.
    pub(super) fn leave(&mut self, member: usize) -> Result<(), Error> {
        let leaver = *self.shards.group.get(member).ok_or(Error::BadMessage("no such member is leaving"))?;
        self.trainer_has_left = true;
        let (word, mut exchange) = (words(Buffer::Scratch, 0..WORD.bytes()), Exchange::default());
        self.queue.grow_scratch(WORD.bytes());
        if leaver == self.shards.rank {
            let others = self.shards.group.iter().filter(|&&from| from != leaver);
            others.for_each(|&from| exchange.receive(from, WORD, word.clone(), 0.0));
            self.queue.run(Work::Exchange(exchange), Then::Outdate(Vec::new(), Answer::Done));
        } else {
            exchange.send(leaver, word);
            self.queue.run(Work::Exchange(exchange), Then::Nothing);
        }
        Ok(())
    }
}
