//! Takes models in, and allocates the state that this rank keeps for them.

use std::ops::Range;
use std::sync::Arc;

use super::{Action, Manager};
use crate::layout::packing::overlap;
use crate::memory::budget::Budget;
use crate::memory::pools::Pool;
use crate::planner::Planner;
use crate::{
    Answer, Buffer, Choice, ChunkId, ChunkStats, Dtype, Error, Field, Manifest, Member, Region, SlabId,
    Stats, TensorId, Tier, WINDOW, WINDOW_BYTES,
};

/// So that a job's status stays short.
const MAX_CHOICES_SHOWN: usize = 2;

impl Manager {
    /// The sizes of chunks and cache, and why, for the first models.
    pub fn plan(&self) -> Option<String> {
        let models = self.models.iter().zip(&self.choices).filter(|(model, _)| !model.tensors.is_empty());
        let choices = Vec::from_iter(models.take(MAX_CHOICES_SHOWN).map(|(_, choice)| choice.to_string()));
        (!choices.is_empty()).then(|| choices.join("; for the next model, "))
    }

    /// What suits this rank, unless the job has the model from before. Rooms differ, so the meeting decides.
    pub(super) fn propose(&self, manifest: &Manifest) -> Result<Option<Choice>, Error> {
        (self.attached >= self.models.len()).then(|| self.planner().choose(manifest)).transpose()
    }

    fn planner(&self) -> Planner {
        Planner {
            config: self.config.clone(),
            parts: self.parts.len(),
            packing: self.packing.clone(),
            pools: self.pools.clone(),
            budget: self.budget,
        }
    }

    pub(super) fn register(&mut self, manifest: Manifest, choice: Option<Choice>) -> Result<(), Error> {
        if self.attached < self.models.len() {
            self.attach(&manifest)?;
        } else {
            let manifest = Arc::new(manifest);
            let choice = choice.ok_or(Error::BadMessage("a new model with no sizes"))?;
            let tensors = self.add_model(manifest.clone(), choice)?;
            if let Some(saved) = self.unloaded.pop_front() {
                self.load(&manifest, tensors.clone(), &saved)?;
            }
            let positions = tensors.map(|tensor| self.packing.position(tensor)).collect();
            self.answer_after_work(Vec::new(), Answer::Registered(positions));
        }
        self.attached += 1;
        Ok(())
    }

    /// Returns its tensors.
    pub(super) fn add_model(
        &mut self,
        manifest: Arc<Manifest>,
        choice: Choice,
    ) -> Result<Range<TensorId>, Error> {
        if !choice.is_sound(&self.config) {
            return Err(Error::BadMessage("a chunk size that the settings rule out"));
        }
        let first_tensor = self.packing.tensors.len();
        let chunks = self.packing.add(&manifest.tensors, choice.sizes.chunk_bytes)?;
        self.budget.foresee(&self.config, &self.packing, chunks.start, manifest.moments, &self.parts);
        for chunk in chunks.clone() {
            self.packing.chunks[chunk].weights().for_each(|field| _ = self.allocate(chunk, field));
        }
        for (pool, bytes) in self.pools.growth(&self.config, choice.sizes, &self.packing.chunks, chunks.start)
        {
            self.extend(pool, bytes)?;
        }
        self.forecast.reset(self.packing.chunks.len());
        let tensors = self.packing.tensors.len();
        self.contributions.resize_with(tensors, Default::default);
        self.sums.resize_with(tensors, Default::default);
        self.models.push(manifest);
        self.choices.push(choice);
        Ok(first_tensor..tensors)
    }

    pub(super) fn extend(&mut self, pool: Pool, bytes: usize) -> Result<SlabId, Error> {
        let slab = self.pools.extend(pool, bytes)?;
        self.allocate_buffer(Buffer::Slab(slab), bytes);
        Ok(slab)
    }

    /// Allocates a field unless it exists, and says whether it did.
    pub(super) fn allocate(&mut self, chunk: ChunkId, field: Field) -> bool {
        let is_new = self.allocated.insert((chunk, field));
        if is_new {
            for (buffer, bytes) in self.buffers_of(chunk, field) {
                self.allocate_buffer(buffer, bytes);
            }
        }
        is_new
    }

    /// One that an earlier attempt has left is only counted.
    pub(super) fn allocate_buffer(&mut self, buffer: Buffer, bytes: usize) {
        self.budget.allocated.add(buffer, bytes);
        self.has_grown = true;
        if bytes > 0 && (matches!(buffer, Buffer::Slab(_)) || self.lasting.insert(buffer)) {
            self.actions.push_back(Action::Allocate(buffer, bytes));
        }
    }

    /// It is for the first model or table to find that there is too little room, and how much is needed.
    pub(super) fn allocate_window(&mut self) {
        self.allocate_buffer(Buffer::Slab(WINDOW), WINDOW_BYTES);
        self.has_grown = false;
    }

    pub(super) fn free_where(&mut self, is_spent: impl Fn(&Self, Buffer) -> bool) {
        for buffer in Vec::from_iter(self.lasting.iter().copied().filter(|&buffer| is_spent(self, buffer))) {
            self.lasting.remove(&buffer);
            self.actions.push_back(Action::Free(buffer));
        }
    }

    pub(super) fn check_budget(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.has_grown) { self.check(self.budget) } else { Ok(()) }
    }

    /// Fails unless there is room for `budget`.
    pub(super) fn check(&self, budget: Budget) -> Result<(), Error> {
        if self.config.room.holds(budget.needs(&self.config, &self.packing.chunks)) {
            return Ok(());
        }
        Err(Planner { budget, ..self.planner() }
            .refusal(&Vec::from_iter(self.models.iter().map(Arc::as_ref))))
    }

    /// Work that is already queued keeps the smaller one. The budget has allowed for the largest.
    pub(super) fn grow_scratch(&mut self, bytes: usize) {
        if bytes > self.scratch_bytes {
            self.actions.extend((self.scratch_bytes > 0).then_some(Action::Free(Buffer::Scratch)));
            self.actions.push_back(Action::Allocate(Buffer::Scratch, bytes));
            self.scratch_bytes = bytes;
        }
    }

    /// The field that holds a chunk's weights most exactly.
    pub(super) fn exact_weights(&self, chunk: ChunkId) -> Field {
        if self.allocated.contains(&(chunk, Field::Master)) { Field::Master } else { Field::Working }
    }

    pub(super) fn dtype(&self, chunk: ChunkId, field: Field) -> Dtype {
        self.config.dtype(self.packing.chunks[chunk].dtype, field)
    }

    pub(super) fn own_part(&self, chunk: ChunkId) -> Range<usize> {
        self.packing.part(chunk, self.member)
    }

    /// The buffer of each part that this rank keeps, and its size.
    fn buffers_of(&self, chunk: ChunkId, field: Field) -> Vec<(Buffer, usize)> {
        let bytes = |member| self.packing.part(chunk, member).len() * self.dtype(chunk, field).bytes();
        self.parts.iter().map(|&member| (Buffer::State(chunk, field, member), bytes(member))).collect()
    }

    /// Where this rank keeps its share of the chunk's elements `range`, if it has one.
    pub(super) fn kept(&self, chunk: ChunkId, field: Field, range: &Range<usize>) -> Option<Region> {
        self.kept_for(self.member, chunk, field, range)
    }

    /// The same for the share of `member`.
    pub(super) fn kept_for(
        &self,
        member: Member,
        chunk: ChunkId,
        field: Field,
        range: &Range<usize>,
    ) -> Option<Region> {
        let part = self.packing.part(chunk, member);
        let shared = overlap(&part, range)?;
        Some(Region {
            buffer: Buffer::State(chunk, field, member),
            dtype: self.dtype(chunk, field),
            range: shared.start - part.start..shared.end - part.start,
        })
    }

    pub(super) fn stats(&self) -> Stats {
        let chunk = |chunk| ChunkStats {
            utilisation: self.packing.utilisation(chunk),
            non_finite: self.non_finite.contains(&chunk),
        };
        Stats { chunks: (0..self.packing.chunks.len()).map(chunk).collect(), ..self.counters() }
    }

    /// The [`Stats`], but for those of each chunk.
    pub fn counters(&self) -> Stats {
        let bytes_in = |tier| self.budget.allocated.bytes_in(tier, &self.config) as u64;
        Stats {
            state_bytes: self.budget.allocated.state_bytes() as u64,
            disk_bytes: bytes_in(Tier::Disk),
            host_bytes: bytes_in(Tier::Host),
            gpu_bytes: bytes_in(Tier::Gpu),
            ..self.stats.clone()
        }
    }
}
