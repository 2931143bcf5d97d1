//! Allocates and frees a rank's buffers, and counts them against its budget.

use std::collections::BTreeSet;

use super::queue::Queue;
use crate::Action;
use crate::memory::budget::Budget;
use crate::memory::pools::{Pool, Pools};
use crate::{Buffer, Error, SlabId, WINDOW, WINDOW_BYTES};

#[derive(Debug)]
pub struct Allocator {
    pub budget: Budget,
    pub pools: Pools,
    /// The buffers that can outlive the attempt.
    lasting: BTreeSet<Buffer>,
    has_grown: bool,
}

impl Allocator {
    /// `lasting` are the buffers that earlier attempts have left.
    pub fn new(lasting: BTreeSet<Buffer>) -> Self {
        Self { budget: Budget::default(), pools: Pools::default(), lasting, has_grown: false }
    }

    /// A buffer that an earlier attempt has left is only counted.
    pub fn allocate(&mut self, buffer: Buffer, bytes: usize, queue: &mut Queue) {
        self.budget.allocated.add(buffer, bytes);
        self.has_grown = true;
        self.allocate_uncounted(buffer, bytes, queue);
    }

    pub fn allocate_uncounted(&mut self, buffer: Buffer, bytes: usize, queue: &mut Queue) {
        if bytes > 0 && (matches!(buffer, Buffer::Slab(_)) || self.lasting.insert(buffer)) {
            queue.push(Action::Allocate(buffer, bytes));
        }
    }

    /// It is for the first model or table to find that there is too little room, and how much is needed.
    pub fn allocate_window(&mut self, queue: &mut Queue) {
        self.allocate(Buffer::Slab(WINDOW), WINDOW_BYTES, queue);
        self.has_grown = false;
    }

    /// Adds a slab to a pool.
    pub fn extend(&mut self, pool: Pool, bytes: usize, queue: &mut Queue) -> Result<SlabId, Error> {
        let slab = self.pools.extend(pool, bytes)?;
        self.allocate(Buffer::Slab(slab), bytes, queue);
        Ok(slab)
    }

    pub fn free_where(&mut self, queue: &mut Queue, is_spent: impl Fn(Buffer) -> bool) {
        let spent = self.lasting.extract_if(.., |&buffer| is_spent(buffer));
        spent.for_each(|buffer| queue.push(Action::Free(buffer)));
    }

    /// Whether anything has been allocated since this was last asked.
    pub fn take_growth(&mut self) -> bool {
        std::mem::take(&mut self.has_grown)
    }
}
