//! Clips gradients and prepares steps. Both first settle the sums and measure them, across the whole job.

use std::collections::BTreeSet;

use super::profile::Purpose;
use super::{Manager, Then};
use crate::update::gradients::Holding;
use crate::{
    Answer, Buffer, ChunkId, CollectiveOp, Dtype, Error, Field, IdSet, OptimizerId, Pattern, Region, Rule,
    Step, TensorId, Update, Work,
};

impl Manager {
    /// Makes the sums of `tensors` final and equal on all replicas, and measures them. Returns those that any
    /// rank has a gradient for.
    pub(super) fn measure(
        &mut self,
        tensors: &IdSet,
        holdings: &[Holding],
        copies_update: bool,
    ) -> Result<Vec<TensorId>, Error> {
        let has_gpu = self.shards.config.has_gpu;
        if has_gpu && !self.queue.trainers_launch() {
            return Err(Error::UnevenSteps("a trainer clips or steps after it has begun to exit".into()));
        }
        // On GPUs each reduce has reached the replicas and the copies already.
        let is_replicated = self.shards.replicas.len() > 1 && !has_gpu;
        let (mut held, mut scalings, mut to_average) = (Vec::new(), Vec::new(), Vec::new());
        for (tensor, holding) in tensors.iter().zip(holdings) {
            if let Some((discarder, keeper)) = holding.dispute() {
                return Err(Error::UnevenSteps(format!(
                    "rank {discarder} discarded the gradient of {} with zero_grad() but rank {keeper} kept it; they \
                     are summed as backward runs, so after a backward pass all ranks must discard them or none",
                    self.shards.packing.tensors[tensor].name
                )));
            }
            self.gradients.sums[tensor].settle(holding);
            self.gradients.contributions[tensor].settle();
            if !holding.is_held() {
                continue;
            }
            held.push(tensor);
            let needs_average = is_replicated && holding.grown;
            if needs_average || self.gradients.sums[tensor].factor == 0.0 {
                let chunk = self.shards.packing.tensors[tensor].chunk;
                self.allocate(chunk, Field::Gradient);
                let factor = self.gradients.sums[tensor].rewrite();
                let (shards, extent) = (&self.shards, self.shards.packing.tensors[tensor].extent());
                let parts = &shards.parts[..if has_gpu { shards.parts.len() } else { 1 }];
                let regions =
                    parts.iter().filter_map(|&part| shards.kept_for(part, chunk, Field::Gradient, &extent));
                scalings.extend(regions.clone().filter(|_| factor != 1.0).map(|region| (region, factor)));
                to_average.extend(regions.filter(|_| needs_average));
            }
        }
        if !scalings.is_empty() {
            self.queue.run(Work::Scale(scalings), Then::Nothing);
        }
        to_average.sort_by_key(|region| (region.buffer, region.range.start));
        to_average.dedup_by(|next, run| run.absorb(next));
        to_average.into_iter().for_each(|region| self.average_replicas(region));
        if copies_update && !has_gpu {
            self.copy_gradients(&held);
        }
        let unmeasured = held.iter().filter(|&&tensor| self.gradients.sums[tensor].squared_norm.is_none());
        let (measured, regions) =
            unmeasured.filter_map(|&id| Some((id, self.shards.kept_of(id, Field::Gradient)?))).unzip();
        // A rank may vote only once its copies have their gradients, even if it has none of its own to measure.
        self.queue.drain(Vec::new());
        self.queue.run(Work::Measure(regions), Then::Report(measured));
        Ok(held)
    }

    /// It takes the mean, so averaging again after more gradients is right.
    fn average_replicas(&mut self, region: Region) {
        self.queue.intend(Purpose::SumReplicas);
        let (ranks, member) = (self.shards.replicas.clone(), self.shards.replica);
        let share = 1.0 / ranks.len() as f32;
        let op = CollectiveOp { pattern: Pattern::AllReduce, ranks, member, owner: None, array: region };
        op.exchanges()
            .into_iter()
            .for_each(|exchange| self.queue.run(Work::Exchange(exchange), Then::Nothing));
        self.queue.run(Work::Scale(vec![(op.array, share)]), Then::Nothing);
    }

    /// This rank's share of the squared norm of the summed gradients.
    pub(super) fn own_squared_norm(&mut self, held: &[TensorId]) -> f64 {
        let squared = |tensor: TensorId| {
            let sum = self.gradients.sums[tensor];
            f64::from(sum.factor).powi(2) * sum.squared_norm.unwrap_or(0.0)
        };
        let non_finite = held.iter().filter(|&&tensor| !squared(tensor).is_finite());
        self.gradients.non_finite =
            non_finite.map(|&tensor| self.shards.packing.tensors[tensor].chunk).collect();
        // Replicas hold the same sums, which must count once.
        if self.shards.replica == 0 {
            held.iter().map(|&tensor| squared(tensor)).fold(0.0, |sum, next| sum + next)
        } else {
            0.0
        }
    }

    pub(super) fn clip(&mut self, held: &[TensorId], max_norm: f64, squared_norm: f64) {
        let norm = squared_norm.sqrt() * f64::from(self.mean_factor());
        // PyTorch's formula. If the norm is not finite, NaN marks every one of these gradients as unusable.
        let factor = if norm.is_finite() { (max_norm / (norm + 1e-6)).min(1.0) as f32 } else { f32::NAN };
        held.iter().for_each(|&tensor| self.gradients.sums[tensor].factor *= factor);
        self.answer(Answer::Norm(norm));
    }

    /// Every rank gets here with the same `squared_norm`.
    pub(super) fn prepare_step(
        &mut self,
        step: &Step,
        held: &[TensorId],
        squared_norm: f64,
    ) -> Result<(), Error> {
        let mut work = std::mem::take(&mut self.tables.puts);
        let is_finite = squared_norm.is_finite();
        let (mut updates, mut changed) = (Vec::new(), BTreeSet::new());
        for group in step.groups.iter().filter(|_| is_finite) {
            let Some(rule) = group.rule else { continue };
            for tensor in group.tensors.iter().filter(|tensor| held.binary_search(tensor).is_ok()) {
                let chunk = self.shards.packing.tensors[tensor].chunk;
                changed.insert(chunk);
                self.give_master(chunk);
                updates.extend(self.plan_update(tensor, step.optimizer, rule));
            }
        }
        if is_finite && step.groups.iter().any(|group| group.rule.is_none()) {
            changed.append(&mut self.custom.changed);
            work.extend(
                [&mut self.custom.copies, &mut self.custom.casts].map(std::mem::take).map(Work::Combine),
            );
            self.custom.install();
        }
        self.custom.drop_drafts();
        for tensor in step.tensors().iter() {
            self.commits.stepped.insert(tensor);
            (self.gradients.sums[tensor], self.gradients.contributions[tensor]) = Default::default();
        }
        // Gradients that wait for another optimizer were made at the old scale.
        let rescale = self.progress.loss_scale.adapt(is_finite);
        if rescale != 1.0 {
            self.gradients.sums.iter_mut().for_each(|sum| sum.factor *= rescale);
        }
        self.progress.clock.step += u64::from(step.opens_iteration);
        self.progress.clock.skipped_steps += u64::from(!is_finite);
        self.weights.forecast.stepped(step.optimizer);
        self.weights.cache.current.clear();

        // The trainer goes on as soon as stale blocks are gone. Its next gathers queue behind the update.
        self.answer_after_work(changed.into_iter().collect(), Answer::Stepped(self.clock()));
        // Those of one part lie together, on disk too.
        updates.sort_by_key(
            |update| matches!(update.master.buffer, Buffer::State(.., member) if member != self.shards.member),
        );
        work.push(Work::Update(updates));
        self.prepare(self.commits.next_step(), work)
    }

    /// A chunk that began frozen has no master yet.
    pub(super) fn give_master(&mut self, chunk: ChunkId) {
        if self.shards.packing.chunks[chunk].dtype != Dtype::Fp32 && self.allocate(chunk, Field::Master) {
            let all = 0..self.shards.packing.chunks[chunk].len;
            let widening = self.shards.conversions(chunk, Field::Working, Field::Master, &all).collect();
            // Reads may come before the step commits, and the step may commit after the attempt has ended.
            self.queue.commit(vec![Work::Combine(widening)]);
        }
    }

    fn plan_update(&mut self, tensor: TensorId, optimizer: OptimizerId, rule: Rule) -> Vec<Update> {
        let chunk = self.shards.packing.tensors[tensor].chunk;
        let moments: Vec<_> = (0..rule.moments()).map(|index| Field::Moment(optimizer, index)).collect();
        moments.iter().for_each(|&moment| _ = self.allocate(chunk, moment));
        let mut step = 1;
        if !moments.is_empty() {
            let count = self.progress.updates.entry((optimizer, tensor)).or_default();
            *count = count.saturating_add(1);
            step = *count;
        }
        let exact = self.shards.exact_weights(chunk);
        let update = |&member| {
            let kept = |field| {
                self.shards.kept_for(member, chunk, field, &self.shards.packing.tensors[tensor].range)
            };
            Some(Update {
                rule,
                step,
                gradient: kept(Field::Gradient)?,
                gradient_scale: self.gradients.sums[tensor].factor * self.mean_factor(),
                master: kept(exact)?,
                moments: moments.iter().copied().filter_map(kept).collect(),
                working: kept(Field::Working).filter(|_| exact == Field::Master),
            })
        };
        self.shards.parts.iter().filter_map(update).collect()
    }

    /// Turns a sum of scaled gradients into the mean of unscaled ones.
    pub(super) fn mean_factor(&self) -> f32 {
        let replicas = if self.shards.config.has_gpu { self.shards.replicas.len() } else { 1 };
        1.0 / ((replicas * self.shards.group.len()) as f32 * self.progress.loss_scale.value)
    }
}
