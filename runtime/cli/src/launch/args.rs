//! The launcher's command line.

use std::ffi::OsString;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// The socket of this pod's sidecar
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    /// A folder to put first in the trainers' PYTHONPATH
    #[arg(long, value_name = "DIR")]
    pub python_path: Option<PathBuf>,
    /// Where to write how the job ended, as JSON
    #[arg(long, value_name = "FILE")]
    pub outcome: PathBuf,
    /// One word of a command that starts the sidecar, where it has no container of its own; repeat it for each
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    pub sidecar: Vec<OsString>,
    /// The `shardkeep run` that started this: stop when it dies, and leave it to print the output and the failure
    #[arg(long, value_name = "PID", hide = true)]
    pub supervisor: Option<i32>,
    /// The trainer's command
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}
