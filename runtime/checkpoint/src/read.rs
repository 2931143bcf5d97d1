//! Checks a checkpoint, and reads any part of it.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use shardkeep_core::{Dtype, LoopState};

use crate::manifest::{Array, MANIFEST_FILE, MIB};
use crate::objects::{REQUEST_BYTES, cut};
use crate::{Error, File, Manifest, Name, Result, Store};

/// Room for some ten million pieces, or 20 TB.
const MAX_MANIFEST_BYTES: u64 = 256 << 20;

/// One whose manifest is sound. What is read from it is too, once it has been [checked](Self::check).
#[derive(Debug)]
pub struct Checkpoint {
    store: Store,
    /// Its folder.
    pub name: Name,
    /// What it holds.
    pub manifest: Manifest,
}

/// Some elements of an array.
pub type Wanted<'a> = (&'a str, Range<usize>);

/// Those of them that one request brings.
struct Cut {
    /// Which of the wanted ranges it is of, and how many of its elements come before.
    index: usize,
    skipped: usize,
    dtype: Dtype,
    /// In the file.
    bytes: Range<u64>,
}

impl Checkpoint {
    /// Reads the manifest.
    pub fn open(store: &Store, name: &Name) -> Result<Self> {
        let (location, file) = (store.locate(name), format!("{name}/{MANIFEST_FILE}"));
        let bytes = store.objects.size(&file)?.ok_or_else(|| Error::Unfinished(location.clone()))?;
        if bytes > MAX_MANIFEST_BYTES {
            return Err(Error::Damaged(
                location,
                format!("{MANIFEST_FILE} is over {MAX_MANIFEST_BYTES} bytes"),
            ));
        }
        let mut json = vec![0; bytes as usize];
        store.objects.read(&file, 0, &mut json)?;
        Ok(Self {
            store: store.clone(),
            name: name.clone(),
            manifest: Manifest::from_json(&json, &location)?,
        })
    }

    /// Where it is, for people.
    pub fn location(&self) -> String {
        self.store.locate(&self.name)
    }

    /// Checks the size and every byte of every `readers`th file, from the one at `reader`.
    pub fn verify(&self, reader: usize, readers: usize) -> Result<()> {
        self.check_sizes(reader, readers)?.into_iter().try_for_each(|file| self.scan(file, |_| {}))
    }

    /// The same, but for the bytes that can be verified as they are read.
    pub fn check(&self, reader: usize, readers: usize) -> Result<()> {
        let files = self.check_sizes(reader, readers)?.into_iter();
        files.filter(|file| file.mib_crc32s.is_empty()).try_for_each(|file| self.scan(file, |_| {}))
    }

    /// The loop state of a data rank. One that the writing job lacked takes another's.
    pub fn loop_state(&self, slice: usize, data_rank: usize) -> Result<Vec<u8>> {
        let loops = &self.manifest.slices[slice].loops;
        let (file, mut state) = (&self.manifest.files[loops[data_rank % loops.len()]], Vec::new());
        if file.bytes > LoopState::MAX_BYTES as u64 {
            return Err(self.damaged(format!("{} is too large for a loop state", file.name)));
        }
        self.scan(file, |bytes| state.extend_from_slice(bytes)).map(|()| state)
    }

    /// Calls `take` with segments of the wanted elements, in any order: the index in `wanted`, how many of its
    /// elements come before the segment, and the segment's type and bytes.
    pub fn read<E: From<Error>>(
        &self,
        slice: usize,
        wanted: &[Wanted<'_>],
        mut take: impl FnMut(usize, usize, Dtype, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let requests = self.plan(slice, wanted)?;
        // Whole MiBs, since those have the checksums.
        let ranges = requests.iter().map(|(&(file, _), cuts)| {
            let (file, ends) =
                (&self.manifest.files[file], cuts.iter().map(|cut| (cut.bytes.start, cut.bytes.end)));
            let (start, end) = ends.fold((u64::MAX, 0), |all, one| (all.0.min(one.0), all.1.max(one.1)));
            (file, start - start % MIB as u64..end.next_multiple_of(MIB as u64).min(file.bytes))
        });
        for (cuts, fetched) in requests.values().zip(self.fetch(ranges.collect())?) {
            let (start, bytes) = fetched?;
            for Cut { index, skipped, dtype, bytes: range } in cuts {
                take(
                    *index,
                    *skipped,
                    *dtype,
                    &bytes[(range.start - start) as usize..(range.end - start) as usize],
                )?;
            }
        }
        Ok(())
    }

    /// Those of some elements, in order.
    pub(crate) fn bytes(&self, slice: usize, array: &str, elements: Range<usize>) -> Result<Vec<u8>> {
        let mut all = vec![0; elements.len() * self.array(slice, array)?.dtype.bytes()];
        self.read(slice, &[(array, elements)], |_, skipped, dtype, bytes| {
            all[skipped * dtype.bytes()..][..bytes.len()].copy_from_slice(bytes);
            Ok::<_, Error>(())
        })?;
        Ok(all)
    }

    pub(crate) fn array(&self, slice: usize, array: &str) -> Result<&Array> {
        self.manifest.slices[slice].arrays.get(array).ok_or_else(|| self.damaged(format!("it lacks {array}")))
    }

    pub(crate) fn damaged(&self, what: String) -> Error {
        Error::Damaged(self.location(), what)
    }

    /// What is wanted of each stretch of each file. Small neighbours thus share a request.
    fn plan(&self, slice: usize, wanted: &[Wanted<'_>]) -> Result<BTreeMap<(usize, u64), Vec<Cut>>> {
        let mut requests = BTreeMap::<_, Vec<_>>::new();
        for (index, (array, range)) in wanted.iter().enumerate() {
            let (&Array { dtype, ref pieces }, mut start, mut next) =
                (self.array(slice, array)?, 0usize, range.start);
            for &(file, offset, elements) in pieces {
                let end = start.saturating_add(elements);
                while next < range.end.min(end) {
                    let first = offset + ((next - start) * dtype.bytes()) as u64;
                    let room = (REQUEST_BYTES - first % REQUEST_BYTES) as usize / dtype.bytes();
                    let count = (range.end.min(end) - next).min(room);
                    let bytes = first..first + (count * dtype.bytes()) as u64;
                    let cuts = requests.entry((file, first / REQUEST_BYTES)).or_default();
                    cuts.push(Cut { index, skipped: next - range.start, dtype, bytes });
                    next += count;
                }
                start = end;
            }
            if next < range.end {
                return Err(self.damaged(format!("{array} is too short")));
            }
        }
        Ok(requests)
    }

    /// Returns the files that are this reader's.
    fn check_sizes(&self, reader: usize, readers: usize) -> Result<Vec<&File>> {
        // Small and large files alternate, so they are dealt out in pairs.
        let files: Vec<_> = self.manifest.files.chunks(2).skip(reader).step_by(readers).flatten().collect();
        let sizes =
            self.store.objects.sizes(files.iter().map(|file| format!("{}/{}", self.name, file.name)))?;
        for (File { name, bytes, .. }, size) in files.iter().zip(sizes) {
            match size? {
                None => return Err(self.damaged(format!("{name} is missing"))),
                Some(found) if found != *bytes => {
                    return Err(self.damaged(format!("{name} has {found} bytes, not {bytes}")));
                }
                Some(_) => {}
            }
        }
        Ok(files)
    }

    /// Reads a whole file, and fails at its end if it is not as it was written.
    fn scan(&self, file: &File, mut take: impl FnMut(&[u8])) -> Result<()> {
        let mut checksum = crc32fast::Hasher::new();
        for fetched in self.fetch(cut(0..file.bytes).map(|range| (file, range)).collect())? {
            let (_, bytes) = fetched?;
            checksum.update(&bytes);
            take(&bytes);
        }
        (checksum.finalize() == file.crc32).then_some(()).ok_or_else(|| self.mismatch(file))
    }

    /// The start and the bytes of each range, which is of whole MiBs.
    fn fetch<'a>(
        &'a self,
        ranges: Vec<(&'a File, Range<u64>)>,
    ) -> Result<impl Iterator<Item = Result<(u64, Bytes)>>> {
        let objects = &self.store.objects;
        let locate = |(file, range): &(&File, Range<u64>)| {
            Ok((objects.path(&format!("{}/{}", self.name, file.name))?, range.clone()))
        };
        let answers = objects.get(ranges.iter().map(locate).collect::<Result<Vec<_>>>()?.into_iter());
        Ok(ranges.into_iter().zip(answers).map(|((file, range), answer)| {
            let bytes = answer?.ok_or_else(|| self.damaged(format!("{} is missing", file.name)))?;
            let mut mibs = file.mib_crc32s.iter().skip(range.start as usize / MIB).zip(bytes.chunks(MIB));
            if bytes.len() as u64 != range.end - range.start {
                Err(self.damaged(format!("{} ends too soon", file.name)))
            } else if mibs.any(|(&crc32, mib)| crc32fast::hash(mib) != crc32) {
                Err(self.mismatch(file))
            } else {
                Ok((range.start, bytes))
            }
        }))
    }

    fn mismatch(&self, file: &File) -> Error {
        self.damaged(format!("{} does not match its checksum", file.name))
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
