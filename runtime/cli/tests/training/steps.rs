//! What a step on GPUs costs, as the stand-in driver counts it. The model is a small Llama on four ranks.

use std::collections::BTreeSet;

use crate::run;

const LLAMA: &str = "device=cuda precision=bf16 replicas=2 ranksPerPod=2 recovery.peerCopies=1";
const REPLICATED: &str = r#"processGroups=[{"name":"r","role":"replicate"},{"name":"s","size":2}]"#;
const FULL_CACHE: &str = "chunks.cacheSize=1Mi";

/// The trainers check each step's counts themselves. Returns the output.
fn counted(settings: &str, variables: &[(&str, &str)]) -> String {
    let variables = [&[("LAYERS", "2"), ("COUNTS", "1")], variables].concat();
    let (is_complete, output) = run(&format!("{LLAMA} {settings}"), &variables);
    assert!(is_complete && output.contains("host waits in step 3: "), "{settings} {variables:?}:\n{output}");
    output
}

fn lines_after<'a>(output: &'a str, start: &str) -> BTreeSet<&'a str> {
    output.lines().filter_map(|line| Some(line.split_once(start)?.1)).collect()
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn a_step_stays_on_the_gpus_and_in_the_trainers_whatever_the_ranks_do() {
    for (settings, variable) in [
        ("", ("DOUBLE_SEED", "1")),
        (FULL_CACHE, ("DOUBLE_SEED", "2")),
        (REPLICATED, ("EXPERTS", "1")),
        ("chunks.layout=owner chunks.reduceInFp32=false", ("EXPERTS", "1")),
        (FULL_CACHE, ("EXPERTS", "1")),
        ("", ("LATE", "1")),
        ("", ("FENCES", "1")),
    ] {
        counted(settings, &[variable]);
    }
    assert!(counted("", &[("CRASHES", "reduced@1")]).contains("restart 1, from step 1"));
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn the_hosts_waits_do_not_grow_with_the_layers() {
    for cache in ["", FULL_CACHE] {
        let [few, many] = ["2", "8"].map(|layers| counted(cache, &[("LAYERS", layers)]));
        assert_eq!(lines_after(&few, "host waits in "), lines_after(&many, "host waits in "));
    }
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn every_wait_of_one_stream_for_another_is_needed() {
    // The script's stream and the NCCL thread's wait for each other, and no other does.
    let output = counted("", &[]);
    assert_eq!(lines_after(&output, "stream wait ").len(), 2, "{output}");
    for (call, settings, says) in [
        ("borrow", LLAMA, "a race"),
        ("release", LLAMA, "a race"),
        ("gradient_slot", &format!("{LLAMA} {FULL_CACHE}"), "a race"),
        ("gradient_written", &format!("{LLAMA} {FULL_CACHE}"), "a race"),
        ("end_backward", LLAMA, "a race"),
        // Here the sidecar overwrites the block, and only the values show a race between processes.
        ("release", "device=cuda offload.device=cpu offload.parameters=true", "w0[0] is "),
    ] {
        let variables = [("LAYERS", "2"), ("WRONG_STREAM", call)];
        let (is_complete, output) = run(&format!("{settings} recovery.maxRestarts=0"), &variables);
        assert!(!is_complete && output.contains(says), "{call}:\n{output}");
    }
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn the_weights_come_out_right_after_a_crash_at_every_point() {
    let crashes = "load@0 forward@0 backward@0 forward@1 backward@1 raise@1 reduced@1 sidecar@1 stepping@1 \
                   stepped@2 ended@3";
    let restarts = crashes.split(' ').count();
    for (settings, variable) in [("", ("DOUBLE_SILENT_DEATH", "1")), (REPLICATED, ("DOUBLE_SEED", "3"))] {
        let settings = format!("{LLAMA} {settings} recovery.maxRestarts={restarts}");
        let (is_complete, output) = run(&settings, &[("LAYERS", "2"), ("CRASHES", crashes), variable]);
        assert!(is_complete && output.contains(&format!("restart {restarts}, from step ")), "{output}");
        assert!(!output.contains("CUDA double:"), "{output}");
    }
}
