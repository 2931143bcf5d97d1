//! `shardkeep plan`: what a job would need and move, worked out from a model's shapes.

mod model;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use shardkeep_core::{Config, Estimate, Links, Quantity, Room, Tier, Workload};
use shardkeep_crds::Size;
use shardkeep_pod::reason;

use crate::config::config;
use crate::job::JobArgs;
use crate::{Error, Result, room};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    /// Safetensors (a file, index or folder), a transformers config (a file, folder or Hub name), or a profile
    model: PathBuf,
    /// The moments that the optimizer keeps: 2 for Adam and AdamW, 1 for SGD with momentum, else 0
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(..=2))]
    moments: u8,
    /// For any other optimizer, the bytes of state that it keeps for each weight: 4 for Muon and Lion
    #[arg(long, value_name = "N", conflicts_with = "moments")]
    state_bytes: Option<u8>,
    /// The memory of each GPU [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    gpu_memory: Option<usize>,
    /// What a rank can send in a second [default: as a profile measured, else 2G, or 100G between GPUs]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    bandwidth: Option<usize>,
    /// The time of one hop between ranks [default: 100]
    #[arg(long, value_name = "MICROSECONDS")]
    latency: Option<u32>,
}

/// Exits 1 if the job does not fit.
pub fn main(program: &[OsString], args: Args) -> Result<u8> {
    let (spec, settings) = args.job.load()?;
    let room = Room { gpu_bytes: args.gpu_memory.unwrap_or(usize::MAX), ..room::stated(&settings) };
    let config = Config { room, ..config(&settings, 0).map_err(Error::Input)? };
    let model = model::read(&args.model, program).map_err(Error::Input)?;
    let usual = Links::usual(&config);
    let bandwidth = match args.bandwidth {
        Some(bytes) => Some(bytes as f64),
        None => measured_bandwidth(&args.model)?,
    };
    let workload = Workload {
        manifest: model.manifest(config.precision, args.state_bytes.map_or(args.moments.into(), |_| 0)),
        state_bytes: args.state_bytes.map(usize::from),
        order: model.order,
        peer_copies: spec.policy().peer_copies as usize,
        links: Links {
            bytes_per_second: bandwidth.unwrap_or(usual.bytes_per_second),
            latency_seconds: args.latency.map_or(usual.latency_seconds, |micros| f64::from(micros) / 1e6),
        },
    };
    let estimate = Estimate::new(&config, &workload).map_err(Error::input)?;
    let verdict = match &estimate.verdict {
        Ok(needs) if Room { ranks: 1, ..room } == Room::ANY => format!("The job sets no limit: {needs}"),
        Ok(needs) => format!("It fits: {needs}"),
        Err(error) => format!("{}: {error}", reason::DOES_NOT_FIT),
    };
    let parts = [heading(&workload, &estimate), memory(&estimate), traffic(&workload, &estimate), verdict];
    _ = writeln!(io::stdout(), "{}", parts.join("\n\n"));
    Ok(estimate.verdict.is_err().into())
}

fn measured_bandwidth(model: &Path) -> Result<Option<f64>> {
    if !model.is_dir() {
        return Ok(None);
    }
    match shardkeep_profile::read(model) {
        Ok(recordings) => Ok(shardkeep_profile::bandwidth(&recordings)),
        Err(shardkeep_profile::Error::Empty(_)) => Ok(None),
        Err(error) => Err(Error::Input(format!("{error}; record it again, or give --bandwidth"))),
    }
}

fn size(text: &str) -> std::result::Result<usize, String> {
    let bytes = Size::Text(text.into()).bytes()?.filter(|&bytes| bytes > 0);
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or("give a size above zero, like 80Gi".into())
}

fn heading(workload: &Workload, estimate: &Estimate) -> String {
    let tensors = &workload.manifest.tensors;
    let millions = |trained_only: bool| {
        let counted = tensors.iter().filter(|tensor| tensor.trainable || !trained_only);
        counted.filter_map(|tensor| tensor.elements()).sum::<usize>() as f64 / 1e6
    };
    let (all, trained, count) = (millions(false), millions(true), tensors.len());
    let better = estimate.better_chunk_bytes.map(|bytes| {
        format!(
            "\nFor this order of use and these links, chunks.size: {bytes} ({}) is better.",
            Quantity(bytes)
        )
    });
    format!(
        "{all:.1} M parameters in {count} tensors, {trained:.1} M of them trained.\nThe job takes {}.{}",
        estimate.choice,
        better.unwrap_or_default()
    )
}

fn memory(estimate: &Estimate) -> String {
    const TIERS: [Tier; 3] = [Tier::Gpu, Tier::Host, Tier::Disk];
    let row = |name: &str, [gpu, host, disk]: [String; 3]| format!("{name:<32}{gpu:>10}{host:>10}{disk:>10}");
    let sums = |entries: &[(&str, Tier, usize)]| {
        TIERS.map(|tier| match entries.iter().filter(|entry| entry.1 == tier).map(|entry| entry.2).sum() {
            0 => "-".into(),
            bytes => Quantity(bytes).to_string(),
        })
    };
    let mut rows = vec![row("Each rank keeps", ["GPU", "memory", "disk"].map(String::from))];
    let entries = estimate.memory.iter().filter(|entry| entry.2 > 0);
    rows.extend(entries.map(|&entry| row(&format!("  {}", entry.0), sums(&[entry]))));
    rows.push(row("  total", sums(&estimate.memory)));
    rows.join("\n")
}

fn traffic(workload: &Workload, estimate: &Estimate) -> String {
    let (traffic, rate) = (estimate.traffic, workload.links.bytes_per_second);
    let row = |name: &str, bytes, note: String| format!("  {name:<30}{:>10}{note}", Quantity(bytes));
    let seconds = estimate.sent_bytes as f64 / rate;
    [
        "In a step, each rank".into(),
        row("gathers", traffic.gathered_bytes, format!("  in {} chunks", traffic.gathers)),
        row("reduces", traffic.reduced_bytes, format!("  in {} chunks", traffic.reduces)),
        row("sends", estimate.sent_bytes, format!("  in {seconds:.2} s at {:.2} GB/s", rate / 1e9)),
        row("reads and writes on disk", estimate.disk_bytes, String::new()),
    ]
    .join("\n")
}
