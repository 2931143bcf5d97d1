//! `shardkeep report`.

use std::io::{self, Write};
use std::path::PathBuf;

use shardkeep_profile as profile;

use crate::{Error, Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// The folder that was given to shardkeep.profile()
    path: PathBuf,
}

pub fn main(args: &Args) -> Result<u8> {
    let recordings = profile::read(&args.path).map_err(Error::input)?;
    _ = io::stdout().write_all(profile::report(&recordings).as_bytes());
    // The report is of use even where the folder is read-only.
    match profile::write_timeline(&args.path, &recordings) {
        Ok(()) => {
            say(format_args!("open {} at ui.perfetto.dev", args.path.join(profile::TIMELINE).display()))
        }
        Err(error) => say(error),
    }
    Ok(0)
}
