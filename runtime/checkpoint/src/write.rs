//! Writes one rank's share of a checkpoint.

use object_store::{ObjectStoreExt, WriteMultipart};
use shardkeep_core::{Buffer, Dtype, Piece, Rank, Region, Snapshot};

use crate::{Error, File, Name, Result, Share, Store, header};

/// S3 takes parts of at least 5 MiB, and at most 10,000 of them.
const MIN_PART_BYTES: usize = 8 << 20;
const MAX_PARTS: usize = 9000;
const PARTS_AT_ONCE: usize = 3;

/// A snapshot on its way into a store.
#[derive(Debug)]
pub struct Upload {
    snapshot: Snapshot,
    rank: Rank,
}

impl Upload {
    /// That of `rank`.
    pub fn new(mut snapshot: Snapshot, rank: Rank) -> Self {
        // Widest first, which keeps every piece aligned.
        snapshot.pieces.sort_by_key(|piece| std::cmp::Reverse(piece.region.dtype.bytes()));
        Self { snapshot, rank }
    }

    /// Those whose bytes [`run`](Self::run) takes, in order.
    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.snapshot.pieces.iter().map(|piece| &piece.region)
    }

    /// `segments` may cut the bytes anywhere. If they end too soon, no file is left.
    pub fn run(self, store: &Store, name: &Name, segments: impl Iterator<Item = Vec<u8>>) -> Result<Share> {
        let (Snapshot { contents, pieces, loop_state, .. }, rank) = (self.snapshot, self.rank);
        let bytes = loop_state.to_bytes();
        let loop_file = File {
            name: format!("loop-{rank:05}.safetensors"),
            bytes: bytes.len() as u64,
            crc32: crc32fast::hash(&bytes),
        };
        store.put(name, &loop_file.name, bytes)?;
        if pieces.is_empty() {
            return Ok(Share { contents, loop_file, state_file: None, pieces: Vec::new() });
        }

        let tensor = |Piece { array, start, region }: &Piece| {
            let is_words = matches!(region.buffer, Buffer::Table(..) | Buffer::Blob(_));
            let dtype = if is_words { safetensors::Dtype::U16 } else { safetensors_dtype(region.dtype) };
            (format!("{array}@{start}"), dtype, vec![region.range.len()])
        };
        let header = header::write(pieces.iter().map(tensor), 8)?;
        let mut end = header.len();
        let place = |Piece { array, region, .. }: Piece| {
            end += region.bytes().len();
            (array, region.dtype, (end - region.bytes().len()) as u64, region.range.len())
        };
        let pieces = pieces.into_iter().map(place).collect();
        let file = format!("state-{rank:05}.safetensors");
        let crc32 = stream(store, name, &file, end, [header].into_iter().chain(segments))?;
        Ok(Share {
            contents,
            loop_file,
            state_file: Some(File { name: file, bytes: end as u64, crc32 }),
            pieces,
        })
    }
}

/// Returns the checksum.
fn stream(
    store: &Store,
    name: &Name,
    file: &str,
    bytes: usize,
    mut segments: impl Iterator<Item = Vec<u8>>,
) -> Result<u32> {
    let failed = |error| store.failed("write to", &error);
    let upload =
        store.runtime.block_on(store.objects.put_multipart(&store.path(name, file))).map_err(failed)?;
    let mut parts = WriteMultipart::new_with_chunk_size(upload, MIN_PART_BYTES.max(bytes / MAX_PARTS));
    let (mut checksum, mut written) = (crc32fast::Hasher::new(), 0);
    let sent = segments.try_for_each(|segment| {
        checksum.update(&segment);
        written += segment.len();
        store.runtime.block_on(async {
            parts.put(segment.into());
            parts.wait_for_capacity(PARTS_AT_ONCE).await.map_err(failed)
        })
    });
    let cut_short = || {
        Error::Failed(format!("{} was given up: the store took no bytes for too long", store.locate(name)))
    };
    match sent.and_then(|()| (written == bytes).then_some(()).ok_or_else(cut_short)) {
        Ok(()) => store.runtime.block_on(parts.finish()).map(|_| checksum.finalize()).map_err(failed),
        Err(error) => {
            _ = store.runtime.block_on(parts.abort());
            Err(error)
        }
    }
}

pub(crate) fn safetensors_dtype(dtype: Dtype) -> safetensors::Dtype {
    match dtype {
        Dtype::Fp32 => safetensors::Dtype::F32,
        Dtype::Bf16 => safetensors::Dtype::BF16,
        Dtype::Fp16 => safetensors::Dtype::F16,
    }
}
