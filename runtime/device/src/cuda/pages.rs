//! Whole pages of a GPU that processes share. They are made with the virtual memory calls, and passed as a descriptor.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

use cudarc::driver::sys::{self, CUmemAccess_flags, CUmemAllocationHandleType};

use super::driver::{Context, call};
use crate::Rights;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// One mapping. No work may be using it when it is dropped.
#[derive(Debug)]
pub(super) struct Pages {
    context: Context,
    handle: sys::CUmemGenericAllocationHandle,
    /// No other mapping of this process has had it.
    pub id: u64,
    pub address: u64,
    pub bytes: usize,
}

impl Pages {
    /// At least so many bytes, which may hold anything.
    pub fn new(context: Context, bytes: usize) -> io::Result<Self> {
        let (mut handle, bytes) = (0, in_whole_pages(context, bytes)?);
        // SAFETY: it writes to a local.
        unsafe { call!(context, cuMemCreate(&mut handle, bytes, &properties(context), 0)) }?;
        Self::map(context, handle, bytes, Rights::Write)
    }

    /// Those of another process, and perhaps of another GPU.
    pub fn open(context: Context, fd: &OwnedFd, bytes: usize, rights: Rights) -> io::Result<Self> {
        let (mut handle, bytes) = (0, in_whole_pages(context, bytes)?);
        let number = ptr::without_provenance_mut(fd.as_raw_fd() as usize);
        // SAFETY: the driver takes the descriptor's number in place of a pointer, and does not keep it.
        unsafe { call!(context, cuMemImportFromShareableHandle(&mut handle, number, DESCRIPTOR)) }?;
        Self::map(context, handle, bytes, rights)
    }

    fn map(
        context: Context,
        handle: sys::CUmemGenericAllocationHandle,
        bytes: usize,
        rights: Rights,
    ) -> io::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut pages =
            Self { context, handle, id: NEXT_ID.fetch_add(1, Ordering::Relaxed), address: 0, bytes };
        let flags = match rights {
            Rights::Read => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
            Rights::Write => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let access = sys::CUmemAccessDesc { location: properties(context).location, flags };
        // SAFETY: the addresses are newly reserved, and dropping `pages` gives them back.
        unsafe {
            call!(context, cuMemAddressReserve(&mut pages.address, bytes, 0, 0, 0))?;
            call!(context, cuMemMap(pages.address, bytes, 0, handle, 0))?;
            call!(context, cuMemSetAccess(pages.address, bytes, &access, 1))?;
        }
        Ok(pages)
    }

    /// A new descriptor, which keeps the memory for as long as it is open.
    pub fn export(&self) -> io::Result<OwnedFd> {
        let mut fd = -1;
        // SAFETY: it writes to a local, and the descriptor is ours.
        unsafe {
            call!(
                self.context,
                cuMemExportToShareableHandle((&raw mut fd).cast(), self.handle, DESCRIPTOR, 0)
            )?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: no work uses them any more.
        unsafe {
            if self.address != 0 {
                _ = call!(self.context, cuMemUnmap(self.address, self.bytes));
                _ = call!(self.context, cuMemAddressFree(self.address, self.bytes));
            }
            _ = call!(self.context, cuMemRelease(self.handle));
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
