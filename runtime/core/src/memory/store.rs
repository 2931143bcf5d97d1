//! The buffer store: hands out places that keep their address until they are erased.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::SlabId;

/// Every place starts on a cache line.
pub(crate) const ALIGN_BYTES: usize = 64;

/// A place in memory that the sidecar shares with its trainer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    /// The allocation that it lies in.
    pub slab: SlabId,
    /// Its first byte within the slab.
    pub offset: usize,
}

impl Place {
    pub(crate) fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// A first-fit allocator over slabs. First fit keeps to pages that are already warm.
#[derive(Clone, Debug, Default)]
pub(crate) struct BufferStore {
    free: BTreeMap<Place, usize>,
    used: BTreeMap<Place, usize>,
    capacity: usize,
    largest_slab: usize,
}

impl BufferStore {
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn largest_slab(&self) -> usize {
        self.largest_slab
    }

    pub fn extend(&mut self, slab: SlabId, bytes: usize) {
        self.free.insert(Place { slab, offset: 0 }, bytes);
        self.capacity += bytes;
        self.largest_slab = self.largest_slab.max(bytes);
    }

    /// Finds room for `bytes`, a multiple of [`ALIGN_BYTES`].
    pub fn insert(&mut self, bytes: usize) -> Option<Place> {
        let (&place, &room) = self.free.iter().find(|(_, room)| **room >= bytes)?;
        self.free.remove(&place);
        if room > bytes {
            self.free.insert(place.after(bytes), room - bytes);
        }
        self.used.insert(place, bytes);
        Some(place)
    }

    pub fn erase(&mut self, place: Place) {
        let Some(bytes) = self.used.remove(&place) else { return };
        let bytes = bytes + self.free.remove(&place.after(bytes)).unwrap_or(0);
        match self.free.range_mut(..place).next_back() {
            Some((before, room)) if before.after(*room) == place => *room += bytes,
            _ => _ = self.free.insert(place, bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn places_never_overlap_and_all_room_comes_back(moves in prop::collection::vec((1..9usize, any::<bool>()), 0..80)) {
            let mut store = BufferStore::default();
            (0..2).for_each(|slab| store.extend(slab, 16 * ALIGN_BYTES));
            let mut live: Vec<(Place, usize)> = Vec::new();
            for (size, erase) in moves {
                let bytes = size * ALIGN_BYTES;
                if erase && !live.is_empty() {
                    store.erase(live.swap_remove(size % live.len()).0);
                } else if let Some(place) = store.insert(bytes) {
                    prop_assert!(place.offset + bytes <= 16 * ALIGN_BYTES);
                    prop_assert!(live.iter().all(|&(other, len)| other.after(len) <= place || place.after(bytes) <= other));
                    live.push((place, bytes));
                }
            }
            live.into_iter().for_each(|(place, _)| store.erase(place));
            prop_assert!((0..2).all(|_| store.insert(16 * ALIGN_BYTES).is_some()));
        }
    }
}
