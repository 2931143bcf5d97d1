//! Packs the working folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::mpsc;
use std::{env, fs, io};

use flate2::Compression;
use flate2::write::GzEncoder;
use ignore::WalkBuilder;

use super::credentials;
use super::git::Listing;
use crate::{Error, Result, cannot, say};

/// It is kept in the cluster's database.
const MAX_PACKED_BYTES: usize = 8 << 20;

/// Past these it is refused before anything is read.
const MAX_BYTES: u64 = 256 << 20;
const MAX_FILES: usize = 50_000;

const NAMED_FILES: usize = 5;

pub struct Project {
    /// Files, links and folders, with their sizes.
    pub files: BTreeMap<PathBuf, u64>,
    /// What was left out because of its name.
    pub credentials: Vec<PathBuf>,
    /// Links to what is not sent.
    pub loose_links: Vec<PathBuf>,
    /// A compressed tar file.
    pub packed: Vec<u8>,
}

impl Project {
    /// The current folder. What is `included` is sent even if it is ignored, or looks like credentials.
    pub fn pack(included: &[PathBuf]) -> Result<Self> {
        let root = env::current_dir().map_err(cannot("find the working folder"))?;
        let included = included.iter().map(|path| {
            inside(&root, path).filter(|path| root.join(path).symlink_metadata().is_ok()).ok_or_else(|| {
                Error::Input(format!(
                    "--include {}: the working folder has nothing of that name",
                    path.display()
                ))
            })
        });
        let included = included.collect::<Result<Vec<_>>>()?;
        let mut project = Self {
            files: BTreeMap::new(),
            credentials: Vec::new(),
            loose_links: Vec::new(),
            packed: Vec::new(),
        };
        // Outside a repository, a .gitignore of some folder above is not about this one.
        let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
        let mut walk = WalkBuilder::new(&root);
        walk.hidden(false).ignore(false).require_git(is_in_repository).parents(is_in_repository);
        let git = if is_in_repository { Listing::read() } else { Ok(Listing::default()) };
        let git = git.unwrap_or_else(|error| {
            say(format_args!("cannot ask git what it tracks and ignores, so .gitignore decides: {error}"));
            Listing::default()
        });
        project.add(&root, &mut walk, git.ignored)?;
        git.tracked.iter().try_for_each(|path| project.add_tracked(&root, path))?;
        for path in &included {
            project.add(&root, WalkBuilder::new(root.join(path)).standard_filters(false), BTreeSet::new())?;
        }
        let Self { files, credentials, .. } = &mut project;
        credentials.retain(|path| !files.contains_key(path));
        credentials.sort();
        credentials.dedup();
        if project.files.values().sum::<u64>() > MAX_BYTES {
            return Err(project.too_large(&format!("{} MiB", MAX_BYTES >> 20)));
        }
        project.compress(&root, &included)?;
        Ok(project)
    }

    fn add(&mut self, root: &Path, walk: &mut WalkBuilder, ignored: BTreeSet<PathBuf>) -> Result<()> {
        let ignored = BTreeSet::from_iter(ignored.iter().map(|path| root.join(path)));
        let (found, credentials) = mpsc::channel();
        walk.filter_entry(move |entry| {
            if ignored.contains(entry.path()) || is_generated(entry.path()) {
                return false;
            }
            let is_credentials = credentials::is_named_for_them(entry.path());
            if is_credentials {
                _ = found.send(entry.path().to_owned());
            }
            !is_credentials
        });
        for entry in walk.build() {
            let unreadable = |error| Error::Input(format!("cannot send {error}; list it in .gitignore"));
            let entry = entry.map_err(unreadable)?;
            let about = entry.metadata().map_err(unreadable)?;
            let path = inside(root, entry.path()).filter(|_| entry.path() != root);
            if let Some(path) = path.filter(|_| about.is_file() || about.is_dir() || about.is_symlink()) {
                self.files.insert(path, if about.is_file() { about.len() } else { 0 });
            }
            if self.files.len() > MAX_FILES {
                return Err(self.too_large(&format!("{MAX_FILES} files")));
            }
        }
        self.credentials.extend(credentials.try_iter().filter_map(|path| inside(root, &path)));
        Ok(())
    }

    /// Adds a file that the walk may have passed over, with its folders.
    fn add_tracked(&mut self, root: &Path, file: &Path) -> Result<()> {
        let mut path = PathBuf::new();
        for name in file {
            path.push(name);
            let Ok(about) = root.join(&path).symlink_metadata() else { break };
            if credentials::is_named_for_them(&path) {
                self.credentials.push(path);
                break;
            }
            if is_generated(&path) || path != file && !about.is_dir() {
                break;
            }
            self.files.insert(path.clone(), if about.is_file() { about.len() } else { 0 });
        }
        match self.files.len() > MAX_FILES {
            true => Err(self.too_large(&format!("{MAX_FILES} files"))),
            false => Ok(()),
        }
    }

    fn compress(&mut self, root: &Path, included: &[PathBuf]) -> Result<()> {
        let mut tar = tar::Builder::new(GzEncoder::new(Limited(Vec::new()), Compression::default()));
        tar.mode(tar::HeaderMode::Deterministic);
        tar.follow_symlinks(false);
        let failed = |path: &Path, error: io::Error| match error.kind() {
            io::ErrorKind::FileTooLarge => {
                self.too_large(&format!("{} MiB compressed", MAX_PACKED_BYTES >> 20))
            }
            _ => Error::Input(format!("cannot send {}: {error}; list it in .gitignore", path.display())),
        };
        let mut loose_links = Vec::new();
        for (path, &size) in &self.files {
            if size > 0 && !included.contains(path) {
                let contents = fs::read(path).map_err(|error| failed(path, error))?;
                if let Some(line) = credentials::line_with_them(&contents) {
                    let path = path.display();
                    return Err(Error::Input(format!(
                        "line {line} of {path} looks like a key or a password, so nothing was sent. Give it to the job \
                         through a Secret, have git ignore the file and not track it, or send it with --include {path}"
                    )));
                }
            }
            let is_sent =
                |target: PathBuf| inside(root, &target).is_some_and(|path| self.files.contains_key(&path));
            if let Ok(target) = path.read_link()
                && (target.is_absolute() || !path.canonicalize().is_ok_and(is_sent))
            {
                loose_links.push(path.clone());
            }
            tar.append_path(path).map_err(|error| failed(path, error))?;
        }
        let packed = tar.into_inner().and_then(GzEncoder::finish).map_err(|error| failed(root, error))?;
        (self.packed, self.loose_links) = (packed.0, loose_links);
        Ok(())
    }

    fn too_large(&self, limit: &str) -> Error {
        let mut largest = Vec::from_iter(self.files.iter().filter(|(_, size)| **size > 0));
        largest.sort_by_key(|(_, size)| std::cmp::Reverse(**size));
        let row =
            |(path, size): &(&PathBuf, &u64)| format!("\n  {:>9}  {}", size_of_file(**size), path.display());
        Error::Input(format!(
            "the working folder is over {limit}, which is the most that can be sent. List data and models in \
             .gitignore, untrack them, and give them to the job on a volume. The largest files are:{}",
            largest.iter().take(NAMED_FILES).map(row).collect::<String>()
        ))
    }
}

pub fn size_of_file(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes.div_ceil(1024)),
        _ => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
    }
}

/// `path` from `root` on, unless it leads out of that.
pub fn inside(root: &Path, path: &Path) -> Option<PathBuf> {
    let relative = if path.is_absolute() { path.strip_prefix(root).ok()? } else { path };
    let names = relative.components().filter(|name| *name != Component::CurDir);
    names.map(|name| matches!(name, Component::Normal(_)).then_some(name)).collect()
}

/// Git's own folder, bytecode, and virtual environments, which work only where they were made.
fn is_generated(path: &Path) -> bool {
    let is_environment = || ["pyvenv.cfg", "conda-meta"].iter().any(|name| path.join(name).exists());
    [".git", "__pycache__"].iter().any(|name| path.ends_with(name)) || !path.is_symlink() && is_environment()
}

/// Stops the packing as soon as it has passed the limit.
struct Limited(Vec<u8>);

impl io::Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.len() + bytes.len() > MAX_PACKED_BYTES {
            true => Err(io::ErrorKind::FileTooLarge.into()),
            false => self.0.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
