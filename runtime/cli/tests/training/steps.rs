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
    assert!(counted("", &[("CRASHES", "1")]).contains("restart 1, from step 1"));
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
    let output = counted("", &[]);
    let waits = lines_after(&output, "stream wait ");
    assert_eq!(waits.len(), 2, "{output}");
    for wait in waits {
        let variables = [("LAYERS", "2"), ("TRAINERS_DROP_WAIT", wait)];
        let (is_complete, output) = run(&format!("{LLAMA} recovery.maxRestarts=0"), &variables);
        let is_caught = output.contains("CUDA double:") || output.contains("w0[0] is ");
        assert!(!is_complete && is_caught, "{wait}:\n{output}");
    }
}
