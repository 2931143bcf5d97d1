//! The text of `shardkeep report`.

use std::collections::{BTreeMap, BTreeSet};

use shardkeep_core::{Lane, Span};

use crate::Recording;
use crate::advice::{Straggler, changes, straggler};
use crate::costs::{Cause, Costs, OUTSIDE, mean};

/// Of more ranks, only those that compute longest get a row.
const MAX_RANK_ROWS: usize = 16;

/// A section may gather many chunks, each of another size.
const MAX_CALL_ROWS: usize = 6;

type Row = Vec<String>;

/// Where the step went, which rank is slow, and what to change.
pub fn report(recordings: &[Recording]) -> String {
    let Some(first) = recordings.first() else { return String::new() };
    let ranks: Vec<_> = recordings.iter().map(Costs::new).collect();
    let sections = [
        heading(first, recordings),
        table(&rank_rows(&ranks), 1),
        table(&section_rows(&ranks), 1),
        table(&call_rows(first), 6),
        verdict(&ranks),
    ];
    Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty())).join("\n")
}

fn heading(first: &Recording, recordings: &[Recording]) -> String {
    let mut text = format!("Ranks: {} of {}. ", recordings.len(), first.world_size);
    text += &match first.steps.len() {
        0 => "No step was taken, so times are milliseconds in all.\n".into(),
        steps => format!("Steps: {steps}. Times are milliseconds per step.\n"),
    };
    if let Some(other) = recordings.iter().find(|other| other.end < first.start || first.end < other.start) {
        text += &format!(
            "Ranks {} and {} were not recorded at the same time: one file is old, or their clocks differ.\n",
            first.rank, other.rank
        );
    }
    if let Some(full) = recordings.iter().find(|recording| recording.dropped > 0) {
        text += &format!(
            "Rank {} dropped {} spans, so its waits are incomplete; profile less.\n",
            full.rank, full.dropped
        );
    }
    text
}

fn rank_rows(ranks: &[Costs<'_>]) -> Vec<Row> {
    let causes =
        Vec::from_iter(Cause::ALL.into_iter().filter(|&cause| mean(ranks, |rank| rank.of(cause)) > 0.0));
    let row = |name: &str, step: String, cell: &dyn Fn(Cause) -> String| {
        [name.into(), step].into_iter().chain(causes.iter().copied().map(cell)).collect()
    };
    let mut shown = Vec::from_iter(ranks);
    shown.sort_by(|a, b| b.of(Cause::Compute).total_cmp(&a.of(Cause::Compute)));
    shown.truncate(MAX_RANK_ROWS);
    shown.sort_by_key(|rank| rank.recording.rank);

    let step = mean(ranks, Costs::step);
    let mut rows = vec![row("rank", "step".into(), &|cause| format!("{cause:?}").to_lowercase())];
    for rank in shown {
        rows.push(row(&rank.recording.rank.to_string(), number(rank.step()), &|cause| {
            number(rank.of(cause))
        }));
    }
    rows.push(row("mean", number(step), &|cause| percent(mean(ranks, |rank| rank.of(cause)), step)));
    rows
}

/// Means over ranks.
fn section_rows(ranks: &[Costs<'_>]) -> Vec<Row> {
    let mut rows = vec![strings(["section", "count", "compute", "waits", "calls", "in calls", "MiB"])];
    for section in ranks.iter().flat_map(Costs::sections).collect::<BTreeSet<_>>() {
        let per_step = |amount: &dyn Fn(&Recording) -> f64| {
            number(mean(ranks, |rank| rank.recording.per_step(amount(rank.recording))))
        };
        let over_calls = |amount: fn(&Span, u64) -> f64| {
            per_step(&|recording| {
                let calls = recording.spans.iter().filter(|span| span.section.as_deref() == Some(section));
                let amounts = calls.filter_map(|call| Some(amount(call, call.traffic.as_ref()?.bytes)));
                amounts.fold(0.0, |sum, next| sum + next)
            })
        };
        rows.push(vec![
            section.into(),
            match section {
                OUTSIDE => String::new(),
                _ => per_step(&|recording| {
                    recording.sections.get(section).map_or(0.0, |section| section.count as f64)
                }),
            },
            number(mean(ranks, |rank| rank.compute_in(section))),
            number(mean(ranks, |rank| rank.sum(|other, cause| other == section && cause != Cause::Compute))),
            over_calls(|_, _| 1.0),
            over_calls(|call, _| call.nanoseconds() as f64 / 1e6),
            over_calls(|_, bytes| bytes as f64 / f64::from(1 << 20)),
        ]);
    }
    rows
}

/// What each kind of section called the first time that it ran. Like calls share a row.
fn call_rows(recording: &Recording) -> Vec<Row> {
    let title = format!("first on rank {}", recording.rank);
    let mut rows = vec![strings([&title, "call", "by", "shapes", "dtype", "async", "group", "count", "ms"])];
    for (name, section) in &recording.sections {
        let mut like: BTreeMap<Row, (usize, f64)> = BTreeMap::new();
        for (call, traffic) in section.calls.iter().filter_map(|call| Some((call, call.traffic.as_ref()?))) {
            let row = strings([
                name,
                &call.name,
                if call.lane == Lane::Distributed { "script" } else { "runtime" },
                &format!("{} -> {}", shapes(&traffic.inputs), shapes(&traffic.outputs)),
                traffic.dtype.as_deref().unwrap_or("-"),
                if traffic.is_async { "yes" } else { "no" },
                &traffic.group_size.to_string(),
            ]);
            let (count, ms) = like.entry(row).or_default();
            (*count, *ms) = (*count + 1, *ms + call.nanoseconds() as f64 / 1e6);
        }
        let mut like = Vec::from_iter(like);
        like.sort_by(|(_, a), (_, b)| b.1.total_cmp(&a.1));
        let hidden = like.len().saturating_sub(MAX_CALL_ROWS);
        let complete = |(row, (count, ms)): (Row, (usize, f64))| {
            [row, vec![count.to_string(), format!("{ms:.2}")]].concat()
        };
        rows.extend(like.into_iter().take(MAX_CALL_ROWS).map(complete));
        rows.extend((hidden > 0).then(|| strings([name, &format!("{hidden} more")])));
    }
    rows
}

fn verdict(ranks: &[Costs<'_>]) -> String {
    let mut text = match straggler(ranks) {
        Some(Straggler { rank, excess_ms, section }) => {
            let place = if section == OUTSIDE { "outside the model".into() } else { format!("in {section}") };
            format!(
                "Rank {rank} is slow: it computes {excess_ms:.1} ms longer than the median, above all {place}.\n"
            )
        }
        None if ranks.len() > 1 => "No rank is slow.\n".into(),
        None => String::new(),
    };
    let (changes, step) = (changes(ranks), mean(ranks, Costs::step));
    text += if changes.is_empty() {
        "Nothing to change: no wait takes a tenth of the step.\n"
    } else {
        "What to change:\n"
    };
    text.extend(changes.into_iter().map(|(ms, change)| format!("{:>5}  {change}\n", percent(ms, step))));
    text
}

/// The first so many columns are text, and the rest numbers. With only its header, a table is left out.
fn table(rows: &[Row], text_columns: usize) -> String {
    let [header, _, ..] = rows else { return String::new() };
    let width = |cell: &String| cell.chars().count();
    let widest = |column| rows.iter().filter_map(|row| row.get(column)).map(width).max().unwrap_or(0);
    let widths: Vec<_> = (0..header.len()).map(widest).collect();
    let line = |row: &Row| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, widest))| {
            let padding = " ".repeat(widest - width(cell));
            if column < text_columns { format!("{cell}{padding}") } else { format!("{padding}{cell}") }
        });
        format!("{}\n", Vec::from_iter(cells).join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

fn strings<const N: usize>(cells: [&str; N]) -> Row {
    cells.map(String::from).into()
}

fn shapes(shapes: &[Vec<usize>]) -> String {
    match shapes {
        [] => "-".into(),
        [only] => format!("{only:?}"),
        [first, rest @ ..] if rest.iter().all(|shape| shape == first) => {
            format!("{} x {first:?}", shapes.len())
        }
        [first, rest @ ..] => format!("{first:?} and {} more", rest.len()),
    }
}

fn number(value: f64) -> String {
    format!("{value:.1}")
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", 100.0 * part / whole)
}
