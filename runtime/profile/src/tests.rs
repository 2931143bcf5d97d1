use std::collections::BTreeMap;

use serde_json::json;
use shardkeep_core::{Dtype, Traffic};

use super::*;
use crate::advice::{Straggler, changes, straggler};
use crate::costs::{Cause, Costs};
use crate::recording::Section;

const MS: u64 = 1_000_000;

/// One step of 100 ms, with spans from and to so many milliseconds.
fn recording(rank: Rank, spans: &[(Lane, &str, u64, u64)]) -> Recording {
    let span = |&(lane, name, start, end): &(_, _, u64, u64)| Span {
        start: start * MS,
        end: end * MS,
        ..Span::new(lane, name)
    };
    Recording {
        rank,
        world_size: 2,
        precision: Dtype::Fp32,
        start: 0,
        end: 100 * MS,
        steps: vec![100 * MS],
        evictions: 0,
        deadlines: 0,
        dropped: 0,
        sections: BTreeMap::new(),
        spans: spans.iter().map(span).collect(),
    }
}

fn advice(recordings: &[Recording]) -> Vec<String> {
    changes(&Vec::from_iter(recordings.iter().map(Costs::new))).into_iter().map(|(_, text)| text).collect()
}

const BUSY: (Lane, &str, u64, u64) = (Lane::Section, "mlp", 0, 100);

#[test]
fn a_wait_is_charged_to_what_the_sidecar_does_meanwhile() {
    let recording = recording(
        0,
        &[
            (Lane::Wait, "weights", 10, 50),
            (Lane::Kernel, "update", 0, 30),
            (Lane::Disk, "read", 15, 20),
            (Lane::Disk, "write", 18, 22),
            (Lane::Exchange, "all_gather", 30, 45),
            (Lane::Exchange, "reduce_scatter", 60, 80),
            (Lane::Wait, "torch.distributed", 70, 75),
            (Lane::Wait, "gpu", 90, 200),
        ],
    );
    let costs = Costs::new(&recording);
    assert_eq!(Cause::ALL.map(|cause| costs.of(cause)), [55.0, 15.0, 0.0, 13.0, 7.0, 0.0, 0.0, 5.0, 5.0]);
    assert_eq!(costs.step(), 100.0);
}

#[test]
fn the_rank_that_waits_least_is_slow_and_explains_the_waits_of_the_others() {
    let recordings = [
        recording(
            0,
            &[
                (Lane::Section, "attention", 0, 30),
                (Lane::Section, "mlp", 30, 60),
                (Lane::Wait, "step", 60, 100),
            ],
        ),
        recording(1, &[(Lane::Section, "attention", 0, 30), (Lane::Section, "mlp", 30, 100)]),
    ];
    let ranks = recordings.each_ref().map(Costs::new);
    assert_eq!(straggler(&ranks), Some(Straggler { rank: 1, excess_ms: 40.0, section: "mlp" }));
    assert_eq!(advice(&recordings), ["The others wait for rank 1: look at its batches and its machine."]);
}

#[test]
fn work_that_is_hidden_behind_compute_needs_no_change() {
    let recordings = [0, 1].map(|rank| recording(rank, &[BUSY, (Lane::Exchange, "all_gather", 0, 90)]));
    assert!(
        report(&recordings)
            .ends_with("No rank is slow.\nNothing to change: no wait takes a tenth of the step.\n")
    );
}

#[test]
fn late_weights_call_for_a_larger_cache_only_if_chunks_are_evicted() {
    let late =
        || recording(0, &[BUSY, (Lane::Wait, "weights", 0, 40), (Lane::Exchange, "all_gather", 0, 40)]);
    assert!(advice(&[Recording { evictions: 12, ..late() }])[0].contains("raise chunks.cacheSize"));
    assert!(advice(&[late()])[0].contains("precision: bf16"));
    assert!(advice(&[Recording { precision: Dtype::Bf16, ..late() }])[0].contains("faster network"));
}

#[test]
fn the_largest_cost_comes_first() {
    let spans =
        [(Lane::Section, "mlp", 20, 100), (Lane::Wait, "weights", 20, 70), (Lane::Disk, "read", 20, 70)];
    let advice = advice(&[recording(0, &spans)]);
    assert!(
        matches!(&advice[..], [disk, data] if disk.contains("ioPool.size") && data.contains("load data"))
    );
}

#[test]
fn like_calls_of_a_section_share_a_row() {
    let mut recording = recording(0, &[BUSY, (Lane::Distributed, "all_gather", 1, 3)]);
    let (inputs, outputs, dtype) = (vec![vec![2, 4]], vec![vec![2, 4]; 2], Some("float32".into()));
    let traffic = Some(Traffic { inputs, outputs, dtype, bytes: 64, group_size: 2, is_async: false });
    let call = Span { traffic, ..recording.spans[1].clone() };
    recording.sections.insert("mlp".into(), Section { count: 12, calls: vec![call; 3] });
    let words = Vec::from_iter(report(&[recording]).split_whitespace()).join(" ");
    assert!(words.contains("mlp 12.0 100.0 0.0"), "{words}");
    assert!(words.contains("mlp all_gather script [2, 4] -> 2 x [2, 4] float32 no 2 3 6.00"), "{words}");
}

#[test]
fn spans_that_overlap_get_threads_of_their_own() {
    let reads = [(Lane::Disk, "read", 0, 20), (Lane::Disk, "read", 10, 30), (Lane::Disk, "read", 20, 40)];
    let slices = timeline::events(&[recording(0, &reads)])
        .filter(|event| event["ph"] == "X")
        .map(|event| json!([event["tid"], event["ts"], event["dur"]]))
        .collect::<Vec<_>>();
    assert_eq!(json!(slices), json!([[1024, 0, 20_000], [1024, 20_000, 20_000], [1025, 10_000, 20_000]]));
}

#[test]
fn absurd_recordings_are_reported_without_a_panic() {
    let long = "x".repeat(100_000);
    let mut absurd = recording(usize::MAX, &[(Lane::Wait, "step", 50, 10), (Lane::Section, &long, 0, 9)]);
    (absurd.start, absurd.end, absurd.dropped) = (u64::MAX, 0, 5);
    absurd.steps.clear();
    let recordings = [recording(0, &[]), absurd];
    let text = report(&recordings);
    assert!(text.contains("not recorded at the same time") && text.contains("dropped 5 spans"));
    assert!(timeline::events(&recordings).count() > 0);
}

#[test]
fn a_folder_that_is_missing_empty_or_damaged_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert!(matches!(read(&folder.path().join("none")), Err(Error::Io(..))));
    assert!(matches!(read(folder.path()), Err(Error::Empty(_))));
    fs::write(folder.path().join("rank-0.json"), r#"{"rank": 0, "wor"#).unwrap();
    assert!(read(folder.path()).unwrap_err().to_string().contains("rank-0.json is not a recording"));
}

#[test]
fn the_bandwidth_is_the_median_of_what_was_sent() {
    let times =
        [("all_gather", 1), ("reduce_scatter", 3), ("all_gather", 90), ("pull", 90), ("all_gather", 0)];
    let mut recording = recording(0, &times.map(|(name, ms)| (Lane::Exchange, name, 0, ms)));
    assert_eq!(bandwidth(&[]), None);
    for span in &mut recording.spans {
        let (inputs, outputs) = (Vec::new(), Vec::new());
        span.traffic =
            Some(Traffic { inputs, outputs, dtype: None, bytes: 4_000_000, group_size: 4, is_async: true });
    }
    assert_eq!(bandwidth(&[recording]), Some(1e9));
}
