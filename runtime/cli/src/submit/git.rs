//! What only git knows about the working folder.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

/// The paths are relative to the working folder.
#[derive(Default)]
pub struct Listing {
    /// Git keeps these whatever .gitignore says.
    pub tracked: BTreeSet<PathBuf>,
    /// By any of git's settings, such as `core.excludesFile`.
    pub ignored: BTreeSet<PathBuf>,
}

impl Listing {
    pub fn read() -> io::Result<Self> {
        Ok(Self {
            tracked: list(&["--cached", "--recurse-submodules"])?,
            ignored: list(&["--others", "--ignored", "--exclude-standard", "--directory"])?,
        })
    }
}

fn list(flags: &[&str]) -> io::Result<BTreeSet<PathBuf>> {
    let output = Command::new("git").args(["ls-files", "-z"]).args(flags).output()?;
    if !output.status.success() {
        let why = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(why.lines().next().unwrap_or_default()));
    }
    let names = output.stdout.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
}
