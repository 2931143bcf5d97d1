//! The GPU's side of the IO pool: slots that each have a page-locked buffer and a stream.
//!
//! A kernel with any array on the host runs there. Its other arrays pass through the slots piece by piece, so
//! that while one piece is computed on, the next comes down and the last goes up.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use shardkeep_core::{IoPool, Use};

use super::copies;
use super::memory::Memory;
use super::stream::{Event, Stream};
use crate::cpu::{self, same_length};
use crate::{Array, PAGE_ELEMENTS};

#[derive(Debug)]
struct Slot {
    buffer: Arc<cpu::Memory>,
    stream: Stream,
}

#[derive(Debug)]
pub(super) struct Staging {
    /// The stream of the kernels, in whose order all this takes effect.
    main: Arc<Stream>,
    event: Event,
    slots: Vec<Slot>,
    buffer_bytes: usize,
}

impl Staging {
    pub fn new(main: Arc<Stream>, pool: IoPool) -> io::Result<Self> {
        let (context, buffer_bytes) = (main.context, pool.buffer_bytes());
        let slot = |_| Ok(Slot { buffer: context.page_locked(buffer_bytes)?, stream: Stream::new(context)? });
        let slots = (0..pool.size).map(slot).collect::<io::Result<_>>()?;
        Ok(Self { main, event: Event::new(context)?, slots, buffer_bytes })
    }

    /// Calls `compute` with each piece of all `operands`, on the host.
    pub fn run(
        &mut self,
        operands: &[(&Array<Memory>, Use)],
        mut compute: impl FnMut(&[Array<cpu::Memory>]) -> io::Result<()>,
    ) -> io::Result<()> {
        same_length(operands.iter().map(|(array, _)| *array))?;
        let on_gpu = operands.iter().filter(|(array, _)| array.vram().is_some());
        let Some(most) = self.buffer_bytes.checked_div(on_gpu.map(|(array, _)| array.dtype.bytes()).sum())
        else {
            return compute(&operands.iter().filter_map(|(array, _)| array.on_host()).collect::<Vec<_>>());
        };
        let (len, most) = (operands[0].0.range.len(), most / PAGE_ELEMENTS * PAGE_ELEMENTS);
        let pieces: Vec<_> = (0..len).step_by(most).map(|start| start..len.min(start + most)).collect();
        let busy = &self.slots[..self.slots.len().min(pieces.len())];
        for (slot, piece) in busy.iter().zip(&pieces) {
            slot.stream.follow(&self.main, &self.event)?;
            slot.copy(operands, piece, most, Use::Read)?;
        }
        for (index, (piece, slot)) in pieces.iter().zip(busy.iter().cycle()).enumerate() {
            slot.stream.finish()?;
            compute(&slot.arrays(operands, piece, most))?;
            slot.copy(operands, piece, most, Use::Overwrite)?;
            pieces
                .get(index + busy.len())
                .map_or(Ok(()), |next| slot.copy(operands, next, most, Use::Read))?;
        }
        busy.iter().try_for_each(|slot| self.main.follow(&slot.stream, &self.event))
    }
}

impl Slot {
    /// Where the host has a piece of each operand. Those of the GPU get `most` elements of the buffer each.
    fn arrays(
        &self,
        operands: &[(&Array<Memory>, Use)],
        piece: &Range<usize>,
        most: usize,
    ) -> Vec<Array<cpu::Memory>> {
        let mut end = 0;
        let place = |&(array, _): &(&Array<Memory>, Use)| {
            array.slice(piece.clone()).on_host().unwrap_or_else(|| {
                let (dtype, start) = (array.dtype, end / array.dtype.bytes());
                end += most * dtype.bytes();
                Array { memory: self.buffer.clone(), dtype, range: start..start + piece.len() }
            })
        };
        operands.iter().map(place).collect()
    }

    /// Queues the copies down of what is read, or else the copies up of what is written.
    fn copy(
        &self,
        operands: &[(&Array<Memory>, Use)],
        piece: &Range<usize>,
        most: usize,
        of: Use,
    ) -> io::Result<()> {
        for ((array, how), staged) in operands.iter().zip(self.arrays(operands, piece, most)) {
            if array.vram().is_some() && [of, Use::Change].contains(how) {
                // The host keeps off the buffer until this stream has finished.
                match of {
                    Use::Read => copies::download(&self.stream, &staged, &array.slice(piece.clone())),
                    _ => copies::upload(&self.stream, &array.slice(piece.clone()), &staged),
                }?;
            }
        }
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        _ = self.stream.finish();
    }
}
