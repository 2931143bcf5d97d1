//! Makes writes and flushes part of the next transaction: what they overwrite is kept until that commits.

use std::ops::Range;

use super::Manager;
use crate::layout::table::words;
use crate::{Buffer, ChunkId, Combine, Error, Field, Region, Rows, Work};

/// Past this many bytes of saved rows, or an eighth of their table's part, that whole part is saved instead.
const MAX_ROW_BYTES: usize = 64 << 20;

fn copy(target: Region, source: Region) -> Work {
    Work::Combine(vec![Combine { target, source, keep: 0.0 }])
}

impl Manager {
    /// Call it before `range` of a field is written to.
    pub(super) fn save_field(
        &mut self,
        chunk: ChunkId,
        field: Field,
        range: &Range<usize>,
    ) -> Result<(), Error> {
        // A restart drops what the last commit did not have. A new master is still cast into older weights.
        if !self.retained.metadata().is_some_and(|metadata| metadata.fields.contains(&(chunk, field))) {
            return if field == Field::Master {
                self.save_field(chunk, Field::Working, range)
            } else {
                Ok(())
            };
        }
        for member in self.shards.parts.clone() {
            let kept = |field| self.shards.kept_for(member, chunk, field, range);
            let (Some(region), working) = (kept(field), kept(Field::Working)) else { continue };
            // The log is undone from its end, so this cast follows the return of the masters.
            let cast =
                working.filter(|_| field == Field::Master).map(|working| copy(working, region.clone()));
            self.save_region(region, cast)?;
        }
        Ok(())
    }

    /// Call it before the rows are put.
    pub(super) fn save_rows(&mut self, rows: &Rows) -> Result<(), Error> {
        let tables = self.retained.metadata().map_or(0, |metadata| metadata.tables.len());
        let is_committed = matches!(rows.table.buffer, Buffer::Table(table, _) if table < tables);
        if !is_committed || self.retained.undo.covers(&rows.table) {
            return Ok(());
        }
        let index_bytes = rows.index.bytes().len();
        let bytes = index_bytes + rows.values.bytes().len();
        let saved = self.retained.undo.row_bytes.entry(rows.table.buffer).or_default();
        *saved += bytes;
        if *saved > MAX_ROW_BYTES.min(rows.table.bytes().len() / 8).max(bytes) {
            return self.save_region(rows.table.clone(), None);
        }
        let buffer = self.allocate_undo(Buffer::OldRows, bytes)?;
        let old = Rows {
            index: words(buffer, 0..index_bytes),
            values: words(buffer, index_bytes..bytes),
            ..rows.clone()
        };
        self.queue.commit(vec![copy(old.index.clone(), rows.index.clone()), Work::Take(old.clone())]);
        self.retained.undo.work.push(Work::Put(old));
        Ok(())
    }

    fn save_region(&mut self, region: Region, afterwards: Option<Work>) -> Result<(), Error> {
        if self.retained.undo.covers(&region) {
            return Ok(());
        }
        let buffer = self.allocate_undo(Buffer::Old, region.bytes().len())?;
        let old = Region { buffer, dtype: region.dtype, range: 0..region.range.len() };
        // As part of a commit, the copy is made even if the attempt ends first.
        self.queue.commit(vec![copy(old.clone(), region.clone())]);
        let undo = &mut self.retained.undo;
        undo.regions.insert((region.buffer, region.range.start, region.range.end));
        undo.work.extend(afterwards.into_iter().chain([copy(region, old)]));
        Ok(())
    }

    fn allocate_undo(&mut self, kind: fn(usize) -> Buffer, bytes: usize) -> Result<Buffer, Error> {
        let buffer = kind(self.retained.undo.work.len());
        self.retained.undo.bytes.add(buffer, bytes);
        let mut budget = self.memory.budget;
        budget.add_all(&self.retained.undo.bytes);
        self.check(budget).map_err(|error| {
            Error::DoesNotFit(format!(
                "what loads, edits and flushes overwrite is kept until the next step, in case of a \
                 restart; {error}"
            ))
        })?;
        self.memory.allocate_uncounted(buffer, bytes, &mut self.queue);
        Ok(buffer)
    }
}
