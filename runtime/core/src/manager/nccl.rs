//! On GPUs, plans gathers and reduces as launches of the trainers, for as long as they are all there.
//!
//! NCCL works in place and only in slabs. Every rank takes part in every call, whatever its script has asked for.

use std::collections::BTreeSet;
use std::ops::Range;

use super::profile::Purpose;
use super::{Manager, Then, Wait};
use crate::layout::packing::overlap;
use crate::memory::pools::Pool;
use crate::order::{Kind, Round};
use crate::work::exchange::turns;
use crate::{
    Answer, Buffer, ChunkId, CollectiveOp, Combine, Dtype, Error, Exchange, Field, Launch, Pattern, Place,
    Region, TensorId, Work,
};

impl Manager {
    /// Forms the communicators and maps the buffers now, as either may wait for all kernels on the GPU.
    pub(super) fn prepare_launches(&mut self) {
        if !self.queue.trainers_launch() {
            return;
        }
        self.weights.has_asked_for_all = false;
        let shards = &self.shards;
        for (ranks, member) in [(&shards.group, shards.member), (&shards.replicas, shards.replica)] {
            if ranks.len() > 1 {
                self.queue.launch(Launch::Join(ranks.clone(), member));
            }
        }
        let state = shards.fields.iter().flat_map(|&(chunk, field)| shards.buffers_of(chunk, field));
        let buffers = state.filter(|&(_, bytes)| bytes > 0).map(|(buffer, _)| buffer);
        let buffers = buffers.chain(self.memory.pools.slabs().map(Buffer::Slab));
        let mapped = buffers.filter(|&buffer| shards.config.is_mapped(buffer));
        let regions = mapped.map(|buffer| Region { buffer, dtype: Dtype::Fp32, range: 0..0 }).collect();
        self.queue.launch(Launch::Drain(regions));
    }

    /// Gathers `chunk` at `place`.
    pub(super) fn launch_gather(&mut self, chunk: ChunkId, place: Place) {
        let (dtype, part) = (self.shards.packing.chunks[chunk].dtype, self.shards.own_part(chunk));
        if let Some(source) = self.shards.kept(chunk, Field::Working, &part) {
            let copy = Combine { target: Region::at(place, dtype, part), source, keep: 0.0 };
            self.queue.run(Work::Combine(vec![copy]), Then::Nothing);
        }
        self.launch_in_group(Pattern::Gather, chunk, place, dtype);
    }

    /// Sums each chunk that any rank of the slice offers in `round`. A rank gives zeros where it has no gradient.
    pub(super) fn launch_reduces(&mut self, round: &Round) -> Result<(), Error> {
        let own = round.offer_of(self.shards.offerer());
        for chunk in BTreeSet::from_iter(round.0.iter().map(|(offer, _)| offer.chunk)) {
            let offers = round.0.iter().map(|(offer, _)| offer).filter(|offer| offer.chunk == chunk);
            let tensors = BTreeSet::from_iter(offers.flat_map(|offer| self.gradients.still_wanted(offer)));
            let own = own.filter(|offer| offer.chunk == chunk);
            let buffer = own.map(|offer| self.gradients.buffers.take_offered(offer)).transpose()?;
            let given = own.map(|offer| self.gradients.still_wanted(offer)).unwrap_or_default();
            let sums = self.fill_sums(chunk, buffer, &given, &tensors)?;
            self.launch_sums(chunk, sums);
            self.add_sums(chunk, sums, &tensors);
            buffer.into_iter().for_each(|place| self.queue.then(Then::Release(place)));
        }
        Ok(())
    }

    /// Lays out this rank's terms of the sums of `tensors`, of which its `buffer` has those that are `given`.
    fn fill_sums(
        &mut self,
        chunk: ChunkId,
        buffer: Option<Place>,
        given: &[TensorId],
        tensors: &BTreeSet<TensorId>,
    ) -> Result<Place, Error> {
        let (narrow, dtype) =
            (self.shards.packing.chunks[chunk].dtype, self.shards.dtype(chunk, Field::Gradient));
        let sums = buffer.filter(|_| dtype == narrow).map_or_else(|| self.spare_place(chunk, dtype), Ok)?;
        if let Some(buffer) = buffer.filter(|&buffer| buffer != sums) {
            let widen = |range: Range<usize>| Combine {
                target: Region::at(sums, dtype, range.clone()),
                source: Region::at(buffer, narrow, range),
                keep: 0.0,
            };
            let copies = self.shards.packing.runs(given.iter().copied()).into_iter().map(widen).collect();
            self.queue.run(Work::Combine(copies), Then::Nothing);
        }
        let missing = tensors.iter().copied().filter(|tensor| given.binary_search(tensor).is_err());
        let zeros =
            self.shards.packing.runs(missing).into_iter().map(|run| (Region::at(sums, dtype, run), 0.0));
        self.queue.run(Work::Scale(zeros.collect()), Then::Nothing);
        Ok(sums)
    }

    /// Leaves the slice's sum of each part that this rank keeps, its copies included, in that part of `sums`.
    fn launch_sums(&mut self, chunk: ChunkId, sums: Place) {
        let dtype = self.shards.dtype(chunk, Field::Gradient);
        self.queue.intend(Purpose::Reduce(Some(chunk)));
        self.launch_in_group(Pattern::Reduce, chunk, sums, dtype);
        let shards = &self.shards;
        let part = |member| Region::at(sums, dtype, shards.packing.part(chunk, member));
        if shards.replicas.len() > 1 && !shards.own_part(chunk).is_empty() {
            let (ranks, member, array) = (shards.replicas.clone(), shards.replica, part(shards.member));
            let op = CollectiveOp { pattern: Pattern::AllReduce, ranks, member, owner: None, array };
            self.queue.intend(Purpose::SumReplicas);
            self.queue.launch(Launch::Collective(op));
        }
        let mut copies = Exchange::default();
        for (to, from) in turns(shards.member, shards.group.len()).skip(1) {
            if shards.placement.holders(shards.rank).contains(&shards.group[to]) {
                copies.send(shards.group[to], part(shards.member));
            }
            if shards.parts.contains(&from) {
                copies.receive(shards.group[from], dtype, part(from), 0.0);
            }
        }
        if copies != Exchange::default() {
            self.queue.intend(Purpose::PeerCopy);
            self.queue.launch(Launch::SendReceive(shards.group.clone(), copies));
        }
    }

    /// Copies add the same terms in the same order as the part that they copy, and so have the same bits.
    fn add_sums(&mut self, chunk: ChunkId, sums: Place, tensors: &BTreeSet<TensorId>) {
        let (shards, mut combines) = (&self.shards, Vec::new());
        let keeps =
            Vec::from_iter(tensors.iter().map(|&tensor| (tensor, self.gradients.sums[tensor].rewrite())));
        for alike in keeps.chunk_by(|a, b| a.1 == b.1) {
            for run in shards.packing.runs(alike.iter().map(|&(tensor, _)| tensor)) {
                combines.extend(shards.parts.iter().filter_map(|&member| {
                    let target = shards.kept_for(member, chunk, Field::Gradient, &run)?;
                    let range = overlap(&shards.packing.part(chunk, member), &run)?;
                    Some(Combine { source: Region::at(sums, target.dtype, range), target, keep: alike[0].1 })
                }));
            }
        }
        self.queue.run(Work::Combine(combines), Then::Nothing);
    }

    fn launch_in_group(&mut self, pattern: Pattern, chunk: ChunkId, place: Place, dtype: Dtype) {
        let shards = &self.shards;
        if shards.group.len() > 1 {
            let (ranks, member, owner) =
                (shards.group.clone(), shards.member, shards.packing.chunks[chunk].owner);
            let array = Region::at(place, dtype, 0..shards.packing.padded_len(chunk));
            let op = CollectiveOp { pattern, ranks, member, owner, array };
            self.queue.launch(Launch::Collective(op));
        }
    }

    /// Room for `chunk` in `dtype` that the trainer never sees. Launches run in order, so each may take the same.
    pub(super) fn spare_place(&mut self, chunk: ChunkId, dtype: Dtype) -> Result<Place, Error> {
        let bytes = self.shards.packing.chunks[chunk].block_bytes_in(dtype);
        match self.memory.pools.spare(bytes) {
            Some(place) => Ok(place),
            None => Ok(Place { slab: self.memory.extend(Pool::Spare, bytes, &mut self.queue)?, offset: 0 }),
        }
    }

    /// The trainer may exit once no rank has a call with it under way. Those that go on use their sidecars' links.
    pub(super) fn ask_to_leave(&mut self) -> Result<(), Error> {
        self.trainer.wait = Some(Wait::Leave);
        if self.queue.trainers_launch() {
            return self.submit(Kind::Leave);
        }
        self.let_trainer_leave();
        Ok(())
    }

    pub(super) fn let_trainer_leave(&mut self) {
        if matches!(self.trainer.wait, Some(Wait::Leave)) && self.queue.release_trainer() {
            self.answer_after_work(Vec::new(), Answer::Done);
        }
    }
}
