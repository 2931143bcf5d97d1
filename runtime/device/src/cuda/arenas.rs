//! Packs many buffers into shared pages, because the driver shares nothing smaller than 2 MiB.
//!
//! Rights hold for a whole mapping, so buffers with different rights are never in one arena.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::driver::Context;
use super::pages::Pages;
use crate::Rights;

/// As `cuMemAlloc` aligns.
const ALIGNMENT_BYTES: usize = 256;

/// Arenas grow with what has been taken, so that few are needed. The last one's unused end is at most this.
const MAX_SPARE_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(super) struct Arena {
    pub pages: Pages,
    pub rights: Rights,
    /// The end of each part, by its offset.
    parts: Mutex<BTreeMap<usize, usize>>,
}

/// Some of an arena, which goes with its last part.
#[derive(Debug)]
pub(super) struct Part {
    pub arena: Arc<Arena>,
    pub offset: usize,
}

#[derive(Debug, Default)]
pub(super) struct Arenas(Vec<Weak<Arena>>);

impl Arenas {
    pub fn take(&mut self, context: Context, bytes: usize, rights: Rights) -> io::Result<Part> {
        let bytes =
            bytes.max(1).checked_next_multiple_of(ALIGNMENT_BYTES).ok_or(io::ErrorKind::OutOfMemory)?;
        self.0.retain(|arena| arena.strong_count() > 0);
        let mut total = 0;
        for arena in self.0.iter().filter_map(Weak::upgrade).filter(|arena| arena.rights == rights) {
            total += arena.pages.bytes;
            let gap = first_gap(&arena.parts(), arena.pages.bytes, bytes);
            if let Some(offset) = gap {
                return Ok(Part::new(arena, offset, bytes));
            }
        }
        let pages = Pages::new(context, arena_bytes(total, bytes))?;
        let arena = Arc::new(Arena { pages, rights, parts: Mutex::default() });
        self.0.push(Arc::downgrade(&arena));
        Ok(Part::new(arena, 0, bytes))
    }
}

impl Arena {
    fn parts(&self) -> MutexGuard<'_, BTreeMap<usize, usize>> {
        self.parts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Part {
    fn new(arena: Arc<Arena>, offset: usize, bytes: usize) -> Self {
        arena.parts().insert(offset, offset + bytes);
        Self { arena, offset }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.arena.parts().remove(&self.offset);
    }
}

/// The next buffers are most likely as large as this one, so an arena holds a whole number of them.
fn arena_bytes(total: usize, bytes: usize) -> usize {
    bytes + (total / 4).min(MAX_SPARE_BYTES) / bytes * bytes
}

fn first_gap(parts: &BTreeMap<usize, usize>, size: usize, bytes: usize) -> Option<usize> {
    let (starts, ends) = ([&0].into_iter().chain(parts.values()), parts.keys().chain([&size]));
    starts.zip(ends).find(|&(start, end)| end - start >= bytes).map(|(&start, _)| start)
}
