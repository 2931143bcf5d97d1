//! Finds a model's weights: in a safetensors file, in those that an index lists, or in a folder of either.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::header::{self, Entry};
use crate::{Error, Result};

/// What a folder is searched for, by the ends of the paths.
const ENDINGS: [&str; 4] =
    ["/model.safetensors", "/model.safetensors.index.json", ".safetensors.index.json", ".safetensors"];

/// Each tensor by name, with its file.
pub type Found = BTreeMap<String, (PathBuf, Entry)>;

/// Where weights are kept: on this machine, or in a bucket.
pub(crate) trait Files {
    /// What a folder holds, or `None` for a file.
    fn list(&self, path: &Path) -> Result<Option<BTreeSet<PathBuf>>>;

    /// A file, and its size.
    fn open(&self, path: &Path) -> Result<(impl Read, u64)>;
}

struct Local;

impl Files for Local {
    fn list(&self, path: &Path) -> Result<Option<BTreeSet<PathBuf>>> {
        let listing = path.is_dir().then(|| fs::read_dir(path)).transpose().map_err(unreadable(path))?;
        Ok(listing.map(|listing| listing.flatten().map(|entry| entry.path()).collect()))
    }

    fn open(&self, path: &Path) -> Result<(impl Read, u64)> {
        let file = File::open(path).map_err(unreadable(path))?;
        let len = file.metadata().map_err(unreadable(path))?.len();
        Ok((file, len))
    }
}

/// A folder with no safetensors has none.
pub fn find(source: &Path) -> Result<Found> {
    find_in(&Local, source)
}

/// The name of each tensor's file.
pub fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    index_in(&Local, path)
}

pub(crate) fn find_in(place: &impl Files, source: &Path) -> Result<Found> {
    let files = place.list(source)?.map_or_else(|| vec![source.to_owned()], |paths| pick(&paths));
    let is_index = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "json");
    let files = match &files[..] {
        [index] if is_index(index) => return from_index(place, index),
        [first, ..] if is_index(first) => {
            return Err(Error::Failed(format!("{} has several indexes; name one", source.display())));
        }
        files => files,
    };
    let mut found = BTreeMap::new();
    for file in files {
        for (name, entry) in entries(place, file)? {
            if let Some((other, _)) = found.insert(name.clone(), (file.clone(), entry)) {
                let (file, other) = (file.display(), other.display());
                return Err(Error::Failed(format!("{name} is in both {other} and {file}; name one")));
            }
        }
    }
    Ok(found)
}

fn index_in(place: &impl Files, path: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let mut text = String::new();
    place.open(path)?.0.take(header::MAX_BYTES).read_to_string(&mut text).map_err(unreadable(path))?;
    let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        Error::Failed(format!("{} is not an index of safetensors files: {error}", path.display()))
    })?;
    Ok(index.weight_map)
}

fn pick(paths: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let ending_in =
        |end| Vec::from_iter(paths.iter().filter(|path| path.to_string_lossy().ends_with(end)).cloned());
    ENDINGS.into_iter().map(ending_in).find(|found| !found.is_empty()).unwrap_or_default()
}

fn from_index(place: &impl Files, index: &Path) -> Result<Found> {
    let (mut files, mut found) = (BTreeMap::new(), BTreeMap::new());
    for (name, file) in index_in(place, index)? {
        let path = index.with_file_name(&file);
        if !files.contains_key(&file) {
            files.insert(file.clone(), entries(place, &path)?);
        }
        let entry = files.get_mut(&file).and_then(|entries| entries.remove(&name)).ok_or_else(|| {
            let index = index.display();
            Error::Failed(format!("{index} says that {name} is in {file}, but it is not; copy both again"))
        })?;
        found.insert(name, (path, entry));
    }
    Ok(found)
}

fn entries(place: &impl Files, path: &Path) -> Result<BTreeMap<String, Entry>> {
    let (file, len) = place.open(path)?;
    // A store's own error says nothing of the file.
    header::read(file, len).map_err(|error| {
        error.downcast().unwrap_or_else(|error| {
            Error::Failed(format!("{} is not a whole safetensors file: {error}", path.display()))
        })
    })
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Failed(format!("cannot read {}: {error}", path.display()))
}
