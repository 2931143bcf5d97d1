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

/// Each tensor by name, with its file. A folder with no safetensors has none.
pub fn find(source: &Path) -> Result<BTreeMap<String, (PathBuf, Entry)>> {
    let files = if source.is_dir() { pick(source)? } else { vec![source.to_owned()] };
    let is_index = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "json");
    let files = match &files[..] {
        [index] if is_index(index) => return from_index(index),
        [first, ..] if is_index(first) => {
            return Err(Error::Failed(format!("{} has several indexes; name one", source.display())));
        }
        files => files,
    };
    let mut found = BTreeMap::new();
    for file in files {
        for (name, entry) in entries(file)? {
            if let Some((other, _)) = found.insert(name.clone(), (file.clone(), entry)) {
                let (file, other) = (file.display(), other.display());
                return Err(Error::Failed(format!("{name} is in both {other} and {file}; name one")));
            }
        }
    }
    Ok(found)
}

/// The name of each tensor's file.
pub fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(header::MAX_BYTES).read_to_string(&mut text));
    read.map_err(unreadable(path))?;
    let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        Error::Failed(format!("{} is not an index of safetensors files: {error}", path.display()))
    })?;
    Ok(index.weight_map)
}

fn pick(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder).map_err(unreadable(folder))?;
    let paths: BTreeSet<_> = listing.flatten().map(|entry| entry.path()).collect();
    let ending_in =
        |end| Vec::from_iter(paths.iter().filter(|path| path.to_string_lossy().ends_with(end)).cloned());
    Ok(ENDINGS.into_iter().map(ending_in).find(|found| !found.is_empty()).unwrap_or_default())
}

fn from_index(index: &Path) -> Result<BTreeMap<String, (PathBuf, Entry)>> {
    let (mut files, mut found) = (BTreeMap::new(), BTreeMap::new());
    for (name, file) in read_index(index)? {
        let path = index.with_file_name(&file);
        if !files.contains_key(&file) {
            files.insert(file.clone(), entries(&path)?);
        }
        let entry = files.get_mut(&file).and_then(|entries| entries.remove(&name)).ok_or_else(|| {
            let index = index.display();
            Error::Failed(format!("{index} says that {name} is in {file}, but it is not; copy both again"))
        })?;
        found.insert(name, (path, entry));
    }
    Ok(found)
}

fn entries(path: &Path) -> Result<BTreeMap<String, Entry>> {
    let file = File::open(path).map_err(unreadable(path))?;
    header::read(&file, file.metadata().map_err(unreadable(path))?.len()).map_err(|error| {
        Error::Failed(format!("{} is not a whole safetensors file: {error}", path.display()))
    })
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Failed(format!("cannot read {}: {error}", path.display()))
}
