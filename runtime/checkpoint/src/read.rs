//! Checks a checkpoint, and reads any part of it.

use std::ops::Range;

use shardkeep_core::{Dtype, LoopState};

use crate::manifest::{Array, MANIFEST_FILE};
use crate::{Error, File, Manifest, Name, Result, Store};

/// The most that is read at once.
const SEGMENT_BYTES: usize = 8 << 20;

/// Room for some ten million pieces.
const MAX_MANIFEST_BYTES: u64 = 256 << 20;

/// One whose manifest is sound. Its other files are only once they are [verified](Self::verify).
#[derive(Debug)]
pub struct Checkpoint {
    store: Store,
    /// Its folder.
    pub name: Name,
    /// What it holds.
    pub manifest: Manifest,
}

impl Checkpoint {
    /// Reads the manifest.
    pub fn open(store: &Store, name: &Name) -> Result<Self> {
        let location = store.locate(name);
        let bytes = store.size(name, MANIFEST_FILE)?.ok_or_else(|| Error::Unfinished(location.clone()))?;
        if bytes > MAX_MANIFEST_BYTES {
            return Err(Error::Damaged(
                location,
                format!("{MANIFEST_FILE} is over {MAX_MANIFEST_BYTES} bytes"),
            ));
        }
        let manifest = Manifest::from_json(&store.get(name, MANIFEST_FILE, 0..bytes)?, &location)?;
        Ok(Self { store: store.clone(), name: name.clone(), manifest })
    }

    /// Where it is, for people.
    pub fn location(&self) -> String {
        self.store.locate(&self.name)
    }

    /// Checks the size and checksum of every `readers`th file, from the one at `reader`.
    pub fn verify(&self, reader: usize, readers: usize) -> Result<()> {
        // Small and large files alternate, so they are dealt out in pairs.
        let files = self.manifest.files.chunks(2).skip(reader).step_by(readers).flatten();
        for File { name, bytes, crc32 } in files {
            match self.store.size(&self.name, name)? {
                None => return Err(self.damaged(format!("{name} is missing"))),
                Some(found) if found != *bytes => {
                    return Err(self.damaged(format!("{name} has {found} bytes, not {bytes}")));
                }
                Some(_) => {}
            }
            let mut checksum = crc32fast::Hasher::new();
            for start in (0..*bytes).step_by(SEGMENT_BYTES) {
                checksum.update(&self.store.get(
                    &self.name,
                    name,
                    start..(start + SEGMENT_BYTES as u64).min(*bytes),
                )?);
            }
            if checksum.finalize() != *crc32 {
                return Err(self.damaged(format!("{name} does not match its checksum")));
            }
        }
        Ok(())
    }

    /// The loop state of a data rank. One that the writing job lacked takes another's.
    pub fn loop_state(&self, slice: usize, data_rank: usize) -> Result<Vec<u8>> {
        let loops = &self.manifest.slices[slice].loops;
        let File { name, bytes, .. } = &self.manifest.files[loops[data_rank % loops.len()]];
        if *bytes > LoopState::MAX_BYTES as u64 {
            return Err(self.damaged(format!("{name} is too large for a loop state")));
        }
        Ok(self.store.get(&self.name, name, 0..*bytes)?.to_vec())
    }

    /// Calls `take` with the type and the bytes of these elements of an array, segment by segment.
    pub fn read<E: From<Error>>(
        &self,
        slice: usize,
        array: &str,
        mut wanted: Range<usize>,
        mut take: impl FnMut(Dtype, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (Array { dtype, pieces }, mut start) = (self.array(slice, array)?, 0usize);
        for &(file, offset, elements) in pieces {
            let end = start.saturating_add(elements);
            while wanted.start < wanted.end.min(end) {
                let count = (wanted.end.min(end) - wanted.start).min(SEGMENT_BYTES / dtype.bytes());
                let first = offset + ((wanted.start - start) * dtype.bytes()) as u64;
                let range = first..first + (count * dtype.bytes()) as u64;
                take(*dtype, &self.store.get(&self.name, &self.manifest.files[file].name, range)?)?;
                wanted.start += count;
            }
            start = end;
        }
        if wanted.is_empty() { Ok(()) } else { Err(self.damaged(format!("{array} is too short")).into()) }
    }

    pub(crate) fn array(&self, slice: usize, array: &str) -> Result<&Array> {
        self.manifest.slices[slice].arrays.get(array).ok_or_else(|| self.damaged(format!("it lacks {array}")))
    }

    pub(crate) fn damaged(&self, what: String) -> Error {
        Error::Damaged(self.location(), what)
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
