//! `manifest.json`. Every later release must read what this one writes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shardkeep_core::{Contents, Dtype, Grid, Role};

use crate::{Error, Result};

/// Rises with any change that an older release would misread.
const FORMAT: u32 = 1;

pub(crate) const MANIFEST_FILE: &str = "manifest.json";

/// The bytes that each of [`File::mib_crc32s`] covers.
pub(crate) const MIB: usize = 1 << 20;

/// The outside of the file, which no format may change.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    /// Of the text of `checkpoint`.
    crc32: u32,
    #[serde(borrow)]
    checkpoint: &'a RawValue,
}

/// What a checkpoint holds, and where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Every other file of its folder.
    pub files: Vec<File>,
    /// One, unless the job has a model axis.
    pub slices: Vec<Slice>,
}

/// One file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    /// Its name in the folder.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// Its checksum.
    pub crc32: u32,
    /// The checksum of each MiB, with which a part is verified as it is read. Earlier releases wrote none.
    #[serde(default)]
    pub mib_crc32s: Vec<u32>,
}

/// The state of one slice of the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    /// What its arrays mean.
    pub contents: Contents,
    pub(crate) arrays: BTreeMap<String, Array>,
    /// The file of each data rank's loop state.
    pub loops: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Array {
    pub dtype: Dtype,
    /// In the order of the elements: a file, the first byte there, and how many elements.
    pub pieces: Vec<(usize, u64, usize)>,
}

/// What one rank has written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    #[serde(with = "as_json")]
    pub(crate) contents: Option<Contents>,
    pub(crate) loop_file: File,
    pub(crate) state_file: Option<File>,
    /// An array, its type, the first byte in the file, and how many elements.
    pub(crate) pieces: Vec<(String, Dtype, u64, usize)>,
}

/// `Contents` leaves out its empty fields, which the encoding between sidecars cannot tell.
mod as_json {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};
    use shardkeep_core::Contents;

    pub fn serialize<S: Serializer>(contents: &Option<Contents>, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&serde_json::to_string(contents).map_err(ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Contents>, D::Error> {
        serde_json::from_str(&String::deserialize(from)?).map_err(de::Error::custom)
    }
}

impl Manifest {
    /// Takes the share of each rank in turn, which is also the order of their elements.
    pub fn new(grid: &Grid, shares: impl IntoIterator<Item = Share>) -> Self {
        let mut manifest = Self { files: Vec::new(), slices: vec![Slice::default(); grid.size(Role::Model)] };
        for (rank, share) in shares.into_iter().enumerate() {
            let slice = &mut manifest.slices[grid.index(rank, Role::Model)];
            share.contents.into_iter().for_each(|contents| slice.contents = contents);
            slice.loops.push(manifest.files.len());
            manifest.files.push(share.loop_file);
            for (array, dtype, offset, elements) in share.pieces {
                let array = slice.arrays.entry(array).or_insert(Array { dtype, pieces: Vec::new() });
                array.pieces.push((manifest.files.len(), offset, elements));
            }
            manifest.files.extend(share.state_file);
        }
        manifest
    }

    pub(crate) fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        let checkpoint = &*serde_json::value::to_raw_value(self)?;
        let crc32 = crc32fast::hash(checkpoint.get().as_bytes());
        serde_json::to_vec(&Envelope { format: FORMAT, crc32, checkpoint })
    }

    /// `location` is for errors.
    pub(crate) fn from_json(json: &[u8], location: &str) -> Result<Self> {
        let damaged = |what: String| Error::Damaged(location.to_owned(), format!("{MANIFEST_FILE} {what}"));
        let unreadable = |error| damaged(format!("cannot be read: {error}"));
        let Envelope { format, crc32, checkpoint } = serde_json::from_slice(json).map_err(unreadable)?;
        if format > FORMAT {
            return Err(Error::Failed(format!(
                "{location} has format {format}, and this release reads up to {FORMAT}; upgrade shardkeep"
            )));
        }
        if format == 0 || crc32fast::hash(checkpoint.get().as_bytes()) != crc32 {
            return Err(damaged("does not match its checksum".into()));
        }
        let manifest: Self = serde_json::from_str(checkpoint.get()).map_err(unreadable)?;
        manifest.is_sound().then_some(manifest).ok_or_else(|| damaged("points outside its files".into()))
    }

    fn is_sound(&self) -> bool {
        let holds = |dtype: Dtype, &(file, offset, elements): &(usize, u64, usize)| {
            let end = (elements as u64)
                .checked_mul(dtype.bytes() as u64)
                .and_then(|bytes| bytes.checked_add(offset));
            self.files.get(file).zip(end).is_some_and(|(file, end)| end <= file.bytes)
                && offset.is_multiple_of(dtype.bytes() as u64)
        };
        let is_sound = |slice: &Slice| {
            !slice.loops.is_empty()
                && slice.loops.iter().all(|&file| file < self.files.len())
                && slice
                    .arrays
                    .values()
                    .all(|array| array.pieces.iter().all(|piece| holds(array.dtype, piece)))
        };
        let is_covered =
            |file: &File| [0, file.bytes.div_ceil(MIB as u64)].contains(&(file.mib_crc32s.len() as u64));
        !self.slices.is_empty() && self.slices.iter().all(is_sound) && self.files.iter().all(is_covered)
    }
}

#[cfg(test)]
mod tests {
    use shardkeep_core::SavedModel;

    use super::*;

    #[test]
    fn the_share_of_a_slices_first_rank_reaches_another_pod() {
        let models = vec![SavedModel { moments: 2, tensors: Vec::new(), deleted: None }];
        let loop_file = File { name: "loop".into(), bytes: 0, crc32: 0, mib_crc32s: Vec::new() };
        let contents = Some(Contents { models, ..Contents::default() });
        let share = Share { contents, loop_file, state_file: None, pieces: Vec::new() };
        assert_eq!(postcard::from_bytes(&postcard::to_stdvec(&share).unwrap()), Ok(share));
    }
}
