//! Takes models in, and allocates the state that this rank keeps for them.

use std::ops::Range;
use std::sync::Arc;

use super::Manager;
use crate::memory::budget::Budget;
use crate::planner::Planner;
use crate::{Answer, Choice, ChunkId, ChunkStats, Deleted, Error, Field, Manifest, Stats, TensorId, Tier};

/// So that a job's status stays short.
const MAX_CHOICES_SHOWN: usize = 2;

impl Manager {
    /// The sizes of chunks and cache, and why, for the first models.
    pub fn plan(&self) -> Option<String> {
        let models = self
            .models
            .manifests
            .iter()
            .zip(&self.models.choices)
            .filter(|(model, _)| !model.tensors.is_empty());
        let choices = Vec::from_iter(models.take(MAX_CHOICES_SHOWN).map(|(_, choice)| choice.to_string()));
        let grown =
            if self.weights.has_grown { "; the cache has since grown to hold every weight" } else { "" };
        (!choices.is_empty()).then(|| choices.join("; for the next model, ") + grown)
    }

    /// What suits this rank, unless the job has the model from before. Rooms differ, so the meeting decides.
    pub(super) fn propose(&self, manifest: &Manifest) -> Result<Option<Choice>, Error> {
        (self.models.attached >= self.models.manifests.len())
            .then(|| self.planner().choose(manifest))
            .transpose()
    }

    fn planner(&self) -> Planner {
        Planner {
            config: self.shards.config.clone(),
            parts: self.shards.parts.len(),
            packing: self.shards.packing.clone(),
            pools: self.memory.pools.clone(),
            budget: self.memory.budget,
        }
    }

    pub(super) fn register(&mut self, manifest: Manifest, choice: Option<Choice>) -> Result<(), Error> {
        let model = self.models.attached;
        let is_back = self.models.deleted.get(&model) == Some(&Deleted::Unchanged);
        if is_back {
            self.models.deleted.remove(&model);
        }
        if model < self.models.manifests.len() {
            self.attach(&manifest)?;
            if is_back {
                self.provide(model)?;
            }
        } else {
            let manifest = Arc::new(manifest);
            let choice = choice.ok_or(Error::BadMessage("a new model with no sizes"))?;
            let tensors = self.add_model(manifest.clone(), choice)?;
            if let Some(saved) = self.models.unloaded.pop_front().filter(|saved| saved.deleted.is_none()) {
                self.load(&manifest, tensors.clone(), &saved)?;
            }
            let positions = tensors.map(|tensor| self.shards.packing.position(tensor)).collect();
            self.prepare_launches();
            self.answer_after_work(Vec::new(), Answer::Registered(positions));
        }
        self.models.attached += 1;
        Ok(())
    }

    /// Returns its tensors.
    pub(super) fn add_model(
        &mut self,
        manifest: Arc<Manifest>,
        choice: Choice,
    ) -> Result<Range<TensorId>, Error> {
        if !choice.is_sound(&self.shards.config) {
            return Err(Error::BadMessage("a chunk size that the settings rule out"));
        }
        let first_tensor = self.shards.packing.tensors.len();
        let chunks = self.shards.packing.add(&manifest.tensors, choice.sizes.chunk_bytes)?;
        let (model, tensors) = (self.models.manifests.len(), self.shards.packing.tensors.len());
        self.gradients.grow(tensors);
        self.models.manifests.push(manifest);
        self.models.choices.push(choice);
        self.models.chunks.push(chunks.clone());
        if self.models.deleted.contains_key(&model) {
            self.shards.packing.chunks[chunks].iter_mut().for_each(|chunk| chunk.is_deleted = true);
        } else {
            self.provide(model)?;
        }
        Ok(first_tensor..tensors)
    }

    /// Allocates the weights of a model that is packed, and the pools that it needs.
    fn provide(&mut self, model: usize) -> Result<(), Error> {
        let (chunks, shards) = (self.models.chunks[model].clone(), &mut self.shards);
        let (moments, sizes) = (self.models.manifests[model].moments, self.models.choices[model].sizes);
        shards.packing.chunks[chunks.clone()].iter_mut().for_each(|chunk| chunk.is_deleted = false);
        self.memory.budget.foresee(&shards.config, &shards.packing, chunks.clone(), moments, &shards.parts);
        let growth = self.memory.pools.growth(&shards.config, sizes, &shards.packing.chunks, chunks.start);
        for chunk in chunks {
            let packed = &self.shards.packing.chunks[chunk];
            // Clearing it in the middle of a step would take a GPU from its trainer.
            let gradient = (packed.trainable && self.shards.config.has_gpu).then_some(Field::Gradient);
            packed.weights().chain(gradient).for_each(|field| _ = self.allocate(chunk, field));
        }
        for (pool, bytes) in growth {
            self.memory.extend(pool, bytes, &mut self.queue)?;
        }
        self.weights.forecast.reset(self.shards.packing.live_chunks());
        Ok(())
    }

    /// Allocates a field unless it exists, and says whether it did.
    pub(super) fn allocate(&mut self, chunk: ChunkId, field: Field) -> bool {
        let is_new = self.shards.fields.insert((chunk, field));
        if is_new {
            for (buffer, bytes) in self.shards.buffers_of(chunk, field) {
                self.memory.allocate(buffer, bytes, &mut self.queue);
            }
        }
        is_new
    }

    pub(super) fn check_budget(&mut self) -> Result<(), Error> {
        if self.memory.take_growth() { self.check(self.memory.budget) } else { Ok(()) }
    }

    /// What the optimizer's state has yet to take of the GPU.
    pub(super) fn gpu_bytes_to_come(&self) -> usize {
        let (config, budget) = (&self.shards.config, &self.memory.budget);
        let peak = budget.peak(config, &self.shards.packing.chunks);
        peak.bytes_in(Tier::Gpu, config) - budget.allocated.bytes_in(Tier::Gpu, config)
    }

    /// Fails unless there is room for `budget`.
    pub(super) fn check(&self, budget: Budget) -> Result<(), Error> {
        if self.shards.config.room.holds(budget.needs(&self.shards.config, &self.shards.packing.chunks)) {
            return Ok(());
        }
        let live = self
            .models
            .manifests
            .iter()
            .enumerate()
            .filter(|(model, _)| !self.models.deleted.contains_key(model));
        Err(Planner { budget, ..self.planner() }
            .refusal(&Vec::from_iter(live.map(|(_, manifest)| manifest.as_ref()))))
    }

    pub(super) fn stats(&self) -> Stats {
        let chunk = |chunk| ChunkStats {
            utilisation: self.shards.packing.utilisation(chunk),
            non_finite: self.gradients.non_finite.contains(&chunk),
        };
        Stats {
            chunks: self.shards.packing.live_chunks().map(chunk).collect(),
            non_finite: self
                .progress
                .non_finite
                .and_then(|tensor| self.shards.packing.tensors.get(tensor))
                .map(|tensor| tensor.name.clone()),
            ..self.counters()
        }
    }

    /// The [`Stats`], but for those of each chunk.
    pub fn counters(&self) -> Stats {
        let bytes_in = |tier| self.memory.budget.allocated.bytes_in(tier, &self.shards.config) as u64;
        Stats {
            state_bytes: self.memory.budget.allocated.state_bytes() as u64,
            disk_bytes: bytes_in(Tier::Disk),
            host_bytes: bytes_in(Tier::Host),
            gpu_bytes: bytes_in(Tier::Gpu),
            waits: self.trainer.waits,
            ..self.queue.count_into(self.stats.clone())
        }
    }
}
