//! Whole pages of a GPU, made with the virtual memory calls. Processes share them by passing a descriptor.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

use cudarc::driver::sys::{self, CUmemAccess_flags, CUmemAllocationHandleType};

use super::driver::{Context, call};
use crate::{Reservation, Rights};

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Reserved addresses. No work may be using them when they are dropped.
#[derive(Debug)]
pub struct Addresses {
    context: Context,
    start: u64,
    bytes: usize,
    /// The memory behind them.
    handle: Option<sys::CUmemGenericAllocationHandle>,
}

impl Addresses {
    /// For so many bytes, with no memory behind them.
    pub fn new(context: Context, bytes: usize) -> io::Result<Self> {
        let (mut start, bytes) = (0, in_whole_pages(context, bytes)?);
        // SAFETY: it writes to a local.
        unsafe { call!(context, cuMemAddressReserve(&mut start, bytes, 0, 0, 0)) }?;
        Ok(Self { context, start, bytes, handle: None })
    }

    fn map(&mut self, handle: sys::CUmemGenericAllocationHandle, rights: Rights) -> io::Result<()> {
        self.handle = Some(handle);
        let flags = match rights {
            Rights::Read => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
            Rights::Write => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let access = sys::CUmemAccessDesc { location: properties(self.context).location, flags };
        // SAFETY: the addresses are reserved, and nothing is mapped there.
        unsafe {
            call!(self.context, cuMemMap(self.start, self.bytes, 0, handle, 0))?;
            call!(self.context, cuMemSetAccess(self.start, self.bytes, &access, 1))
        }
    }
}

impl Reservation for Addresses {
    fn address(&self) -> usize {
        self.start as usize
    }

    fn commit(&mut self) -> io::Result<()> {
        let mut handle = 0;
        // SAFETY: it writes to a local.
        unsafe { call!(self.context, cuMemCreate(&mut handle, self.bytes, &properties(self.context), 0)) }?;
        self.map(handle, Rights::Write)
    }

    fn decommit(&mut self) -> io::Result<()> {
        let Some(handle) = self.handle.take() else { return Ok(()) };
        // SAFETY: no work uses the memory any more.
        unsafe {
            call!(self.context, cuMemUnmap(self.start, self.bytes))
                .and(call!(self.context, cuMemRelease(handle)))
        }
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        _ = self.decommit();
        // SAFETY: nothing is mapped there any more.
        _ = unsafe { call!(self.context, cuMemAddressFree(self.start, self.bytes)) };
    }
}

/// One mapping. No work may be using it when it is dropped.
#[derive(Debug)]
pub(super) struct Pages {
    addresses: Addresses,
    /// No other mapping of this process has had it.
    pub id: u64,
    pub address: u64,
    pub bytes: usize,
}

impl Pages {
    /// At least so many bytes, which may hold anything.
    pub fn new(context: Context, bytes: usize) -> io::Result<Self> {
        let mut addresses = Addresses::new(context, bytes)?;
        addresses.commit().map(|()| Self::at(addresses))
    }

    /// Those of another process, and perhaps of another GPU.
    pub fn open(context: Context, fd: &OwnedFd, bytes: usize, rights: Rights) -> io::Result<Self> {
        let (mut handle, mut addresses) = (0, Addresses::new(context, bytes)?);
        let number = ptr::without_provenance_mut(fd.as_raw_fd() as usize);
        // SAFETY: the driver takes the descriptor's number in place of a pointer, and does not keep it.
        unsafe { call!(context, cuMemImportFromShareableHandle(&mut handle, number, DESCRIPTOR)) }?;
        addresses.map(handle, rights).map(|()| Self::at(addresses))
    }

    fn at(addresses: Addresses) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, address: addresses.start, bytes: addresses.bytes, addresses }
    }

    /// A new descriptor, which keeps the memory for as long as it is open.
    pub fn export(&self) -> io::Result<OwnedFd> {
        let (mut fd, context) = (-1, self.addresses.context);
        let handle = self.addresses.handle.ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: it writes to a local, and the descriptor is ours.
        unsafe {
            call!(context, cuMemExportToShareableHandle((&raw mut fd).cast(), handle, DESCRIPTOR, 0))?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }
}

fn properties(context: Context) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: DESCRIPTOR,
        location: sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: context.ordinal,
        },
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    }
}

fn in_whole_pages(context: Context, bytes: usize) -> io::Result<usize> {
    let (mut page, least) = (0, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    // SAFETY: it writes to a local.
    unsafe { call!(context, cuMemGetAllocationGranularity(&mut page, &properties(context), least)) }?;
    bytes.max(1).checked_next_multiple_of(page).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
}
