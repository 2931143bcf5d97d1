//! Keeps this rank's part of each History table, serves pulls from it, and commits pushes to it.
//!
//! Pulls and commits are in the group's one order, so a pull sees all of a commit or none of it.

use super::{Action, Manager, Then, Wait};
use crate::layout::table::{Share, WORD, words};
use crate::memory::pins::MAX_SLAB_BYTES;
use crate::memory::store::ALIGN_BYTES;
use crate::order::Kind;
use crate::{
    Answer, Batch, Buffer, Error, Exchange, INDEX_BYTES, Member, PUSHES, Rank, Region, Rows, SLOTS, TableId,
    TableLayout, TableSpec, Work,
};

impl Manager {
    pub(super) fn create_table(&mut self, spec: TableSpec) -> Result<(), Error> {
        let known = self.tables.specs.iter().position(|known| known.name == spec.name);
        let (table, pool) = (known.unwrap_or(self.tables.specs.len()), self.shards.config.io_pool);
        let rows_per_member = spec.rows_per_member(self.shards.group.len());
        match self.tables.specs.get(table) {
            None => self.add_table(spec)?,
            Some(known) if *known == spec => {}
            Some(known) => {
                return Err(Error::ModelMismatch(format!(
                    "the job has {} from before, but the script now creates {}; give it another name",
                    known.description, spec.description
                )));
            }
        }
        let slot_bytes = pool.buffer_bytes();
        self.answer(Answer::Table(TableLayout { table, rows_per_member, slots: pool.size, slot_bytes }));
        Ok(())
    }

    pub(super) fn add_table(&mut self, spec: TableSpec) -> Result<(), Error> {
        let (pool, table) = (self.shards.config.io_pool, self.tables.specs.len());
        if !spec.is_sound() {
            return Err(Error::Limit(format!("{} has no rows, or rows of an odd size", spec.description)));
        }
        if spec.row_bytes > pool.buffer_bytes() - INDEX_BYTES.next_multiple_of(ALIGN_BYTES) {
            return Err(Error::Limit(format!(
                "a row of {} takes {} bytes, which is too many for one transfer; raise ioPool.bufferSize",
                spec.description, spec.row_bytes
            )));
        }
        if table == 0 {
            self.memory.allocate(Buffer::Slab(SLOTS), pool.bytes(), &mut self.queue);
            self.memory.budget.allocated.add(Buffer::Scratch, pool.buffer_bytes());
            self.queue.grow_scratch(pool.buffer_bytes());
        }
        for member in self.shards.parts.clone() {
            let bytes = spec.bytes_of(member, self.shards.group.len());
            self.memory.budget.foreseen.add(Buffer::Table(table, member), bytes);
            self.memory.allocate(Buffer::Table(table, member), bytes, &mut self.queue);
        }
        self.tables.specs.push(spec);
        Ok(())
    }

    pub(super) fn ask_to_pull(&mut self, batch: Batch) -> Result<(), Error> {
        let fits = self.end_of(&batch).is_some_and(|end| end <= self.shards.config.io_pool.bytes());
        if !fits || !self.tables.pulling.insert(batch.offset) {
            return Err(Error::BadRequest("a pull of no such rows, or into a slot that is in use"));
        }
        match self.shares(&batch)?.as_slice() {
            // No other member has a part in it, so it needs no order.
            [share] if share.member == self.shards.member => {
                let rows =
                    self.rows(batch.table, self.shards.member, share.at(Buffer::Slab(SLOTS), batch.offset));
                self.queue.run(Work::Take(rows), Then::Pulled(batch.offset));
                Ok(())
            }
            _ => self.submit(Kind::Pull(self.shards.member, batch)),
        }
    }

    pub(super) fn await_pull(&mut self, offset: usize) {
        match self.tables.pulling.contains(&offset) {
            true => self.trainer.wait = Some(Wait::Pull(offset)),
            false => self.answer(Answer::Done),
        }
    }

    pub(super) fn pulled(&mut self, offset: usize) {
        self.tables.pulling.remove(&offset);
        if matches!(self.trainer.wait, Some(Wait::Pull(awaited)) if awaited == offset) {
            self.answer(Answer::Done);
        }
    }

    /// Row numbers go to the members that keep the rows, and the rows come back.
    pub(super) fn pull(&mut self, member: usize, batch: &Batch) -> Result<(), Error> {
        let puller = *self.shards.group.get(member).ok_or(Error::BadMessage("a pull by no member"))?;
        let is_puller = puller == self.shards.rank;
        let (mut numbers, mut own, mut rows) = (Exchange::default(), None, Exchange::default());
        for share in self.shares(batch)? {
            let [index, values] = match is_puller {
                true => share.at(Buffer::Slab(SLOTS), batch.offset),
                false => share.at(Buffer::Scratch, 0),
            };
            match (is_puller, share.member == self.shards.member) {
                (true, true) => own = Some([index, values]),
                (true, false) => {
                    numbers.send(self.shards.group[share.member], index);
                    rows.receive(self.shards.group[share.member], WORD, values, 0.0);
                }
                (false, true) => {
                    numbers.receive(puller, WORD, index.clone(), 0.0);
                    rows.send(puller, values.clone());
                    own = Some([index, values]);
                }
                (false, false) => {}
            }
        }
        self.queue.run(Work::Exchange(numbers), Then::Nothing);
        if let Some(own) = own {
            self.queue.run(Work::Take(self.rows(batch.table, self.shards.member, own)), Then::Nothing);
        }
        self.queue
            .run(Work::Exchange(rows), if is_puller { Then::Pulled(batch.offset) } else { Then::Nothing });
        Ok(())
    }

    /// Makes [`PUSHES`] for the trainer to fill. It lasts for one commit, because it can be as large as a table.
    pub(super) fn stage(&mut self, batches: Vec<Batch>) -> Result<(), Error> {
        let bytes = batches.iter().try_fold(0, |bytes, batch| Some(self.end_of(batch)?.max(bytes)));
        let bytes =
            bytes.filter(|bytes| (1..=MAX_SLAB_BYTES).contains(bytes) && self.tables.staged.is_empty());
        let bytes =
            bytes.ok_or(Error::BadRequest("a push of no such rows, or before the last has committed"))?;
        self.tables.staged = batches;
        // The trainer is the first to touch these pages, so they count as its memory.
        self.queue.push(Action::Allocate(Buffer::Slab(PUSHES), bytes));
        self.answer(Answer::Done);
        Ok(())
    }

    /// Brings every rank's pushes to all who keep their rows, but writes none yet. The highest rank comes last, and
    /// so wins.
    pub(super) fn deliver_pushes(&mut self, pushes: &[(Rank, Batch)]) -> Result<(), Error> {
        let mut pushes: Vec<_> = pushes.iter().collect();
        pushes.sort_by_key(|(rank, _)| rank);
        let (mut exchanges, mut bytes) = (Vec::new(), 0);
        for (pusher, batch) in pushes {
            let (shares, mut exchange) = (self.shares(batch)?, Exchange::default());
            let kept = |parts: Vec<Member>| shares.iter().filter(move |share| parts.contains(&share.member));
            for to in self.shards.receivers_if_writer(*pusher) {
                let regions = kept(self.shards.placement.parts(to))
                    .flat_map(|share| share.at(Buffer::Slab(PUSHES), batch.offset));
                regions.for_each(|region| exchange.send(to, region));
            }
            for share in kept(self.shards.parts.clone()) {
                let regions = share.appended(Buffer::Staged, &mut bytes);
                regions.iter().for_each(|region| exchange.receive(*pusher, WORD, region.clone(), 0.0));
                self.tables.puts.push(Work::Put(self.rows(batch.table, share.member, regions)));
            }
            exchanges.push(exchange);
        }
        if bytes > 0 {
            self.check_room_to_stage(bytes)?;
            self.memory.allocate_uncounted(Buffer::Staged, bytes, &mut self.queue);
        }
        exchanges.into_iter().for_each(|exchange| self.queue.run(Work::Exchange(exchange), Then::Nothing));
        if !std::mem::take(&mut self.tables.staged).is_empty() {
            self.queue.push(Action::Free(Buffer::Slab(PUSHES)));
        }
        Ok(())
    }

    fn check_room_to_stage(&self, bytes: usize) -> Result<(), Error> {
        let mut budget = self.memory.budget;
        budget.allocated.add(Buffer::Staged, bytes);
        self.check(budget).map_err(|error| {
            let pushed = bytes.div_ceil(1 << 20);
            Error::DoesNotFit(format!(
                "one commit has {pushed}Mi of History pushes, so flush() more often; {error}"
            ))
        })
    }

    /// Where a batch ends in its slab, if it is sound.
    fn end_of(&self, batch: &Batch) -> Option<usize> {
        let bytes = batch.bytes(self.tables.specs.get(batch.table)?.row_bytes)?;
        let (spec, members) = (&self.tables.specs[batch.table], self.shards.group.len());
        let is_sound = bytes <= self.shards.config.io_pool.buffer_bytes()
            && batch.offset.is_multiple_of(ALIGN_BYTES)
            && batch.counts.len() <= spec.rows.div_ceil(spec.rows_per_member(members));
        batch.offset.checked_add(bytes).filter(|_| is_sound)
    }

    fn shares(&self, batch: &Batch) -> Result<Vec<Share>, Error> {
        self.end_of(batch).ok_or(Error::BadMessage("a batch of no such rows"))?;
        Ok(batch.shares(self.tables.specs[batch.table].row_bytes))
    }

    fn rows(&self, table: TableId, member: Member, [index, values]: [Region; 2]) -> Rows {
        let spec = &self.tables.specs[table];
        let table = words(Buffer::Table(table, member), 0..spec.bytes_of(member, self.shards.group.len()));
        Rows { table, row_len: spec.row_bytes / WORD.bytes(), index, values }
    }
}
