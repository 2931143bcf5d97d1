//! The sums of squares of many arrays, with one upload, one launch, one download and one wait.
//!
//! The kernel gets a table of the arrays, and leaves a sum for each tile of each. The host adds those few in order.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use shardkeep_core::Dtype;

use super::copies;
use super::kernels::Kernels;
use super::memory::{Memory, Vram};
use super::stream::Stream;
use crate::{Array, Rights, cpu};

/// `TILE` in `kernels.cu`.
const TILE_ELEMENTS: usize = 32768;

/// Enough for a rank with 1,000 tensors and 8 billion elements. A larger buffer is made when it is needed.
const FIRST_BYTES: usize = 2 << 20;

/// `Segment` in `kernels.cu`: an array's address, type and length, and its first tile.
type Segment = [u64; 4];

/// The table and then the sums, on both sides.
#[derive(Debug)]
pub(super) struct Norms {
    stream: Arc<Stream>,
    gpu: Arc<Memory>,
    host: Arc<cpu::Memory>,
}

impl Norms {
    pub fn new(stream: Arc<Stream>) -> io::Result<Self> {
        Self::with_room(stream, FIRST_BYTES)
    }

    fn with_room(stream: Arc<Stream>, bytes: usize) -> io::Result<Self> {
        let gpu = Arc::new(Memory::Gpu(Vram::private(&stream, bytes)?));
        Ok(Self { gpu, host: stream.context.page_locked(bytes)?, stream })
    }

    /// An array on the host gets zero.
    pub fn measure(&mut self, kernels: &Kernels, arrays: &[Array<Memory>]) -> io::Result<Vec<f64>> {
        let tiles_of =
            |array: &Array<Memory>| array.vram().map_or(0, |_| array.range.len().div_ceil(TILE_ELEMENTS));
        let (mut segments, mut tiles) = (Vec::<Segment>::new(), 0);
        for array in arrays.iter().filter(|array| tiles_of(array) > 0) {
            segments.push([
                array.address(Rights::Read)?,
                array.dtype as u64,
                array.range.len() as u64,
                tiles as u64,
            ]);
            tiles += tiles_of(array);
        }
        if tiles == 0 {
            return Ok(vec![0.0; arrays.len()]);
        }
        let table_bytes = size_of_val(segments.as_slice());
        let bytes = table_bytes + tiles * size_of::<f64>();
        if bytes > self.host.addresses().len() {
            *self = Self::with_room(self.stream.clone(), bytes.next_power_of_two())?;
        }
        let [table, sums] = [0..table_bytes / 4, table_bytes / 4..bytes / 4].map(|range| Array {
            memory: self.gpu.clone(),
            dtype: Dtype::Fp32,
            range,
        });
        let (host_table, host_sums) = (table.within(self.host.clone()), sums.within(self.host.clone()));
        host_table.write()?.copy_from_slice(bytemuck::cast_slice(&segments));
        copies::upload(&self.stream, &table, &host_table)?;
        let table = [table.address(Rights::Read)?, segments.len() as u64];
        // SAFETY: every segment's range was checked, and so was the room for the sums.
        unsafe { kernels.squares(tiles, table, sums.address(Rights::Write)?) }?;
        copies::download(&self.stream, &host_sums, &sums)?;
        self.stream.finish()?;
        let sums = host_sums.read()?;
        let mut sums = sums.as_chunks().0.iter().map(|&bytes| f64::from_ne_bytes(bytes));
        Ok(arrays
            .iter()
            .map(|array| sums.by_ref().take(tiles_of(array)).fold(0.0, |total, sum| total + sum))
            .collect())
    }
}
