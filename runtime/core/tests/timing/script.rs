//! A trainer's script, which decides with the client's own `Borrower`, `Outbox` and `Hazards`.

use std::rc::Rc;

use shardkeep_core::{
    Adam, Answer, Borrowed, Borrower, Call, Group, Hazards, IdSet, Outbox, Pins, Place, Position, Rank,
    Request, Rule, Step, TensorId,
};

use crate::gpus::{Event, Gpus, Item, SCRIPT};
use crate::llama::Op;

/// What a script can reach, and when.
pub struct Surroundings<'a> {
    pub now: f64,
    pub pins: Pins<'a>,
    pub gpus: &'a mut Gpus,
    pub hazards: &'a mut Hazards<Event>,
    pub free_bytes: usize,
}

#[derive(Default)]
pub struct Script {
    rank: Rank,
    ops: Rc<[Op]>,
    /// The operator that is under way, counted over all steps.
    at: usize,
    /// To be sent.
    pub requests: Vec<Request>,
    positions: Vec<Position>,
    borrower: Borrower,
    outbox: Outbox,
}

impl Script {
    pub fn new(rank: Rank, ops: Rc<[Op]>) -> Self {
        Self { rank, ops, ..Self::default() }
    }

    pub fn steps(&self) -> usize {
        self.at / self.ops.len()
    }

    /// Does one operator, or returns the request whose answer it needs.
    pub fn act(&mut self, around: &mut Surroundings<'_>) -> Option<Request> {
        let all = || IdSet::from_iter(0..self.positions.len());
        match self.op() {
            Op::Kernel(None, seconds) => {
                around.gpus.push(self.rank, SCRIPT, around.now, Item::Kernel(seconds))
            }
            Op::Kernel(Some(tensor), seconds) => {
                match self.borrower.borrow(&[self.positions[tensor].chunk], around.pins) {
                    Borrowed::Hit(places, news) => {
                        self.requests.extend(news);
                        self.read(tensor, places[0], seconds, around);
                    }
                    Borrowed::Miss(need) => return Some(need),
                }
            }
            Op::Gradient(tensor, seconds) => {
                let Some(slot) = self.outbox.slot(tensor) else {
                    self.requests.extend(self.outbox.make_room());
                    return Some(Request::Open(self.positions[tensor].chunk));
                };
                self.queue(tensor, slot.place, seconds, around);
                self.requests.extend(self.outbox.written(tensor));
            }
            Op::EndBackward => {
                self.requests.extend(std::iter::from_fn(|| self.outbox.flush()));
                return Some(Request::AwaitReduces);
            }
            Op::Clip => {
                return Some(Request::Meet(
                    Call::Clip { tensors: all(), replicated: Default::default(), max_norm: 1.0 },
                    Vec::new(),
                ));
            }
            Op::Step => {
                self.requests.extend((self.steps() == 0).then_some(Request::Room(around.free_bytes)));
                let groups = vec![Group { tensors: all(), rule: Some(Rule::Adam(adam())) }];
                return Some(Request::Meet(
                    Call::Step(Step { optimizer: 0, groups, opens_iteration: true }),
                    Vec::new(),
                ));
            }
        }
        self.at += 1;
        None
    }

    pub fn take(&mut self, answer: Answer, around: &mut Surroundings<'_>) {
        match (self.op(), answer) {
            (_, Answer::Registered(positions)) => {
                self.borrower.register(&positions);
                self.outbox.register(&positions);
                return self.positions = positions;
            }
            (Op::Gradient(tensor, _), Answer::Lent(places)) => {
                return self.outbox.opened(self.positions[tensor].chunk, places[0]);
            }
            (Op::Kernel(Some(tensor), seconds), Answer::Lent(places)) => {
                self.borrower.used(&[self.positions[tensor].chunk]);
                self.read(tensor, places[0], seconds, around);
            }
            (Op::EndBackward, Answer::Done) => {
                let event = around.hazards.before_all(SCRIPT);
                self.wait(event, around);
            }
            (Op::Clip, Answer::Norm(_)) => _ = self.borrower.used(&[]),
            (Op::Step, Answer::Stepped(_)) => self.requests.push(Request::EndIteration),
            (op, answer) => panic!("{op:?} is answered with {answer:?}"),
        }
        self.at += 1;
    }

    fn op(&self) -> Op {
        self.ops[self.at % self.ops.len()]
    }

    fn read(&self, tensor: TensorId, place: Place, seconds: f64, around: &mut Surroundings<'_>) {
        self.queue(tensor, place, seconds, around);
        around.pins.unpin(self.positions[tensor].chunk);
    }

    fn queue(&self, tensor: TensorId, place: Place, seconds: f64, around: &mut Surroundings<'_>) {
        let extents = [self.borrower.extent(self.positions[tensor].chunk, place)];
        let event = around.hazards.before_operator(SCRIPT, &extents);
        self.wait(event, around);
        around.gpus.push(self.rank, SCRIPT, around.now, Item::Kernel(seconds));
        around.hazards.after_operator(SCRIPT, &extents, &around.gpus.record(self.rank, SCRIPT, around.now));
    }

    fn wait(&self, event: Option<Event>, around: &mut Surroundings<'_>) {
        event
            .into_iter()
            .for_each(|event| around.gpus.push(self.rank, SCRIPT, around.now, Item::Wait(event)));
    }
}

fn adam() -> Adam {
    Adam {
        lr: 1e-3,
        betas: (0.9, 0.95),
        eps: 1e-8,
        weight_decay: 0.1,
        decoupled_weight_decay: true,
        maximize: false,
    }
}
