//! Carries a snapshot's bytes from the queue's thread to the writer's.
//!
//! A GPU's copy engine costs training nothing, so its state starts for spare memory at once, in large page-locked
//! buffers. The queue only starts each copy. The writer waits for it, and the next commit follows it in the stream.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::{io, iter};

use shardkeep_core::Region;
use shardkeep_device::{Device, Download, cpu};

use crate::store::Store;

/// The most that the writer takes at once.
const SEGMENT_BYTES: usize = 2 << 20;

/// Enough to keep the writer busy.
const READ_AHEAD_BYTES: usize = 4 * SEGMENT_BYTES;

/// Locking a buffer's pages holds the queue up, for some milliseconds at this size.
const MAX_BUFFER_BYTES: usize = 64 << 20;

/// The writer's end of a [`Feed`].
type Segments = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + Send>;

enum Segment {
    Read(Vec<u8>),
    OnItsWay(Download),
}

pub(super) struct Feed {
    /// Each with whether it is on the GPU.
    regions: VecDeque<(Region, bool)>,
    segments: mpsc::Sender<Segment>,
    /// Those that the writer has emptied.
    buffers: mpsc::Receiver<Arc<cpu::Memory>>,
    buffer_bytes: usize,
    room_bytes: usize,
}

impl Feed {
    pub fn new<'a, D: Device>(
        regions: impl Iterator<Item = &'a Region>,
        spare_bytes: usize,
        store: &Store<D>,
    ) -> (Self, Segments) {
        let locate = |region: Region| {
            let is_on_gpu = store.is_on_gpu(&region);
            (region, is_on_gpu)
        };
        let regions: VecDeque<_> = regions.flat_map(cut).map(locate).collect();
        let gpu_bytes =
            regions.iter().filter(|(_, is_on_gpu)| *is_on_gpu).map(|(region, _)| region.bytes().len()).sum();
        let buffer_bytes = (spare_bytes / 8).clamp(SEGMENT_BYTES, MAX_BUFFER_BYTES).min(gpu_bytes);
        let ((segments, received), (emptied, buffers)) = (mpsc::channel(), mpsc::channel());
        let feed =
            Self { regions, segments, buffers, buffer_bytes, room_bytes: spare_bytes.max(READ_AHEAD_BYTES) };
        (feed, Box::new(received.into_iter().flat_map(move |segment| unpack(segment, emptied.clone()))))
    }

    /// The most that may wait for the writer.
    pub fn room_bytes(&self) -> usize {
        self.room_bytes
    }

    /// How much should wait for it even before the state is about to change.
    pub fn read_ahead_bytes(&self) -> usize {
        if let Some((_, true)) = self.regions.front() { self.room_bytes } else { READ_AHEAD_BYTES }
    }

    /// False once all is sent, or the writer is gone. `announce` gets the size before the writer gets the bytes.
    pub fn send_next<D: Device>(
        &mut self,
        store: &mut Store<D>,
        announce: impl FnOnce(usize),
    ) -> io::Result<bool> {
        let mut bytes = 0;
        let mut fits = |(region, is_on_gpu): &mut (Region, bool)| {
            bytes += region.bytes().len();
            *is_on_gpu && bytes <= self.buffer_bytes
        };
        let batch: Vec<_> =
            iter::from_fn(|| self.regions.pop_front_if(&mut fits)).map(|(region, _)| region).collect();
        let segment = if !batch.is_empty() {
            let buffer =
                self.buffers.try_recv().or_else(|_| cpu::Memory::private(self.buffer_bytes).map(Arc::new))?;
            Segment::OnItsWay(store.download(&batch, buffer)?)
        } else if let Some((region, _)) = self.regions.pop_front() {
            Segment::Read(store.read(&region)?)
        } else {
            return Ok(false);
        };
        announce(match &segment {
            Segment::Read(bytes) => bytes.len(),
            Segment::OnItsWay(download) => download.bytes(),
        });
        Ok(self.segments.send(segment).is_ok())
    }
}

fn unpack(segment: Segment, emptied: mpsc::Sender<Arc<cpu::Memory>>) -> Segments {
    let (bytes, buffer) = match segment {
        Segment::Read(bytes) => return Box::new(iter::once(Ok(bytes))),
        Segment::OnItsWay(download) => (download.bytes(), download.wait()),
    };
    let buffer = match buffer {
        Ok(buffer) => buffer,
        Err(error) => return Box::new(iter::once(Err(error))),
    };
    Box::new((0..bytes).step_by(SEGMENT_BYTES).map(move |start| {
        let end = bytes.min(start + SEGMENT_BYTES);
        let piece = buffer.read(start..end)?.to_vec();
        if end == bytes {
            // With the feed gone, this frees it.
            _ = emptied.send(buffer.clone());
        }
        Ok(piece)
    }))
}

fn cut(region: &Region) -> impl Iterator<Item = Region> {
    let (len, most) = (region.range.len(), SEGMENT_BYTES / region.dtype.bytes());
    (0..len).step_by(most).map(move |start| region.slice(start..len.min(start + most)))
}

#[cfg(test)]
#[path = "../../../../tests/cuda/counts.rs"]
mod counts;

#[cfg(test)]
mod tests {
    use shardkeep_core::{Buffer, Dtype, IoPool, Work};
    use shardkeep_device::cuda::Cuda;

    use super::counts::Counts;
    use super::*;

    /// It counts on being the only test of this program that uses the driver.
    #[test]
    #[ignore = "needs the CUDA driver of tests/cuda"]
    fn a_gpus_state_leaves_with_no_wait_in_the_queue_and_before_the_next_commit() {
        let cuda = Cuda::open(0, IoPool { size: 1, wanted_buffer_bytes: 0 }).unwrap();
        let (mut store, mut rng) = (Store::new(cuda.clone(), None), fastrand::Rng::with_seed(0));
        let (mut regions, mut expected) = (Vec::new(), Vec::new());
        for (slab, (bytes, is_on_gpu)) in
            [(9 << 20, true), (12, true), (400, false), (5 << 20, true)].into_iter().enumerate()
        {
            let region = Region { buffer: Buffer::Slab(slab), dtype: Dtype::Fp32, range: 0..bytes / 4 };
            let host = || cuda.adopt(Arc::new(cpu::Memory::private(bytes).unwrap()));
            store.adopt(
                region.buffer,
                if is_on_gpu { Arc::new(cuda.allocate(bytes).unwrap()) } else { host() },
            );
            let mut values = vec![0; bytes];
            rng.fill(&mut values);
            store.write(&region, Dtype::Fp32, &values).unwrap();
            expected.extend(values);
            regions.push(region);
        }

        let (mut feed, mut segments) = Feed::new(regions.iter(), 32 << 20, &store);
        let (before, mut announced) = (Counts::own(), 0);
        assert_eq!(feed.read_ahead_bytes(), 32 << 20);
        assert!(feed.send_next(&mut store, |bytes| announced += bytes).unwrap());
        let mut found: Vec<_> = segments.by_ref().take(2).flat_map(Result::unwrap).collect();
        while feed.send_next(&mut store, |bytes| announced += bytes).unwrap() {}
        let counts = Counts::own().since(&before);
        // The one wait is the writer's. Five downloads take four buffers, since it gave the first back.
        assert_eq!(["waits", "launches", "bytes_page_locked"].map(|name| counts.get(name)), [1, 0, 16 << 20]);

        drop(feed);
        store.run(Work::Scale(regions.into_iter().map(|region| (region, 0.0)).collect())).unwrap();
        found.extend(segments.flat_map(Result::unwrap));
        assert!(found == expected && announced == expected.len());
    }
}
