//! A trainer that drives the client as the Python package does.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, process, thread};

use rustix::process::{Pid, Signal, kill_process};
use shardkeep_client::{Client, dial};
use shardkeep_core::{
    Access, Answer, Call, Dtype, Field, Group, IoPool, Manifest, Place, Position, Request, Rule, Sgd, Step,
    TensorSpec, WINDOW,
};
use shardkeep_device::cpu::{self, Cpu};
use shardkeep_device::cuda::{self, Cuda, Memory, Stream, StreamHandle};
use shardkeep_device::{Array, Device};
use shardkeep_protocol::{FromTrainer, Hello, Identity};

use crate::counts::Counts;
use crate::script::{LR, MOMENTUM, STEPS, crash, expected_factor, initial, number, path, sizes, slope};

struct Trainer<D: Device> {
    client: Client,
    device: D,
    stream: StreamHandle,
    /// One with no work.
    idle_stream: StreamHandle,
    /// A slab as the device takes it.
    adopt: fn(Arc<Memory>) -> Arc<D::Memory>,
    dtype: Dtype,
    sizes: Vec<usize>,
    positions: Vec<Position>,
}

impl<D: Device> Trainer<D> {
    /// The call that `WRONG_STREAM` names gets another stream, which removes the wait that it stands for.
    fn stream_for(&self, call: &str) -> StreamHandle {
        if env::var("WRONG_STREAM").is_ok_and(|wrong| wrong == call) { self.idle_stream } else { self.stream }
    }

    fn crashes_at(&self, point: &str) -> bool {
        crash().is_some_and(|(due, step)| due == point && self.client.clock().step as usize >= step)
    }

    fn reach(&self, point: &str) {
        if self.crashes_at(point) {
            process::abort();
        }
    }

    /// Crashes that are not a plain kill, with the stream and the other ranks in the middle of backward.
    fn fail_otherwise(&mut self) {
        // As Python does after an exception.
        if self.crashes_at("raise") {
            self.client.leave().unwrap();
            process::exit(1);
        }
        if self.crashes_at("sidecar") {
            // Only this job's processes have their counts in that folder.
            let (pid, _) =
                Counts::all(&env::temp_dir()).into_iter().rfind(|(_, of)| of.get("exports") > 0).unwrap();
            kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
        }
    }

    fn array(&mut self, tensor: usize, place: Place) -> Array<D::Memory> {
        let start = place.offset / self.dtype.bytes() + self.positions[tensor].offset;
        let memory = (self.adopt)(self.client.map(place.slab).unwrap());
        Array { memory, dtype: self.dtype, range: start..start + self.sizes[tensor] }
    }

    fn window(&mut self, tensor: usize) -> (Array<cpu::Memory>, Access) {
        let memory = host_memory(self.client.map(WINDOW).unwrap());
        let range = 0..self.sizes[tensor];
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
            tensors: sizes().into_iter().enumerate().map(spec).collect(),
            moments: 1,
            ..Manifest::default()
        };
        let Answer::Registered(positions) = self.client.meet(Call::Register(manifest), Vec::new()).unwrap()
        else {
            panic!("not registered")
        };
        self.positions = positions;
        for (tensor, size) in sizes().into_iter().enumerate().filter(|_| is_new) {
            let (window, access) = self.window(tensor);
            let bytes: Vec<_> = (0..size).flat_map(|at| initial(tensor, at).to_ne_bytes()).collect();
            window.write().unwrap().copy_from_slice(&bytes);
            self.client.meet(Call::Write { access, steps: 0 }, Vec::new()).unwrap();
            self.reach("load");
        }
    }

    /// An operator: `target = keep * target + weight`.
    fn add_weight(&mut self, tensor: usize, target: &Array<D::Memory>, keep: f32) {
        let chunks = vec![self.positions[tensor].chunk];
        let place = self.client.borrow(&chunks, self.stream_for("borrow")).unwrap()[0];
        let weight = self.array(tensor, place);
        self.device.combine(target, &weight, keep).unwrap();
        if number("FENCES") > 0 && tensor.is_multiple_of(4) {
            self.client.fence(self.stream).unwrap();
        }
        self.client.release(chunks, self.stream_for("release")).unwrap();
    }

    fn passes(&mut self, rank: usize, step: usize, activations: &[Array<D::Memory>]) {
        let (path, mut last) = (path(rank, step), None);
        if number("LATE") > 0 && rank == 1 && step < 2 {
            thread::sleep(Duration::from_secs(1));
        }
        let middle = path[path.len() / 2];
        for &tensor in &path {
            self.add_weight(tensor, &activations[tensor], 0.0);
            if tensor == middle {
                self.reach("forward");
            }
        }
        for &tensor in path.iter().rev() {
            self.add_weight(tensor, &activations[tensor], slope(tensor, rank) - 1.0);
            let slot = self.client.gradient_slot(tensor, self.stream_for("gradient_slot")).unwrap();
            let gradient = last.insert(self.array(tensor, slot.place));
            self.device.combine(gradient, &activations[tensor], f32::from(slot.occupied)).unwrap();
            self.client.gradient_written(tensor, self.stream_for("gradient_written")).unwrap();
            if tensor == middle {
                self.reach("backward");
                self.fail_otherwise();
            }
        }
        self.client.end_backward(self.stream_for("end_backward")).unwrap();
        // On a GPU what the script queues next follows every reduce, or this would race with the last.
        if let Some(gradient) = last.filter(|gradient| self.device.on_host(gradient).is_none()) {
            self.device.scale(&gradient, 0.0).unwrap();
        }
    }

    /// The counts of every sidecar and of this trainer, at a moment when no rank has work under way.
    fn count(&mut self) -> (BTreeMap<u32, Counts>, Counts, u64) {
        let mut meet = || _ = self.client.meet(Call::Share(0), Vec::new()).unwrap();
        meet();
        meet();
        let mut sidecars = Counts::all(&env::temp_dir());
        sidecars.retain(|_, counts| counts.get("exports") > 0);
        let own = Counts::own();
        meet();
        let Answer::Stats(stats) = self.client.ask(Request::Stats).unwrap() else { panic!("no stats") };
        (sidecars, own, stats.sent_bytes)
    }

    /// Runs forward, backward and a clip, in which the sidecars must not touch their GPUs.
    fn counted_passes(&mut self, rank: usize, step: usize, activations: &[Array<D::Memory>]) {
        let (sidecars, own, sent_bytes) = self.count();
        self.passes(rank, step, activations);
        self.client
            .meet(
                Call::Clip {
                    tensors: (0..self.sizes.len()).collect(),
                    replicated: Default::default(),
                    max_norm: 1e9,
                },
                Vec::new(),
            )
            .unwrap();
        let after = self.count();
        assert!(!sidecars.is_empty() && after.2 == sent_bytes);
        for (pid, before) in sidecars {
            let added = after.0[&pid].since(&before);
            let used = ["launches", "bytes_to_host", "bytes_to_device"].map(|name| added.get(name));
            assert_eq!(used, [0; 3], "in step {step} a sidecar has {added:?}");
        }
        // Only the norm's table goes to the GPU, and only its sums come back.
        let own = after.1.since(&own);
        assert!(own.get("copies_to_host") <= 1 && own.get("copies_to_device") <= 1, "{own:?}");
        assert!(
            own.get("bytes_to_host") + own.get("bytes_to_device") <= 64 * self.sizes.len() as u64,
            "{own:?}"
        );
        if rank == 0 {
            println!("host waits in step {step}: {}", own.get("waits") + own.get("polled_waits"));
            own.stream_waits().for_each(|wait| println!("stream wait {wait}"));
        }
    }

    fn train(&mut self, rank: usize) {
        self.shard();
        let activations = Vec::from_iter(self.sizes.iter().map(|&size| Array {
            memory: Arc::new(self.device.allocate(4 * size).unwrap()),
            dtype: Dtype::Fp32,
            range: 0..size,
        }));
        for step in self.client.clock().step as usize..STEPS {
            match number("COUNTS") {
                0 => self.passes(rank, step, &activations),
                _ => self.counted_passes(rank, step, &activations),
            }
            self.reach("reduced");
            let (lr, momentum) = (LR.into(), MOMENTUM.into());
            let sgd =
                Sgd { lr, momentum, dampening: 0.0, weight_decay: 0.0, nesterov: false, maximize: false };
            let groups = vec![Group { tensors: (0..self.sizes.len()).collect(), rule: Some(Rule::Sgd(sgd)) }];
            self.client.note(b"trained").unwrap();
            let call = Call::Step(Step { optimizer: 0, groups, opens_iteration: true });
            if self.crashes_at("stepping") {
                self.client.send(&FromTrainer::Request(Request::Meet(call, Vec::new()))).unwrap();
                process::abort();
            }
            self.client.meet(call, Vec::new()).unwrap();
            self.reach("stepped");
            self.client.send(&FromTrainer::Request(Request::EndIteration)).unwrap();
            self.reach("ended");
        }
    }

    /// Rank 0 goes on alone, while the other trainers exit.
    fn check(&mut self, ranks: usize) {
        let tolerance = if self.dtype == Dtype::Fp32 { 1e-5 } else { 0.02 };
        for tensor in 0..self.sizes.len() {
            let (window, access) = self.window(tensor);
            self.client.ask(Request::Read(access)).unwrap();
            let factor = expected_factor(tensor, ranks);
            for (at, bytes) in window.read().unwrap().as_chunks().0.iter().enumerate() {
                let (found, expected) = (f32::from_ne_bytes(*bytes), initial(tensor, at) * factor);
                assert!((found - expected).abs() < tolerance, "w{tensor}[{at}] is {found}, not {expected}");
            }
            self.client.borrow(&[self.positions[tensor].chunk], self.stream).unwrap();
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

fn host_memory(slab: Arc<Memory>) -> Arc<cpu::Memory> {
    let Memory::Host(memory) = &*slab else { panic!("not on the host") };
    memory.clone()
}

/// Under `shardkeep run` this is a trainer, and otherwise it starts such runs.
pub fn be_trainer() -> bool {
    let Some(socket) = env::var_os("SHARDKEEP_SOCKET").map(PathBuf::from) else { return false };
    let client =
        Client::connect(|hello| dial(&socket, hello), number("LOCAL_RANK"), |attempt| Ok(_ = attempt()))
            .unwrap();
    let (settings, positions) = (env::var("SETTINGS").unwrap(), Vec::new());
    let dtype = if settings.contains("bf16") { Dtype::Bf16 } else { Dtype::Fp32 };
    if settings.contains("cuda") {
        let identity: Identity =
            dial(&socket, Hello::Visitor(number("LOCAL_RANK"))).unwrap().receive().unwrap();
        let device = Cuda::open(
            cuda::find(identity.gpu.unwrap()).unwrap(),
            IoPool { size: 1, wanted_buffer_bytes: 0 },
        )
        .unwrap();
        let idle = Stream::new(device.context()).unwrap();
        Trainer {
            client,
            stream: device.stream(),
            idle_stream: idle.handle(),
            device,
            adopt: |slab| slab,
            dtype,
            sizes: sizes(),
            positions,
        }
        .run();
    } else {
        Trainer {
            client,
            stream: StreamHandle(0),
            idle_stream: StreamHandle(0),
            device: Cpu::default(),
            adopt: host_memory,
            dtype,
            sizes: sizes(),
            positions,
        }
        .run();
    }
    true
}
