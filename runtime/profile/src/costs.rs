//! Where a rank's time went. Each moment is charged to one cause, so that the causes add up to the step.

use std::collections::BTreeMap;

use shardkeep_core::{Lane, Span};

use crate::Recording;

/// What a moment is charged to. Where several apply, it is the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    /// The trainer does not wait, or only for its own GPU.
    Compute,
    /// It waits in `torch.distributed`.
    Distributed,
    // In the rest it waits for its sidecar, which is busy with this.
    Checkpoint,
    Disk,
    Update,
    Gather,
    Reduce,
    Transfer,
    /// The sidecar is idle: another rank is late, or a message is on its way.
    Peers,
}

impl Cause {
    pub const ALL: [Self; 9] = [
        Self::Compute,
        Self::Gather,
        Self::Reduce,
        Self::Update,
        Self::Disk,
        Self::Checkpoint,
        Self::Transfer,
        Self::Distributed,
        Self::Peers,
    ];

    /// What a span is evidence of.
    fn of(span: &Span) -> Option<Self> {
        Some(match (span.lane, span.name.as_str()) {
            (Lane::Section | Lane::Distributed | Lane::Checkpoint, _) | (Lane::Wait, "gpu") => return None,
            (Lane::Wait, "torch.distributed") => Self::Distributed,
            (Lane::Wait, _) => Self::Peers,
            (Lane::Disk, _) => Self::Disk,
            (Lane::Kernel, "checkpoint") => Self::Checkpoint,
            (Lane::Kernel, "update" | "norm" | "scale") => Self::Update,
            (Lane::Exchange, "all_gather" | "broadcast" | "partial_gather") => Self::Gather,
            (Lane::Exchange, "reduce_scatter" | "reduce" | "all_reduce") => Self::Reduce,
            (Lane::Exchange | Lane::Kernel, _) => Self::Transfer,
        })
    }
}

/// The section of the time that is in no module and no backward pass.
pub(crate) const OUTSIDE: &str = "outside";

/// One rank's milliseconds per step, by section and cause.
pub(crate) struct Costs<'a> {
    pub recording: &'a Recording,
    ms: BTreeMap<(&'a str, Cause), f64>,
}

impl<'a> Costs<'a> {
    /// Sweeps over the starts and ends of the spans.
    pub fn new(recording: &'a Recording) -> Self {
        let spans = recording.spans.iter().filter(|span| span.start < span.end);
        let mut edges: Vec<_> =
            spans.flat_map(|span| [(span.start, true, span), (span.end, false, span)]).collect();
        edges.sort_by_key(|&(time, opens, _)| (time, opens));

        let (mut open, mut section, mut now) = (BTreeMap::new(), OUTSIDE, recording.start);
        let mut ms = BTreeMap::new();
        let mut charge = |until: u64, section, open: &BTreeMap<Cause, isize>| {
            let until = until.min(recording.end).max(now);
            *ms.entry((section, cause(open))).or_default() += recording.ms_per_step(until - now);
            now = until;
        };
        for (time, opens, span) in edges {
            charge(time, section, &open);
            if let Some(cause) = Cause::of(span) {
                *open.entry(cause).or_default() += if opens { 1 } else { -1 };
            } else if span.lane == Lane::Section {
                section = if opens { &span.name } else { OUTSIDE };
            }
        }
        charge(recording.end, section, &open);
        Self { recording, ms }
    }

    pub fn sum(&self, counts: impl Fn(&str, Cause) -> bool) -> f64 {
        let counted = self.ms.iter().filter(|&(&(section, cause), _)| counts(section, cause));
        counted.fold(0.0, |sum, (_, ms)| sum + ms)
    }

    pub fn step(&self) -> f64 {
        self.sum(|_, _| true)
    }

    pub fn of(&self, cause: Cause) -> f64 {
        self.sum(|_, other| other == cause)
    }

    pub fn compute_in(&self, section: &str) -> f64 {
        self.ms.get(&(section, Cause::Compute)).copied().unwrap_or(0.0)
    }

    /// Each may come several times.
    pub fn sections(&self) -> impl Iterator<Item = &'a str> {
        self.ms.keys().map(|&(section, _)| section)
    }
}

/// `open` counts the spans that are under way. What the sidecar does is free unless the trainer waits for it.
fn cause(open: &BTreeMap<Cause, isize>) -> Cause {
    let is_open = |cause: &Cause| open.get(cause).is_some_and(|&count| count > 0);
    let waits = is_open(&Cause::Peers) || is_open(&Cause::Distributed);
    open.keys().copied().find(is_open).filter(|_| waits).unwrap_or(Cause::Compute)
}

/// The mean over ranks.
pub(crate) fn mean<'a>(ranks: &[Costs<'a>], value: impl Fn(&Costs<'a>) -> f64) -> f64 {
    ranks.iter().map(value).fold(0.0, |sum, next| sum + next) / ranks.len().max(1) as f64
}
