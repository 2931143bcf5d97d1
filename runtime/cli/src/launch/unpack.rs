//! Brings a folder up to date with a submission, and never replaces or removes what others have written there.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::Crc;
use flate2::read::GzDecoder;
use serde::{Deserialize, Serialize};

/// Holds an [`Entry`] on each line.
const JOURNAL: &str = ".shardkeep-project";

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Entry {
    /// Written before the file is put in place, so that a pod may die at any point.
    File(OsString, Stamp),
    /// The id of a submission that is whole, so that a new pod does not undo what the job has changed.
    Done(String),
}

/// It has the time, because a job may write as its result the very bytes that were sent.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Stamp {
    bytes: u64,
    modified: i64,
    crc: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}; see that the pod's user may write to that volume, as with securityContext.fsGroup")]
    Io(#[from] io::Error),
    #[error(
        "it has another {}, which submit did not put there or which has changed since; move that away, or submit \
         with another --name",
        .0.display()
    )]
    Taken(PathBuf),
}

/// Unpacks the compressed tar file in `parts`, once for each `id`. Returns the files in whose place others stay.
pub fn unpack(id: &str, parts: &[PathBuf], into: &Path) -> Result<Vec<PathBuf>, Error> {
    fs::create_dir_all(into)?;
    let mut journal = File::options().read(true).append(true).create(true).open(into.join(JOURNAL))?;
    // Pods may share the volume. On one with no locks they write the same bytes.
    _ = journal.lock();
    let mut text = Vec::new();
    journal.read_to_end(&mut text)?;
    let lines = text.split(|&byte| byte == b'\n');
    let past: HashSet<Entry> = lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
    if past.contains(&Entry::Done(id.to_owned())) {
        return Ok(Vec::new());
    }
    let staged = tempfile::Builder::new().prefix(JOURNAL).tempdir_in(into)?;
    let (folders, files) = stage(parts, staged.path())?;

    let mut ours = BTreeSet::new();
    for entry in &past {
        if let Entry::File(path, stamp) = entry
            && stamp.is_of(&into.join(path))
        {
            ours.insert(PathBuf::from(path));
        }
    }
    for gone in ours.difference(&files) {
        fs::remove_file(into.join(gone))
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        // Only empty ones go.
        for folder in gone.ancestors().skip(1).filter(|folder| *folder != Path::new("")) {
            _ = fs::remove_dir(into.join(folder));
        }
    }

    let (mut due, mut kept) = (Vec::new(), Vec::new());
    for path in &files {
        let (new, old) = (staged.path().join(path), into.join(path));
        let (sent, is_ours) = (new.symlink_metadata()?, ours.contains(path));
        let there = match old.symlink_metadata() {
            Ok(there) => there,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                due.push(path);
                continue;
            }
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Err(Error::Taken(path.clone())),
            Err(error) => return Err(error.into()),
        };
        let is_same = (there.file_type(), there.len()) == (sent.file_type(), sent.len())
            && contents(&old)? == contents(&new)?;
        if is_ours && !(is_same && there.mode() == sent.mode()) {
            due.push(path);
        } else if !is_same {
            // The job must not run other code than was submitted, nor mix with a folder that somebody else has made.
            if past.is_empty() || path.extension().is_some_and(|kind| kind == "py" || kind == "sh") {
                return Err(Error::Taken(path.clone()));
            }
            kept.push(path.clone());
        }
    }

    for folder in folders.iter().map(|folder| into.join(folder)).filter(|folder| !folder.exists()) {
        fs::create_dir_all(folder)?;
    }
    let entry = |path: &&PathBuf| Ok(Entry::File(path.into(), Stamp::of(&staged.path().join(path))?));
    record(&mut journal, &due.iter().map(entry).collect::<io::Result<Vec<_>>>()?)?;
    for path in due {
        fs::rename(staged.path().join(path), into.join(path))?;
    }
    drop(staged);
    record(&mut journal, &[Entry::Done(id.to_owned())])?;
    Ok(kept)
}

/// Unpacks all into an empty folder. Returns the folders, and the files and links.
fn stage(parts: &[PathBuf], into: &Path) -> io::Result<(BTreeSet<PathBuf>, BTreeSet<PathBuf>)> {
    let mut packed = Vec::new();
    parts.iter().try_for_each(|part| File::open(part)?.read_to_end(&mut packed).map(drop))?;
    let mut archive = tar::Archive::new(GzDecoder::new(&packed[..]));
    // Otherwise Python would take the bytecode of an earlier submission for current.
    archive.set_preserve_mtime(false);
    let (mut folders, mut files) = (BTreeSet::new(), BTreeSet::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        // A folder that was fetched from the volume has a journal of its own.
        if path != Path::new(JOURNAL) && entry.unpack_in(into)? {
            if entry.header().entry_type().is_dir() { &mut folders } else { &mut files }.insert(path);
        }
    }
    Ok((folders, files))
}

fn record(journal: &mut File, entries: &[Entry]) -> io::Result<()> {
    let mut lines = Vec::new();
    for entry in entries {
        // First, because the last line may have been cut short.
        lines.push(b'\n');
        serde_json::to_writer(&mut lines, entry)?;
    }
    journal.write_all(&lines)
}

/// What a file holds, or where a link leads.
fn contents(path: &Path) -> io::Result<Vec<u8>> {
    path.read_link().map(|target| target.into_os_string().into_vec()).or_else(|_| fs::read(path))
}

impl Stamp {
    fn of(path: &Path) -> io::Result<Self> {
        let (about, mut crc) = (path.symlink_metadata()?, Crc::new());
        crc.update(&contents(path)?);
        Ok(Self { bytes: about.len(), modified: about.mtime(), crc: crc.sum() })
    }

    /// Reads only a file of the right size, since the job's results may be huge.
    fn is_of(self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|about| (about.len(), about.mtime()) == (self.bytes, self.modified))
            && Self::of(path).is_ok_and(|stamp| stamp == self)
    }
}
