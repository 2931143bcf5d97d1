//! Whatever decodes as a request or a message is taken or refused, and never panics a manager.
#![cfg(test)]

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use fastrand::Rng;
use serde::de::DeserializeOwned;
use shardkeep_core::{
    Access, Action, Answer, Batch, Call, Config, Dtype, Error, Event, Field, Grid, IdSet, Manager, Manifest,
    Note, Pins, Rank, Request, TableSpec, TensorSpec,
};

/// Two managers with a model of four tensors in two chunks. Their work is done at once.
struct Pair {
    managers: [(Manager, [AtomicU64; 8]); 2],
    answers: Vec<Answer>,
}

impl Pair {
    fn new() -> Self {
        let config = Config { chunk_bytes: Some(256), ..Config::new(Grid::sharded(2)) };
        let managers = [0, 1].map(|rank| (Manager::new(config.clone(), rank), Default::default()));
        let mut pair = Self { managers, answers: Vec::new() };
        let tensor = TensorSpec {
            name: "w".into(),
            shape: vec![20],
            strides: vec![1],
            dtype: Dtype::Fp32,
            trainable: true,
        };
        let register = Call::Register(Manifest { tensors: vec![tensor; 4], ..Manifest::default() });
        for rank in [0, 1] {
            pair.handle(rank, Event::Request(Request::Meet(register.clone(), Vec::new()))).unwrap();
        }
        pair
    }

    /// Handles `event` and all that follows from it.
    fn handle(&mut self, rank: Rank, event: Event) -> Result<(), Error> {
        let mut events = VecDeque::from([(rank, event)]);
        while let Some((rank, event)) = events.pop_front() {
            let (manager, pins) = &mut self.managers[rank];
            manager.handle(event, Duration::ZERO, Pins(pins))?;
            while let Some(action) = manager.poll() {
                match action {
                    Action::Run(_) | Action::Commit(_) => events.push_back((rank, Event::Done(Vec::new()))),
                    Action::Send(to, message) => events.push_back((to, Event::Message(rank, message))),
                    Action::Answer(answer) => self.answers.push(answer),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// Decodes numbers that are mostly small enough to mean something, and otherwise as large as can be.
fn arbitrary<T: DeserializeOwned>(rng: &mut Rng) -> T {
    loop {
        let number =
            |_| if rng.u8(..12) == 0 { u64::MAX >> rng.u8(..34) } else { rng.u64(..9) >> rng.u8(..3) };
        let bytes = postcard::to_stdvec(&std::array::from_fn::<u64, 32, _>(number)).unwrap();
        if let Ok(value) = postcard::from_bytes(&bytes) {
            return value;
        }
    }
}

#[test]
fn arbitrary_requests_never_panic_or_break_the_protocol() {
    for seed in 0..3000 {
        let (mut rng, mut pair) = (Rng::with_seed(seed), Pair::new());
        let requests = (0..30).map(|_| arbitrary::<Request>(&mut rng));
        // Both make each request, so that meetings take place.
        let mut results = requests.flat_map(|request| [0, 1].map(|rank| (rank, request.clone())));
        let end = results.find_map(|(rank, request)| {
            pair.handle(rank, Event::Request(request))
                .err()
                .filter(|error| !matches!(error, Error::BadRequest(_)))
        });
        assert!(!matches!(end, Some(Error::BadMessage(_))), "seed {seed}: {end:?}");
    }
}

#[test]
fn arbitrary_messages_never_panic_or_get_the_trainer_blamed() {
    for seed in 0..10_000 {
        let (mut rng, mut pair) = (Rng::with_seed(seed), Pair::new());
        let end = (0..30).try_for_each(|_| {
            let (rank, from) = (rng.usize(..2), rng.usize(..3));
            pair.handle(rank, Event::Message(from, arbitrary(&mut rng)))
        });
        assert!(!matches!(end, Err(Error::BadRequest(_))), "seed {seed}: {end:?}");
    }
}

#[test]
fn a_bad_request_is_refused_and_the_next_good_one_is_answered() {
    let all = IdSet::from_iter([0, usize::MAX - 1]);
    let access = |tensor, field, end| Access { tensor, field, range: 0..end };
    let meet = |call| Request::Meet(call, Vec::new());
    let mut pair = Pair::new();
    for request in [
        Request::Use(vec![2]),
        Request::Need(vec![0, usize::MAX]),
        Request::Open(2),
        Request::Offer(0, IdSet::from_iter([0])),
        Request::Discard(all.clone()),
        Request::Read(access(4, Field::Master, 1)),
        Request::Read(access(0, Field::Master, 21)),
        meet(Call::Write { access: access(0, Field::Gradient, 1), steps: 0 }),
        meet(Call::Widen(all.clone())),
        meet(Call::Lerp(vec![(0, 4)], 0.1)),
        meet(Call::Write { access: access(0, Field::Moment(0, 2), 1), steps: 0 }),
        meet(Call::Share(usize::MAX)),
        meet(Call::Clip { tensors: all, replicated: Default::default(), max_norm: 1.0 }),
        meet(Call::Exit),
        meet(Call::Flush(0)),
        meet(Call::CreateTable(TableSpec {
            name: String::new(),
            description: String::new(),
            rows: 1,
            row_bytes: 3,
        })),
        Request::Pull(Batch { table: 0, offset: 0, counts: vec![1] }),
        Request::Stage(Vec::new()),
        Request::EndIteration,
        Request::Note(Note { pages: 1, index: 1, bytes: Default::default() }),
    ] {
        let refused = pair.handle(1, Event::Request(request.clone()));
        assert!(matches!(refused, Err(Error::BadRequest(_))), "{request:?} gives {refused:?}");
        pair.answers.clear();
        pair.handle(1, Event::Request(Request::Read(access(0, Field::Master, 20)))).unwrap();
        assert_eq!(pair.answers, [Answer::Read(0)]);
    }
}
