//! Predicts the order in which chunks will be used from the order of an earlier step.
//!
//! It is a hint only: a wrong forecast costs traffic, never correctness.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use crate::{ChunkId, OptimizerId};

/// Bounds the record of a trainer that never steps.
const MAX_TRACE: usize = 1 << 20;

#[derive(Debug, Default)]
pub(crate) struct Forecast {
    /// The chunks used since the last step, without immediate repeats.
    seen: Vec<ChunkId>,
    expected: Vec<ChunkId>,
    /// Where each chunk occurs in `expected`.
    occurrences: Vec<Vec<usize>>,
    /// The entry of `expected` that should come next.
    cursor: usize,
    strayed: bool,
    /// How often the cursor has gone back. In between, a chunk's next use changes only when the cursor passes it.
    rewinds: u64,
    /// What followed each optimizer's last step. A GAN's two halves differ, but each repeats.
    traces: BTreeMap<OptimizerId, Vec<ChunkId>>,
    last_stepped: Option<OptimizerId>,
}

impl Forecast {
    /// Starts over, expecting a forward and a backward pass through `chunks`, which must ascend.
    pub fn reset(&mut self, chunks: impl Iterator<Item = ChunkId>) {
        let forward = Vec::from_iter(chunks);
        // A deleted chunk may still be in the cache.
        let count = forward.last().map_or(0, |last| last + 1).max(self.occurrences.len());
        *self = Self { occurrences: vec![Vec::new(); count], rewinds: self.rewinds, ..Self::default() };
        self.expect(forward.iter().chain(forward.iter().rev().skip(1)).copied().collect());
    }

    /// These will never be used again.
    pub fn forget(&mut self, chunks: &Range<ChunkId>) {
        let mut expected = self.expected.clone();
        for trace in self.traces.values_mut().chain([&mut self.seen, &mut expected]) {
            trace.retain(|chunk| !chunks.contains(chunk));
            trace.dedup();
        }
        self.expect(expected);
    }

    pub fn observe(&mut self, chunk: ChunkId) {
        if self.seen.last() == Some(&chunk) {
            return;
        }
        if self.seen.len() < MAX_TRACE {
            self.seen.push(chunk);
        }
        self.strayed |= self.expected.get(self.cursor) != Some(&chunk);
        if let Some(at) = self.next_occurrence(chunk).or(self.occurrences[chunk].first().copied()) {
            self.rewinds += u64::from(at < self.cursor);
            self.cursor = at + 1;
        }
    }

    /// Ends the trace at a step of `optimizer`.
    pub fn stepped(&mut self, optimizer: OptimizerId) {
        let seen = std::mem::take(&mut self.seen);
        if let Some(previous) = self.last_stepped.replace(optimizer) {
            self.traces.insert(previous, seen.clone());
        }
        self.expect(self.traces.get(&optimizer).cloned().unwrap_or(seen));
    }

    /// The uses expected before the next step, soonest first.
    pub fn upcoming(&self) -> &[ChunkId] {
        &self.expected[self.cursor..]
    }

    /// How many uses of other chunks are expected before the next one of `chunk`.
    pub fn distance(&self, chunk: ChunkId) -> usize {
        let at = self.next_use(chunk);
        if at == usize::MAX { at } else { at - self.cursor }
    }

    /// The same, counted from the start of the step.
    pub fn next_use(&self, chunk: ChunkId) -> usize {
        let in_next_step = || self.occurrences[chunk].first().map(|at| at + self.expected.len());
        self.next_occurrence(chunk).or_else(in_next_step).unwrap_or(usize::MAX)
    }

    /// How often it has gone back, and how many uses of the step are past.
    pub fn position(&self) -> (u64, usize) {
        (self.rewinds, self.cursor)
    }

    /// Whether this step has so far gone as expected.
    pub fn is_on_track(&self) -> bool {
        !self.strayed
    }

    /// Whether it has seen a step. Until then it guesses from the order of packing.
    pub fn is_informed(&self) -> bool {
        self.last_stepped.is_some()
    }

    /// Equal on ranks that have used the same chunks in the same order since the last step.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.seen.hash(&mut hasher);
        hasher.finish()
    }

    fn next_occurrence(&self, chunk: ChunkId) -> Option<usize> {
        let occurrences = &self.occurrences[chunk];
        occurrences.get(occurrences.partition_point(|&at| at < self.cursor)).copied()
    }

    fn expect(&mut self, trace: Vec<ChunkId>) {
        self.expected.iter().for_each(|&chunk| self.occurrences[chunk].clear());
        for (at, &chunk) in trace.iter().enumerate() {
            self.occurrences[chunk].push(at);
        }
        (self.expected, self.cursor, self.strayed) = (trace, 0, false);
        self.rewinds += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_steps(steps: &[(&[ChunkId], OptimizerId)]) -> Forecast {
        let mut forecast = Forecast::default();
        forecast.reset(0..4);
        for &(trace, optimizer) in steps {
            trace.iter().for_each(|&chunk| forecast.observe(chunk));
            forecast.stepped(optimizer);
        }
        forecast
    }

    #[test]
    fn distances_follow_the_last_step_and_wrap_into_the_next() {
        let mut forecast = after_steps(&[(&[2, 0, 0, 1, 0], 0)]);
        forecast.observe(2);
        assert_eq!([0, 1, 2, 3].map(|chunk| forecast.distance(chunk)), [0, 1, 3, usize::MAX]);
        assert!(forecast.is_on_track());
    }

    #[test]
    fn a_skipped_layer_moves_the_cursor_past_it() {
        let mut forecast = after_steps(&[(&[0, 1, 2, 3], 0)]);
        [0, 2].into_iter().for_each(|chunk| forecast.observe(chunk));
        assert_eq!(forecast.upcoming(), [3]);
        assert!(!forecast.is_on_track());
    }

    #[test]
    fn alternating_optimizers_each_have_their_own_trace() {
        let forecast = after_steps(&[(&[0, 1], 0), (&[2, 3], 1), (&[0, 1], 0)]);
        assert_eq!(forecast.upcoming(), [2, 3]);
    }
}
