//! Checks that ranks at a meeting make the same call, and pools what they bring to it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::update::gradients::Holding;
use crate::{Batch, Call, Choice, Deleted, Error, IdSet, Rank, Step, TensorId};

const EQUALLY_OFTEN: &str = "every rank must make these calls equally often and in the same order";

/// By the number of a model.
pub(crate) type Deletions = BTreeMap<usize, Deleted>;

/// Why ranks meet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Topic {
    Call(Call),
    /// To add up the squared norm of the gradients, which is the second half of a clip or a step.
    Sum,
    /// The same for each gradient apart, within a slice.
    Norms,
}

impl Topic {
    /// Completes "rank 0 ...".
    pub fn describe(&self) -> &'static str {
        match self {
            Self::Call(Call::Register(_) | Call::Share(_)) => "is in shardkeep.shard()",
            Self::Call(Call::Write { .. } | Call::Install) => "is loading weights or optimizer state",
            Self::Call(Call::Widen(_) | Call::Lerp(..)) => "is editing weights",
            Self::Call(Call::Clip { .. }) => "is in shardkeep.clip_grad_norm_()",
            Self::Call(Call::Step(_)) => "is in optimizer.step()",
            Self::Call(Call::BeginStep { .. }) => "is beginning optimizer.step()",
            Self::Call(Call::CreateTable(_)) => "is creating a shardkeep.History",
            Self::Call(Call::Flush(_)) => "is in History.flush()",
            Self::Call(Call::Exit) => "has finished",
            Self::Call(Call::Inspect(_)) => "is reading a .grad",
            Self::Call(Call::Scale { .. }) => "is scaling or clipping a .grad",
            Self::Sum | Self::Norms => "is measuring gradients",
        }
    }

    /// Ranks work a factor out for themselves, so on unlike processors its last bits may differ.
    fn agrees_with(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Call(Call::Scale { tensors, factor: a }),
                Self::Call(Call::Scale { tensors: theirs, factor: b }),
            ) => {
                tensors == theirs
                    && (a.total_cmp(b).is_eq() || (a.is_nan() && b.is_nan()) || (a / b - 1.0).abs() < 1e-5)
            }
            _ => self == other,
        }
    }

    fn inspected(&self) -> Option<&IdSet> {
        if let Self::Call(Call::Inspect(tensors)) = self { Some(tensors) } else { None }
    }

    /// Slices hold different models, so they load them apart.
    pub fn spans_slices(&self) -> bool {
        matches!(
            self,
            Self::Sum | Self::Call(Call::Clip { .. } | Call::BeginStep { .. } | Call::Step(_) | Call::Exit)
        )
    }
}

/// What ranks bring to a meeting and, once it is pooled, take away from it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// One for each tensor that the call names.
    pub holdings: Vec<Holding>,
    /// A digest of the order in which chunks were used, if it is the same for all.
    pub trace: Option<u64>,
    /// The History rows to commit, and who has them.
    pub pushes: Vec<(Rank, Batch)>,
    /// The sizes for a new model. Those that take the least memory suit every rank.
    pub choice: Option<Choice>,
    /// The models that every trainer has let go of.
    pub unused: Deletions,
    /// Checksums of the gradients that optimizers outside shardkeep have applied. Ranks must agree on them.
    pub unsharded: BTreeMap<String, u64>,
    /// The first tensor whose gradient is not finite.
    pub non_finite: Option<TensorId>,
    /// The least that any rank has to spare of its GPU, if they have all measured it.
    pub room_bytes: Option<usize>,
    /// That of a [`Call::Scale`].
    pub factor: f32,
    /// If only some ranks inspect gradients: all those that any does. The rest of the tally is then void.
    pub inspected: Option<IdSet>,
    /// One for each gradient of an inspection.
    pub squared_norms: Vec<f64>,
    pub sum: f64,
}

/// The ranks of a subtree, all of one slice, at a meeting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attendance {
    /// One of them, to name in an error.
    pub rank: Rank,
    /// The steps taken so far, also for errors.
    pub step: u64,
    pub topic: Topic,
    pub tally: Tally,
}

impl Attendance {
    pub fn merge(mut self, other: Self) -> Result<Self, Error> {
        let are_alike = self.topic.agrees_with(&other.topic);
        let is_uneven = !are_alike || self.tally.inspected.is_some() || other.tally.inspected.is_some();
        if is_uneven && let Some(first) = self.topic.inspected().or(other.topic.inspected()) {
            let mut tensors = first.clone();
            if let Some(theirs) = other.topic.inspected() {
                tensors.merge(theirs);
            }
            let tally = Tally { inspected: Some(tensors.clone()), ..Tally::default() };
            return Ok(Self { topic: Topic::Call(Call::Inspect(tensors)), tally, ..self });
        }
        if !are_alike {
            return Err(self.difference(&other));
        }
        let (ours, theirs) = (&mut self.tally, other.tally);
        for (what, checksum) in theirs.unsharded {
            if *ours.unsharded.entry(what.clone()).or_insert(checksum) != checksum {
                return Err(Error::UnevenSteps(format!(
                    "after {} steps, ranks have given different gradients to {what}. It is not sharded, so their \
                     copies drift apart; give it and its model to shardkeep.shard() too, or if each rank is to have \
                     its own values, use plain tensors with requires_grad=True in place of nn.Parameter",
                    self.step
                )));
            }
        }
        ours.unused.retain(|model, deleted| {
            theirs.unused.get(model).inspect(|&&theirs| *deleted = theirs.max(*deleted)).is_some()
        });
        ours.non_finite = ours.non_finite.into_iter().chain(theirs.non_finite).min();
        ours.holdings.iter_mut().zip(&theirs.holdings).for_each(|(ours, theirs)| ours.merge(theirs));
        ours.trace = ours.trace.filter(|_| ours.trace == theirs.trace);
        ours.pushes.extend(theirs.pushes);
        ours.choice = ours.choice.into_iter().chain(theirs.choice).min();
        ours.room_bytes = ours.room_bytes.min(theirs.room_bytes);
        ours.factor = ours.factor.min(theirs.factor);
        ours.squared_norms.iter_mut().zip(&theirs.squared_norms).for_each(|(ours, theirs)| *ours += theirs);
        ours.sum += theirs.sum;
        Ok(self)
    }

    pub fn arrival(&self) -> Arrival {
        Arrival { rank: self.rank, step: self.step, doing: self.topic.describe().into(), sum: self.tally.sum }
    }

    fn difference(&self, other: &Self) -> Error {
        let (a, b) = (self.rank, other.rank);
        let detail = match (&self.topic, &other.topic) {
            (Topic::Call(Call::Register(ours)), Topic::Call(Call::Register(theirs))) => {
                let (ours, theirs) = ours.first_difference(theirs).unwrap_or_default();
                return Error::ModelMismatch(format!(
                    "rank {a} has {ours} where rank {b} has {theirs}; build the same model on every rank, \
                     or declare a model axis in processGroups"
                ));
            }
            (Topic::Call(Call::CreateTable(ours)), Topic::Call(Call::CreateTable(theirs))) => {
                return Error::ModelMismatch(format!(
                    "rank {a} creates {} where rank {b} creates {}; create the same tables in the same order",
                    ours.description, theirs.description
                ));
            }
            (Topic::Call(Call::Flush(_)), Topic::Call(Call::Flush(_))) => {
                "flush different History tables".into()
            }
            (Topic::Call(Call::Step(ours)), Topic::Call(Call::Step(theirs))) => step_difference(ours, theirs),
            (
                Topic::Call(Call::Clip { max_norm: ours, .. }),
                Topic::Call(Call::Clip { max_norm: theirs, .. }),
            ) => {
                if ours == theirs {
                    "clip different parameters".into()
                } else {
                    format!("clip to different norms, {ours} and {theirs}")
                }
            }
            (
                Topic::Call(Call::Scale { factor: ours, .. }),
                Topic::Call(Call::Scale { factor: theirs, .. }),
            ) => {
                format!("scale different gradients, or by different factors ({ours} and {theirs})")
            }
            (
                Topic::Call(Call::BeginStep { settings: ours, .. }),
                Topic::Call(Call::BeginStep { settings: theirs, .. }),
            ) => match ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs) {
                Some((ours, theirs)) => format!("step with different settings, {ours} and {theirs}"),
                None => "step different optimizers or parameter groups".into(),
            },
            (Topic::Call(Call::Lerp(_, ours)), Topic::Call(Call::Lerp(_, theirs))) => {
                format!("average different weights, or at different rates ({ours} and {theirs})")
            }
            (Topic::Call(Call::Write { .. }), Topic::Call(Call::Write { .. })) => {
                "load different tensors".into()
            }
            _ => return self.arrival().difference(&other.arrival()),
        };
        Error::UnevenSteps(format!("after {} steps, ranks {a} and {b} {detail}; they must agree", self.step))
    }
}

fn step_difference(ours: &Step, theirs: &Step) -> String {
    if ours.optimizer != theirs.optimizer {
        return format!("step different optimizers, numbers {} and {}", ours.optimizer, theirs.optimizer);
    }
    if ours.opens_iteration != theirs.opens_iteration {
        return "step in different iterations of shardkeep.resumable()".into();
    }
    let rules = ours.groups.iter().zip(&theirs.groups).map(|(a, b)| (a.rule, b.rule));
    match rules.enumerate().find(|(_, (a, b))| a != b) {
        Some((index, (Some(a), Some(b)))) => {
            format!("step group {index} with different settings, {a:?} and {b:?}")
        }
        _ => "step with different parameter groups".into(),
    }
}

/// Whole slices at a meeting. Their models differ, so only the kind of call is compared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Arrival {
    rank: Rank,
    step: u64,
    doing: String,
    pub sum: f64,
}

impl Arrival {
    pub fn merge(self, other: Self) -> Result<Self, Error> {
        if self.doing != other.doing {
            return Err(self.difference(&other));
        }
        Ok(Self { sum: self.sum + other.sum, ..self })
    }

    fn difference(&self, other: &Self) -> Error {
        Error::UnevenSteps(format!(
            "after {} steps, rank {} {} but rank {} {}; {EQUALLY_OFTEN}",
            self.step, self.rank, self.doing, other.rank, other.doing
        ))
    }
}
