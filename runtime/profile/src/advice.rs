//! Which rank is slow, and what to change.

use shardkeep_core::{Dtype, Lane, Rank};

use crate::costs::{Cause, Costs, OUTSIDE, mean};

/// A smaller share of the step is not worth a change.
const NOTABLE: f64 = 0.1;

/// A rank that keeps the others waiting.
#[derive(Debug, PartialEq)]
pub(crate) struct Straggler<'a> {
    pub rank: Rank,
    /// How much longer it computes in a step than the median rank.
    pub excess_ms: f64,
    /// Where more of that is than anywhere else.
    pub section: &'a str,
}

/// Ranks take equally long over a step, since they meet in it. The slow one is the one that waits least.
pub(crate) fn straggler<'a>(ranks: &[Costs<'a>]) -> Option<Straggler<'a>> {
    let mut sorted = Vec::from_iter(ranks);
    sorted.sort_by(|a, b| a.of(Cause::Compute).total_cmp(&b.of(Cause::Compute)));
    let (slowest, others) = sorted.split_last()?;
    let median = others.get(others.len() / 2)?;
    let excess_ms = slowest.of(Cause::Compute) - median.of(Cause::Compute);
    let excess_in = |section| slowest.compute_in(section) - median.compute_in(section);
    let section = slowest.sections().max_by(|a, b| excess_in(a).total_cmp(&excess_in(b)))?;
    (excess_ms > NOTABLE * slowest.step()).then_some(Straggler {
        rank: slowest.recording.rank,
        excess_ms,
        section,
    })
}

/// Each with the milliseconds per step that are at stake, most first.
pub(crate) fn changes(ranks: &[Costs<'_>]) -> Vec<(f64, String)> {
    let straggler = straggler(ranks);
    let mut changes = Vec::new();
    for cause in Cause::ALL {
        let ms = mean(
            ranks,
            |rank| if cause == Cause::Compute { rank.compute_in(OUTSIDE) } else { rank.of(cause) },
        );
        // Ranks wait for a straggler wherever they next need it, and that is no fault of the place.
        let explained = match (cause, &straggler) {
            (Cause::Peers | Cause::Distributed, Some(straggler)) => straggler.excess_ms,
            (Cause::Compute, Some(straggler)) if straggler.section == OUTSIDE => {
                straggler.excess_ms / ranks.len() as f64
            }
            _ => 0.0,
        };
        changes.push((ms - explained, remedy(cause, ranks)));
    }
    changes.extend(straggler.map(|Straggler { rank, excess_ms, section }| {
        let suspects = if section == OUTSIDE {
            "its data loader, and what only it does"
        } else {
            "its batches and its machine"
        };
        (excess_ms, format!("The others wait for rank {rank}: look at {suspects}."))
    }));
    let step = mean(ranks, Costs::step);
    changes.retain(|&(ms, _)| ms > NOTABLE * step);
    changes.sort_by(|a, b| b.0.total_cmp(&a.0));
    changes
}

fn remedy(cause: Cause, ranks: &[Costs<'_>]) -> String {
    let evictions = mean(ranks, |rank| rank.recording.per_step(rank.recording.evictions as f64));
    let less_traffic = match ranks.iter().any(|rank| rank.recording.precision == Dtype::Fp32) {
        true => "set precision: bf16, which halves the traffic, or use larger batches",
        false => "use larger batches, a faster network, or fewer pods with a higher ranksPerPod",
    };
    match cause {
        Cause::Compute => "Time goes outside the model: load data in worker processes, and log less often.".into(),
        Cause::Gather if evictions >= 1.0 => {
            format!("Chunks are evicted {evictions:.0} times a step, and gathered again: raise chunks.cacheSize.")
        }
        Cause::Gather => format!("Weights arrive late: {less_traffic}."),
        Cause::Reduce => format!("Gradients leave slowly: {less_traffic}."),
        Cause::Update => "The optimizer holds the next step up: add replicas, give runtime.resources more CPU, or \
                          accumulate more batches in a step."
            .into(),
        Cause::Disk => "The disk holds the step up: raise ioPool.size, offload less, or use a faster volume.".into(),
        Cause::Checkpoint => "Checkpoints hold training up: raise checkpoint.everySteps or the sidecar's memory limit.".into(),
        Cause::Transfer => "Copies, History rows and whole weights take long to move: use pull_async(), call \
                            state_dict() less often, or lower recovery.peerCopies."
            .into(),
        Cause::Distributed => {
            let calls = ranks.iter().flat_map(|rank| rank.recording.lane(Lane::Distributed));
            let longest = calls.max_by_key(|call| call.nanoseconds()).map_or_else(String::new, |call| {
                format!(" (longest: {} in {})", call.name, call.section.as_deref().unwrap_or(OUTSIDE))
            });
            format!("The script waits in torch.distributed{longest}: make fewer calls, or overlap them with async_op=True.")
        }
        Cause::Peers if ranks.iter().any(|rank| rank.recording.deadlines > 0) => {
            "Gradients waited until their deadline for a rank: keep torch.distributed calls that block out from \
             between ranks' backward passes."
                .into()
        }
        Cause::Peers => "Round trips and uneven steps add up: raise chunks.size, and give ranks batches of like size.".into(),
    }
}
