//! Reserved addresses on the host, and the error that explains a fault in them.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::io;
use std::sync::{OnceLock, PoisonError, RwLock};

use memmap2::{MmapOptions, MmapRaw};
use nix::libc::siginfo_t;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use rustix::mm::{self, MprotectFlags};

use crate::Reservation;

/// By first address: the end of each reservation, and the line that a fault in it prints.
static ERRORS: RwLock<BTreeMap<usize, (usize, String)>> = RwLock::new(BTreeMap::new());

/// What SIGSEGV did before [`explain_fault`] took it over.
static EARLIER_ACTION: OnceLock<nix::Result<SigAction>> = OnceLock::new();

/// A [`Reservation`] on the host. Rust never reads or writes it.
#[derive(Debug)]
pub struct Addresses(MmapRaw);

impl Addresses {
    /// For so many bytes, with no memory behind them. Using them so prints `error` before the process dies.
    pub fn new(bytes: usize, error: &str) -> io::Result<Self> {
        let flags = SaFlags::SA_ONSTACK;
        let action = SigAction::new(SigHandler::SigAction(explain_fault), flags, SigSet::empty());
        // SAFETY: the handler neither allocates nor blocks, and its system calls are async-signal-safe.
        (*EARLIER_ACTION.get_or_init(|| unsafe { sigaction(Signal::SIGSEGV, &action) }))?;
        let mut addresses = Self(MmapOptions::new().len(bytes.max(1)).map_anon()?.into());
        let (start, line) = (addresses.address(), format!("{error}\n"));
        ERRORS.write().unwrap_or_else(PoisonError::into_inner).insert(start, (start + bytes, line));
        addresses.decommit().map(|()| addresses)
    }
}

impl Reservation for Addresses {
    fn address(&self) -> usize {
        self.0.as_mut_ptr().expose_provenance()
    }

    fn commit(&mut self) -> io::Result<()> {
        let rights = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the mapping is ours, and no reference points into it.
        Ok(unsafe { mm::mprotect(self.0.as_mut_ptr().cast(), self.0.len(), rights) }?)
    }

    fn decommit(&mut self) -> io::Result<()> {
        let (start, bytes) = (self.0.as_mut_ptr().cast(), self.0.len());
        // SAFETY: as above.
        unsafe {
            mm::mprotect(start, bytes, MprotectFlags::empty())?;
            Ok(mm::madvise(start, bytes, mm::Advice::LinuxDontNeed)?)
        }
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        ERRORS.write().unwrap_or_else(PoisonError::into_inner).remove(&self.address());
    }
}

/// Steps aside before it returns, so that the fault comes again and has its usual effect.
extern "C" fn explain_fault(_signal: c_int, info: *mut siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr().addr()) };
    if is_fault
        && let Ok(errors) = ERRORS.try_read()
        && let Some((_, (_, line))) =
            errors.range(..=address).next_back().filter(|(_, (end, _))| address < *end)
    {
        _ = rustix::io::write(io::stderr(), line.as_bytes());
    }
    if let Some(Ok(earlier)) = EARLIER_ACTION.get() {
        // SAFETY: it was installed before.
        _ = unsafe { sigaction(Signal::SIGSEGV, earlier) };
    }
    // One that was sent would not come again by itself.
    if !is_fault {
        _ = raise(Signal::SIGSEGV);
    }
}
