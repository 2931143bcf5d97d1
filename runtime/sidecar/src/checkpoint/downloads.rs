//! Copies a snapshot's arrays from a GPU into large page-locked buffers, while training goes on.
//!
//! A thread of its own starts the copies, because locking pages is slow and the queue is often waiting for the
//! trainer. The writer waits for each copy, and the next commit follows them in the GPU's stream.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::{io, thread};

use shardkeep_device::{Download, cpu};

pub(super) type Buffer = Arc<cpu::Memory>;

/// Starts one copy into a buffer.
pub(super) type Start = Box<dyn FnOnce(Buffer) -> io::Result<Download> + Send>;

/// The copies that have yet to start. Once it is dropped none does, so the state may change.
pub(super) struct Downloads(Arc<Mutex<VecDeque<Start>>>);

/// The writer's end.
pub(super) struct Arrivals {
    started: mpsc::Receiver<io::Result<Download>>,
    emptied: mpsc::Sender<Buffer>,
}

impl Downloads {
    /// Makes at most `buffers` of `buffer_bytes` each, and then waits for the writer to empty one.
    pub fn start(
        copies: VecDeque<Start>,
        buffers: usize,
        buffer_bytes: usize,
    ) -> io::Result<(Self, Arrivals)> {
        let ((to_writer, started), (emptied, from_writer)) = (mpsc::channel(), mpsc::channel());
        let downloads = Self(Arc::new(Mutex::new(copies)));
        let left = Self(downloads.0.clone());
        let mut new = (0..buffers).map(move |_| cpu::Memory::private(buffer_bytes).map(Arc::new));
        let run = move || {
            while !left.have_started()
                && let Some(buffer) = from_writer
                    .try_recv()
                    .ok()
                    .map(Ok)
                    .or_else(|| new.next())
                    .or_else(|| from_writer.recv().ok().map(Ok))
            {
                // The lock is held until the copy is in the stream.
                let mut copies = left.lock();
                let Some(start) = copies.pop_front() else { break };
                if to_writer.send(buffer.and_then(start)).is_err() {
                    break;
                }
            }
        };
        if !downloads.have_started() {
            thread::Builder::new().name("downloads".into()).spawn(run)?;
        }
        Ok((downloads, Arrivals { started, emptied }))
    }

    /// Whether all are in the GPU's stream, or the writer has given up.
    pub fn have_started(&self) -> bool {
        self.lock().is_empty()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Start>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Downloads {
    fn drop(&mut self) {
        self.lock().clear();
    }
}

impl Arrivals {
    /// The next copy's bytes, in pieces of at most `piece_bytes`. Nothing if it was never started.
    pub fn next(
        &self,
        piece_bytes: usize,
    ) -> Option<io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>>> {
        let (download, emptied) = (self.started.recv().ok()?, self.emptied.clone());
        let pieces =
            download.and_then(|download| Ok((download.bytes(), download.wait()?))).map(|(bytes, buffer)| {
                (0..bytes).step_by(piece_bytes).map(move |start| {
                    let end = bytes.min(start + piece_bytes);
                    let piece = buffer.read(start..end)?.to_vec();
                    if end == bytes {
                        // If no copy is left, this frees it.
                        _ = emptied.send(buffer.clone());
                    }
                    Ok(piece)
                })
            });
        Some(pieces)
    }
}
