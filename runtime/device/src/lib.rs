//! Memory and kernels, behind one interface for every kind of device.

pub mod cpu;
pub mod cuda;
mod reservation;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use reservation::Reservation;
use serde::{Deserialize, Serialize};
use shardkeep_core::{Dtype, Update};

/// A sum of squares does not depend on where its array is cut, if that is at multiples of this in the allocation.
pub const PAGE_ELEMENTS: usize = 2048;

/// Consecutive elements in a device's memory.
#[derive(Debug)]
pub struct Array<M> {
    /// The allocation.
    pub memory: Arc<M>,
    /// The type in which to count and read.
    pub dtype: Dtype,
    /// The elements.
    pub range: Range<usize>,
}

impl<M> Array<M> {
    /// Its elements `range`.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let start = self.range.start;
        Self { memory: self.memory.clone(), dtype: self.dtype, range: start + range.start..start + range.end }
    }

    /// The same elements of another allocation.
    pub fn within<N>(&self, memory: Arc<N>) -> Array<N> {
        Array { memory, dtype: self.dtype, range: self.range.clone() }
    }

    /// The bytes of the allocation that it covers.
    pub fn bytes(&self) -> Range<usize> {
        self.range.start * self.dtype.bytes()..self.range.end * self.dtype.bytes()
    }
}

impl<M> Clone for Array<M> {
    fn clone(&self) -> Self {
        self.slice(0..self.range.len())
    }
}

/// What a trainer may do with memory that it maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rights {
    /// A write fails, and changes nothing.
    Read,
    /// It may read too.
    Write,
}

/// Bytes on their way into a buffer of the host.
#[derive(Debug)]
pub struct Download {
    buffer: Arc<cpu::Memory>,
    bytes: usize,
    arrival: Option<cuda::Event>,
}

impl Download {
    /// How many there are.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Sleeps until they fill the start of the buffer, and gives it back. Any thread may call it.
    pub fn wait(mut self) -> io::Result<Arc<cpu::Memory>> {
        self.arrival.take().map_or(Ok(()), |arrival| arrival.wait()).map(|()| self.buffer.clone())
    }

    /// One that has yet to start, and where each source goes in its buffer.
    fn lay_out<M>(buffer: Arc<cpu::Memory>, sources: &[Array<M>]) -> (Self, Vec<Array<cpu::Memory>>) {
        let mut bytes = 0;
        let place = |source: &Array<M>| {
            let start = bytes;
            bytes += source.bytes().len();
            // Every type is a whole number of these.
            Array { memory: buffer.clone(), dtype: Dtype::Bf16, range: start / 2..bytes / 2 }
        };
        let targets = sources.iter().map(place).collect();
        (Self { buffer, bytes, arrival: None }, targets)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        // The buffer must outlive the copies.
        self.arrival.iter().for_each(|arrival| _ = arrival.wait());
    }
}

/// Where a rank's state lives and is computed on. Calls take effect in the order in which they are made.
pub trait Device: Clone + Send + 'static {
    /// One allocation.
    type Memory: Send + Sync + 'static;

    /// Zeroed memory that only this process can reach.
    fn allocate(&self, bytes: usize) -> io::Result<Self::Memory>;

    /// Memory that may hold anything, and a descriptor through which a trainer can map it. It takes no kernel.
    fn share(&self, bytes: usize) -> io::Result<(Self::Memory, OwnedFd)>;

    /// Zeroed memory that a GPU can [export](cuda::Vram::export) to a trainer. Small buffers share pages.
    fn allocate_mappable(&self, bytes: usize, _rights: Rights) -> io::Result<Self::Memory> {
        self.allocate(bytes)
    }

    /// Lets kernels take memory of the host, such as a buffer that the disk fills.
    fn adopt(&self, host: Arc<cpu::Memory>) -> Arc<Self::Memory>;

    /// The same array, if it is in the host's memory.
    fn on_host(&self, array: &Array<Self::Memory>) -> Option<Array<cpu::Memory>>;

    /// Starts copying arrays of the device's own memory into `buffer`, end to end. Later calls may change them.
    fn download(&self, sources: &[Array<Self::Memory>], buffer: Arc<cpu::Memory>) -> io::Result<Download>;

    /// Waits until every call so far has taken effect, for other processes too.
    fn finish(&self) -> io::Result<()>;

    /// `target = keep * target + source`, between any two types. With `keep` zero, `target` is not read.
    fn combine(
        &self,
        target: &Array<Self::Memory>,
        source: &Array<Self::Memory>,
        keep: f32,
    ) -> io::Result<()>;

    /// `array *= factor`. Zero clears it, whatever it held.
    fn scale(&self, array: &Array<Self::Memory>, factor: f32) -> io::Result<()>;

    /// `so_far` plus the sum of the squares, which is not finite if any element is not.
    fn squared_norm(&self, array: &Array<Self::Memory>, so_far: f64) -> io::Result<f64>;

    /// The sum of the squares of each array, which does not depend on the others. A GPU takes one pass for all.
    fn squared_norms(&self, arrays: &[Array<Self::Memory>]) -> io::Result<Vec<f64>> {
        arrays.iter().map(|array| self.squared_norm(array, 0.0)).collect()
    }

    /// Applies an optimizer, in one pass over memory.
    fn update(&self, update: &Update<Array<Self::Memory>>) -> io::Result<()>;
}
