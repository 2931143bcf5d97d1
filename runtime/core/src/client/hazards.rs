//! Orders the script's streams and shardkeep's own on a GPU, by the memory that their kernels share.
//!
//! The manager hands a block or a gradient buffer from one side to the other as soon as the kernels that use it are
//! queued. So each side leaves an event with the bytes that it has used, and the other makes its stream wait for it.

use std::collections::BTreeMap;

use crate::{Buffer, Place, Region};

/// Bytes of a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The first.
    pub place: Place,
    /// How many.
    pub bytes: usize,
}

impl Extent {
    /// That of `region`, if it lies in a slab.
    pub fn of(region: &Region) -> Option<Self> {
        let (Buffer::Slab(slab), bytes) = (region.buffer, region.bytes()) else { return None };
        Some(Self { place: Place { slab, offset: bytes.start }, bytes: bytes.len() })
    }

    fn end(self) -> Place {
        self.place.after(self.bytes)
    }
}

/// An event of a stream, numbered in order.
type Mark<E> = (u64, E);

/// For each run of bytes, the last event of one stream that follows a use of them.
#[derive(Debug)]
struct Marks<E> {
    /// By start, with the end. They do not overlap.
    runs: BTreeMap<Place, (Place, Mark<E>)>,
    count: u64,
}

impl<E> Default for Marks<E> {
    fn default() -> Self {
        Self { runs: BTreeMap::new(), count: 0 }
    }
}

impl<E: Clone> Marks<E> {
    fn overlapping(&self, extent: Extent) -> impl Iterator<Item = (&Place, &(Place, Mark<E>))> {
        self.runs.range(..extent.end()).rev().take_while(move |(_, (end, _))| *end > extent.place)
    }

    fn add(&mut self, extents: &[Extent], event: &E) {
        self.count += 1;
        for &extent in extents.iter().filter(|extent| extent.bytes > 0) {
            for start in Vec::from_iter(self.overlapping(extent).map(|(&start, _)| start)) {
                let Some((end, mark)) = self.runs.remove(&start) else { continue };
                let rest = [(start, extent.place), (extent.end(), end)].into_iter().filter(|(a, b)| a < b);
                self.runs.extend(rest.map(|(start, end)| (start, (end, mark.clone()))));
            }
            self.runs.insert(extent.place, (extent.end(), (self.count, event.clone())));
        }
    }

    /// The last event for any of `extents`, unless a stream that has `waited` for an event is past it.
    fn unawaited(&self, extents: &[Extent], waited: &mut u64) -> Option<E> {
        let marks = extents.iter().flat_map(|&extent| self.overlapping(extent)).map(|(_, (_, mark))| mark);
        let (number, event) = marks.filter(|(number, _)| number > waited).max_by_key(|(number, _)| number)?;
        *waited = *number;
        Some(event.clone())
    }
}

/// One of the script's streams.
#[derive(Debug)]
struct Script<E> {
    marks: Marks<E>,
    /// The number of our last event that it has waited for.
    has_awaited: u64,
    /// The number of its last event that our stream has waited for.
    was_awaited: u64,
}

/// The events, of type `E`, that a trainer's streams have left for each other.
#[derive(Debug)]
pub struct Hazards<E> {
    ours: Marks<E>,
    latest: Option<E>,
    scripts: BTreeMap<usize, Script<E>>,
}

impl<E> Default for Hazards<E> {
    fn default() -> Self {
        Self { ours: Marks::default(), latest: None, scripts: BTreeMap::new() }
    }
}

impl<E: Clone> Hazards<E> {
    /// What the script's `stream` must wait for before it uses `extents`.
    pub fn before_operator(&mut self, stream: usize, extents: &[Extent]) -> Option<E> {
        self.ours.unawaited(extents, &mut script(&mut self.scripts, stream).has_awaited)
    }

    /// The script's `stream` has used `extents` when it reaches `event`.
    pub fn after_operator(&mut self, stream: usize, extents: &[Extent], event: &E) {
        script(&mut self.scripts, stream).marks.add(extents, event);
    }

    /// What our stream must wait for before it uses `extents`.
    pub fn before_launch(&mut self, extents: &[Extent]) -> Vec<E> {
        let scripts = self.scripts.values_mut();
        scripts.filter_map(|script| script.marks.unawaited(extents, &mut script.was_awaited)).collect()
    }

    /// Our stream has used `extents` when it reaches `event`.
    pub fn after_launch(&mut self, extents: &[Extent], event: &E) {
        self.ours.add(extents, event);
        self.latest = Some(event.clone());
    }

    /// What the script's `stream` must wait for to follow all of our launches.
    pub fn before_all(&mut self, stream: usize) -> Option<E> {
        let waited = std::mem::replace(&mut script(&mut self.scripts, stream).has_awaited, self.ours.count);
        self.latest.clone().filter(|_| waited < self.ours.count)
    }
}

fn script<E>(scripts: &mut BTreeMap<usize, Script<E>>, stream: usize) -> &mut Script<E> {
    scripts.entry(stream).or_insert(Script { marks: Marks::default(), has_awaited: 0, was_awaited: 0 })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn extent(slab: usize, offset: usize, bytes: usize) -> Extent {
        Extent { place: Place { slab, offset }, bytes }
    }

    #[test]
    fn our_stream_waits_once_for_the_last_reader_on_each_stream() {
        let mut hazards = Hazards::default();
        for (stream, offset, event) in [(0, 0, 'a'), (0, 0, 'b'), (1, 0, 'c'), (0, 64, 'd')] {
            hazards.after_operator(stream, &[extent(3, offset, 64)], &event);
        }
        assert_eq!(hazards.before_launch(&[extent(4, 0, 128)]), []);
        assert_eq!(hazards.before_launch(&[extent(3, 32, 32)]), ['b', 'c']);
        assert_eq!(hazards.before_launch(&[extent(3, 0, 128)]), ['d']);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn an_operator_waits_for_the_last_launch_on_any_of_its_bytes(
            launches in prop::collection::vec((0..2usize, 0..20usize, 1..9usize), 0..30),
            (slab, offset, bytes) in (0..2usize, 0..20usize, 1..9usize),
        ) {
            let mut hazards = Hazards::default();
            for (event, &(slab, offset, bytes)) in launches.iter().enumerate() {
                hazards.after_launch(&[extent(slab, offset, bytes)], &event);
            }
            let last = launches.iter().rposition(|&(s, o, b)| s == slab && o < offset + bytes && offset < o + b);
            prop_assert_eq!(hazards.before_operator(0, &[extent(slab, offset, bytes)]), last);
        }
    }
}
