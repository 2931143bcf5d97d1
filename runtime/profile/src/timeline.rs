//! All ranks on one time axis, in the Trace Event Format: a process for each rank, and threads for its lanes.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardkeep_core::{Lane, Span};

use crate::Recording;

pub(crate) fn events(recordings: &[Recording]) -> impl Iterator<Item = Value> {
    let origin = recordings.iter().map(|recording| recording.start).min().unwrap_or(0);
    recordings.iter().flat_map(move |recording| events_of(recording, origin))
}

fn events_of(recording: &Recording, origin: u64) -> Vec<Value> {
    // Whole microseconds, so that no rounding makes neighbours overlap.
    let micros = |time: u64| time.saturating_sub(origin) / 1000;
    // Viewers take 0 for the kernel's idle process.
    let pid = recording.rank.saturating_add(1);
    let name = format!("rank {}", recording.rank);
    let mut events = vec![json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})];
    for (index, ((lane, _), spans)) in rows(&recording.spans).into_iter().enumerate() {
        // Threads are numbered across processes.
        let tid = pid.saturating_mul(1 << 10).saturating_add(index);
        let args = json!({"name": title(lane)});
        events.push(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}));
        events.extend(spans.into_iter().map(|span| {
            let (ts, dur) = (micros(span.start), micros(span.end).saturating_sub(micros(span.start)));
            json!({"ph": "X", "name": span.name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": details(span)})
        }));
    }
    let step = |&time| json!({"ph": "i", "s": "p", "name": "step", "pid": pid, "ts": micros(time)});
    events.extend(recording.steps.iter().map(step));
    events
}

/// Spans on one thread must not overlap, so a lane takes as many rows as it has spans at once.
fn rows(spans: &[Span]) -> BTreeMap<(Lane, usize), Vec<&Span>> {
    let mut sorted = Vec::from_iter(spans);
    sorted.sort_by_key(|span| (span.start, span.end));
    let mut rows: BTreeMap<_, Vec<&Span>> = BTreeMap::new();
    for span in sorted {
        let mut row = 0;
        while rows.get(&(span.lane, row)).and_then(|row| row.last()).is_some_and(|last| last.end > span.start)
        {
            row += 1;
        }
        rows.entry((span.lane, row)).or_default().push(span);
    }
    rows
}

fn title(lane: Lane) -> &'static str {
    match lane {
        Lane::Section => "trainer: compute",
        Lane::Wait => "trainer: waits",
        Lane::Distributed => "trainer: torch.distributed",
        Lane::Exchange => "sidecar: collectives",
        Lane::Kernel => "sidecar: kernels",
        Lane::Disk => "sidecar: disk",
        Lane::Checkpoint => "sidecar: checkpoint",
    }
}

fn details(span: &Span) -> Value {
    let mut details = span.traffic.as_ref().map_or_else(|| json!({}), |traffic| json!(traffic));
    span.section.iter().for_each(|section| details["section"] = json!(section));
    span.chunk.iter().for_each(|chunk| details["chunk"] = json!(chunk));
    details
}
