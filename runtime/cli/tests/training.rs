//! Whole jobs on both devices, under `shardkeep run`, with this program as the trainer.
//!
//! It drives the client as the Python package does, and only queues its kernels. So a block that is reused too
//! soon, or a gradient that is offered too soon, gives wrong weights.
#![cfg(test)]

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use shardkeep_client::{Client, dial};
use shardkeep_core::{
    Access, Answer, Call, Dtype, Field, Group, Manifest, Place, Position, Request, Rule, Sgd, Step,
    TensorSpec, WINDOW,
};
use shardkeep_device::cpu::{self, Cpu};
use shardkeep_device::cuda::{Cuda, Memory, StreamHandle};
use shardkeep_device::{Array, Device};
use shardkeep_protocol::FromTrainer;

/// Several share a chunk, and one is larger than a chunk.
const SIZES: [usize; 12] = [500, 7, 900, 33, 1000, 5000, 400, 400, 1, 999, 640, 1024];
const STEPS: usize = 4;
const LR: f32 = 0.125;
const MOMENTUM: f32 = 0.5;

fn initial(tensor: usize, at: usize) -> f32 {
    1.0 + ((tensor * 31 + at * 7) % 64) as f32 / 64.0
}

/// In step 2 the ranks take different paths.
fn is_used(tensor: usize, rank: usize, step: usize) -> bool {
    step != 2 || !(tensor + rank).is_multiple_of(3)
}

/// A rank's gradient is the weight times this.
fn slope(tensor: usize, rank: usize) -> f32 {
    2.0 + ((tensor + rank) % 4) as f32 / 4.0
}

/// What plain SGD has multiplied a tensor by in the end.
fn expected_factor(tensor: usize, ranks: usize) -> f32 {
    let (mut weight, mut velocity) = (1.0, 0.0);
    for step in 0..STEPS {
        let slopes: Vec<_> =
            (0..ranks).filter(|&rank| is_used(tensor, rank, step)).map(|rank| slope(tensor, rank)).collect();
        if !slopes.is_empty() {
            velocity = MOMENTUM * velocity + weight * slopes.iter().sum::<f32>() / ranks as f32;
            weight -= LR * velocity;
        }
    }
    weight
}

struct Trainer<D: Device> {
    client: Client,
    device: D,
    stream: StreamHandle,
    /// A slab as the device takes it.
    adopt: fn(Arc<Memory>) -> Arc<D::Memory>,
    dtype: Dtype,
    positions: Vec<Position>,
}

impl<D: Device> Trainer<D> {
    fn array(&mut self, tensor: usize, place: Place) -> Array<D::Memory> {
        let start = place.offset / self.dtype.bytes() + self.positions[tensor].offset;
        let memory = (self.adopt)(self.client.map(place.slab).unwrap());
        Array { memory, dtype: self.dtype, range: start..start + SIZES[tensor] }
    }

    fn window(&mut self, tensor: usize) -> (Array<cpu::Memory>, Access) {
        let memory = host_memory(self.client.map(WINDOW).unwrap());
        let range = 0..SIZES[tensor];
        (
            Array { memory, dtype: Dtype::Fp32, range: range.clone() },
            Access { tensor, field: Field::Master, range },
        )
    }

    fn shard(&mut self) {
        let is_new = self.client.recall().unwrap().is_empty();
        let spec = |(index, size)| TensorSpec {
            name: format!("w{index}"),
            shape: vec![size],
            strides: vec![1],
            dtype: self.dtype,
            trainable: true,
        };
        let manifest = Manifest {
            tensors: SIZES.into_iter().enumerate().map(spec).collect(),
            buffers: Vec::new(),
            moments: 1,
        };
        let Answer::Registered(positions) = self.client.meet(Call::Register(manifest), Vec::new()).unwrap()
        else {
            panic!("not registered")
        };
        self.positions = positions;
        for (tensor, size) in SIZES.into_iter().enumerate().filter(|_| is_new) {
            let (window, access) = self.window(tensor);
            let bytes: Vec<_> = (0..size).flat_map(|at| initial(tensor, at).to_ne_bytes()).collect();
            window.write().unwrap().copy_from_slice(&bytes);
            self.client.meet(Call::Write { access, steps: 0 }, Vec::new()).unwrap();
        }
    }

    /// An operator: `target = keep * target + weight`.
    fn add_weight(&mut self, tensor: usize, target: &Array<D::Memory>, keep: f32) {
        let chunks = vec![self.positions[tensor].chunk];
        let place = self.client.borrow(&chunks).unwrap()[0];
        let weight = self.array(tensor, place);
        self.device.combine(target, &weight, keep).unwrap();
        self.client.release(chunks, self.stream).unwrap();
    }

    fn train(&mut self, rank: usize) {
        self.shard();
        let activations = SIZES.map(|size| Array {
            memory: Arc::new(self.device.allocate(4 * size).unwrap()),
            dtype: Dtype::Fp32,
            range: 0..size,
        });
        for step in self.client.clock().step as usize..STEPS {
            let path: Vec<_> = (0..SIZES.len()).filter(|&tensor| is_used(tensor, rank, step)).collect();
            path.iter().for_each(|&tensor| self.add_weight(tensor, &activations[tensor], 0.0));
            for &tensor in path.iter().rev() {
                self.add_weight(tensor, &activations[tensor], slope(tensor, rank) - 1.0);
                let slot = self.client.gradient_slot(tensor).unwrap();
                let gradient = self.array(tensor, slot.place);
                self.device.combine(&gradient, &activations[tensor], f32::from(slot.occupied)).unwrap();
                self.client.gradient_written(tensor, self.stream).unwrap();
            }
            if env::var("CRASHES").is_ok_and(|_| number("TORCHELASTIC_RESTART_COUNT") < number("CRASHES"))
                && (rank, step) == (1, 1)
            {
                std::process::abort();
            }
            let (lr, momentum) = (LR.into(), MOMENTUM.into());
            let sgd =
                Sgd { lr, momentum, dampening: 0.0, weight_decay: 0.0, nesterov: false, maximize: false };
            let groups = vec![Group { tensors: (0..SIZES.len()).collect(), rule: Rule::Sgd(sgd) }];
            self.client.note(b"trained").unwrap();
            self.client
                .meet(Call::Step(Step { optimizer: 0, groups, opens_iteration: true }), Vec::new())
                .unwrap();
            self.client.send(&FromTrainer::Request(Request::EndIteration)).unwrap();
        }
    }

    /// Rank 0 goes on alone, while the other trainers exit.
    fn check(&mut self, ranks: usize) {
        let tolerance = if self.dtype == Dtype::Fp32 { 1e-5 } else { 0.02 };
        for tensor in 0..SIZES.len() {
            let (window, access) = self.window(tensor);
            self.client.ask(Request::Read(access)).unwrap();
            for (at, bytes) in window.read().unwrap().as_chunks().0.iter().enumerate() {
                let (found, expected) =
                    (f32::from_ne_bytes(*bytes), initial(tensor, at) * expected_factor(tensor, ranks));
                assert!((found - expected).abs() < tolerance, "w{tensor}[{at}] is {found}, not {expected}");
            }
            self.client.borrow(&[self.positions[tensor].chunk]).unwrap();
        }
    }

    fn run(mut self) {
        let (rank, ranks) = (number("RANK"), number("WORLD_SIZE"));
        self.train(rank);
        if rank == 0 {
            let Answer::Stats(stats) = self.client.ask(Request::Stats).unwrap() else { panic!("no stats") };
            println!("used NCCL: {}; evicted: {}", stats.nccl_calls > 0, stats.evictions > 0);
            self.check(ranks);
        }
        self.client.leave().unwrap();
    }
}

fn number(variable: &str) -> usize {
    env::var(variable).unwrap().parse().unwrap()
}

fn host_memory(slab: Arc<Memory>) -> Arc<cpu::Memory> {
    let Memory::Host(memory) = &*slab else { panic!("not on the host") };
    memory.clone()
}

/// Under `shardkeep run` this is a trainer, and otherwise it starts such runs.
fn be_trainer() -> bool {
    let Some(socket) = env::var_os("SHARDKEEP_SOCKET").map(PathBuf::from) else { return false };
    let client =
        Client::connect(|hello| dial(&socket, hello), number("LOCAL_RANK"), |attempt| Ok(_ = attempt()))
            .unwrap();
    let (settings, positions) = (env::var("SETTINGS").unwrap(), Vec::new());
    let dtype = if settings.contains("bf16") { Dtype::Bf16 } else { Dtype::Fp32 };
    if settings.contains("cuda") {
        let device =
            Cuda::open(number("LOCAL_RANK"), shardkeep_core::IoPool { size: 1, wanted_buffer_bytes: 0 })
                .unwrap();
        Trainer { client, stream: device.stream(), device, adopt: |slab| slab, dtype, positions }.run();
    } else {
        Trainer {
            client,
            stream: StreamHandle(0),
            device: Cpu::default(),
            adopt: host_memory,
            dtype,
            positions,
        }
        .run();
    }
    true
}

/// Whether the job completed, and its output. `SHARDKEEP` may name another build of the command.
fn run(settings: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let program = env::var_os("SHARDKEEP").unwrap_or(env!("CARGO_BIN_EXE_shardkeep").into());
    let (mut command, folder) = (Command::new(program), tempfile::tempdir().unwrap());
    let settings = format!("chunks.size=4Ki chunks.cacheSize=8Ki ioPool.bufferSize=128Ki {settings}");
    command.arg("run").args(settings.split(' ').map(|setting| format!("--set={setting}")));
    command.arg("--").arg(env::current_exe().unwrap()).args([
        "--exact",
        "--nocapture",
        "every_job_on_the_cpu",
    ]);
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
    let folder = tempfile::tempdir().unwrap();
    let kept =
        format!("recovery.peerCopies=1 checkpoint.everySteps=1 checkpoint.uri={}", folder.path().display());
    for says in ["restart 2, from step 1", "resuming at step 4"] {
        let (is_complete, output) = run(&format!("device=cuda replicas=2 {kept}"), &[("CRASHES", "2")]);
        assert!(is_complete && output.contains(says), "{output}");
    }
    let (is_complete, output) = run("device=cuda replicas=2 recovery.maxRestarts=1", &[("CRASHES", "2")]);
    assert!(!is_complete && output.contains("the job failed: TrainerFailed: rank 1 was killed"), "{output}");
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn the_double_has_two_gpus_in_a_pod_or_too_few_or_too_small() {
    let (is_complete, output) = run("device=cuda ranksPerPod=2", &[]);
    assert!(is_complete, "{output}");
    for (variable, says) in [
        (
            ("DOUBLE_DRIVER", "11080"),
            "NoGpu: device: cuda needs a driver for CUDA 12.1 or newer, but this one is for 11.8",
        ),
        (("DOUBLE_GPU_BYTES", "2150000"), "DoesNotFit: each sidecar needs 1Mi of each GPU (it has 0Mi)"),
        (("DOUBLE_GPU_BYTES", "5000000"), "cuMemCreate: out of memory"),
    ] {
        let (is_complete, output) = run("device=cuda", &[variable]);
        assert!(!is_complete && output.contains(says), "{output}");
    }
}
