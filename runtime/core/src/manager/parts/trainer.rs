//! What a rank's trainer waits for, since when, and until when.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::order::{Tally, Topic};
use crate::{Call, ChunkId, Parked, Started, TensorId, Waits};

/// What the trainer is blocked on.
#[derive(Debug)]
pub enum Wait {
    Chunks(Vec<ChunkId>),
    GradientBuffer(ChunkId),
    Reduces,
    Read,
    Custom,
    /// The offset of a slot.
    Pull(usize),
    Leave,
    /// A page of it.
    LoopState(usize),
    Meeting(Meeting),
}

impl Wait {
    /// Completes "rank 0 ...".
    pub fn describe(&self) -> &'static str {
        match self {
            Self::Chunks(_) | Self::Read => "is fetching weights",
            Self::Custom => "is moving optimizer state",
            Self::Leave => "is exiting",
            Self::LoopState(_) => "is fetching its loop state",
            Self::Pull(_) => "is pulling History rows",
            Self::GradientBuffer(_) | Self::Reduces => "is sending gradients",
            Self::Meeting(meeting) => meeting.topic.describe(),
        }
    }
}

#[derive(Debug)]
pub struct Meeting {
    /// The trainer's call.
    pub topic: Topic,
    pub started: Vec<Started>,
    pub stage: Stage,
    /// What it has brought, but for its gradients.
    pub tally: Box<Tally>,
}

#[derive(Debug)]
pub enum Stage {
    /// Not every rank is here yet.
    Attending,
    /// The gradients of these tensors are being measured, and the results added up.
    Summing(Vec<TensorId>),
    Finishing,
}

#[derive(Debug, Default)]
pub struct Trainer {
    pub wait: Option<Wait>,
    /// Its call, while it takes part in other ranks' inspection.
    pub interrupted: Option<Meeting>,
    pub now: Duration,
    /// When it stops waiting for other ranks.
    pub alarm: Option<Duration>,
    /// The latest report from each of the user's process groups.
    pub parked: BTreeMap<String, Parked>,
    pub waits: Waits,
}

impl Trainer {
    /// `is_held` says whether its requests are waiting for a commit.
    pub fn pass_time(&mut self, now: Duration, is_held: bool) {
        let seconds = now.saturating_sub(std::mem::replace(&mut self.now, now)).as_secs_f64();
        match self.wait {
            Some(Wait::GradientBuffer(_) | Wait::Reduces) => self.waits.gradients += seconds,
            Some(Wait::Meeting(_) | Wait::Leave) => self.waits.ranks += seconds,
            Some(_) => self.waits.weights += seconds,
            None if is_held => self.waits.ranks += seconds,
            None => {}
        }
    }

    /// The call that it waits in.
    pub fn call(&self) -> Option<&Call> {
        match &self.wait {
            Some(Wait::Meeting(Meeting { topic: Topic::Call(call), .. })) => Some(call),
            _ => None,
        }
    }

    pub fn note_parked(&mut self, parked: Parked) {
        let known = self.parked.get(&parked.at.group);
        if known.is_none_or(|known| known.at.collectives < parked.at.collectives) {
            self.parked.insert(parked.at.group.clone(), parked);
        }
    }
}
