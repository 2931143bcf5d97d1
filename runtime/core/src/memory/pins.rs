//! The table through which a trainer borrows gathered chunks without asking its sidecar.
//!
//! One word per chunk, in memory that both map:
//!
//! ```text
//! 63         62      48 47     32 31                  0
//! │ resident │  pins   │  slab   │ offset in 64 bytes │
//! ```
//!
//! The trainer pins only a resident chunk and the sidecar evicts only an unpinned one, each with one
//! compare-and-swap, so exactly one of them wins a race.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::memory::store::ALIGN_BYTES;
use crate::{ChunkId, Place};

const RESIDENT: u64 = 1 << 63;
const PIN: u64 = 1 << 48;
const PINS: u64 = RESIDENT - PIN;
const SLAB_SHIFT: u32 = 32;

/// The most slabs, and the largest, that a word can name.
pub(crate) const MAX_SLABS: usize = 1 << 16;
pub(crate) const MAX_SLAB_BYTES: usize = ALIGN_BYTES << SLAB_SHIFT;

/// A view of the table.
#[derive(Clone, Copy, Debug)]
pub struct Pins<'a>(pub &'a [AtomicU64]);

impl Pins<'_> {
    /// Keeps `chunk` where it is until [`unpin`](Self::unpin), if it is gathered.
    pub fn pin(self, chunk: ChunkId) -> Option<Place> {
        let word =
            self.update(chunk, |word| (word & RESIDENT != 0 && word & PINS != PINS).then(|| word + PIN))?;
        let address = (word % PIN) as usize;
        Some(Place { slab: address >> SLAB_SHIFT, offset: address % (1 << SLAB_SHIFT) * ALIGN_BYTES })
    }

    /// Ends one [`pin`](Self::pin).
    pub fn unpin(self, chunk: ChunkId) {
        self.update(chunk, |word| (word & PINS != 0).then(|| word - PIN));
    }

    pub(crate) fn publish(self, chunk: ChunkId, place: Place) {
        let address = ((place.slab << SLAB_SHIFT) | (place.offset / ALIGN_BYTES)) as u64;
        self.update(chunk, |word| Some(word & PINS | RESIDENT | address));
    }

    /// Withdraws `chunk` from further pinning, but leaves the pins that it has.
    pub(crate) fn hide(self, chunk: ChunkId) {
        self.update(chunk, |word| Some(word & PINS));
    }

    /// Withdraws `chunk`, unless it is pinned.
    pub(crate) fn revoke(self, chunk: ChunkId) -> bool {
        self.update(chunk, |word| (word & PINS == 0).then_some(0)).is_some()
    }

    fn update(self, chunk: ChunkId, change: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        self.0.get(chunk)?.try_update(AcqRel, Acquire, change).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_is_revoked_only_after_its_last_unpin() {
        let words = [AtomicU64::new(0)];
        let pins = Pins(&words);
        let place = Place { slab: MAX_SLABS - 1, offset: MAX_SLAB_BYTES - ALIGN_BYTES };
        assert_eq!(pins.pin(0), None);
        pins.publish(0, place);
        assert_eq!([pins.pin(0), pins.pin(0)], [Some(place); 2]);
        pins.unpin(0);
        assert!(!pins.revoke(0));
        pins.unpin(0);
        assert!(pins.revoke(0));
        assert_eq!(pins.pin(0), None);
    }
}
