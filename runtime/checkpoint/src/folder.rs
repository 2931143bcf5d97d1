//! Replaces the model in a local folder, so that the old one stays whole until the new one is written.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Error, Result, is_bucket};

/// Inside the folder, because its parent may be another volume, or read-only.
const STAGING: &str = ".partial";

/// The path that a user means: `~` is the home folder, and a URL is refused.
pub fn local(path: &Path) -> Result<PathBuf> {
    let text = path.to_string_lossy();
    // Python's `Path` makes one slash of a URL's two.
    let mended = text.replacen(":/", "://", 1);
    if is_bucket(&mended) && !is_bucket(&text) {
        return Err(Error::Failed(format!(
            "{text} is a URL that has lost a slash, as in a pathlib.Path; give {mended}, as a string"
        )));
    }
    let is_scheme = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "+-:".contains(c));
    if text.split_once(":/").is_some_and(|(scheme, _)| is_scheme(scheme)) {
        return Err(Error::Failed(format!(
            "{text} is a URL, which is not supported here; give a local path"
        )));
    }
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Ok(home.join(rest)),
        _ if text.starts_with('~') => {
            Err(Error::Failed(format!("cannot expand {text}; write the whole path")))
        }
        _ => Ok(path.to_owned()),
    }
}

/// Makes an empty folder for the new files, which [`publish`] then moves into `folder`.
pub fn stage(folder: &Path) -> io::Result<PathBuf> {
    let staging = folder.join(STAGING);
    if staging.exists() {
        fs::remove_dir_all(&staging)?;
    }
    fs::create_dir_all(&staging).map(|()| staging)
}

/// Moves the staged files into place, and removes the old weights that a loader could take for theirs.
pub fn publish(folder: &Path) -> io::Result<()> {
    let (staging, mut moves) = (folder.join(STAGING), Vec::new());
    prepare(&staging, folder, &mut moves)?;
    moves.sort_by_key(|(_, to)| comes_last(to));
    moves.iter().try_for_each(|(from, to)| fs::rename(from, to))?;
    for parent in moves.iter().filter(|(_, to)| is_weights(to)).filter_map(|(_, to)| to.parent()) {
        File::open(parent)?.sync_all()?;
        for entry in fs::read_dir(parent)? {
            let path = entry?.path();
            if is_weights(&path) && moves.iter().all(|(_, to)| *to != path) {
                fs::remove_file(path)?;
            }
        }
    }
    fs::remove_dir_all(staging)
}

/// Does all that can run out of space before the first file is replaced.
fn prepare(from: &Path, to: &Path, moves: &mut Vec<(PathBuf, PathBuf)>) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            prepare(&from.join(&name), &to.join(&name), moves)?;
        }
    } else if to.is_dir() {
        return Err(io::Error::other(format!("{} is a folder", to.display())));
    } else {
        File::open(from)?.sync_all()?;
        moves.push((from.to_owned(), to.to_owned()));
    }
    Ok(())
}

/// So a new folder has everything else by the time that it has weights.
pub(crate) fn comes_last(path: &Path) -> bool {
    path.to_string_lossy().contains(".safetensors")
}

/// Whether transformers would have given a model's weights this name.
pub(crate) fn is_weights(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().replace(char::is_numeric, "0");
    ["model.safetensors", "model.safetensors.index.json", "model-00000-of-00000.safetensors"]
        .contains(&&*name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_url_nor_a_tilde_is_taken_for_a_folders_name() {
        for path in ["s3://bucket/x", "s3:/bucket/x", "file:///x", "simplecache::gs://x", "~nobody/x"] {
            assert!(local(Path::new(path)).unwrap_err().to_string().contains(path));
        }
        let says = |path| local(Path::new(path)).unwrap_err().to_string();
        assert!(
            says("s3:/bucket/x").contains("give s3://bucket/x,") && says("gs://b").contains("local path")
        );
        assert_eq!(local(Path::new("~/x")).ok(), std::env::home_dir().map(|home| home.join("x")));
        for path in ["out", "./~", "./s3://x", "runs/12:30/x", "/a:/b"] {
            assert_eq!(local(Path::new(path)).unwrap(), Path::new(path));
        }
    }
}
