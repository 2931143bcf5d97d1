//! The step on GPUs in simulated time: real managers and the client's real decisions, under a model of the costs.
//!
//! `make bench` runs it as the part `simulation`. Each line has, between tabs, a job's name, its pure compute, its
//! first step, a later one, that at half the bandwidth, that with contention, and the job's plan.
#![allow(clippy::expect_used, clippy::panic, reason = "it is a test")]

mod costs;
mod gpus;
mod llama;
mod script;
mod world;

use shardkeep_core::{Axis, Grid, Role};

use crate::costs::Hardware;
use crate::llama::{LLAMA_1B, LLAMA_8B, Llama};
use crate::world::{Job, run};

const USUAL: Hardware = Hardware { bandwidth: 1.0, contends: false };

fn job(model: Llama, replicas: usize, shards: usize, peer_copies: usize) -> Job {
    let axes = [(Role::Replicate, replicas), (Role::Shard, shards)];
    let axes = axes.map(|(role, size)| Axis { name: format!("{role:?}"), role, size });
    Job { model, grid: Grid { axes: axes.into() }, peer_copies, reduce_in_fp32: true, hardware: USUAL }
}

fn main() {
    let only = std::env::args().nth(1).unwrap_or_default();
    for (name, job) in [
        ("1B on 8", job(LLAMA_1B, 1, 8, 0)),
        ("1B on 8, sums in bf16", Job { reduce_in_fp32: false, ..job(LLAMA_1B, 1, 8, 0) }),
        ("8B on 8", job(LLAMA_8B, 1, 8, 0)),
        ("8B on 16", job(LLAMA_8B, 1, 16, 0)),
        ("8B on 16, a peer copy", job(LLAMA_8B, 1, 16, 1)),
        ("8B on 64", job(LLAMA_8B, 1, 64, 0)),
        ("8B on 64, a peer copy", job(LLAMA_8B, 1, 64, 1)),
        ("8B on 64, as 8 replicas", job(LLAMA_8B, 8, 8, 0)),
        ("8B on 512", job(LLAMA_8B, 1, 512, 0)),
    ]
    .into_iter()
    .filter(|(name, _)| name.contains(&only))
    {
        let [usual, slow, contended] =
            [USUAL, Hardware { bandwidth: 0.5, ..USUAL }, Hardware { contends: true, ..USUAL }]
                .map(|hardware| run(&Job { hardware, ..job.clone() }));
        let pure = job.model.pure_seconds(job.grid.size(Role::Shard));
        let seconds =
            [pure, usual.first_seconds, usual.later_seconds, slow.later_seconds, contended.later_seconds];
        println!("{name}\t{}\t{}", seconds.map(|seconds| format!("{seconds:.4}")).join("\t"), usual.plan);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run panics if its streams deadlock, or if a sidecar is given any work but the update.
    #[test]
    fn an_auto_cache_comes_to_hold_every_weight_only_if_the_activations_leave_room() {
        for (activation_bytes, grows) in [(10_000_000_000, true), (74_000_000_000, false)] {
            // A little too large for the cache that it starts with.
            let mut model = LLAMA_8B;
            (model.layers, model.activation_bytes) = (12, activation_bytes);
            for job in [job(model, 1, 16, 1), job(model, 2, 8, 0)] {
                let plan = run(&job).plan;
                assert_eq!(plan.contains("has since grown"), grows, "{plan}");
            }
        }
    }
}
