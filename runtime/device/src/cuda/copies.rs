//! Copies of the copy engines, which need no kernel. Each is only queued.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;
use std::{io, ptr};

use super::driver::{Context, call};
use super::memory::Memory;
use super::stream::Stream;
use crate::{Array, Rights, cpu};

#[derive(Debug)]
struct PageLock(Context, usize);

impl Context {
    /// Lets the GPU copy straight to and from `memory`, for as long as that lasts. PyTorch's copies gain too.
    pub fn page_lock(self, memory: &cpu::Memory) -> io::Result<()> {
        let addresses = memory.addresses();
        if memory.page_lock.get().is_none() && !addresses.is_empty() {
            memory.keep_from_forks()?;
            let start = ptr::with_exposed_provenance_mut(addresses.start);
            // SAFETY: the pages are mapped, and `memory` drops the lock before they go.
            unsafe { call!(self, cuMemHostRegister_v2(start, addresses.len(), 0)) }?;
            memory.page_lock.get_or_init(|| Box::new(PageLock(self, addresses.start)));
        }
        Ok(())
    }

    pub(super) fn page_locked(self, bytes: usize) -> io::Result<Arc<cpu::Memory>> {
        let memory = cpu::Memory::private(bytes)?;
        self.page_lock(&memory).map(|()| Arc::new(memory))
    }
}

impl Drop for PageLock {
    fn drop(&mut self) {
        // SAFETY: whoever queues a copy keeps the memory until it is done.
        _ = unsafe { call!(self.0, cuMemHostUnregister(ptr::with_exposed_provenance_mut(self.1))) };
    }
}

pub(super) fn within(stream: &Stream, target: &Array<Memory>, source: &Array<Memory>) -> io::Result<()> {
    let (to, from, bytes) =
        (target.address(Rights::Write)?, source.address(Rights::Read)?, size(target, source)?);
    if bytes == 0 || to == from {
        return Ok(());
    }
    // SAFETY: both ranges were checked, and `Vram` outlives its stream's work.
    unsafe { call!(stream.context, cuMemcpyDtoDAsync_v2(to, from, bytes, stream.handle().raw())) }
}

/// The caller keeps `target`, and keeps off it, until the copy is done.
pub(super) fn download(
    stream: &Stream,
    target: &Array<cpu::Memory>,
    source: &Array<Memory>,
) -> io::Result<()> {
    let (to, from, bytes) = (host_address(target)?, source.address(Rights::Read)?, size(target, source)?);
    // SAFETY: as above.
    unsafe { call!(stream.context, cuMemcpyDtoHAsync_v2(to, from, bytes, stream.handle().raw())) }
}

/// The caller keeps `source` as it is until the copy is done.
pub(super) fn upload(stream: &Stream, target: &Array<Memory>, source: &Array<cpu::Memory>) -> io::Result<()> {
    let (to, from, bytes) = (target.address(Rights::Write)?, host_address(source)?, size(target, source)?);
    // SAFETY: as above.
    unsafe { call!(stream.context, cuMemcpyHtoDAsync_v2(to, from, bytes, stream.handle().raw())) }
}

fn host_address(array: &Array<cpu::Memory>) -> io::Result<*mut c_void> {
    // A loan checks the range.
    array.read()?;
    Ok(ptr::with_exposed_provenance_mut(array.memory.addresses().start + array.bytes().start))
}

fn size<T, S>(target: &Array<T>, source: &Array<S>) -> io::Result<usize> {
    let bytes = target.bytes().len();
    if bytes == source.bytes().len() { Ok(bytes) } else { Err(io::Error::other("arrays of unequal length")) }
}
