//! Joins managers, trainers and devices in memory, and jumps the clock from one happening to the next.
//!
//! Nothing is lost or reordered within a channel, but anything may be late.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use fastrand::Rng;
use shardkeep_core::{
    Action, Answer, Config, Error, Event, Manager, Origin, Pins, Placement, Plan, Rank, Request, Retained,
    Role, Room, Snapshot, Stats, Work, neighbours,
};

use crate::checkers::{Reference, assert_apart, assert_tiers};
use crate::device::{Device, Wires};
use crate::program::Job;
use crate::trainer::{Next, Surroundings, Trainer};

const MAX_CHUNKS: usize = 256;

/// A run that is not over after so many happenings per rank is going round in circles.
const MAX_HAPPENINGS: usize = 1_000_000;

/// An update of a large model is slow on every rank alike, which must not look as if a rank were late.
const UPDATE_TIME: Duration = Duration::from_secs(3);

/// How late things may be.
#[derive(Clone, Copy, Debug)]
pub enum Weather {
    /// By too little for any deadline to pass.
    Calm,
    /// The same, but updates take [`UPDATE_TIME`].
    Heavy,
    /// Now and then by enough for a gather to go ahead without a rank.
    Gusty,
    /// Now and then by enough for a reduce to go ahead too.
    Stormy,
}

/// What one rank did in a run that finished.
#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub messages: usize,
    pub message_bytes: usize,
    /// A digest of the bits that its trainer saw.
    pub seen: u64,
    pub stats: Stats,
    /// How many things happened in the whole job's last attempt.
    pub happenings: usize,
}

/// What happens to a rank.
enum Happening {
    Event(Event),
    Answer(Answer),
    TrainerTurn,
    DeviceTurn,
}

/// What keeps its order on the way to a rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Channel {
    Requests,
    Peer(Rank),
    Trainer,
    Device,
    Completions,
}

struct Node {
    manager: Manager,
    trainer: Trainer,
    device: Device,
    pins: Vec<AtomicU64>,
    /// Some machines are slower than others throughout.
    slowness: u32,
    alarm: Option<Duration>,
    has_device_turn: bool,
    is_finished: bool,
    neighbours: BTreeSet<Rank>,
    /// The step of its last commit in this attempt.
    committed: Option<u64>,
    /// Each with how much work comes before it.
    saves: Vec<(usize, Snapshot)>,
    report: Report,
}

struct World {
    rng: Rng,
    weather: Weather,
    config: Config,
    cramped: Option<(Rank, Room)>,
    placement: Arc<Placement>,
    /// Whether a copy may be missing.
    is_recovering: bool,
    now: Duration,
    /// By time, and then in the order of scheduling.
    agenda: BTreeMap<(Duration, usize), (Rank, Happening)>,
    scheduled: usize,
    last_arrivals: BTreeMap<(Rank, Channel), Duration>,
    nodes: Vec<Node>,
    wires: Wires,
    reference: Reference,
    in_barrier: usize,
}

/// Runs a job to its end, or to the first error of any manager. It panics on a deadlock, or if a checker does.
pub fn run(job: &Job, weather: Weather, seed: u64) -> Result<Vec<Report>, Error> {
    let mut world = World::new(job, weather, seed);
    world.start_attempt(job, None);
    let (mut crashes, mut happenings) = (job.crashes.iter().peekable(), 0);
    while let Some(((now, _), (rank, happening))) = world.agenda.pop_first() {
        world.now = now;
        world.happen(rank, happening)?;
        happenings += 1;
        if let Some(crash) = crashes.next_if(|crash| happenings > crash.after) {
            world.start_attempt(job, crash.lost);
            happenings = 0;
        }
        assert!(world.scheduled < MAX_HAPPENINGS * world.nodes.len(), "livelock:\n{}", world.describe());
    }
    let is_over = world.nodes.iter().all(|node| node.is_finished && node.device.queue.is_empty());
    assert!(is_over, "deadlock:\n{}", world.describe());
    Ok(world
        .nodes
        .into_iter()
        .map(|node| Report { seen: node.trainer.seen.finish(), happenings, ..node.report })
        .collect())
}

impl World {
    fn new(job: &Job, weather: Weather, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let pods = Vec::from_iter(0..job.programs.len());
        Self {
            nodes: Vec::new(),
            placement: Placement::new(&job.config.grid, &pods, job.peer_copies).into(),
            is_recovering: false,
            wires: Wires::new(rng.bool()),
            reference: Reference::new(job.config.grid.clone()),
            rng,
            weather,
            config: job.config.clone(),
            cramped: job.cramped,
            now: Duration::ZERO,
            agenda: BTreeMap::new(),
            scheduled: 0,
            last_arrivals: BTreeMap::new(),
            in_barrier: 0,
        }
    }

    /// Drops all that is under way, and goes on from what the ranks have left, as the sidecars do.
    fn start_attempt(&mut self, job: &Job, lost: Option<Rank>) {
        self.is_recovering &= self.nodes.iter().any(|node| node.committed.is_none());
        let lost = lost.filter(|_| self.placement.is_redundant() && !self.is_recovering);
        self.is_recovering |= lost.is_some();
        self.cramped.take_if(|(rank, _)| lost == Some(*rank));
        // A commit of a lost rank counts too, unless it came before the end of its iteration.
        let counts =
            |rank| lost != Some(rank) || job.ends_every_step() && matches!(self.weather, Weather::Calm);
        let committed = self
            .nodes
            .iter()
            .enumerate()
            .filter(|(rank, _)| counts(*rank))
            .filter_map(|(_, node)| node.committed)
            .max();

        let mut left: Vec<_> =
            self.nodes.drain(..).map(|node| (node.manager.into_retained(), node.device)).collect();
        left.resize_with(job.programs.len(), <(Retained, Device)>::default);
        lost.inspect(|&rank| left[rank] = Default::default());
        let plan =
            Plan::new(&self.placement, &Vec::from_iter(left.iter().map(|(retained, _)| retained.report())))
                .expect("a copy");
        left.iter_mut().for_each(|(retained, device)| device.finish(retained.settle(&plan)));
        let metadata: Vec<_> = plan
            .metadata_holders
            .iter()
            .map(|&rank| left[rank].0.metadata().expect("metadata").clone())
            .collect();
        assert!(
            committed <= Some(metadata.first().map_or(0, |metadata| metadata.clock().step)),
            "a committed step is lost"
        );

        self.reference.rewind(plan.serial);
        (self.agenda, self.wires, self.in_barrier) = (BTreeMap::new(), Wires::new(self.rng.bool()), 0);
        for (rank, (retained, mut device)) in left.into_iter().enumerate() {
            let metadata = metadata.get(self.config.grid.index(rank, Role::Model));
            let origin = metadata
                .map_or(Origin::Nothing, |metadata| Origin::Memory(Box::new(retained), &plan, metadata));
            let room = self.cramped.filter(|cramped| cramped.0 == rank).map_or(Room::ANY, |(_, room)| room);
            let manager = Manager::resume(
                Config { room, ..self.config.clone() },
                rank,
                self.placement.clone(),
                origin,
                device.memory.buffers(),
            );
            let mut manager = manager.expect("it fits");
            manager.save_every(1);
            device.are_commits.clear();
            self.nodes.push(Node {
                trainer: Trainer::new(rank, &job.programs[rank], manager.clock().loss_scale),
                manager,
                device,
                pins: (0..MAX_CHUNKS).map(|_| AtomicU64::new(0)).collect(),
                slowness: self.rng.u32(1..=4),
                alarm: None,
                has_device_turn: false,
                is_finished: false,
                neighbours: neighbours(&self.placement, &plan, rank),
                committed: None,
                saves: Vec::new(),
                report: Report::default(),
            });
        }
        for rank in 0..self.nodes.len() {
            if plan.serial > 0 {
                // As for the last checkpoint of a job that has failed.
                let Node { manager, pins, .. } = &mut self.nodes[rank];
                manager.handle(Event::Save, self.now, Pins(pins)).expect("it can save");
            }
            self.obey(rank);
            self.schedule(rank, Channel::Trainer, Happening::TrainerTurn);
        }
    }

    fn happen(&mut self, rank: Rank, happening: Happening) -> Result<(), Error> {
        match happening {
            Happening::Event(event) => {
                let node = &mut self.nodes[rank];
                node.manager.handle(event, self.now, Pins(&node.pins))?;
                self.obey(rank);
            }
            Happening::Answer(Answer::Stats(stats)) => self.nodes[rank].report.stats = stats,
            Happening::Answer(answer) => self.train(rank, Some(answer)),
            Happening::TrainerTurn => self.train(rank, None),
            Happening::DeviceTurn => self.work(rank),
        }
        Ok(())
    }

    fn obey(&mut self, rank: Rank) {
        while let Some(action) = self.nodes[rank].manager.poll() {
            let node = &mut self.nodes[rank];
            match action {
                Action::Allocate(buffer, bytes) => node.device.memory.allocate(buffer, bytes),
                Action::Free(buffer) => node.device.memory.free(buffer),
                Action::Run(work) => self.enqueue(rank, work, false),
                Action::Commit(work) => self.enqueue(rank, work, true),
                Action::Committed(clock) => node.committed = Some(clock.step),
                Action::Label(_) => unreachable!("no profile is asked for"),
                Action::Save(snapshot) => {
                    node.saves.push((node.device.queue.len(), snapshot));
                    self.check_saves(rank);
                }
                Action::Send(to, message) => {
                    assert!(node.neighbours.contains(&to));
                    node.report.messages += 1;
                    node.report.message_bytes += postcard::to_stdvec(&message).expect("it serialises").len();
                    self.schedule(to, Channel::Peer(rank), Happening::Event(Event::Message(rank, message)));
                }
                Action::Answer(answer) => self.schedule(rank, Channel::Trainer, Happening::Answer(answer)),
                Action::Finish => node.is_finished = true,
            }
        }
        let node = &mut self.nodes[rank];
        if std::mem::replace(&mut node.alarm, node.manager.alarm()) != node.alarm
            && let Some(alarm) = node.alarm
        {
            self.schedule_at(alarm, rank, Happening::Event(Event::Alarm));
        }
    }

    fn enqueue(&mut self, rank: Rank, work: Work, is_commit: bool) {
        assert_tiers(&work, &self.config);
        self.nodes[rank].device.queue.push_back(work);
        self.nodes[rank].device.are_commits.push_back(is_commit);
        self.stir(rank);
    }

    fn train(&mut self, rank: Rank, answer: Option<Answer>) {
        let Node { trainer, device, pins, .. } = &mut self.nodes[rank];
        let around = &mut Surroundings {
            pins: Pins(pins),
            memory: &mut device.memory,
            reference: &mut self.reference,
        };
        let next = match answer {
            Some(answer) => {
                trainer.take(answer, around);
                Next::Continue
            }
            None => trainer.act(around),
        };
        for request in std::mem::take(&mut trainer.requests) {
            self.schedule(rank, Channel::Requests, Happening::Event(Event::Request(request)));
        }
        match next {
            Next::Continue => self.schedule(rank, Channel::Trainer, Happening::TrainerTurn),
            Next::AwaitAnswer => {}
            Next::AwaitBarrier => self.enter_barrier(),
            Next::Exit => {
                self.schedule(rank, Channel::Requests, Happening::Event(Event::Request(Request::Stats)));
                self.schedule(rank, Channel::Requests, Happening::Event(Event::Exited));
            }
        }
    }

    fn enter_barrier(&mut self) {
        self.in_barrier = (self.in_barrier + 1) % self.nodes.len();
        if self.in_barrier == 0 {
            (0..self.nodes.len())
                .for_each(|rank| self.schedule(rank, Channel::Trainer, Happening::TrainerTurn));
        }
    }

    fn work(&mut self, rank: Rank) {
        let Node { device, trainer, has_device_turn, .. } = &mut self.nodes[rank];
        *has_device_turn = false;
        device.queue.front().inspect(|work| assert_apart(rank, work, trainer.in_use()));
        assert!(
            !(trainer.has_left && matches!(device.queue.front(), Some(Work::Launch(_)))),
            "nobody can launch it"
        );
        if let Some(measured) = device.advance(rank, &mut self.wires) {
            device.are_commits.pop_front();
            self.nodes[rank].saves.iter_mut().for_each(|(before, _)| *before -= 1);
            self.check_saves(rank);
            self.schedule(rank, Channel::Completions, Happening::Event(Event::Done(measured)));
            self.stir(rank);
        }
        std::mem::take(&mut self.wires.stirred).into_iter().for_each(|rank| self.stir(rank));
    }

    fn check_saves(&mut self, rank: Rank) {
        let Node { saves, device, .. } = &mut self.nodes[rank];
        for (_, snapshot) in saves.extract_if(.., |(before, _)| *before == 0) {
            self.reference.assert_saved(rank, &snapshot, &mut device.memory);
        }
    }

    fn stir(&mut self, rank: Rank) {
        let node = &mut self.nodes[rank];
        if node.device.queue.is_empty() || std::mem::replace(&mut node.has_device_turn, true) {
            return;
        }
        match (&node.device.queue[0], self.weather) {
            (Work::Update(_), Weather::Heavy) => {
                self.schedule_at(self.now + UPDATE_TIME, rank, Happening::DeviceTurn)
            }
            _ => self.schedule(rank, Channel::Device, Happening::DeviceTurn),
        }
    }

    fn schedule(&mut self, rank: Rank, channel: Channel, happening: Happening) {
        let most_micros = match (self.weather, self.rng.u16(..1000)) {
            (Weather::Stormy, 0..2) => 3_000_000,
            (Weather::Gusty | Weather::Stormy, 0..10) => 30_000,
            (_, 0..100) => 20,
            _ => 2,
        };
        let delay = Duration::from_nanos(self.rng.u64(..most_micros * 1000)) * self.nodes[rank].slowness;
        let last_arrival = self.last_arrivals.entry((rank, channel)).or_default();
        let arrival = (self.now + delay).max(*last_arrival);
        *last_arrival = arrival;
        self.schedule_at(arrival, rank, happening);
    }

    fn schedule_at(&mut self, time: Duration, rank: Rank, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((time, self.scheduled), (rank, happening));
    }

    fn describe(&self) -> String {
        let describe = |(rank, node): (Rank, &Node)| {
            let (doing, op) =
                (node.manager.waiting().unwrap_or("waits for nothing"), node.trainer.ops.front());
            format!("rank {rank} {doing}, at {op:?}, with {} items of work", node.device.queue.len())
        };
        self.nodes.iter().enumerate().map(describe).collect::<Vec<_>>().join("\n")
    }
}
