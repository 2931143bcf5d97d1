//! Joins real managers to scripts and GPUs that take the times in `costs`, and moves no data.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use shardkeep_core::{
    Action, Answer, Call, Config, Dtype, Event, Extent, Grid, Hazards, Launch, Manager, Origin, Pins,
    Placement, Rank, Request, Room, Update, Work,
};

use crate::costs::{self, Hardware, MESSAGE_IN_POD, RANKS_PER_POD};
use crate::gpus::{self, Gpus, Item, OURS, SCRIPT};
use crate::llama::Llama;
use crate::script::{Script, Surroundings};

const STEPS: usize = 3;
const MAX_CHUNKS: usize = 1024;

#[derive(Clone)]
pub struct Job {
    pub model: Llama,
    pub grid: Grid,
    pub peer_copies: usize,
    pub reduce_in_fp32: bool,
    pub hardware: Hardware,
}

pub struct Outcome {
    /// From the end of `shard()` to the end of the first update, and from the last but one update to the last.
    pub first_seconds: f64,
    pub later_seconds: f64,
    pub plan: String,
}

enum Happening {
    Event(Event),
    Answer(Answer),
    ScriptTurn,
    /// The sidecar's queue, or the trainer's thread on its behalf, can go on.
    QueueTurn,
}

/// What the sidecar's queue has yet to do.
enum Task {
    Pause(f64),
    Launch(Launch),
    AwaitStream,
    Update(f64),
    Updated,
    Report(usize),
}

struct Node {
    manager: Manager,
    script: Script,
    pins: Vec<AtomicU64>,
    hazards: Hazards<gpus::Event>,
    tasks: VecDeque<Task>,
    has_queue_turn: bool,
    alarm: Option<Duration>,
}

struct World {
    job: Job,
    now: f64,
    /// By the bits of the time, which sort as it does, and then in the order of scheduling.
    agenda: BTreeMap<(u64, usize), (Rank, Happening)>,
    scheduled: usize,
    nodes: Vec<Node>,
    gpus: Gpus,
    /// When rank 0's model was registered, and when each of its updates ended.
    marks: Vec<f64>,
}

/// Runs a job in bf16 with sizes of `auto`. It panics on a deadlock, or if anything goes through the host.
pub fn run(job: &Job) -> Outcome {
    let mut world = World::new(job);
    while let Some(((now, _), (rank, happening))) = world.agenda.pop_first() {
        world.now = f64::from_bits(now);
        world.happen(rank, happening);
        while let Some(rank) = world.gpus.moved.pop() {
            world.stir(rank);
        }
    }
    assert_eq!(world.marks.len(), 1 + STEPS, "deadlock");
    Outcome {
        first_seconds: world.marks[1] - world.marks[0],
        later_seconds: world.marks[STEPS] - world.marks[STEPS - 1],
        plan: world.nodes[0].manager.plan().expect("a model"),
    }
}

impl World {
    fn new(job: &Job) -> Self {
        let (ranks, ops) = (job.grid.world_size(), Rc::from(job.model.step()));
        let config = Config {
            has_gpu: true,
            precision: Dtype::Bf16,
            reduce_in_fp32: job.reduce_in_fp32,
            room: Room { gpu_bytes: costs::GPU_BYTES, ranks: RANKS_PER_POD, ..Room::ANY },
            ..Config::new(job.grid.clone())
        };
        let placement =
            Arc::new(Placement::new(&job.grid, &Vec::from_iter(0..ranks / RANKS_PER_POD), job.peer_copies));
        let node = |rank| Node {
            manager: Manager::resume(config.clone(), rank, placement.clone(), Origin::Nothing, [].into())
                .expect("it fits"),
            script: Script::new(rank, Rc::clone(&ops)),
            pins: (0..MAX_CHUNKS).map(|_| AtomicU64::new(0)).collect(),
            hazards: Hazards::default(),
            tasks: VecDeque::new(),
            has_queue_turn: false,
            alarm: None,
        };
        let (nodes, gpus) = ((0..ranks).map(node).collect(), Gpus::new(ranks));
        let mut world = Self {
            job: job.clone(),
            now: 0.0,
            agenda: BTreeMap::new(),
            scheduled: 0,
            nodes,
            gpus,
            marks: Vec::new(),
        };
        (0..ranks).for_each(|rank| {
            world.send(rank, Request::Meet(Call::Register(job.model.manifest()), Vec::new()))
        });
        world
    }

    fn happen(&mut self, rank: Rank, happening: Happening) {
        let node = &mut self.nodes[rank];
        match happening {
            Happening::Event(event) => {
                // Rounded up, so that an alarm is never early.
                let now = Duration::from_secs_f64(self.now + 1e-9);
                node.manager.handle(event, now, Pins(&node.pins)).expect("the job is sound");
                self.obey(rank);
            }
            Happening::Answer(answer) => {
                self.marks.extend((rank == 0 && matches!(answer, Answer::Registered(_))).then_some(self.now));
                self.train(rank, Some(answer));
            }
            Happening::ScriptTurn => self.train(rank, None),
            Happening::QueueTurn => {
                node.has_queue_turn = false;
                self.work(rank);
            }
        }
    }

    fn obey(&mut self, rank: Rank) {
        while let Some(action) = self.nodes[rank].manager.poll() {
            let tasks = &mut self.nodes[rank].tasks;
            match action {
                Action::Allocate(_, bytes) => {
                    tasks.push_back(Task::Pause(costs::ALLOCATION + bytes as f64 / costs::MEMORY_RATE))
                }
                Action::Run(work) | Action::Commit(work) => tasks.extend(tasks_of(work)),
                Action::Send(to, message) => {
                    self.schedule(
                        costs::message(rank, to),
                        to,
                        Happening::Event(Event::Message(rank, message)),
                    );
                }
                Action::Answer(answer) => self.schedule(MESSAGE_IN_POD, rank, Happening::Answer(answer)),
                _ => {}
            }
        }
        let node = &mut self.nodes[rank];
        if std::mem::replace(&mut node.alarm, node.manager.alarm()) != node.alarm
            && let Some(alarm) = node.alarm
        {
            self.schedule((alarm.as_secs_f64() - self.now).max(0.0), rank, Happening::Event(Event::Alarm));
        }
        self.stir(rank);
    }

    fn train(&mut self, rank: Rank, answer: Option<Answer>) {
        let Node { manager, script, pins, hazards, .. } = &mut self.nodes[rank];
        let taken = manager.counters().gpu_bytes as usize + self.job.model.activation_bytes;
        let free_bytes = costs::GPU_BYTES.saturating_sub(taken);
        let around =
            &mut Surroundings { now: self.now, pins: Pins(pins), gpus: &mut self.gpus, hazards, free_bytes };
        let question = match answer {
            Some(answer) => {
                script.take(answer, around);
                None
            }
            None => script.act(around),
        };
        let goes_on = question.is_none() && script.steps() < STEPS;
        std::mem::take(&mut script.requests)
            .into_iter()
            .chain(question)
            .for_each(|request| self.send(rank, request));
        if goes_on {
            self.schedule(costs::OPERATOR, rank, Happening::ScriptTurn);
        }
    }

    fn work(&mut self, rank: Rank) {
        let node = &mut self.nodes[rank];
        let seconds = match node.tasks.pop_front() {
            None => return,
            Some(Task::Pause(seconds)) => seconds,
            Some(Task::Launch(launch)) => self.launch(rank, &launch),
            Some(Task::AwaitStream) => match self.gpus.end(rank, OURS) {
                Some(end) if end > self.now => end - self.now + costs::POLL.min((end - self.now) / 16.0),
                Some(_) => 0.0,
                None => return node.tasks.push_front(Task::AwaitStream),
            },
            Some(Task::Update(seconds)) if self.gpus.is_busy(rank, self.now) => costs::TIME_SLICE + seconds,
            Some(Task::Update(seconds)) => costs::CONTEXT_SWITCH + seconds,
            Some(Task::Updated) => {
                self.marks.extend((rank == 0).then_some(self.now));
                0.0
            }
            Some(Task::Report(measured)) => {
                self.schedule(MESSAGE_IN_POD, rank, Happening::Event(Event::Done(vec![1.0; measured])));
                0.0
            }
        };
        self.nodes[rank].has_queue_turn = true;
        self.schedule(seconds, rank, Happening::QueueTurn);
    }

    /// As the trainer's thread does. Returns the time that the thread takes.
    fn launch(&mut self, rank: Rank, launch: &Launch) -> f64 {
        let (hazards, gpus) = (&mut self.nodes[rank].hazards, &mut self.gpus);
        let extents =
            Vec::from_iter(launch.operands().into_iter().filter_map(|(region, _)| Extent::of(region)));
        let (seconds, lost) = self.job.hardware.seconds(launch);
        let is_nccl = matches!(launch, Launch::Collective(_) | Launch::SendReceive(..));
        let took = if is_nccl { costs::NCCL_LAUNCH } else { costs::KERNEL_LAUNCH };
        let now = self.now + took;
        hazards
            .before_launch(&extents)
            .into_iter()
            .for_each(|event| gpus.push(rank, OURS, now, Item::Wait(event)));
        // A send and its receive follow a collective, after which their ranks are level.
        let item = if let Launch::Collective(op) = launch {
            Item::Collective(op.ranks.clone(), seconds)
        } else {
            Item::Kernel(seconds)
        };
        gpus.push(rank, OURS, now, item);
        gpus.push(rank, SCRIPT, self.now, Item::Kernel(lost));
        hazards.after_launch(&extents, &gpus.record(rank, OURS, now));
        took
    }

    fn stir(&mut self, rank: Rank) {
        let node = &mut self.nodes[rank];
        let is_stuck = |task: &Task| matches!(task, Task::AwaitStream) && self.gpus.end(rank, OURS).is_none();
        if !node.tasks.front().is_none_or(is_stuck) && !std::mem::replace(&mut node.has_queue_turn, true) {
            self.schedule(0.0, rank, Happening::QueueTurn);
        }
    }

    fn send(&mut self, rank: Rank, request: Request) {
        self.schedule(MESSAGE_IN_POD, rank, Happening::Event(Event::Request(request)));
    }

    fn schedule(&mut self, seconds: f64, rank: Rank, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert(((self.now + seconds).to_bits(), self.scheduled), (rank, happening));
    }
}

fn tasks_of(work: Work) -> Vec<Task> {
    match work {
        Work::Combine(combines) if combines.is_empty() => vec![Task::Report(0)],
        Work::Measure(regions) if regions.is_empty() => vec![Task::Report(0)],
        Work::Update(updates) => {
            let seconds = costs::pass_over(updates.iter().flat_map(Update::operands));
            vec![
                Task::Update(seconds.max(updates.len() as f64 * costs::KERNEL_LAUNCH)),
                Task::Updated,
                Task::Report(0),
            ]
        }
        Work::Launch(launches) => {
            let (mut tasks, mut measured) = (vec![Task::Pause(MESSAGE_IN_POD)], 0);
            for launch in launches {
                measured += if let Launch::Measure(regions) = &launch { regions.len() } else { 0 };
                let wait = launch.waits().then_some(Task::AwaitStream);
                tasks.extend([Task::Launch(launch)].into_iter().chain(wait));
            }
            tasks.into_iter().chain([Task::Pause(MESSAGE_IN_POD), Task::Report(measured)]).collect()
        }
        other => panic!("the sidecar is given {other:?}"),
    }
}
