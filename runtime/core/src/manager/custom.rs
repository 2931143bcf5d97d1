//! Serves the trainers that compute a step themselves.
//!
//! After [`Call::BeginStep`](crate::Call::BeginStep) each trainer reads some tensors' weights, gradients and state, and
//! writes the results to new buffers on every rank that keeps them. Nothing else changes until the step commits.

use std::collections::BTreeSet;
use std::ops::Range;

use super::access::window;
use super::{Manager, Then, Wait};
use crate::layout::packing::overlap;
use crate::layout::table::{WORD, words};
use crate::order::Kind;
use crate::update::custom::Blob;
use crate::{
    Access, Answer, Buffer, Combine, CustomIo, Dtype, Error, Exchange, Field, OptimizerId, Rank, Region,
    Role, TensorId, WINDOW, WINDOW_BYTES, Work,
};

/// More than any optimizer keeps for the largest tensor.
const MAX_BLOB_BYTES: usize = 1 << 40;

/// The bytes of a blob that pass through the window, from `start` on.
fn piece(start: usize, bytes: usize) -> Range<usize> {
    start.min(bytes)..bytes.min(start.saturating_add(WINDOW_BYTES))
}

impl Manager {
    pub(super) fn ask_for_custom_io(&mut self, io: CustomIo) -> Result<(), Error> {
        if !self.is_sound_io(&io) {
            return Err(Error::BadRequest("a transfer of no such optimizer state or weights"));
        }
        self.trainer.wait = Some(Wait::Custom);
        self.submit(Kind::Custom(self.shards.rank, io))
    }

    fn is_sound_io(&self, io: &CustomIo) -> bool {
        let is_live = |tensor| self.shards.packing.live_tensor(tensor).is_some();
        let is_even = |bytes: usize| bytes.is_multiple_of(WORD.bytes());
        match *io {
            CustomIo::ReadState(_, tensor, start) => is_live(tensor) && is_even(start),
            CustomIo::WriteState { optimizer, tensor, start, bytes } => {
                let draft = self.custom.drafts.get(&(optimizer, tensor));
                let is_known = start == 0 || draft.is_some_and(|draft| draft.bytes == bytes);
                is_live(tensor) && is_known && is_even(start) && is_even(bytes) && bytes <= MAX_BLOB_BYTES
            }
            CustomIo::WriteWeights(tensor, ref range) => {
                let access = Access { tensor, field: Field::Master, range: range.clone() };
                self.custom.is_stepping && self.locate(&access).is_some()
            }
        }
    }

    pub(super) fn custom_io(&mut self, rank: Rank, io: CustomIo) -> Result<(), Error> {
        if !self.is_sound_io(&io) || !self.shards.config.grid.slice(self.shards.rank).contains(&rank) {
            return Err(Error::BadMessage("a transfer of no such optimizer state or weights"));
        }
        let (exchange, answer) = match io {
            CustomIo::ReadState(optimizer, tensor, start) => {
                self.read_state(rank, (optimizer, tensor), start)
            }
            CustomIo::WriteState { optimizer, tensor, start, bytes } => {
                (self.write_state(rank, (optimizer, tensor), start, bytes)?, Answer::Done)
            }
            CustomIo::WriteWeights(tensor, range) => (self.draft_weights(rank, tensor, range), Answer::Done),
        };
        if rank == self.shards.rank {
            self.queue.run(Work::Exchange(exchange), Then::Outdate(Vec::new(), answer));
        } else if exchange != Exchange::default() {
            self.queue.run(Work::Exchange(exchange), Then::Nothing);
        }
        Ok(())
    }

    fn read_state(&self, reader: Rank, key: (OptimizerId, TensorId), start: usize) -> (Exchange, Answer) {
        let mut exchange = Exchange::default();
        let Some(blob) = self.custom.blobs.get(&key) else { return (exchange, Answer::Read(0)) };
        let bytes = piece(start, blob.bytes);
        if self.shards.member == blob.member && self.shards.group.contains(&reader) {
            exchange.send(reader, blob.region(bytes.clone()));
        }
        if reader == self.shards.rank {
            let window = words(Buffer::Slab(WINDOW), 0..bytes.len());
            exchange.receive(self.shards.group[blob.member], WORD, window, 0.0);
        }
        (exchange, Answer::Read(blob.bytes as u64))
    }

    fn write_state(
        &mut self,
        writer: Rank,
        key: (OptimizerId, TensorId),
        start: usize,
        bytes: usize,
    ) -> Result<Exchange, Error> {
        if start == 0 {
            // The same rank is likely to need it at the next step.
            let member = match self.custom.is_stepping {
                true => self.shards.config.grid.index(writer, Role::Shard),
                false => self.custom.emptiest(self.shards.group.len()),
            };
            let blob = Blob { number: self.custom.take_number(), member, bytes };
            self.custom.drafts.insert(key, blob);
            self.provide_blob(blob);
        }
        let blob = *self.custom.drafts.get(&key).ok_or(Error::BadMessage("a write to no such draft"))?;
        let (bytes, mut exchange) = (piece(start, bytes), Exchange::default());
        for to in self.shards.receivers_if_writer(writer) {
            if self.shards.placement.parts(to).contains(&blob.member) {
                exchange.send(to, words(Buffer::Slab(WINDOW), 0..bytes.len()));
            }
        }
        if self.shards.parts.contains(&blob.member) {
            exchange.receive(writer, WORD, blob.region(bytes), 0.0);
        }
        Ok(exchange)
    }

    fn draft_weights(&mut self, writer: Rank, tensor: TensorId, range: Range<usize>) -> Exchange {
        let tensor = &self.shards.packing.tensors[tensor];
        let (chunk, range) = (tensor.chunk, tensor.range.start + range.start..tensor.range.start + range.end);
        self.give_master(chunk);
        self.custom.changed.insert(chunk);
        let (number, field) = (self.custom.take_number(), self.shards.exact_weights(chunk));
        let (mut exchange, mut end) = (Exchange::default(), 0);
        for to in self.shards.receivers_if_writer(writer) {
            for member in self.shards.placement.parts(to) {
                if let Some(shared) = overlap(&range, &self.shards.packing.part(chunk, member)) {
                    let range = shared.start - range.start..shared.end - range.start;
                    exchange.send(to, window(range));
                }
            }
        }
        for &member in &self.shards.parts {
            let Some(target) = self.shards.kept_for(member, chunk, field, &range) else { continue };
            let start = end;
            end += target.range.len();
            let source = Region { buffer: Buffer::Blob(number), dtype: Dtype::Fp32, range: start..end };
            exchange.receive(writer, Dtype::Fp32, source.clone(), 0.0);
            self.custom.copies.push(Combine { target, source, keep: 0.0 });
        }
        if field == Field::Master {
            self.custom.casts.extend(self.shards.conversions(chunk, Field::Master, Field::Working, &range));
        }
        self.allocate_blob(number, end * Dtype::Fp32.bytes());
        exchange
    }

    /// Allocates its buffer, if this rank is to keep it.
    pub(super) fn provide_blob(&mut self, blob: Blob) {
        if self.shards.parts.contains(&blob.member) {
            self.allocate_blob(blob.number, blob.bytes);
        }
    }

    fn allocate_blob(&mut self, number: usize, bytes: usize) {
        if bytes > 0 {
            self.custom.allocated.insert(number, bytes);
            self.memory.allocate(Buffer::Blob(number), bytes, &mut self.queue);
        }
    }

    /// Once a step has committed, no checkpoint reads the blobs that it has replaced.
    pub(super) fn free_spent_blobs(&mut self) {
        let prepared = &self.retained.prepared;
        let metadata =
            prepared.iter().map(|transaction| &transaction.metadata).chain(self.retained.metadata());
        let blobs = metadata.map(|metadata| &metadata.blobs).chain([&self.custom.blobs, &self.custom.drafts]);
        let kept =
            blobs.flat_map(|blobs| blobs.values()).filter(|blob| self.shards.parts.contains(&blob.member));
        let work = prepared.iter().flat_map(|transaction| &transaction.work).flat_map(Work::operands);
        let weights =
            work.map(|(region, _)| region).chain(self.custom.copies.iter().map(|copy| &copy.source));
        let needed: BTreeSet<_> =
            kept.map(|blob| Buffer::Blob(blob.number)).chain(weights.map(|region| region.buffer)).collect();
        let is_spent = |buffer| matches!(buffer, Buffer::Blob(_)) && !needed.contains(&buffer);
        for (number, bytes) in
            self.custom.allocated.extract_if(.., |&number, _| is_spent(Buffer::Blob(number)))
        {
            self.memory.budget.allocated.remove(Buffer::Blob(number), bytes);
        }
        self.memory.free_where(&mut self.queue, is_spent);
    }
}
