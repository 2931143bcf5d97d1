//! Writes one rank's share of a checkpoint.

use shardkeep_core::{Buffer, Dtype, LoopState, Piece, Rank, Region, Snapshot};

use crate::manifest::MIB;
use crate::writer::{self, Writer};
use crate::{Error, File, Name, Result, Share, Store, header};

/// So many parts are sent at once with no memory to spare, and with plenty.
const PARTS_AT_ONCE: (usize, usize) = (3, 12);

/// A snapshot on its way into a store.
#[derive(Debug)]
pub struct Upload {
    snapshot: Snapshot,
    rank: Rank,
    parts_at_once: usize,
}

impl Upload {
    /// That of `rank`. It takes up to a quarter of the snapshot's spare memory, to send more parts at once.
    pub fn new(mut snapshot: Snapshot, rank: Rank) -> Self {
        // Widest first, which keeps every piece aligned.
        snapshot.pieces.sort_by_key(|piece| std::cmp::Reverse(piece.region.dtype.bytes()));
        let part = writer::part_bytes(snapshot.pieces.iter().map(|piece| piece.region.bytes().len()).sum());
        let more = (snapshot.spare_bytes / 4 / part).min(PARTS_AT_ONCE.1 - PARTS_AT_ONCE.0);
        snapshot.spare_bytes -= more * part;
        Self { snapshot, rank, parts_at_once: PARTS_AT_ONCE.0 + more }
    }

    /// The memory that is still spare.
    pub fn spare_bytes(&self) -> usize {
        self.snapshot.spare_bytes
    }

    /// Those whose bytes [`run`](Self::run) takes, in order.
    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.snapshot.pieces.iter().map(|piece| &piece.region)
    }

    /// `segments` may cut the bytes anywhere. If they end too soon, no file is left.
    pub fn run(self, store: &Store, name: &Name, segments: impl Iterator<Item = Vec<u8>>) -> Result<Share> {
        let loop_file = write_loop_state(store, name, self.rank, &self.snapshot.loop_state)?;
        self.run_beside(loop_file, store, name, segments)
    }

    /// The same, once the rank's loop state has been written.
    pub fn run_beside(
        self,
        loop_file: File,
        store: &Store,
        name: &Name,
        segments: impl Iterator<Item = Vec<u8>>,
    ) -> Result<Share> {
        let Self { snapshot: Snapshot { contents, pieces, .. }, rank, parts_at_once } = self;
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
        let written = write(store, name, file, end, parts_at_once, [header].into_iter().chain(segments))?;
        Ok(Share { contents, loop_file, state_file: Some(written), pieces })
    }
}

/// Writes that of `rank`.
pub fn write_loop_state(store: &Store, name: &Name, rank: Rank, state: &LoopState) -> Result<File> {
    let (file, bytes) = (format!("loop-{rank:05}.safetensors"), state.to_bytes());
    // Its parts share the one buffer, and so take no more memory.
    write(store, name, file, bytes.len(), PARTS_AT_ONCE.1, [bytes].into_iter())
}

fn write(
    store: &Store,
    name: &Name,
    file: String,
    bytes: usize,
    parts_at_once: usize,
    segments: impl Iterator<Item = Vec<u8>>,
) -> Result<File> {
    let mut writer = Writer::new(&store.objects, &format!("{name}/{file}"), bytes, parts_at_once)?;
    let (mut mibs, mut written) = (Vec::new(), 0);
    for segment in segments {
        let (end_of_last, rest) = segment.split_at(segment.len().min((MIB - written % MIB) % MIB));
        mibs.last_mut().into_iter().for_each(|last: &mut crc32fast::Hasher| last.update(end_of_last));
        for mib in rest.chunks(MIB) {
            mibs.push_mut(crc32fast::Hasher::new()).update(mib);
        }
        written += segment.len();
        writer.write(segment.into())?;
    }
    if written != bytes {
        let location = store.locate(name);
        return Err(Error::Failed(format!("{location} was given up: the store took no bytes for too long")));
    }
    writer.finish()?;
    let mut whole = crc32fast::Hasher::new();
    mibs.iter().for_each(|mib| whole.combine(mib));
    let mib_crc32s = mibs.into_iter().map(crc32fast::Hasher::finalize).collect();
    Ok(File { name: file, bytes: bytes as u64, crc32: whole.finalize(), mib_crc32s })
}

pub(crate) fn safetensors_dtype(dtype: Dtype) -> safetensors::Dtype {
    match dtype {
        Dtype::Fp32 => safetensors::Dtype::F32,
        Dtype::Bf16 => safetensors::Dtype::BF16,
        Dtype::Fp16 => safetensors::Dtype::F16,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksums_do_not_depend_on_how_the_bytes_are_cut() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path().to_str().unwrap()).unwrap();
        let name = Name { step: 1, stamp: 1, job: "job".into() };
        let bytes: Vec<u8> = (0..9 * MIB + 5).map(|at| (at % 251) as u8).collect();
        let wanted = (crc32fast::hash(&bytes), Vec::from_iter(bytes.chunks(MIB).map(crc32fast::hash)));
        for cut in [MIB / 3, MIB, 3 * MIB + 1, bytes.len()] {
            let segments = bytes.chunks(cut).map(<[u8]>::to_vec);
            let file = write(&store, &name, cut.to_string(), bytes.len(), 2, segments).unwrap();
            assert!(std::fs::read(folder.path().join(name.to_string()).join(file.name)).unwrap() == bytes);
            assert_eq!((file.crc32, file.mib_crc32s), wanted);
        }
    }
}
