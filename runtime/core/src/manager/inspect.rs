//! Shows a trainer the mean gradients, for `p.grad`.
//!
//! A sum is final only at a meeting, but one rank may want to read it alone. So ranks that come to that meeting
//! with another call take part in the inspection first, without their trainers, and then attend again.

use super::Manager;
use super::parts::trainer::Wait;
use crate::order::{Tally, Topic};
use crate::{Answer, Call, Error, IdSet, MeanGradient, TensorId};

impl Manager {
    /// Puts the trainer's call aside, because other ranks inspect these gradients.
    pub(super) fn interrupt(&mut self, tensors: &IdSet) -> Result<(), Error> {
        let refusal = Error::BadMessage("an inspection out of turn, or of no such tensor");
        let (Some(Wait::Meeting(meeting)), None) = (self.trainer.wait.take(), &self.trainer.interrupted)
        else {
            return Err(refusal);
        };
        let started = meeting.started.clone();
        self.trainer.interrupted = Some(meeting);
        self.attend(Call::Inspect(tensors.clone()), started).or(Err(refusal))
    }

    /// This rank's share of the squared norm of each of these sums. Replicas hold the same, which must count once.
    pub(super) fn own_squared_norms(&self, held: &[TensorId]) -> Vec<f64> {
        let counts = self.shards.replica == 0;
        let own =
            |&tensor: &TensorId| self.gradients.sums[tensor].squared_norm.filter(|_| counts).unwrap_or(0.0);
        held.iter().map(own).collect()
    }

    fn reveal(&mut self, tensor: TensorId, squared_norm: f64) -> MeanGradient {
        // A read tells from this whether the sum has changed since, even on a rank that keeps none of it.
        self.gradients.sums[tensor].squared_norm.get_or_insert(0.0);
        let factor = self.gradients.sums[tensor].factor * self.mean_factor();
        MeanGradient { tensor, norm: squared_norm.sqrt() * f64::from(factor.abs()), factor }
    }

    /// Every rank of the job gets here with the same `squared_norm`.
    pub(super) fn begin_step(&mut self, held: &[TensorId], squared_norm: f64) {
        self.custom.drop_drafts();
        self.custom.is_stepping = true;
        let usable = held.iter().filter(|_| squared_norm.is_finite());
        let held = usable.map(|&tensor| self.reveal(tensor, 0.0)).collect();
        self.answer(Answer::Gradients { held, is_alone: false });
    }

    pub(super) fn finish_inspection(&mut self, held: &[TensorId], tally: &Tally) -> Result<(), Error> {
        let measured = held.iter().zip(&tally.squared_norms);
        let gradients = measured.map(|(&tensor, &squared_norm)| self.reveal(tensor, squared_norm)).collect();
        match self.trainer.interrupted.take() {
            Some(meeting) if !matches!(meeting.topic, Topic::Call(Call::Inspect(_))) => self.join(meeting),
            interrupted => {
                self.answer(Answer::Gradients { held: gradients, is_alone: interrupted.is_some() });
                Ok(())
            }
        }
    }
}
