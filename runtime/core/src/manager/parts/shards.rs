//! Which elements of each chunk a rank keeps, and in which buffers.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crate::layout::packing::{Packing, overlap};
use crate::{
    Buffer, ChunkId, Combine, Config, Dtype, Field, Member, Placement, Rank, Region, Role, TensorId,
};

#[derive(Debug)]
pub struct Shards {
    pub config: Config,
    pub rank: Rank,
    /// The ranks of this one's group, and its index among them.
    pub group: Arc<[Rank]>,
    pub member: Member,
    /// The ranks that keep the same parts in the other replicas, and its index among them.
    pub replicas: Arc<[Rank]>,
    pub replica: usize,
    pub placement: Arc<Placement>,
    /// The members whose parts it keeps up to date, itself first.
    pub parts: Vec<Member>,
    pub packing: Packing,
    /// Those that are allocated.
    pub fields: BTreeSet<(ChunkId, Field)>,
}

impl Shards {
    pub fn new(config: Config, rank: Rank, placement: Arc<Placement>) -> Self {
        Self {
            rank,
            group: config.grid.group(rank, Role::Shard).into(),
            replicas: config.grid.group(rank, Role::Replicate).into(),
            replica: config.grid.index(rank, Role::Replicate),
            member: config.grid.index(rank, Role::Shard),
            parts: placement.parts(rank),
            placement,
            packing: Packing::new(&config),
            fields: BTreeSet::new(),
            config,
        }
    }

    /// Its number among the ranks whose offers make a round: on GPUs the whole slice, and otherwise the group.
    pub fn offerer(&self) -> usize {
        usize::from(self.config.has_gpu) * self.replica * self.group.len() + self.member
    }

    /// The ranks to which this one sends what `writer` writes: the slice if that is itself, and else none.
    pub fn receivers_if_writer(&self, writer: Rank) -> Vec<Rank> {
        if writer == self.rank { self.config.grid.slice(writer) } else { Vec::new() }
    }

    /// The field that holds a chunk's weights most exactly.
    pub fn exact_weights(&self, chunk: ChunkId) -> Field {
        if self.fields.contains(&(chunk, Field::Master)) { Field::Master } else { Field::Working }
    }

    pub fn dtype(&self, chunk: ChunkId, field: Field) -> Dtype {
        self.config.dtype(self.packing.chunks[chunk].dtype, field)
    }

    pub fn own_part(&self, chunk: ChunkId) -> Range<usize> {
        self.packing.part(chunk, self.member)
    }

    /// The buffer of each part that this rank keeps, and its size.
    pub fn buffers_of(&self, chunk: ChunkId, field: Field) -> Vec<(Buffer, usize)> {
        let bytes = |member| self.packing.part(chunk, member).len() * self.dtype(chunk, field).bytes();
        self.parts.iter().map(|&member| (Buffer::State(chunk, field, member), bytes(member))).collect()
    }

    /// Where this rank keeps its share of the chunk's elements `range`, if it has one.
    pub fn kept(&self, chunk: ChunkId, field: Field, range: &Range<usize>) -> Option<Region> {
        self.kept_for(self.member, chunk, field, range)
    }

    /// The same for a tensor.
    pub fn kept_of(&self, tensor: TensorId, field: Field) -> Option<Region> {
        let tensor = &self.packing.tensors[tensor];
        self.kept(tensor.chunk, field, &tensor.range)
    }

    /// The same for the share of `member`.
    pub fn kept_for(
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

    /// What copies all that this rank keeps of `range` from one field to another.
    pub fn conversions(
        &self,
        chunk: ChunkId,
        from: Field,
        to: Field,
        range: &Range<usize>,
    ) -> impl Iterator<Item = Combine> {
        self.parts.iter().filter_map(move |&member| {
            let kept = |field| self.kept_for(member, chunk, field, range);
            Some(Combine { target: kept(to)?, source: kept(from)?, keep: 0.0 })
        })
    }
}
