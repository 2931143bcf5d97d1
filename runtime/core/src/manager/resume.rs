//! Starts a manager on what an earlier attempt has left, and takes the models of its new trainer for the old ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Manager, Then};
use crate::layout::table::words;
use crate::order::Sequencer;
use crate::{
    Answer, Buffer, Config, Contents, Error, Exchange, Field, LoopState, Manifest, Member, Metadata,
    Placement, Plan, Rank, Region, Retained, Transfer, WINDOW_BYTES, Work,
};

/// Where a rank's state comes from.
#[derive(Debug)]
pub enum Origin<'a> {
    /// From its trainer, as training has yet to begin.
    Nothing,
    /// From the sidecars' memory: its [settled](Retained::settle) retained state, the plan, and its slice's metadata.
    Memory(Box<Retained>, &'a Plan, &'a Metadata),
    /// From a checkpoint, through [`Work::Load`].
    Checkpoint(Contents, LoopState),
}

/// The ranks that `rank` exchanges messages with. The relation is mutual.
pub fn neighbours(placement: &Placement, plan: &Plan, rank: Rank) -> BTreeSet<Rank> {
    let grid = &placement.grid;
    let guarding = grid.slice(rank).into_iter().flat_map(|a| placement.guardians(a).map(move |b| (a, b)));
    let pairs = guarding.chain(plan.loops.iter().map(|transfer| (transfer.from, transfer.to)));
    let paired = pairs.filter(|&(a, b)| (a == rank) != (b == rank)).map(|(a, b)| a + b - rank);
    paired.chain(Sequencer::new(grid, rank, false).neighbours()).collect()
}

impl Manager {
    /// The manager of `rank` for a new attempt. `buffers` are those that earlier ones have left on its device.
    pub fn resume(
        config: Config,
        rank: Rank,
        placement: Arc<Placement>,
        origin: Origin<'_>,
        buffers: BTreeSet<Buffer>,
    ) -> Result<Self, Error> {
        let mut manager = Self::blank(config, rank, placement, buffers);
        match origin {
            Origin::Nothing => manager.start_afresh(LoopState::default()),
            Origin::Memory(retained, plan, metadata) => manager.inherit(*retained, plan, metadata)?,
            Origin::Checkpoint(contents, loop_state) => {
                manager.start_afresh(loop_state);
                manager.open_checkpoint(contents)?;
            }
        }
        manager.commits.saved_step = manager.progress.clock.step;
        manager.check_budget()?;
        Ok(manager)
    }

    /// Ends the attempt. Any [`Action::Commit`](super::Action::Commit) that has not been polled must be done first.
    pub fn into_retained(self) -> Retained {
        self.retained
    }

    /// Whether the rank has all the parts that it is to keep, and its guardians have its loop state.
    pub fn is_restored(&self) -> bool {
        let is_guarded = self.guard.first_loop_state.is_some() && self.guard.unanswered == 0;
        is_guarded && self.shards.parts.iter().all(|part| self.retained.parts.contains(part))
    }

    /// Whether a pod could leave its state with the others, as far as this rank's room goes. `nodes` has the node
    /// of each pod.
    pub fn can_hand_over(&self, nodes: &[String]) -> bool {
        let Some(metadata) = self.retained.metadata() else { return false };
        self.shards.placement.is_redundant() || {
            let (config, plan) = (self.shards.config.clone(), Plan::default());
            let placement = Arc::new(Placement::new(&config.grid, nodes, 1));
            let origin = Origin::Memory(Box::default(), &plan, metadata);
            placement.is_redundant()
                && Self::resume(config, self.shards.rank, placement, origin, BTreeSet::new()).is_ok()
        }
    }

    pub(super) fn start_afresh(&mut self, loop_state: LoopState) {
        self.memory.free_where(&mut self.queue, |_| true);
        self.memory.allocate_window(&mut self.queue);
        self.retained.parts = self.shards.parts.iter().copied().collect();
        self.adopt_loop_state(loop_state);
    }

    fn inherit(&mut self, retained: Retained, plan: &Plan, metadata: &Metadata) -> Result<(), Error> {
        self.retained =
            Retained { committed: plan.serial, voted: plan.serial, is_finished: false, ..retained };
        self.commits.serial = plan.serial;
        // Once every rank has its own parts, one that was taken over from a leaving pod only uses up room.
        if plan.parts.is_empty() {
            self.retained.parts.retain(|part| self.shards.parts.contains(part));
        }
        let whole = metadata.blobs.values().filter(|blob| self.retained.parts.contains(&blob.member));
        let blobs: BTreeSet<_> = whole.map(|blob| blob.number).collect();
        // What came after the commit goes: the trainer will do it again.
        self.memory.free_where(&mut self.queue, |buffer| match buffer {
            Buffer::State(chunk, field, member) => {
                let meaning = if field == Field::Gradient { Field::Working } else { field };
                !metadata.fields.contains(&(chunk, meaning)) || !self.retained.parts.contains(&member)
            }
            Buffer::Table(table, member) => {
                table >= metadata.tables.len() || !self.retained.parts.contains(&member)
            }
            Buffer::Blob(number) => !blobs.contains(&number),
            _ => true,
        });
        self.memory.allocate_window(&mut self.queue);
        self.models.deleted = metadata.deleted.clone();
        for (manifest, &choice) in metadata.models.iter().zip(&metadata.choices) {
            self.add_model(manifest.clone(), choice)?;
        }
        metadata.tables.iter().try_for_each(|spec| self.add_table(spec.clone()))?;
        if metadata.fields.iter().any(|&(chunk, _)| chunk >= self.shards.packing.chunks.len())
            || (metadata.updates.keys().chain(metadata.blobs.keys()))
                .any(|&(_, tensor)| tensor >= self.shards.packing.tensors.len())
            || metadata.blobs.values().any(|blob| blob.member >= self.shards.group.len())
        {
            return Err(Error::BadMessage("metadata of no such chunk or tensor"));
        }
        metadata.fields.iter().for_each(|&(chunk, field)| _ = self.allocate(chunk, field));
        for &blob in metadata.blobs.values() {
            self.custom.next_number = self.custom.next_number.max(blob.number.saturating_add(1));
            self.provide_blob(blob);
        }
        self.custom.blobs = metadata.blobs.clone();
        (self.progress.updates, self.progress.loss_scale, self.progress.clock) =
            (metadata.updates.clone(), metadata.loss_scale, metadata.clock);
        self.retained.metadata = Some(metadata.clone());

        let rank = self.shards.rank;
        for transfer in plan.parts.iter().filter(|transfer| [transfer.from, transfer.to].contains(&rank)) {
            self.transfer(transfer);
        }
        let mut own = self.retained.loop_state(rank).cloned();
        for &Transfer { from, to, of } in &plan.loops {
            let state = self.retained.loop_state(of).filter(|_| from == rank).cloned();
            match state {
                state if to == rank => own = state,
                Some(state) => self.return_loop_state(to, &state),
                None => {}
            }
        }
        own.into_iter().for_each(|state| self.adopt_loop_state(state));
        Ok(())
    }

    fn transfer(&mut self, &Transfer { from, to, of }: &Transfer) {
        for whole in self.regions_of_part(of) {
            let (len, most) = (whole.range.len(), WINDOW_BYTES / whole.dtype.bytes());
            for region in (0..len).step_by(most).map(|start| whole.slice(start..len.min(start + most))) {
                let mut exchange = Exchange::default();
                match from == self.shards.rank {
                    true => exchange.send(to, region),
                    false => exchange.receive(from, region.dtype, region, 0.0),
                }
                self.queue.run(Work::Exchange(exchange), Then::Nothing);
            }
        }
        if to == self.shards.rank {
            self.queue.then(Then::Received(of));
        }
    }

    fn regions_of_part(&self, member: Member) -> Vec<Region> {
        let fields = self.shards.fields.iter().filter(|(_, field)| *field != Field::Gradient).filter_map(
            |&(chunk, field)| {
                self.shards.kept_for(member, chunk, field, &self.shards.packing.part(chunk, member))
            },
        );
        let tables = self.tables.specs.iter().enumerate().map(|(table, spec)| {
            words(Buffer::Table(table, member), 0..spec.bytes_of(member, self.shards.group.len()))
        });
        let blobs = self.custom.blobs.values().filter(|blob| blob.member == member);
        fields.chain(tables).chain(blobs.map(|blob| blob.region(0..blob.bytes))).collect()
    }

    /// Answers a `Register` of a model that is here already.
    pub(super) fn attach(&mut self, manifest: &Manifest) -> Result<(), Error> {
        if let Some((kept, new)) =
            self.models.manifests[self.models.attached].first_differing_tensor(manifest)
        {
            return Err(Error::ModelMismatch(format!(
                "the restarted trainer has {new} where the sidecars keep {kept}; the script must shard the same \
                 models in the same order each time that it runs"
            )));
        }
        let first: usize =
            self.models.manifests[..self.models.attached].iter().map(|model| model.tensors.len()).sum();
        let tensors = first..first + manifest.tensors.len();
        let positions = tensors.map(|tensor| self.shards.packing.position(tensor)).collect();
        self.prepare_launches();
        self.answer_after_work(Vec::new(), Answer::Registered(positions));
        Ok(())
    }

    /// A step without them would leave them out of training, and of the next checkpoint.
    pub(super) fn check_all_attached(&self) -> Result<(), Error> {
        let kept = self
            .models
            .manifests
            .iter()
            .skip(self.models.attached)
            .flat_map(|model| &model.tensors)
            .map(|t| &t.name);
        let saved = self.models.unloaded.iter().flat_map(|model| &model.tensors).map(|tensor| &tensor.name);
        let deleted = self
            .models
            .unloaded
            .iter()
            .filter_map(|model| model.deleted)
            .map(|_| "weights that it has since deleted");
        match kept.chain(saved).map(String::as_str).chain(deleted).next() {
            Some(name) => Err(Error::ModelMismatch(format!(
                "the job had a model with {name} at step {}, but the script has not sharded it again; shard every \
                 model before the training loop",
                self.progress.clock.step
            ))),
            None => Ok(()),
        }
    }
}
