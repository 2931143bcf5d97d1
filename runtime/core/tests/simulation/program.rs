//! Jobs to simulate: a configuration, and what each rank's trainer does.

use std::ops::RangeInclusive;

use fastrand::Rng;
use shardkeep_core::{
    Axis, Config, Dtype, Grid, Group, IdSet, Layout, Manifest, Member, Offload, Role, Room, Rule, Sgd, Step,
    TensorId, TensorSpec, Tier,
};

pub const CHUNK_BYTES: usize = 512;

/// One thing that a trainer does. Every array in a job is some number times its tensor's [`pattern`].
#[derive(Clone, Debug)]
pub enum Op {
    Register(Manifest),
    Write(TensorId, f32),
    Share(f32),
    /// Makes the slice's one History table, with so many rows of one word for each member.
    CreateTable(usize),
    /// Hands over a value for the first row of a member. Only the first rank of a slice does.
    Push(Member, f32),
    /// Commits that.
    Flush(Member, f32),
    /// Asks for the first row of a member, which the next op checks.
    Pull(Member),
    AwaitPull(Member),
    /// An operator starts to read these weights.
    Borrow(Vec<TensorId>),
    /// The latest one ends.
    Release,
    /// Another thread lets go of what it had, and pins this tensor's chunk if it can, even across steps.
    Linger(TensorId),
    Gradient(TensorId, f32),
    EndBackward,
    AwaitReduces,
    Discard(IdSet),
    ReadWeights(TensorId),
    ReadMomentum(TensorId, usize),
    Clip(IdSet, f64),
    Step(Step),
    EndIteration,
    /// Finds the place to go on from, after a crash.
    Recall,
    /// The trainer is about to exit.
    Leave,
    /// `torch.distributed.barrier()`, which the managers have no part in.
    Barrier,
}

/// The end of an attempt: every trainer, link and manager goes.
#[derive(Clone, Copy, Debug)]
pub struct Crash {
    /// How many things happen before it, since the last.
    pub after: usize,
    /// A rank whose sidecar goes too, unless the job has yet to recover from the last such loss.
    pub lost: Option<usize>,
}

#[derive(Clone)]
pub struct Job {
    pub config: Config,
    /// By rank.
    pub programs: Vec<Vec<Op>>,
    /// Each rank is a pod of its own.
    pub peer_copies: usize,
    pub crashes: Vec<Crash>,
    /// A rank that has only this room, until its sidecar is lost.
    pub cramped: Option<(usize, Room)>,
}

impl Job {
    pub fn ends_every_step(&self) -> bool {
        let mut pairs = self.programs[0].windows(2);
        pairs.all(|pair| matches!(pair[0], Op::Step(_)) == matches!(pair[1], Op::EndIteration))
    }
}

/// Differs between neighbouring elements and tensors, so that a misplaced one shows.
pub fn pattern(tensor: TensorId, element: usize) -> f32 {
    1.0 + ((tensor * 31 + element * 7) % 97) as f32 / 97.0
}

pub fn spec(index: usize, elements: usize, dtype: Dtype, trainable: bool) -> TensorSpec {
    TensorSpec { name: format!("w{index}"), shape: vec![elements], strides: vec![1], dtype, trainable }
}

pub fn grid(axes: &[(Role, usize)]) -> Grid {
    Grid { axes: axes.iter().map(|&(role, size)| Axis { name: format!("{role:?}"), role, size }).collect() }
}

pub fn smallest_cache(grid: Grid) -> Config {
    Config { chunk_bytes: Some(CHUNK_BYTES), cache_bytes: Some(0), ..Config::new(grid) }
}

/// A step of SGD. Optimizers other than the first have momentum.
pub fn step(optimizer: usize, tensors: IdSet) -> Op {
    let momentum = if optimizer == 0 { 0.0 } else { 0.5 };
    let sgd = Sgd { lr: 1.0, momentum, dampening: 0.0, weight_decay: 0.0, nesterov: false, maximize: false };
    let groups = vec![Group { tensors, rule: Some(Rule::Sgd(sgd)) }];
    Op::Step(Step { optimizer, groups, opens_iteration: optimizer == 0 })
}

/// Every rank runs forward, backward and a step through all of a model that has one tensor in each chunk.
pub fn steady(config: Config, chunks: usize, steps: usize) -> Job {
    let tensors = (0..chunks).map(|index| spec(index, CHUNK_BYTES / 4, Dtype::Fp32, true)).collect();
    let mut program = vec![Op::Register(Manifest { tensors, ..Manifest::default() })];
    for _ in 0..steps {
        program.extend((0..chunks).flat_map(|tensor| [Op::Borrow(vec![tensor]), Op::Release]));
        for tensor in (0..chunks).rev() {
            program.extend([Op::Borrow(vec![tensor]), Op::Release, Op::Gradient(tensor, -1.0)]);
        }
        program.extend([Op::EndBackward, step(0, (0..chunks).collect()), Op::EndIteration]);
    }
    Job {
        programs: vec![program; config.grid.world_size()],
        config,
        peer_copies: 0,
        crashes: Vec::new(),
        cramped: None,
    }
}

/// Changes a History row, after a look at what it was. So a change that a crash has not undone shows.
pub fn change_row(member: Member, value: f32, is_first_rank: bool) -> Vec<Op> {
    let push = is_first_rank.then_some(Op::Push(member, value));
    [Op::Pull(member), Op::AwaitPull(member)]
        .into_iter()
        .chain(push)
        .chain([Op::Flush(member, value)])
        .collect()
}

/// A random job that keeps the contract, however much its ranks differ.
pub fn random(seed: u64, ranks: RangeInclusive<usize>) -> Job {
    let mut rng = Rng::with_seed(seed);
    let config = random_config(&mut rng, ranks);
    let script_seed = rng.u64(..);
    let programs = (0..config.grid.world_size()).map(|rank| {
        let slice = config.grid.index(rank, Role::Model) as u64;
        let author = Author {
            job: Rng::with_seed(script_seed),
            slice: Rng::with_seed(script_seed ^ (slice + 1) << 32),
            own: rng.fork(),
            precision: config.precision,
            has_gpu: config.has_gpu,
            members: config.grid.size(Role::Shard),
            is_first_rank: config.grid.data_rank(rank) == 0,
            tensors: Vec::new(),
            layers: Vec::new(),
            ops: Vec::new(),
        };
        author.write()
    });
    Job {
        programs: programs.collect(),
        config,
        peer_copies: rng.usize(..3),
        crashes: Vec::new(),
        cramped: None,
    }
}

fn random_config(rng: &mut Rng, ranks: RangeInclusive<usize>) -> Config {
    let ranks = rng.usize(ranks);
    let mut extra_axis = |most: usize| if rng.u8(..3) == 0 { rng.usize(1..=most.min(6)) } else { 1 };
    let replicas = extra_axis(ranks);
    let slices = extra_axis(ranks / replicas);
    let mut axes =
        [(Role::Shard, ranks / replicas / slices), (Role::Replicate, replicas), (Role::Model, slices)];
    rng.shuffle(&mut axes);
    Config {
        precision: [Dtype::Fp32, Dtype::Bf16, Dtype::Fp16][rng.usize(..3)],
        cache_bytes: Some([0, 0, 4, 100][rng.usize(..4)] * CHUNK_BYTES),
        layout: if rng.bool() { Layout::Sharded } else { Layout::Owner },
        reduce_in_fp32: rng.bool(),
        has_gpu: rng.u8(..3) == 0,
        offload_tier: if rng.bool() { Tier::Host } else { Tier::Disk },
        offload: [Offload::Nothing, Offload::Optimizer, Offload::Everything][rng.usize(..3)],
        ..smallest_cache(grid(&axes))
    }
}

/// Writes one rank's program. What ranks must agree on is drawn from a generator that they share.
struct Author {
    job: Rng,
    slice: Rng,
    own: Rng,
    precision: Dtype,
    has_gpu: bool,
    members: usize,
    is_first_rank: bool,
    tensors: Vec<TensorSpec>,
    /// The weights of each operator of a forward pass.
    layers: Vec<Vec<TensorId>>,
    ops: Vec<Op>,
}

impl Author {
    fn write(mut self) -> Vec<Op> {
        let (optimizers, tendency_to_diverge) = (self.job.usize(1..=3), self.job.u8(..=4));
        self.add_model();
        // The old rows of a small table are soon saved whole.
        self.ops.push(Op::CreateTable([4, 512][self.job.usize(..2)]));
        for _ in 0..self.job.usize(1..=5) {
            let diverges = self.job.u8(..4) < tendency_to_diverge;
            self.interlude();
            for optimizer in 0..optimizers {
                if optimizer == 0 || self.job.bool() {
                    self.accumulate(diverges);
                }
                if diverges && self.own.bool() {
                    self.ops.push(Op::Linger(self.own.usize(..self.tensors.len())));
                }
                let tensors = (optimizer..self.tensors.len()).step_by(optimizers).collect();
                self.ops.push(step(optimizer, tensors));
            }
            if self.job.u8(..4) == 0 {
                self.overwrite();
            }
            self.ops.extend((self.job.u8(..6) > 0).then_some(Op::EndIteration));
        }
        for tensor in 0..self.tensors.len() {
            if self.own.u8(..4) == 0 {
                self.ops.extend([Op::ReadWeights(tensor), Op::ReadMomentum(tensor, tensor % optimizers)]);
            }
        }
        self.passes(1, false, false);
        self.ops.push(Op::Leave);
        self.ops
    }

    fn add_model(&mut self) {
        let (first, rng) = (self.tensors.len(), &mut self.slice);
        let end = first + rng.usize(1..=14);
        for index in first..end {
            let elements = if rng.u8(..5) == 0 { rng.usize(129..700) } else { rng.usize(1..=128) };
            let dtype = if rng.u8(..6) == 0 { Dtype::Fp32 } else { self.precision };
            self.tensors.push(spec(index, elements, dtype, rng.u8(..6) > 0));
            // Tied weights, and operators that need more chunks than the cache holds.
            let others = [0, 0, 0, 1, 5][rng.usize(..5)];
            self.layers.push((0..others).map(|_| rng.usize(..end)).chain([index]).collect());
        }
        self.ops
            .push(Op::Register(Manifest { tensors: self.tensors[first..].into(), ..Manifest::default() }));
        self.ops.extend((first..end).map(|tensor| Op::Write(tensor, 1.0 + self.own.f32())));
        self.ops.push(Op::Share(self.own.f32()));
    }

    /// Writes and flushes, each after a look at what it replaces.
    fn overwrite(&mut self) {
        for _ in 0..self.job.usize(1..=3) {
            if self.job.bool() {
                let tensor = self.slice.usize(..self.tensors.len());
                self.ops.extend([Op::Borrow(vec![tensor]), Op::Release, Op::ReadWeights(tensor)]);
                self.ops.push(Op::Write(tensor, 1.0 + self.own.f32()));
            } else {
                self.ops.extend(change_row(
                    self.slice.usize(..self.members),
                    self.slice.f32(),
                    self.is_first_rank,
                ));
            }
        }
    }

    /// What may happen between iterations.
    fn interlude(&mut self) {
        match self.job.u8(..8) {
            0 => self.add_model(),
            1 | 4 => self.overwrite(),
            2 | 3 => {
                match self.own.u8(..4) {
                    0 => self.passes(2, true, false),
                    1 => self.ops.extend((0..self.tensors.len()).map(Op::ReadWeights)),
                    _ => {}
                }
                self.ops.extend(self.job.bool().then_some(Op::Barrier));
            }
            _ => {}
        }
    }

    /// Backward passes, with whatever may come between them and the step.
    fn accumulate(&mut self, diverges: bool) {
        for _ in 0..[1, 1, 2, 3][self.job.usize(..4)] {
            let common = self.job.usize(1..=2);
            let micro_batches = if diverges { self.own.usize(..=3) } else { common };
            self.passes(micro_batches, diverges, true);
            let some = (0..self.tensors.len()).filter(|_| self.slice.u8(..4) > 0).collect();
            match self.job.u8(..8) {
                0 | 1 => self.ops.push(Op::Barrier),
                2 | 3 => self.ops.push(Op::Clip(some, 10.0 + 90.0 * self.job.f64())),
                4 => self.ops.push(Op::Discard(some)),
                _ => {}
            }
        }
    }

    fn passes(&mut self, count: usize, diverges: bool, trains: bool) {
        for _ in 0..count {
            let mut path: Vec<_> = self.layers.iter().filter(|_| !diverges || self.own.u8(..3) > 0).collect();
            if diverges && self.own.u8(..4) == 0 {
                self.own.shuffle(&mut path);
            }
            // As when an operator calls others.
            let held = (diverges && self.own.u8(..6) == 0).then(|| self.own.usize(..self.tensors.len()));
            self.ops.extend(held.map(|tensor| Op::Borrow(vec![tensor])));
            self.ops.extend(path.iter().flat_map(|&layer| [Op::Borrow(layer.clone()), Op::Release]));
            for &layer in path.iter().rev().filter(|_| trains) {
                self.ops.extend([Op::Borrow(layer.clone()), Op::Release]);
                for &tensor in layer {
                    // Now and then a frozen tensor is thawed, or a gradient overflows.
                    if self.tensors[tensor].trainable || (diverges && self.own.u8(..20) == 0) {
                        let size =
                            if self.own.u16(..3000) == 0 { f32::INFINITY } else { 1.0 + self.own.f32() };
                        self.ops.push(Op::Gradient(tensor, -size));
                    }
                }
            }
            self.ops.push(Op::EndBackward);
            self.ops.extend((self.has_gpu && trains).then_some(Op::AwaitReduces));
            self.ops.extend(held.map(|_| Op::Release));
        }
    }
}
