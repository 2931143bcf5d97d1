//! Packs tensors into chunks, and divides chunks among the members of a shard group.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::job::dtype::ALIGN_ELEMENTS;
use crate::{ChunkId, Config, Dtype, Error, Field, Layout, Member, Role, TensorId, TensorSpec};

/// The most chunks in a job: the size of the pin table.
pub const MAX_CHUNKS: usize = 1 << 16;

/// The largest parameter, in elements.
const MAX_TENSOR_ELEMENTS: usize = 1 << 34;

/// Where a tensor lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Its chunk.
    pub chunk: ChunkId,
    /// Its first element within the chunk.
    pub offset: usize,
    /// The room that the chunk takes when gathered.
    pub block_bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub name: String,
    pub chunk: ChunkId,
    /// Its elements within the chunk.
    pub range: Range<usize>,
}

impl Tensor {
    /// Its elements and the padding after them, so that neighbours join into one transfer.
    pub fn extent(&self) -> Range<usize> {
        self.range.start..self.range.end.next_multiple_of(ALIGN_ELEMENTS)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    pub dtype: Dtype,
    pub trainable: bool,
    /// Whether it holds a single tensor that is larger than a chunk.
    pub fused: bool,
    /// The room that it takes when gathered.
    pub block_bytes: usize,
    /// The elements in use. The rest of the block is never stored, sent or touched.
    pub len: usize,
    pub tensors: Vec<TensorId>,
    pub owner: Option<usize>,
    /// Whether its model has been deleted. It then has no buffers, and only keeps its number.
    pub is_deleted: bool,
}

impl Chunk {
    /// The part of its block that is in use.
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.bytes()
    }

    /// The room that it would take in another type.
    pub fn block_bytes_in(&self, dtype: Dtype) -> usize {
        self.block_bytes / self.dtype.bytes() * dtype.bytes()
    }

    /// The fields that it has from the start.
    pub fn weights(&self) -> impl Iterator<Item = Field> + use<> {
        let master = (self.trainable && self.dtype != Dtype::Fp32).then_some(Field::Master);
        [Field::Working].into_iter().chain(master)
    }

    /// Those that it has once it has trained, under an optimizer that keeps so many moments.
    pub fn fields(&self, moments: usize) -> impl Iterator<Item = Field> {
        let moments = (0..moments.min(2)).map(|index| Field::Moment(0, index));
        self.weights().chain(moments.chain([Field::Gradient]).filter(|_| self.trainable))
    }
}

/// Every tensor and chunk of a rank. It is the same on all ranks that hold one slice of the model.
#[derive(Clone, Debug)]
pub(crate) struct Packing {
    pub tensors: Vec<Tensor>,
    pub chunks: Vec<Chunk>,
    slack_bytes: usize,
    layout: Layout,
    /// What each member owns under [`Layout::Owner`].
    owned_bytes: Vec<usize>,
}

impl Packing {
    pub fn new(config: &Config) -> Self {
        Self {
            tensors: Vec::new(),
            chunks: Vec::new(),
            slack_bytes: config.slack_bytes(),
            layout: config.layout,
            owned_bytes: vec![0; config.grid.size(Role::Shard)],
        }
    }

    /// Packs one model, in order, into chunks of its own, and returns them.
    pub fn add(&mut self, specs: &[TensorSpec], chunk_bytes: usize) -> Result<Range<ChunkId>, Error> {
        let first = self.chunks.len();
        let mut open = BTreeMap::new();
        for spec in specs {
            let elements = spec.elements().filter(|count| (1..=MAX_TENSOR_ELEMENTS).contains(count));
            let elements = elements.ok_or_else(|| {
                Error::Limit(format!("{} must have from 1 to {MAX_TENSOR_ELEMENTS} elements", spec.name))
            })?;
            let padded = elements.next_multiple_of(ALIGN_ELEMENTS);
            let capacity = chunk_bytes / spec.dtype.bytes();
            let class = (spec.dtype, spec.trainable);
            let chunk = match open.get(&class) {
                Some(&chunk) if padded <= capacity - self.len(chunk) => chunk,
                _ => self.open(spec, padded * spec.dtype.bytes(), chunk_bytes)?,
            };
            if !self.chunks[chunk].fused {
                open.insert(class, chunk);
            }
            let offset = self.len(chunk);
            self.chunks[chunk].len += padded;
            self.chunks[chunk].tensors.push(self.tensors.len());
            self.tensors.push(Tensor { name: spec.name.clone(), chunk, range: offset..offset + elements });
        }
        if self.layout == Layout::Owner {
            self.assign_owners(first);
        }
        Ok(first..self.chunks.len())
    }

    pub fn is_live(&self, chunk: ChunkId) -> bool {
        self.chunks.get(chunk).is_some_and(|chunk| !chunk.is_deleted)
    }

    pub fn live_chunks(&self) -> impl Iterator<Item = ChunkId> {
        (0..self.chunks.len()).filter(|&chunk| self.is_live(chunk))
    }

    pub fn live_tensor(&self, tensor: TensorId) -> Option<&Tensor> {
        self.tensors.get(tensor).filter(|tensor| self.is_live(tensor.chunk))
    }

    /// The elements of `chunk` that `member` keeps.
    pub fn part(&self, chunk: ChunkId, member: usize) -> Range<usize> {
        let Chunk { len, owner, .. } = self.chunks[chunk];
        match owner {
            Some(owner) => 0..if owner == member { len } else { 0 },
            None => split(0..len, self.owned_bytes.len(), member),
        }
    }

    /// The length of `chunk` if its last parts were as long as its first.
    pub fn padded_len(&self, chunk: ChunkId) -> usize {
        let Chunk { len, owner, .. } = self.chunks[chunk];
        if owner.is_some() { len } else { self.part(chunk, 0).len() * self.owned_bytes.len() }
    }

    /// The member that keeps the most.
    pub fn busiest(&self) -> Member {
        (0..self.owned_bytes.len()).rev().max_by_key(|&member| self.owned_bytes[member]).unwrap_or(0)
    }

    pub fn position(&self, tensor: TensorId) -> Position {
        let Tensor { chunk, ref range, .. } = self.tensors[tensor];
        Position { chunk, offset: range.start, block_bytes: self.chunks[chunk].block_bytes }
    }

    /// Whether `chunk` exists and holds all of `tensors`.
    pub fn has_all(&self, chunk: ChunkId, mut tensors: impl Iterator<Item = TensorId>) -> bool {
        chunk < self.chunks.len()
            && tensors.all(|tensor| self.tensors.get(tensor).is_some_and(|tensor| tensor.chunk == chunk))
    }

    /// The extents of rising `tensors` of one chunk, with neighbours joined.
    pub fn runs(&self, tensors: impl IntoIterator<Item = TensorId>) -> Vec<Range<usize>> {
        let mut runs = Vec::<Range<usize>>::new();
        for extent in tensors.into_iter().map(|tensor| self.tensors[tensor].extent()) {
            match runs.last_mut() {
                Some(run) if run.end == extent.start => run.end = extent.end,
                _ => runs.push(extent),
            }
        }
        runs
    }

    /// The share of a chunk's block that holds weights.
    pub fn utilisation(&self, chunk: ChunkId) -> f64 {
        let Chunk { tensors, dtype, block_bytes, .. } = &self.chunks[chunk];
        let elements: usize = tensors.iter().map(|&tensor| self.tensors[tensor].range.len()).sum();
        (elements * dtype.bytes()) as f64 / *block_bytes as f64
    }

    fn len(&self, chunk: ChunkId) -> usize {
        self.chunks[chunk].len
    }

    fn open(&mut self, first: &TensorSpec, first_bytes: usize, chunk_bytes: usize) -> Result<ChunkId, Error> {
        if self.chunks.len() == MAX_CHUNKS {
            return Err(Error::Limit(format!("the models need over {MAX_CHUNKS} chunks; raise chunks.size")));
        }
        self.chunks.push(Chunk {
            dtype: first.dtype,
            trainable: first.trainable,
            fused: first_bytes > chunk_bytes,
            block_bytes: first_bytes.max(chunk_bytes) + self.slack_bytes,
            len: 0,
            tensors: Vec::new(),
            owner: None,
            is_deleted: false,
        });
        Ok(self.chunks.len() - 1)
    }

    /// Gives each chunk, largest first, to the member that owns the least of its model. Earlier models only break
    /// ties, since they may have been deleted.
    fn assign_owners(&mut self, first: ChunkId) {
        let mut chunks: Vec<_> = self.chunks[first..].iter_mut().collect();
        chunks.sort_by_key(|chunk| std::cmp::Reverse(chunk.bytes()));
        let mut loads = vec![0; self.owned_bytes.len()];
        for chunk in chunks {
            chunk.owner = (0..loads.len()).min_by_key(|&member| (loads[member], self.owned_bytes[member]));
            if let Some(member) = chunk.owner {
                loads[member] += chunk.bytes();
                self.owned_bytes[member] += chunk.bytes();
            }
        }
    }
}

/// Piece `index` of `range` cut into `pieces` aligned pieces. The last ones may be short or empty.
pub(crate) fn split(range: Range<usize>, pieces: usize, index: usize) -> Range<usize> {
    let size = range.len().div_ceil(pieces).next_multiple_of(ALIGN_ELEMENTS);
    let bound = |index: usize| (range.start + index * size).min(range.end);
    bound(index)..bound(index + 1)
}

/// What two ranges share, if anything.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|shared| !shared.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Grid;

    fn spec(elements: usize, dtype: Dtype, trainable: bool) -> TensorSpec {
        TensorSpec { name: "w".into(), shape: vec![elements], strides: vec![1], dtype, trainable }
    }

    fn packing(members: usize, layout: Layout) -> Packing {
        Packing::new(&Config { layout, ..Config::new(Grid::sharded(members)) })
    }

    #[test]
    fn an_oversized_tensor_gets_its_own_chunk_and_leaves_the_open_one_open() {
        let mut packing = packing(2, Layout::Sharded);
        packing.add(&[100, 300, 100, 100].map(|elements| spec(elements, Dtype::Fp32, true)), 1024).unwrap();
        let positions: Vec<_> =
            (0..4).map(|tensor| packing.position(tensor)).map(|p| (p.chunk, p.offset)).collect();
        assert_eq!(positions, [(0, 0), (1, 0), (0, 128), (2, 0)]);
        assert!(packing.chunks[1].fused);
        assert_eq!(packing.utilisation(0), 200.0 / 256.0);
    }

    #[test]
    fn owners_are_balanced_by_bytes() {
        let mut packing = packing(2, Layout::Owner);
        packing.add(&[256, 256, 256, 768].map(|elements| spec(elements, Dtype::Fp32, true)), 1024).unwrap();
        assert_eq!(packing.owned_bytes, [3072, 3072]);
    }

    #[test]
    fn an_absurd_shape_is_refused() {
        let huge = TensorSpec { shape: vec![usize::MAX, 2], ..spec(1, Dtype::Fp32, true) };
        assert!(matches!(packing(1, Layout::Sharded).add(&[huge], 1024), Err(Error::Limit(_))));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn tensors_never_overlap_and_parts_tile_each_chunk(
            tensors in prop::collection::vec((1..700usize, any::<bool>(), any::<bool>()), 1..40),
            members in 1..6usize,
            owner: bool,
        ) {
            let dtype = |half| if half { Dtype::Bf16 } else { Dtype::Fp32 };
            let specs: Vec<_> = tensors.iter().map(|&(len, half, trainable)| spec(len, dtype(half), trainable)).collect();
            let mut packing = packing(members, if owner { Layout::Owner } else { Layout::Sharded });
            for id in packing.add(&specs, 1024).unwrap() {
                let chunk = &packing.chunks[id];
                let mut end = 0;
                for &tensor in &chunk.tensors {
                    prop_assert_eq!((specs[tensor].dtype, specs[tensor].trainable), (chunk.dtype, chunk.trainable));
                    prop_assert_eq!(packing.tensors[tensor].range.start, end);
                    end = packing.tensors[tensor].extent().end;
                }
                prop_assert!(end * chunk.dtype.bytes() <= chunk.block_bytes);
                prop_assert!((0..members).flat_map(|member| packing.part(id, member)).eq(0..end));
            }
        }
    }
}
