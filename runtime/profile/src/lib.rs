//! Reads a profile. Only this file touches the disk.
//!
//! ```text
//! rank-N.json ─▶ Recording ─┬─▶ timeline ─▶ timeline.json
//!                           └─▶ costs ─▶ advice ─▶ report
//! ```

mod advice;
mod costs;
mod recording;
mod report;
#[cfg(test)]
mod tests;
mod timeline;

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub use recording::Recording;
pub use report::report;
use shardkeep_core::{Lane, Rank, Span};

/// The name of the timeline in a profile's folder.
pub const TIMELINE: &str = "timeline.json";

/// Why a profile cannot be read, or its timeline written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused.
    #[error("cannot {0} {1}: {2}")]
    Io(&'static str, PathBuf, io::Error),
    /// A rank's file is something else.
    #[error("{0} is not a recording of shardkeep.profile(): {1}")]
    Malformed(PathBuf, serde_json::Error),
    /// No rank's file is there.
    #[error("{0} has no rank-N.json; give the folder of a shardkeep.profile() that has ended")]
    Empty(PathBuf),
}

/// The recordings in `folder`, by rank. There is at least one.
pub fn read(folder: &Path) -> Result<Vec<Recording>, Error> {
    let cannot_list = |error| Error::Io("read the folder", folder.into(), error);
    let mut recordings: Vec<Recording> = Vec::new();
    for entry in fs::read_dir(folder).map_err(cannot_list)? {
        let path = entry.map_err(cannot_list)?.path();
        if rank_of(&path).is_some() && path.is_file() {
            let bytes = fs::read(&path).map_err(|error| Error::Io("read", path.clone(), error))?;
            recordings.push(serde_json::from_slice(&bytes).map_err(|error| Error::Malformed(path, error))?);
        }
    }
    recordings.sort_by_key(|recording| recording.rank);
    if recordings.is_empty() { Err(Error::Empty(folder.into())) } else { Ok(recordings) }
}

/// The median of what a rank sent in a second of an all-gather or a reduce-scatter, if there was any.
pub fn bandwidth(recordings: &[Recording]) -> Option<f64> {
    let exchanges = recordings.iter().flat_map(|recording| recording.lane(Lane::Exchange));
    let rate = |span: &Span| {
        let traffic =
            span.traffic.as_ref().filter(|_| ["all_gather", "reduce_scatter"].contains(&&*span.name))?;
        let sent = traffic.bytes as f64 * (1.0 - 1.0 / traffic.group_size as f64);
        Some(sent * 1e9 / span.nanoseconds() as f64).filter(|rate| rate.is_finite() && *rate > 0.0)
    };
    let mut rates = Vec::from_iter(exchanges.filter_map(rate));
    rates.sort_by(f64::total_cmp);
    rates.get(rates.len() / 2).copied()
}

fn rank_of(path: &Path) -> Option<Rank> {
    path.file_name()?.to_str()?.strip_prefix("rank-")?.strip_suffix(".json")?.parse().ok()
}

/// Replaces the folder's [`TIMELINE`] at a stroke, since several ranks may do so at once.
pub fn write_timeline(folder: &Path, recordings: &[Recording]) -> Result<(), Error> {
    let path = folder.join(TIMELINE);
    let write = || {
        let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        let mut out = BufWriter::new(file);
        for (index, event) in timeline::events(recordings).enumerate() {
            write!(out, "{}\n{event}", if index == 0 { "{\"traceEvents\": [" } else { "," })?;
        }
        writeln!(out, "\n]}}")?;
        out.into_inner()?.persist(&path)?;
        Ok(())
    };
    write().map_err(|error| Error::Io("write", path.clone(), error))
}
