//! Reads what the stand-in driver has counted. A test takes it in with `#[path = ".../tests/cuda/counts.rs"]`.
#![allow(dead_code, reason = "each test uses a part")]

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs, process};

const PREFIX: &str = "cuda-counts-";

/// One process's counts by name, which `tests/cuda/README.md` lists. Those that are zero are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts(pub BTreeMap<String, u64>);

impl Counts {
    /// This process's, so far.
    pub fn own() -> Self {
        Self::of(&env::temp_dir(), process::id())
    }

    /// Those of a process whose `TMPDIR` is `folder`. They outlast it.
    pub fn of(folder: &Path, pid: u32) -> Self {
        let bytes = fs::read(folder.join(format!("{PREFIX}{pid}"))).unwrap_or_default();
        let entry = |entry: &[u8; 64]| {
            let name = String::from_utf8_lossy(&entry[..56]).trim_end_matches('\0').to_owned();
            (name, u64::from_ne_bytes(entry[56..].try_into().unwrap()))
        };
        Self(bytes.as_chunks().0.iter().map(entry).filter(|&(_, count)| count > 0).collect())
    }

    /// Those of every such process, by its id. Only sidecars have `exports`.
    pub fn all(folder: &Path) -> BTreeMap<u32, Self> {
        let pid = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok();
        let pids = fs::read_dir(folder).unwrap().flatten().filter_map(pid);
        pids.map(|pid| (pid, Self::of(folder, pid))).collect()
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// What has been added since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let added = self.0.iter().map(|(name, count)| (name.clone(), count - earlier.get(name)));
        Self(added.filter(|&(_, count)| count > 0).collect())
    }

    /// Every value of `DOUBLE_DROP_WAIT` that would drop something.
    pub fn stream_waits(&self) -> impl Iterator<Item = &str> {
        self.0.keys().filter_map(|name| name.strip_prefix("stream_wait:"))
    }
}
