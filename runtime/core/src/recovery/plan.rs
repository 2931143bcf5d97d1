//! Decides, from what every rank has left, where the job goes on from.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Placement, Serial, is_step, step_of};
use crate::{Member, Rank, Role};

/// What one rank has left. That of a new sidecar is the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub(super) committed: Serial,
    pub(super) voted: Serial,
    pub(super) parts: Vec<Member>,
    pub(super) loops: Vec<(Rank, Serial)>,
    pub(super) is_finished: bool,
}

/// Something that one rank has and another needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The rank that has it.
    pub from: Rank,
    /// The rank that needs it.
    pub to: Rank,
    /// The member whose part, or the rank whose loop state, it is.
    pub of: usize,
}

/// How to go on from the state in memory. Every rank works out the same.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The commit, or zero if there has been none.
    pub serial: Serial,
    /// For each slice, a rank that has its metadata.
    pub metadata_holders: Vec<Rank>,
    /// The parts to send, in this order.
    pub parts: Vec<Transfer>,
    /// The loop states to send. A rank whose own is gone gets another's.
    pub loops: Vec<Transfer>,
    /// Whether the trainers had all finished, so that what they wrote after the commit stays.
    pub is_finished: bool,
}

impl Plan {
    /// Takes a report from each rank. Fails with a rank whose part nobody has.
    pub fn new(placement: &Placement, reports: &[Report]) -> Result<Self, Rank> {
        let (grid, serial) = (&placement.grid, newest_commit(reports));
        let is_finished = reports.iter().any(|report| report.is_finished);
        let mut plan = Self { serial, is_finished, ..Self::default() };
        if serial == 0 {
            return Ok(plan);
        }
        let slice = |rank| grid.index(rank, Role::Model);
        let has_part =
            |rank: Rank, part| reports[rank].voted >= serial && reports[rank].parts.contains(&part);
        let (mut parts, mut loops) = (BTreeMap::new(), BTreeMap::new());
        for (rank, report) in reports.iter().enumerate().filter(|(_, report)| report.voted >= serial) {
            parts.extend(report.parts.iter().map(|&part| ((slice(rank), part), rank)));
            for &(of, kept) in
                report.loops.iter().filter(|(_, kept)| (step_of(serial)..=serial).contains(kept))
            {
                let candidate = (kept, rank == of, rank);
                loops.entry(of).and_modify(|best| *best = candidate.max(*best)).or_insert(candidate);
            }
        }
        let mut metadata_holders = BTreeMap::new();
        for to in 0..reports.len() {
            for of in placement.parts(to) {
                let from = if has_part(to, of) { to } else { *parts.get(&(slice(to), of)).ok_or(to)? };
                metadata_holders.entry(slice(to)).or_insert(from);
                plan.parts.extend((from != to).then_some(Transfer { from, to, of }));
            }
            let borrowed = || loops.iter().find(|(of, _)| **of < reports.len() && slice(**of) == slice(to));
            let (&of, &(_, _, from)) = loops.get_key_value(&to).or_else(borrowed).ok_or(to)?;
            plan.loops.extend((from != to || of != to).then_some(Transfer { from, to, of }));
        }
        plan.metadata_holders = metadata_holders.into_values().collect();
        Ok(plan)
    }
}

/// A rank that is gone may have committed alone. So the end of an iteration also counts if every rank had come to
/// it, as the votes of the survivors and the loop states that they guard show.
fn newest_commit(reports: &[Report]) -> Serial {
    let committed = reports.iter().map(|report| report.committed).max().unwrap_or(0);
    let survivors = reports.iter().filter(|report| !report.parts.is_empty());
    let voted = survivors.map(|report| report.voted).min().unwrap_or(0);
    let loops = reports.iter().flat_map(|report| &report.loops);
    let arrived: BTreeSet<_> = loops.filter(|(_, serial)| *serial == voted).collect();
    if !is_step(voted) && arrived.len() == reports.len() { committed.max(voted) } else { committed }
}
