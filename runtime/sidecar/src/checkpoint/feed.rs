//! Carries a snapshot's bytes to its writer, in order, from the host, the disk and the GPU.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::{io, iter};

use shardkeep_core::Region;
use shardkeep_device::Device;

use super::downloads::{Downloads, Start};
use crate::store::Store;

/// The most that the writer takes at once.
pub(super) const SEGMENT_BYTES: usize = 2 << 20;

/// Large enough that a buffer costs little more than its bytes.
const MAX_BUFFER_BYTES: usize = 64 << 20;

/// The writer's end of a [`Feed`].
type Segments = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + Send>;

pub(super) struct Feed {
    /// Those that the queue's thread must read, because they are not on a GPU.
    regions: VecDeque<Region>,
    reads: mpsc::Sender<Vec<u8>>,
    queued_bytes: Arc<AtomicUsize>,
    downloads: Downloads,
}

impl Feed {
    /// A GPU's part starts for `spare_bytes` of memory at once, since its copies cost training nothing.
    pub fn new<'a, D: Device>(
        regions: impl Iterator<Item = &'a Region>,
        spare_bytes: usize,
        store: &Store<D>,
    ) -> io::Result<(Self, Segments)> {
        let buffer_bytes = (spare_bytes / 8).clamp(SEGMENT_BYTES, MAX_BUFFER_BYTES);
        Self::with_buffers(regions, (spare_bytes / buffer_bytes).max(2), buffer_bytes, store)
    }

    fn with_buffers<'a, D: Device>(
        regions: impl Iterator<Item = &'a Region>,
        buffers: usize,
        buffer_bytes: usize,
        store: &Store<D>,
    ) -> io::Result<(Self, Segments)> {
        let (mut all, mut largest) = (regions.flat_map(cut).peekable(), 0);
        let (mut regions, mut copies, mut are_on_gpu) =
            (VecDeque::new(), VecDeque::<Start>::new(), Vec::new());
        while all.peek().is_some() {
            let mut bytes = 0;
            let mut fits = |region: &Region| {
                let fits = store.is_on_gpu(region) && bytes + region.bytes().len() <= buffer_bytes;
                bytes += if fits { region.bytes().len() } else { 0 };
                fits
            };
            let batch: Vec<_> = iter::from_fn(|| all.next_if(&mut fits)).collect();
            are_on_gpu.push(!batch.is_empty());
            largest = largest.max(bytes);
            match batch.is_empty() {
                true => regions.extend(all.next()),
                false => copies.push_back(Box::new(store.downloader(&batch)?)),
            }
        }
        let (downloads, arrivals) = Downloads::start(copies, buffers, largest)?;
        let ((reads, received), queued_bytes) = (mpsc::channel::<Vec<u8>>(), Arc::new(AtomicUsize::new(0)));
        let feed = Self { regions, reads, queued_bytes: queued_bytes.clone(), downloads };
        let next = move |is_on_gpu: bool| -> Option<Segments> {
            if is_on_gpu {
                return Some(match arrivals.next(SEGMENT_BYTES)? {
                    Ok(segments) => Box::new(segments),
                    Err(error) => Box::new(iter::once(Err(error))),
                });
            }
            let segment = received.recv().ok()?;
            queued_bytes.fetch_sub(segment.len(), SeqCst);
            Some(Box::new(iter::once(Ok(segment))))
        };
        Ok((feed, Box::new(are_on_gpu.into_iter().map_while(next).flatten())))
    }

    /// What the queue's thread has read and the writer has yet to take.
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes.load(SeqCst)
    }

    pub fn has_more_to_read(&self) -> bool {
        !self.regions.is_empty()
    }

    pub fn downloads_have_started(&self) -> bool {
        self.downloads.have_started()
    }

    /// Reads one more segment, if one is left and the writer is still there.
    pub fn send_next<D: Device>(&mut self, store: &mut Store<D>) -> io::Result<()> {
        let Some(region) = self.regions.pop_front() else { return Ok(()) };
        let segment = store.read(&region)?;
        self.queued_bytes.fetch_add(segment.len(), SeqCst);
        if self.reads.send(segment).is_err() {
            self.regions.clear();
        }
        Ok(())
    }
}

/// Into segments.
pub(crate) fn cut(region: &Region) -> impl Iterator<Item = Region> {
    let (len, most) = (region.range.len(), SEGMENT_BYTES / region.dtype.bytes());
    (0..len).step_by(most).map(move |start| region.slice(start..len.min(start + most)))
}

#[cfg(test)]
#[path = "../../../../tests/cuda/counts.rs"]
mod counts;

#[cfg(test)]
mod tests {
    use shardkeep_core::{Buffer, Dtype, IoPool, Work};
    use shardkeep_device::cpu;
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

        // Five downloads share three buffers.
        let (before, buffer_bytes) = (Counts::own(), 4 << 20);
        let (mut feed, mut segments) = Feed::with_buffers(regions.iter(), 3, buffer_bytes, &store).unwrap();
        feed.send_next(&mut store).unwrap();
        assert!(!feed.has_more_to_read());
        let mut found: Vec<_> = segments.by_ref().take(4).flat_map(Result::unwrap).collect();
        while !feed.downloads_have_started() {
            std::thread::yield_now();
        }
        let counts = Counts::own().since(&before);
        // The two waits are the writer's.
        assert_eq!(
            ["waits", "launches", "bytes_to_host"].map(|name| counts.get(name)),
            [2, 0, (14 << 20) + 12]
        );
        assert!(counts.get("bytes_page_locked") <= 3 * buffer_bytes as u64);

        drop(feed);
        store.run(Work::Scale(regions.iter().map(|region| (region.clone(), 0.0)).collect())).unwrap();
        found.extend(segments.flat_map(Result::unwrap));
        assert!(found == expected);

        // One that is given up ends early, and so never has bytes of a later commit.
        let (feed, segments) = Feed::with_buffers(regions.iter(), 1, buffer_bytes, &store).unwrap();
        drop(feed);
        assert!(segments.flat_map(Result::unwrap).count() <= buffer_bytes);
    }
}
