//! The `shardkeep` command. A pod runs one `sidecar` and one `launch`; `run` stands in for Kubernetes.
//!
//! `submit` and `logs` reach a cluster through kubectl.
//!
//! ```text
//! run ─┬─▶ sidecar ◀──── socket ────┐        once for each replica
//!      └─▶ launch ─▶ trainer, trainer, ...
//! ```

mod checkpoints;
mod cluster;
mod config;
mod console;
mod error;
mod events;
mod family;
mod job;
mod launch;
mod plan;
mod report;
mod room;
mod run;
mod sidecar;
mod submit;

use std::ffi::OsString;

use clap::Parser;

use crate::error::{Error, Result, cannot, say};

/// Sharded PyTorch training in which the model's state lives in a sidecar
#[derive(Parser)]
#[command(name = "shardkeep", bin_name = "shardkeep", version, no_binary_name = true)]
enum Command {
    /// Run a TrainingJob as local processes
    Run(run::Args),
    /// Run a TrainingJob on the cluster, with the files of the working folder
    Submit(Box<submit::Args>),
    /// Show the output of every rank of a job on the cluster
    Logs(cluster::Args),
    /// Work out the memory and traffic of a TrainingJob for a model, and whether it fits
    Plan(plan::Args),
    /// Describe checkpoints, and check every byte of them
    Inspect(checkpoints::InspectArgs),
    /// Write a checkpoint's model as a folder that from_pretrained loads
    Export(checkpoints::ExportArgs),
    /// Say where a profile's steps went, which rank is slow and what to change
    Report(report::Args),
    /// Keep one pod's share of the model (the operator and `run` start this)
    Sidecar(Box<sidecar::Args>),
    /// Start and watch one pod's trainers (the operator and `run` start this)
    Launch(launch::Args),
}

/// Runs the command line `args` and returns its exit status. `program` is how to run this command again,
/// such as `python -m shardkeep`.
///
/// It takes over the process's signals and children, so call it from the main thread, and then exit.
pub fn main(program: Vec<OsString>, args: Vec<OsString>) -> u8 {
    let result = match Command::try_parse_from(args) {
        Ok(Command::Run(args)) => run::main(&program, args),
        Ok(Command::Submit(args)) => submit::main(&args),
        Ok(Command::Logs(args)) => cluster::main(&args),
        Ok(Command::Plan(args)) => plan::main(&program, args),
        Ok(Command::Inspect(args)) => checkpoints::inspect(args),
        Ok(Command::Export(args)) => checkpoints::export(args),
        Ok(Command::Report(args)) => report::main(&args),
        Ok(Command::Sidecar(args)) => sidecar::main(*args),
        Ok(Command::Launch(args)) => launch::main(args),
        Err(usage) => {
            _ = usage.print();
            Ok(if usage.use_stderr() { 2 } else { 0 })
        }
    };
    result.unwrap_or_else(|error| {
        say(&error);
        if matches!(error, Error::Input(_)) { 2 } else { 1 }
    })
}
