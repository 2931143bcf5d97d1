//! Streams, and the events that order them. A wait puts its thread to sleep, because pods have CPU limits.
#![allow(unsafe_code)]

use std::{io, ptr};

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::driver::{Context, call, check};

/// The driver's name for a stream, which may be one of PyTorch's. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamHandle(pub usize);

impl StreamHandle {
    pub(super) fn raw(self) -> sys::CUstream {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

impl Context {
    /// Whether what is queued in `stream` now goes into a graph, and does not run.
    pub fn is_capturing(self, stream: StreamHandle) -> io::Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: it writes to a local, and PyTorch never destroys a stream.
        unsafe { call!(self, cuStreamIsCapturing(stream.raw(), &mut status)) }.map(|()| status != none)
    }
}

/// A queue of work that does not wait for the default stream.
#[derive(Debug)]
pub struct Stream {
    pub(super) context: Context,
    handle: StreamHandle,
}

impl Stream {
    /// Its kernels start ahead of those that PyTorch has queued, which may be waiting for them.
    pub fn new(context: Context) -> io::Result<Self> {
        let (mut raw, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes to a local. The driver clamps the priority to its range.
        unsafe { call!(context, cuStreamCreateWithPriority(&mut raw, flags, -1)) }?;
        Ok(Self { context, handle: StreamHandle(raw.expose_provenance()) })
    }

    /// Its name.
    pub fn handle(&self) -> StreamHandle {
        self.handle
    }

    /// Waits until its work is done.
    pub fn finish(&self) -> io::Result<()> {
        // `cuStreamSynchronize` would spin.
        let end = Event::blocking(self.context)?;
        end.record(self.handle)?;
        end.wait()
    }

    /// Whether its work is done.
    pub fn is_done(&self) -> io::Result<bool> {
        // SAFETY: the stream lives until it is dropped.
        is_ready("cuStreamQuery", self.context.enter(|| unsafe { sys::cuStreamQuery(self.handle.raw()) })?)
    }

    /// Holds its later work back until what `other` has now is done. `event` is used up on the way.
    pub(super) fn follow(&self, other: &Self, event: &Event) -> io::Result<()> {
        event.record(other.handle)?;
        event.hold(self.handle)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing uses it after this. The driver lets its work end first.
        _ = unsafe { call!(self.context, cuStreamDestroy_v2(self.handle.raw())) };
    }
}

/// A mark in a stream.
#[derive(Debug)]
pub struct Event {
    context: Context,
    handle: usize,
}

impl Event {
    /// One that has been reached, for streams to wait for.
    pub fn new(context: Context) -> io::Result<Self> {
        Self::with_flags(context, 0)
    }

    /// One for the host to [wait](Self::wait) for. The GPU interrupts the host when it gets there.
    pub(crate) fn blocking(context: Context) -> io::Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32)
    }

    fn with_flags(context: Context, flags: u32) -> io::Result<Self> {
        let (mut raw, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 | flags);
        // SAFETY: it writes to a local.
        unsafe { call!(context, cuEventCreate(&mut raw, flags)) }?;
        Ok(Self { context, handle: raw.expose_provenance() })
    }

    /// Moves it to the present end of `stream`, which must be a live one of this context.
    pub fn record(&self, stream: StreamHandle) -> io::Result<()> {
        // SAFETY: the event lives until it is dropped, and PyTorch never destroys a stream.
        unsafe { call!(self.context, cuEventRecord(self.raw(), stream.raw())) }
    }

    /// Holds the later work of `stream` back until the work before it is done. It may be recorded again at once.
    pub fn hold(&self, stream: StreamHandle) -> io::Result<()> {
        // SAFETY: as above.
        unsafe { call!(self.context, cuStreamWaitEvent(stream.raw(), self.raw(), 0)) }
    }

    /// Waits until the work before it is done. Only an abort ends a wait for a collective that hangs.
    pub(crate) fn wait(&self) -> io::Result<()> {
        // SAFETY: as above.
        unsafe { call!(self.context, cuEventSynchronize(self.raw())) }
    }

    /// Whether the work before it is done.
    pub fn is_done(&self) -> io::Result<bool> {
        // SAFETY: as above.
        is_ready("cuEventQuery", self.context.enter(|| unsafe { sys::cuEventQuery(self.raw()) })?)
    }

    fn raw(&self) -> sys::CUevent {
        ptr::with_exposed_provenance_mut(self.handle)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses it after this.
        _ = unsafe { call!(self.context, cuEventDestroy_v2(self.raw())) };
    }
}

fn is_ready(function: &str, status: CUresult) -> io::Result<bool> {
    if status == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(function, status).map(|()| true) }
}
