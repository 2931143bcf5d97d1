//! Frees the state of a model that every rank's trainer has let go of.
//!
//! Trainers collect their garbage at different times, so ranks agree on deletions at a meeting. A model that the
//! last commit has goes with the next step: until that commits, a restart or a checkpoint may need it.
//!
//! A deleted model keeps its numbers and its place in the packing. A restarted script shards it again, and gets
//! new buffers for it only if the script's own values are still the right ones.

use super::Manager;
use crate::order::Deletions;
use crate::{Buffer, Deleted, Error};

impl Manager {
    pub(super) fn propose_deletion(&mut self, model: usize, deleted: Deleted) -> Result<(), Error> {
        if model >= self.models.attached {
            return Err(Error::BadRequest("a deletion of no such model"));
        }
        if !self.models.deleted.contains_key(&model) {
            self.models.unused.insert(model, deleted);
        }
        Ok(())
    }

    /// At a step. The buffers go when it commits.
    pub(super) fn delete(&mut self, agreed: &Deletions) {
        for (&model, &deleted) in agreed {
            if self.models.unused.remove(&model).is_some() {
                self.models.deleted.insert(model, deleted);
                self.withdraw(model);
            }
        }
    }

    /// At a `Register`, to make room for the new model: frees those that no transaction has.
    pub(super) fn delete_uncommitted(&mut self, agreed: &Deletions) {
        let mut due = agreed.clone();
        due.retain(|&model, _| !self.is_in_transaction(model));
        self.delete(&due);
        self.free_deleted();
    }

    pub(super) fn free_deleted(&mut self) {
        for model in std::mem::take(&mut self.models.to_free) {
            if self.is_in_transaction(model) {
                self.models.to_free.push(model);
            } else {
                let chunks = &self.models.chunks[model];
                let is_its = |buffer| matches!(buffer, Buffer::State(chunk, ..) if chunks.contains(&chunk));
                self.memory.free_where(&mut self.queue, is_its);
            }
        }
    }

    /// Whether the last commit has it, or one that is prepared.
    fn is_in_transaction(&self, model: usize) -> bool {
        let prepared = self.retained.prepared.iter().map(|transaction| &transaction.metadata);
        let mut transactions = prepared.chain(self.retained.metadata());
        transactions.any(|known| model < known.models.len() && !known.deleted.contains_key(&model))
    }

    /// Takes a model out of the metadata, the budget and the forecast.
    fn withdraw(&mut self, model: usize) {
        let (chunks, shards) = (self.models.chunks[model].clone(), &mut self.shards);
        let moments = self.models.manifests[model].moments;
        self.memory.budget.forget(&shards.config, &shards.packing, chunks.clone(), moments, &shards.parts);
        let fields: Vec<_> = shards.fields.extract_if(.., |(chunk, _)| chunks.contains(chunk)).collect();
        for (buffer, bytes) in fields.into_iter().flat_map(|(chunk, field)| shards.buffers_of(chunk, field)) {
            self.memory.budget.allocated.remove(buffer, bytes);
        }
        self.progress
            .updates
            .retain(|&(_, tensor), _| !chunks.contains(&shards.packing.tensors[tensor].chunk));
        self.custom.blobs.retain(|&(_, tensor), _| !chunks.contains(&shards.packing.tensors[tensor].chunk));
        shards.packing.chunks[chunks.clone()].iter_mut().for_each(|chunk| chunk.is_deleted = true);
        self.weights.forecast.forget(&chunks);
        self.models.to_free.push(model);
    }
}
