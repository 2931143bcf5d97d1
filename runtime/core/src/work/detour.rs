//! Leads an exchange through scratch memory where it would touch a GPU or the disk.

use crate::memory::store::ALIGN_BYTES;
use crate::{Buffer, Combine, Dtype, Exchange, Region};

/// What must happen around an exchange that touches only the host's memory.
#[derive(Debug, Default)]
pub(crate) struct Detour {
    pub before: Vec<Combine>,
    /// In the order of the receives, so that sums round just as they would in memory.
    pub after: Vec<Combine>,
    pub scratch_bytes: usize,
}

impl Detour {
    pub fn around(exchange: &mut Exchange, is_off_host: impl Fn(Buffer) -> bool) -> Self {
        let mut detour = Self::default();
        for send in exchange.sends.iter_mut().filter(|send| is_off_host(send.source.buffer)) {
            // A gather sends the same part to every member.
            if detour.before.last().is_none_or(|last| last.source != send.source) {
                let target = detour.take(send.source.dtype, send.source.range.len());
                detour.before.push(Combine { target, source: send.source.clone(), keep: 0.0 });
            }
            if let Some(last) = detour.before.last() {
                send.source = last.target.clone();
            }
        }
        for receive in exchange.receives.iter_mut().filter(|receive| is_off_host(receive.target.buffer)) {
            let source = detour.take(receive.dtype, receive.target.range.len());
            let target = std::mem::replace(&mut receive.target, source.clone());
            detour.after.push(Combine { target, source, keep: std::mem::take(&mut receive.keep) });
        }
        detour
    }

    fn take(&mut self, dtype: Dtype, elements: usize) -> Region {
        let start = self.scratch_bytes / dtype.bytes();
        self.scratch_bytes += (elements * dtype.bytes()).next_multiple_of(ALIGN_BYTES);
        Region { buffer: Buffer::Scratch, dtype, range: start..start + elements }
    }
}
