//! Moves weights towards those of another model, as a running average does, where they are kept.

use std::ops::Range;

use super::access::window;
use super::{Manager, Then};
use crate::layout::packing::{Tensor, overlap};
use crate::{Answer, Combine, Dtype, Error, Exchange, Field, Member, Region, TensorId, WINDOW_BYTES, Work};

/// Half of the window holds the source's elements, and the other half the target's.
const PIECE: usize = WINDOW_BYTES / Dtype::Fp32.bytes() / 2;

impl Manager {
    pub(super) fn can_lerp(&self, target: TensorId, source: TensorId) -> bool {
        let len = |tensor| self.shards.packing.live_tensor(tensor).map(|tensor| tensor.range.len());
        len(target).is_some() && len(target) == len(source)
    }

    /// `target += weight * (source - target)` for each pair, in fp32.
    pub(super) fn lerp(&mut self, pairs: &[(TensorId, TensorId)], weight: f32) -> Result<(), Error> {
        let mut changed = Vec::new();
        for &(target, source) in pairs {
            let [target, source] = [target, source].map(|id| self.shards.packing.tensors[id].clone());
            self.give_master(target.chunk);
            let field = self.shards.exact_weights(target.chunk);
            self.save_field(target.chunk, field, &target.range)?;
            for start in (0..target.range.len()).step_by(PIECE) {
                let piece = start..target.range.len().min(start + PIECE);
                self.fetch_source(&target, &source, &piece);
                self.lerp_piece(&target, field, &piece, weight);
            }
            if field == Field::Master {
                let casts = self.shards.conversions(target.chunk, field, Field::Working, &target.range);
                self.queue.run(Work::Combine(casts.collect()), Then::Nothing);
            }
            changed.push(target.chunk);
        }
        changed.sort_unstable();
        changed.dedup();
        self.answer_after_work(changed, Answer::Done);
        Ok(())
    }

    /// The elements of `piece` that `member` keeps. Both count from the start of the tensor.
    fn share_of(&self, tensor: &Tensor, member: Member, piece: &Range<usize>) -> Option<Range<usize>> {
        let kept = overlap(&self.shards.packing.part(tensor.chunk, member), &tensor.range)?;
        overlap(&(kept.start - tensor.range.start..kept.end - tensor.range.start), piece)
    }

    fn region_of(
        &self,
        tensor: &Tensor,
        field: Field,
        member: Member,
        range: &Range<usize>,
    ) -> Option<Region> {
        let range = tensor.range.start + range.start..tensor.range.start + range.end;
        self.shards.kept_for(member, tensor.chunk, field, &range)
    }

    /// Gives each rank the source's elements for all that it keeps of the target. It has them itself if the two
    /// are split alike.
    fn fetch_source(&mut self, target: &Tensor, source: &Tensor, piece: &Range<usize>) {
        let (shards, mut exchange) = (&self.shards, Exchange::default());
        let field = shards.exact_weights(source.chunk);
        for &to in shards.group.iter() {
            let parts = shards.placement.parts(to);
            for wanted in parts.iter().filter_map(|&member| self.share_of(target, member, piece)) {
                for (member, &owner) in shards.group.iter().enumerate() {
                    let Some(range) = self.share_of(source, member, &wanted) else { continue };
                    let from = if parts.contains(&member) { to } else { owner };
                    if from == shards.rank
                        && let Some(region) = self.region_of(source, field, member, &range)
                    {
                        exchange.send(to, region);
                    }
                    if to == shards.rank {
                        let place = window(range.start - piece.start..range.end - piece.start);
                        exchange.receive(from, shards.dtype(source.chunk, field), place, 0.0);
                    }
                }
            }
        }
        exchange.receives.sort_by_key(|receive| receive.from);
        self.queue.run(Work::Exchange(exchange), Then::Nothing);
    }

    fn lerp_piece(&mut self, target: &Tensor, field: Field, piece: &Range<usize>, weight: f32) {
        for member in self.shards.parts.clone() {
            let Some(range) = self.share_of(target, member, piece) else { continue };
            let Some(kept) = self.region_of(target, field, member, &range) else { continue };
            let at = range.start - piece.start..range.end - piece.start;
            let (result, old) = (window(at.clone()), window(PIECE + at.start..PIECE + at.end));
            let step = |target: &Region, source: &Region, keep| Combine {
                target: target.clone(),
                source: source.clone(),
                keep,
            };
            // Apart, since work on the disk runs after the rest of its item.
            for combines in [
                vec![step(&old, &kept, 0.0)],
                vec![step(&result, &old, -1.0), step(&result, &old, -weight)],
                vec![step(&kept, &result, 0.0)],
            ] {
                self.queue.run(Work::Combine(combines), Then::Nothing);
            }
        }
    }
}
