//! Names this rank's pieces of the state, for a checkpoint to be written from or loaded into.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Action, Manager, Then};
use crate::layout::packing::overlap;
use crate::layout::table::{WORD, words};
use crate::recovery::contents::{SavedMoments, SavedState, SavedTable};
use crate::update::custom::Blob;
use crate::{
    Buffer, Contents, Dtype, Error, Field, LoopState, Manifest, Member, Metadata, OptimizerId, Piece, Role,
    SavedModel, SavedTensor, Serial, Snapshot, TableId, TableSpec, TensorId, TensorSpec, Work,
};

const ANOTHER_URI: &str = "give the job another checkpoint.uri to start afresh";

impl Manager {
    /// Hands out the last commit, if that is wanted and this rank has its loop state.
    pub(super) fn take_snapshot(&mut self) {
        let state = self.retained.metadata().zip(self.retained.loop_state(self.shards.rank));
        let Some((metadata, loop_state)) = state.filter(|_| self.commits.wants_snapshot) else { return };
        let snapshot = self.snapshot(self.retained.committed, metadata, loop_state.clone());
        self.queue.push(Action::Save(snapshot));
        self.commits.wants_snapshot = false;
    }

    /// This rank's share of a commit. Its buffers have the same names on a rank that keeps a copy.
    pub fn snapshot(&self, serial: Serial, metadata: &Metadata, loop_state: LoopState) -> Snapshot {
        let ((contents, pieces), grid) = (self.describe(metadata), &self.shards.config.grid);
        Snapshot {
            serial,
            step: metadata.clock.step,
            contents: (grid.data_rank(self.shards.rank) == 0).then_some(contents),
            pieces: if grid.index(self.shards.rank, Role::Replicate) == 0 { pieces } else { Vec::new() },
            loop_state,
            spare_bytes: self.memory.budget.spare_bytes(&self.shards.config, &self.shards.packing.chunks),
        }
    }

    fn describe(&self, metadata: &Metadata) -> (Contents, Vec<Piece>) {
        let mut optimizers: BTreeMap<TensorId, Vec<SavedMoments>> = BTreeMap::new();
        for (&(optimizer, tensor), &steps) in metadata.updates.iter().filter(|(_, steps)| **steps > 0) {
            let chunk = self.shards.packing.tensors[tensor].chunk;
            let exists = |&index: &usize| metadata.fields.contains(&(chunk, Field::Moment(optimizer, index)));
            let moments = (0..2).take_while(exists).count();
            optimizers.entry(tensor).or_default().push(SavedMoments { optimizer, moments, steps });
        }
        let mut blobs: BTreeMap<TensorId, Vec<(OptimizerId, Blob)>> = BTreeMap::new();
        for (&(optimizer, tensor), &blob) in &metadata.blobs {
            blobs.entry(tensor).or_default().push((optimizer, blob));
        }
        let (mut models, mut pieces, mut ids) = (Vec::new(), Vec::new(), 0..);
        for (model, manifest) in metadata.models.iter().enumerate() {
            let (mut tensors, deleted) = (Vec::new(), metadata.deleted.get(&model).copied());
            let specs = manifest.tensors.iter().zip(&mut ids);
            for (TensorSpec { name, shape, strides, .. }, id) in specs.filter(|_| deleted.is_none()) {
                let blobs = blobs.remove(&id).unwrap_or_default();
                let own = blobs.iter().filter(|(_, blob)| blob.member == self.shards.member);
                pieces.extend(own.map(|&(optimizer, blob)| blob_piece(model, name, optimizer, blob)));
                let saved = SavedTensor {
                    name: name.clone(),
                    shape: shape.clone(),
                    strides: strides.clone(),
                    has_master: metadata
                        .fields
                        .contains(&(self.shards.packing.tensors[id].chunk, Field::Master)),
                    optimizers: optimizers.remove(&id).unwrap_or_default(),
                    states: blobs
                        .iter()
                        .map(|&(optimizer, blob)| SavedState { optimizer, bytes: blob.bytes })
                        .collect(),
                };
                let weights = if saved.has_master { Field::Master } else { Field::Working };
                pieces.extend(self.pieces(model, id, &saved, weights, self.shards.member));
                tensors.push(saved);
            }
            models.push(SavedModel { moments: manifest.moments, tensors, deleted });
        }
        pieces.extend(
            (0..metadata.tables.len()).filter_map(|table| self.table_piece(table, self.shards.member)),
        );
        let table = |spec: &TableSpec| {
            let TableSpec { name, description, rows, row_bytes } = spec.clone();
            SavedTable { name, description, rows, row_bytes }
        };
        let contents = Contents {
            step: metadata.clock.step,
            skipped_steps: metadata.clock.skipped_steps,
            loss_scale: metadata.loss_scale.saved(),
            models,
            tables: metadata.tables.iter().map(table).collect(),
        };
        (contents, pieces)
    }

    /// Tables are loaded now. Models wait for the trainer, which knows their types.
    pub(super) fn open_checkpoint(&mut self, contents: Contents) -> Result<(), Error> {
        (self.progress.clock.step, self.progress.clock.skipped_steps) =
            (contents.step, contents.skipped_steps);
        self.progress.loss_scale.restore(contents.loss_scale);
        let models = contents.models.iter().enumerate();
        self.models.deleted = models.filter_map(|(model, saved)| Some((model, saved.deleted?))).collect();
        self.models.unloaded = contents.models.into();
        for (table, SavedTable { name, description, rows, row_bytes }) in
            contents.tables.into_iter().enumerate()
        {
            self.add_table(TableSpec { name, description, rows, row_bytes })?;
            let pieces =
                self.shards.parts.iter().filter_map(|&member| self.table_piece(table, member)).collect();
            self.queue.run(Work::Load(pieces), Then::Nothing);
        }
        Ok(())
    }

    /// Fills the newest model, whose tensors are `ids`, from the checkpoint.
    pub(super) fn load(
        &mut self,
        manifest: &Manifest,
        ids: Range<TensorId>,
        saved: &SavedModel,
    ) -> Result<(), Error> {
        let model = self.models.manifests.len() - 1;
        let tensors = ids.zip(matching(manifest, saved)?).filter_map(|(id, tensor)| Some((id, tensor?)));
        for (id, tensor) in tensors.clone() {
            let chunk = self.shards.packing.tensors[id].chunk;
            if tensor.has_master && self.shards.packing.chunks[chunk].dtype != Dtype::Fp32 {
                self.allocate(chunk, Field::Master);
            }
            for &SavedMoments { optimizer, moments, steps } in &tensor.optimizers {
                self.progress.updates.insert((optimizer, id), steps);
                (0..moments.min(2))
                    .for_each(|index| _ = self.allocate(chunk, Field::Moment(optimizer, index)));
            }
        }
        let (mut pieces, mut casts) = (Vec::new(), Vec::new());
        for (id, tensor) in tensors {
            for &SavedState { optimizer, bytes } in &tensor.states {
                let member = self.custom.emptiest(self.shards.group.len());
                let blob = Blob { number: self.custom.take_number(), member, bytes };
                self.custom.blobs.insert((optimizer, id), blob);
                self.provide_blob(blob);
                let is_kept = self.shards.parts.contains(&member);
                pieces.extend(is_kept.then(|| blob_piece(model, &tensor.name, optimizer, blob)));
            }
            let (chunk, range) =
                (self.shards.packing.tensors[id].chunk, &self.shards.packing.tensors[id].range);
            let weights = self.shards.exact_weights(chunk);
            pieces.extend(
                self.shards.parts.iter().flat_map(|&member| self.pieces(model, id, tensor, weights, member)),
            );
            casts.extend(
                self.shards
                    .conversions(chunk, Field::Master, Field::Working, range)
                    .filter(|_| weights == Field::Master),
            );
        }
        self.queue.run(Work::Load(pieces), Then::Nothing);
        self.queue.run(Work::Combine(casts), Then::Nothing);
        Ok(())
    }

    /// What `member` keeps of a tensor's `weights` and moments.
    fn pieces(
        &self,
        model: usize,
        id: TensorId,
        saved: &SavedTensor,
        weights: Field,
        member: Member,
    ) -> Vec<Piece> {
        let (tensor, name) = (&self.shards.packing.tensors[id], &saved.name);
        let moments = saved.optimizers.iter().flat_map(|&SavedMoments { optimizer, moments, .. }| {
            (0..moments.min(2)).map(move |index| {
                (Field::Moment(optimizer, index), Contents::moment_array(model, name, optimizer, index))
            })
        });
        let piece = |(field, array)| {
            let start = overlap(&self.shards.packing.part(tensor.chunk, member), &tensor.range)?.start
                - tensor.range.start;
            Some(Piece {
                array,
                start,
                region: self.shards.kept_for(member, tensor.chunk, field, &tensor.range)?,
            })
        };
        [(weights, Contents::weights_array(model, name))]
            .into_iter()
            .chain(moments)
            .filter_map(piece)
            .collect()
    }

    fn table_piece(&self, table: TableId, member: Member) -> Option<Piece> {
        let (spec, members) = (&self.tables.specs[table], self.shards.group.len());
        let bytes = spec.bytes_of(member, members);
        (bytes > 0).then(|| Piece {
            array: Contents::table_array(&spec.name),
            start: (member * spec.rows_per_member(members)).saturating_mul(spec.row_bytes) / WORD.bytes(),
            region: words(Buffer::Table(table, member), 0..bytes),
        })
    }
}

fn blob_piece(model: usize, tensor: &str, optimizer: OptimizerId, blob: Blob) -> Piece {
    Piece {
        array: Contents::state_array(model, tensor, optimizer),
        start: 0,
        region: blob.region(0..blob.bytes),
    }
}

/// The saved tensor of each of the manifest's, by name.
fn matching<'a>(manifest: &Manifest, saved: &'a SavedModel) -> Result<Vec<Option<&'a SavedTensor>>, Error> {
    let refuse =
        |what| Error::ModelMismatch(format!("the checkpoint is of another model: {what}; {ANOTHER_URI}"));
    let mut unmatched: BTreeMap<_, _> = saved.tensors.iter().map(|tensor| (&tensor.name, tensor)).collect();
    let (mut tensors, unsaved) = (Vec::new(), BTreeSet::from_iter(&manifest.unsaved));
    for TensorSpec { name, shape, strides, .. } in &manifest.tensors {
        if unsaved.contains(name) {
            tensors.push(None);
            continue;
        }
        let tensor = unmatched.remove(name).ok_or_else(|| refuse(format!("it lacks {name}")))?;
        if tensor.shape != *shape {
            return Err(refuse(format!("{name} has the shape {:?} there, and {shape:?} here", tensor.shape)));
        }
        // The stride of a dimension of one means nothing.
        let moving = |strides: &[usize]| {
            Vec::from_iter(strides.iter().zip(shape).filter(|(_, n)| **n > 1).map(|(s, _)| *s))
        };
        if moving(&tensor.strides) != moving(strides) {
            return Err(refuse(format!(
                "{name} has the strides {:?} there, and {strides:?} here",
                tensor.strides
            )));
        }
        tensors.push(Some(tensor));
    }
    if let Some(extra) = saved.tensors.iter().find(|tensor| unmatched.contains_key(&tensor.name)) {
        return Err(refuse(format!("it has {}, which this model lacks", extra.name)));
    }
    if saved.moments != manifest.moments {
        let (there, here) = (saved.moments, manifest.moments);
        return Err(refuse(format!(
            "its optimizer keeps {there} moments for each weight, and this one {here}"
        )));
    }
    Ok(tensors)
}
