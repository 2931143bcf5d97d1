//! Moves whole values through the window: for loading a model, and for `state_dict()`.

use std::ops::Range;

use super::{Manager, Then, Wait};
use crate::layout::packing::overlap;
use crate::order::Kind;
use crate::{
    Access, Answer, Buffer, ChunkId, Dtype, Error, Exchange, Field, Region, WINDOW, WINDOW_BYTES, Work,
};

/// An [`Access`] that has been checked, in terms of its chunk.
pub(super) struct Target {
    chunk: ChunkId,
    range: Range<usize>,
}

impl Target {
    /// Where the window holds the target's share of `part`, if it has one.
    fn in_window(&self, part: &Range<usize>) -> Option<Region> {
        let shared = overlap(&self.range, part)?;
        Some(window(shared.start - self.range.start..shared.end - self.range.start))
    }
}

pub(super) fn window(range: Range<usize>) -> Region {
    Region { buffer: Buffer::Slab(WINDOW), dtype: Dtype::Fp32, range }
}

impl Manager {
    pub(super) fn locate(&self, access: &Access) -> Option<Target> {
        let Access { tensor, field, range } = access;
        let tensor = self.shards.packing.live_tensor(*tensor)?;
        let is_valid = matches!(field, Field::Master | Field::Gradient | Field::Moment(_, 0 | 1))
            && !range.is_empty()
            && range.end <= tensor.range.len()
            && range.len() <= WINDOW_BYTES / Dtype::Fp32.bytes();
        let start = tensor.range.start;
        is_valid.then(|| Target { chunk: tensor.chunk, range: start + range.start..start + range.end })
    }

    pub(super) fn ask_to_read(&mut self, access: Access) -> Result<(), Error> {
        self.locate(&access).ok_or(Error::BadRequest("a read of no such elements"))?;
        self.trainer.wait = Some(Wait::Read);
        self.submit(Kind::Read(self.shards.member, access))
    }

    pub(super) fn read(&mut self, member: usize, access: &Access) -> Result<(), Error> {
        let found = self.locate(access).zip(self.shards.group.get(member).copied());
        let (target, reader) = found.ok_or(Error::BadMessage("a read of no such elements"))?;
        let (field, steps) = match access.field {
            Field::Moment(optimizer, _) => {
                (access.field, self.progress.updates.get(&(optimizer, access.tensor)).copied())
            }
            Field::Gradient => (access.field, self.gradients.sums[access.tensor].squared_norm.map(|_| 1)),
            _ => {
                let field = self.shards.exact_weights(target.chunk);
                (field, (field == Field::Master).then_some(1))
            }
        };
        let mut exchange = Exchange::default();
        // A moment that has never been updated is not allocated for a reader's sake: no steps means no value.
        if steps.is_some() || !matches!(field, Field::Moment(..)) {
            self.allocate(target.chunk, field);
            if let Some(own) = self.shards.kept(target.chunk, field, &target.range) {
                exchange.send(reader, own);
            }
            for (from, &rank) in self.shards.group.iter().enumerate().filter(|_| reader == self.shards.rank) {
                if let Some(region) = target.in_window(&self.shards.packing.part(target.chunk, from)) {
                    exchange.receive(rank, self.shards.dtype(target.chunk, field), region, 0.0);
                }
            }
        }
        let answer = Then::Outdate(Vec::new(), Answer::Read(steps.unwrap_or(0)));
        self.queue
            .run(Work::Exchange(exchange), if reader == self.shards.rank { answer } else { Then::Nothing });
        Ok(())
    }

    pub(super) fn write(&mut self, access: &Access, steps: u64) -> Result<(), Error> {
        let target = self.locate(access).ok_or(Error::BadRequest("a write of no such elements"))?;
        let chunk = target.chunk;
        let field = match access.field {
            Field::Moment(optimizer, _) => {
                self.progress.updates.insert((optimizer, access.tensor), steps);
                self.allocate(chunk, access.field);
                access.field
            }
            _ => self.shards.exact_weights(chunk),
        };
        self.save_field(chunk, field, &target.range)?;
        let slice = self.shards.config.grid.slice(self.shards.rank);
        let mut exchange = Exchange::default();
        for to in self.shards.receivers_if_writer(slice[0]) {
            let parts = self
                .shards
                .placement
                .parts(to)
                .into_iter()
                .map(|member| self.shards.packing.part(chunk, member));
            parts.filter_map(|part| target.in_window(&part)).for_each(|region| exchange.send(to, region));
        }
        for kept in self
            .shards
            .parts
            .iter()
            .filter_map(|&member| self.shards.kept_for(member, chunk, field, &target.range))
        {
            exchange.receive(slice[0], Dtype::Fp32, kept, 0.0);
        }
        self.queue.run(Work::Exchange(exchange), Then::Outdate(vec![chunk], Answer::Done));
        if field == Field::Master {
            let casts =
                self.shards.conversions(chunk, Field::Master, Field::Working, &target.range).collect();
            self.queue.run(Work::Combine(casts), Then::Nothing);
        }
        Ok(())
    }

    pub(super) fn share(&mut self, bytes: usize) {
        let region = window(0..bytes.div_ceil(Dtype::Fp32.bytes()));
        let slice = self.shards.config.grid.slice(self.shards.rank);
        let mut exchange = Exchange::default();
        if slice[0] == self.shards.rank {
            slice[1..].iter().for_each(|&to| exchange.send(to, region.clone()));
        } else {
            exchange.receive(slice[0], Dtype::Fp32, region, 0.0);
        }
        self.queue.run(Work::Exchange(exchange), Then::Outdate(Vec::new(), Answer::Done));
    }
}
