//! Whole jobs on both devices, under `shardkeep run`, with this program as the trainer.
//!
//! It drives the client as the Python package does, and only queues its kernels. So a block that is reused too
//! soon, or a gradient that is offered too soon, gives wrong weights.
#![cfg(test)]

#[path = "../../../../tests/cuda/counts.rs"]
mod counts;
mod script;
mod steps;
mod trainer;

use std::process::Command;
use std::{env, fs};

use self::trainer::be_trainer;

/// Whether the job completed, and its output. `SHARDKEEP` may name another build of the command.
fn run(settings: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let program = env::var_os("SHARDKEEP").unwrap_or(env!("CARGO_BIN_EXE_shardkeep").into());
    let (mut command, folder) = (Command::new(program), tempfile::tempdir().unwrap());
    let settings = format!("chunks.size=4Ki chunks.cacheSize=8Ki ioPool.bufferSize=128Ki {settings}");
    command.arg("run").args(
        settings.split(' ').filter(|setting| !setting.is_empty()).map(|setting| format!("--set={setting}")),
    );
    command.args(["--", "env", "-u", "DOUBLE_GPU_BYTES"]);
    let visible = variables.iter().filter(|(name, _)| *name == "TRAINERS_GPUS");
    command.args(visible.map(|(_, gpus)| format!("CUDA_VISIBLE_DEVICES={gpus}")));
    command.arg(env::current_exe().unwrap()).args(["--exact", "--nocapture", "every_job_on_the_cpu"]);
    let log = fs::File::create(folder.path().join("log")).unwrap();
    command.env("SETTINGS", settings).env("TMPDIR", folder.path()).envs(variables.iter().copied());
    let status = command.stdout(log.try_clone().unwrap()).stderr(log).status().unwrap();
    (status.success(), fs::read_to_string(folder.path().join("log")).unwrap())
}

fn check_every_job(device: &str) {
    let replicated = r#"processGroups=[{"name":"r","role":"replicate"},{"name":"s","size":2}]"#;
    for job in [
        "replicas=1",
        "replicas=3",
        "replicas=2 chunks.layout=owner",
        "replicas=2 precision=bf16",
        "replicas=2 precision=bf16 chunks.reduceInFp32=true offload.device=cpu",
        "replicas=2 offload.device=cpu offload.parameters=true",
        "replicas=2 precision=bf16 offload.device=nvme",
        &format!("replicas=4 {replicated} offload.device=nvme offload.parameters=true"),
    ] {
        let (is_complete, output) = run(&format!("device={device} {job}"), &[]);
        let says = format!("used NCCL: {}; evicted: true", device == "cuda" && job != "replicas=1");
        assert!(is_complete && output.contains(&says), "{job}:\n{output}");
        let is_measured = output.contains("GB/s in an all-gather of 4Ki");
        assert_eq!(is_measured, device == "cuda" && job != "replicas=1", "{job}:\n{output}");
    }
}

#[test]
fn every_job_on_the_cpu() {
    if !be_trainer() {
        check_every_job("cpu");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_job_on_cuda() {
    check_every_job("cuda");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_trainer_that_is_killed_on_cuda_is_restarted_and_in_the_end_named() {
    const TWO_CRASHES: (&str, &str) = ("CRASHES", "reduced@1 reduced@1");
    let folder = tempfile::tempdir().unwrap();
    let kept =
        format!("recovery.peerCopies=1 checkpoint.everySteps=1 checkpoint.uri={}", folder.path().display());
    for says in ["restart 2, from step 1", "resuming at step 4"] {
        let (is_complete, output) = run(&format!("device=cuda replicas=2 {kept}"), &[TWO_CRASHES]);
        assert!(is_complete && output.contains(says), "{output}");
    }
    let (is_complete, output) = run("device=cuda replicas=2 recovery.maxRestarts=1", &[TWO_CRASHES]);
    assert!(!is_complete && output.contains("the job failed: TrainerFailed: rank 0 was killed"), "{output}");
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn the_double_has_two_gpus_in_a_pod_or_too_few_or_too_small() {
    let (is_complete, output) = run("device=cuda ranksPerPod=2", &[("TRAINERS_GPUS", "5,1,0")]);
    assert!(is_complete && !output.contains("between pods"), "{output}");
    for (variable, says) in [
        (
            ("DOUBLE_DRIVER", "11080"),
            "NoGpu: device: cuda needs a driver for CUDA 12.1 or newer, but this one is for 11.8",
        ),
        (("DOUBLE_COMPUTE_MODE", "3"), "is not in the default compute mode"),
        (
            ("TRAINERS_GPUS", "5"),
            "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0 is not among the 1 that this one sees",
        ),
        (("DOUBLE_GPU_BYTES", "2150000"), "DoesNotFit: each sidecar needs 1Mi of each GPU (it has 0Mi)"),
        (("DOUBLE_GPU_BYTES", "5000000"), "cuMemCreate: out of memory"),
    ] {
        let (is_complete, output) = run("device=cuda", &[variable]);
        assert!(!is_complete && output.contains(says), "{output}");
    }
}
