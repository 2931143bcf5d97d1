//! Shows how fast NCCL is between pods, so that the user sees when it has fallen back to TCP.

use std::sync::Arc;

use shardkeep_collective::nccl::Probe;
use shardkeep_core::{Quantity, Rank};

use crate::pod::Pod;

/// Enough to fill a fast network, and little of a GPU's memory.
const MAX_PROBE_BYTES: usize = 64 << 20;

/// The pod's progress gets the slowest communicator that its first rank has in this attempt.
pub(crate) fn probe(pod: &Arc<Pod>, rank: Rank) -> Probe {
    let bytes = pod.config.chunk_bytes.map_or(MAX_PROBE_BYTES, |bytes| bytes.min(MAX_PROBE_BYTES));
    let (ranks_per_pod, pod, mut slowest) = (pod.ranks.len(), pod.clone(), f64::INFINITY);
    let report = move |bytes_per_second: f64| {
        if rank == pod.ranks.start && bytes_per_second < slowest {
            slowest = bytes_per_second;
            let text = format!("{:.2} GB/s in an all-gather of {}", bytes_per_second / 1e9, Quantity(bytes));
            pod.state().status.progress.bandwidth = Some(text.clone());
            pod.say(format!("between pods, NCCL gives each GPU {text}"));
        }
    };
    Probe { ranks_per_pod, bytes, report: Box::new(report) }
}
