//! A model's files in a bucket.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::objects::Objects;
use crate::weights::{self, Files, Found};
use crate::writer::{self, Writer};
use crate::{Error, Result, folder};

const PARTS_AT_ONCE: usize = 8;

/// Enough for most headers and indexes.
const HEAD_BYTES: usize = 256 << 10;

/// A safetensors file, an index or a folder. Its files go by their whole URLs.
#[derive(Debug)]
pub struct Remote {
    url: PathBuf,
    bucket: Objects,
}

impl Remote {
    /// Nothing is asked of the store yet.
    pub fn open(url: &str) -> Result<Self> {
        let root = url.match_indices('/').nth(2).map_or(url, |(at, _)| &url[..at]);
        Ok(Self { url: url.into(), bucket: Objects::open(root, Arc::default())? })
    }

    /// As [`weights::find`].
    pub fn find_weights(&self) -> Result<Found> {
        weights::find_in(self, &self.url)
    }

    /// `None` if there is no such file.
    pub fn size(&self, file: &Path) -> Result<Option<u64>> {
        self.bucket.size(&self.key(file))
    }

    /// Fills `buffer` from the byte `start` on.
    pub fn read(&self, file: &Path, start: u64, buffer: &mut [u8]) -> Result<()> {
        self.bucket.read(&self.key(file), start, buffer)
    }

    fn key(&self, file: &Path) -> String {
        file.strip_prefix(&self.bucket.uri).unwrap_or(file).to_string_lossy().into_owned()
    }
}

impl Files for Remote {
    fn list(&self, path: &Path) -> Result<Option<BTreeSet<PathBuf>>> {
        // Some tools mark a folder with an empty object.
        if !self.key(path).is_empty() && self.size(path)?.is_some_and(|bytes| bytes > 0) {
            return Ok(None);
        }
        let listing = self.bucket.list(&self.key(path))?;
        if listing.objects.is_empty() && listing.common_prefixes.is_empty() {
            return Err(missing(path));
        }
        Ok(Some(
            listing.objects.iter().filter_map(|file| Some(path.join(file.location.filename()?))).collect(),
        ))
    }

    fn open(&self, path: &Path) -> Result<(impl Read, u64)> {
        let len = self.size(path)?.ok_or_else(|| missing(path))?;
        Ok((
            BufReader::with_capacity(HEAD_BYTES, Reader { remote: self, path: path.to_owned(), at: 0, len }),
            len,
        ))
    }
}

struct Reader<'a> {
    remote: &'a Remote,
    path: PathBuf,
    at: u64,
    len: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len().min((self.len - self.at) as usize);
        self.remote.read(&self.path, self.at, &mut buffer[..count]).map_err(io::Error::other)?;
        self.at += count as u64;
        Ok(count)
    }
}

fn missing(path: &Path) -> Error {
    Error::Failed(format!("{} is missing: the bucket has no object or folder of that name", path.display()))
}

/// As [`folder::publish`], from a local folder to one in a bucket. No file is replaced until the parts of all
/// have been sent.
pub fn publish(local: &Path, url: &str) -> Result<()> {
    let objects = Objects::open(url, Arc::default())?;
    // An earlier try may have been killed. The right to list or to abort may be missing.
    _ = writer::abort_uploads(&objects, "");
    let unreadable = |error| Error::Failed(format!("cannot read {}: {error}", local.display()));
    let (mut files, mut writers) = (Vec::new(), Vec::new());
    walk(local, Path::new(""), &mut files).map_err(unreadable)?;
    files.sort_by_key(|file| folder::comes_last(file));
    for file in &files {
        let mut source = File::open(local.join(file)).map_err(unreadable)?;
        let bytes = source.metadata().map_err(unreadable)?.len() as usize;
        let writer = writers.push_mut(Writer::new(&objects, &file.to_string_lossy(), bytes, PARTS_AT_ONCE)?);
        let most = writer::part_bytes(bytes);
        for start in (0..bytes).step_by(most) {
            let mut part = vec![0; most.min(bytes - start)];
            source.read_exact(&mut part).map_err(unreadable)?;
            writer.write(part.into())?;
        }
        writer.flush()?;
    }
    writers.into_iter().try_for_each(Writer::finish)?;
    for parent in files.iter().filter(|file| folder::is_weights(file)).filter_map(|file| file.parent()) {
        let there = objects.list(&parent.to_string_lossy())?.objects;
        let there = there.iter().filter_map(|file| Some(parent.join(file.location.filename()?)));
        let stale = there.filter(|file| folder::is_weights(file) && !files.contains(file));
        objects.delete(stale.map(|file| file.to_string_lossy().into_owned()))?;
    }
    Ok(())
}

fn walk(root: &Path, within: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(root.join(within))? {
        let path = within.join(entry?.file_name());
        if root.join(&path).is_dir() { walk(root, &path, files)? } else { files.push(path) }
    }
    Ok(())
}
