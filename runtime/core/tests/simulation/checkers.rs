//! What must hold in every run, whatever the programs and the timing.

use std::collections::BTreeMap;

use shardkeep_core::{
    Clock, Config, Grid, IdSet, Launch, Member, OptimizerId, Rank, Region, Role, Rule, Serial, Snapshot,
    Step, TensorId, Tier, Use, Work,
};

use crate::device::Memory;
use crate::program::{Op, pattern};

/// Far below the share of any one gradient in a weight, and above the rounding of their sum.
const TOLERANCE: f64 = 1e-5;

/// Fails if running work touches memory that the trainer is using.
pub fn assert_apart<'a>(rank: Rank, work: &Work, in_use: impl Iterator<Item = &'a Region>) {
    let moved: Vec<_> = match work {
        Work::Exchange(exchange) => {
            let targets = exchange.receives.iter().map(|receive| &receive.target);
            targets.chain(exchange.sends.iter().map(|send| &send.source)).collect()
        }
        Work::Combine(combines) => {
            combines.iter().flat_map(|combine| [&combine.target, &combine.source]).collect()
        }
        // A drain only waits.
        Work::Launch(launches) => {
            let moving = launches.iter().filter(|launch| !launch.waits());
            moving.flat_map(Launch::operands).map(|(region, _)| region).collect()
        }
        _ => return,
    };
    for used in in_use {
        for region in &moved {
            let (a, b) = (region.bytes(), used.bytes());
            let overlaps = region.buffer == used.buffer && a.start < b.end && b.start < a.end;
            assert!(!overlaps, "rank {rank} moves {region:?} while its trainer uses {used:?}");
        }
    }
}

/// Fails unless an exchange keeps to the host's memory, and a launch to what the trainer maps.
pub fn assert_tiers(work: &Work, config: &Config) {
    match work {
        Work::Exchange(exchange) => {
            assert!(exchange.sends.iter().all(|send| config.tier(send.source.buffer) == Tier::Host));
            assert!(exchange.receives.iter().all(|receive| config.tier(receive.target.buffer) == Tier::Host));
        }
        Work::Launch(launches) => {
            for (Region { buffer, .. }, how) in launches.iter().flat_map(Launch::operands) {
                assert!(if how == Use::Read {
                    config.is_mapped(*buffer)
                } else {
                    config.is_writable(*buffer)
                });
            }
        }
        _ => {}
    }
}

/// Fails unless `values` are `multiple` times the pattern of `tensor`.
pub fn assert_multiple(rank: Rank, tensor: TensorId, values: &[f32], multiple: f64) {
    for (element, &value) in values.iter().enumerate() {
        let expected = multiple * f64::from(pattern(tensor, element));
        assert!(
            is_close(value.into(), expected),
            "rank {rank} sees {value} at w{tensor}[{element}], not {expected}"
        );
    }
}

fn is_close(value: f64, expected: f64) -> bool {
    (value - expected).abs() <= TOLERANCE * expected.abs()
}

/// One tensor in plain data parallelism, as multiples of its pattern.
#[derive(Clone, Default)]
pub struct Plain {
    pub weights: f64,
    /// With how often it has been updated.
    pub momenta: BTreeMap<OptimizerId, (f64, u64)>,
    /// Each rank's share of the mean.
    gradients: BTreeMap<Rank, f64>,
    squared_pattern: f64,
}

impl Plain {
    fn gradient(&self) -> f64 {
        self.gradients.values().sum()
    }
}

#[derive(Clone, Default)]
struct Slice {
    tensors: Vec<Plain>,
    /// The first History row of each member.
    rows: BTreeMap<Member, f32>,
}

/// What the trainers would get with no sharding, no cache and no order to agree on.
pub struct Reference {
    grid: Grid,
    slices: Vec<Slice>,
    /// The call that each rank is waiting in.
    calls: BTreeMap<Rank, Op>,
    /// By slice, what its first rank shared last.
    shared: Vec<f32>,
    norm: f64,
    clock: Clock,
    /// The state at each transaction, from serial 1.
    past: Vec<(Vec<Slice>, Clock)>,
}

impl Reference {
    pub fn new(grid: Grid) -> Self {
        let slices = grid.size(Role::Model);
        Self {
            grid,
            slices: vec![Slice::default(); slices],
            calls: BTreeMap::new(),
            shared: vec![0.0; slices],
            norm: 0.0,
            clock: Clock::default(),
            past: Vec::new(),
        }
    }

    /// Goes back to a transaction, with no gradients.
    pub fn rewind(&mut self, serial: Serial) {
        assert!(serial as usize <= self.past.len(), "the job goes on from a step that it never took");
        let mut past = self.past[..serial as usize].to_vec();
        *self = Self::new(self.grid.clone());
        if let Some(last) = past.last().cloned() {
            (self.slices, self.clock) = last.clone();
            past.resize(past.len().next_multiple_of(2), last);
        }
        self.slices.iter_mut().flat_map(|slice| &mut slice.tensors).for_each(|plain| plain.gradients.clear());
        self.past = past;
    }

    pub fn end_iteration(&mut self, rank: Rank) {
        let slice = self.grid.index(rank, Role::Model);
        if let Some((slices, _)) = self.past.last_mut().filter(|_| self.grid.data_rank(rank) == 0) {
            slices[slice] = self.slices[slice].clone();
        }
    }

    /// Fails unless a rank's share of a checkpoint has the weights and rows of its transaction.
    pub fn assert_saved(&self, rank: Rank, snapshot: &Snapshot, memory: &mut Memory) {
        let (slices, clock) = &self.past[snapshot.serial as usize - 1];
        let slice = &slices[self.grid.index(rank, Role::Model)];
        assert_eq!(snapshot.step, clock.step);
        for piece in &snapshot.pieces {
            let first = memory.read(&piece.region.slice(0..1))[0];
            if let Some((_, tensor)) = piece.array.split_once("/weights/w") {
                let tensor: TensorId = tensor.parse().unwrap();
                let expected = slice.tensors[tensor].weights * f64::from(pattern(tensor, piece.start));
                assert!(
                    is_close(first.into(), expected),
                    "rank {rank} saves {first} for w{tensor}, not {expected}"
                );
            } else if piece.array == "history/t" {
                let expected = slice.rows.get(&self.grid.index(rank, Role::Shard)).copied();
                assert_eq!(first, expected.unwrap_or(0.0), "rank {rank} saves another row");
            }
        }
    }

    pub fn members(&self) -> usize {
        self.grid.size(Role::Shard)
    }

    pub fn row(&self, rank: Rank, member: Member) -> f32 {
        self.slices[self.grid.index(rank, Role::Model)].rows.get(&member).copied().unwrap_or(0.0)
    }

    pub fn tensor(&mut self, rank: Rank, tensor: TensorId) -> &mut Plain {
        &mut self.slices[self.grid.index(rank, Role::Model)].tensors[tensor]
    }

    pub fn add_gradient(&mut self, rank: Rank, tensor: TensorId, multiple: f32) {
        let ranks = self.grid.world_size() / self.grid.size(Role::Model);
        *self.tensor(rank, tensor).gradients.entry(rank).or_default() += f64::from(multiple) / ranks as f64;
    }

    pub fn discard(&mut self, rank: Rank, tensors: &IdSet) {
        tensors.iter().for_each(|tensor| _ = self.tensor(rank, tensor).gradients.remove(&rank));
    }

    /// Notes a call, and carries it out if `rank` is the last to make it.
    pub fn attend(&mut self, rank: Rank, op: &Op) {
        self.calls.insert(rank, op.clone());
        let spans_slices = |op: &Op| matches!(op, Op::Clip(..) | Op::Step(_));
        let ranks =
            if spans_slices(op) { (0..self.grid.world_size()).collect() } else { self.grid.slice(rank) };
        let is_here =
            |rank| self.calls.get(rank).map(std::mem::discriminant) == Some(std::mem::discriminant(op));
        if ranks.iter().all(is_here) {
            let mut calls: Vec<_> = ranks.iter().filter_map(|rank| self.calls.remove_entry(rank)).collect();
            calls.retain(|&(rank, _)| self.grid.data_rank(rank) == 0);
            self.meet(&calls);
            if let Op::Step(_) = op {
                // The second is for the end of its iteration.
                self.past.extend(vec![(self.slices.clone(), self.clock); 2]);
            }
        }
    }

    pub fn assert_met(&self, rank: Rank) {
        assert!(!self.calls.contains_key(&rank), "rank {rank} is answered before the others have called");
    }

    pub fn assert_shared(&self, rank: Rank, value: f32) {
        assert_eq!(value, self.shared[self.grid.index(rank, Role::Model)]);
    }

    pub fn assert_norm(&self, norm: f64) {
        let agrees = is_close(norm, self.norm) || !norm.is_finite() && !self.norm.is_finite();
        assert!(agrees, "the norm is {norm}, not {}", self.norm);
    }

    pub fn assert_clock(&self, clock: Clock) {
        assert_eq!((clock.step, clock.skipped_steps), (self.clock.step, self.clock.skipped_steps));
    }

    /// Takes the call of the first rank of each slice that takes part.
    fn meet(&mut self, calls: &[(Rank, Op)]) {
        let mut squared_norm = 0.0;
        for (rank, op) in calls {
            for tensor in named_tensors(op) {
                let plain = self.tensor(*rank, tensor);
                squared_norm += plain.gradient().powi(2) * plain.squared_pattern;
            }
        }
        for &(rank, ref op) in calls {
            let slice = self.grid.index(rank, Role::Model);
            match op {
                Op::Register(manifest) => {
                    for spec in &manifest.tensors {
                        let tensor = self.slices[slice].tensors.len();
                        let squares = (0..spec.shape[0]).map(|at| f64::from(pattern(tensor, at)).powi(2));
                        self.slices[slice]
                            .tensors
                            .push(Plain { squared_pattern: squares.sum(), ..Plain::default() });
                    }
                }
                Op::Write(tensor, multiple) => self.tensor(rank, *tensor).weights = f64::from(*multiple),
                Op::CreateTable(_) => {}
                Op::Flush(member, value) => _ = self.slices[slice].rows.insert(*member, *value),
                Op::Share(value) => self.shared[slice] = *value,
                Op::Clip(tensors, max_norm) => self.clip(rank, tensors, *max_norm, squared_norm.sqrt()),
                Op::Step(step) => self.step(rank, step, squared_norm.is_finite()),
                _ => unreachable!("{op:?} is not a meeting"),
            }
        }
    }

    fn clip(&mut self, rank: Rank, tensors: &IdSet, max_norm: f64, norm: f64) {
        self.norm = norm;
        let factor = if norm.is_finite() { (max_norm / (norm + 1e-6)).min(1.0) } else { f64::NAN };
        for tensor in tensors.iter() {
            self.tensor(rank, tensor).gradients.values_mut().for_each(|gradient| *gradient *= factor);
        }
    }

    fn step(&mut self, rank: Rank, step: &Step, is_finite: bool) {
        self.clock.step += u64::from(rank == 0 && step.opens_iteration);
        self.clock.skipped_steps += u64::from(rank == 0 && !is_finite);
        for group in &step.groups {
            let Some(Rule::Sgd(sgd)) = group.rule else { unreachable!("programs use only SGD") };
            for tensor in group.tensors.iter() {
                let plain = self.tensor(rank, tensor);
                let mut change = plain.gradient();
                if std::mem::take(&mut plain.gradients).is_empty() || !is_finite {
                    continue;
                }
                if sgd.momentum != 0.0 {
                    let (momentum, steps) = plain.momenta.entry(step.optimizer).or_default();
                    change += sgd.momentum * *momentum;
                    (*momentum, *steps) = (change, *steps + 1);
                }
                plain.weights -= sgd.lr * change;
            }
        }
    }
}

fn named_tensors(op: &Op) -> Vec<TensorId> {
    match op {
        Op::Clip(tensors, _) => tensors.iter().collect(),
        Op::Step(step) => step.groups.iter().flat_map(|group| group.tensors.iter()).collect(),
        _ => Vec::new(),
    }
}
